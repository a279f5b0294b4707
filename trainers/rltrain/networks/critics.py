"""Critics: networks that estimate returns, with one output for each reward signal."""

from __future__ import annotations

import copy
import math
from collections.abc import Sequence
from itertools import pairwise
from typing import TypeVar

import torch
from torch import Tensor, nn

from rltrain.experience.batch import Batch
from rltrain.networks.attention import SetPooling, embedding
from rltrain.networks.body import Body, ObservationEncoder
from rltrain.networks.distributions import flat_actions
from rltrain.networks.layers import DEFAULT_ACTIVATION, MLP, Hypernetwork, activation_layer, side_by_side, xavier_linear
from rltrain.networks.memory import recurrent_layer
from rltrain.networks.normalizer import Normalizer
from rltrain.networks.policy import Policy

Network = TypeVar("Network", bound=nn.Module)


class Critic(nn.Module):
    """The base class of critics that follow `network_settings.critic`.

    `hidden_widths` is empty if the critic uses the policy's hidden layers.
    """

    def __init__(self, hidden_widths: Sequence[int] = (), activation: str | None = None) -> None:
        super().__init__()
        self.hidden_widths = list(hidden_widths)
        self.activation_name = activation or DEFAULT_ACTIVATION


class ValueNetwork(Critic):
    """A state value function V(s), with outputs of [n, signals]. If `shared`, it uses the policy's body."""

    def __init__(self, policy: Policy, signals: int, shared: bool = False) -> None:
        settings = policy.settings.for_critic
        super().__init__([] if shared else settings.widths, settings.activation)
        self.body = policy.body if shared else Body(policy.spec, settings, policy.body.normalizer)
        self.memory_size = self.body.memory_size
        self.head = xavier_linear(self.body.size, signals)

    def forward(self, batch: Batch) -> Tensor:
        return self.head(self.body(batch, "critic_memory"))

    def step(self, batch: Batch) -> tuple[Tensor, Tensor]:
        """Runs a recurrent critic for one step. Returns the values, and the new [n, memory size] memory."""
        features, memory = self.body.step(batch.observations, batch["critic_memory"][:, None])
        assert memory is not None
        return self.head(features), memory[:, 0]


class QNetwork(Critic):
    """An action value function Q(s, a) of the continuous action, with outputs of [copies, n, signals, outputs].

    `outputs` can be one for each discrete choice, or each atom of a distribution. The copies share
    their encoder and memory, and their layers run as one stacked product. With a goal, each copy
    has a hypernetwork that adds to the weights of its last hidden layer, unless a recurrent trunk has one.
    """

    def __init__(self, policy: Policy, signals: int, outputs: int = 1, copies: int = 1) -> None:
        spec = policy.spec
        settings = policy.settings.for_critic
        super().__init__(settings.widths, settings.activation)
        self._activation = activation_layer(settings.activation)
        normalizer = policy.body.normalizer
        # The action enters after the recurrent layer, so one pass over a sequence can score any number of actions.
        self.trunk = (Body if settings.memory else ObservationEncoder)(spec, settings, normalizer)
        self._shape = (copies, -1, signals, outputs)
        sizes = [self.trunk.size + spec.actions.continuous, *settings.widths, signals * outputs]
        self.weights = nn.ParameterList(
            torch.randn(copies, inputs, width) / math.sqrt(inputs) for inputs, width in pairwise(sizes)
        )
        self.biases = nn.ParameterList(torch.zeros(copies, 1, width) for width in sizes[1:])
        self.hypernetworks = nn.ModuleList()
        is_conditioned = settings.goal_conditioning_type == "hyper"
        if is_conditioned and isinstance(self.trunk, ObservationEncoder) and self.trunk.goal_size:
            self.hypernetworks.extend(Hypernetwork(self.trunk.goal_size, *sizes[-3:-1]) for _ in range(copies))

    def forward(self, batch: Batch, action: Tensor) -> Tensor:
        """Returns [copies, n, signals, outputs]. `action` is [n, continuous], and that width may be 0."""
        return self.evaluate(self.features(batch), action)

    def features(self, batch: Batch) -> Tensor:
        """Returns [n, size] features. A recurrent critic starts each sequence from the policy's stored memory."""
        return self.trunk(batch) if isinstance(self.trunk, Body) else self.trunk(batch.observations)[0]

    def evaluate(self, features: Tensor, action: Tensor) -> Tensor:
        layers = list(zip(self.weights.parameters(), self.biases.parameters(), strict=True))
        from_goal = self._weights_from_goal(features, self._shape[0])
        return self._stacked_mlp(side_by_side([features, action]), layers, from_goal).reshape(self._shape)

    def judge(self, features: Tensor, action: Tensor) -> Tensor:
        """Returns the first copy's [n, signals, outputs] Q values for a policy loss. Only `action` gets gradients."""
        pairs = zip(self.weights.parameters(), self.biases.parameters(), strict=True)
        layers = [(weight.detach()[:1], bias.detach()[:1]) for weight, bias in pairs]
        with torch.no_grad():
            from_goal = self._weights_from_goal(features, copies=1)
        inputs = side_by_side([features.detach(), action])
        return self._stacked_mlp(inputs, layers, from_goal).reshape(self._shape[1:])

    def _weights_from_goal(self, features: Tensor, copies: int) -> Tensor | None:
        """Returns the [copies, n, inputs, width] weights that the goal adds to the last hidden layer, or None."""
        if not self.hypernetworks:
            return None
        assert isinstance(self.trunk, ObservationEncoder)
        goal = self.trunk.goal_in(features)
        return torch.stack([self.hypernetworks[index](goal) for index in range(copies)])

    def _stacked_mlp(self, inputs: Tensor, layers: Sequence[tuple[Tensor, Tensor]], from_goal: Tensor | None) -> Tensor:
        hidden = inputs.expand(len(layers[0][0]), -1, -1)
        for depth, (weight, bias) in enumerate(layers[:-1], start=1):
            summed = torch.baddbmm(bias, hidden, weight)  # [copies, n, width]
            if from_goal is not None and depth == len(layers) - 1:
                summed = summed + (hidden[:, :, None] @ from_goal).squeeze(2)
            hidden = self._activation(summed)
        weight, bias = layers[-1]
        return torch.baddbmm(bias, hidden, weight)


