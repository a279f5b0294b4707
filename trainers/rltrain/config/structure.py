"""Converts a parsed config to settings classes with cattrs. Errors give the line, and suggest a fix."""

import contextlib
import types
import typing
from collections.abc import Callable, Collection, Iterator
from typing import Any, Literal, TypeVar, get_args, get_origin

import attrs
import cattrs

from rltrain import registry
from rltrain.config import arguments, auto_settings, scalars
from rltrain.config.fields import FilePath, Lenient, SettingError
from rltrain.config.parameters import DISTRIBUTIONS, Constant, Lesson, Parameter, Sampler
from rltrain.config.reader import Text, Tree
from rltrain.config.settings import (
    BehaviorConfig,
    Config,
    EnvSettings,
    Hyperparameters,
    MaxSteps,
    MemorySettings,
    NetworkSettings,
    RewardSignalSettings,
)
from rltrain.errors import UserError, did_you_mean

UNDER_HYPERPARAMETERS = "It belongs under 'hyperparameters'."
HOME_OF_KEY = {
    **dict.fromkeys(attrs.fields_dict(BehaviorConfig), "It belongs directly under the behavior's name."),
    **dict.fromkeys(attrs.fields_dict(Hyperparameters), UNDER_HYPERPARAMETERS),
    **dict.fromkeys(attrs.fields_dict(NetworkSettings), "It belongs under 'network_settings'."),
    **dict.fromkeys(attrs.fields_dict(MemorySettings), "It belongs under 'network_settings.memory'."),
    **dict.fromkeys(("curriculum", "parameter_randomization"), "Lessons and samplers go in 'environment_parameters'."),
    "use_recurrent": "Memory is turned on by a 'memory' section under 'network_settings'.",
    "encoding_size": "Did you mean 'hidden_units'?",
    "gamma": "It belongs under a reward signal, such as 'reward_signals.extrinsic'.",
}
# Algorithms that rltrain supports under another trainer_type.
RECIPES = {
    "td3": "Use ddpg, with the hyperparameters twin_critics: true, policy_delay: 2 and target_noise: 0.2.",
    "ma-poca": "Use poca.",
    "vpg": "Use reinforce.",
    **dict.fromkeys(("offline_bc", "online_bc", "imitation"), "Use bc, with a demo_path under 'hyperparameters'."),
    **dict.fromkeys(("self_play", "ghost"), "Use any trainer, with a 'self_play' section beside it."),
}
T = TypeVar("T")

_PARAMETER_KEYS = {*attrs.fields_dict(Parameter), *attrs.fields_dict(Sampler)}
_SIGNAL_KEYS = {*attrs.fields_dict(RewardSignalSettings), "demo_path", "learning_rate"}
# Used to detect a missing name line, as when `max_steps:` stands directly under `behaviors:`. It maps a settings class
# to its noun for messages, and to the setting names that reveal the mistake.
_ENTRIES: dict[type, tuple[str, Collection[str]]] = {
    BehaviorConfig: ("behavior", HOME_OF_KEY),
    Parameter: ("parameter", _PARAMETER_KEYS),
    RewardSignalSettings: ("reward signal", _SIGNAL_KEYS),
}


def _hint_for_unknown_key(key: str, value: Any, cls: type) -> str:
    is_a_behavior = isinstance(value, dict) and not attrs.fields_dict(BehaviorConfig).keys().isdisjoint(value)
    if key not in HOME_OF_KEY and is_a_behavior and cls in (Config, BehaviorConfig):
        return "If it is a behavior's name, it belongs directly under 'behaviors'."
    return HOME_OF_KEY.get(key) or did_you_mean(key, attrs.fields_dict(cls))


def _trainers_with(key: str, section: Collection[str]) -> list[str]:
    """List the built-in trainers that have the hyperparameter `key`, preferring any that have all of `section`."""
    keys = {name: attrs.fields_dict(registry.settings_class("trainers", name)) for name in registry.own("trainers")}
    owners = [name for name in keys if key in keys[name]]
    return [name for name in owners if all(other in keys[name] for other in section)] or owners


class ConfigError(UserError):
    """A problem at one key of the config. Each enclosing section adds its name to `path`."""

    def __init__(self, key: Text, problem: str) -> None:
        super().__init__()
        self.where = key.where
        self.path = [str(key)]
        self.problem = problem

    def __str__(self) -> str:
        path = ".".join(key if len(key) <= 80 else f"{key[:40]}..." for key in self.path)
        return f"{self.where}: {path}: {self.problem}".removeprefix(": ")


@contextlib.contextmanager
def errors_at(key: Text) -> Iterator[None]:
    """Report errors from the `with` block at the config key `key`, with its line and its dotted path."""
    try:
        yield
    except ConfigError as error:
        error.path.insert(0, key)
        error.where = error.where or key.where
        raise
    except (ValueError, UserError) as error:
        raise ConfigError(key, str(error)) from error


