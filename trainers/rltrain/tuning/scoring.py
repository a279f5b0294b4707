"""Scores a run while it trains."""

import statistics
from collections.abc import Callable, Sequence

import attrs

from rltrain.envs.base import Stopped
from rltrain.play.episodes import FinishedEpisodes
from rltrain.play.sampler import Block, Rollout
from rltrain.run.behavior import Behavior
from rltrain.run.hook import Hook
from rltrain.run.scores import FEWEST_EPISODES

STAGES = 10


@attrs.define
class _Episodes:
    """A behavior's, in the order in which they ended."""

    steps: list[int] = attrs.Factory(list)
    rewards: list[float] = attrs.Factory(list)


class Scoring(Hook):
    """At each tenth of the run, asks `goes_on(stage, score)`. It scores the behavior `name`, or all of them."""

    def __init__(self, name: str | None, goes_on: Callable[[int, float | None], bool]) -> None:
        self.has_begun = False
        self._name = name
        self._goes_on = goes_on
        self._episodes: dict[Behavior, _Episodes] = {}
        self._stage = 0

    def on_new_behaviors(self, behaviors: Sequence[Behavior]) -> None:
        self.has_begun = True
        self._episodes |= {each: _Episodes() for each in behaviors if self._name in (None, each.name)}

    def on_steps(self, behavior: Behavior, block: Block, episodes: FinishedEpisodes | None) -> None:
        if episodes and behavior in self._episodes:
            self._episodes[behavior].rewards += episodes.total.tolist()
            self._episodes[behavior].steps += [behavior.steps] * len(episodes.total)

    def after_rollout(self, rollout: Rollout) -> None:
        stage = min((STAGES * each.steps // max(each.config.max_steps, 1) for each in self._episodes), default=0)
        if self._stage < stage < STAGES:
            self._stage = stage
            if not self._goes_on(stage, self.score()):
                raise Stopped

    @property
    def was_cut_short(self) -> bool:
        return not self.has_begun or not all(behavior.is_finished for behavior in self._episodes)

    @property
    def plays(self) -> bool:
        """Whether episodes give the score, and not held-out steps."""
        return all(behavior.trainer.needs_env for behavior in self._episodes)

    def score(self) -> float | None:
        scores = [score for behavior in self._episodes if (score := self._score_of(behavior)) is not None]
        return statistics.fmean(scores) if scores else None

    def _score_of(self, behavior: Behavior) -> float | None:
        """The mean reward in the last stage. A trainer that plays no environment has its held-out steps."""
        if not behavior.trainer.needs_env:
            fit = behavior.trainer.assess()
            return fit.get("Held-out/Accuracy", 0) - fit.get("Held-out/Squared Error", 0) if fit else None
        episodes = self._episodes[behavior]
        since = behavior.steps - behavior.config.max_steps / STAGES
        count = max(FEWEST_EPISODES, sum(step > since for step in episodes.steps))
        return statistics.fmean(episodes.rewards[-count:]) if episodes.rewards else None