def frozen_copy(network: Network) -> Network:
    """Returns a copy that takes no gradients, and shares the original's normalizer."""
    shared = {id(module): module for module in network.modules() if isinstance(module, Normalizer)}
    return copy.deepcopy(network, shared).requires_grad_(False)


class GroupCritic(Critic):
    """MA-POCA's critic for groups. It gives a value and a counterfactual baseline, as [n, 2, signals].

    The value sees every member's observation. The baseline also sees the other members' actions, so the return
    minus the baseline is the effect of the agent's own action.
    """

    largest_group: Tensor

    def __init__(self, policy: Policy, signals: int) -> None:
        spec = policy.spec
        settings = policy.settings.for_critic
        super().__init__(settings.widths, settings.activation)
        width = settings.widths[0]  # the width of the attention layer
        last_width = settings.widths[-1]
        self._actions = spec.actions
        self.senses = ObservationEncoder(spec, settings, policy.body.normalizer)
        self.observer = embedding(self.senses.size, width)
        self.actor = embedding(self.senses.size + spec.actions.flat_size, width)
        self.pooling = SetPooling(width)
        self.hidden = MLP(width, settings.widths, gain=math.sqrt(0.125 / width), activation=settings.activation)
        self.recurrent = recurrent_layer(last_width, settings.memory)
        self.memory_size = 2 * policy.body.memory_size  # the value's memory, followed by the baseline's memory
        self.head = xavier_linear((self.recurrent.output_size if self.recurrent else last_width) + 1, signals)
        self.register_buffer("largest_group", torch.tensor(1.0))

    def forward(self, batch: Batch) -> Tensor:
        return self.step(batch)[0]

    def step(self, batch: Batch) -> tuple[Tensor, Tensor | None]:
        """Returns the estimates and the new memory. The value and the baseline run as one batch of 2n rows."""
        count = len(batch)
        mates = batch["mates"].shape[1]
        own = self.observer(self.senses(batch.observations)[0])[:, None]  # [n, 1, width]
        members = torch.cat([own, own])
        if mates:
            others = batch.relative("mates")
            seen = self.senses(others.observations)[0]  # [n * mates, size]
            acting = self.actor(torch.cat([seen, flat_actions(others.action, self._actions)], dim=1))
            members = torch.cat(
                [members, torch.cat([self.observer(seen), acting]).reshape(2 * count, mates, -1)], dim=1
            )
        present = nn.functional.pad((batch["mates"] >= 0).float(), (1, 0), value=1).repeat(2, 1)  # [2n, 1 + mates]
        features = self.hidden(self.pooling(members, present, 1 + mates))
        memory = None
        if self.recurrent:
            both = torch.cat(batch["critic_memory"].chunk(2, dim=1))[:, None]
            features, memory = self.recurrent(features, both, batch.length)
            memory = torch.cat(memory[:, 0].chunk(2), dim=1)
        group_size = present.sum(dim=1, keepdim=True) * 2 / self.largest_group - 1
        return self.head(torch.cat([features, group_size], dim=1)).reshape(2, count, -1).transpose(0, 1), memory
