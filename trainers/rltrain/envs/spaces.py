"""Translates Gymnasium spaces to sensors and actions, and their values to arrays and back."""

import contextlib
import logging
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import attrs
import numpy as np
from gymnasium import spaces

from rltrain.envs.returns import MASK_KEY, Promise, flat_mask
from rltrain.envs.space_json import Unusable, to_json
from rltrain.errors import UserError
from rltrain.specs import (
    Actions,
    ActionSpec,
    BehaviorSpec,
    EnvSpaces,
    ObservationSpec,
    as_image_shape,
    has_channels_last,
)

log = logging.getLogger(__name__)

SMALLEST_FLOAT_IMAGE = 20  # smaller grids are boards, and are flattened
NO_LIMIT = 1e18
NO_LIMIT_EITHER_WAY = 1e10  # as MuJoCo bounds a control that has no range

_LARGEST = {"float16": 65504, "int32": 2**31 - 1, "uint32": 2**32 - 1}  # of the types that end below NO_LIMIT
_OPEN_SIDES = "The action space %s has open sides, which get a range 2 wide. For another, declare bounds."
_LEAVES = (spaces.Box, spaces.Discrete, spaces.MultiDiscrete, spaces.MultiBinary)

Path = tuple[str | int, ...]
Convert = Callable[[np.ndarray, Promise], np.ndarray]  # [n, *the space's shape] to a new [n, *the sensor's]


def leaves_of(space: spaces.Space, path: Path = ()) -> Iterator[tuple[Path, Any]]:
    """The spaces within all `Dict`s and `Tuple`s, each with the keys that lead to it."""
    if isinstance(space, (*_LEAVES, Unusable)):
        yield path, space
    elif isinstance(space, spaces.Dict | spaces.Tuple):
        children = space.spaces.items() if isinstance(space, spaces.Dict) else enumerate(space.spaces)
        for key, child in children:
            yield from leaves_of(child, (*path, key))
    else:
        raise _unsupported(space)


def name_of(path: Path) -> str:
    return ".".join(map(str, path))


def _unsupported(space: spaces.Space) -> UserError:
    return UserError(
        f"The space {space} is not supported. Wrap the env so that it uses only Box, Discrete, "
        "MultiDiscrete, MultiBinary, Dict and Tuple."
    )


def _usable(space: spaces.Space) -> spaces.Space:
    """With `Unusable` in place of each part that is of no supported kind."""
    if isinstance(space, (*_LEAVES, Unusable)):
        return space
    if isinstance(space, spaces.Dict):
        return spaces.Dict([(key, _usable(child)) for key, child in space.spaces.items()])
    if isinstance(space, spaces.Tuple):
        return spaces.Tuple(map(_usable, space.spaces))
    return Unusable(type(space).__name__)


def lookup(value: Any, path: Path) -> Any:
    for key in path:
        value = value[key]
    return value


def choices_of(space: spaces.Space) -> tuple[np.ndarray, np.ndarray]:
    """The size and the first value of each choice in a discrete space."""
    if isinstance(space, spaces.MultiBinary):
        count = math.prod(space.shape)
        return np.full(count, 2), np.zeros(count, int)
    assert isinstance(space, spaces.Discrete | spaces.MultiDiscrete)
    return np.ravel(space.n if isinstance(space, spaces.Discrete) else space.nvec), np.ravel(space.start)


def assemble(space: spaces.Space, parts: dict[Path, Any], path: Path = ()) -> Any:
    """The inverse of `leaves_of`, for values."""
    if path in parts:
        return parts[path]
    if isinstance(space, spaces.Dict):
        return {key: assemble(child, parts, (*path, key)) for key, child in space.spaces.items()}
    assert isinstance(space, spaces.Tuple)
    return tuple(assemble(child, parts, (*path, index)) for index, child in enumerate(space))


def branches_of(space: spaces.Space) -> tuple[int, ...]:
    """The size of each discrete choice in an action space."""
    discrete = [leaf for _, leaf in leaves_of(space) if not isinstance(leaf, spaces.Box)]
    return tuple(size for leaf in discrete for size in choices_of(leaf)[0].tolist())


