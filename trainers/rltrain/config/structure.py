"""The cattrs converter that turns a tree into settings, and blames a line when it cannot."""

import contextlib
import logging
import types
import typing
from collections.abc import Callable, Iterator
from typing import Any, Literal, TypeVar, get_args, get_origin

import attrs
import cattrs

from rltrain import registry
from rltrain.config import scalars
from rltrain.config.fields import FilePath, Lenient, SettingError
from rltrain.config.parameters import DISTRIBUTIONS, Constant, Lesson, Parameter, Sampler
from rltrain.config.reader import Text, Tree
from rltrain.config.settings import BehaviorConfig, Hyperparameters, MemorySettings, NetworkSettings
from rltrain.errors import UserError, did_you_mean

log = logging.getLogger(__name__)
T = TypeVar("T")

_HOME_OF_KEY = {
    **dict.fromkeys(attrs.fields_dict(BehaviorConfig), "It belongs directly under the behavior's name."),
    **dict.fromkeys(attrs.fields_dict(Hyperparameters), "It belongs under 'hyperparameters'."),
    **dict.fromkeys(attrs.fields_dict(NetworkSettings), "It belongs under 'network_settings'."),
    **dict.fromkeys(attrs.fields_dict(MemorySettings), "It belongs under 'network_settings.memory'."),
    "use_recurrent": "Memory is turned on by a 'memory' section under 'network_settings'.",
    "encoding_size": "Did you mean 'hidden_units'?",
    "gamma": "It belongs under a reward signal, such as 'reward_signals.extrinsic'.",
}


class ConfigError(UserError):
    """A problem at one key. The path grows as the error passes up through the sections."""

    def __init__(self, key: Text, problem: str) -> None:
        super().__init__()
        self.where, self.path, self.problem = key.where, [str(key)], problem

    def __str__(self) -> str:
        return f"{self.where}: {'.'.join(self.path)}: {self.problem}".removeprefix(": ")


@contextlib.contextmanager
def blaming(key: Text) -> Iterator[None]:
    try:
        yield
    except ConfigError as error:
        error.path.insert(0, key)
        error.where = error.where or key.where
        raise
    except (ValueError, UserError) as error:
        raise ConfigError(key, str(error)) from error


def key_in(tree: Tree, name: str) -> Text:
    """The key as it was written, which knows its line."""
    return next((key for key in tree if key == name), Text(name))


def section(value: Any) -> Tree:
    if not isinstance(value, dict | None):
        raise ValueError("needs indented 'key: value' lines below it, each with a space after the colon.")
    return value or {}


def structure(tree: Any, cls: type[T]) -> T:
    return _converter.structure(tree, cls)


def _settings(value: Any, cls: type[T], **ready: Any) -> T:
    """An attrs class from a section. `ready` holds the fields that the caller has already built."""
    tree = section(value)
    fields = attrs.fields_dict(attrs.resolve_types(cls))  # type: ignore[type-var, arg-type]
    values = dict(ready)
    for key, item in tree.items():
        if key not in fields:
            _unknown_key(key, cls, list(fields))
        elif key not in ready and (item is not None or _is_optional(fields[key].type)):
            field = fields[key]
            with blaming(key):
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


def _unknown_key(key: Text, cls: type, known: list[str]) -> None:
    hint = _HOME_OF_KEY.get(key) or did_you_mean(key, known)
    if not (issubclass(cls, Lenient) and key.line):
        raise ConfigError(key, f"unknown key. {hint}")
    log.warning("%s: '%s' is not a setting here and has no effect. %s", key.where, key, hint)


def _behavior(value: Any, _: type) -> BehaviorConfig:
    """The trainer and each reward signal bring their own settings class."""
    tree = section(value)
    name, trainer = trainer_of(tree)
    with blaming(key_in(tree, "hyperparameters")):
        hyperparameters = structure(tree.get("hyperparameters"), trainer.Settings)
    signals = {}
    with blaming(key_in(tree, "reward_signals")):
        listed = tree.get("reward_signals")
        for key, item in section({Text("extrinsic"): None} if listed is None else listed).items():
            with blaming(key):
                if isinstance(item, str) and item.lower() == "false":  # turns off one from default_settings
                    continue
                signals[key.lower()] = structure(item, registry.load("reward_signals", key).Settings)
    return _settings(tree, BehaviorConfig, trainer_type=name, hyperparameters=hyperparameters, reward_signals=signals)


def trainer_of(behavior: Tree) -> tuple[str, Any]:
    with blaming(key_in(behavior, "trainer_type")):
        name = scalars.text(behavior.get("trainer_type") or "ppo").strip().lower()
        return name, registry.load("trainers", name)


def _network(value: Any, _: type) -> NetworkSettings:
    settings = _settings(value, NetworkSettings)
    with blaming(key_in(section(value), "vis_encode_type")):
        registry.load("encoders", settings.vis_encode_type)
    return settings


def _sampler(value: Any, _: type) -> Sampler:
    if not isinstance(value, dict):
        return Sampler("constant", Constant(scalars.real(value)))
    with blaming(key_in(value, "sampler_type")):
        kind = scalars.choice(value.get("sampler_type"), tuple(DISTRIBUTIONS))
    with blaming(key_in(value, "sampler_parameters")):
        distribution = structure(value.get("sampler_parameters"), DISTRIBUTIONS[kind])
    return _settings(value, Sampler, sampler_type=kind, sampler_parameters=distribution)


def _parameter(value: Any, _: type) -> Parameter:
    if isinstance(value, dict) and not {"sampler_type", "sampler_parameters"} & set(value):
        return _settings(value, Parameter)
    return Parameter([Lesson(_sampler(value, Sampler))])


def _mapping(value: Any, annotation: Any) -> dict[str, Any]:
    entries = {}
    for key, item in section(value).items():
        with blaming(key):
            entries[str(key)] = structure(item, get_args(annotation)[1])
    return entries


def _list(value: Any, annotation: Any) -> list[Any]:
    if not isinstance(value, list):
        raise ValueError("must be a list, such as [a, b], or lines that start with '- '.")
    return [structure(item, get_args(annotation)[0]) for item in value]


def _is_optional(annotation: Any) -> bool:
    return get_origin(annotation) in (typing.Union, types.UnionType) and type(None) in get_args(annotation)


def _make_converter() -> cattrs.Converter:
    converter = cattrs.Converter(detailed_validation=False)
    by_kind: list[tuple[Callable[[Any], bool], Callable[[Any, Any], Any]]] = [  # the last match wins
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
    converter.register_structure_hook(BehaviorConfig, _behavior)
    converter.register_structure_hook(NetworkSettings, _network)
    converter.register_structure_hook(Sampler, _sampler)
    converter.register_structure_hook(Parameter, _parameter)
    return converter


_converter = _make_converter()
