"""Scores policies by playing whole episodes."""

from __future__ import annotations

import math
import statistics
from collections import defaultdict
from collections.abc import Callable, Collection

import attrs
import numpy as np

from rltrain.envs.measures import SUCCESS, Measures
from rltrain.errors import score_text
from rltrain.play.episodes import EpisodeTracker, Names, RecordedStat, Stats
from rltrain.play.messages import Block
from rltrain.play.playback import EpisodeLimit, Playback
from rltrain.specs import with_room_for


@attrs.frozen
class Score:
    """The result of an evaluation.

    `mean` and `std` are of the episodes' returns, including group rewards. The true mean is within ± `ci95` of `mean`,
    at 95% confidence. `measures` has the mean of each measure that the env reported, by name. `jitter` is the mean
    change of a continuous action, which runs from -1 to 1, between two decisions. It is None without such actions.
    """

    mean: float
    std: float
    ci95: float
    episodes: int
    measures: dict[str, float] = attrs.field(factory=dict, hash=False)
    # The 95% confidence interval of each measure that is reported per episode.
    measure_ci95: dict[str, float] = attrs.field(factory=dict, eq=False, repr=False)
    jitter: float | None = None

    @staticmethod
    def of(rewards: list[float]) -> Score:
        count = len(rewards)
        std = statistics.stdev(rewards) if count > 1 else 0.0
        return Score(statistics.fmean(rewards), std, _student_t(count - 1) * std / math.sqrt(count), count)

    def __str__(self) -> str:
        mean, ci95, std = (score_text(each, self.mean) for each in (self.mean, self.ci95, self.std))
        return f"{mean} +/- {ci95} (95%), std {std}, over {self.episodes} episodes"


def _student_t(freedom: int) -> float:
    """Return Student's t for a two-sided 95% interval. Past the table, a series gives it to three digits."""
    table = (0.0, 12.706, 4.303, 3.182, 2.776, 2.571)
    return table[freedom] if freedom < len(table) else 1.96 + 2.372 / freedom + 2.822 / freedom**2 + 2.556 / freedom**3


class _Jitter:
    """Averages how much each agent's continuous actions change between the decisions of an episode."""

    def __init__(self) -> None:
        self._total = 0.0
        self._count = 0
        self._previous: np.ndarray | None = None  # [slots, continuous], and NaN before an episode's first decision

    def add(self, block: Block) -> None:
        steps = block.steps
        for slots in (block.dropped, block.skipped, steps.agent[: steps.endings] if steps else None):
            if slots is not None and self._previous is not None:
                self._previous[slots[slots < len(self._previous)]] = np.nan
        if steps and block.decisions and (actions := block.decisions.env_continuous).size:
            slots = steps.agent[steps.endings :]
            self._previous = with_room_for(slots, actions[:0] if self._previous is None else self._previous, np.nan)
            changes = np.abs(actions - self._previous[slots])
            self._previous[slots] = actions
            self._total += float(np.nansum(changes))
            self._count += int(np.count_nonzero(~np.isnan(changes)))

    def mean(self) -> float | None:
        return self._total / self._count if self._count else None


class _Sample:
    """Collects the results of the first `size` episodes that begin. The first ones to end would be the short ones.

    Values from Unity's StatsRecorder belong to no episode, so all are counted until the last of these episodes ends.
    """

    def __init__(self, size: int) -> None:
        self._size = size
        self._episodes = EpisodeTracker()
        # Each ended episode's return and measures, by episode number. An abandoned episode has None.
        self._ended: dict[int, tuple[float, Measures | None] | None] = {}
        self._next_number = 0
        self._endings = 0
        self._names = Names()
        self._jitter = _Jitter()
        self._measures: list[Measures | None] = []
        self._stats: dict[str, RecordedStat] = {}
        self.rewards: list[float] = []

    @property
    def is_complete(self) -> bool:
        return len(self.rewards) == self._size

    def add_stats(self, stats: Stats) -> None:
        for name, value, how in () if self.is_complete else stats:
            if self._names.admit(name):
                self._stats.setdefault(name, RecordedStat(how)).add(value)

    def add(self, block: Block) -> None:
        if self.is_complete:
            return
        self._jitter.add(block)
        if block.dropped is not None:
            self._ended |= dict.fromkeys(self._episodes.forget(block.dropped).tolist())
        if block.steps and (finished := self._episodes.add(block.steps)):
            results = zip(finished.total.tolist(), finished.measures, strict=True)
            self._ended |= zip(finished.number.tolist(), results, strict=True)
            self._endings += len(finished.number)
        self._take_ended()

    def cut_short(self) -> None:
        """Count the unfinished episodes, with their reward so far."""
        self._ended |= {number: (reward, None) for number, reward in self._episodes.unfinished().items()}
        self._take_ended()

    def _take_ended(self) -> None:
        while self._next_number in self._ended and not self.is_complete:
            if result := self._ended.pop(self._next_number):
                self.rewards.append(result[0])
                self._measures.append(result[1])
            self._next_number += 1

    def score(self) -> Score:
        means = {name: stat.over(self._endings) for name, stat in self._stats.items()}
        by_episode = {name: Score.of(values) for name, values in self._names.by_name(self._measures).items()}
        means |= {name: each.mean for name, each in by_episode.items()}
        in_order = sorted(means, key=lambda name: (name != SUCCESS, name))
        measures = {name: mean for name in in_order if (mean := means[name]) is not None}
        intervals = {name: each.ci95 for name, each in by_episode.items()}
        return attrs.evolve(
            Score.of(self.rewards), measures=measures, measure_ci95=intervals, jitter=self._jitter.mean()
        )


def evaluate(
    playback: Playback,
    episodes: int,
    on_progress: Callable[[float], None] | None = None,
    behaviors: Collection[str] | None = None,
    patience: float = math.inf,
) -> dict[str, Score]:
    """Play `episodes` episodes for each of `behaviors` (by default, all), and return their scores.

    If a behavior has not appeared when the others are done, play continues for ten times as long. After `patience`
    ticks without a finished episode, the unfinished ones count with their reward so far. `on_progress` gets the share
    done.
    """
    samples: dict[str, _Sample] = defaultdict(lambda: _Sample(episodes))
    last_tick = math.inf
    limit = EpisodeLimit()
    for tick, rollout in enumerate(playback.ticks()):
        blocks = [block for block in rollout.blocks if behaviors is None or block.behavior in behaviors]
        if rollout.stats:
            for name in dict.fromkeys([*samples, *(block.behavior for block in blocks)]):
                samples[name].add_stats(rollout.stats)
        for block in blocks:
            samples[block.behavior].add(block)
        if samples and on_progress:
            on_progress(min(len(sample.rewards) for sample in samples.values()) / episodes)
        if samples and all(sample.is_complete for sample in samples.values()):
            last_tick = min(last_tick, 10 * tick)
            if len(samples) == len(behaviors or playback.policies) or tick >= last_tick:
                break
        elif limit.tick(sum(len(sample.rewards) for sample in samples.values())) >= patience:
            for sample in samples.values():
                sample.cut_short()
            break
    return {name: sample.score() for name, sample in samples.items() if sample.rewards}
