"""A reward signal and an image encoder, each written on rltrain's public names alone."""

import math

import attrs
import torch
from torch import Tensor, nn

import rltrain
from rltrain import Batch


@attrs.frozen
class CountSettings(rltrain.RewardSignalSettings):
    """The keys of `reward_signals: count`."""

    use_terminal_states: bool = False
    bits: int = rltrain.between(1, 24, 16)


class CountBonus(rltrain.RewardSignal):
    """Pays 1 / sqrt(visits) for the next observation, counted by a locality-sensitive hash (Tang et al., 2017)."""

    Settings = CountSettings
    planes: Tensor
    powers: Tensor
    counts: Tensor

    def build(self) -> None:
        size = sum(math.prod(sensor.shape) for sensor in self.spec.observations)
        bits = self.settings.bits
        self.register_buffer("planes", torch.randn(size, bits))
        self.register_buffer("powers", 2 ** torch.arange(bits))
        self.register_buffer("counts", torch.zeros(2**bits))

    def reward(self, batch: Batch) -> Tensor:
        return (1 + self.counts[self._buckets(batch)]).rsqrt()

    def update(self, batch: Batch) -> rltrain.Stats:
        self.counts.index_add_(0, self._buckets(batch), self.counts.new_ones(len(batch)))
        return {"Policy/Count States Seen": (self.counts > 0).sum().float()}

    def _buckets(self, batch: Batch) -> Tensor:
        flat = torch.cat([sensor.flatten(1).float() for sensor in batch.next.observations], dim=1)
        return ((flat @ self.planes > 0) * self.powers).sum(dim=1)


def pooled(shape: tuple[int, ...], size: int) -> nn.Module:
    """`vis_encode_type: pooled` averages blocks of 4x4 pixels, and reads them with one layer."""
    channels, height, width = shape
    inputs = channels * (height // 4) * (width // 4)
    return nn.Sequential(nn.AvgPool2d(4), nn.Flatten(), rltrain.linear(inputs, size), nn.ReLU())
