"""Finds the parts of a trainer that the ranks must keep equal: its learned state and its optimizers."""

from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from rltrain.algorithms.base import state as states
from rltrain.algorithms.base.off_policy import UPDATE_COUNTERS, OffPolicyTrainer
from rltrain.algorithms.base.state import optimizers_of, parts_of
from rltrain.algorithms.base.trainer import Trainer
from rltrain.optim.optimizer import Adam


def learned_state(trainer: Trainer) -> dict[str, Any]:
    """Return a trainer's networks, tensors and numbers by name, as arrays, which pickle faster than tensors.

    Optimizers are left out, as all ranks take the same steps. So are collections, which may describe one rank's agents.
    """
    state: dict[str, Any] = {}
    for name, part in parts_of(trainer).items():
        if isinstance(part, nn.Module):
            state[name] = {key: _as_array(value) for key, value in part.state_dict().items()}
        elif not hasattr(part, "load_state_dict"):
            state[name] = _as_array(part)
    if isinstance(trainer, OffPolicyTrainer):
        state |= {name: getattr(trainer, name) for name in UPDATE_COUNTERS}
    return state


@torch.no_grad()
def load_learned_state(trainer: Trainer, state: dict[str, Any]) -> None:
    """Load the result of `learned_state` in place, so that compiled updates stay valid."""
    for name, value in state.items():
        prefix, _, attribute = name.rpartition(".")
        owner = getattr(trainer.signals, prefix) if prefix else trainer
        live = getattr(owner, attribute, None)
        if not isinstance(value, dict):
            setattr(owner, attribute, states.restored(live, _as_tensor(value, trainer.device)))
        elif isinstance(live, nn.Module):
            live.load_state_dict({key: _as_tensor(each) for key, each in value.items()})


def _as_array(value: Any) -> Any:
    return value.numpy(force=True) if isinstance(value, Tensor) else value


def _as_tensor(value: Any, device: torch.device | None = None) -> Any:
    return torch.as_tensor(value, device=device) if isinstance(value, np.ndarray) else value


def averaged_optimizers(trainer: Trainer) -> list[Adam]:
    """List the optimizers whose gradients the ranks average, in the same order on all ranks."""
    held = [value for _, value in _attributes(trainer) if isinstance(value, Adam)]
    return list(dict.fromkeys([*optimizers_of(trainer), *held]))


def names_of_torch_optimizers(trainer: Trainer) -> list[str]:
    """List the attributes that hold a `torch.optim` optimizer, whose gradients cannot be averaged."""
    return [name for name, value in _attributes(trainer) if isinstance(value, torch.optim.Optimizer)]


def _attributes(trainer: Trainer) -> Iterator[tuple[str, Any]]:
    """Yield all attributes of the trainer and its reward signals. For a list or dict, yield each item."""
    for owner in (trainer, *trainer.signals.children()):
        for name, value in vars(owner).items():
            items = value.values() if isinstance(value, dict) else value if isinstance(value, list | tuple) else [value]
            yield from ((name, item) for item in items)
