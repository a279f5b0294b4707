"""Builds each behavior's trainer, chooses its device and threads, and schedules its updates around game frames."""

import logging
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

from rltrain.algorithms.base import description, hardware
from rltrain.play.messages import NewBehavior, Policies, Rollout
from rltrain.run.behavior import Behavior
from rltrain.run.pacing import WaitBudget, backlog_of
from rltrain.run.plan import RunPlan
from rltrain.run.timing import UpdateTimer, thread_counts
from rltrain.run.trainers import Trainers
from rltrain.workers.asynchronous import share_weights

log = logging.getLogger(__name__)

# A3C's workers may run this many steps ahead. They learn by themselves, so they wait only if the run is paused.
ASYNCHRONOUS_BACKLOG = 1000


class Learner:
    """Holds the behaviors of a run. Under `torchrun`, each rank has its own learner."""

    def __init__(self, plan: RunPlan, trainers: Trainers) -> None:
        self.behaviors: dict[str, Behavior] = {}
        self._plan = plan
        self._trainers = trainers
        self._wait_budget = WaitBudget()
        self._waiting_since: float | None = None
        self._shared: tempfile.TemporaryDirectory[str] | None = None

    def policies(self) -> Policies:
        return {name: behavior.acting_policy() for name, behavior in self.behaviors.items()}

    def admit(self, rollout: Rollout) -> list[Behavior]:
        """Builds and returns the rollout's new behaviors. If one cannot be built, none is added."""
        if not (names := [name for name in rollout.new_behaviors if name not in self.behaviors]):
            return []
        self._trainers.factory.check_names(names, list(self.behaviors))
        self._trainers.expect(names)
        new = {name: self._build(name, rollout.new_behaviors[name]) for name in names}
        self.behaviors |= new
        self._waiting_since = None
        return list(new.values())

    def note_stats(self, rollout: Rollout) -> None:
        """Gives the environments' own stats, which belong to no behavior, to every unfinished behavior."""
        for behavior in self.behaviors.values():
            if not behavior.is_finished:
                behavior.note_stats(rollout.stats)
            if rollout.statistics:  # checkpoints and models store them with the spec
                for owner in (behavior.trainer, behavior.trainer.policy):
                    owner.spec = owner.spec.with_statistics(rollout.statistics)

    def fill_frame(self, is_stepping: Callable[[], bool], rollout: Rollout) -> None:
        """Runs updates for the behaviors that have `max_updates_per_step`, while the game computes its next frame.

        Required updates come first, and spare time is used for extra ones. Even required ones are skipped once the game
        has waited too long. An env in this process cannot run in parallel, so its spare time is as long as its last
        step took.
        """
        if not (paced := [behavior for behavior in self.behaviors.values() if behavior.is_paced]):
            return
        budget = self._wait_budget
        budget.add_tick(rollout.game_seconds)
        started = time.perf_counter()
        elapsed = overlapped = 0.0
        while paced and budget.seconds > 0:
            if is_free := is_stepping():
                overlapped = elapsed
            elif elapsed >= budget.seconds:
                break
            has_spare_time = is_free or elapsed < rollout.env_seconds
            paced = [behavior for behavior in paced if behavior.update_once(has_spare_time)]
            elapsed = time.perf_counter() - started
        budget.seconds -= elapsed - overlapped

    def is_done(self) -> bool:
        """Whether all behaviors have finished. The run waits `timeout_wait` for a resumed one that has not appeared."""
        if not self.behaviors or not all(behavior.is_finished for behavior in self.behaviors.values()):
            return False
        if not (awaited := self._trainers.awaited()):
            return True
        if self._waiting_since is None:
            log.info("The other behaviors are done. Waiting for %s to appear.", awaited)
            self._waiting_since = time.monotonic()
        return time.monotonic() - self._waiting_since > self._plan.config.env_settings.timeout_wait

    def close(self) -> None:
        if self._shared:
            self._shared.cleanup()

    def _build(self, name: str, new: NewBehavior) -> Behavior:
        trainer, resumed = self._trainers.take(name, new)
        settings = self._plan.config.torch_settings
        hardware.compile_updates(trainer, settings, threaded=self._plan.sampling == "thread")
        acting: dict[str, Any] = {
            "deterministic": trainer.config.network_settings.deterministic,
            "compiled": hardware.compiles_acting(trainer, settings),
            "backlog": backlog_of(trainer),
            "learns_from_opponents": getattr(trainer, "learns_from_opponents", False),
        }
        if trainer.asynchronous:
            self._shared = self._shared or tempfile.TemporaryDirectory(prefix="rltrain-", ignore_cleanup_errors=True)
            acting |= {"shared_weights": Path(self._shared.name, str(id(trainer))), "backlog": ASYNCHRONOUS_BACKLOG}
            share_weights(trainer, acting["shared_weights"])
        log.info("Training '%s' %s", name, description.overview_of(trainer))
        behavior = Behavior(name, trainer, new.teams, resumed, hardware.update_threads(trainer, settings), acting)
        behavior.image_precision = hardware.image_precision(trainer, settings)
        # Under torchrun, updates must not depend on timing, as all ranks have to take the same gradient steps.
        behavior.is_paced = bool(getattr(trainer.settings, "max_updates_per_step", None)) and not self._plan.has_ranks
        # Paced updates depend on the clock, so waiting for the slowest build would not make the run repeat exactly.
        acting["needs_lockstep"] = not behavior.is_paced or self._plan.config.env_settings.num_envs == 1
        if name in self._trainers.timed:
            behavior.timer = UpdateTimer(name, trainer, new.agents, thread_counts(trainer, self._plan.config))
        if resumed:
            behavior.scores.load_state_dict(resumed.run["scores"], resumed.step)
        behavior.scores.plateau.is_warm_start |= name in self._trainers.warm_starts
        return behavior
