"""Plays policies without learning, on environments of their own."""

import contextlib
import random
import tempfile
import threading
from collections.abc import Callable, Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

import attrs
import numpy as np
import torch

from rltrain.config.settings import Config, EnvSettings, EvaluationSettings
from rltrain.envs.base import EnvContext, Stopped, seed_global_generators
from rltrain.envs.opening import EnvSource, open_envs
from rltrain.envs.unity.decoding import version_numbers
from rltrain.errors import RltrainError, UserError, did_you_mean
from rltrain.networks.policy import Policy
from rltrain.play.sampler import ActingPolicy, LocalSampler, Rollout, Sampler, Task
from rltrain.specs import BehaviorSpec

EVALUATION_SEED = 1_000_003  # added to the run's, so that its episodes are not those it trained on
MAX_EPISODE_TICKS = 50_000
DETERMINISTIC_SINCE = (2, 2, 1)  # the first Unity package whose agents have Deterministic Inference


class Playback:
    """A behavior that has no policy gets one from `make_policy`, or is an error.

    `deterministic` says whether policies take the likeliest actions. Given settings, each plays as in its game.
    """

    def __init__(
        self,
        sampler: Sampler,
        policies: Mapping[str, Policy],
        task: Task,
        deterministic: bool | EvaluationSettings,
        make_policy: Callable[[str, BehaviorSpec], Policy] | None = None,
    ) -> None:
        self._sampler = sampler
        self._task = task
        self._deterministic = deterministic
        self._make_policy = make_policy
        self.policies = {name: self._acting(name, policy) for name, policy in policies.items()}

    def ticks(self, with_frames: bool = False) -> Iterator[Rollout]:
        while not self._is_stopped():
            if with_frames:
                self._task = attrs.evolve(self._task, frames=self._task.frames + 1)
            rollout = self._sampler.collect(self.policies, self._task)
            self._sampler.start_step()
            for name, new in rollout.new_behaviors.items():
                if self._make_policy is None:
                    raise no_model_of(name, self.policies)
                policy = self._make_policy(name, new.spec)
                self.policies[name] = self._acting(name, policy, policy.settings.deterministic)
            yield rollout
        raise Stopped

    def spec_of(self, behavior: str, policy: Policy) -> BehaviorSpec:
        """The environment's, if it is at hand. Only that tells the Unity package of another trainer's model."""
        live = self._sampler.envs.specs if isinstance(self._sampler, LocalSampler) else {}
        return live.get(behavior, policy.spec)

    def _is_stopped(self) -> bool:
        return isinstance(self._sampler, LocalSampler) and self._sampler.envs.stop.is_set()

    def _acting(self, name: str, policy: Policy, never_samples: bool = False) -> ActingPolicy:
        how = self._deterministic
        if isinstance(how, bool):
            return ActingPolicy(policy, deterministic=how or never_samples)
        spec = self.spec_of(name, policy)
        in_unity = how.deterministic_inference and has_deterministic_inference(spec)
        return ActingPolicy(policy, deterministic=in_unity if spec.unity_version else how.deterministic)


def has_deterministic_inference(spec: BehaviorSpec) -> bool:
    """Whether Unity can take the likeliest actions. Unless that box is ticked, it samples."""
    return version_numbers(spec.unity_version) >= DETERMINISTIC_SINCE


def no_model_of(behavior: str, known: Iterable[str]) -> UserError:
    hint = did_you_mean(behavior, known)
    return UserError(f"The environment has the behavior '{behavior}', but the run has no model of it. {hint}")


class EpisodeLimit:
    """Ends the wait for an episode that never does."""

    def __init__(self) -> None:
        self._achieved = self._ticks = 0

    def tick(self, achieved: int) -> int:
        """Returns the ticks since `achieved` last rose."""
        self._ticks = 0 if achieved > self._achieved else self._ticks + 1
        self._achieved = achieved
        if self._ticks >= MAX_EPISODE_TICKS:
            raise RltrainError(
                f"An episode has not ended in {MAX_EPISODE_TICKS:,} steps. Give the agent a Max Step in Unity, "
                "or set the environment parameter max_episode_steps."
            )
        return self._ticks


def can_start_envs(settings: EnvSettings) -> bool:
    """The Editor and attached players are started by the user."""
    return bool(settings.env_path) and not settings.attach


@contextlib.contextmanager
def separate_sampler(config: Config, env: EnvSource, stop: threading.Event, **context: Any) -> Iterator[LocalSampler]:
    """Its environments leave nothing in the run's folder. `context` holds more fields of their `EnvContext`."""
    context |= {"seed": (config.env_settings.seed + EVALUATION_SEED) % 2**31, "debug": config.debug, "stop": stop}
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as logs:
        first = EnvContext(config.env_settings, config.engine_settings, log_dir=Path(logs), **context)
        with open_envs(config, env, first) as envs:
            yield LocalSampler(envs)


@contextlib.contextmanager
def seeded(seed: int) -> Iterator[None]:
    """Seeds torch, `random` and `np.random`, and restores their states afterwards."""
    python_state = random.getstate()
    numpy_state = np.random.get_state()
    with (
        torch.random.fork_rng(devices=range(torch.cuda.device_count()) if torch.cuda.is_initialized() else []),
        torch.random.fork_rng(devices=[0], enabled=torch.mps.is_available(), device_type="mps"),
    ):
        torch.manual_seed(seed)
        seed_global_generators(seed + 2**31)  # beyond the seeds that training's environments get
        try:
            yield
        finally:
            random.setstate(python_state)
            np.random.set_state(numpy_state)
