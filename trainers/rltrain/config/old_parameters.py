"""Recognizes the curricula and samplers of ML-Agents up to 0.17, and says how to write them today."""

from pathlib import Path
from typing import Any

import attrs
import yaml

from rltrain.config import scalars
from rltrain.config.reader import Tree
from rltrain.config.settings import Config
from rltrain.config.structure import blaming, section
from rltrain.errors import UserError

_SECTIONS = ("curriculum", "parameter_randomization")  # of 0.17. Before it, each was a file of its own
_CRITERIA = ("measure", "min_lesson_length", "signal_smoothing")


def refuse_if_present(tree: Tree) -> None:
    """Such a file holds no trainer's settings, so there is nothing to train from."""
    unknown = {key: entry for key, entry in tree.items() if key not in attrs.fields_dict(Config)}
    if _is_curriculum(unknown):  # a JSON file, which is named after its behavior
        first = next(iter(unknown))
        unknown = {first.reworded(Path(first.source).stem): unknown}
    parameters: dict[str, Any] = {}
    places = []
    for key, entry in unknown.items():
        with blaming(key):
            for name, each in (section(entry) if key in _SECTIONS else {key: entry}).items():
                if found := _converted(name, each):
                    parameters.update(found)
                    places.append(key.where)
    if parameters:
        today = yaml.safe_dump({"environment_parameters": parameters}, sort_keys=False, default_flow_style=None)
        raise UserError(
            f"{places[0]}: this is a curriculum or sampler of ML-Agents 0.17 or earlier. "
            f"Put this in its place, in the config that has your behaviors:\n\n{today}"
        )


def _is_curriculum(entry: Any) -> bool:
    return isinstance(entry, dict) and "thresholds" in entry and "parameters" in entry


def _converted(name: str, entry: Any) -> dict[str, Any]:
    if _is_curriculum(entry):
        old = scalars.untyped(entry)
        return {key: {"curriculum": _lessons(str(name), old, key)} for key in section(old["parameters"])}
    if isinstance(entry, dict) and "sampler-type" in entry:
        old = scalars.untyped(entry)
        kind = str(old.pop("sampler-type")).replace("_", "")
        return {str(name): {"sampler_type": kind, "sampler_parameters": old}}
    return {}


def _lessons(behavior: str, old: dict[str, Any], parameter: str) -> list[dict[str, Any]]:
    values = old["parameters"][parameter]
    thresholds = old["thresholds"]
    if not (isinstance(values, list) and isinstance(thresholds, list) and len(values) == len(thresholds) + 1):
        raise ValueError(f"in this old curriculum, '{parameter}' needs a list of one more value than 'thresholds'.")
    shared = {"behavior": behavior} | {key: old[key] for key in _CRITERIA if key in old}
    ending = [
        {"value": value, "completion_criteria": shared | {"threshold": threshold}}
        for value, threshold in zip(values, thresholds, strict=False)
    ]
    return [*ending, {"value": values[-1]}]
