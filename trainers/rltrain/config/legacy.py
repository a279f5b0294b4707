"""Converts the config formats of older ML-Agents releases to today's."""

import logging
from pathlib import Path
from typing import Any

import attrs
import yaml

from rltrain.config import scalars
from rltrain.config.reader import Budget, Text, Tree, merged
from rltrain.config.settings import BehaviorConfig, Config
from rltrain.config.structure import errors_at, key_in, section, trainer_of
from rltrain.errors import UserError

log = logging.getLogger(__name__)

_MOVED = {
    "trainer": "trainer_type",
    "normalize": "network_settings.normalize",
    "hidden_units": "network_settings.hidden_units",
    "num_layers": "network_settings.num_layers",
    "vis_encode_type": "network_settings.vis_encode_type",
    "memory_size": "network_settings.memory.memory_size",
    "sequence_length": "network_settings.memory.sequence_length",
    "gamma": "reward_signals.extrinsic.gamma",
    "curiosity_strength": "reward_signals.curiosity.strength",
    "curiosity_enc_size": "reward_signals.curiosity.encoding_size",
    "encoding_size": "reward_signals.curiosity.encoding_size",
    "pretraining": "behavioral_cloning",
    "train_interval": "hyperparameters.steps_per_update",
}
_SWITCHES = {"use_recurrent": "network_settings.memory", "use_curiosity": "reward_signals.curiosity"}
_WITHOUT_EFFECT = {"batches_per_epoch", "num_update", "summary_path", "model_path", "brain_to_imitate"}
# ML-Agents 0.17 had these two sections in the config. Earlier releases had a separate file for each.
_SECTIONS = ("curriculum", "parameter_randomization")
_CRITERIA = ("measure", "min_lesson_length", "signal_smoothing")


def is_legacy(tree: Tree) -> bool:
    """Whether `tree` is in the format from before 2020: behaviors at the top level, with flat keys."""
    if set(tree) & set(attrs.fields_dict(Config)):
        return False
    return any(isinstance(entry, dict) and "trainer" in entry for entry in tree.values())


def converted(tree: Tree, duplicates: list[UserError]) -> Tree:
    """Convert a config from before 2020 to today's format.

    Duplicate keys, listed in `duplicates`, give only warnings, because Unity's own example configs had some.
    """
    default = section(tree.get("default"))
    behaviors = {}
    remarks = [f"{error} The later one is used." for error in duplicates]
    budget = Budget()
    for name, entry in tree.items():
        with errors_at(name):
            # Each key object knows its line, so errors name the behavior's line.
            own = {key: key for key in section(entry)}
            flat = {own.get(key, key): value for key, value in (default | section(entry)).items()}
            budget.spend_on(flat)
            if flat.get("trainer") in ("imitation", "online_bc"):
                remarks.append(
                    f"{name.where}: '{name}' imitates a live teacher, and is left out. Record a demo for bc."
                )
            else:
                behaviors[name], ignored = _behavior(flat)
                remarks += [
                    f"{key.where}: '{key}' is ignored, as its trainer has no such setting."
                    for key in ignored
                    if key in own
                ]
    log.warning(
        "%s is in ML-Agents' format from before 2020, and was converted as it loaded. "
        "'rltrain check' prints it in today's format.%s",
        next(iter(tree)).source,
        "".join(f"\n{remark}" for remark in dict.fromkeys(remarks)),
    )
    fallback = behaviors.pop("default", None)
    return {Text("default_settings"): fallback, Text("behaviors"): behaviors}


def _behavior(flat: Tree) -> tuple[Tree, list[Text]]:
    """Convert one behavior's flat keys. Also returns the keys that its trainer ignores."""
    if flat.get("trainer") == "offline_bc":
        flat = flat | {"trainer": flat["trainer"].reworded("bc")}
    hyperparameters = attrs.fields_dict(trainer_of({Text("trainer_type"): flat.get("trainer")})[1])
    switched_on = {key for key in _SWITCHES if flat.get(key) and _truth(flat, key)}
    unused = tuple(path for key, path in _SWITCHES.items() if key not in switched_on)
    behavior: Tree = {} if "reward_signals" in flat else {Text("reward_signals"): {Text("extrinsic"): {}}}
    ignored = []
    for key, value in flat.items():
        path = _MOVED.get(key) or (key if key in attrs.fields_dict(BehaviorConfig) else f"hyperparameters.{key}")
        is_foreign = path.startswith("hyperparameters.") and path.partition(".")[2] not in hyperparameters
        if key in switched_on:
            behavior = merged(_nested(key, _SWITCHES[key], {}), behavior)
        elif key in _MOVED and path.startswith(unused):
            continue
        elif not is_foreign:
            behavior = merged(behavior, _nested(key, path, value))
        elif key not in _SWITCHES and key not in _WITHOUT_EFFECT:
            ignored.append(key)
    return behavior, ignored


def _truth(flat: Tree, name: str) -> bool:
    with errors_at(key_in(flat, name)):
        return scalars.truth(flat[name])


def _nested(key: Text, path: str, value: Any) -> Tree:
    for name in reversed(path.split(".")):
        value = {key.reworded(name): value}
    return value


def without_deprecated_keys(behavior: Tree, warn: bool) -> Tree:
    """Drop `framework`, and read a reward signal's `encoding_size` as its `hidden_units`."""
    behavior = dict(behavior)
    notices = []
    if "framework" in behavior:
        notices.append((key_in(behavior, "framework"), "has no effect. Remove it."))
        del behavior["framework"]
    if isinstance(signals := behavior.get("reward_signals"), dict):
        behavior["reward_signals"] = signals = dict(signals)
        for name, signal in signals.items():
            if isinstance(signal, dict) and "encoding_size" in signal:
                key = key_in(signal, "encoding_size")
                signals[name] = rest = {other: value for other, value in signal.items() if other != key}
                if signal[key] is not None:
                    notices.append((key, "is deprecated. Use network_settings.hidden_units, which overrides it."))
                    signals[name] = _nested(key, "network_settings.hidden_units", signal[key]) | rest
    for key, notice in notices if warn else []:
        key.warn(notice)
    return behavior


def refuse_old_parameters(tree: Tree) -> None:
    """Raise UserError for a curriculum or sampler of ML-Agents 0.17 or earlier, showing today's form."""
    unknown = {key: entry for key, entry in tree.items() if key not in attrs.fields_dict(Config)}
    # Old curricula were JSON files, each named after its behavior.
    if _is_curriculum(unknown):
        first = next(iter(unknown))
        unknown = {first.reworded(Path(first.source).stem): unknown}
    parameters: dict[str, Any] = {}
    places = []
    for key, entry in unknown.items():
        with errors_at(key):
            for name, each in (section(entry) if key in _SECTIONS else {key: entry}).items():
                if found := _as_parameters(name, each):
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


def _as_parameters(name: str, entry: Any) -> dict[str, Any]:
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