class ObservationCodec:
    """Each leaf of the space is a sensor, but for an `action_mask` entry. Values that do not fit it are refused.

    Parts that no network can read are left out. In `space`, which any vector env can batch, they are `Unusable`.
    """

    def __init__(self, space: spaces.Space, promise: Callable[[Any, Path, bool], Promise] = Promise) -> None:
        self.space = _usable(space)
        self.unusable: list[Path] = []
        self.paths: list[Path] = []  # one for each sensor
        self._promises: dict[Path, Promise] = {}
        self._sensors: list[tuple[Promise, Convert]] = []
        self.specs: tuple[ObservationSpec, ...] = ()
        for path, leaf in leaves_of(self.space):
            if isinstance(leaf, Unusable):
                self.unusable.append(path)
                continue
            spec, convert = _sensor(leaf, name_of(path))
            self._promises[path] = promise(leaf, path, spec.kind == "vector")
            if path[:1] != (MASK_KEY,):
                self._sensors.append((self._promises[path], convert))
                self.specs += (attrs.evolve(spec, declared_shape=_declared_shape(leaf)),)
                self.paths.append(path)
        if self.unusable and not self.specs:
            raise _unsupported(space)
        self.holds_mask = isinstance(space, spaces.Dict) and MASK_KEY in space.spaces
        # One observation, exactly as the space declares it. A plain space skips the assembly, which is slow.
        self.checked_copy = self._promises[()].checked_copy if () in self._promises else self._checked_nested_copy

    def from_batch(self, batch: Any, count: int) -> list[np.ndarray]:
        """From a vector env's observation, whose leaves have a leading axis of `count`."""
        return [convert(promise.find(batch, (count,)), promise) for promise, convert in self._sensors]

    def from_each(self, observations: Sequence[Any]) -> list[np.ndarray]:
        return [
            convert(np.array([promise.find(each) for each in observations]), promise)
            for promise, convert in self._sensors
        ]

    def mask_in(self, observation: Any) -> Any:
        """The `action_mask` entry of an observation, or of a batch of them."""
        try:
            return observation[MASK_KEY]
        except (LookupError, TypeError):
            raise UserError(f"The env's observation space has an {MASK_KEY}, but an observation lacks it.") from None

    def _checked_nested_copy(self, observation: Any) -> Any:
        parts: dict[Path, Any] = {path: each.checked_copy(observation) for path, each in self._promises.items()}
        for path in self.unusable:  # the user's own vector wrappers may read them
            parts[path] = None
            with contextlib.suppress(LookupError):
                parts[path] = lookup(observation, path)
        return assemble(self.space, parts)


def _declared_shape(leaf: Any) -> tuple[int, ...] | None:
    """None for choices, which become one-hot."""
    return tuple(map(int, leaf.shape)) if isinstance(leaf, spaces.Box | spaces.MultiBinary) else None


def _sensor(space: Any, name: str) -> tuple[ObservationSpec, Convert]:
    is_goal = name.startswith("goal")
    if isinstance(space, spaces.Discrete | spaces.MultiDiscrete):
        sizes, starts = choices_of(space)
        offsets = np.cumsum(sizes) - sizes

        def one_hot(values: np.ndarray, promise: Promise) -> np.ndarray:
            choices = promise.cast(values).reshape(len(values), -1).astype(np.int64) - starts
            if (is_outside := (choices < 0) | (choices >= sizes)).any():
                promise.refuse(f"came with the value {(choices + starts)[is_outside][0]}")
            encoded = np.zeros((len(values), sizes.sum()), np.float32)
            encoded[np.arange(len(values))[:, None], choices + offsets] = 1
            return encoded

        return ObservationSpec((int(sizes.sum()),), name, is_goal=is_goal), one_hot

    shape = tuple(map(int, space.shape))
    is_bytes = isinstance(space, spaces.Box) and space.dtype == np.uint8 and space.high.max() == 255
    is_large = len(shape) == 3 and sorted(shape)[1] >= SMALLEST_FLOAT_IMAGE
    if (is_bytes and len(shape) in (2, 3, 4)) or is_large:
        return _image(shape, name, is_bytes, is_goal)
    if not (len(shape) == 2 and name.startswith("entities")):
        shape = (math.prod(shape),)

    def flatten(values: np.ndarray, _: Promise) -> np.ndarray:
        return values.astype(np.float32).reshape(len(values), *shape)

    return ObservationSpec(shape, name, is_goal=is_goal), flatten


def _image(shape: tuple[int, ...], name: str, is_bytes: bool, is_goal: bool) -> tuple[ObservationSpec, Convert]:
    channels_last = has_channels_last(shape)
    target = as_image_shape(shape)
    spec = ObservationSpec(target, name, "uint8" if is_bytes else "float32", is_goal)

    def convert(values: np.ndarray, promise: Promise) -> np.ndarray:
        values = promise.cast(values) if is_bytes else values
        values = np.moveaxis(values, -1, -3) if channels_last else values
        return values.astype(spec.dtype, order="C").reshape(len(values), *target)

    return spec, convert


