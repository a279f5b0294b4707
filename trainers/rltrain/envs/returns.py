"""Holds what a Python env returns to what it promised, and says what is wrong in the env's own terms.

Whatever has one clear meaning passes, such as float64 for float32, or a reward in an array of one.
"""

import math
import reprlib
from collections.abc import Mapping
from typing import Any, NoReturn

import numpy as np
from gymnasium import spaces

from rltrain.errors import UserError

MASK_KEY = "action_mask"
MASK_METHOD = "action_masks"  # sb3-contrib's convention
NUMERIC = "biuf"  # NumPy's kinds of dtype

_SCALARS = (float, int, np.floating, np.integer, np.bool_)
_SEQUENCES = (tuple, list)
_INFOS = (dict, Mapping, list, type(None))
_FIVE = "(observation, reward, terminated, truncated, info)"
_OLD_API_ERRORS = ("(expected 5, got 4)", "unexpected keyword argument 'seed'", "unexpected keyword argument 'options'")
_OLD_API = "An env that was written for the old Gym API has to be updated, or wrapped with Shimmy."


def call_reset(env: Any, **arguments: Any) -> Any:
    """The result of `env.reset`, with a clear error if it does not take today's arguments."""
    try:
        return env.reset(**arguments)
    except TypeError as error:
        _explain_old_api(error, "reset() must take seed and options")


def call_step(env: Any, action: Any) -> Any:
    """The five results of `env.step`."""
    try:
        result = env.step(action)
    except ValueError as error:  # a wrapper may be the first to unpack them
        _explain_old_api(error, f"step() must return {_FIVE}, but returned 4 values")
    return result if type(result) is tuple and len(result) == 5 else five_results("step", result)


def five_results(method: str, result: Any) -> Any:
    if not (isinstance(result, _SEQUENCES) and len(result) == 5):
        _refuse_result(method, _FIVE, result)
    return result


def observation_and_info(result: Any) -> Any:
    """What `reset` returned, if it is such a pair."""
    if not (isinstance(result, _SEQUENCES) and len(result) == 2 and isinstance(result[1], _INFOS)):
        _refuse_result("reset", "(observation, info)", result)
    return result


def _refuse_result(method: str, expected: str, result: Any) -> NoReturn:
    came = f"{len(result)} values" if isinstance(result, tuple) else _shown(result)
    raise UserError(f"The env's {method}() must return {expected}, but returned {came}. {_OLD_API}")


def _explain_old_api(error: Exception, problem: str) -> NoReturn:
    if any(words in str(error) for words in _OLD_API_ERRORS):
        raise UserError(f"The env's {problem}. {_OLD_API}") from error
    raise error


def one_number(value: Any, what: str) -> Any:
    return value if isinstance(value, _SCALARS) else numbers(value, 1, what)[0]


def flag(value: Any, what: str) -> bool:
    return value is not None and bool(one_number(value, what))


def numbers(values: Any, count: int, what: str) -> np.ndarray:
    """[count]: the rewards or the end flags of a vector env."""
    array = _numeric(values)
    if array is None or array.size != count:
        raise UserError(f"The env's {what} must be one number for each agent, but is {_shown(values)}.")
    return array.reshape(count)


def flat_mask(given: Any, branches: tuple[int, ...]) -> np.ndarray:
    """[sum(branches)] from one agent's mask: None, a flat array, or a sequence with one array a branch."""
    size = sum(branches)
    if given is None or not size:
        return np.ones(size, bool)
    flat = np.hstack([[], *map(np.ravel, given)]) if isinstance(given, _SEQUENCES) else np.asarray(given)
    if flat.size != size or flat.dtype.kind not in NUMERIC:
        raise UserError(
            f"The env's {MASK_KEY} is {given!r}, but the branches {list(branches)} need "
            f"{size} numbers, with 1 for each allowed action."
        )
    return flat.ravel() != 0


class Promise:
    """What one leaf of an observation space says of its values."""

    def __init__(self, space: Any, path: tuple[str | int, ...], is_flattened: bool) -> None:
        self._space = space
        self._path = path
        self._shape = space.shape
        self._dtype = space.dtype
        self._is_flattened = is_flattened
        self._is_pixels = isinstance(space, spaces.Box) and space.dtype == np.uint8 and space.high.max() == 255

    def find(self, observation: Any, rows: tuple[int, ...] = ()) -> np.ndarray:
        """[*rows, *shape]: this leaf of an observation, or of a batch of them."""
        value = observation
        try:
            for key in self._path:
                value = value[key]
        except (LookupError, TypeError):
            self.refuse(f"is missing from {_shown(observation)}")
        if (array := _numeric(value)) is None:
            self.refuse(f"came as {_shown(value)}")
        shape = rows + self._shape
        return array if array.shape == shape else self._reshaped(array, shape, rows)

    def checked_copy(self, observation: Any) -> np.ndarray:
        """This leaf of one observation, exactly as the space declares it."""
        is_as_declared = (
            type(observation) is np.ndarray and observation.shape == self._shape and observation.dtype == self._dtype
        )
        if is_as_declared and not self._path:
            return observation.copy()
        return self.cast(self.find(observation)).copy()

    def cast(self, values: np.ndarray) -> np.ndarray:
        """In the space's own dtype. A space of whole numbers refuses what that would change."""
        dtype = self._dtype
        if values.dtype == dtype or dtype.kind == "f":
            return values.astype(dtype, copy=False)
        with np.errstate(invalid="ignore"):
            whole = values.astype(dtype)
        is_on_pixel_scale = self._is_pixels and values.min() >= 0 and 1 < values.max() < 256
        if not (is_on_pixel_scale or np.array_equal(whole, values)):
            self.refuse(f"came as {values.dtype}, with the value {values[whole != values][0]}")
        return whole

    def refuse(self, problem: str) -> NoReturn:
        space = self._space
        declared = f"{space.dtype} of shape {list(self._shape)}" if isinstance(space, spaces.Box) else space
        raise UserError(
            f"The env's sensor '{'.'.join(map(str, self._path)) or 'observation'}' is declared as {declared}, but "
            f"{problem}. Make its observation space agree with what reset() and step() return."
        )

    def _reshaped(self, array: np.ndarray, shape: tuple[int, ...], rows: tuple[int, ...]) -> np.ndarray:
        """Only where that cannot scramble an image or a list of entities."""
        long_axes = [size for size in array.shape[len(rows) :] if size != 1]
        keeps_order = self._is_flattened or len(long_axes) < 2 or long_axes == [n for n in self._shape if n != 1]
        has_rows = array.shape[: len(rows)] == rows or rows == (1,)
        if not (array.size == math.prod(shape) and has_rows and keeps_order):
            self.refuse(f"came with the shape {list(array.shape)}" + "".join(f" for {n} copies" for n in rows))
        return array.reshape(shape)


def _numeric(value: Any) -> np.ndarray | None:
    """None if `value` is not made of numbers."""
    try:
        array = np.asarray(value)
        if array.dtype.kind in NUMERIC:
            return array
        return array.astype(np.float64) if array.dtype == object and value is not None else None
    except (TypeError, ValueError):
        return None


def _shown(value: Any) -> str:
    if isinstance(value, np.ndarray):
        return f"an array of {value.dtype} with the shape {list(value.shape)}"
    return f"a dict with the keys {reprlib.repr(list(value))}" if isinstance(value, Mapping) else reprlib.repr(value)
