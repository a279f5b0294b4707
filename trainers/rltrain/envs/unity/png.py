"""Unity's compressed images: RGB files back to back, with a map from their channels to the sensor's."""

import functools
import io
import math
import os
import struct
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor

import numpy as np
from PIL import Image, PngImagePlugin

from rltrain.errors import EnvError

_SIGNATURE = b"\x89PNG\r\n\x1a\n"
# Pillow inflates without the GIL. Below both of these sizes, handing an image to a thread costs more than it saves.
_LARGE_VALUES = 3 * 128 * 128
_LARGE_BYTES = 6000


def decode_all(images: Sequence[tuple[bytes, Sequence[int]]], shape: tuple[int, ...]) -> np.ndarray:
    """[n, C, H, W] uint8, from each agent's data and channel mapping."""
    is_large = math.prod(shape) >= _LARGE_VALUES or len(images[0][0]) >= _LARGE_BYTES
    spread = _threads(os.getpid()).map if is_large and len(images) > 1 else map
    return np.stack(list(spread(lambda image: decode(image[0], shape, image[1]), images)))


@functools.cache
def _threads(process: int) -> ThreadPoolExecutor:
    """One pool for each process, as threads do not survive a fork."""
    return ThreadPoolExecutor(min(os.cpu_count() or 1, 8))


def decode(data: bytes, shape: tuple[int, ...], mapping: Sequence[int]) -> np.ndarray:
    """[C, H, W] uint8."""
    channels, height, width = shape
    files = _split(data)
    if 3 * len(files) > max(len(mapping), channels + 2):
        raise EnvError(f"an image of {channels} channels came as {len(files)} PNG files")
    planes = np.concatenate([_pixels(file, height, width) for file in files])  # [3 * files, H, W]
    if not mapping:
        if len(planes) < channels:
            raise EnvError(f"an image of {channels} channels came with only {len(planes)}")
        return _mean(planes) if channels == 1 else planes[:channels]

    if len(mapping) < len(planes):
        raise EnvError(f"an image came with {len(planes)} channels, and a mapping for only {len(mapping)}")
    # Before package 4.1.0, a stack's still-empty frames are too short. They come first, and are black.
    targets = np.array(mapping)[-len(planes) :]
    image = np.zeros(shape, np.uint8)
    for channel in range(channels):
        if len(sources := planes[targets == channel]):
            image[channel] = sources[0] if len(sources) == 1 else _mean(sources)[0]
    return image


def encode(image: np.ndarray) -> tuple[bytes, list[int]]:
    """The files for a [C, H, W] uint8 image, and their channel mapping."""
    spare = -len(image) % 3
    planes = np.pad(image, [(0, spare), (0, 0), (0, 0)])
    file = io.BytesIO()
    for start in range(0, len(planes), 3):
        Image.fromarray(planes[start : start + 3].transpose(1, 2, 0)).save(file, "PNG")
    return file.getvalue(), [*range(len(image))] + [-1] * spare


def _mean(planes: np.ndarray) -> np.ndarray:
    """The plain mean, rounded, as [1, H, W]. Unity uses no luma weights."""
    return ((planes.sum(axis=0, keepdims=True, dtype=np.uint32) + len(planes) // 2) // len(planes)).astype(np.uint8)


def _split(data: bytes) -> list[bytes]:
    files: list[bytes] = []
    start = 0
    while start < len(data) or not files:
        if not data.startswith(_SIGNATURE, start):
            raise EnvError("a compressed image is not a PNG file")
        end = start + len(_SIGNATURE)
        kind = b""
        while kind != b"IEND":
            if end + 12 > len(data):
                raise EnvError("a PNG file is cut off")
            length, kind = struct.unpack_from(">I4s", data, end)
            end += 12 + length
        files.append(data[start:end])
        start = end
    return files


def _pixels(file: bytes, height: int, width: int) -> np.ndarray:
    try:
        image = PngImagePlugin.PngImageFile(io.BytesIO(file))
        if image.size != (width, height):  # known from the header, before anything is allocated
            raise EnvError(f"a PNG file is {image.width}x{image.height}, but its sensor is {width}x{height}")
        return np.asarray(image if image.mode == "RGB" else image.convert("RGB")).transpose(2, 0, 1)
    except (OSError, SyntaxError, ValueError) as error:
        raise EnvError(f"a PNG file is damaged ({error})") from error
