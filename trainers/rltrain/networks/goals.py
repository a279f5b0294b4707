"""Goal conditioning: a hypernetwork makes the last layer's weights from the goal."""

import math

import torch
from torch import Tensor, nn

from rltrain.networks.layers import MLP, linear, standardized


class GoalConditionedMLP(nn.Module):
    """An MLP from [n, inputs] features and an [n, goal_size] goal to [n, width]."""

    def __init__(self, inputs: int, goal_size: int, width: int, layers: int) -> None:
        super().__init__()
        self.first = MLP(inputs, width, layers - 1) if layers > 1 else nn.Identity()
        self.last_inputs = width if layers > 1 else inputs
        self.width = width
        self.goal = MLP(goal_size, width, 2)
        self.to_weights = _weight_generator(self.last_inputs, width)
        self.bias = nn.Parameter(torch.zeros(width))

    def forward(self, features: Tensor, goal: Tensor) -> Tensor:
        weights = self.to_weights(standardized(self.goal(goal))).reshape(-1, self.last_inputs, self.width)
        hidden = self.first(features).reshape(-1, 1, self.last_inputs)
        return nn.functional.silu((hidden @ weights).reshape(-1, self.width) + self.bias)


class Hypernetwork(nn.Module):
    """From an [n, goal_size] goal to the [n, inputs, width] weights of a layer."""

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
