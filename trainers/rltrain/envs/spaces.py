"""Helpers for Gymnasium spaces: their leaves, their bounds, and the JSON that checkpoints and ONNX files store."""

import json
import logging
import math
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
from gymnasium import spaces

from rltrain.errors import UserError

log = logging.getLogger(__name__)

NO_LIMIT = 1e18  # an action bound of this size or more counts as no bound
# An action counts as unbounded if both its bounds are this large. MuJoCo uses this value for "no limit".
NO_LIMIT_EITHER_WAY = 1e10

# The largest value of each dtype that is too small for NO_LIMIT. A bound of that value also counts as no bound.
_LARGEST = {"float16": 65504, "int32": 2**31 - 1, "uint32": 2**32 - 1}
OPEN_SIDES = "The action space %s has open sides, which get a range 2 wide. For another, declare bounds."
_LEAVES = (spaces.Box, spaces.Discrete, spaces.MultiDiscrete, spaces.MultiBinary)

Path = tuple[str | int, ...]


class Unusable(spaces.Dict):
    """An empty placeholder for a part of an observation space that no network can read, such as text."""

    def __init__(self, was: str = "") -> None:
        super().__init__()
        self.was = was  # the class name of the space that this replaces

    def __repr__(self) -> str:
        return f"Unusable({self.was})"


def to_json(space: spaces.Space) -> str:
    return json.dumps(_to_data(space), default=_plain_key)


def from_json(text: str) -> spaces.Space:
    return _from_data(json.loads(text))


def _to_data(space: Any) -> dict[str, Any]:
    if isinstance(space, Unusable):
        return {"type": "Unusable", "was": space.was}
    if isinstance(space, spaces.Dict):  # a list of pairs, as the order matters and a key need not be a string
        return {"type": "Dict", "spaces": [[key, _to_data(child)] for key, child in space.spaces.items()]}
    if isinstance(space, spaces.Tuple):
        return {"type": "Tuple", "spaces": list(map(_to_data, space.spaces))}
    if isinstance(space, spaces.MultiBinary):
        return {"type": "MultiBinary", "n": np.asarray(space.n).tolist()}
    dtype = space.dtype.name
    if isinstance(space, spaces.Discrete):
        return {"type": "Discrete", "n": int(space.n), "start": int(space.start), "dtype": dtype}
    if isinstance(space, spaces.MultiDiscrete):
        return {"type": "MultiDiscrete", "nvec": space.nvec.tolist(), "start": space.start.tolist(), "dtype": dtype}
    low = _bound_to_data(space.low, space.bounded_below)
    high = _bound_to_data(space.high, space.bounded_above)
    return {"type": "Box", "shape": list(map(int, space.shape)), "dtype": dtype, "low": low, "high": high}


def _from_data(data: dict[str, Any]) -> spaces.Space:
    match data["type"]:
        case "Unusable":
            return Unusable(data["was"])
        case "Dict":
            return spaces.Dict([(_hashable(key), _from_data(child)) for key, child in data["spaces"]])
        case "Tuple":
            return spaces.Tuple(map(_from_data, data["spaces"]))
        case "MultiBinary":
            return spaces.MultiBinary(data["n"])
        case "Discrete":
            discrete = spaces.Discrete(data["n"], start=data["start"])
            discrete.dtype = np.dtype(data["dtype"])  # not every Gymnasium release takes dtype as an argument
            return discrete
        case "MultiDiscrete":
            return spaces.MultiDiscrete(data["nvec"], data["dtype"], start=data["start"])
        case "Box":
            low = _bound_from_data(data, "low", -np.inf)
            high = _bound_from_data(data, "high", np.inf)
            return spaces.Box(low, high, dtype=data["dtype"])
    raise ValueError(f"the space {data['type']} is unknown")


def _bound_to_data(bound: np.ndarray, is_bounded: np.ndarray) -> Any:
    """Convert a `Box`'s bound to JSON data: one number if all are equal, or else a flat list. None means no bound."""
    values = np.where(is_bounded, bound.astype(object), np.array(None)).ravel().tolist()
    return values[0] if len(set(values)) == 1 else values


def _bound_from_data(box: dict[str, Any], side: str, infinity: float) -> np.ndarray:
    values = box[side] if isinstance(box[side], list) else [box[side]]
    dtype = np.result_type(box["dtype"], np.float16) if None in values else box["dtype"]
    return np.resize(np.array([infinity if each is None else each for each in values], dtype), box["shape"])


def _plain_key(key: Any) -> Any:
    return key.item() if isinstance(key, np.generic) else str(key)


def _hashable(key: Any) -> Any:
    return tuple(map(_hashable, key)) if isinstance(key, list) else key


