"""Sensors, and how each version of the Unity package puts them on the wire."""

import io
import re
from typing import Any, NamedTuple

import numpy as np
from PIL import Image


class Vector(NamedTuple):
    """A list of numbers."""

    values: list[float]
    is_goal: bool = False
    name: str = ""


class Entities(NamedTuple):
    """A buffer sensor: up to `capacity` rows of `features` numbers."""

    rows: list[list[float]]
    capacity: int
    features: int


class Camera(NamedTuple):
    """A picture, sent as a PNG or as floats."""

    pixels: np.ndarray  # [H, W, 3] uint8
    png: bool


Sensor = Vector | Entities | Camera


def write(sensor: Sensor, message: Any, package_version: str, blind: bool) -> None:
    if isinstance(sensor, Vector):
        message.name = sensor.name or f"VectorSensor_size{len(sensor.values)}"
        message.shape.append(len(sensor.values))
        message.dimension_properties.append(1)
        message.observation_type = int(sensor.is_goal)
        message.float_data.data.extend(sensor.values)
    elif isinstance(sensor, Entities):
        flat = [value for row in sensor.rows[: sensor.capacity] for value in row]
        message.name = "BufferSensor"
        message.shape.extend([sensor.capacity, sensor.features])
        message.dimension_properties.extend([4, 1])
        message.float_data.data.extend(flat + [0.0] * (sensor.capacity * sensor.features - len(flat)))
    else:
        _write_camera(sensor._replace(pixels=sensor.pixels * (not blind)), message, package_version)


def _write_camera(camera: Camera, message: Any, package_version: str) -> None:
    version = tuple(map(int, re.findall(r"\d+", package_version)[:3]))
    height, width, channels = camera.pixels.shape
    message.name = "CameraSensor"
    message.shape.extend([channels, height, width] if version >= (3,) else [height, width, channels])
    message.dimension_properties.extend([1, 2, 2] if version >= (3,) else [2, 2, 1])
    if camera.png:
        file = io.BytesIO()
        Image.fromarray(camera.pixels).save(file, "PNG", compress_level=1)
        message.compression_type = 1
        message.compressed_data = file.getvalue()
    else:  # 3.0.0 and 4.0.0 declare channels first, but write them last
        pixels = camera.pixels.transpose(2, 0, 1) if version >= (4, 0, 1) else camera.pixels
        message.float_data.data.extend((pixels.ravel() / 255).tolist())
