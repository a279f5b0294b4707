"""A trainer's attributes as tensors and plain data, and back."""

from collections import deque
from collections.abc import Iterator, Mapping
from itertools import zip_longest
from typing import Any

import numpy as np
import torch
from torch import Tensor

COLLECTIONS = (list, tuple, deque, set, dict, np.ndarray)
COLLECTION = "collection"  # the one key under which a checkpoint holds such an attribute
_BY_NAME: dict[str, Any] = {kind.__name__: kind for kind in COLLECTIONS}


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
