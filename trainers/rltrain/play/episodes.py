"""Adds up each agent's episode."""

import logging
import math
from collections.abc import Iterable

import attrs
import numpy as np

from rltrain.envs.base import Aggregation
from rltrain.envs.measures import OWN_RETURN, SUCCESS, Measures
from rltrain.play.sampler import Block
from rltrain.specs import Status, Steps, with_room_for

log = logging.getLogger(__name__)


Stats = list[tuple[str, float, Aggregation]]

MAX_NAMES = 1000  # for each behavior
MAX_LISTED = 40


class Names:
    """The measures that one behavior has had. `is_success` and the `chosen` one always find room."""

    def __init__(self, chosen: str | None = None) -> None:
        self.seen = set[str]()
        self._favored = {SUCCESS, chosen}
        self._is_full = False

    def admit(self, name: str) -> bool:
        if len(self.seen) < MAX_NAMES or name in self._favored:
            self.seen.add(name)
        elif name not in self.seen and not self._is_full:
            self._is_full = True
            log.warning("The env has over %d measures, the limit. Those from '%s' on are left out.", MAX_NAMES, name)
        return name in self.seen

    def by_name(self, episodes: Iterable[Measures | None]) -> dict[str, list[float]]:
        """Each measure's values. An env that gives `is_success` has failed where it gives none, as at a time limit."""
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
    """One key of Unity's `StatsRecorder`, over a stretch of play."""

    how: Aggregation
    _total: float = 0.0
    _count: int = 0

    def add(self, value: float) -> None:
        if math.isfinite(value):
            self._total = value if self.how == "latest" else self._total + value
            self._count = 1 if self.how == "latest" else self._count + 1

    def over(self, episodes: int) -> float | None:
        """A sum is given by the episode, so that stretches of any length compare."""
        divisor = episodes if self.how == "sum" else self._count
        return self._total / divisor if divisor else None


class StatByEpisode:
    """Such a key belongs to no episode, so each that ends in a stretch of play gets the value of that stretch.

    A stretch is of whole rollouts, as one from a worker does not tell in which of its ticks a value came.
    """

    def __init__(self, how: Aggregation = "mean") -> None:
        self._stat = RecordedStat(how)
        self._episodes = 0
        self._open_stats: Stats = []  # of the rollout under way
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
        """A value for each episode of the stretch, which ends here unless it has none."""
        if not (episodes := self._episodes):
            return []
        value = self._stat.over(episodes)
        self._stat = RecordedStat(self.how)
        self._episodes = 0
        return [] if value is None else [value] * episodes


def warn_of_absent(behavior: str, measure: str, seen: Iterable[str], consequence: str) -> None:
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
    number: np.ndarray  # in the order in which episodes began, from 0
    in_group: np.ndarray
    last_reward: np.ndarray  # with the group's
    is_terminated: np.ndarray
    outcome: np.ndarray  # 1, 0.5 or 0 by the last reward's sign; NaN after a time-out, or if mates play on
    measures: list[Measures | None] = attrs.Factory(lambda self: [None] * len(self.reward), takes_self=True)

    @property
    def total(self) -> np.ndarray:
        return self.reward + self.group_reward


class EpisodeTracker:
    """Follows the agents of one behavior, by slot."""

    def __init__(self) -> None:
        self.begun = 0
        self._totals = np.zeros((0, 5))  # by slot; a length of 0 marks one that is free

    def add_block(self, block: Block) -> FinishedEpisodes | None:
        if block.dropped is not None:
            self.forget(block.dropped)
        return self.add(block.steps) if block.steps else None

    def add(self, steps: Steps) -> FinishedEpisodes | None:
        slots = steps.agent
        endings = steps.endings
        self._totals = totals = with_room_for(slots, self._totals)
        ended = None
        if endings:
            ended = totals[slots[:endings]]
            totals[slots[:endings]] = 0
            groups_still_playing = totals[totals[:, _LENGTH] > 0, _GROUP]

        deciding = totals[slots[endings:]]
        is_under_way = deciding[:, _LENGTH] > 0  # a reward before the first action belongs to none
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
            measures,
        )

    def unfinished(self) -> dict[int, float]:
        """The reward so far, with the group's, of each episode under way, by its number."""
        rows = self._totals[self._totals[:, _LENGTH] > 0]
        return {int(row[_NUMBER]): float(row[_REWARD] + row[_GROUP_REWARD]) for row in rows}

    def forget(self, slots: np.ndarray) -> np.ndarray:
        """Abandon these agents' episodes, and return the episodes' numbers."""
        slots = slots[slots < len(self._totals)]
        abandoned = self._totals[slots]
        self._totals[slots] = 0
        return abandoned[abandoned[:, _LENGTH] > 0, _NUMBER].astype(np.int64)
