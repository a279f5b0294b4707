"""ML-Agents' image encoders. Each takes a shape (C, H, W) and a size, and maps [n, C, H, W] to [n, size]."""

import contextlib
from collections.abc import Iterator
from contextvars import ContextVar

import torch
from torch import Tensor, nn

from rltrain.errors import UserError
from rltrain.networks.layers import linear

Shape = tuple[int, ...]

# The dtype that image encoders compute in. Their weights and outputs stay float32.
_dtype = ContextVar("image_dtype", default=torch.float32)


def simple(shape: Shape, size: int) -> nn.Module:
    return _encoder(shape, size, _convolutions(shape[0], (16, 8, 4), (32, 4, 2)), smallest=20)


def nature_cnn(shape: Shape, size: int) -> nn.Module:
    return _encoder(shape, size, _convolutions(shape[0], (32, 8, 4), (64, 4, 2), (64, 3, 1)), smallest=36)


def match3(shape: Shape, size: int) -> nn.Module:
    return _encoder(shape, size, _convolutions(shape[0], (35, 3, 1), (144, 3, 1)), smallest=5)


def grid(shape: Shape, size: int) -> nn.Module:
    """Returns an encoder for boards and small grids: one light convolution, as in MinAtar's baselines."""
    side = min(shape[1:])
    stages = [(16, 3, 1 if side <= 12 else 2)] if side >= 5 else []
    return _encoder(shape, size, _convolutions(shape[0], *stages), smallest=1)


def fully_connected(shape: Shape, size: int) -> nn.Module:
    return _encoder(shape, size, [], smallest=1)


def resnet(shape: Shape, size: int) -> nn.Module:
    layers: list[nn.Module] = []
    for inputs, channels in ((shape[0], 16), (16, 32), (32, 32)):
        layers += [nn.Conv2d(inputs, channels, 3, padding=1), nn.MaxPool2d(3, 2)]
        layers += [_Residual(channels), _Residual(channels)]
    return _encoder(shape, size, [*layers, nn.SiLU()], smallest=15, last=nn.ReLU())


def _convolutions(inputs: int, *stages: tuple[int, int, int]) -> list[nn.Module]:
    layers: list[nn.Module] = []
    for channels, kernel, stride in stages:
        layers += [nn.Conv2d(inputs, channels, kernel, stride), nn.LeakyReLU()]
        inputs = channels
    return layers


def _encoder(
    shape: Shape, size: int, layers: list[nn.Module], smallest: int, last: nn.Module | None = None
) -> nn.Module:
    if min(shape[1:]) < smallest:
        raise UserError(
            f"An image of {shape[2]}x{shape[1]} is too small for this vis_encode_type, which needs "
            f"{smallest}x{smallest}. Use match3 from 5x5 up, or fully_connected for any size."
        )
    flat = nn.Sequential(*layers)(torch.zeros(1, *shape)).numel()
    return nn.Sequential(*layers, _Flatten(flat), linear(flat, size, gain=1.41), last or nn.LeakyReLU())


class _Flatten(nn.Module):
    """Flattens with a constant size in the reshape, so that the ONNX graph matches ML-Agents' own."""

    def __init__(self, size: int) -> None:
        super().__init__()
        self.size = size

    def forward(self, images: Tensor) -> Tensor:
        return images.reshape(-1, self.size)


class _Residual(nn.Module):
    """Two convolutions, added to their input."""

    def __init__(self, channels: int) -> None:
        super().__init__()
        first, second = (nn.Conv2d(channels, channels, 3, padding=1) for _ in range(2))
        self.layers = nn.Sequential(nn.SiLU(), first, nn.SiLU(), second)

    def forward(self, images: Tensor) -> Tensor:
        return images + self.layers(images)


@contextlib.contextmanager
def images_in(precision: str) -> Iterator[None]:
    """Runs image encoders in this precision, on the calling thread only. Other threads stay in float32."""
    token = _dtype.set(getattr(torch, precision))
    try:
        yield
    finally:
        _dtype.reset(token)


def encoded_images(encoder: nn.Module, images: Tensor) -> Tensor:
    if _dtype.get() == torch.float32:
        return encoder(images)
    with torch.autocast(images.device.type, _dtype.get()):
        return encoder(images).float()