def leaves_of(space: spaces.Space, path: Path = ()) -> Iterator[tuple[Path, Any]]:
    """Yield each space inside the `Dict`s and `Tuple`s of `space`, with the keys that lead to it."""
    if isinstance(space, (*_LEAVES, Unusable)):
        yield path, space
    elif isinstance(space, spaces.Dict | spaces.Tuple):
        children = space.spaces.items() if isinstance(space, spaces.Dict) else enumerate(space.spaces)
        for key, child in children:
            yield from leaves_of(child, (*path, key))
    else:
        raise unsupported(space)


def name_of(path: Path) -> str:
    return ".".join(map(str, path))


def unsupported(space: spaces.Space) -> UserError:
    return UserError(
        f"The space {space} is not supported. Wrap the env so that it uses only Box, Discrete, "
        "MultiDiscrete, MultiBinary, Dict and Tuple."
    )


def map_leaves(space: spaces.Space, change: Callable[[Any], spaces.Space]) -> spaces.Space:
    """Rebuild the `Dict`s and `Tuple`s of a space, with `change(leaf)` in place of each leaf."""
    if isinstance(space, spaces.Dict) and not isinstance(space, Unusable):
        return spaces.Dict([(key, map_leaves(child, change)) for key, child in space.spaces.items()])
    if isinstance(space, spaces.Tuple):
        return spaces.Tuple(map_leaves(child, change) for child in space.spaces)
    return change(space)


def usable_leaf(leaf: spaces.Space) -> spaces.Space:
    """Return `leaf`, or an `Unusable` if it is of a kind that no network can read."""
    return leaf if isinstance(leaf, (*_LEAVES, Unusable)) else Unusable(type(leaf).__name__)


def lookup(value: Any, path: Path) -> Any:
    for key in path:
        value = value[key]
    return value


def choices_of(space: spaces.Space) -> tuple[np.ndarray, np.ndarray]:
    """Return the number of options and the first value of each choice in a discrete space."""
    if isinstance(space, spaces.MultiBinary):
        count = math.prod(space.shape)
        return np.full(count, 2), np.zeros(count, int)
    assert isinstance(space, spaces.Discrete | spaces.MultiDiscrete)
    return np.ravel(space.n if isinstance(space, spaces.Discrete) else space.nvec), np.ravel(space.start)


def assemble(space: spaces.Space, parts: dict[Path, Any], path: Path = ()) -> Any:
    """Build a value of `space` from the values of its leaves, given by path."""
    if path in parts:
        return parts[path]
    if isinstance(space, spaces.Dict):
        return {key: assemble(child, parts, (*path, key)) for key, child in space.spaces.items()}
    assert isinstance(space, spaces.Tuple)
    return tuple(assemble(child, parts, (*path, index)) for index, child in enumerate(space))


def branches_of(space: spaces.Space) -> tuple[int, ...]:
    """Return the size of each discrete choice in an action space."""
    discrete = [leaf for _, leaf in leaves_of(space) if not isinstance(leaf, spaces.Box)]
    return tuple(size for leaf in discrete for size in choices_of(leaf)[0].tolist())


def with_usable_bounds(space: spaces.Space) -> spaces.Space:
    """Replace huge action bounds, such as 1e30, so that the action has a range of width 2, such as -1 to 1."""
    return map_leaves(space, _without_huge_bounds)


def _without_huge_bounds(space: spaces.Space) -> spaces.Space:
    if not isinstance(space, spaces.Box):
        return space
    low, high = space.low.astype(np.float64), space.high.astype(np.float64)
    largest = _LARGEST.get(space.dtype.name, NO_LIMIT)
    is_wide_open = (low <= -NO_LIMIT_EITHER_WAY) & (high >= NO_LIMIT_EITHER_WAY)
    huge_low = space.bounded_below & ((low <= -largest) | is_wide_open)
    huge_high = space.bounded_above & ((high >= largest) | is_wide_open)
    if not (huge_low | huge_high).any():
        return space
    log.warning(OPEN_SIDES, space)
    low, high = _range(space, space.bounded_below & ~huge_low, space.bounded_above & ~huge_high)
    return spaces.Box(low.astype(space.dtype), high.astype(space.dtype), dtype=space.dtype.type)


def bounds_of(box: spaces.Box) -> tuple[np.ndarray, np.ndarray]:
    """Return the low and high values that the env gets for the policy's actions -1 and 1."""
    return _range(box, box.bounded_below, box.bounded_above)


def _range(box: spaces.Box, has_low: np.ndarray, has_high: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    high = box.high.astype(np.float64)
    low = np.where(has_low, box.low.astype(np.float64), np.where(has_high, high - 2, -1))
    return low, np.where(has_high, high, low + 2)
