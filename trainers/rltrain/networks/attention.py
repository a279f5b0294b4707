"""Attention over a set whose size varies: the entities of a buffer sensor, or the members of a group."""

import math

import torch
from torch import Tensor, nn

from rltrain.networks.layers import MLP, linear, side_by_side, standardized

HEADS = 4
ENTITY_SIZE = 128


def embedding(inputs: int, size: int) -> MLP:
    return MLP(inputs, size, 1, std=math.sqrt(0.125 / size))


class SetPooling(nn.Module):
    """Residual self-attention, then the mean over the members that are present."""

    def __init__(self, size: int) -> None:
        super().__init__()
        self.size, self.head_size = size, max(1, size // HEADS)
        inner, std = HEADS * self.head_size, math.sqrt(0.125 / size)
        self.query, self.key, self.value = (linear(size, inner, std=std) for _ in range(3))
        self.output = linear(inner, size, std=std)

    def forward(self, members: Tensor, present: Tensor, count: int) -> Tensor:
        """[n, count, size] members, and [n, count] that is 1 for the real ones, to [n, size]."""
        members = standardized(members)
        query, key, value = (  # [n, heads, count, head size]
            project(members).reshape(-1, count, HEADS, self.head_size).transpose(1, 2)
            for project in (self.query, self.key, self.value)
        )
        # Barracuda mishandles the one permutation that two adjacent transposes would be merged into.
        key = (key / math.sqrt(self.size)).transpose(2, 3)
        scores = query @ key + (present.reshape(-1, 1, 1, count) - 1) * 1e6
        attended = (scores.softmax(dim=3) @ value).transpose(1, 2).reshape(-1, count, HEADS * self.head_size)
        members = standardized(self.output(attended) + members)
        total = (members * present.reshape(-1, count, 1)).sum(dim=1)
        return total / (present.sum(dim=1, keepdim=True) + 1e-7)


class EntityEncoder(nn.Module):
    """All buffer sensors of an agent as one vector. Each entity is seen beside the agent's other sensors."""

    def __init__(self, shapes: list[tuple[int, ...]], own_size: int) -> None:
        super().__init__()
        self.counts = [count for count, _ in shapes]
        self.own = embedding(own_size, ENTITY_SIZE) if own_size else None
        context = ENTITY_SIZE if own_size else 0
        self.entities = nn.ModuleList(embedding(context + features, ENTITY_SIZE) for _, features in shapes)
        self.pooling = SetPooling(ENTITY_SIZE)

    def forward(self, sensors: list[Tensor], own: Tensor | None) -> Tensor:
        """[n, N, F] per sensor and [n, own size], to [n, ENTITY_SIZE]."""
        is_padding = side_by_side([((rows * rows).sum(dim=2) < 0.01).float() for rows in sensors])
        if self.own is not None:
            context = self.own(own).reshape(-1, 1, ENTITY_SIZE)
            sensors = [  # repeated by joining, as Expand is unreliable in Unity
                torch.cat([torch.cat([context] * count, dim=1), rows], dim=2)
                for rows, count in zip(sensors, self.counts, strict=True)
            ]
        members = side_by_side([embed(rows) for embed, rows in zip(self.entities, sensors, strict=True)])
        return self.pooling(members, is_padding * -1.0 + 1.0, sum(self.counts))
