"""Plays policies without learning, and opens the environments for that."""

import contextlib
import random
import tempfile
import threading
from collections.abc import Callable, Container, Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

import attrs
import numpy as np
import torch

from rltrain.algorithms.base import hardware
from rltrain.config.settings import Config, EnvSettings, EvaluationSettings
from rltrain.envs.base import EnvContext, Stopped, seed_global_generators
from rltrain.envs.opening import EnvSource, open_envs
from rltrain.envs.unity.decoding import version_numbers
from rltrain.errors import RltrainError, UserError, did_you_mean
from rltrain.networks.policy import Policy
from rltrain.play.messages import ActingPolicy, Rollout, Task
from rltrain.play.sampler import LocalSampler, Sampler
from rltrain.specs import BehaviorSpec

EVALUATION_SEED = 1_000_003  # added to the run's seed, so that evaluation episodes differ from training's
MAX_EPISODE_TICKS = 50_000
DETERMINISTIC_SINCE = (2, 2, 1)  # the first Unity package whose agents have Deterministic Inference


class Playback:
    """Plays policies on a sampler, without learning. Evaluations, matches, recordings and `--inference` all use it.

    `deterministic` says whether policies take their likeliest actions. Given `EvaluationSettings`, each policy acts as
    it will in its game. `make_policy` is called for a behavior that `policies` lacks; without it, that is an error.
    `watch` is called with each tick, and may raise to end the play. Without it, the environments' stop flag ends it.
    The behaviors in `compiled` act through the compiler, which is quicker.
    """

    def __init__(
        self,
        sampler: Sampler,
        policies: Mapping[str, Policy],
        task: Task,
        deterministic: bool | EvaluationSettings,
        make_policy: Callable[[str, BehaviorSpec], Policy] | None = None,
        watch: Callable[[Rollout], None] | None = None,
        compiled: Container[str] = (),
    ) -> None:
        self._compiled = compiled
        self._sampler = sampler
        self._envs = sampler.envs if isinstance(sampler, LocalSampler) else None
        self._task = task
        self._deterministic = deterministic
        self._make_policy = make_policy
        self.watch = watch
        self.policies = {name: self._acting(name, policy) for name, policy in policies.items()}

    def ticks(self, with_frames: bool = False) -> Iterator[Rollout]:
        """Play, and yield each tick's rollout, until the caller leaves the loop or `Stopped` is raised."""
        while self.watch or not (self._envs and self._envs.stop.is_set()):
            if with_frames:
                self._task = attrs.evolve(self._task, frames=self._task.frames + 1)
            rollout = self._sampler.collect(self.policies, self._task)
            self._sampler.start_step()
            for name, new in rollout.new_behaviors.items():
                if self._make_policy is None:
                    raise no_model_of(name, self.policies)
                policy = self._make_policy(name, new.spec)
                self.policies[name] = self._acting(name, policy, policy.settings.deterministic)
            if self.watch:
                self.watch(rollout)
            yield rollout
        raise Stopped

    def restart(self, **changes: Any) -> None:
        """Begin new episodes with the next tick. `changes` sets fields of the `Task`."""
        self._task = attrs.evolve(self._task, resets=self._task.resets + 1, **changes)

    def spec_of(self, name: str, policy: Policy) -> BehaviorSpec:
        """Return the behavior's spec from the env, or else from the policy. ML-Agents' models lack sensor names."""
        return self._envs.specs.get(name, policy.spec) if self._envs else policy.spec

    def _acting(self, name: str, policy: Policy, never_samples: bool = False) -> ActingPolicy:
        how = self._deterministic
        if isinstance(how, bool):
            deterministic = how or never_samples
        else:
            deterministic = is_deterministic_in_game(self.spec_of(name, policy), how)
        return ActingPolicy(policy, deterministic=deterministic, compiled=name in self._compiled)


def is_deterministic_in_game(spec: BehaviorSpec, settings: EvaluationSettings) -> bool:
    """Whether the finished model takes its likeliest actions where it is used."""
    in_unity = settings.deterministic_inference and has_deterministic_inference(spec)
    return in_unity if spec.is_unity else settings.deterministic


def has_deterministic_inference(spec: BehaviorSpec) -> bool:
    """Whether the Unity package has the Deterministic Inference box. Unless it is ticked, Unity samples."""
    return spec.from_base_env or version_numbers(spec.unity_version) >= DETERMINISTIC_SINCE


def no_model_of(behavior: str, known: Iterable[str]) -> UserError:
    hint = did_you_mean(behavior, known)
    return UserError(f"The environment has the behavior '{behavior}', but the run has no model of it. {hint}")


class EpisodeLimit:
    """Raises an error if play makes no progress for too long, as when an episode never ends."""

    def __init__(self) -> None:
        self._achieved = self._ticks = 0

    def tick(self, achieved: int) -> int:
        """Count a tick, and return how many have passed since `achieved` last rose."""
        self._ticks = 0 if achieved > self._achieved else self._ticks + 1
        self._achieved = achieved
        if self._ticks >= MAX_EPISODE_TICKS:
            raise RltrainError(
                f"An episode has not ended in {MAX_EPISODE_TICKS:,} steps. Give the agent a Max Step in Unity, "
                "or set the environment parameter max_episode_steps."
            )
        return self._ticks


def can_start_envs(settings: EnvSettings) -> bool:
    """Whether rltrain starts the environments. The Editor and attached players are started by the user."""
    return bool(settings.env_path) and not settings.attach


@contextlib.contextmanager
def separate_sampler(config: Config, env: EnvSource, stop: threading.Event, **context: Any) -> Iterator[LocalSampler]:
    """Open environments that write nothing to the run's folder. `context` sets more fields of their `EnvContext`."""
    context |= {"seed": (config.env_settings.seed + EVALUATION_SEED) % 2**31, "debug": config.debug, "stop": stop}
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as logs:
        first = EnvContext(config.env_settings, config.engine_settings, log_dir=Path(logs), **context)
        with open_envs(config, env, first) as envs:
            yield LocalSampler(envs)


@contextlib.contextmanager
def playing(
    config: Config, env: EnvSource = None, stop: threading.Event | None = None, **context: Any
) -> Iterator[LocalSampler]:
    """Open the envs for a command that does not train, such as `eval`. Torch is set up and seeded as in training."""
    opened = separate_sampler(config, env, stop or threading.Event(), **context)
    with hardware.tuned_for_small_networks(), seeded(config.env_settings.seed), opened as sampler:
        yield sampler


@contextlib.contextmanager
def seeded(seed: int) -> Iterator[None]:
    """Seed torch, `random` and `np.random`, and restore their states afterwards."""
    python_state = random.getstate()
    numpy_state = np.random.get_state()
    with (
        torch.random.fork_rng(devices=range(torch.cuda.device_count()) if torch.cuda.is_initialized() else []),
        torch.random.fork_rng(devices=[0], enabled=torch.mps.is_available(), device_type="mps"),
    ):
        torch.manual_seed(seed)
        seed_global_generators(seed + 2**31)  # offset, so that it differs from every training env's seed
        try:
            yield
        finally:
            random.setstate(python_state)
            np.random.set_state(numpy_state)
