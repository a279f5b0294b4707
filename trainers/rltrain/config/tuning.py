"""The `tuning:` section, which only `rltrain tune` reads."""

from collections.abc import Iterator
from typing import Any

import attrs

from rltrain.config.fields import Range, SearchRanges, SettingError, between, positive

MOST_SEEDS = 1000


@attrs.frozen
class TuningSettings:
    """What to search, for how long, and how to confirm the result."""

    behavior: str | None = None
    trials: int = positive(30)
    steps: int | None = positive(None)  # of a trial, where that is not max_steps
    prune: bool = True
    finalists: int = positive(3)
    seeds: int = between(0, MOST_SEEDS, 3)
    default_ranges: bool = True
    ranges: dict[str, Any] = attrs.Factory(dict)

    def __attrs_post_init__(self) -> None:
        self.own_ranges()

    def own_ranges(self) -> SearchRanges:
        """By dotted path within the behavior."""
        return dict(_ranges(self.ranges))


def _ranges(section: dict[str, Any], prefix: str = "") -> Iterator[tuple[str, Range | list[Any] | None]]:
    for key, written in section.items():
        if isinstance(written, dict) and written.keys().isdisjoint(attrs.fields_dict(Range)):
            yield from _ranges(written, f"{prefix}{key}.")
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
