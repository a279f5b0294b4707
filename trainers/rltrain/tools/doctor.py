"""Plays a scene with random actions, and says what is wrong with it and with the install."""

import contextlib
import platform
import socket
import threading
import time
from collections import Counter, defaultdict
from importlib import metadata

import numpy as np
import torch

from rltrain.config.loading import behavior_from_dict
from rltrain.config.settings import Config
from rltrain.diagnosis import scene
from rltrain.diagnosis.scene import Finding, Survey
from rltrain.envs.base import Stopped, Tick
from rltrain.envs.pool import EnvPool
from rltrain.errors import RltrainError, did_you_mean
from rltrain.play.episodes import EpisodeTracker
from rltrain.play.playback import separate_sampler
from rltrain.run.hooks.curriculum import Curriculum
from rltrain.run.interrupts import stop_on_signals
from rltrain.specs import Actions, ActionSpec
from rltrain.tools.terminal import progress_bar

SECONDS = 30
ENOUGH_STEPS = 100_000
_PACKAGES = ("rltrain", "torch", "numpy", "gymnasium", "grpcio", "protobuf", "onnx", "mlagents-envs")


def install_report(config: Config) -> dict[str, str]:
    port = config.env_settings.editor_port
    try:
        socket.create_server(("127.0.0.1", port)).close()
        state = "free"
    except OSError:
        state = "taken, perhaps by another run"
    gpus = [torch.cuda.get_device_name(index) for index in range(torch.cuda.device_count())]
    return {
        "python": f"{platform.python_version()} on {platform.system()} {platform.machine()}",
        **{name: metadata.version(name) for name in _PACKAGES},
        "device": ", ".join(["cpu", *gpus]),
        "editor port": f"{port}, {state}",
    }


def examine(config: Config, steps: int | None) -> tuple[list[Finding], dict[str, Survey]]:
    """For `steps` agent steps or, with None, about half a minute. Ctrl-C or Stop in the Editor ends it early."""
    play = _RandomPlay(max(config.env_settings.seed, 0))
    stop = threading.Event()
    with stop_on_signals(stop), separate_sampler(config, None, stop) as sampler, contextlib.suppress(Stopped):
        sampler.envs.set_parameters(Curriculum(config).values)
        play.run(sampler.envs, steps)
    if (seen := play.steps + play.skipped.total()) < scene.FEWEST_STEPS:
        raise RltrainError(
            f"{seen} steps are too few to judge an environment by. Let it play {scene.FEWEST_STEPS} or more."
        )
    findings = []
    for name, survey in play.surveys.items():
        behavior = config.behaviors.get(name) or config.default_settings
        if behavior is None:
            hint = did_you_mean(name, config.behaviors)
            origin = survey.spec.advice("the Behavior Name in Behavior Parameters", "the name that the env gives")
            message = f"The config has no entry of this name. It must be {origin}. {hint}"
            findings.append(Finding("unknown_behavior", name, None, None, message))
        findings += scene.scene_findings(name, survey, behavior or behavior_from_dict({}, ""))
    for name, count in play.skipped.items():
        message = f"{count:,} steps held NaN or inf. Look for a division by zero, or a normalized vector of length 0."
        findings.append(Finding("not_a_number", name, None, None, message))
    return findings + scene.speed_findings(play.surveys, config, play.seconds_per_tick), play.surveys


class _RandomPlay:
    """Surveys each behavior under uniformly random actions."""

    def __init__(self, seed: int) -> None:
        self.surveys: dict[str, Survey] = {}
        self.skipped: Counter[str] = Counter()
        self.seconds_per_tick = 0.0
        self._trackers: dict[str, EpisodeTracker] = defaultdict(EpisodeTracker)
        self._rng = np.random.default_rng(seed)

    @property
    def steps(self) -> int:
        return sum(survey.steps for survey in self.surveys.values())

    def run(self, envs: EnvPool, steps: int | None) -> None:
        tick = envs.reset()
        started = time.perf_counter()
        ticks = 0
        with progress_bar("Playing at random") as show:
            while not envs.stop.is_set():
                actions = self._look(tick, envs)
                ticks += 1
                seconds = time.perf_counter() - started
                self.seconds_per_tick = seconds / ticks
                done = self.steps / steps if steps else max(seconds / SECONDS, self.steps / ENOUGH_STEPS)
                show(done)
                # It takes more steps than may have been asked for to tell an endless episode from a long one.
                is_unsure = any(
                    not each.episode_count and each.ticks < scene.ENDLESS_TICKS for each in self.surveys.values()
                )
                if done >= 1 and not (is_unsure and seconds < SECONDS):
                    return
                tick = envs.step(actions)

    def _look(self, tick: Tick, envs: EnvPool) -> dict[str, Actions[np.ndarray]]:
        self.skipped.update({name: len(slots) for name, slots in tick.skipped.items()})
        for name, slots in tick.dropped.items():
            self._trackers[name].forget(slots)
        for name, steps in tick.steps.items():
            if name not in self.surveys:
                self.surveys[name] = Survey(envs.specs[name])
            self.surveys[name].add(steps, self._trackers[name].add(steps))
        return {
            name: self._actions(envs.specs[name].actions, each.mask[each.endings :])
            for name, each in tick.steps.items()
        }

    def _actions(self, spec: ActionSpec, mask: np.ndarray) -> Actions[np.ndarray]:
        """`idle` takes the highest entry of each branch, so random entries make it a random choice."""
        actions = spec.idle(mask * (1 + self._rng.random(mask.shape)))
        actions.continuous[:] = self._rng.uniform(-1, 1, actions.continuous.shape)
        return actions
