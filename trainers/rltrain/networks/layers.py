"""Small building blocks, initialized as ML-Agents does, since users' hyperparameters are tuned to that."""

import math
from collections.abc import Sequence
from itertools import pairwise

import torch
from torch import Tensor, nn
from torch.nn import functional

DEFAULT_ACTIVATION = "swish"
_ACTIVATIONS = {"swish": nn.SiLU, "relu": nn.ReLU, "leaky_relu": nn.LeakyReLU, "elu": nn.ELU, "tanh": nn.Tanh}


def activation_layer(name: str | None) -> nn.Module:
    return _ACTIVATIONS[name or DEFAULT_ACTIVATION]()


def linear(inputs: int, outputs: int, gain: float = 1.0, std: float | None = None) -> nn.Linear:
    """Returns a linear layer with zero biases, and normal weights of deviation `std` or `gain` / sqrt(inputs)."""
    layer = nn.Linear(inputs, outputs)
    nn.init.normal_(layer.weight, std=gain / math.sqrt(inputs) if std is None else std)
    nn.init.zeros_(layer.bias)
    return layer


def xavier_linear(inputs: int, outputs: int) -> nn.Linear:
    layer = linear(inputs, outputs)
    nn.init.xavier_uniform_(layer.weight)
    return layer


class MLP(nn.Module):
    """Linear layers, with the `activation` after each, which is Swish unless it is named.

    There are `layers` of one `width`, or one for each width in a list.
    """

    def __init__(
        self,
        inputs: int,
        width: int | Sequence[int],
        layers: int = 1,
        gain: float = 1.0,
        std: float | None = None,
        activation: str | None = None,
    ) -> None:
        super().__init__()
        widths = width if isinstance(width, Sequence) else [width] * max(layers, 1)
        self.layers = nn.ModuleList(linear(*sizes, gain, std) for sizes in pairwise([inputs, *widths]))
        self.activation = activation_layer(activation)

    def forward(self, hidden: Tensor) -> Tensor:
        for layer in self.layers:
            hidden = self.activation(layer(hidden))
        return hidden


def standardized(values: Tensor) -> Tensor:
    """Layer normalization without weights."""
    return functional.layer_norm(values, values.shape[-1:], eps=1e-5)


def side_by_side(parts: list[Tensor]) -> Tensor:
    """Concatenates along axis 1. A single part is returned without a copy."""
    return parts[0] if len(parts) == 1 else torch.cat(parts, dim=1)


class GoalConditionedMLP(nn.Module):
    """An MLP whose last layer's weights come from an [n, goal_size] goal. Its output is [n, widths[-1]]."""

    def __init__(self, inputs: int, goal_size: int, widths: Sequence[int], activation: str | None) -> None:
        super().__init__()
        *earlier, width = widths
        self.first = MLP(inputs, earlier, activation=activation) if earlier else nn.Identity()
        self.last_inputs = earlier[-1] if earlier else inputs
        self.width = width
        self.goal = MLP(goal_size, width, 2)
        self.to_weights = _weight_generator(self.last_inputs, width)
        self.bias = nn.Parameter(torch.zeros(width))
        self.activation = activation_layer(activation)

    def forward(self, features: Tensor, goal: Tensor) -> Tensor:
        weights = self.to_weights(standardized(self.goal(goal))).reshape(-1, self.last_inputs, self.width)
        hidden = self.first(features).reshape(-1, 1, self.last_inputs)
        return self.activation((hidden @ weights).reshape(-1, self.width) + self.bias)


class Hypernetwork(nn.Module):
    """Maps an [n, goal_size] goal to the [n, inputs, width] weights of a layer."""

    def __init__(self, goal_size: int, inputs: int, width: int) -> None:
        super().__init__()
        self._shape = (-1, inputs, width)
        self.goal = MLP(goal_size, width, 2)
        self.to_weights = _weight_generator(inputs, width)

    def forward(self, goal: Tensor) -> Tensor:
        return self.to_weights(standardized(self.goal(goal))).reshape(self._shape)


def _weight_generator(inputs: int, width: int) -> nn.Linear:
    layer = linear(width, inputs * width)
    bound = 1 / math.sqrt(width * inputs)
    nn.init.uniform_(layer.weight, -bound, bound)
    return layer
