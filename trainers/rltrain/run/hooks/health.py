"""Says so when a run is not learning, and ends one that cannot."""

import logging
from collections.abc import Sequence

import attrs

from rltrain.errors import RltrainError
from rltrain.play.episodes import FinishedEpisodes
from rltrain.play.rollout import Block
from rltrain.report import stats
from rltrain.run.behavior import Behavior
from rltrain.run.hook import Every, Hook

log = logging.getLogger(__name__)

MAX_SKIPPED_STEPS = 1000  # gradient steps, without one good summary period between them
MAX_FRUITLESS_TICKS = 500  # with NaN, and no step learned from in between
MAX_CARRIED_UPDATES = 8


@attrs.define(eq=False)
class _Vitals:
    """One behavior's counts, as they were at its start or at the last check."""

    summaries: Every
    first_step: int
    first_update: int
    updates: int
    skipped: int
    skipped_in_a_row: int = 0
    steps_at_last_nan: int = -1
    fruitless_ticks: int = 0
    has_warned_of_carry: bool = False


class HealthChecks(Hook):
    """`listed` are the behaviors that the config names."""

    def __init__(self, listed: Sequence[str]) -> None:
        self._listed = listed
        self._vitals: dict[Behavior, _Vitals] = {}

    def on_new_behaviors(self, behaviors: Sequence[Behavior]) -> None:
        for behavior in behaviors:
            trainer = behavior.trainer
            summaries = Every(behavior.config.summary_freq, behavior)
            self._vitals[behavior] = _Vitals(
                summaries, trainer.steps, trainer.updates, trainer.updates, _skipped(behavior)
            )
            buffer_size = trainer.settings.buffer_size
            needed = min(getattr(trainer.settings, "buffer_init_steps", buffer_size), buffer_size)
            if trainer.needs_env and not trainer.updates and needed > behavior.config.max_steps > 0:
                log.warning(
                    "'%s' will learn nothing: its first update needs %s steps, and max_steps is %s. "
                    "Raise that, or lower buffer_size or buffer_init_steps.",
                    *(behavior.name, f"{needed:,}", f"{behavior.config.max_steps:,}"),
                )
            if not trainer.needs_env and any(sensor.kind == "entities" for sensor in trainer.spec.observations):
                log.warning(
                    "For Unity package 2.x, export '%s' again with: rltrain export RUN --unity-version 2.0.1",
                    behavior.name,
                )

    def on_steps(self, behavior: Behavior, block: Block, episodes: FinishedEpisodes | None) -> None:
        if block.skipped is None or behavior.is_finished:
            return
        vitals = self._vitals[behavior]
        behavior.tally.add(stats.SKIPPED, [len(block.skipped)], "sum")
        vitals.fruitless_ticks = vitals.fruitless_ticks + 1 if behavior.steps == vitals.steps_at_last_nan else 0
        vitals.steps_at_last_nan = behavior.steps
        if vitals.fruitless_ticks >= MAX_FRUITLESS_TICKS:
            raise RltrainError(
                f"'{behavior.name}' gets NaN or inf so often that no step is whole. The first warnings name the "
                "sensor. Look for a division by zero or runaway physics in the environment, then --resume."
            )

    def after_learning(self, behavior: Behavior) -> None:
        vitals = self._vitals[behavior]
        if behavior.trainer.updates > vitals.updates and not vitals.has_warned_of_carry:
            vitals.updates = behavior.trainer.updates
            self._check_carried_steps(behavior, vitals)
        if vitals.summaries.is_due():
            self._check_skipped_steps(behavior, vitals)

    def finish(self) -> None:
        for behavior, vitals in self._vitals.items():
            if behavior.trainer.updates == vitals.first_update and behavior.steps > vitals.first_step:
                log.warning(
                    "'%s' ended before its first update, so it has learned nothing from these %s steps.",
                    *(behavior.name, f"{behavior.steps - vitals.first_step:,}"),
                )
        seen = [behavior.name for behavior in self._vitals]
        if seen and (absent := [name for name in self._listed if name not in seen]):
            log.warning("The config's %s never appeared. The environment had %s.", absent, seen)

    def _check_carried_steps(self, behavior: Behavior, vitals: _Vitals) -> None:
        """Unfinished trajectories wait for later updates. With very many agents, they wait for many."""
        buffers = behavior.trainer.buffer.size // behavior.trainer.settings.buffer_size
        if buffers >= MAX_CARRIED_UPDATES:
            vitals.has_warned_of_carry = True
            log.warning(
                "'%s': unfinished trajectories hold %d buffers' worth of steps, which will be stale by their update. "
                "With this many agents, lower time_horizon or raise buffer_size.",
                *(behavior.name, buffers),
            )

    def _check_skipped_steps(self, behavior: Behavior, vitals: _Vitals) -> None:
        new = _skipped(behavior) - vitals.skipped
        vitals.skipped += new
        vitals.skipped_in_a_row = vitals.skipped_in_a_row + new if new else 0
        problem = (
            f"'{behavior.name}': the loss was NaN or inf, so {new} gradient steps were skipped. Look for huge "
            "rewards or observations; try normalize: true, or a lower learning_rate."
        )
        if vitals.skipped_in_a_row >= MAX_SKIPPED_STEPS:
            raise RltrainError(problem)
        if new:
            log.warning("%s", problem)


def _skipped(behavior: Behavior) -> int:
    return sum(optimizer.skipped for optimizer in behavior.trainer.optimizers())
