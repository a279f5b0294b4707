"""`network_settings.sensors`: reads a sensor as another kind (vector, image, entities), or ignores it.

The conversion is part of the network, so buffers, demos and exported models keep the environment's sensors.
"""

import math
from collections.abc import Sequence

import attrs
import torch
from torch import Tensor

from rltrain.config.settings import NetworkSettings, SensorSettings
from rltrain.errors import UserError, did_you_mean
from rltrain.networks.normalizer import Normalizer
from rltrain.specs import BehaviorSpec, ObservationSpec, as_image_shape, has_channels_last

LEFT_OUT = (0,)  # the shape of a sensor that no network reads
_NOTHING = torch.empty(LEFT_OUT)


def key_of(spec: BehaviorSpec, index: int) -> str:
    """Returns the sensor's key under `network_settings.sensors`. `obs_0` and so on are accepted too."""
    return spec.observations[index].name or ("observation" if len(spec.observations) == 1 else f"obs_{index}")


def settings_of_each(spec: BehaviorSpec, network: NetworkSettings) -> list[SensorSettings]:
    keys = [key_of(spec, index) for index in range(len(spec.observations))]
    given: dict[int, SensorSettings] = {}
    for key, settings in (network.sensors or {}).items():
        indices = [index for index, own in enumerate(keys) if key in (own, f"obs_{index}")]
        is_left_out_anyway = spec.spaces and key in spec.spaces.unusable and settings.kind == "ignore"
        if not indices and not is_left_out_anyway:
            raise _refusal(key, f"there is no such sensor. {did_you_mean(key, keys)}")
        if given.keys() & indices:
            raise _refusal(key, "that sensor has an entry already. Join the two.")
        given |= dict.fromkeys(indices, settings)
    return [given.get(index, SensorSettings()) for index in range(len(keys))]


def as_read(spec: BehaviorSpec, network: NetworkSettings) -> BehaviorSpec:
    """Returns the spec as the network sees it, after `network_settings.sensors` has reshaped or removed sensors."""
    pairs = enumerate(zip(spec.observations, settings_of_each(spec, network), strict=True))
    return attrs.evolve(spec, observations=tuple(_as_read(*pair, key_of(spec, index)) for index, pair in pairs))


class SensorReader(Normalizer):
    """A `Normalizer` that first reshapes or removes sensors, as `network_settings.sensors` says."""

    def __init__(self, spec: BehaviorSpec, network: NetworkSettings, is_gated: bool = True) -> None:
        settings = settings_of_each(spec, network)
        sensors = list(as_read(spec, network).observations)
        left_out = [index for index, each in enumerate(settings) if each.kind == "ignore"]
        views = {}
        for index, given in enumerate(spec.observations):
            if index not in left_out and sensors[index].kind != given.kind:
                views[index] = _View(_layout(given, settings[index]), sensors[index])
                # `_View` multiplies by the sensor's scale, so the base class must not do that again.
                sensors[index] = attrs.evolve(sensors[index], scale=1.0)
        super().__init__(attrs.evolve(spec, observations=tuple(sensors)), network.normalize, is_gated)
        self.left_out = left_out
        self.views = views

    def forward(self, observations: Sequence[Tensor]) -> list[Tensor]:
        arranged = list(observations)
        for index in self.left_out:
            arranged[index] = _NOTHING
        for index, view in self.views.items():
            arranged[index] = view(arranged[index])
        return super().forward(arranged)

    def update(self, observations: Sequence[Tensor] | dict[int, Tensor]) -> None:
        columns = {index: observations[index] for index in self.sensors}
        super().update(
            columns | {index: view(columns[index]) for index, view in self.views.items() if index in columns}
        )


@attrs.frozen
class _View:
    """Converts [n, ...] values with the axes `layout` to [n, *sensor.shape] floats."""

    layout: tuple[int, ...]
    sensor: ObservationSpec

    def __call__(self, values: Tensor) -> Tensor:
        scale = self.sensor.scale / 255 if values.dtype == torch.uint8 else self.sensor.scale
        values = values.float() if scale == 1 else values.float() * scale
        if self.sensor.kind == "image" and has_channels_last(self.layout):
            values = values.reshape(-1, *self.layout[-3:]).permute(0, 3, 1, 2)
        return values.reshape(-1, *self.sensor.shape)


def _as_read(sensor: ObservationSpec, settings: SensorSettings, key: str) -> ObservationSpec:
    kind = settings.kind
    if settings.shape and (sensor.kind != "vector" or kind not in ("image", "entities")):
        raise _refusal(key, "shape is for a vector that is to be of the kind image or entities. Remove it.")
    if kind == "ignore":
        read = ObservationSpec(LEFT_OUT, sensor.name)
    elif kind == "goal" and sensor.kind == "entities":
        raise _refusal(key, "a list of entities cannot be a goal. Choose another kind.")
    elif kind in ("goal", sensor.kind):
        read = attrs.evolve(sensor, is_goal=kind == "goal")
    elif kind:
        # A camera's bytes are scaled to 0 to 1. A Python env's bytes that are not an image keep their values.
        scale = sensor.scale * (255 if sensor.dtype == "uint8" and sensor.declared_shape else 1)
        read = ObservationSpec(_new_shape(sensor, settings, key), sensor.name, scale=scale)
    else:
        read = sensor
    if settings.encoder and read.kind != "image":
        raise _refusal(key, "only an image has an encoder. Remove it, or set kind: image.")
    return read


def _new_shape(sensor: ObservationSpec, settings: SensorSettings, key: str) -> tuple[int, ...]:
    size = math.prod(sensor.shape)
    if settings.kind == "vector":
        return (size,)
    layout = _layout(sensor, settings)
    if math.prod(layout) != size:
        raise _refusal(key, f"the shape {list(layout)} does not hold the sensor's {size} values.")
    if settings.kind == "image" and len(layout) in (2, 3, 4) and size:
        return as_image_shape(layout)
    if settings.kind == "entities" and len(layout) == 2:
        return layout
    needed = "[height, width, channels]" if settings.kind == "image" else "[entities, features]"
    cure = f"Set shape: {needed} beside it." if sensor.kind == "vector" else "Choose another kind."
    raise _refusal(key, f"the shape {list(layout)} does not suit the kind {settings.kind}. {cure}")


def _layout(sensor: ObservationSpec, settings: SensorSettings) -> tuple[int, ...]:
    """Returns the axes of the sensor's values. An image with one channel counts as two-dimensional."""
    if sensor.kind == "vector":
        return tuple(settings.shape or sensor.declared_shape or sensor.shape)
    return sensor.shape[1:] if sensor.kind == "image" and sensor.shape[0] == 1 else sensor.shape


def _refusal(key: str, problem: str) -> UserError:
    return UserError(f"network_settings.sensors.{key}: {problem}")
