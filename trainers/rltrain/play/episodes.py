"""Tracks agents' episodes: their returns and lengths, and the measures that the env reports for them."""

import logging
import math
import statistics
from collections import deque
from collections.abc import Iterable

import attrs
import numpy as np

from rltrain.envs.base import Aggregation
from rltrain.envs.measures import OWN_RETURN, SUCCESS, Measures
from rltrain.play.messages import Block
from rltrain.specs import Status, Steps, with_room_for

log = logging.getLogger(__name__)


Stats = list[tuple[str, float, Aggregation]]

MAX_NAMES = 1000  # each behavior tracks at most this many measures
MAX_LISTED = 40


class Names:
    """The names of a behavior's measures, up to a limit. `is_success` and `chosen` are exempt from the limit."""

    def __init__(self, chosen: str | None = None) -> None:
        self.seen = set[str]()
        self._favored = {SUCCESS, chosen}
        self._is_full = False

    def admit(self, name: str) -> bool:
        """Register a name, and return whether it is within the limit."""
        if len(self.seen) < MAX_NAMES or name in self._favored:
            self.seen.add(name)
        elif name not in self.seen and not self._is_full:
            self._is_full = True
            log.warning("The env has over %d measures, the limit. Those from '%s' on are left out.", MAX_NAMES, name)
        return name in self.seen

    def by_name(self, episodes: Iterable[Measures | None]) -> dict[str, list[float]]:
        """Return each measure's values. If the env reports `is_success`, an episode without it counts as a failure."""
        values: dict[str, list[float]] = {}
        unjudged = 0
        for measures in episodes:
            unjudged += SUCCESS not in (measures or ())
            for name, value in (measures or {}).items():
                if self.admit(name):
                    values.setdefault(name, []).append(value)
        if unjudged and SUCCESS in self.seen:
            values[SUCCESS] = [0.0] * unjudged + values.get(SUCCESS, [])
        return values


@attrs.define
class RecordedStat:
    """Aggregates the values of one key of Unity's `StatsRecorder`."""

    how: Aggregation
    _total: float = 0.0
    _count: int = 0

    def add(self, value: float) -> None:
        if math.isfinite(value):
            self._total = value if self.how == "latest" else self._total + value
            self._count = 1 if self.how == "latest" else self._count + 1

    def over(self, episodes: int) -> float | None:
        """Return the aggregate. A sum is divided by `episodes`, so that it does not depend on the period's length."""
        divisor = episodes if self.how == "sum" else self._count
        return self._total / divisor if divisor else None


class StatByEpisode:
    """Turns a key of Unity's `StatsRecorder` into one value for each episode.

    Unity ties such values to no episode, so all episodes that end in a period get that period's aggregate. A period
    consists of whole rollouts, because a worker's rollout does not say in which tick a value arrived.
    """

    def __init__(self, how: Aggregation = "mean") -> None:
        self._stat = RecordedStat(how)
        self._episodes = 0
        self._open_stats: Stats = []  # the stats of the current rollout
        self._open_episodes = 0

    @property
    def how(self) -> Aggregation:
        return self._stat.how

    def begin_rollout(self, stats: Stats) -> None:
        for _, value, how in self._open_stats:
            self._stat.how = how
            self._stat.add(value)
        self._episodes += self._open_episodes
        self._open_stats = stats
        self._open_episodes = 0

    def add_episodes(self, count: int) -> None:
        self._open_episodes += count

    def take(self) -> list[float]:
        """End the period, and return a value for each of its episodes. A period without episodes continues."""
        if not (episodes := self._episodes):
            return []
        value = self._stat.over(episodes)
        self._stat = RecordedStat(self.how)
        self._episodes = 0
        return [] if value is None else [value] * episodes


def warn_of_absent(behavior: str, measure: str, seen: Iterable[str], consequence: str) -> None:
    """Warn that the env has not reported the measure that `score_by` names."""
    names = sorted(seen)
    listed = ", ".join(names[:MAX_LISTED]) + f" and {len(names) - MAX_LISTED} more" * (len(names) > MAX_LISTED)
    log.warning(
        "'%s' is scored by '%s', which the env has not given. %s It has given: %s. A measure is a number in the "
        "info of an episode's last step, or a key of Unity's StatsRecorder.",
        *(behavior, measure, consequence, listed or "none"),
    )


_REWARD, _GROUP_REWARD, _LENGTH, _NUMBER, _GROUP = range(5)


@attrs.frozen(eq=False)
class FinishedEpisodes:
    """The episodes that ended in one tick. Each field is [n]."""

    reward: np.ndarray
    group_reward: np.ndarray
    length: np.ndarray  # in decisions
    number: np.ndarray  # episodes are numbered from 0, in the order in which they began
    in_group: np.ndarray
    last_reward: np.ndarray  # including the group's reward
    is_terminated: np.ndarray
    outcome: np.ndarray  # 1, 0.5 or 0 by the last reward's sign. NaN after a time limit, or if teammates play on
    team: np.ndarray = attrs.Factory(lambda self: np.zeros(len(self.reward), np.int64), takes_self=True)
    measures: list[Measures | None] = attrs.Factory(lambda self: [None] * len(self.reward), takes_self=True)

    @property
    def total(self) -> np.ndarray:
        return self.reward + self.group_reward