class ActionCodec:
    """Boxes become continuous actions, scaled from [-1, 1] to their bounds; the rest become branches."""

    def __init__(self, space: spaces.Space) -> None:
        self.space = space
        self._decoders: dict[Path, Callable[[Actions[np.ndarray]], np.ndarray]] = {}
        continuous = 0
        branches = ()
        for path, leaf in leaves_of(space):
            if isinstance(leaf, spaces.Box):
                self._decoders[path] = _box_decoder(leaf, continuous)
                continuous += leaf.low.size
            else:
                self._decoders[path] = _choice_decoder(leaf, len(branches))
                branches += tuple(choices_of(leaf)[0].tolist())
        self.spec = ActionSpec(continuous, branches)

    def to_batch(self, actions: Actions[np.ndarray]) -> Any:
        return assemble(self.space, {path: decode(actions) for path, decode in self._decoders.items()})

    def to_each(self, actions: Actions[np.ndarray]) -> list[Any]:
        parts = {path: decode(actions) for path, decode in self._decoders.items()}
        return [
            assemble(self.space, {path: values[row] for path, values in parts.items()})
            for row in range(len(actions.discrete))
        ]

    def from_batch(self, batch: Any) -> Actions[np.ndarray]:
        """The inverse of `to_batch`."""
        continuous = []
        discrete = []
        for path, leaf in leaves_of(self.space):
            values = np.asarray(lookup(batch, path))
            if isinstance(leaf, spaces.Box):
                low, high = bounds_of(leaf)
                values = (2 * values - high - low) / np.where(high > low, high - low, 1)
                continuous.append(values.reshape(len(values), -1))
            else:
                discrete.append(values.reshape(len(values), -1) - choices_of(leaf)[1])
        nothing = np.zeros((len(values), 0))
        return Actions(
            np.hstack([nothing, *continuous]).astype(np.float32),
            np.hstack([nothing, *discrete]).astype(np.int64),
        )

    def mask(self, given: Any) -> np.ndarray:
        return flat_mask(given, self.spec.branches)


def behavior_spec(observations: ObservationCodec, actions: ActionCodec, declared: Any = None) -> BehaviorSpec:
    """With the env's own spaces, so that a trained policy can be used without the env.

    `declared` is the action space as the env declares it, which may have other bounds than that of `actions`.
    """
    own = EnvSpaces(to_json(observations.space), to_json(actions.space), tuple(map(name_of, observations.unusable)))
    own = attrs.evolve(own, declared_action=None if declared is None else to_json(declared))
    return BehaviorSpec(observations.specs, actions.spec, spaces=own)


def with_usable_bounds(space: spaces.Space) -> spaces.Space:
    """Envs write their type's largest number, or 1e30, for no limit. Such a side gets the range of an open one."""
    if isinstance(space, spaces.Dict):
        return spaces.Dict([(key, with_usable_bounds(child)) for key, child in space.spaces.items()])
    if isinstance(space, spaces.Tuple):
        return spaces.Tuple(map(with_usable_bounds, space.spaces))
    if not isinstance(space, spaces.Box):
        return space
    low, high = space.low.astype(np.float64), space.high.astype(np.float64)
    largest = _LARGEST.get(space.dtype.name, NO_LIMIT)
    is_wide_open = (low <= -NO_LIMIT_EITHER_WAY) & (high >= NO_LIMIT_EITHER_WAY)
    huge_low = space.bounded_below & ((low <= -largest) | is_wide_open)
    huge_high = space.bounded_above & ((high >= largest) | is_wide_open)
    if not (huge_low | huge_high).any():
        return space
    log.warning(_OPEN_SIDES, space)
    low, high = _range(space, space.bounded_below & ~huge_low, space.bounded_above & ~huge_high)
    return spaces.Box(low.astype(space.dtype), high.astype(space.dtype), dtype=space.dtype.type)


def bounds_of(box: spaces.Box) -> tuple[np.ndarray, np.ndarray]:
    """What -1 and 1 stand for."""
    return _range(box, box.bounded_below, box.bounded_above)


def _range(box: spaces.Box, has_low: np.ndarray, has_high: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    high = box.high.astype(np.float64)
    low = np.where(has_low, box.low.astype(np.float64), np.where(has_high, high - 2, -1))
    return low, np.where(has_high, high, low + 2)


def _box_decoder(box: spaces.Box, start: int) -> Callable[[Actions[np.ndarray]], np.ndarray]:
    if not box.is_bounded():
        log.warning(_OPEN_SIDES, box)
    low, high = bounds_of(box)
    middle = (high + low) / 2
    half_range = (high - low) / 2
    whole_numbers = not np.issubdtype(box.dtype, np.floating)

    def decode(actions: Actions[np.ndarray]) -> np.ndarray:
        own = actions.continuous[:, start : start + low.size]
        values = middle + half_range * own.reshape(len(own), *box.shape)
        return (values.round() if whole_numbers else values).clip(low, high).astype(box.dtype)

    return decode


def _choice_decoder(space: Any, start: int) -> Callable[[Actions[np.ndarray]], np.ndarray]:
    firsts = choices_of(space)[1]
    columns = slice(start, start + len(firsts))
    return lambda actions: (actions.discrete[:, columns] + firsts).reshape(-1, *space.shape).astype(space.dtype)
