"""Plays episodes without learning, and says how good they were."""

from __future__ import annotations

import math
import statistics
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping

import attrs

from rltrain.envs.base import Stopped
from rltrain.errors import RltrainError, UserError, did_you_mean
from rltrain.networks.policy import Policy
from rltrain.run.collector import Assignment, Block, Collector, Orders, Report
from rltrain.run.episodes import Episodes
from rltrain.specs import BehaviorSpec

MAX_EPISODE_TICKS = 50_000
Improviser = Callable[[str, BehaviorSpec], Policy]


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


def orders_for(policies: Mapping[str, Policy], deterministic: bool) -> Orders:
    return Orders({name: Assignment(policy, deterministic) for name, policy in policies.items()})


def play(collector: Collector, orders: Orders, improvise: Improviser | None = None) -> Iterator[Report]:
    """Tick after tick. A behavior that has no policy gets one from `improvise`, or is an error."""
    while True:
        if collector.envs.stop.is_set():
            raise Stopped
        report = collector.collect(orders)
        for name, (spec, _) in report.newcomers.items():
            if improvise is None:
                raise UserError(
                    f"The environment has the behavior '{name}', but the run has no model of it. "
                    f"{did_you_mean(name, orders.assignments)}"
                )
            orders.assignments[name] = Assignment(improvise(name, spec))
        yield report


class Patience:
    """Ends the wait for an episode that never does."""

    def __init__(self) -> None:
        self._achieved = self._ticks = 0

    def tick(self, achieved: int) -> None:
        self._achieved, self._ticks = achieved, 0 if achieved > self._achieved else self._ticks + 1
        if self._ticks >= MAX_EPISODE_TICKS:
            raise RltrainError(
                f"An episode has not ended in {MAX_EPISODE_TICKS:,} steps. Give the agent a Max Step in Unity, "
                "or set the environment parameter max_episode_steps."
            )


class _Sample:
    """The first `size` episodes to *begin*. Taking the first to end would favor short ones."""

    def __init__(self, size: int) -> None:
        self._size, self._episodes = size, Episodes()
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


def evaluate(
    collector: Collector, orders: Orders, episodes: int, improvise: Improviser | None = None
) -> dict[str, Score]:
    """A behavior that has not appeared by the time that the others are done is given ten times as long."""
    samples: dict[str, _Sample] = defaultdict(lambda: _Sample(episodes))
    last_tick, patience = math.inf, Patience()
    for tick, report in enumerate(play(collector, orders, improvise)):
        for block in report.blocks:
            samples[block.behavior].add(block)
        if samples and all(sample.is_complete for sample in samples.values()):
            last_tick = min(last_tick, 10 * tick)
            if len(samples) == len(orders.assignments) or tick >= last_tick:
                break
        else:
            patience.tick(sum(len(sample.rewards) for sample in samples.values()))
    return {name: Score.of(sample.rewards) for name, sample in samples.items()}
