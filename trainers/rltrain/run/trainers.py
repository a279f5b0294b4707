"""Gives each behavior its trainer: a resumed one, one from another run's networks, or a new one."""

import functools
import logging
from typing import Any

import attrs
import psutil

from rltrain.algorithms.base import description
from rltrain.algorithms.base.factory import TrainerFactory
from rltrain.algorithms.base.trainer import Trainer
from rltrain.config import changes
from rltrain.config.auto_settings import AUTO
from rltrain.config.settings import BehaviorConfig, Config, NetworkSettings
from rltrain.errors import UserError
from rltrain.experience.replay import ReplayBuffer, machine_memory
from rltrain.networks.policy import Policy
from rltrain.play.messages import NewBehavior
from rltrain.run import auto, timing
from rltrain.specs import BehaviorSpec
from rltrain.store import loader
from rltrain.store.checkpoint import Checkpoint
from rltrain.store.folder import RunFolder
from rltrain.store.loader import WarmStart
from rltrain.workers import process_group

log = logging.getLogger(__name__)

MOST_STEPS = 10**9  # without a step limit, the names of checkpoints must have room for this step


class Trainers:
    """Provides each behavior's trainer.

    The constructor loads the checkpoints, so that one that does not fit is reported before any environment starts.
    """

    def __init__(self, config: Config) -> None:
        self.factory = TrainerFactory(config, config.env_settings.seed)
        self.warm_starts: dict[str, WarmStart] = {}  # the behaviors that have started from another run
        self.timed: set[str] = set()  # the behaviors whose updates `--auto` has timed
        self._config = config
        # The bytes of memory that the replay buffers of all behaviors may take together.
        self._replay_budget = min(machine_memory() // 2, psutil.virtual_memory().available)
        self._replay_allowance = 0  # the bytes of replay that `--auto` may give each of the next new behaviors
        self._replay_bytes: dict[str, int] = {}  # the largest size that each behavior's replay buffer will reach
        self._settings = config.checkpoint_settings
        self._folder = RunFolder(self._settings.run_dir)
        self.checkpoints = self._folder.checkpoints(self._settings.checkpoint) if self._settings.resume else {}
        changed = changes.since(self._folder.configuration, config) if self.checkpoints else []
        self._is_another_game = changes.alter_the_game(changed)
        self._waiting = {
            name: self._resume(saved, saved.spec)
            for name, saved in self.checkpoints.items()
            if name in config.behaviors or config.default_settings
        }
        for name, behavior in config.behaviors.items():
            if behavior.init_path and name not in self.checkpoints:
                loader.starting_point(name, behavior.init_path, self._settings)

    def expect(self, names: list[str]) -> None:
        """Divides the memory for replay among behaviors that appear together. Some is kept for any that come later."""
        left = max(self._replay_budget - sum(self._replay_bytes.values()), 0)
        self._replay_allowance = left // (len(names) + len(self._replay_bytes) + 1)

    def take(self, name: str, new: NewBehavior) -> tuple[Trainer, Checkpoint | None]:
        """Returns the behavior's trainer, and the checkpoint that it was resumed from, or None."""
        config = self.factory.config_of(name)
        self._folder.check_room_for(name, MOST_STEPS if config.stops_by_itself else config.planned_steps)
        if new.spec.spaces and (unusable := new.spec.spaces.unusable):
            log.info("'%s' does not see %s: no network can read such a space.", name, ", ".join(map(repr, unusable)))
        is_resumed = name in self._waiting
        trainer, saved = self._take_resumed(name, new.spec) if is_resumed else (self._start(name, new), None)
        self._count_replay(name, trainer)
        log.info("The networks of '%s':%s", name, description.networks_of(trainer))
        for problem in description.unfollowed_settings(trainer):
            log.warning("Behavior '%s': %s", name, problem)
        return trainer, saved

    def config_for(self, name: str, new: NewBehavior) -> tuple[BehaviorConfig, list[str]]:
        """Returns the behavior's config, and the reasons for the choices of `--auto` (empty without `--auto`)."""
        config = self.factory.config_of(name)
        return auto.chosen_for(new, config, self._replay_allowance) if config.trainer_type == AUTO else (config, [])

    def awaited(self) -> list[str]:
        """The resumed behaviors that the config lists and that have steps left, but have not appeared yet."""
        unfinished = [name for name, (each, _) in self._waiting.items() if each.steps < each.config.step_limit]
        return [name for name in unfinished if name in self._config.behaviors]

    def are_done(self) -> bool:
        """Whether a resume has nothing left to train."""
        are_finished = [trainer.steps >= trainer.config.step_limit for trainer, _ in self._waiting.values()]
        return bool(are_finished) and all(are_finished) and self._config.behaviors.keys() <= self._waiting.keys()

    def _start(self, name: str, new: NewBehavior) -> Trainer:
        config, reasons = self.config_for(name, new)
        if reasons and self._needs_timing(name):
            trial = functools.partial(self.factory.build, name, new.spec)
            config, lines = timing.timed_config(config, new, trial, self._config)
            reasons[1:1] = lines
            self.timed.add(name)
        if reasons:
            log.info("--auto chose for '%s':%s", name, "".join(f"\n  {line}" for line in reasons))
        path = loader.starting_point(name, config.init_path, self._settings)
        given = self.factory.config_of(name).network_settings
        for key in ("layer_sizes", "activation", "critic"):
            if getattr(given, key) not in (None, getattr(config.network_settings, key)):
                log.warning(
                    "--auto replaces the network_settings.%s of '%s'. Give it with --set to keep it.", key, name
                )
        build = functools.partial(self.factory.build, name, config=config)
        if path:
            start = self.warm_starts[name] = loader.initialized(
                build, new.spec, config, path, self._settings.checkpoint
            )
            if start.teacher and self._settings.inference:
                raise UserError(f"{config.trainer_type} must first learn from {path}. Play that with its own config.")
            return start.trainer
        if self._settings.resume:
            log.warning("'%s' has no checkpoint yet, and starts from step 0.", name)
        elif self._settings.initialize_from:
            loader.announce_new_behavior(name, self.factory.known_names, self._settings)
        return build(new.spec)

    def _needs_timing(self, name: str) -> bool:
        """Whether to time updates in order to choose `steps_per_update`, the device and the threads.

        That is skipped if the user set the ratio, so that a seed repeats, and under `torchrun`, whose ranks must agree.
        """
        pinned = self.factory.config_of(name).hyperparameters.pinned.get("hyperparameters", {})
        is_free = pinned.keys().isdisjoint({"steps_per_update", "reward_signal_steps_per_update"})
        return is_free and not process_group.are_launched()

    def _count_replay(self, name: str, trainer: Trainer) -> None:
        """Refuses buffers that fit in memory one by one, but not together."""
        if isinstance(buffer := trainer.buffer, ReplayBuffer):
            self._replay_bytes[name] = buffer.row_bytes * int(min(buffer.capacity, trainer.config.step_limit))
        if (total := sum(self._replay_bytes.values())) > machine_memory():
            raise UserError(
                f"The replay buffers of {len(self._replay_bytes)} behaviors need {total / 2**30:,.1f} GiB together, "
                f"and this machine has {machine_memory() / 2**30:.1f}. Lower their buffer_size, or pass --auto."
            )

    def _resume(self, saved: Checkpoint, spec: BehaviorSpec) -> tuple[Trainer, Checkpoint]:
        build = functools.partial(self.factory.build, saved.behavior, spec)
        config = self.factory.config_of(saved.behavior)
        trainer = build(auto.chosen_before(saved, config) if config.trainer_type == AUTO else config)
        resumed = loader.resume(trainer, saved, build)
        _require_same_meaning(saved, trainer.policy)
        return trainer, resumed

    def _take_resumed(self, name: str, live: BehaviorSpec) -> tuple[Trainer, Checkpoint]:
        trainer, saved = self._waiting.pop(name)
        spec = saved.spec_for(live)
        # Build the trainer again if the env's spec differs in a detail, such as image compression or action bounds.
        if spec != trainer.spec or spec.spaces != trainer.spec.spaces:
            trainer, saved = self._resume(self.checkpoints[name], spec)
        loader.restore_torch_random_state(saved, trainer.device)
        changed = changes.listed(changes.between(self.checkpoints[name].settings, attrs.asdict(trainer.config)))
        log.info("Resuming '%s' from step %s.%s", name, f"{saved.step:,}", changed and f" What has changed:{changed}")
        replay = self._folder.replay_of(name)
        if getattr(trainer.settings, "save_replay_buffer", False) and replay.exists():
            if self._is_another_game:
                log.info("The saved replay of '%s' is left out, as it may hold the rewards of the old settings.", name)
            else:
                trainer.buffer.load(replay)
        return trainer, saved


def _require_same_meaning(saved: Checkpoint, policy: Policy) -> None:
    """Raises if a setting has changed that keeps the weights' shapes but alters their meaning, like `activation`."""

    def meaning(network: NetworkSettings) -> dict[str, Any]:
        return {
            "activation": policy.activation_under(network),
            "critic": {"activation": policy.activation_under(network.for_critic)},
            "sensors": attrs.asdict(network)["sensors"] or {},
        }

    if changed := list(changes.between(meaning(saved.network), meaning(policy.settings), ("network_settings",))):
        raise UserError(
            f"The checkpoint of '{saved.behavior}' cannot be resumed, as these settings alter its networks:"
            f"{changes.listed(changed)}\nChange them back, or train under a new --run-id."
        )
