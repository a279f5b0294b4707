"""The precision that image encoders compute in. Weights, features and losses always stay float32."""

import contextlib
from collections.abc import Iterator
from contextvars import ContextVar

import torch
from torch import Tensor, nn

_dtype = ContextVar("image_dtype", default=torch.float32)


@contextlib.contextmanager
def images_in(precision: str) -> Iterator[None]:
    """Sets the precision of image encoders for the calling thread only. An acting thread stays in float32."""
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
