"""Decodes and encodes Unity's compressed images: a series of RGB PNG files, with a map of their channels."""

import functools
import io
import math
import os
import struct
import zlib
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

import numpy as np
from PIL import Image, PngImagePlugin

from rltrain.errors import EnvError

_SIGNATURE = b"\x89PNG\r\n\x1a\n"
# Pillow releases the GIL while it decompresses, so large images are decoded on threads. For an image below both of
# these sizes, a thread costs more time than it saves.
_LARGE_VALUES = 3 * 128 * 128
_LARGE_BYTES = 6000
_PLAIN_RGB = bytes([8, 2, 0, 0, 0])  # the end of a PNG header for 8-bit RGB without interlacing


class _File(NamedTuple):
    """One PNG file, and the contents of its chunks."""

    whole: bytes
    header: bytes
    compressed: bytes


def decode_all(images: Sequence[tuple[bytes, Sequence[int]]], shape: tuple[int, ...]) -> np.ndarray:
    """Decode each agent's data and channel mapping, and return [n, C, H, W] uint8."""
    is_large = math.prod(shape) >= _LARGE_VALUES or len(images[0][0]) >= _LARGE_BYTES
    spread = _threads(os.getpid()).map if is_large and len(images) > 1 else map
    return np.array(list(spread(lambda image: decode(image[0], shape, image[1]), images)))


@functools.cache
def _threads(process: int) -> ThreadPoolExecutor:
    """Return the decoding threads. `process` is only a cache key, as threads do not survive a fork."""
    return ThreadPoolExecutor(min(os.cpu_count() or 1, 8))


def decode(data: bytes, shape: tuple[int, ...], mapping: Sequence[int]) -> np.ndarray:
    """Decode one image to [C, H, W] uint8."""
    channels, height, width = shape
    files = _split(data)
    if 3 * len(files) > max(len(mapping), channels + 2):
        raise EnvError(f"an image of {channels} channels came as {len(files)} PNG files")
    planes = np.concatenate([_pixels(file, height, width) for file in files])  # [3 * files, H, W]
    if not mapping:
        if len(planes) < channels:
            raise EnvError(f"an image of {channels} channels came with only {len(planes)}")
        return _mean(planes) if channels == 1 else planes[:channels]

    if len(planes) == channels and list(mapping) == [*range(channels)]:
        return planes
    if len(mapping) < len(planes):
        raise EnvError(f"an image came with {len(planes)} channels, and a mapping for only {len(mapping)}")
    # Before package 4.1.0, a stacked camera sends too few channels at an episode's start, for the frames that are still
    # black. The missing channels are the first ones, so use only the end of `mapping`.
    targets = np.array(mapping)[-len(planes) :]
    image = np.zeros(shape, np.uint8)
    for channel in range(channels):
        if len(sources := planes[targets == channel]):
            image[channel] = sources[0] if len(sources) == 1 else _mean(sources)[0]
    return image


def encode(image: np.ndarray) -> tuple[bytes, list[int]]:
    """Encode a [C, H, W] uint8 image, and return the PNG files and their channel mapping."""
    spare = -len(image) % 3
    planes = np.pad(image, [(0, spare), (0, 0), (0, 0)])
    file = io.BytesIO()
    for start in range(0, len(planes), 3):
        Image.fromarray(planes[start : start + 3].transpose(1, 2, 0)).save(file, "PNG")
    return file.getvalue(), [*range(len(image))] + [-1] * spare


def _mean(planes: np.ndarray) -> np.ndarray:
    """Return the rounded mean of the planes as [1, H, W]. Unity's grayscale also weights the colors equally."""
    return ((planes.sum(axis=0, keepdims=True, dtype=np.uint32) + len(planes) // 2) // len(planes)).astype(np.uint8)


def _split(data: bytes) -> list[_File]:
    files = [_file_at(data, 0)]
    start = len(files[0].whole)
    while start < len(data):
        files.append(_file_at(data, start))
        start += len(files[-1].whole)
    return files


def _file_at(data: bytes, start: int) -> _File:
    if not data.startswith(_SIGNATURE, start):
        raise EnvError("a compressed image is not a PNG file")
    end = start + len(_SIGNATURE)
    contents: dict[bytes, list[bytes]] = {b"IHDR": [], b"IDAT": []}
    kind = b""
    while kind != b"IEND":
        # A chunk: 4 bytes of length, 4 of kind, the content, and 4 with a checksum of the kind and the content.
        chunk = end
        end += 12 + int.from_bytes(data[chunk : chunk + 4])
        if end > len(data):
            raise EnvError("a PNG file is cut off")
        if zlib.crc32(data[chunk + 4 : end - 4]) != int.from_bytes(data[end - 4 : end]):
            raise EnvError("a PNG file is damaged (a checksum is wrong)")
        kind = data[chunk + 4 : chunk + 8]
        if kind in contents:
            contents[kind].append(data[chunk + 8 : end - 4])
    return _File(data[start:end], b"".join(contents[b"IHDR"]), b"".join(contents[b"IDAT"]))


def _pixels(file: _File, height: int, width: int) -> np.ndarray:
    """Decode one file to [3, H, W] uint8."""
    try:
        rows = _image(file, height, width).tobytes("raw", "RGB;L")  # each row's red, then its green, then its blue
    except (OSError, SyntaxError, ValueError) as error:
        raise EnvError(f"a PNG file is damaged ({error})") from error
    return np.frombuffer(rows, np.uint8).reshape(height, 3, width).transpose(1, 0, 2)


def _image(file: _File, height: int, width: int) -> Image.Image:
    if file.header == struct.pack(">II", width, height) + _PLAIN_RGB:
        # For Unity's usual format, call Pillow's decoder directly. `Image.open` takes longer than decoding a small
        # file.
        return Image.frombytes("RGB", (width, height), file.compressed, "zip", "RGB")
    image = PngImagePlugin.PngImageFile(io.BytesIO(file.whole))
    if image.size != (width, height):  # checked from the header, before any pixels are allocated
        problem = f"a PNG file is {image.width}x{image.height}, but its sensor is {width}x{height}"
        if image.size == (height, width):
            problem += ". Unity swaps the sides of a Grid Sensor that is not square. Give Grid Size the same X and Z"
        raise EnvError(problem)
    return image.convert("RGB")
