"""Plays episodes without learning, and says how good they were."""

from __future__ import annotations

import math
import statistics
from collections import defaultdict
from collections.abc import Callable

import attrs

from rltrain.play.episodes import EpisodeTracker
from rltrain.play.playback import EpisodeLimit, Playback
from rltrain.play.rollout import Block


@attrs.frozen
class Score:
    """Of whole episodes, with the group's reward included. The mean is within ± `ci95` at 95% confidence."""

    mean: float
    std: float
    ci95: float
    episodes: int

    @staticmethod
    def of(rewards: list[float]) -> Score:
        count = len(rewards)
        std = statistics.stdev(rewards) if count > 1 else 0.0
        return Score(statistics.fmean(rewards), std, _student_t(count - 1) * std / math.sqrt(count), count)

    def __str__(self) -> str:
        return f"{self.mean:.3f} +/- {self.ci95:.3f} (95%), std {self.std:.3f}, over {self.episodes} episodes"


def _student_t(freedom: int) -> float:
    """The two-sided 95% point. Beyond the table, the series is right to three digits."""
    table = (0.0, 12.706, 4.303, 3.182, 2.776, 2.571)
    return table[freedom] if freedom < len(table) else 1.96 + 2.372 / freedom + 2.822 / freedom**2 + 2.556 / freedom**3


class _Sample:
    """The first `size` episodes to *begin*. Taking the first to end would favor short ones."""

    def __init__(self, size: int) -> None:
        self._size = size
        self._episodes = EpisodeTracker()
        self._ended: dict[int, float | None] = {}  # by number; None if abandoned
        self._next_number = 0
        self.rewards: list[float] = []

    @property
    def is_complete(self) -> bool:
        return len(self.rewards) == self._size

    def add(self, block: Block) -> None:
        if self.is_complete:
            return
        if block.dropped is not None:
            self._ended |= dict.fromkeys(self._episodes.forget(block.dropped).tolist())
        if block.steps and (finished := self._episodes.add(block.steps)):
            self._ended |= zip(finished.number.tolist(), finished.total.tolist(), strict=True)
        while self._next_number in self._ended and not self.is_complete:
            if (reward := self._ended.pop(self._next_number)) is not None:
                self.rewards.append(reward)
            self._next_number += 1


def evaluate(playback: Playback, episodes: int, on_progress: Callable[[float], None] | None = None) -> dict[str, Score]:
    """A behavior that has not appeared by the time that the others are done is given ten times as long."""
    samples: dict[str, _Sample] = defaultdict(lambda: _Sample(episodes))
    last_tick = math.inf
    limit = EpisodeLimit()
    for tick, rollout in enumerate(playback.ticks()):
        for block in rollout.blocks:
            samples[block.behavior].add(block)
        if samples and on_progress:
            on_progress(min(len(sample.rewards) for sample in samples.values()) / episodes)
        if samples and all(sample.is_complete for sample in samples.values()):
            last_tick = min(last_tick, 10 * tick)
            if len(samples) == len(playback.policies) or tick >= last_tick:
                break
        else:
            limit.tick(sum(len(sample.rewards) for sample in samples.values()))
    return {name: Score.of(sample.rewards) for name, sample in samples.items()}
