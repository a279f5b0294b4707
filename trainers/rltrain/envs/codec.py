"""Converts between the values of Gymnasium spaces and a behavior's sensor and action arrays, in both directions.

Training, `rltrain.load`, Minari demos and Unity behind Gymnasium's API all use these two codecs.
"""

from __future__ import annotations

import contextlib
import logging
import math
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NoReturn

import numpy as np
from gymnasium import spaces

from rltrain.envs.results import MASK_KEY, as_numbers, flat_mask, shown
from rltrain.envs.spaces import (
    OPEN_SIDES,
    Path,
    Unusable,
    assemble,
    bounds_of,
    choices_of,
    leaves_of,
    lookup,
    map_leaves,
    name_of,
    to_json,
    unsupported,
    usable_leaf,
)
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

# A float array with a shorter side than this is treated as a game board, and flattened to a vector.
SMALLEST_FLOAT_IMAGE = 20


class _Sensor:
    """Checks the values of one simple space in an observation, such as a `Box`, and converts them to a sensor."""

    def __init__(self, space: Any, path: Path, is_policy_input: bool, spec: ObservationSpec | None = None) -> None:
        self._space = space
        self._path = path
        self._shape = tuple(map(int, space.shape))
        self._dtype = space.dtype
        self._is_policy_input = is_policy_input
        self._is_pixels = isinstance(space, spaces.Box) and space.dtype == np.uint8 and space.high.max() == 255
        self._choices = choices_of(space) if isinstance(space, spaces.Discrete | spaces.MultiDiscrete) else None
        self.spec = spec or self._infer_spec()
        self._has_channels_last = self.spec.kind == "image" and (spec is not None or has_channels_last(self._shape))

    def _infer_spec(self) -> ObservationSpec:
        name = name_of(self._path)
        is_goal = name.startswith("goal")
        if self._choices:
            return ObservationSpec((int(self._choices[0].sum()),), name, is_goal=is_goal)
        axes = len(self._shape)
        if (self._is_pixels and axes in (2, 3, 4)) or (axes == 3 and sorted(self._shape)[1] >= SMALLEST_FLOAT_IMAGE):
            image = as_image_shape(self._shape)
            return ObservationSpec(
                image, name, "uint8" if self._is_pixels else "float32", is_goal, declared_shape=self._shape
            )
        shape = self._shape if axes == 2 and name.startswith("entities") else (math.prod(self._shape),)
        return ObservationSpec(shape, name, is_goal=is_goal, declared_shape=self._shape)

    def find(self, observation: Any, rows: tuple[int, ...] = ()) -> np.ndarray:
        """Return this leaf of one observation, or of a batch with the leading axes `rows`, as [*rows, *shape]."""
        try:
            value = lookup(observation, self._path)
        except (LookupError, TypeError):
            self._refuse(f"is missing from {shown(observation)}")
        if (array := as_numbers(value)) is None:
            self._refuse(f"came as {shown(value)}")
        return array if array.shape == rows + self._shape else self._reshaped(array, rows)

    def checked_copy(self, observation: Any) -> np.ndarray:
        """Return a copy of this leaf of one observation, with the shape and dtype that the space declares."""
        is_as_declared = (
            type(observation) is np.ndarray and observation.shape == self._shape and observation.dtype == self._dtype
        )
        if is_as_declared and not self._path:
            return observation.copy()
        return self._cast(self.find(observation)).copy()

    def encode(self, values: np.ndarray) -> np.ndarray:
        """Convert [n, *the space's shape] to a new array of [n, *the sensor's shape]."""
        if self._choices:
            sizes, starts = self._choices
            choices = self._cast(values).reshape(len(values), -1).astype(np.int64) - starts
            if (is_outside := (choices < 0) | (choices >= sizes)).any():
                self._refuse(f"came with the value {(choices + starts)[is_outside][0]}")
            one_hot = np.zeros((len(values), *self.spec.shape), np.float32)
            one_hot[np.arange(len(values))[:, None], choices + sizes.cumsum() - sizes] = 1
            return one_hot
        values = self._cast(values) if self.spec.dtype == "uint8" else values
        values = np.moveaxis(values, -1, -3) if self._has_channels_last else values
        return values.astype(self.spec.dtype, order="C").reshape(len(values), *self.spec.shape)

    def decode(self, values: np.ndarray) -> np.ndarray:
        """Return a copy of a sensor's values in the layout of its `Box`."""
        return (np.moveaxis(values, -3, -1) if self._has_channels_last else values).copy()

    def _cast(self, values: np.ndarray) -> np.ndarray:
        """Convert to the space's dtype. Raises UserError if an integer dtype cannot hold the values, such as 0.5."""
        if values.dtype == self._dtype or self._dtype.kind == "f":
            return values.astype(self._dtype, copy=False)
        with np.errstate(invalid="ignore"):
            whole = values.astype(self._dtype)
        is_on_pixel_scale = self._is_pixels and values.min() >= 0 and 1 < values.max() < 256
        if not (is_on_pixel_scale or np.array_equal(whole, values)):
            self._refuse(f"came as {values.dtype}, with the value {values[whole != values][0]}")
        return whole

    def _reshaped(self, array: np.ndarray, rows: tuple[int, ...]) -> np.ndarray:
        """Reshape to the declared shape. Raises UserError if that could mix up the axes, as from [H, W] to [W, H]."""
        # Accept any shape for a vector sensor from an env, which flattens the same way at every step. In a call of
        # `predict`, another shape is probably a mistake.
        is_free = self.spec.kind == "vector" and (not self._is_policy_input or len(self._shape) < 2)
        long_axes = [size for size in array.shape[len(rows) :] if size != 1]
        keeps_order = is_free or len(long_axes) < 2 or long_axes == [size for size in self._shape if size != 1]
        has_rows = array.shape[: len(rows)] == rows or rows == (1,)
        if not (array.size == math.prod(rows + self._shape) and has_rows and keeps_order):
            self._refuse(f"came with the shape {list(array.shape)}" + "".join(f" for {n} copies" for n in rows))
        return array.reshape(rows + self._shape)

    def _refuse(self, problem: str) -> NoReturn:
        space = self._space
        name = name_of(self._path) or "observation"
        if self._is_policy_input:
            raise UserError(
                f"The policy's input '{name}' is {space}, but {problem}. "
                "Give it one observation or a batch, from an env with the spaces and wrappers that it was trained on."
            )
        declared = f"{space.dtype} of shape {list(self._shape)}" if isinstance(space, spaces.Box) else space
        raise UserError(
            f"The env's sensor '{name}' is declared as {declared}, but {problem}. "
            "Make its observation space agree with what reset() and step() return."
        )


