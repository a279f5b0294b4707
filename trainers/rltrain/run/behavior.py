"""One behavior in a run: its trainer, and the bookkeeping around it."""

from __future__ import annotations

import logging
from collections import deque

import numpy as np

from rltrain.algorithms.trainer import Trainer
from rltrain.errors import RltrainError
from rltrain.rewards.base import REWARD_TAG
from rltrain.run import stats
from rltrain.run.collector import Assignment, Block
from rltrain.run.episodes import Episodes, Finished
from rltrain.run.scores import Scores

log = logging.getLogger(__name__)

MAX_SKIPPED_STEPS = 1000  # without one good summary period between them
MAX_CARRIED_UPDATES = 8
MAX_FRUITLESS_TICKS = 500  # with NaN, and no step learned from in between
EXTRINSIC_REWARD = REWARD_TAG.format("Extrinsic")


class Behavior:
    def __init__(self, name: str, trainer: Trainer) -> None:
        self.name, self.trainer, self.config = name, trainer, trainer.config
        self.episodes, self.tally, self.scores = Episodes(), stats.Tally(), Scores(trainer.config)
        self.assignment = Assignment(trainer.policy, self.config.network_settings.deterministic, learning=True)
        self.first_step = trainer.steps
        self.latest_stats: dict[str, float] = {}
        self.stop_reason: str | None = None
        self._lengths: deque[float] = deque(maxlen=100)
        self._skipped, self._skipped_in_a_row = sum(each.skipped for each in trainer.optimizers()), 0
        self._has_lagged = self._has_warned_of_carry = False
        self.recent_observations: list[np.ndarray] | None = None
        self._first_update = trainer.updates
        self._fruitless_ticks, self._steps_at_last_loss = 0, trainer.steps
        self._publish()
        needed = getattr(trainer.settings, "buffer_init_steps", trainer.settings.buffer_size)
        if trainer.needs_env and not trainer.updates and needed > self.config.max_steps > 0:
            log.warning(
                "'%s' will learn nothing: its first update needs %s steps, and max_steps is %s. "
                "Raise that, or lower buffer_size or buffer_init_steps.",
                *(name, f"{needed:,}", f"{self.config.max_steps:,}"),
            )

    @property
    def steps(self) -> int:
        return self.trainer.steps

    @property
    def is_finished(self) -> bool:
        """A finished behavior goes on acting until the others are done too."""
        return self.stop_reason is not None or self.steps >= self.config.max_steps

    def observe(self, block: Block) -> Finished | None:
        if self.is_finished:
            return None
        if block.dropped is not None:
            self.episodes.forget(block.dropped)
        block.show_to(self.trainer)
        if block.skipped is not None:
            self._note_skipped(len(block.skipped))
        if block.steps:
            self.recent_observations = block.steps.observations
        if block.learned:
            self.trainer.updates += bool(block.learned[1])
            self._note_update(block.learned[1])
        elif block.steps:
            lag = self.trainer.updates - block.version
            self._has_lagged |= lag > 0
            if self._has_lagged:
                self.tally.add(stats.LAG, [lag])
        finished = block.steps and self.episodes.add(block.steps)
        if finished:
            self._note_episodes(finished)
        self._publish()
        return finished or None

    def is_ready(self) -> bool:
        return not self.is_finished and self.trainer.is_ready()

    def update(self) -> None:
        self._note_update(self.trainer.update())
        self._check_carried_steps()
        self._publish()

    def summarize(self, step: int) -> stats.Summary:
        self._check_skipped_steps()
        for tag, value in self.trainer.assess().items():
            self.tally.add(tag, [value], "latest")
        return self.tally.summarize(step)

    def warn_if_idle(self) -> None:
        if self.trainer.updates == self._first_update and self.steps > self.first_step:
            log.warning(
                "'%s' ended before its first update, so it has learned nothing from these %s steps.",
                *(self.name, f"{self.steps - self.first_step:,}"),
            )

    def _note_skipped(self, count: int) -> None:
        self.tally.add(stats.SKIPPED, [count], "sum")
        self._fruitless_ticks = self._fruitless_ticks + 1 if self.steps == self._steps_at_last_loss else 0
        self._steps_at_last_loss = self.steps
        if self._fruitless_ticks >= MAX_FRUITLESS_TICKS:
            raise RltrainError(
                f"'{self.name}' gets NaN or inf so often that no step is whole. The first warnings name the sensor. "
                "Look for a division by zero or runaway physics in the environment, then continue with --resume."
            )

    def _publish(self) -> None:
        self.assignment.version, self.assignment.revision = self.trainer.updates, self.trainer.revision

    def _note_episodes(self, finished: Finished) -> None:
        self.tally.add(stats.REWARD, finished.reward.tolist(), "histogram")
        self.tally.add(stats.GROUP_REWARD, finished.group_reward[finished.in_group].tolist(), "histogram")
        self.tally.add(stats.EPISODE_LENGTH, finished.length.tolist())
        if extrinsic := self.config.reward_signals.get("extrinsic"):
            self.tally.add(EXTRINSIC_REWARD, (finished.total * extrinsic.strength).tolist())
        self._lengths.extend(finished.length.tolist())
        self.trainer.on_episodes(finished.total)

    def _note_update(self, results: dict[str, float]) -> None:
        self.latest_stats |= results
        per_step = self.trainer.signals.tags(REWARD_TAG)
        for tag, value in results.items():
            if tag not in per_step:
                self.tally.add(tag, [value])
            elif tag != EXTRINSIC_REWARD and self._lengths:  # ML-Agents reports these by the episode
                self.tally.add(tag, [value * sum(self._lengths) / len(self._lengths)])

    def _check_carried_steps(self) -> None:
        """Unfinished trajectories wait for later updates. With very many agents, they wait for many."""
        updates = self.trainer.buffer.size // self.trainer.settings.buffer_size
        if updates >= MAX_CARRIED_UPDATES and not self._has_warned_of_carry:
            self._has_warned_of_carry = True
            log.warning(
                "'%s': unfinished trajectories hold %d buffers' worth of steps, which will be stale by their update. "
                "With this many agents, lower time_horizon or raise buffer_size.",
                *(self.name, updates),
            )

    def _check_skipped_steps(self) -> None:
        total = sum(optimizer.skipped for optimizer in self.trainer.optimizers())
        new, self._skipped = total - self._skipped, total
        self._skipped_in_a_row = self._skipped_in_a_row + new if new else 0
        if new:
            problem = (
                f"'{self.name}': the loss was NaN or inf, so {new} gradient steps were skipped. Look for huge "
                "rewards or observations; try normalize: true, or a lower learning_rate."
            )
            if self._skipped_in_a_row >= MAX_SKIPPED_STEPS:
                raise RltrainError(problem)
            log.warning("%s", problem)
