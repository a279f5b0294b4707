"""Converts a trainer's attributes to the tensors and plain data of a checkpoint, and back."""

import logging
from collections import deque
from collections.abc import Iterator, Mapping
from itertools import zip_longest
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from rltrain.networks.critics import QNetwork
from rltrain.optim.optimizer import Adam

log = logging.getLogger(__name__)

Trainer = Any  # the real class cannot be imported here, because its module imports this one
# If a checkpoint's policy holds a moving average of the weights, this key holds the weights themselves, for a resume.
LATEST_WEIGHTS = "latest_weights"
COLLECTIONS = (list, tuple, deque, set, dict, np.ndarray)
COLLECTION = "collection"  # a checkpoint stores a list, dict, set or array as {COLLECTION: (type name, items)}
_BY_NAME: dict[str, Any] = {kind.__name__: kind for kind in COLLECTIONS}


def parts_of(trainer: Trainer) -> dict[str, Any]:
    """Returns the networks, optimizers, tensors and numbers of a trainer and its reward signals, by name."""
    return {name: value for name, value in _attributes(trainer).items() if is_part(value)}


def optimizers_of(trainer: Trainer) -> list[Adam]:
    parts = [*parts_of(trainer).values(), trainer.cloner and trainer.cloner.optimizer]
    return [part for part in parts if isinstance(part, Adam)]


def trainer_state(trainer: Trainer) -> dict[str, Any]:
    """Returns what a checkpoint holds of a trainer. Tensors are not copied."""
    state = {}
    for name, value in _attributes(trainer).items():
        if is_part(value) or isinstance(value, COLLECTIONS) or name in trainer._first_parts:
            try:
                state[name] = state_of(value)
            except TypeError as error:
                state[name] = None
                if name not in trainer._unsaved:
                    log.warning("The attribute '%s' is not checkpointed, as %s.", name, error)
                trainer._unsaved.add(name)
    if average := trainer.policy.weight_average:
        state[LATEST_WEIGHTS] = trainer.policy.copy_of_weights()
        state["policy"].update(average)
    return state


@torch.no_grad()
def load_trainer_state(trainer: Trainer, state: Mapping[str, Any]) -> None:
    """Loads the result of `trainer_state`. Raises `ValueError` if a part is missing, extra or of another shape."""
    state = dict(state)
    latest_weights = state.pop(LATEST_WEIGHTS, None)
    trainer.policy.weight_average = {}
    adopt_stored_layout(parts_of(trainer), state)
    own = trainer_state(trainer)
    if missing := own.keys() - state.keys():
        raise ValueError(f"it lacks the part '{min(missing)}'")
    for name, saved in state.items():
        prefix, _, attribute = name.rpartition(".")
        owner = getattr(trainer.signals, prefix, None) if prefix else trainer
        # An unknown attribute is accepted for a plugin, which may create it only during training.
        if name not in own and (owner is None or type(owner).__module__.startswith("rltrain.")):
            raise ValueError(f"it has a part '{name}', which this trainer lacks")
        live = getattr(owner, attribute, None)
        if saved is None and name in own and not isinstance(live, nn.Module | Adam):
            continue
        try:
            if isinstance(live, Tensor | Adam):
                require_same_shapes(saved, own[name])
            setattr(owner, attribute, restored(live, saved))
        except (RuntimeError, ValueError, KeyError, TypeError) as error:
            raise ValueError(f"its part '{name}' does not fit ({' '.join(str(error).split())})") from error
    trainer.advance(0)
    if latest_weights:
        trainer.policy.weight_average = trainer.policy.copy_of_weights()
        # `strict` is off because `latest_weights` has only parameters. The policy's buffers were loaded above.
        trainer.policy.load_state_dict(latest_weights, strict=False)


def adopt_stored_layout(parts: Mapping[str, Any], state: Mapping[str, Any]) -> None:
    """Removes the goal hypernetworks from Q networks if the checkpoint has none, so that an older run can resume."""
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
        parameter.data = parameter.new_empty(0)  # emptied, as target network updates still list this parameter
    for part in parts.values() if removed else ():
        if isinstance(part, Adam):
            part.remove(removed)
        elif isinstance(part, torch.optim.Optimizer):
            for group in part.param_groups:
                group["params"] = [each for each in group["params"] if each not in removed]


