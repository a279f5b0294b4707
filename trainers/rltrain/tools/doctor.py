"""`rltrain doctor`: plays a scene with random actions, and reports problems with it and with the installation."""

import contextlib
import platform
import socket
import threading
import time
from collections import Counter, defaultdict
from collections.abc import Iterator
from importlib import metadata

import numpy as np
import torch

from rltrain.config.loading import behavior_from_dict
from rltrain.config.settings import Config
from rltrain.diagnosis import scene
from rltrain.diagnosis.scene import Finding, Survey
from rltrain.envs.base import Stopped
from rltrain.envs.pool import EnvPool
from rltrain.errors import RltrainError, did_you_mean
from rltrain.play.episodes import EpisodeTracker
from rltrain.play.playback import playing
from rltrain.run.hooks.curriculum import Curriculum
from rltrain.run.interrupts import stop_on_signals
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
    """Play `steps` agent steps, or about half a minute. Returns the findings, and each behavior's survey.

    Ctrl-C, or Stop in the Editor, ends the play early.
    """
    surveys: dict[str, Survey] = {}
    skipped = Counter[str]()
    seconds_per_tick = 0.0
    stop = threading.Event()
    with stop_on_signals(stop), playing(config, None, stop) as sampler, contextlib.suppress(Stopped):
        sampler.envs.set_parameters(Curriculum(config).values)
        with progress_bar("Playing at random") as show:
            for ticks, seconds in enumerate(_survey(sampler.envs, config, surveys, skipped), start=1):
                seconds_per_tick = seconds / ticks
                played = sum(each.steps for each in surveys.values())
                done = played / steps if steps else max(seconds / SECONDS, played / ENOUGH_STEPS)
                show(done)
                # Play past `steps` if no episode has ended yet, to find out whether episodes are endless or only long.
                may_end = any(not each.episode_count and each.ticks < scene.ENDLESS_TICKS for each in surveys.values())
                if done >= 1 and not (may_end and seconds < SECONDS):
                    break
    if (seen := sum(each.steps for each in surveys.values()) + skipped.total()) < scene.FEWEST_STEPS:
        raise RltrainError(
            f"{seen} steps are too few to judge an environment by. Let it play {scene.FEWEST_STEPS} or more."
        )
    return [*_findings(config, surveys, skipped), *scene.speed_findings(surveys, config, seconds_per_tick)], surveys


def _survey(envs: EnvPool, config: Config, surveys: dict[str, Survey], skipped: Counter[str]) -> Iterator[float]:
    """Play random actions, fill in `surveys`, and count steps with NaN in `skipped`. Yields the seconds played."""
    rng = np.random.default_rng(max(config.env_settings.seed, 0))
    trackers: dict[str, EpisodeTracker] = defaultdict(EpisodeTracker)
    tick = envs.reset()
    started = time.perf_counter()
    while not envs.stop.is_set():
        skipped.update({name: len(slots) for name, slots in tick.skipped.items()})
        for name, slots in tick.dropped.items():
            trackers[name].forget(slots)
        actions = {}
        for name, steps in tick.steps.items():
            if name not in surveys:
                surveys[name] = Survey(envs.specs[name])
            surveys[name].add(steps, trackers[name].add(steps))
            mask = steps.mask[steps.endings :]
            # `idle` takes the argmax of each branch's mask, so scaling the mask by random numbers gives a random
            # allowed choice.
            actions[name] = chosen = envs.specs[name].actions.idle(mask * (1 + rng.random(mask.shape)))
            chosen.continuous[:] = rng.uniform(-1, 1, chosen.continuous.shape)
        yield time.perf_counter() - started
        tick = envs.step(actions)


def _findings(config: Config, surveys: dict[str, Survey], skipped: Counter[str]) -> Iterator[Finding]:
    for name, survey in surveys.items():
        behavior = config.behaviors.get(name) or config.default_settings
        if behavior is None and name not in config.fixed_models:
            hint = did_you_mean(name, config.behaviors)
            origin = survey.spec.advice("the Behavior Name in Behavior Parameters", "the name that the env gives")
            message = f"The config has no entry of this name. It must be {origin}. {hint}"
            yield Finding("unknown_behavior", name, None, None, message)
        yield from scene.scene_findings(name, survey, behavior or behavior_from_dict({}, ""))
    for name, count in skipped.items():
        message = f"{count:,} steps held NaN or inf. Look for a division by zero, or a normalized vector of length 0."
        yield Finding("not_a_number", name, None, None, message)
