"""Turns `trainer_type: auto` into a whole config: the task, then the choice, then what the user has pinned."""

from collections.abc import Callable
from typing import Any

import attrs

from rltrain.algorithms.auto import choose, steps_per_update
from rltrain.config.loading import behavior_from_dict
from rltrain.config.reader import merged
from rltrain.config.settings import BehaviorConfig, TorchSettings
from rltrain.play.sampler import NewBehavior
from rltrain.run import timing
from rltrain.store.checkpoint import Checkpoint


def chosen_for(new: NewBehavior, task: BehaviorConfig, replay_bytes: int = 0) -> tuple[BehaviorConfig, list[str]]:
    """Returns the config, and the reasons for the user. Its replay takes `replay_bytes` at most."""
    choice = choose(new.spec, task, new.agents, new.group_size, replay_bytes)
    return _combined(task, choice.settings), choice.reasons


def with_timed_ratio(
    config: BehaviorConfig, new: NewBehavior, build: Callable[[BehaviorConfig], Any], settings: TorchSettings
) -> tuple[BehaviorConfig, str]:
    """Sets `steps_per_update` from the time that an update takes here. Also returns a line for the user."""
    own = config.hyperparameters
    rows = 4 * max(own.batch_size, timing.AGENTS * config.network_settings.sequence_length)
    trial = attrs.evolve(own, buffer_size=rows, buffer_init_steps=rows // 4, max_updates_per_step=1)
    seconds = timing.seconds_per_update(build(attrs.evolve(config, hyperparameters=trial)), new.group_size, settings)
    ratio = steps_per_update(seconds, new.agents)
    line = f"An update takes {seconds * 1000:.0f} ms here, so steps_per_update is {ratio:g}. Spare time adds updates."
    timed = attrs.evolve(own, steps_per_update=ratio, reward_signal_steps_per_update=ratio)
    return attrs.evolve(config, hyperparameters=timed), line


def chosen_before(saved: Checkpoint, task: BehaviorConfig) -> BehaviorConfig:
    """A resume keeps the choice. The rest of the task may have changed."""
    choice = {
        key: saved.settings[key] for key in ("trainer_type", "hyperparameters", "network_settings", "time_horizon")
    }
    if task.detect_self_play and not task.self_play:
        choice["self_play"] = saved.settings["self_play"]
    if task.behavioral_cloning and (cloning := saved.settings["behavioral_cloning"]):
        choice["behavioral_cloning"] = {key: cloning[key] for key in ("num_epoch", "batch_size", "samples_per_update")}
    if bool(task.network_settings.memory) != bool(choice["network_settings"]["memory"]):  # to be refused by name
        choice["network_settings"] = choice["network_settings"] | {
            "memory": attrs.asdict(task.network_settings)["memory"]
        }
    return _combined(task, choice)


def _combined(task: BehaviorConfig, choice: dict[str, Any]) -> BehaviorConfig:
    settings = merged(attrs.asdict(task) | {"hyperparameters": {}, "network_settings": {}}, choice)
    settings["network_settings"]["deterministic"] = task.network_settings.deterministic
    if own_sensors := attrs.asdict(task.network_settings)["sensors"]:
        settings["network_settings"]["sensors"] = (choice["network_settings"].get("sensors") or {}) | own_sensors
    if demo_path := task.hyperparameters.demo_path:
        settings["hyperparameters"]["demo_path"] = demo_path
    pinned = task.hyperparameters.pinned
    if "steps_per_update" in pinned.get("hyperparameters", {}):  # on its own, that asks for a fixed ratio
        settings["hyperparameters"].pop("max_updates_per_step", None)
    return behavior_from_dict(merged(settings, pinned), f"--set, over the choice of {choice['trainer_type']}")
