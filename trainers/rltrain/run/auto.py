"""Builds the config of `trainer_type: auto` from the user's config, the automatic choice, and a timed update."""

import time
from collections.abc import Callable
from typing import Any

import attrs
import numpy as np
import torch

from rltrain.algorithms.base import hardware
from rltrain.algorithms.base.off_policy import OffPolicyTrainer
from rltrain.algorithms.choosing import choose, steps_per_update
from rltrain.config.loading import behavior_from_dict
from rltrain.config.reader import merged
from rltrain.config.settings import BehaviorConfig, TorchSettings
from rltrain.play.actor import Actor
from rltrain.play.messages import NewBehavior
from rltrain.specs import BehaviorSpec, Steps
from rltrain.store.checkpoint import Checkpoint

TIMED_AGENTS = 16
MOST_PAIRS = 4  # at most this many pairs of updates are timed
MOST_SECONDS = 1.0


def chosen_for(new: NewBehavior, task: BehaviorConfig, replay_bytes: int = 0) -> tuple[BehaviorConfig, list[str]]:
    """Returns the config, and the reasons for the user. Its replay takes `replay_bytes` at most."""
    choice = choose(new.spec, task, new.agents, new.group_size, replay_bytes)
    return _combined(task, choice.settings), choice.reasons


def with_timed_ratio(
    config: BehaviorConfig, new: NewBehavior, build: Callable[[BehaviorConfig], Any], settings: TorchSettings
) -> tuple[BehaviorConfig, str]:
    """Returns the config with `steps_per_update` set from a timed update, and a line that tells the user so."""
    own = config.hyperparameters
    rows = 4 * max(own.batch_size, TIMED_AGENTS * config.network_settings.sequence_length)
    trial = attrs.evolve(own, buffer_size=rows, buffer_init_steps=rows // 4, max_updates_per_step=1)
    seconds = seconds_per_update(build(attrs.evolve(config, hyperparameters=trial)), new.group_size, settings)
    ratio = steps_per_update(seconds, new.agents)
    line = f"An update takes {seconds * 1000:.0f} ms here, so steps_per_update is {ratio:g}. Spare time adds updates."
    timed = attrs.evolve(own, steps_per_update=ratio, reward_signal_steps_per_update=ratio)
    return attrs.evolve(config, hyperparameters=timed), line


def chosen_before(saved: Checkpoint, task: BehaviorConfig) -> BehaviorConfig:
    """Returns the config for a resume: the user's current config, with the checkpoint's automatic choice."""
    choice = {
        key: saved.settings[key] for key in ("trainer_type", "hyperparameters", "network_settings", "time_horizon")
    }
    if task.detect_self_play and not task.self_play:
        choice["self_play"] = saved.settings["self_play"]
    if task.behavioral_cloning and (cloning := saved.settings["behavioral_cloning"]):
        choice["behavioral_cloning"] = {key: cloning[key] for key in ("num_epoch", "batch_size", "samples_per_update")}
    if bool(task.network_settings.memory) != bool(
        choice["network_settings"]["memory"]
    ):  # keep the user's memory setting, so that the loader reports the change
        choice["network_settings"] = choice["network_settings"] | {
            "memory": attrs.asdict(task.network_settings)["memory"]
        }
    return _combined(task, choice)


def _combined(task: BehaviorConfig, choice: dict[str, Any]) -> BehaviorConfig:
    """Merges the user's config, then the choice, then the values from `--set`."""
    settings = merged(attrs.asdict(task) | {"hyperparameters": {}, "network_settings": {}}, choice)
    for key in ("deterministic", "action_smoothing"):
        settings["network_settings"][key] = getattr(task.network_settings, key)
    if own_sensors := attrs.asdict(task.network_settings)["sensors"]:
        settings["network_settings"]["sensors"] = (choice["network_settings"].get("sensors") or {}) | own_sensors
    if demo_path := task.hyperparameters.demo_path:
        settings["hyperparameters"]["demo_path"] = demo_path
    pinned = task.hyperparameters.pinned
    # Setting only `steps_per_update` asks for a fixed ratio, without extra updates.
    if "steps_per_update" in pinned.get("hyperparameters", {}):
        settings["hyperparameters"].pop("max_updates_per_step", None)
    return behavior_from_dict(merged(settings, pinned), f"--set, over the choice of {choice['trainer_type']}")


def seconds_per_update(trainer: OffPolicyTrainer, group_size: int, settings: TorchSettings) -> float:
    """Returns the seconds that one update takes. It trains on random steps, so discard the trainer afterward.

    Updates are timed in pairs, because the policy learns only in every second one.
    """
    with torch.random.fork_rng(devices=[] if trainer.device.type != "cuda" else [trainer.device]):
        actor = Actor(trainer.policy)
        while not trainer.is_ready():
            steps = _random_steps(trainer.spec, trainer.rng)
            steps.group = (steps.agent // group_size + 1) * (group_size > 1)
            trainer.observe(steps, actor.act(trainer.policy, steps, deterministic=False, learning=True))
        trainer.pace(has_spare_time=True)
        pairs: list[float] = []
        with hardware.torch_threads(hardware.update_threads(trainer, settings)):
            while len(pairs) < MOST_PAIRS and (len(pairs) < 2 or sum(pairs) < MOST_SECONDS):
                started = time.perf_counter()
                trainer.update()
                trainer.update()
                pairs.append(time.perf_counter() - started)
    return min(pairs) / 2


def _random_steps(spec: BehaviorSpec, rng: np.random.Generator) -> Steps:
    observations = [rng.integers(1, 9, (TIMED_AGENTS, *each.shape)).astype(each.dtype) for each in spec.observations]
    mask = np.ones((TIMED_AGENTS, sum(spec.actions.branches)), bool)
    return Steps(
        np.arange(TIMED_AGENTS),
        observations,
        mask,
        rng.random(TIMED_AGENTS, np.float32),
        np.zeros(TIMED_AGENTS, np.int8),
    )
