"""Building blocks for settings classes."""

import math
from collections.abc import Mapping, Sequence
from typing import Any, Literal, NewType

import attrs

Schedule = Literal["constant", "linear"]  # how a value changes over max_steps
FilePath = NewType("FilePath", str)  # a setting in which either kind of slash separates folders


class Lenient:
    """Marks a section where ML-Agents ignores unknown keys. Files rely on that, so they only warn."""

    __slots__ = ()


class SettingError(ValueError):
    """Raised by a settings class to blame one of its keys, so that the message can give the line."""

    def __init__(self, key: str, problem: str) -> None:
        super().__init__(problem)
        self.key = key


@attrs.frozen
class Range:
    """The numbers from `low` to `high`, for `rltrain tune` to try. With `log`, each factor of ten is as likely."""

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


SearchRanges = Mapping[str, Range | Sequence[Any] | None]  # by key: a range, the choices, or None to leave it alone


def _limited(default: Any, is_allowed: Any, wording: str) -> Any:
    def validate(_: object, field: attrs.Attribute, value: float | None) -> None:
        if value is not None and not is_allowed(value):
            raise SettingError(field.name, f"must be {wording}, not {value}.")

    return attrs.field(default=default, validator=validate)


def positive(default: Any) -> Any:
    """A numeric setting above zero."""
    return _limited(default, lambda value: value > 0, "above 0")


def at_least(low: float, default: Any) -> Any:
    """A numeric setting of `low` or more."""
    return _limited(default, lambda value: value >= low, f"{low} or more")


def between(low: float, high: float, default: float | None) -> Any:
    """A numeric setting from `low` to `high`, both included."""
    return _limited(default, lambda value: low <= value <= high, f"from {low} to {high}")
