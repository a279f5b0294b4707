"""Builds each behavior's trainer: from its config, its demos, and a checkpoint to resume or start from."""

import functools
import logging
import zlib

import attrs
import torch

from rltrain import registry
from rltrain.algorithms.trainer import Trainer
from rltrain.config.settings import BehaviorConfig, Config
from rltrain.demos.demonstrations import Demonstrations
from rltrain.demos.loading import read_recordings
from rltrain.demos.recording import Recording
from rltrain.envs.unity.decoding import floats_are_channels_last
from rltrain.errors import UserError, did_you_mean
from rltrain.run import checkpoint, hardware, restoring, resuming
from rltrain.run.checkpoint import Checkpoint
from rltrain.run.folder import RunFolder
from rltrain.run.saving import REPLAY
from rltrain.specs import BehaviorSpec

log = logging.getLogger(__name__)


class Roster:
    """Whatever can be checked before an environment starts is checked when this is made."""

    def __init__(self, config: Config, folder: RunFolder, restores: bool = True) -> None:
        self._config, self._folder = config, folder
        settings = config.checkpoint_settings
        hardware.requested_device(config.torch_settings)
        order = config.env_settings.float_image_order
        self.recordings = {path: read_recordings(path, order) for path in sorted(config.demo_paths)}
        self.saved: dict[str, Checkpoint] = {}
        if not restores:  # a worker is handed its weights
            return
        if settings.resume:
            self.saved = {name: checkpoint.load(folder.of(name), settings.checkpoint) for name in folder.behaviors()}
        for name, saved in self.saved.items():
            if name in config.behaviors or config.default_settings:
                build = functools.partial(self.new_trainer, name, saved.spec)
                resuming.resume(build(), saved, build)
        for name, behavior in config.behaviors.items():
            if behavior.init_path and name not in self.saved:
                restoring.starting_point(name, behavior.init_path, settings)

    def config_of(self, name: str) -> BehaviorConfig:
        found = self._config.behaviors.get(name) or self._config.default_settings
        assert found
        return found

    def check_names(self, new: list[str], known: list[str]) -> None:
        """A typo in a behavior's name must not pass unseen, even where the defaults cover it."""
        listed = self._config.behaviors
        for name in new:
            if name in listed or (self._config.default_settings and not listed):
                continue
            unmatched = [each for each in listed if each not in (*new, *known)]
            both = (
                f"The environment's behavior '{name}' has no entry in the config. "
                f"The environment has {[*known, *new]}, and the config has {list(listed)}."
            )
            hint = f" {did_you_mean(name, unmatched)}" if unmatched else ""
            if not self._config.default_settings:
                raise UserError(f"{both}{hint} Add an entry of that name, or default_settings.")
            log.warning("%s It trains with default_settings.", both)

    def trainer_for(self, name: str, spec: BehaviorSpec) -> Trainer:
        settings = self._config.checkpoint_settings
        if saved := self.saved.get(name):
            return self._resumed(saved, spec)
        if path := restoring.starting_point(name, self.config_of(name).init_path, settings):
            return restoring.initialized(functools.partial(self.new_trainer, name), spec, path, settings.checkpoint)
        if settings.resume:
            log.warning("'%s' has no checkpoint yet, and starts from step 0.", name)
        return self.new_trainer(name, spec)

    def is_done(self) -> bool:
        """Whether a resume has nothing left to train."""
        configs = dict.fromkeys(self.saved, self._config.default_settings) | self._config.behaviors
        wanted = {name: config.max_steps for name, config in configs.items() if config}
        return bool(wanted) and all(name in self.saved and self.saved[name].step >= wanted[name] for name in wanted)

    def _resumed(self, saved: Checkpoint, spec: BehaviorSpec) -> Trainer:
        name = saved.behavior
        build = functools.partial(self.new_trainer, name, saved.spec_for(spec))
        trainer = build()
        self.saved[name] = resuming.resume(trainer, saved, build)
        resuming.restore_torch_random_state(saved, trainer.device)
        changed = resuming.listed(list(resuming.changes(saved.settings, attrs.asdict(trainer.config))))
        log.info("Resuming '%s' from step %s.%s", name, f"{saved.step:,}", changed and f" What has changed:{changed}")
        replay = self._folder.of(name) / REPLAY
        if getattr(trainer.settings, "save_replay_buffer", False) and replay.exists():
            trainer.buffer.load(replay)
        return trainer

    def seed_of(self, name: str) -> int:
        """Its own, so that it does not depend on which behaviors came before."""
        return zlib.crc32(name.encode(), self._config.env_settings.seed)

    def new_trainer(self, name: str, spec: BehaviorSpec, config: BehaviorConfig | None = None) -> Trainer:
        config, seed = config or self.config_of(name), self.seed_of(name)
        memory = config.network_settings.memory
        demonstrations = {}
        for path in config.demo_paths:
            if path not in self.recordings:
                self.recordings[path] = read_recordings(path, self._config.env_settings.float_image_order)
            if misfit := next((each for each in self.recordings[path] if not each.suits(spec)), None):
                table = misfit.spec.beside(spec, ("demo", "agent"))
                raise UserError(f"The demo {path} is not of this agent. Record one of '{name}' as it is now.\n{table}")
            demonstrations[path] = Demonstrations(
                self._as_written_by(spec, path), spec, memory.memory_size if memory else 0
            )
        kind = registry.load("trainers", config.trainer_type)
        device = hardware.device_for(spec, self._config.torch_settings, kind.asynchronous)
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(seed)
            try:
                return kind(spec, config, device, seed, demonstrations)
            except UserError as error:
                raise UserError(f"Behavior '{name}': {error}") from error

    def _as_written_by(self, spec: BehaviorSpec, path: str) -> list[Recording]:
        """A demo does not say how its float images are ordered, but the connected player's version does."""
        order, sensors = self._config.env_settings.float_image_order, self.recordings[path][0].spec.observations
        if order == "auto" and any(each.kind == "image" and each.dtype == "float32" for each in sensors):
            if spec.unity_version is None:
                log.warning("If Unity package 4.0.1 or later recorded %s, set float_image_order: chw.", path)
            elif not floats_are_channels_last(spec.unity_version, order):
                return read_recordings(path, "chw")
        return self.recordings[path]
