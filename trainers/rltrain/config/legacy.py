"""Rewrites what older ML-Agents releases accepted into today's keys."""

import logging
from typing import Any

import attrs

from rltrain.config import limits, scalars
from rltrain.config.reader import Text, Tree, merged
from rltrain.config.settings import BehaviorConfig, Config
from rltrain.config.structure import blaming, key_in, section, trainer_of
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


def is_legacy(tree: Tree) -> bool:
    """Until 2020, behaviors stood at the top level, with flat keys and a `default:` entry."""
    if set(tree) & set(attrs.fields_dict(Config)):
        return False
    return any(isinstance(entry, dict) and "trainer" in entry for entry in tree.values())


def converted(tree: Tree, duplicates: list[UserError]) -> Tree:
    """Unity's own files of that time repeat keys, so that is no error here."""
    default = section(tree.get("default"))
    behaviors = {}
    remarks = [f"{error} The later one is used." for error in duplicates]
    budget = limits.Budget()
    for name, entry in tree.items():
        with blaming(name):
            own = {key: key for key in section(entry)}  # so that an error blames the line that wins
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
    """With the keys that its trainer has no use for. The old trainers ignored those."""
    if flat.get("trainer") == "offline_bc":
        flat = flat | {"trainer": flat["trainer"].reworded("bc")}
    hyperparameters = attrs.fields_dict(trainer_of({Text("trainer_type"): flat.get("trainer")})[1].Settings)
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
    with blaming(key_in(flat, name)):
        return scalars.truth(flat[name])


def _nested(key: Text, path: str, value: Any) -> Tree:
    for name in reversed(path.split(".")):
        value = {key.reworded(name): value}
    return value


def without_deprecated_keys(behavior: Tree, warn: bool) -> Tree:
    """Drops `framework`, and reads a signal's `encoding_size` as its `hidden_units`."""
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
                    notices.append((key, "is deprecated. Use network_settings.hidden_units, which wins."))
                    signals[name] = _nested(key, "network_settings.hidden_units", signal[key]) | rest
    for key, notice in notices if warn else []:
        key.warn(notice)
    return behavior
