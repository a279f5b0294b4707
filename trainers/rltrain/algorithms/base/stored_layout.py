"""Lets a run keep the networks that it was started with, where a new run would get larger ones."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn

from rltrain.networks.critics import QNetwork
from rltrain.optim.optimizer import Adam


def adopt_stored_layout(parts: Mapping[str, Any], state: Mapping[str, Any]) -> None:
    """Takes the hypernetworks out of each Q network that `state` holds without them, and out of the optimizers."""
    removed: set[Tensor] = set()
    for name, part in parts.items():
        if not isinstance(part, nn.Module) or not isinstance(state.get(name), Mapping):
            continue
        for path, network in list(part.named_modules()):
            prefix = f"{path}.hypernetworks.".lstrip(".")
            if isinstance(network, QNetwork) and not any(key.startswith(prefix) for key in state[name]):
                removed.update(network.hypernetworks.parameters())
                network.hypernetworks = nn.ModuleList()
    for parameter in removed:
        parameter.data = parameter.new_empty(0)  # so that soft updates of a target have nothing left to move
    for part in parts.values() if removed else ():
        if isinstance(part, Adam):
            part.remove(removed)
        elif isinstance(part, torch.optim.Optimizer):
            for group in part.param_groups:
                group["params"] = [each for each in group["params"] if each not in removed]