@contextlib.contextmanager
def errors_at_entry(name: Text, entry: Any, kind: type) -> Iterator[None]:
    """Report errors at a named entry, such as a behavior. If `name` is really a setting, say that a name is missing."""
    try:
        with errors_at(name):
            yield
    except ConfigError as error:
        noun, keys = _ENTRIES.get(kind, ("", ()))
        if name not in keys or (isinstance(entry, dict) and any(key in attrs.fields_dict(kind) for key in entry)):
            raise
        cure = f"Put the name on a line of its own, and indent the {noun}'s settings below it."
        raise ConfigError(name, f"is a setting, but a {noun}'s name must come first. {cure}") from error


def key_in(tree: Tree, name: str) -> Text:
    """Return the key object in `tree` that equals `name`, and so knows its line."""
    return next((key for key in tree if key == name), Text(name))


def section(value: Any) -> Tree:
    if not isinstance(value, dict | None):
        raise ValueError("needs indented 'key: value' lines below it, each with a space after the colon.")
    return value or {}


def structure(tree: Any, cls: type[T]) -> T:
    return _converter.structure(tree, cls)


def _settings(value: Any, cls: type[T], **ready: Any) -> T:
    """Build an attrs class from a section. `ready` holds the fields that the caller has already built."""
    tree = section(value)
    fields = attrs.fields_dict(attrs.resolve_types(cls))  # type: ignore[type-var, arg-type]
    values = dict(ready)
    for key, item in tree.items():
        if key not in fields:
            _unknown_key(key, item, cls)
        elif key not in ready and (item is not None or _is_optional(fields[key].type)):
            field = fields[key]
            with errors_at(key):
                values[field.name] = _converter.structure(item, field.type)  # type: ignore[arg-type]
                if field.validator:
                    field.validator(None, field, values[field.name])
    for name, field in fields.items():
        if field.default is attrs.NOTHING and name not in values:
            raise ConfigError(key_in(tree, name), "is required. Add it here.")
    try:
        return cls(**values)
    except SettingError as error:
        raise ConfigError(key_in(tree, error.key), str(error)) from error


def _unknown_key(key: Text, value: Any, cls: type) -> None:
    if not (issubclass(cls, Lenient) and key.line):
        raise ConfigError(key, f"unknown key. {_hint_for_unknown_key(key, value, cls)}")
    if not key.has_warned:
        key.warn(f"is not a setting here and has no effect. {_hint_for_unknown_key(key, value, cls)}")


def _behavior(value: Any, _: type) -> BehaviorConfig:
    """Build a behavior's config, with the settings classes of its trainer and its reward signals."""
    tree = section(value)
    name, own_class = trainer_of(tree)
    own_keys = attrs.fields_dict(own_class)
    for key in tree:
        if key in own_keys and key not in attrs.fields_dict(BehaviorConfig):
            raise ConfigError(key, f"unknown key. {UNDER_HYPERPARAMETERS}")
    with errors_at(key_in(tree, "hyperparameters")):
        _refuse_keys_of_other_trainers(tree, name, own_keys)
        hyperparameters = structure(tree.get("hyperparameters"), own_class)
        pinned = tree["hyperparameters"]["pinned"] if name == auto_settings.AUTO else {}
        for key in pinned.get("hyperparameters") or ():
            if not _trainers_with(key, {}):
                raise ConfigError(key, "no trainer has this setting. Check its spelling.")
    signals = {}
    with errors_at(key_in(tree, "reward_signals")):
        listed = tree.get("reward_signals")
        for key, item in section({Text("extrinsic"): None} if listed is None else listed).items():
            with errors_at_entry(key, item, RewardSignalSettings):
                # `name: false` turns off a signal that default_settings turned on.
                if isinstance(item, str) and item.lower() == "false":
                    continue
                signals[key.lower()] = structure(item, registry.settings_class("reward_signals", key))
    return _settings(tree, BehaviorConfig, trainer_type=name, hyperparameters=hyperparameters, reward_signals=signals)


def _refuse_keys_of_other_trainers(behavior: Tree, trainer: str, own_keys: Collection[str]) -> None:
    given = section(behavior.get("hyperparameters"))
    key = next((key for key in given if key not in own_keys), None)
    if key is not None and (owners := _trainers_with(key, given)):
        why = "" if behavior.get("trainer_type") else ", which trains where no trainer_type is set"
        cure = f"It is a setting of {', '.join(owners)}. Set trainer_type, or remove the key."
        raise ConfigError(key, f"unknown key for {trainer}{why}. {cure}")


