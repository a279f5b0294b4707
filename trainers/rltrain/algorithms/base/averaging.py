"""Ships the moving average of a policy's weights (Polyak and Juditsky, 1992)."""

import copy
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from rltrain.algorithms.base.trainer import Trainer
from rltrain.networks.policy import Policy

LATEST = "latest_weights"  # the part of a checkpoint that only a resume reads


class AveragingTrainer(Trainer):
    """It plays and learns with its latest weights. Its checkpoints' policy, and so each model, has their average.

    At a high learning rate, one update can trip a policy that the next one mends, and a save may fall between them.
    """

    _average: Mapping[str, Tensor] = {}  # by the policy's parameter. Empty until `average_policy` is first called

    @torch.no_grad()
    def average_policy(self, rate: float) -> None:
        """Moves the average that share of the way toward the latest weights."""
        self._average = self._average or self._copy_of_weights()
        for name, weight in self.policy.named_parameters(remove_duplicate=False):
            self._average[name].lerp_(weight, rate)

    def forget_average(self) -> None:
        """For whoever else trains the policy: the average would lag behind that."""
        self._average = {}

    def shipped_policy(self) -> Policy:
        policy = copy.deepcopy(self.policy)
        policy.load_state_dict(self._average, strict=False)
        return policy

    def state_dict(self) -> dict[str, Any]:
        state = super().state_dict()
        if self._average:
            state[LATEST] = self._copy_of_weights()
            state["policy"].update(self._average)
        return state

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self.forget_average()
        super().load_state_dict({name: part for name, part in state.items() if name != LATEST})
        if LATEST in state:
            self._average = self._copy_of_weights()
            self.policy.load_state_dict(state[LATEST], strict=False)  # the buffers are in place

    def _copy_of_weights(self) -> dict[str, Tensor]:
        return {name: each.detach().clone() for name, each in self.policy.named_parameters(remove_duplicate=False)}
