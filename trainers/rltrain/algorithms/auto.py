"""What `--auto` chooses for a behavior, from what its first tick shows."""

import math
from typing import Any

import attrs

from rltrain.config.settings import BehaviorConfig
from rltrain.experience.buffer import AgentBuffer
from rltrain.specs import BehaviorSpec

BATCH_SIZE = 128
SEQUENCES_PER_BATCH = 8
MEMORY_SIZE = 64
MOST_REPLAY_STEPS = 500_000
REPLAY_BYTES = 96 << 20
CAMERA_REPLAY_BYTES = 1 << 30
MOST_UPDATES_PER_TICK = 16  # of the lightest kind, which keeps the gap between two actions under 100 ms
PIXELS_PER_UPDATE = 6000  # counting each channel. They cost an update as much as all the rest, and so do...
ENTITIES_PER_UPDATE = 4


@attrs.frozen
class Choice:
    """Part of a behavior's config, as it would stand in YAML, and a few lines that tell the user why."""

    settings: dict[str, Any]
    reasons: list[str]


def choose(spec: BehaviorSpec, task: BehaviorConfig, agents: int, has_groups: bool) -> Choice:
    """`task` is the user's config, of which only what describes the task is read."""
    network = _network(spec, task)
    batch_size = max(BATCH_SIZE, SEQUENCES_PER_BATCH * task.network_settings.sequence_length)
    steps_per_update = math.ceil(_update_cost(spec, batch_size) * max(1, agents / MOST_UPDATES_PER_TICK))
    hyperparameters = {
        "batch_size": batch_size,
        "buffer_size": max(_replay_steps(spec), 4 * agents, batch_size),
        "steps_per_update": steps_per_update,
    }
    reasons = [
        "nsac, which replays each step many times, and scales observations and rewards by itself.",
        f"At least one update for every {steps_per_update} of the steps of {agents} agents.",
    ]
    if task.demo_paths:
        reasons.append("Half of each batch comes from the demonstrations.")
    return Choice({"trainer_type": "nsac", "hyperparameters": hyperparameters, "network_settings": network}, reasons)


def _network(spec: BehaviorSpec, task: BehaviorConfig) -> dict[str, Any]:
    network: dict[str, Any] = {"normalize": True, "hidden_units": 128, "num_layers": 2}
    if sides := [min(sensor.shape[1:]) for sensor in spec.observations if sensor.kind == "image"]:
        fitting = "simple" if min(sides) >= 20 else "match3" if min(sides) >= 5 else "fully_connected"
        named = task.network_settings.vis_encode_type
        network["vis_encode_type"] = fitting if named == "simple" else named
    if memory := task.network_settings.memory:
        network["memory"] = {"sequence_length": memory.sequence_length, "memory_size": MEMORY_SIZE}
    return network


def _update_cost(spec: BehaviorSpec, batch_size: int) -> float:
    """Roughly, in updates of a small vector task."""
    pixels = sum(math.prod(sensor.shape) for sensor in spec.observations if sensor.kind == "image")
    entities = sum(sensor.shape[0] for sensor in spec.observations if sensor.kind == "entities")
    return max(1, pixels / PIXELS_PER_UPDATE + entities / ENTITIES_PER_UPDATE) * batch_size / BATCH_SIZE


def _replay_steps(spec: BehaviorSpec) -> int:
    row_bytes = sum(column.nbytes for column in AgentBuffer(spec, 1, MEMORY_SIZE).columns.values())
    has_camera = any(sensor.kind == "image" for sensor in spec.observations)
    return min(MOST_REPLAY_STEPS, round((CAMERA_REPLAY_BYTES if has_camera else REPLAY_BYTES) // row_bytes, -2))
