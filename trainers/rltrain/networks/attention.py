"""Attention over a set whose size varies: the entities of a buffer sensor, or the members of a group."""

import math
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from rltrain.networks.layers import MLP, linear, side_by_side, standardized

HEADS = 4
ENTITY_SIZE = 128
# The fused attention kernel is used for sets of at least this size. For smaller sets it saves little memory.
FUSED_FROM = 16


def embedding(inputs: int, size: int) -> MLP:
    return MLP(inputs, size, 1, std=math.sqrt(0.125 / size))


def _attention(query: Tensor, key: Tensor, value: Tensor, present: Tensor, count: int, divisor: float) -> Tensor:
    """Returns [n, heads, count, head size], like its inputs. The fused kernel stores no [count, count] scores."""
    if count < FUSED_FROM:
        return _written_out(query, key, value, present, count, divisor)
    fused = functional.scaled_dot_product_attention(query, key, value, _mask(present, count), scale=1 / divisor)
    return _TwiceDifferentiable.apply(fused, query, key, value, present, divisor) if fused.requires_grad else fused


def _written_out(query: Tensor, key: Tensor, value: Tensor, present: Tensor, count: int, divisor: float) -> Tensor:
    # Scale the key before transposing it. Two transposes in a row would be merged into one that Barracuda, Unity's
    # older inference engine, gets wrong.
    scores = query @ (key / divisor).transpose(2, 3) + _mask(present, count)
    return scores.softmax(dim=3) @ value


def _mask(present: Tensor, count: int) -> Tensor:
    return (present.reshape(-1, 1, 1, count) - 1) * 1e6


class _TwiceDifferentiable(torch.autograd.Function):
    """Gives fused attention a second derivative, which a gradient penalty such as GAIL's needs.

    The fused kernel has none, so a backward pass with `create_graph` computes the attention again without it.
    """

    @staticmethod
    def forward(
        ctx: Any, fused: Tensor, query: Tensor, key: Tensor, value: Tensor, present: Tensor, divisor: float
    ) -> Tensor:
        ctx.save_for_backward(query, key, value, present)
        ctx.divisor = divisor
        return fused.view_as(fused)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        if not torch.is_grad_enabled():  # in a backward pass, gradients are enabled only with `create_graph`
            return gradient, None, None, None, None, None
        *inputs, present = ctx.saved_tensors
        query, key, value = (each if each.requires_grad else each.detach().requires_grad_() for each in inputs)
        attended = _written_out(query, key, value, present, present.shape[1], ctx.divisor)
        return None, *torch.autograd.grad(attended, (query, key, value), gradient, create_graph=True), None, None


class SetPooling(nn.Module):
    """Residual self-attention, then the mean over the members that are present."""

    def __init__(self, size: int) -> None:
        super().__init__()
        self.size = size
        self.head_size = max(1, size // HEADS)
        inner = HEADS * self.head_size
        std = math.sqrt(0.125 / size)
        self.query, self.key, self.value = (linear(size, inner, std=std) for _ in range(3))
        self.output = linear(inner, size, std=std)

    def forward(self, members: Tensor, present: Tensor, count: int) -> Tensor:
        """Pools [n, count, size] members to [n, size]. `present` is [n, count], and 0 for padding."""
        members = standardized(members)
        query, key, value = (  # [n, heads, count, head size]
            project(members).reshape(-1, count, HEADS, self.head_size).transpose(1, 2)
            for project in (self.query, self.key, self.value)
        )
        attended = _attention(query, key, value, present, count, math.sqrt(self.size))
        attended = attended.transpose(1, 2).reshape(-1, count, HEADS * self.head_size)
        members = standardized(self.output(attended) + members)
        total = (members * present.reshape(-1, count, 1)).sum(dim=1)
        return total / (present.sum(dim=1, keepdim=True) + 1e-7)


class EntityEncoder(nn.Module):
    """Encodes all buffer sensors of an agent as one vector. Each entity is embedded with the agent's other sensors."""

    def __init__(self, shapes: list[tuple[int, ...]], own_size: int) -> None:
        super().__init__()
        self.counts = [count for count, _ in shapes]
        self.own = embedding(own_size, ENTITY_SIZE) if own_size else None
        context = ENTITY_SIZE if own_size else 0
        self.entities = nn.ModuleList(embedding(context + features, ENTITY_SIZE) for _, features in shapes)
        self.pooling = SetPooling(ENTITY_SIZE)

    def forward(self, sensors: list[Tensor], own: Tensor | None) -> Tensor:
        """Returns [n, ENTITY_SIZE], from each sensor's [n, entities, features] and the agent's [n, own_size]."""
        is_padding = side_by_side([((rows * rows).sum(dim=2) < 0.01).float() for rows in sensors])
        if self.own is not None:
            context = self.own(own).reshape(-1, 1, ENTITY_SIZE)
            sensors = [  # the context is repeated with `cat`, because ONNX's Expand operator is unreliable in Unity
                torch.cat([torch.cat([context] * count, dim=1), rows], dim=2)
                for rows, count in zip(sensors, self.counts, strict=True)
            ]
        members = side_by_side([embed(rows) for embed, rows in zip(self.entities, sensors, strict=True)])
        return self.pooling(members, is_padding * -1.0 + 1.0, sum(self.counts))
