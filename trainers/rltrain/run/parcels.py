"""Carries orders to a collector on another thread or in another process, which acts with policies of its own."""

from __future__ import annotations

import copy
from typing import Any

import attrs
import numpy as np
import torch

from rltrain.networks.policy import Policy
from rltrain.run.collector import Assignment, Orders

Role = tuple[str, str]  # a behavior, and "policy" or "opponent"


@attrs.frozen(eq=False)
class Parcel:
    """It shares nothing that learning changes, and holds only what the parcels before it did not."""

    orders: Orders  # without assignments
    assignments: dict[str, dict[str, Any]]  # their fields, but for the policies
    policies: dict[Role, Policy]
    weights: dict[Role, list[np.ndarray]]


class Sender:
    """`shares` collectors split each behavior's backlog. Their policies go to `device`, if one is named."""

    def __init__(self, shares: int = 1, device: str | None = None) -> None:
        self._shares, self._device = shares, device
        self._sent: dict[Role, Any] = {}  # revisions

    def pack(self, orders: Orders) -> Parcel:
        parcel = Parcel(attrs.evolve(orders, assignments={}), {}, {}, {})
        for name, assignment in orders.assignments.items():
            fields = attrs.asdict(assignment, recurse=False)
            for kind, revision in (("policy", assignment.revision), ("opponent", assignment.opponent_revision)):
                if (policy := fields.pop(kind)) is not None:
                    self._add(parcel, (name, kind), policy, revision)
            parcel.assignments[name] = fields | {"backlog": max(1, assignment.backlog // self._shares)}
        return parcel

    def _add(self, parcel: Parcel, role: Role, policy: Policy, revision: Any) -> None:
        if role not in self._sent:
            parcel.policies[role] = copy.deepcopy(policy).to(self._device)
        elif self._sent[role] != revision:
            parcel.weights[role] = [each.numpy(force=True).copy() for each in policy.state_dict().values()]
        self._sent[role] = revision


class Receiver:
    """Must open all of one sender's parcels, in order. Weights are written in place, so tapes stay valid."""

    def __init__(self) -> None:
        self._policies: dict[Role, Policy] = {}

    def unpack(self, parcel: Parcel) -> Orders:
        self._policies |= parcel.policies
        for role, weights in parcel.weights.items():
            for own, values in zip(self._policies[role].state_dict().values(), weights, strict=True):
                own.copy_(torch.from_numpy(values))
        assignments = {
            name: Assignment(self._policies[name, "policy"], opponent=self._policies.get((name, "opponent")), **fields)
            for name, fields in parcel.assignments.items()
        }
        return attrs.evolve(parcel.orders, assignments=assignments)