class EpisodeWindow:
    """The returns of the last `size` episodes, or of all, each with the step at which its episode ended."""

    def __init__(self, size: int | None = None) -> None:
        self.values = deque[float](maxlen=size)
        self._steps = deque[float](maxlen=size)

    def add(self, returns: list[float], step: float) -> None:
        self.values.extend(returns)
        self._steps.extend([step] * len(returns))

    def clear(self) -> None:
        self.values.clear()
        self._steps.clear()

    def mean(self, since: float | None = None, at_least: int = 0) -> float | None:
        """Return the mean return, or None. With `since`, use the episodes after that step, or the last `at_least`."""
        count = len(self.values) if since is None else max(at_least, sum(step > since for step in self._steps))
        return statistics.fmean(list(self.values)[-count:]) if count and self.values else None

    def mean_of_last(self, steps: int) -> float | None:
        """Return the mean return of the episodes that ended within `steps` of the newest one."""
        return self.mean(since=self._steps[-1] - steps) if self._steps else None


class EpisodeTracker:
    """Adds up the current episode of each agent of one behavior."""

    def __init__(self) -> None:
        self.begun = 0
        self._totals = np.zeros((0, 5))  # a row for each slot. A length of 0 marks a free slot

    def add_block(self, block: Block) -> FinishedEpisodes | None:
        if block.dropped is not None:
            self.forget(block.dropped)
        return self.add(block.steps) if block.steps else None

    def add(self, steps: Steps) -> FinishedEpisodes | None:
        """Add one tick's steps. Returns the episodes that ended in it, if any."""
        slots = steps.agent
        endings = steps.endings
        self._totals = totals = with_room_for(slots, self._totals)
        ended = None
        if endings:
            ended = totals[slots[:endings]]
            totals[slots[:endings]] = 0
            groups_still_playing = totals[totals[:, _LENGTH] > 0, _GROUP]

        deciding = totals[slots[endings:]]
        is_under_way = deciding[:, _LENGTH] > 0  # a reward before the first action belongs to no episode
        deciding[:, _REWARD] += steps.reward[endings:] * is_under_way
        deciding[:, _GROUP_REWARD] += steps.group_reward[endings:] * is_under_way
        deciding[:, _LENGTH] += 1
        deciding[:, _GROUP] = steps.group[endings:]
        if new := len(deciding) - int(np.count_nonzero(is_under_way)):
            deciding[~is_under_way, _NUMBER] = np.arange(self.begun, self.begun + new)
            self.begun += new
        totals[slots[endings:]] = deciding

        if ended is None or not (real := ended[:, _LENGTH] > 0).any():
            return None
        ended = ended[real]
        last = steps[np.flatnonzero(real)]
        is_decided = last.status == Status.TERMINATED
        if last.group.any():
            is_decided &= (last.group == 0) | ~np.isin(last.group, groups_still_playing)
        returns = ended[:, _REWARD] + last.reward
        measures = [None] * len(last) if last.measures is None else last.measures.tolist()
        for row, own in enumerate(measures):
            if own and OWN_RETURN in own:
                returns[row] = own[OWN_RETURN]
                measures[row] = {name: value for name, value in own.items() if name != OWN_RETURN}
        return FinishedEpisodes(
            returns,
            ended[:, _GROUP_REWARD] + last.group_reward,
            ended[:, _LENGTH],
            ended[:, _NUMBER].astype(np.int64),
            last.group > 0,
            last.reward + last.group_reward,
            last.status == Status.TERMINATED,
            np.where(is_decided, (np.sign(last.reward + last.group_reward) + 1) / 2, np.nan),
            last.team,
            measures,
        )

    def numbers(self, slots: np.ndarray) -> list[int]:
        """Return the number of the episode that each of these agents is playing."""
        return self._totals[slots, _NUMBER].astype(np.int64).tolist()

    def unfinished(self) -> dict[int, float]:
        """Return the reward so far of each unfinished episode, including its group's, by episode number."""
        rows = self._totals[self._totals[:, _LENGTH] > 0]
        return {int(row[_NUMBER]): float(row[_REWARD] + row[_GROUP_REWARD]) for row in rows}

    def forget(self, slots: np.ndarray) -> np.ndarray:
        """Abandon these agents' episodes, and return the episodes' numbers."""
        slots = slots[slots < len(self._totals)]
        abandoned = self._totals[slots]
        self._totals[slots] = 0
        return abandoned[abandoned[:, _LENGTH] > 0, _NUMBER].astype(np.int64)
