"""Field types, validators and limits for settings classes."""

import math
import sys
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, Literal, NewType

import attrs

Schedule = Literal["constant", "linear"]  # how a value changes over max_steps
FilePath = NewType("FilePath", str)  # a setting in which either kind of slash separates folders
MAX_BEHAVIORS = 1000
MAX_LAYERS = 1000
MAX_FILE_NAME = 255
MAX_BEHAVIOR_NAME = 225  # below `MAX_FILE_NAME`, as checkpoint names add a step and a suffix
MAX_PATH = 3500  # below Linux's limit of 4096, as a behavior's folder and a file name are added


class Lenient:
    """A base for settings classes in which an unknown key gives only a warning, as ML-Agents ignores it there."""

    __slots__ = ()


class SettingError(ValueError):
    """Raise this in a settings class when the value of `key` is invalid. The error names the key's line."""

    def __init__(self, key: str, problem: str) -> None:
        super().__init__(problem)
        self.key = key


@attrs.frozen
class Range:
    """A range of numbers for `rltrain tune` to search. With `log`, it is sampled on a logarithmic scale."""

    low: float
    high: float
    log: bool = False

    def __attrs_post_init__(self) -> None:
        if not all(type(end) in (int, float) and math.isfinite(end) for end in (self.low, self.high)):
            raise ValueError("low and high must be numbers.")
        if self.low >= self.high:
            raise ValueError(f"low ({self.low}) must be below high ({self.high}).")
        if not isinstance(self.log, bool):
            raise ValueError("log must be true or false.")
        if self.log and self.low <= 0:
            raise ValueError("with log, low must be above 0.")


SearchRanges = Mapping[str, Range | Sequence[Any] | None]  # by key: a range, a list of choices, or None for no search


def _limited(default: Any, is_allowed: Any, wording: str) -> Any:
    def validate(_: object, field: attrs.Attribute, value: float | None) -> None:
        if isinstance(value, int | float) and not is_allowed(value):
            raise SettingError(field.name, f"must be {wording}, not {value}.")

    return attrs.field(default=default, validator=validate)


def positive(default: Any) -> Any:
    """Declare a numeric setting that must be above zero, with its `default`."""
    return _limited(default, lambda value: value > 0, "above 0")


def at_least(low: float, default: Any) -> Any:
    """Declare a numeric setting that must be `low` or more, with its `default`."""
    return _limited(default, lambda value: value >= low, f"{low} or more")


def between(low: float, high: float, default: float | None) -> Any:
    """Declare a numeric setting that must be from `low` to `high`, both included, with its `default`."""
    return _limited(default, lambda value: low <= value <= high, f"from {low} to {high}")


def read_ranges(section: dict[str, Any], prefix: str = "") -> Iterator[tuple[str, Range | list[Any] | None]]:
    """Yield each range under `tuning.ranges` with its dotted path. None turns a default range off."""
    for key, written in section.items():
        if isinstance(written, dict) and written.keys().isdisjoint(attrs.fields_dict(Range)):
            yield from read_ranges(written, f"{prefix}{key}.")
            continue
        try:
            yield prefix + key, _range(written)
        except ValueError as error:
            raise SettingError("ranges", f"{prefix}{key}: {error}") from error


def _range(written: Any) -> Range | list[Any] | None:
    if written is False:
        return None
    if isinstance(written, dict) and written.keys() - {"log"} == {"low", "high"}:
        return Range(**written)
    if isinstance(written, list) and written and not any(isinstance(each, list | dict) for each in written):
        return written
    raise ValueError(
        "write {low: 0.1, high: 0.5}, with 'log: true' if you like; or choices, as in [64, 128]; or false."
    )


def check_length(name: str, limit: int, noun: str) -> None:
    """Raise ValueError if `name` is too long. Linux counts bytes, and other systems count characters."""
    unit = "bytes" if sys.platform == "linux" else "characters"
    length = len(name.encode(errors="replace") if unit == "bytes" else name)
    if length > limit:
        raise ValueError(f"{noun} of {length:,} {unit} is too long for the disk. The limit is {limit:,}. Shorten it.")


def check_path(path: str) -> None:
    if "\0" in path:
        raise ValueError("a path cannot hold a null character. Use '/' between folders.")
    for name in path.split("/"):
        check_length(name, MAX_FILE_NAME, "a name")
    check_length(path, MAX_PATH, "a path")