class ObservationCodec:
    """Converts Gymnasium observations to sensor arrays: one for each simple space, except an `action_mask` entry.

    Parts that no network can read, such as text, become `Unusable` in `space`. Values that do not fit raise UserError,
    which blames the env, or the caller of `predict` if `is_policy_input`.
    """

    def __init__(self, space: spaces.Space, is_policy_input: bool = False) -> None:
        self.space = map_leaves(space, usable_leaf)
        leaves = dict(leaves_of(self.space))
        self.unusable = [path for path, leaf in leaves.items() if isinstance(leaf, Unusable)]
        self._leaves = {
            path: _Sensor(leaves[path], path, is_policy_input) for path in leaves if path not in self.unusable
        }
        # Each sensor's keys within an observation.
        self.paths = [path for path in self._leaves if path[:1] != (MASK_KEY,)]
        self._sensors = [self._leaves[path] for path in self.paths]
        self.specs = tuple(sensor.spec for sensor in self._sensors)
        if self.unusable and not self.specs:
            raise unsupported(space)
        self.holds_mask = isinstance(space, spaces.Dict) and MASK_KEY in space.spaces
        # `checked_copy` checks and copies one observation. A space that is not nested takes a faster way.
        self.checked_copy = self._leaves[()].checked_copy if () in self._leaves else self._checked_nested_copy

    def from_batch(self, batch: Any, count: int) -> list[np.ndarray]:
        """Return [count, *shape] for each sensor, from an observation whose leaves have a leading axis of `count`."""
        return [sensor.encode(sensor.find(batch, (count,))) for sensor in self._sensors]

    def from_each(self, observations: Sequence[Any]) -> list[np.ndarray]:
        """Return [n, *shape] for each sensor, from a list of n observations."""
        return [sensor.encode(np.array([sensor.find(each) for each in observations])) for sensor in self._sensors]

    def mask_in(self, observation: Any) -> Any:
        """Return the `action_mask` entry of an observation or a batch, unchecked."""
        try:
            return observation[MASK_KEY]
        except (LookupError, TypeError):
            raise UserError(f"The env's observation space has an {MASK_KEY}, but an observation lacks it.") from None

    def flat_mask_in(self, observation: Any, rows: tuple[int, ...]) -> np.ndarray:
        """Return all parts of the `action_mask` entry side by side, as [*rows, choices]."""
        parts = [leaf.find(observation, rows) for path, leaf in self._leaves.items() if path not in self.paths]
        return np.concatenate([part.reshape(*rows, -1) for part in parts], axis=-1)

    def _checked_nested_copy(self, observation: Any) -> Any:
        parts: dict[Path, Any] = {path: leaf.checked_copy(observation) for path, leaf in self._leaves.items()}
        for path in self.unusable:  # passed on as they are, since the user's vector wrappers may read them
            parts[path] = None
            with contextlib.suppress(LookupError):
                parts[path] = lookup(observation, path)
        return assemble(self.space, parts)


