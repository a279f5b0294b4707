"""MA-POCA's critic: attention over an agent and however many groupmates it has."""

from __future__ import annotations

import math

import torch
from torch import Tensor, nn

from rltrain.experience.batch import Batch
from rltrain.networks.attention import SetPooling, embedding
from rltrain.networks.body import ObservationEncoder
from rltrain.networks.critics import Critic
from rltrain.networks.distributions import flat_actions
from rltrain.networks.layers import MLP, xavier_linear
from rltrain.networks.memory import recurrent_layer
from rltrain.networks.policy import Policy


class GroupCritic(Critic):
    """A critic for groups, which gives a value and a counterfactual baseline, as [n, 2, signals].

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
