"""Chooses the settings of `--auto` for a behavior, from its sensors, actions and agents."""

import math
from typing import Any

import attrs

from rltrain.config.settings import BehaviorConfig, SensorSettings
from rltrain.experience.replay import bytes_per_row
from rltrain.networks.sensors import as_read, key_of, settings_of_each
from rltrain.specs import BehaviorSpec

BATCH_SIZE = 128
SMALLEST_BATCH = 32
SEQUENCES_PER_BATCH = 8
MEMORY_SIZE = 64
MANY_ACTIONS = 6  # with this many continuous actions or more, as in a body with joints, the critics are twice as wide
SMALLEST_IMAGE = 20  # the default image encoder needs at least this many pixels on each side
MOST_REPLAY_STEPS = 1_000_000
MOST_REPLAY_BYTES = 1 << 30  # the size limit of one behavior's replay buffer, which every checkpoint writes to disk
MOST_UPDATES_PER_STEP = 2
LEARNING_SECONDS_PER_STEP = 0.01
LEARNING_SECONDS_PER_TICK = 0.04


@attrs.frozen
class Choice:
    """Part of a behavior's config, as it would stand in YAML, and a few lines that tell the user why."""

    settings: dict[str, Any]
    reasons: list[str]


def choose(spec: BehaviorSpec, task: BehaviorConfig, agents: int, group_size: int, replay_bytes: int) -> Choice:
    """Returns the settings for a behavior. `task` is the user's config, and replay may take `replay_bytes`."""
    # Larger groups get smaller batches, because each sampled row is evaluated with its group mates.
    batch_size = min(BATCH_SIZE, max(SMALLEST_BATCH, 2 * BATCH_SIZE // group_size))
    batch_size = max(batch_size, SEQUENCES_PER_BATCH * task.network_settings.sequence_length)
    row_bytes = bytes_per_row(spec, MEMORY_SIZE if task.network_settings.memory else 0)
    fitting_steps = min(replay_bytes, MOST_REPLAY_BYTES) // row_bytes // 100 * 100
    hyperparameters = {
        "batch_size": batch_size,
        "buffer_size": max(min(MOST_REPLAY_STEPS, fitting_steps), 4 * agents, batch_size),
        "critic_units": 256 if spec.actions.continuous >= MANY_ACTIONS else 128,
        # This assumes 5 ms for an update. A measured time replaces it later.
        "steps_per_update": steps_per_update(0.005, agents),
        "max_updates_per_step": MOST_UPDATES_PER_STEP,
    }
    settings = {"trainer_type": "nsac", "hyperparameters": hyperparameters, "network_settings": _network(spec, task)}
    reasons = ["nsac, which replays each step many times, and scales observations and rewards by itself."]
    if group_size > 1:
        reasons.append(f"Groups of {group_size} learn together, also from what a group earns after a member has left.")
    if task.demo_paths:
        reasons.append("Half of each batch comes from the demonstrations.")
    # Cloning runs after every update, so it gets one batch. Whole epochs would freeze the game.
    if task.behavioral_cloning:
        settings["behavioral_cloning"] = {"num_epoch": 1, "batch_size": batch_size, "samples_per_update": batch_size}
    return Choice(settings, reasons)


def steps_per_update(update_seconds: float, agents: int) -> float:
    """Returns the steps per update, at least 1, that keep learning within its time for each step and tick.

    It is rounded down to 1, 1.5, 2, 3, 4, 6 and so on, so that most runs on one machine get the same.
    """
    exact = max(1, update_seconds / min(LEARNING_SECONDS_PER_STEP, LEARNING_SECONDS_PER_TICK / agents))
    power = 2.0 ** math.floor(math.log2(exact))
    return 1.5 * power if exact >= 1.5 * power else power


def _network(spec: BehaviorSpec, task: BehaviorConfig) -> dict[str, Any]:
    network: dict[str, Any] = {"normalize": True, "hidden_units": 128, "num_layers": 2}
    given = task.network_settings
    sensors = zip(as_read(spec, given).observations, settings_of_each(spec, given), strict=True)
    for index, (sensor, own) in enumerate(sensors):
        if sensor.kind != "image" or own.encoder:
            continue
        is_small = min(sensor.shape[1:]) < SMALLEST_IMAGE
        if given.vis_encode_type != "simple":
            network["vis_encode_type"] = given.vis_encode_type
        elif is_small and spec.spaces and own == SensorSettings():
            # The bytes in a Python env's small grid are usually codes, such as 0 to 10, and would look nearly black.
            network.setdefault("sensors", {})[key_of(spec, index)] = {"kind": "vector"}
        elif is_small:
            network["vis_encode_type"] = "grid"
    if memory := task.network_settings.memory:
        network["memory"] = {"sequence_length": memory.sequence_length, "memory_size": MEMORY_SIZE}
    return network