def trainer_of(behavior: Tree) -> tuple[str, Any]:
    """Return a behavior's `trainer_type`, and the class of that trainer's hyperparameters."""
    with errors_at(key_in(behavior, "trainer_type")):
        name = scalars.text(behavior.get("trainer_type") or "ppo").strip().lower()
        if name in RECIPES and name not in registry.names("trainers"):
            raise ValueError(f"'{name}' is not a trainer of its own. {RECIPES[name]}")
        if name == auto_settings.AUTO:
            return name, auto_settings.AutoSettings
        return name, registry.settings_class("trainers", name)


def _max_steps(value: Any, _: type) -> MaxSteps:
    return "auto" if scalars.text(value).strip().lower() == "auto" else scalars.integer(value)


def _network(value: Any, _: type) -> NetworkSettings:
    settings = _settings(value, NetworkSettings)
    with errors_at(key_in(section(value), "vis_encode_type")):
        registry.check("encoders", settings.vis_encode_type)
    return settings


def _env(value: Any, _: type) -> EnvSettings:
    """Build `EnvSettings`, keeping the Python types of the arguments for the env and its wrappers."""
    tree = section(value)
    with errors_at(key_in(tree, "env_kwargs")):
        ready: dict[str, Any] = {"env_kwargs": _arguments(tree.get("env_kwargs"))}
    if isinstance(tree.get("wrappers"), list):
        with errors_at(key_in(tree, "wrappers")):
            ready["wrappers"] = list(map(_wrapper, tree["wrappers"]))
    return _settings(tree, EnvSettings, **ready)


def _wrapper(entry: Any) -> Any:
    if isinstance(entry, dict) and all(isinstance(each, dict) for each in entry.values()):
        return {str(name): _arguments(each) for name, each in entry.items()}
    return scalars.untyped(entry)


def _arguments(value: Any) -> dict[str, Any]:
    found = {}
    for key, item in section(value).items():
        with errors_at(key):
            found[str(key)] = arguments.read(item)
    return found


def _sampler(value: Any, _: type) -> Sampler:
    if not isinstance(value, dict):
        return Sampler("constant", Constant(scalars.real(value)))
    with errors_at(key_in(value, "sampler_type")):
        kind = scalars.choice(value.get("sampler_type"), tuple(DISTRIBUTIONS))
    with errors_at(key_in(value, "sampler_parameters")):
        distribution = structure(value.get("sampler_parameters"), DISTRIBUTIONS[kind])
    return _settings(value, Sampler, sampler_type=kind, sampler_parameters=distribution)


def _parameter(value: Any, _: type) -> Parameter:
    if isinstance(value, dict) and not {"sampler_type", "sampler_parameters"} & set(value):
        return _settings(value, Parameter)
    return Parameter([Lesson(_sampler(value, Sampler))])


def _mapping(value: Any, annotation: Any) -> dict[str, Any]:
    entries = {}
    _, kind = get_args(annotation)
    for key, item in section(value).items():
        with errors_at_entry(key, item, kind):
            entries[str(key)] = structure(item, kind)
    return entries


def _list(value: Any, annotation: Any) -> list[Any]:
    if not isinstance(value, list):
        raise ValueError("must be a list, such as [a, b], or lines that start with '- '.")
    return [structure(item, get_args(annotation)[0]) for item in value]


def _is_optional(annotation: Any) -> bool:
    return get_origin(annotation) in (typing.Union, types.UnionType) and type(None) in get_args(annotation)


def _make_converter() -> cattrs.Converter:
    converter = cattrs.Converter(detailed_validation=False)
    by_kind: list[tuple[Callable[[Any], bool], Callable[[Any, Any], Any]]] = [  # later entries take priority
        (attrs.has, _settings),
        (lambda kind: get_origin(kind) is dict, _mapping),
        (lambda kind: get_origin(kind) is list, _list),
        (lambda kind: get_origin(kind) is Literal, lambda value, kind: scalars.choice(value, get_args(kind))),
        (lambda kind: kind is Any, lambda value, _: scalars.untyped(value)),
        (lambda kind: kind is FilePath, lambda value, _: scalars.path(value)),
    ]
    for matches, hook in by_kind:
        converter.register_structure_hook_func(matches, hook)
    converter.register_structure_hook(str, lambda value, _: scalars.text(value))
    converter.register_structure_hook(int, lambda value, _: scalars.integer(value))
    converter.register_structure_hook(float, lambda value, _: scalars.real(value))
    converter.register_structure_hook(bool, lambda value, _: scalars.truth(value))
    converter.register_structure_hook(MaxSteps, _max_steps)
    converter.register_structure_hook(BehaviorConfig, _behavior)
    converter.register_structure_hook(NetworkSettings, _network)
    converter.register_structure_hook(EnvSettings, _env)
    converter.register_structure_hook(Sampler, _sampler)
    converter.register_structure_hook(Parameter, _parameter)
    return converter


_converter = _make_converter()
