"""Reads and stores the arguments of envs and wrappers, which must keep their Python types.

A type that YAML lacks is stored as a mapping with one key, such as `{$tuple: [3, 4]}`. The file stays plain YAML, and
reading it imports and runs nothing.
"""

import datetime
import enum
import sys
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import attrs
import numpy as np

from rltrain.config import scalars
from rltrain.config.reader import Text
from rltrain.errors import UserError

MAX_ARRAY_SIZE = 20_000  # a larger array could push a run's configuration.yaml over the size limit

_PLAIN = (type(None), bool, int, float, str)
_COLLECTIONS = (tuple, set, frozenset, bytes)
_BUILDERS: dict[str, Callable[[Any], Any]] = {
    **{f"${kind.__name__}": kind for kind in _COLLECTIONS},
    "$dict": dict,
    "$range": lambda parts: range(*parts),
    "$path": lambda parts: Path(*parts),
    "$date": lambda parts: datetime.date.fromisoformat(*parts),
    "$datetime": lambda parts: datetime.datetime.fromisoformat(*parts),
    "$numpy": lambda parts: np.array(parts[1], parts[0])[()],
    "$object": lambda parts: _Reference(*parts),
}


@attrs.frozen
class _Reference:
    """Stands in for a Python object that YAML cannot store, by naming its class. Only enums can be restored."""

    module: str
    kind: str
    member: str | None = None

    def resolve(self, setting: str) -> Any:
        found: Any = sys.modules.get(self.module)
        for name in self.kind.split("."):
            found = getattr(found, "__dict__", {}).get(name)
        if isinstance(found, enum.EnumType) and self.member in found.__members__:
            return found[str(self.member)]
        raise UserError(
            f"{setting} held a Python object ({self.module}.{self.kind}), which a run cannot store. Give it again in "
            "the overrides of rltrain.train or rltrain.evaluate, or name a function that makes the env with --env."
        )


def read(node: Any) -> Any:
    """Return the value of a config node: the object that a Python caller gave, or else the parsed YAML."""
    if isinstance(node, Text | list | dict) and hasattr(node, "given"):
        return node.given
    if isinstance(node, list):
        return (tuple if getattr(node, "is_tuple", False) else list)(map(read, node))
    if not isinstance(node, dict):
        return scalars.untyped(node)
    if not (marker := next((key for key in node if key in _BUILDERS), None)):
        return {_read_key(key): read(item) for key, item in node.items()}
    try:
        if len(node) > 1 or not isinstance(node[marker], list):
            raise ValueError("it must stand alone, and hold a list")
        return _BUILDERS[marker](read(node[marker]))
    except (TypeError, ValueError, IndexError, OverflowError) as error:
        raise ValueError(
            f"cannot read {marker}: {error}. For example, a tuple is written {{$tuple: [3, 4]}}."
        ) from error


def _read_key(key: Text) -> Any:
    """Parse a dict's key as `read` parses a value, except that yes, no, on and off do not become booleans."""
    if key.quoted or hasattr(key, "given"):
        return read(key)
    if key.lower() in ("yes", "no", "on", "off"):
        return str(key)
    return None if key in ("null", "~") else read(key)


def to_plain(value: Any) -> Any:
    """Convert a Python value to plain data for a YAML file. `read` converts it back."""
    kind = type(value)
    if kind in _PLAIN:
        return value
    if kind is list:
        return list(map(to_plain, value))
    if kind in _COLLECTIONS:
        items = list(map(to_plain, value))
        return {f"${kind.__name__}": sorted(items, key=repr) if kind in (set, frozenset) else items}
    if isinstance(value, Mapping) and not hasattr(value, "__missing__"):
        names = {str(key).lower() for key in value if type(key) in _PLAIN and key not in _BUILDERS}
        if len(names) == len(value):
            return {key: to_plain(item) for key, item in value.items()}
        return {"$dict": [[to_plain(key), to_plain(item)] for key, item in value.items()]}
    if kind is range:
        return {"$range": [value.start, value.stop, value.step]}
    if isinstance(value, Path):
        return {"$path": [value.as_posix()]}
    if kind in (datetime.date, datetime.datetime):
        return {f"${kind.__name__}": [value.isoformat()]}
    if _is_small_array(value):
        return {"$numpy": [value.dtype.str if value.dtype.kind == "U" else value.dtype.name, value.tolist()]}
    names_of_kind = [kind.__module__, kind.__qualname__, value.name if isinstance(value, enum.Enum) else None]
    return {"$object": list(attrs.astuple(value)) if kind is _Reference else names_of_kind}


def for_call(arguments: Mapping[str, Any], section: str) -> dict[str, Any]:
    """Return the keyword arguments for one env. Containers are copied, as an env may change what it is given."""

    def copied(value: Any, setting: str) -> Any:
        kind = type(value)
        if kind is dict:
            return {copied(key, setting): copied(item, setting) for key, item in value.items()}
        if kind in (list, tuple, set, frozenset):
            return kind(copied(item, setting) for item in value)
        if kind is _Reference:
            return value.resolve(setting)
        return value.copy() if _is_small_array(value) else value

    return {name: copied(value, f"{section}{name}") for name, value in arguments.items()}


def _is_small_array(value: Any) -> bool:
    is_numpy = type(value) is np.ndarray or isinstance(value, np.generic)
    return is_numpy and value.dtype.kind in "biufU" and value.size <= MAX_ARRAY_SIZE
