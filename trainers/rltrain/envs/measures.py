"""Extracts measures: the numbers in the `info` of an episode's last step, such as `is_success`."""

import itertools
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from rltrain.envs.results import MASK_KEY, NUMERIC

Measures = dict[str, float]  # values by name; a nested entry is named `outer/inner`

SUCCESS = "is_success"
OWN_RETURN = "rltrain/own_return"  # an episode's return before a wrapper normalized its rewards
MAX_ENTRIES = 1000  # the most entries that are read from one `info`
MAX_DEPTH = 3
MAX_NAME_LENGTH = 100
LARGEST = 1e30  # larger values are ignored, as TensorBoard stores float32

_PACKED = "_measures"
# These `info` entries are not statistics of the game: the action mask, Gymnasium's autoreset data, and the env indices
# that the EnvPool library and ALE add.
_NO_MEASURES = frozenset({MASK_KEY, "final_obs", "final_info", "env_id", "players"})


def measures_in(info: Any) -> Measures:
    """Return the measures in one env's or agent's `info`."""
    return _measures(info, None)


def packed(info: Any) -> dict[str, Any]:
    """Return an `info` with all numbers of `info` under one key, so that a vector env passes them on unchanged."""
    found = measures_in(info) if info else None
    return {_PACKED: tuple(found.items())} if found else {}


def measures_of_copy(info: Any, copy: int) -> Measures:
    """Return one copy's measures from a vector env's `info`, which is a list or a dict of arrays."""
    if isinstance(info, dict) and _PACKED in info:
        return dict(info[_PACKED][copy] or ())
    return _measures(info[copy], None) if isinstance(info, list | np.ndarray) else _measures(info, copy)


def as_column(rows: Sequence[Measures | None]) -> np.ndarray | None:
    """Return the rows as an array for `Steps.measures`, or None if all are empty."""
    return np.array(rows, object) if any(rows) else None


def _measures(info: Any, copy: int | None) -> Measures:
    if not isinstance(info, Mapping):
        return {}
    first = [(SUCCESS, _value(info, SUCCESS, copy))] if SUCCESS in info else []
    found = {}
    for name, value in itertools.chain(first, itertools.islice(_entries(info, copy, "", 1), MAX_ENTRIES)):
        if isinstance(value, np.ndarray | np.generic) and value.size == 1 and value.dtype.kind in NUMERIC:
            value = value.item()
        if isinstance(value, int | float) and abs(value) < LARGEST:  # false for NaN
            found[name] = float(value)
    return found


def _entries(info: Mapping[Any, Any], copy: int | None, prefix: str, depth: int) -> Iterator[tuple[str, Any]]:
    """Yield each name and value in `info`, also from nested dicts.

    A skipped key yields ("", None), so that the caller's limit on entries counts it too.
    """
    for key in info:
        if copy is not None and isinstance(key, str) and key.startswith("_") and key[1:] in info:
            continue
        value = _value(info, key, copy) if _is_name(key) else None
        yield f"{prefix}{key}" if value is not None else "", value
        if isinstance(value, Mapping) and depth < MAX_DEPTH:
            yield from _entries(value, copy, f"{prefix}{key}/", depth + 1)


def _is_name(key: Any) -> bool:
    if not (isinstance(key, str) and 0 < len(key) <= MAX_NAME_LENGTH):
        return False
    return key.isprintable() and not key.startswith("_") and key not in _NO_MEASURES


def _value(info: Mapping[Any, Any], key: str, copy: int | None) -> Any:
    """Return `info[key]`, or its entry for the sub-environment `copy` of a vector env.

    Gymnasium marks the valid entries in `info["_key"]`.
    """
    value = info[key]
    if copy is None or isinstance(value, Mapping):
        return value
    is_given = info.get(f"_{key}")
    return _row(value, copy) if is_given is None or _row(is_given, copy) else None


def _row(column: Any, copy: int) -> Any:
    is_column = isinstance(column, list) or (isinstance(column, np.ndarray) and column.ndim > 0)
    return column[copy] if is_column and copy < len(column) else None
