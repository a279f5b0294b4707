"""Decodes Unity's agent records to specs and arrays, both for live steps and for demos."""

import math
import operator
import re
from collections.abc import Sequence
from typing import Any

import numpy as np

from rltrain.envs.unity import png
from rltrain.errors import EnvError
from rltrain.specs import ActionSpec, BehaviorSpec, ObservationSpec, Steps

MAX_SENSOR_VALUES = 1 << 26
MAX_ACTIONS = 1 << 16
# Unity's `dimension_properties` for a (C, H, W) image, which it sends from package 3.0.0-exp.1 on.
CHANNELS_FIRST = (1, 2, 2)
# Unity's `dimension_properties` for a buffer sensor, which is a list of entities.
ENTITY_LIST = (4, 1)
COLORS = 3  # the number of color channels in each of Unity's PNG files
# GridSensorComponent and Match3SensorComponent end the names of their one-hot sensors with these.
_ONE_HOT_SUFFIXES = ("-OneHot", " (cells)")
_TYPES = {"id": "i8", "group_id": "i8", "reward": "f4", "group_reward": "f4", "done": "i1", "max_step_reached": "i1"}
_FIELDS = np.dtype(list(_TYPES.items()), align=True)
_read_fields = operator.attrgetter(*_TYPES)


def split_name(wire_name: str) -> tuple[str, int]:
    """Split `Name?team=N` into the behavior's name and the team."""
    match = re.fullmatch(r"(.*)\?team=(-?\d{1,10})", wire_name, re.S)
    return (match[1], int(match[2])) if match else (wire_name, 0)


def version_numbers(version: str | None) -> tuple[int, ...]:
    return tuple(map(int, re.findall(r"\d{1,9}", version or "")[:3]))


def floats_are_channels_last(package_version: str | None, setting: str) -> bool:
    """Whether float images come as (H, W, C). Packages 3.0.0-exp.1 to 4.0.0 declare (C, H, W) wrongly."""
    if setting != "auto":
        return setting == "hwc"
    return package_version is None or version_numbers(package_version) < (4, 0, 1)


def is_one_tag_grid(sensor: ObservationSpec) -> bool:
    """Whether the sensor is a compressed grid whose PNG files use only red. Their gray value is then 3 times too low.

    That is a compressed GridSensor with one tag, or a Match3 board with one cell type, stacked or not.
    """
    return sensor.dtype == "uint8" and has_one_hot_frames(sensor)


def has_one_hot_frames(sensor: ObservationSpec) -> bool:
    """Whether the sensor is a one-hot grid with a single channel in each stacked frame, judging by its name."""
    frames = math.prod(map(int, re.findall(r"StackingSensor_size(\d{1,9})_", sensor.name)))
    return sensor.kind == "image" and sensor.shape[0] == frames and sensor.name.endswith(_ONE_HOT_SUFFIXES)


def action_spec(brain: Any) -> ActionSpec:
    continuous = brain.action_spec.num_continuous_actions
    branches = brain.action_spec.discrete_branch_sizes
    if not (continuous or branches):  # protocol versions before 1.3 use the deprecated fields
        sizes = brain.vector_action_size_deprecated
        continuous, branches = (sum(sizes[:1]), ()) if brain.vector_action_space_type_deprecated else (0, sizes)
    if continuous < 0 or min(branches, default=1) < 1 or continuous + sum(branches) > MAX_ACTIONS:
        raise EnvError(
            f"it has {continuous} continuous actions and the branches {list(branches)[:20]}; each branch "
            f"needs a size of 1 or more, and all together may have {MAX_ACTIONS:,}"
        )
    return ActionSpec(continuous, tuple(branches))