def is_part(value: Any) -> bool:
    """Whether the value is a network, an optimizer, a tensor or a number."""
    return isinstance(value, Tensor | int | float | np.number) or hasattr(value, "load_state_dict")


def state_of(value: Any) -> Any:
    """Returns the value as plain data. Raises `TypeError` if `torch.load(weights_only=True)` could not read that."""
    if hasattr(value, "load_state_dict"):
        return value.state_dict()
    if isinstance(value, COLLECTIONS):
        return {COLLECTION: _packed(value)}
    if isinstance(value, np.generic):
        return value.item()
    if isinstance(value, Tensor | int | float | str | bytes | None):
        return value
    raise TypeError(f"it holds a {type(value).__name__}")


def restored(live: Any, state: Any) -> Any:
    """Loads `state` into `live` and returns the result: in place where possible, as other objects may refer to it."""
    if hasattr(live, "load_state_dict"):
        live.load_state_dict(state)
        return live
    if is_collection(state):
        return _unpacked(live, *state[COLLECTION])
    if isinstance(state, Mapping):
        raise ValueError("a network that `build` does not create cannot be restored")
    if isinstance(live, Tensor) and isinstance(state, Tensor) and live.shape == state.shape:
        return live.copy_(state)
    return state


def is_collection(state: Any) -> bool:
    return isinstance(state, Mapping) and COLLECTION in state


def shapes(state: Any, path: str = "") -> Iterator[tuple[str, Any]]:
    """Yields each leaf's dotted name and shape. A collection may grow, so it counts as one leaf."""
    if isinstance(state, Mapping | list) and not is_collection(state):
        for key, item in state.items() if isinstance(state, Mapping) else enumerate(state):
            yield from shapes(item, f"{path}.{key}".lstrip("."))
    else:
        yield path, list(state.shape) if isinstance(state, Tensor) else []


def require_same_shapes(state: Any, own: Any) -> None:
    """Raises `ValueError` if any shape differs. `Tensor.copy_` would silently broadcast a smaller tensor."""
    found = dict(shapes(state))
    needed = dict(shapes(own))
    for name in needed | found:
        if found.get(name) != needed.get(name):
            raise ValueError(f"{name or 'it'} is {found.get(name, 'absent')}, and must be {needed.get(name, 'absent')}")


def _attributes(trainer: Trainer) -> dict[str, Any]:
    """Returns the public attributes of a trainer and of its reward signals."""
    owners = {"": trainer} | {f"{name}.": signal for name, signal in trainer.signals.named_children()}
    return {
        prefix + name: value
        for prefix, owner in owners.items()
        for name, value in vars(owner).items()
        if not name.startswith("_") and name not in ("training", "demonstrations")
    }


def _packed(collection: Any) -> tuple[str, Any]:
    kind = next(kind for kind in COLLECTIONS if isinstance(collection, kind))
    if kind is np.ndarray:
        return kind.__name__, torch.from_numpy(collection.copy())
    return kind.__name__, [state_of(item) for item in (collection.items() if kind is dict else collection)]


def _unpacked(live: Any, kind: str, items: Any) -> Any:
    if kind == "ndarray":
        if isinstance(live, np.ndarray) and live.shape == items.shape and live.flags.writeable:
            live[...] = items.numpy()
            return live
        return items.numpy().copy()
    live = live if isinstance(live, _BY_NAME[kind]) else _BY_NAME[kind]()
    own = list(live.items() if kind == "dict" else live)[: len(items)]
    values = [restored(*pair) for pair in zip_longest(own, items)]
    if kind == "tuple":
        return getattr(live, "_make", tuple)(values)
    live.clear()
    if kind == "dict":
        for key, value in values:  # a Counter's `update` would count the pairs
            live[key] = value
    else:
        (live.update if kind == "set" else live.extend)(values)
    return live
