"""Checks the return values of a Python env's `reset`, `step` and `render`, and explains what is wrong.

A value that can mean only one thing is accepted, such as float64 for float32, or a reward in an array of length 1.
"""

import logging
import reprlib
from collections.abc import Mapping
from typing import Any, NoReturn

import numpy as np

from rltrain.errors import UserError

log = logging.getLogger(__name__)

MASK_KEY = "action_mask"
MASK_METHOD = "action_masks"  # the env method that returns the action mask, as in sb3-contrib
NUMERIC = "biuf"  # NumPy's dtype kinds for booleans, integers and floats

_SCALARS = (float, int, np.floating, np.integer, np.bool_)
_SEQUENCES = (tuple, list)
_INFOS = (dict, Mapping, list, type(None))
_FIVE = "(observation, reward, terminated, truncated, info)"
_OLD_API_ERRORS = ("(expected 5, got 4)", "unexpected keyword argument 'seed'", "unexpected keyword argument 'options'")
_OLD_API = "An env that was written for the old Gym API has to be updated, or wrapped with Shimmy."


def call_reset(env: Any, **arguments: Any) -> Any:
    """Call `env.reset`, with a clear error if the env uses the old Gym API."""
    try:
        return env.reset(**arguments)
    except TypeError as error:
        _explain_old_api(error, "reset() must take seed and options")


def call_step(env: Any, action: Any) -> Any:
    """Call `env.step`, and check that it returns five values."""
    try:
        result = env.step(action)
    except ValueError as error:  # with the old Gym API's four values, a wrapper may fail to unpack five
        _explain_old_api(error, f"step() must return {_FIVE}, but returned 4 values")
    return result if type(result) is tuple and len(result) == 5 else five_results("step", result)


def five_results(method: str, result: Any) -> Any:
    if not (isinstance(result, _SEQUENCES) and len(result) == 5):
        _refuse_result(method, _FIVE, result)
    return result


def observation_and_info(result: Any) -> Any:
    """Check that `reset` returned an observation and an `info`, and return them."""
    if not (isinstance(result, _SEQUENCES) and len(result) == 2 and isinstance(result[1], _INFOS)):
        _refuse_result("reset", "(observation, info)", result)
    return result


def _refuse_result(method: str, expected: str, result: Any) -> NoReturn:
    came = f"{len(result)} values" if isinstance(result, tuple) else shown(result)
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
    """Return a vector env's rewards or end flags as an array of shape [count]."""
    array = as_numbers(values)
    if array is None or array.size != count:
        raise UserError(f"The env's {what} must be one number for each agent, but is {shown(values)}.")
    return array.reshape(count)


def flat_mask(given: Any, branches: tuple[int, ...]) -> np.ndarray:
    """Return [sum(branches)] bool from one agent's mask: None, a flat array, or one array for each branch."""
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


def as_numbers(value: Any) -> np.ndarray | None:
    """Return `value` as a numeric array, or None if it is not made of numbers."""
    try:
        array = np.asarray(value)
        if array.dtype.kind in NUMERIC:
            return array
        return array.astype(np.float64) if array.dtype == object and value is not None else None
    except (TypeError, ValueError):
        return None


def shown(value: Any) -> str:
    if isinstance(value, np.ndarray):
        return f"an array of {value.dtype} with the shape {list(value.shape)}"
    return f"a dict with the keys {reprlib.repr(list(value))}" if isinstance(value, Mapping) else reprlib.repr(value)


class Frames:
    """Renders one env. After a failure it warns once and returns no more frames, so that the run goes on."""

    def __init__(self) -> None:
        self._has_failed = False

    def draw(self, env: Any) -> np.ndarray | None:
        if self._has_failed or getattr(env, "render_mode", None) != "rgb_array":
            return None
        try:
            return np.array(env.render(), np.uint8)
        except Exception as error:
            log.warning("The env cannot be drawn: %s", error)
            self._has_failed = True
            return None
