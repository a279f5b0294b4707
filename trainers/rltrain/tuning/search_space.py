"""Decides which settings a search varies, and samples their values."""

import typing
from collections.abc import Collection, Mapping, Sequence
from typing import Any

import attrs
import optuna

from rltrain.config.fields import Range, SearchRanges
from rltrain.config.settings import BehaviorConfig, TuningSettings
from rltrain.errors import UserError, did_you_mean

Values = dict[str, Any]  # hyperparameter values, by their dotted path within the behavior


class SearchSpace:
    """The ranges to search: `tuning.ranges`, and the default ranges of all settings that are not under `fixed`."""

    def __init__(self, behavior: BehaviorConfig, tuning: TuningSettings, fixed: Collection[str] = ()) -> None:
        offered = _offered(behavior) if tuning.default_ranges else {}
        free = {path: each for path, each in offered.items() if not any(_is_under(path, other) for other in fixed)}
        ranges = {**free, **tuning.own_ranges()}
        self._is_integer = {path: _is_integer(behavior, path) for path in ranges}
        self.ranges: dict[str, Range | Sequence[Any]] = {path: each for path, each in ranges.items() if each}
        if not self.ranges:
            raise UserError("There is nothing to search. Add a range under tuning.ranges.")
        for path, each in self.ranges.items():
            if self._is_integer[path] and isinstance(each, Range) and (each.low % 1 or each.high % 1):
                raise UserError(f"The range of {path} needs whole numbers, not {each.low} and {each.high}.")

    def draw(self, trial: optuna.Trial) -> Values:
        return {path: self._draw(trial, path) for path in self.ranges}

    def described(self) -> dict[str, str]:
        return {path: _described(each) for path, each in self.ranges.items()}

    def _draw(self, trial: optuna.Trial, path: str) -> Any:
        span = self.ranges[path]
        if not isinstance(span, Range):
            return trial.suggest_categorical(path, span)
        if self._is_integer[path]:
            return trial.suggest_int(path, int(span.low), int(span.high), log=span.log)
        readable = float(f"{trial.suggest_float(path, span.low, span.high, log=span.log):.4g}")
        return min(max(readable, span.low), span.high)


def _offered(behavior: BehaviorConfig) -> SearchRanges:
    """Collect the `search_ranges` of the behavior's settings classes and their base classes."""
    sections = {
        "hyperparameters": behavior.hyperparameters,
        "network_settings": behavior.network_settings,
        "reward_signals.extrinsic": behavior.reward_signals.get("extrinsic"),
    }
    offered = {
        f"{name}.{key}": each
        for name, settings in sections.items()
        for cls in reversed(type(settings).__mro__)
        for key, each in vars(cls).get("search_ranges", {}).items()
    }
    if behavior.network_settings.layer_sizes:  # layer_sizes overrides hidden_units
        del offered["network_settings.hidden_units"]
    return offered


def _is_under(path: str, section: str) -> bool:
    return f"{path}.".startswith(f"{section}.")


def _is_integer(behavior: BehaviorConfig, path: str) -> bool:
    """Whether the setting at `path` is an integer. Raises UserError if there is no such setting."""
    value: Any = behavior
    kind = None
    for key in path.split("."):
        is_settings = attrs.has(type(value))
        section = attrs.asdict(value, recurse=False) if is_settings else value
        if not isinstance(section, Mapping):
            raise UserError(f"There is a range for {path}, but the config has no section that holds '{key}'. Add it.")
        if key not in section:
            raise UserError(f"There is a range for {path}, but no setting '{key}'. {did_you_mean(key, section)}")
        kind = attrs.fields_dict(attrs.resolve_types(type(value)))[key].type if is_settings else None
        value = section[key]
    if attrs.has(type(value)):
        raise UserError(f"There is a range for {path}, which is a section. Name one of its keys, after a dot.")
    return int in (kind, *typing.get_args(kind))


def _described(span: Range | Sequence[Any]) -> str:
    if isinstance(span, Range):
        return f"{span.low} to {span.high}{', log' * span.log}"
    return ", ".join(map(str, span))
