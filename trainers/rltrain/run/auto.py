"""Builds the config of `trainer_type: auto` from the user's config and the automatic choice."""

from typing import Any

import attrs

from rltrain.algorithms.choosing import choose
from rltrain.config.loading import behavior_from_dict
from rltrain.config.reader import merged
from rltrain.config.settings import BehaviorConfig
from rltrain.play.messages import NewBehavior
from rltrain.store.checkpoint import Checkpoint


def chosen_for(new: NewBehavior, task: BehaviorConfig, replay_bytes: int = 0) -> tuple[BehaviorConfig, list[str]]:
    """Returns the config, and the reasons for the user. Its replay takes `replay_bytes` at most."""
    choice = choose(new.spec, task, new.agents, new.group_size, replay_bytes)
    return _combined(task, choice.settings), choice.reasons


def chosen_before(saved: Checkpoint, task: BehaviorConfig) -> BehaviorConfig:
    """Returns the config for a resume: the user's current config, with the checkpoint's automatic choice."""
    choice = {
        key: saved.settings[key] for key in ("trainer_type", "hyperparameters", "network_settings", "time_horizon")
    }
    choice |= {key: saved.settings.get(key) for key in ("use_gpu", "update_threads") if getattr(task, key) is None}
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
    """Merges the user's config, the settings that `--auto` chose, and the values from `--set`. Later ones win."""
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
