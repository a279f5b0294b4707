"""Builds each behavior's trainer from its config and its demos."""

import logging
import re
import zlib

import torch

from rltrain import registry
from rltrain.algorithms.base import hardware, memory_limit
from rltrain.algorithms.base.trainer import Trainer
from rltrain.config.settings import BehaviorConfig, Config
from rltrain.demos.demonstrations import Demonstrations, Recording, widest_spec
from rltrain.demos.sources import read_recordings
from rltrain.envs.opening import split_prefix
from rltrain.envs.unity.decoding import floats_are_channels_last
from rltrain.errors import UserError, did_you_mean
from rltrain.networks.policy import Policy
from rltrain.networks.sensors import as_read
from rltrain.specs import BehaviorSpec

log = logging.getLogger(__name__)


class TrainerFactory:
    """Builds trainers. The constructor checks the device and reads the demos, before any environment starts."""

    def __init__(self, config: Config, seed: int) -> None:
        # The names of the behaviors that the config lists, or that have appeared in the environment.
        self.known_names: list[str] = []
        self._config = config
        self._seed = seed
        self._image_order = config.env_settings.float_image_order
        hardware.requested_device(config.torch_settings)
        self._recordings = {path: read_recordings(path, self._image_order) for path in sorted(config.demo_paths)}

    def config_of(self, name: str) -> BehaviorConfig:
        found = self._config.behaviors.get(name) or self._config.default_settings
        assert found
        return found

    def check_names(self, new: list[str], known: list[str]) -> None:
        """Raises if a new behavior has no entry in the config, or warns if `default_settings` covers it.

        The warning helps to find a misspelled name. There is none if the config has only `default_settings`.
        """
        listed = self._config.behaviors
        self.known_names = [*listed, *known, *new]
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

    def specs_of_demos(self) -> dict[str, BehaviorSpec]:
        """Returns each behavior's spec from its demos, for trainers that run without an environment."""
        specs = {}
        for name, behavior in self._config.behaviors.items() or [(None, self._config.default_settings)]:
            if not (behavior and behavior.demo_paths):
                raise UserError("A trainer that needs no environment takes its sensors from a demo_path. Add one.")
            recordings = self._recordings[getattr(behavior.hyperparameters, "demo_path", behavior.demo_paths[0])]
            specs[name or recordings[0].behavior] = widest_spec(recordings)
        return specs

    def build(self, name: str, spec: BehaviorSpec, config: BehaviorConfig | None = None) -> Trainer:
        config = config or self.config_of(name)
        memory = config.network_settings.memory
        demonstrations = {
            path: Demonstrations(self._recordings_for(name, spec, path), spec, memory.memory_size if memory else 0)
            for path in config.demo_paths
        }
        kind = registry.load("trainers", config.trainer_type)
        seed = seed_of(name, self._seed)

        def build_on(device: torch.device) -> Trainer:
            hardware.require_kernels(device)
            with torch.random.fork_rng(devices=[]), memory_limit.limiting_weights(), memory_limit.explained():
                torch.default_generator.manual_seed(seed)
                return kind(spec, config, device, seed, demonstrations)

        try:
            self._refuse_blind_cameras(spec, config)
            return hardware.built_on_best_device(build_on, self._config.torch_settings, kind.asynchronous)
        except UserError as error:
            raise UserError(f"Behavior '{name}': {error}") from error

    def _refuse_blind_cameras(self, spec: BehaviorSpec, config: BehaviorConfig) -> None:
        """Raises if the policy reads a camera of a build that runs without graphics, and so sends blank frames.

        Cameras are recognized by the sensor's name, because grid sensors are images too but need no rendering.
        """
        env, engine = self._config.env_settings, self._config.engine_settings
        adapter, build = split_prefix(env.env_path)
        has_several = env.num_envs > 1 or self._config.cluster_settings.worker_count > 1
        is_blind = engine.no_graphics or (engine.no_graphics_monitor and has_several)
        if not (is_blind and adapter == "unity" and build and not env.attach):
            return
        for sensor in as_read(spec, config.network_settings).observations:
            if sensor.kind == "image" and re.search("camera|render", sensor.name, re.I):
                raise UserError(
                    f"The sensor {sensor.name} sees nothing under --no-graphics. Leave that out; on a server, run "
                    f"under Xvfb. Or train without it: set network_settings.sensors.{sensor.name}.kind to ignore."
                )

    def _recordings_for(self, name: str, spec: BehaviorSpec, path: str) -> list[Recording]:
        """Returns the recordings at `path`, after checking that they fit the behavior.

        A demo does not say whether its float images are [H, W, C] or [C, H, W]. It is assumed to have the order of the
        connected game's Unity package.
        """
        recordings = self._recordings.get(path) or read_recordings(path, self._image_order)
        if misfit := next((each for each in recordings if not each.suits(spec)), None):
            table = misfit.spec.beside(spec, ("demo", "agent"))
            raise UserError(f"The demo {path} is not of this agent. Record one of '{name}' as it is now.\n{table}")
        sensors = recordings[0].spec.observations
        if self._image_order == "auto" and any(each.kind == "image" and each.dtype == "float32" for each in sensors):
            if spec.unity_version is None:
                log.warning("If Unity package 4.0.1 or later recorded %s, set float_image_order: chw.", path)
            elif not floats_are_channels_last(spec.unity_version, "auto"):
                return read_recordings(path, "chw")
        return recordings


def build_policy(spec: BehaviorSpec, config: BehaviorConfig) -> Policy:
    """Return an untrained policy of the config's trainer. Torch's global random state is left unchanged."""
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(0)
        return registry.load("trainers", config.trainer_type).make_policy(spec, config)


def seed_of(behavior: str, run_seed: int) -> int:
    """Returns a seed for one behavior. It depends on the name, and not on the order in which behaviors appear."""
    return zlib.crc32(behavior.encode(), run_seed)
