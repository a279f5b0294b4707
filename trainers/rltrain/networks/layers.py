"""Small building blocks, initialized as ML-Agents does, since users' hyperparameters are tuned to that."""

import math

import torch
from torch import Tensor, nn
from torch.nn import functional


def linear(inputs: int, outputs: int, gain: float = 1.0, std: float | None = None) -> nn.Linear:
    """Normal weights with a deviation of `gain` / sqrt(inputs), or of `std`. Zero biases."""
    layer = nn.Linear(inputs, outputs)
    nn.init.normal_(layer.weight, std=gain / math.sqrt(inputs) if std is None else std)
    nn.init.zeros_(layer.bias)
    return layer


def xavier_linear(inputs: int, outputs: int) -> nn.Linear:
    layer = linear(inputs, outputs)
    nn.init.xavier_uniform_(layer.weight)
    return layer


class MLP(nn.Module):
    """Linear layers of one width, with Swish after each."""

    def __init__(self, inputs: int, width: int, layers: int, gain: float = 1.0, std: float | None = None) -> None:
        super().__init__()
        sizes = [inputs] + [width] * (max(layers, 1) - 1)
        self.layers = nn.ModuleList(linear(size, width, gain, std) for size in sizes)

    def forward(self, hidden: Tensor) -> Tensor:
        for layer in self.layers:
            hidden = functional.silu(layer(hidden))
        return hidden


def standardized(values: Tensor) -> Tensor:
    """Layer normalization without weights. For export, it is written out in operators that Barracuda has."""
    if not torch.jit.is_tracing():
        return functional.layer_norm(values, values.shape[-1:], eps=1e-5)
    centered = values - values.mean(dim=-1, keepdim=True)
    return centered / torch.sqrt((centered * centered).mean(dim=-1, keepdim=True) + 1e-5)


def side_by_side(parts: list[Tensor]) -> Tensor:
    """Joins along axis 1, at no cost for the usual single part."""
    return parts[0] if len(parts) == 1 else torch.cat(parts, dim=1)