class SensorCodec(ObservationCodec):
    """Gives Gymnasium spaces to sensors that have none, such as Unity's, and converts their values.

    One sensor is a `Box`, and several are a `Dict`. Images are [H, W, C]. An empty vector sensor is left out.
    """

    def __init__(self, sensors: Sequence[ObservationSpec]) -> None:
        self._indices = [index for index, sensor in enumerate(sensors) if all(sensor.shape)]
        if not self._indices:
            raise UserError("The agents observe nothing, which no space can describe. Give them a sensor.")
        uses = Counter(sensor.name for sensor in sensors)
        boxes: list[Any] = []
        for index in self._indices:
            name = sensors[index].name
            boxes.append((name if name and uses[name] == 1 else f"{name or 'sensor'}_{index}", _box(sensors[index])))
        super().__init__(spaces.Dict(boxes) if len(boxes) > 1 else boxes[0][1])
        leaves = zip(leaves_of(self.space), self._indices, strict=True)
        self._sensors = [_Sensor(box, path, True, sensors[index]) for (path, box), index in leaves]

    def to_env(self, sensors: Sequence[np.ndarray], rows: int | slice) -> Any:
        """Return one row or a batch of rows as an observation, from [n, *shape] for each sensor."""
        values = [own.decode(sensors[index][rows]) for own, index in zip(self._sensors, self._indices, strict=True)]
        return assemble(self.space, dict(zip(self.paths, values, strict=True)))


def _box(sensor: ObservationSpec) -> spaces.Box:
    shape = (*sensor.shape[1:], sensor.shape[0]) if sensor.kind == "image" else sensor.shape
    return spaces.Box(0, 255, shape, np.uint8) if sensor.dtype == "uint8" else spaces.Box(-np.inf, np.inf, shape)


