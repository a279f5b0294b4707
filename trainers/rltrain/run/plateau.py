"""Decides when a behavior with `max_steps: auto` has stopped improving. docs/runs-reference.md has the rule."""

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import attrs
import numpy as np

from rltrain.play.episodes import EpisodeWindow

# Episodes are averaged in periods. A period ends once it has PERIOD_EPISODES episodes, and the step count is
# PERIOD_GROWTH times what it was at the period's start.
PERIOD_EPISODES = 10
PERIOD_GROWTH = 1.1
MOST_PERIOD_EPISODES = 10_000  # a longer period counts only its latest episodes
FEWEST_PERIODS = 6  # a plateau has at least this many periods
LEAST_RISE = 0.02  # a smaller rise, as a share of the reward, is no improvement
# In these pairs, the first value applies if the mean reward has reached the best episode's, and the second if it is far
# below.
FEWEST_STEPS = (10_000, 1_000_000)
PATIENCE = (2, 10)  # the reward must stay flat while the step count grows by this factor
TRAINED_STEPS = 100_000  # replaces FEWEST_STEPS[1] for an agent that began trained, and may have little to gain
RESUMED_GROWTH = 1.5  # a run that is resumed with a flat reward trains to at least this many times its steps
LONGEST_WAIT = 1_000_000  # the most steps to wait for a period's episodes, once the agent has found a reward
MATCH_PATIENCE = 4  # self-play stops at this many times the step at which the policy last became stronger


class Period(NamedTuple):
    """The statistics of the returns of several consecutive episodes."""

    step: int  # where the period ended, counted from the start of the lesson
    mean: float
    error: float  # the standard error of `mean`
    best: float


def has_found_reward(periods: Sequence[Period]) -> bool:
    """Whether any return was positive, or differed from another."""
    return any(each.best > 0 or each.error > 0 or each.best != periods[0].best for each in periods)


def flat_since(periods: Sequence[Period], cautious_steps: int = FEWEST_STEPS[1]) -> int | None:
    """Return the step since which the reward has not risen, or None if training should go on.

    The further the best episode is above the recent mean, the more room there is to improve, and the longer the reward
    must stay flat. With much room, training takes at least `cautious_steps`.
    """
    if len(periods) < FEWEST_PERIODS or not has_found_reward(periods):
        return None
    steps, means, errors, bests = np.array(periods).T
    level = means[-FEWEST_PERIODS // 2 :].mean()
    gain = level - means.min()
    room = min((bests.max() - level) / gain, 1) if gain > 0 else 1
    # An agent that only avoids penalties may not have found the real reward yet.
    if bests[-1] <= 0 and np.allclose(bests[-FEWEST_PERIODS:], bests[-1]):
        room = 1
    if steps[-1] < FEWEST_STEPS[0] * (cautious_steps / FEWEST_STEPS[0]) ** room:
        return None
    count = max(int((steps >= steps[-1] / np.interp(room, (0, 1), PATIENCE)).sum()), FEWEST_PERIODS)
    # Short wins end before the first time-outs do, so the periods up to the worst one can look too good.
    if room < 1 and means.argmin() >= len(periods) - count:
        return None
    early, _, late = np.array_split(np.arange(len(periods))[-count:], 3)
    rise = means[late].mean() - means[early].mean()
    noise = math.hypot(*errors[early] / len(early), *errors[late] / len(late))
    return int(steps[early[0]]) if rise + noise <= LEAST_RISE * min(gain, abs(level)) else None


@attrs.define
class Plateau:
    """One behavior's progress since the step `start`, at which its lesson began."""

    start: int = 0
    is_warm_start: bool = False
    by_matches: bool = False  # true in self-play, where the reward does not measure strength
    periods: list[Period] = attrs.Factory(list)
    stronger_at: int = 0  # in self-play, the last step at which the policy clearly beat its past
    not_before: float = 0  # the earliest step to stop at
    reason: str | None = None  # why training may stop now, or None
    _episodes: EpisodeWindow = attrs.Factory(lambda: EpisodeWindow(MOST_PERIOD_EPISODES))
    _episodes_since: int = attrs.Factory(lambda self: self.start, takes_self=True)  # the step at which they began

    def add(self, returns: list[float], step: int) -> None:
        """Add episodes that have ended at `step`. If that ends a period, update `reason`."""
        self._episodes.add(returns, step)
        last = self.periods[-1].step if self.periods else 0
        if len(self._episodes.values) < PERIOD_EPISODES or step - self.start < PERIOD_GROWTH * last:
            return
        values = np.array(self._episodes.values)
        self._episodes.clear()
        self._episodes_since = step
        error = (values - values[0]).std(ddof=1) / math.sqrt(len(values))  # exactly 0 for equal values
        self.periods.append(Period(step - self.start, float(values.mean()), float(error), float(values.max())))
        if not self.by_matches and step >= self.not_before:
            since = flat_since(self.periods, self._cautious_steps)
            self.reason = None if since is None else f"its reward has not risen since step {self.start + since:,}"

    def judge_without_episodes(self, step: int, is_earning: Callable[[], bool]) -> None:
        """Set `reason` if episodes have all but ceased, as in a game that ends only when the agent fails.

        `is_earning` says whether an unfinished episode has a positive return.
        """
        is_overdue = step - self._episodes_since >= LONGEST_WAIT and len(self._episodes.values) < PERIOD_EPISODES
        if is_overdue and (has_found_reward(self.periods) or is_earning()):
            self.reason = f"too few episodes have ended since step {self._episodes_since:,} to measure its progress"

    def judge_by_match(self, step: int, past_step: int, is_stronger: bool) -> None:
        """Apply the result of a self-play match against the policy of `past_step`."""
        if is_stronger:
            self.stronger_at = step
        needed = MATCH_PATIENCE * (self.stronger_at - self.start) if self.stronger_at else self._cautious_steps
        is_flat = not is_stronger and step - self.start >= needed and has_found_reward(self.periods)
        self.reason = f"it does not clearly beat its own policy of step {past_step:,}" if is_flat else None

    @property
    def until(self) -> str:
        """What training waits for, in words."""
        if not self.periods:
            return "until enough episodes have ended"
        return "until it stops improving" if has_found_reward(self.periods) else "seeking a first reward"

    def state_dict(self) -> dict[str, Any]:
        state = {name: getattr(self, name) for name in ("start", "is_warm_start", "stronger_at")}
        return state | {"periods": list(map(list, self.periods))}

    @staticmethod
    def resumed(state: dict[str, Any], step: int) -> "Plateau":
        plateau = Plateau(**state)
        plateau.periods = [Period(*each) for each in state["periods"]]
        plateau._episodes_since = step
        if flat_since(plateau.periods, plateau._cautious_steps) is not None:
            plateau.not_before = RESUMED_GROWTH * step
        return plateau

    @property
    def _cautious_steps(self) -> int:
        return max(TRAINED_STEPS, self.start) if self.start or self.is_warm_start else FEWEST_STEPS[1]
