"""Finds trainers, reward signals, encoders, env adapters and stats writers by entry point.

Built-ins load the same way as plugins. Only the requested entry is imported, so a broken plugin affects only the runs
that use it.
"""

import functools
import importlib
import inspect
import sys
from importlib import metadata
from typing import Any, Literal, get_args

import attrs

from rltrain.errors import UserError, did_you_mean

Kind = Literal["trainers", "reward_signals", "encoders", "envs", "stats_writers"]
KINDS: tuple[Kind, ...] = get_args(Kind)
_CHOSEN_BY: dict[Kind, str] = {
    "trainers": "'trainer_type'",
    "reward_signals": "an entry under 'reward_signals'",
    "encoders": "'vis_encode_type'",
    "envs": "--env",
    "stats_writers": "'stats_writers'",
}
# For each kind of plugin: what it must be, and the attributes that it must have. Attributes are checked because this
# module cannot import the base classes.
_SHAPES: dict[Kind, tuple[str, tuple[str, ...]]] = {
    "trainers": ("a subclass of rltrain.Trainer", ("Settings", "make_policy", "asynchronous", "needs_env")),
    "reward_signals": ("a subclass of rltrain.RewardSignal", ("Settings",)),
    "encoders": ("a function from an image's shape and a size to a module", ()),
    "envs": ("a subclass of rltrain.Env", ("instance_count",)),
    "stats_writers": ("a subclass of rltrain.StatsWriter", ()),
}
# The modules that have the settings classes of the built-ins, in a dict `BY_NAME`. They do not import torch.
_OWN_SETTINGS = {"trainers": "rltrain.algorithms.hyperparameters", "reward_signals": "rltrain.rewards.signal_settings"}
_SETTINGS_BASES = {"trainers": "OnPolicySettings or OffPolicySettings", "reward_signals": "RewardSignalSettings"}


@attrs.frozen
class Plugin:
    """One installed entry point. `problem` says why it failed to load, and is None if it loaded."""

    kind: Kind
    name: str
    package: str
    problem: str | None


@functools.cache
def _installed(*search_path: str) -> dict[tuple[str, str], list[metadata.EntryPoint]]:
    """Return the entry points by kind and name. `search_path` is only a cache key, so that `sys.path` may change."""
    claims: dict[tuple[str, str], list[metadata.EntryPoint]] = {}
    everything = metadata.entry_points()
    for kind in KINDS:
        for entry in everything.select(group=f"rltrain.{kind}"):
            claims.setdefault((kind, entry.name.lower()), []).append(entry)
    return claims


def _claims(kind: Kind, name: str) -> list[metadata.EntryPoint]:
    """Return the entry points that have this name. There are several if two packages use the same name."""
    return _installed(*sys.path).get((kind, name.lower()), [])


def _package(entry: metadata.EntryPoint) -> str:
    return f"{entry.dist.name} {entry.dist.version}" if entry.dist else entry.module


def names(kind: Kind) -> list[str]:
    return sorted(name for each, name in _installed(*sys.path) if each == kind)


def own(kind: Kind) -> list[str]:
    """List the names that come with rltrain. Loading them imports no plugin."""
    return [name for name in names(kind) if all(entry.module.startswith("rltrain.") for entry in _claims(kind, name))]


def load(kind: Kind, name: str) -> Any:
    """Import and return the object that is registered under `name`, in any letter case."""
    claims = _claims(kind, name)
    if not claims:
        raise UserError(f"No {_noun(kind)} is named '{name}'. {_hint_for_unknown(kind, name)}")
    if len(claims) > 1:
        packages = " and ".join(sorted(map(_package, claims)))
        raise UserError(f"The {_noun(kind)} name '{name}' is claimed by {packages}. Uninstall all but one.")
    entry = claims[0]
    try:
        loaded = entry.load()
    except Exception as error:
        raise UserError(
            f"The {_noun(kind)} '{name}' from {_package(entry)} failed to load: {type(error).__name__}: {error}. "
            "Repair or reinstall that package."
        ) from error
    if flaw := _flaw(kind, loaded):
        raise UserError(f"The {_noun(kind)} '{name}' from {_package(entry)} cannot be used: {entry.value} {flaw}")
    return loaded


def settings_class(kind: Kind, name: str) -> Any:
    """Return the `Settings` class of a trainer or reward signal. For a built-in, that needs no import of torch."""
    built_in = importlib.import_module(_OWN_SETTINGS[kind]).BY_NAME if name.lower() in own(kind) else {}
    return built_in.get(name.lower()) or load(kind, name).Settings


def check(kind: Kind, name: str) -> None:
    """Raise UserError if `name` cannot be loaded. A built-in is known to work, and so is not imported."""
    if name.lower() not in own(kind):
        load(kind, name)


def _flaw(kind: Kind, loaded: Any) -> str | None:
    """Describe why a plugin's class or function would crash a run, and how to fix it. Returns None if it is valid."""
    expected, attributes = _SHAPES[kind]
    if not callable(loaded) or not all(hasattr(loaded, each) for each in attributes):
        return f"is not {expected}. Make the entry point name one, as module:name."
    if kind in _SETTINGS_BASES and not (inspect.isclass(loaded.Settings) and attrs.has(loaded.Settings)):
        return f"has Settings that are not an attrs class. Subclass {_SETTINGS_BASES[kind]}, under @attrs.frozen."
    if kind == "trainers" and inspect.isfunction(inspect.getattr_static(loaded, "make_policy", None)):
        return (
            "has make_policy as an instance method, but saving and export call it with no trainer. "
            "Put @classmethod above it, and write it as make_policy(cls, spec, config)."
        )
    return None


def _noun(kind: Kind) -> str:
    return kind.removesuffix("s").replace("_", " ")


def _hint_for_unknown(kind: Kind, name: str) -> str:
    if other := next((each for each in KINDS if name.lower() in names(each)), None):
        return f"That {_noun(other)} is chosen by {_CHOSEN_BY[other]}. The choices here are: {', '.join(names(kind))}."
    return f"{did_you_mean(name, names(kind))} If it comes from a plugin, install that package."


def survey() -> list[Plugin]:
    """Try to load every registered entry, and list the results."""
    found = []
    for kind in KINDS:
        for name in names(kind):
            problem = None
            try:
                load(kind, name)
            except UserError as error:
                problem = str(error)
            found += [Plugin(kind, name, _package(entry), problem) for entry in _claims(kind, name)]
    return found
