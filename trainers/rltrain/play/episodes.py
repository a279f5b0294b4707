"""Tracks each agent's episodes: their returns, their lengths, and other numbers that the env reports (measures)."""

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

MAX_NAMES = 1000  # the most names of env statistics, such as `is_success`, that one behavior tracks
MAX_LISTED = 40


class Names:
    """The names of the statistics that an env reports, up to `MAX_NAMES`. `is_success` and `chosen` always fit."""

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
        """Return the mean, the latest value, or the sum divided by `episodes`, depending on `how`."""
        divisor = episodes if self.how == "sum" else self._count
        return self._total / divisor if divisor else None


class StatByEpisode:
    """Turns a key of Unity's `StatsRecorder` into one value for each episode.

    Unity does not say which episode a value belongs to. So values are aggregated over a period, and each episode that
    ends in the period gets that aggregate. A period consists of whole rollouts.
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
        """Return the stat's aggregate once for each episode that has ended since the last call, and start over.

        If no episode has ended, the values so far are kept.
        """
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
    length: np.ndarray  # the number of decisions in the episode
    number: np.ndarray  # episodes are numbered from 0, in the order in which they began
    in_group: np.ndarray
    last_reward: np.ndarray  # the reward of the episode's last step, including the group's
    is_terminated: np.ndarray
    # 1 for a win, 0.5 for a draw and 0 for a loss, by the last reward's sign. NaN if the episode timed out, or if the
    # agent's group is still playing.
    outcome: np.ndarray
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
    """Sums the rewards and steps of each agent's current episode, for one behavior."""

    def __init__(self) -> None:
        self.begun = 0
        self._totals = np.zeros((0, 5))  # a row for each agent; its length column is 0 between episodes

    def is_earning(self) -> bool:
        """Whether any unfinished episode has a positive return so far."""
        return bool((self._totals[:, _REWARD] + self._totals[:, _GROUP_REWARD] > 0).any())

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
