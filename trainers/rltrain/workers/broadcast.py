"""Keeps the policies of a sampler on another thread, or in another process, equal to the learner's."""

import copy
from typing import Any

import attrs
import numpy as np
import torch

from rltrain.networks.policy import Policy
from rltrain.play.task import ActingPolicy, Policies, Task

Role = tuple[str, bool]  # a behavior, and whether this is its opponent


@attrs.frozen(eq=False)
class Broadcast:
    """It shares nothing that learning changes, and holds only the weights that earlier ones did not."""

    task: Task  # without its opponents
    acting: dict[Role, dict[str, Any]]  # the fields of each `ActingPolicy`, but for the policy
    policies: dict[Role, Policy]
    weights: dict[Role, list[np.ndarray]]


class WeightSender:
    """`shares` samplers split each behavior's backlog. Their policies go to `device`, if one is named."""

    def __init__(self, shares: int = 1, device: str | None = None) -> None:
        self._shares = shares
        self._device = device
        self._revisions: dict[Role, Any] = {}

    def pack(self, policies: Policies, task: Task) -> Broadcast:
        broadcast = Broadcast(attrs.evolve(task, opponents={}), {}, {}, {})
        for is_opponent, by_behavior in ((False, policies), (True, task.opponents)):
            for name, acting in by_behavior.items():
                role = name, is_opponent
                fields: dict[str, Any] = attrs.asdict(acting, recurse=False) | {
                    "backlog": max(1, acting.backlog // self._shares)
                }
                policy = fields.pop("policy")
                broadcast.acting[role] = fields
                if role not in self._revisions:
                    broadcast.policies[role] = copy.deepcopy(policy).to(self._device)
                elif self._revisions[role] != acting.revision and not acting.shared_weights:
                    broadcast.weights[role] = [each.numpy(force=True).copy() for each in policy.state_dict().values()]
                self._revisions[role] = acting.revision
        return broadcast


class WeightReceiver:
    """Must get all of one sender's broadcasts, in order. Weights are written in place, so tapes stay valid."""

    def __init__(self) -> None:
        self._policies: dict[Role, Policy] = {}

    def unpack(self, broadcast: Broadcast) -> tuple[Policies, Task]:
        self._policies |= broadcast.policies
        for role, weights in broadcast.weights.items():
            for own, values in zip(self._policies[role].state_dict().values(), weights, strict=True):
                own.copy_(torch.from_numpy(values))
        policies: dict[str, ActingPolicy] = {}
        opponents: dict[str, ActingPolicy] = {}
        for (name, is_opponent), fields in broadcast.acting.items():
            (opponents if is_opponent else policies)[name] = ActingPolicy(self._policies[name, is_opponent], **fields)
        return policies, attrs.evolve(broadcast.task, opponents=opponents)