def observation_spec(
    shape: Sequence[int], properties: Sequence[int], name: str, is_png: bool, is_goal: bool
) -> ObservationSpec:
    shape = tuple(shape)
    smallest = 0 if len(shape) == 1 else 1
    if not 1 <= len(shape) <= 3 or min(shape) < smallest or math.prod(shape) > MAX_SENSOR_VALUES:
        raise EnvError(f"the sensor '{name}' has the shape {list(shape[:8])}, which is not supported")
    if (len(shape) == 2 and tuple(properties) != ENTITY_LIST) or (is_png and len(shape) != 3):
        raise EnvError(f"the sensor '{name}' {list(shape)} is not a vector, a buffer sensor or an image")
    if len(shape) == 3 and tuple(properties) != CHANNELS_FIRST:
        shape = (shape[2], shape[0], shape[1])
    return ObservationSpec(shape, name, "uint8" if is_png else "float32", is_goal)


class Decoder:
    """Decodes the agent records of one behavior. The first record defines the sensors."""

    def __init__(self, brain: Any, first: Any, package_version: str | None, image_order: str) -> None:
        sensors = tuple(
            observation_spec(
                each.shape,
                each.dimension_properties,
                each.name,
                each.compression_type != 0,
                each.observation_type == 1,
            )
            for each in first.observations
        )
        self.spec = BehaviorSpec(sensors, action_spec(brain), package_version)
        quirk = floats_are_channels_last(package_version, image_order)
        self._channels_last = [
            quirk or tuple(each.dimension_properties) != CHANNELS_FIRST for each in first.observations
        ]

    def steps(self, records: Sequence[Any], team: int = 0) -> Steps:
        """Decode the records to one row each, in their order."""
        fields = np.array(list(map(_read_fields, records)), _FIELDS)
        return Steps(
            agent=fields["id"],
            observations=self._observations([each.observations for each in records]),
            mask=self._mask(records),
            reward=fields["reward"],
            status=fields["done"] * (1 + fields["max_step_reached"]),  # 0 deciding, 1 terminated, 2 truncated
            team=np.array([team] * len(records)),
            group=fields["group_id"],
            group_reward=fields["group_reward"],
        )

    def _observations(self, by_agent: list[Any]) -> list[np.ndarray]:
        if set(map(len, by_agent)) != {len(self.spec.observations)}:
            raise EnvError("its agents differ in their number of sensors")
        arrays = []
        for index, spec in enumerate(self.spec.observations):
            messages = [sensors[index] for sensors in by_agent]
            if spec.dtype == "uint8":
                arrays.append(_pixels(messages, spec))
            else:
                arrays.append(_floats(messages, spec, self._channels_last[index]))
        return arrays

    def _mask(self, records: Sequence[Any]) -> np.ndarray:
        allowed = np.ones((len(records), sum(self.spec.actions.branches)), bool)
        for row, record in enumerate(records if allowed.size else ()):
            if forbidden := record.action_mask:  # empty until the agent first masks an action
                if len(forbidden) != allowed.shape[1]:
                    raise EnvError(f"an action mask has {len(forbidden)} entries for {allowed.shape[1]} actions")
                allowed[row] = np.logical_not(forbidden[:])
        return allowed


def _pixels(messages: list[Any], spec: ObservationSpec) -> np.ndarray:
    images = png.decode_all([(each.compressed_data, each.compressed_channel_mapping) for each in messages], spec.shape)
    return images.clip(max=255 // COLORS) * COLORS if is_one_tag_grid(spec) else images


def _floats(messages: list[Any], spec: ObservationSpec, channels_last: bool) -> np.ndarray:
    # A serialized message ends with its packed floats. Reading those bytes avoids a Python float for each value.
    size = 4 * math.prod(spec.shape)
    header = 1 + (size.bit_length() + 6) // 7 if size else 0
    packed = [message.float_data.SerializeToString() for message in messages]
    if set(map(len, packed)) != {header + size}:
        counts = sorted({len(message.float_data.data) for message in messages})
        raise EnvError(f"the sensor {spec} came with {' or '.join(map(str, counts))} values")
    rows = np.frombuffer(b"".join(packed), np.uint8).reshape(len(packed), header + size)
    values = rows[:, header:].copy().view("<f4")
    if spec.kind == "image" and channels_last:
        channels, height, width = spec.shape
        return np.ascontiguousarray(values.reshape(-1, height, width, channels).transpose(0, 3, 1, 2))
    return values.reshape(len(packed), *spec.shape)