class ActionCodec:
    """Converts between a Gymnasium action space and rltrain's actions.

    Each `Box` becomes continuous actions from -1 to 1, and each discrete space becomes branches.
    """

    def __init__(self, space: spaces.Space) -> None:
        self.space = space
        self._leaves = dict(leaves_of(space))
        self._decoders: dict[Path, Callable[[Actions[np.ndarray]], np.ndarray]] = {}
        continuous = 0
        branches = ()
        for path, leaf in self._leaves.items():
            if isinstance(leaf, spaces.Box):
                self._decoders[path] = _box_decoder(leaf, continuous)
                continuous += leaf.low.size
            else:
                self._decoders[path] = _choice_decoder(leaf, len(branches))
                branches += tuple(choices_of(leaf)[0].tolist())
        self.spec = ActionSpec(continuous, branches)
        boxes = {path: bounds_of(leaf) for path, leaf in self._leaves.items() if isinstance(leaf, spaces.Box)}
        self._scales = {
            path: (np.ravel(high + low) / 2, np.where(high > low, high - low, 1).ravel() / 2)
            for path, (low, high) in boxes.items()
        }

    @staticmethod
    def for_spec(spec: ActionSpec) -> ActionCodec:
        """Return a codec with a Gymnasium space for actions that have none, such as Unity's."""
        continuous = spaces.Box(-1, 1, (spec.continuous,), np.float32)
        if not (branches := spec.branches):
            return ActionCodec(continuous)
        discrete = spaces.MultiDiscrete(list(branches)) if len(branches) > 1 else spaces.Discrete(branches[0])
        return ActionCodec(spaces.Dict(continuous=continuous, discrete=discrete) if spec.continuous else discrete)

    def to_batch(self, actions: Actions[np.ndarray]) -> Any:
        """Return the actions as a vector env takes them."""
        return assemble(self.space, {path: decode(actions) for path, decode in self._decoders.items()})

    def to_each(self, actions: Actions[np.ndarray]) -> list[Any]:
        """Return a list with each row's action, as a single env takes it."""
        parts = {path: decode(actions) for path, decode in self._decoders.items()}
        return [
            assemble(self.space, {path: values[row] for path, values in parts.items()})
            for row in range(len(actions.discrete))
        ]

    def from_env(self, given: Any, count: int | None = None) -> Actions[np.ndarray]:
        """Check an action in the env's own space, or a batch of `count`, and convert it to `Actions`."""
        if isinstance(self.space, spaces.Dict) and not (
            isinstance(given, Mapping) and given.keys() == self.space.keys()
        ):
            raise UserError(f"An action must be a dict of {' and '.join(map(repr, self.space))}, not {given!r}.")
        rows = () if count is None else (count,)
        continuous, discrete = ([np.zeros((count or 1, 0))] for _ in range(2))
        for path, leaf in self._leaves.items():
            values = np.asarray(lookup(given, path), np.float64)
            is_single = math.prod(leaf.shape) == 1 and values.shape in (rows, (*rows, 1))
            if values.shape != rows + leaf.shape and not is_single:
                needed = f"{count} of {self.space}" if count else self.space
                raise UserError(f"The actions have the shape {values.shape}, but the env takes {needed}.")
            values = values.reshape(count or 1, -1)
            if path in self._scales:
                if not np.isfinite(values).all():
                    raise UserError(
                        "An action holds NaN or inf, which would break the game's physics. Check the policy."
                    )
                middle, half_range = self._scales[path]
                continuous.append((values - middle) / half_range)
            else:
                sizes, starts = choices_of(leaf)
                discrete.append(choices := values - starts)
                if not ((choices >= 0) & (choices < sizes) & (choices % 1 == 0)).all():
                    raise UserError(f"The action {lookup(given, path)!r} is not in {self.space}.")
        return Actions(np.concatenate(continuous, 1).astype(np.float32), np.concatenate(discrete, 1).astype(np.int64))

    def mask(self, given: Any) -> np.ndarray:
        """Return [sum(branches)] bool, from one agent's mask as its env gave it."""
        return flat_mask(given, self.spec.branches)

    def mask_info(self, mask: np.ndarray) -> dict[str, Any]:
        """Return an `info` with one agent's mask, in the form that `sample` takes on a space from `for_spec`."""
        if not (branches := tuple(mask[columns].astype(np.int8) for columns in self.spec.branch_slices)):
            return {}
        discrete = branches if len(branches) > 1 else branches[0]
        return {MASK_KEY: {"continuous": None, "discrete": discrete} if self.spec.continuous else discrete}


def _box_decoder(box: spaces.Box, start: int) -> Callable[[Actions[np.ndarray]], np.ndarray]:
    if not box.is_bounded():
        log.warning(OPEN_SIDES, box)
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


def behavior_spec(observations: ObservationCodec, actions: ActionCodec, declared: Any = None) -> BehaviorSpec:
    """Return a spec that includes the env's spaces, so that a trained policy can be used without the env.

    `declared` is the action space as the env declares it, whose bounds may differ from those of `actions`.
    """
    unusable = tuple(map(name_of, observations.unusable))
    declared = None if declared is None else to_json(declared)
    own = EnvSpaces(to_json(observations.space), to_json(actions.space), unusable, declared_action=declared)
    return BehaviorSpec(observations.specs, actions.spec, spaces=own)
