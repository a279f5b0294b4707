"""Sends the learner's policy weights to samplers in other threads or processes."""

import copy
from typing import Any

import attrs
import numpy as np
import torch

from rltrain.networks.policy import Policy
from rltrain.play.messages import ActingPolicy, Policies, Task

Role = tuple[str, bool]  # a behavior's name, and whether the policy is its self-play opponent


@attrs.frozen(eq=False)
class Broadcast:
    """A message from the training process to a sampler, with the task and the weights that have changed."""

    task: Task  # the task, with its opponents left out
    acting: dict[Role, dict[str, Any]]  # the fields of each `ActingPolicy`, except the policy
    policies: dict[Role, Policy]
    weights: dict[Role, dict[int, np.ndarray]]  # by index in the policy's `state_dict`


@attrs.define(eq=False)
class _Tracked:
    """The last copy of a policy's tensors, and for each tensor the sender's version at which it last changed."""

    policy: Policy
    revision: Any
    first_version: int
    values: list[np.ndarray]
    versions: list[int]


class WeightSender:
    """Tracks weight changes for any number of receivers. Each call of `note` starts a new version.

    `shares` is the number of samplers, among which the limit on uncollected steps (`backlog`) is divided. If `device`
    is given, the policies are moved to it.
    """

    def __init__(self, shares: int = 1, device: str | None = None) -> None:
        self.version = 0
        self._shares = shares
        self._device = device
        self._task = Task()
        self._acting: dict[Role, dict[str, Any]] = {}
        self._tracked: dict[Role, _Tracked] = {}

    def note(self, policies: Policies, task: Task) -> None:
        self.version += 1
        self._task = attrs.evolve(task, opponents={})
        self._acting = {}
        for is_opponent, by_behavior in ((False, policies), (True, task.opponents)):
            for name, acting in by_behavior.items():
                fields: dict[str, Any] = attrs.asdict(acting, recurse=False)
                del fields["policy"]
                self._acting[name, is_opponent] = fields | {"backlog": max(1, acting.backlog // self._shares)}
                self._track((name, is_opponent), acting)

    def pack(self, since: int) -> Broadcast:
        """Return a broadcast of all that has changed after the version `since`. With 0, it holds whole policies."""
        broadcast = Broadcast(self._task, self._acting, {}, {})
        for role in self._acting:
            tracked = self._tracked[role]
            if tracked.first_version > since:
                broadcast.policies[role] = copy.deepcopy(tracked.policy).to(self._device)
            elif changed := [place for place, version in enumerate(tracked.versions) if version > since]:
                broadcast.weights[role] = {place: tracked.values[place] for place in changed}
        return broadcast

    def pack_task(self) -> Broadcast:
        """Return only the task. A worker can start its envs with it, and then waits for the policies."""
        return Broadcast(self._task, {}, {}, {})

    def _track(self, role: Role, acting: ActingPolicy) -> None:
        tracked = self._tracked.get(role)
        if tracked and tracked.policy is not acting.policy:  # another policy object plays now, as in an evaluation
            tracked = None
        if tracked and (tracked.revision == acting.revision or acting.shared_weights):
            return
        tensors = [each.numpy(force=True) for each in acting.policy.state_dict().values()]
        if not tracked:
            values = [each.copy() for each in tensors]
            self._tracked[role] = _Tracked(acting.policy, acting.revision, self.version, values, [0] * len(values))
            return
        tracked.revision = acting.revision
        for place, tensor in enumerate(tensors):
            if not np.array_equal(tensor, tracked.values[place]):
                tracked.values[place] = tensor.copy()
                tracked.versions[place] = self.version


class WeightReceiver:
    """Keeps a sampler's copies of the policies up to date.

    Broadcasts must all arrive, in order. Weights are changed in place, so compiled policies stay valid.
    """

    def __init__(self) -> None:
        self._policies: dict[Role, Policy] = {}

    def unpack(self, broadcast: Broadcast) -> tuple[Policies, Task]:
        self._policies |= broadcast.policies
        for role, weights in broadcast.weights.items():
            own = list(self._policies[role].state_dict().values())
            for place, values in weights.items():
                own[place].copy_(torch.from_numpy(values))
        policies: dict[str, ActingPolicy] = {}
        opponents: dict[str, ActingPolicy] = {}
        for (name, is_opponent), fields in broadcast.acting.items():
            (opponents if is_opponent else policies)[name] = ActingPolicy(self._policies[name, is_opponent], **fields)
        return policies, attrs.evolve(broadcast.task, opponents=opponents)
