"""Opens an `EnvPool` from `--env`, a Python factory or an env object, and reports the settings that it ignores."""

import logging
import re
import reprlib
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any, Literal

import attrs

from rltrain import registry
from rltrain.config.fields import FilePath
from rltrain.config.settings import Config, EngineSettings, EnvSettings
from rltrain.envs import user_code
from rltrain.envs.base import Env, EnvContext, seed_global_generators
from rltrain.envs.pool import EnvPool
from rltrain.errors import UserError

log = logging.getLogger(__name__)

Kind = Literal["unity", "gym", "vector", "pettingzoo", "mlagents", "rltrain"]
Origin = Literal["name", "factory", "object"]

_FOR_PLAYERS = (
    "env_args",
    "base_port",
    "num_areas",
    "editor_port",
    "bind_address",
    "side_channels",
    "attach",
    "keep_alive",
)

EnvSource = str | Callable[[], Any] | Any | None  # a name, a factory or an env object
Make = Callable[[EnvContext], Env]

FROM_FACTORY = "python:"  # the env_path that is saved for a run whose env has no name
_KINDS: dict[tuple[str, str], Kind] = {
    ("rltrain.envs.base", "Env"): "rltrain",
    # This comes before `gymnasium.Env`, as the EnvPool library's envs are instances of both.
    ("gymnasium.vector", "VectorEnv"): "vector",
    ("gymnasium", "Env"): "gym",
    ("pettingzoo", "AECEnv"): "pettingzoo",
    ("pettingzoo", "ParallelEnv"): "pettingzoo",
    ("mlagents_envs.base_env", "BaseEnv"): "mlagents",
}
_NAMED_KINDS: dict[str, Kind] = {"unity": "unity", "gym": "gym", "pettingzoo": "pettingzoo"}
_AN_ENV = "a Gymnasium, PettingZoo, mlagents_envs or rltrain env"


def unused_names(context: EnvContext, kind: Kind, origin: Origin) -> list[str]:
    """List the settings that this env ignores, and that the user has changed from their defaults."""
    names = [f"env_settings.{name}" for name in _changed(context.settings, _unread(kind, origin))]
    if kind != "unity":
        names += [f"engine_settings.{name}" for name in _changed(context.engine, [*attrs.fields_dict(EngineSettings)])]
        if context.side_channels(context.index):
            names.append("the side_channels argument")
    return names


def _unread(kind: Kind, origin: Origin) -> list[str]:
    is_read = {
        "num_envs": origin != "object",
        "subprocesses": origin != "object" and kind in ("gym", "pettingzoo"),  # PettingZoo gives its own error
        "env_kwargs": origin == "name" and kind != "unity",
        "wrappers": origin != "object" and kind in ("gym", "vector", "pettingzoo"),
        "vectorized": origin == "name" and kind == "gym",
        "agents": kind == "pettingzoo",
        **dict.fromkeys(_FOR_PLAYERS, kind == "unity"),
    }
    return [name for name in is_read if not is_read[name]]


def _changed(settings: Any, names: list[str]) -> list[str]:
    defaults = type(settings)()
    return [name for name in names if getattr(settings, name) != getattr(defaults, name)]


def split_prefix(env_path: str | None) -> tuple[str, str | None]:
    """Split `prefix:target` into the adapter's name and its target. Without a prefix, as in `C:/Game`, it is Unity."""
    match = re.match(r"(\w{2,}):(.*)", env_path or "")
    return (match[1].lower(), match[2]) if match else ("unity", env_path)


def is_env_object(source: object) -> bool:
    """Whether `source` is a ready-made env, rather than a name or a factory."""
    return _kind_of(source) is not None


def without_unused_settings(config: Config, source: EnvSource) -> Config:
    """Return `config` without the settings that `open_envs` would refuse if `source` is an env object."""
    if not (kind := _kind_of(source)):
        return config
    defaults = {name: getattr(EnvSettings(), name) for name in _unread(kind, "object")}
    env_settings = attrs.evolve(config.env_settings, **defaults)
    return attrs.evolve(config, env_settings=env_settings, engine_settings=EngineSettings())


def with_absolute_paths(settings: EnvSettings) -> EnvSettings:
    """Make the paths of the env's and its wrappers' code absolute, so that a saved run works from any folder."""
    prefix, target = split_prefix(settings.env_path)
    places = [user_code.split_wrapper(user_code.name_and_arguments(entry)[0])[0] for entry in settings.wrappers]
    if target and prefix in ("gym", "pettingzoo"):
        place, name = user_code.split_reference(target)
        places.append(place or (name if prefix == "pettingzoo" else ""))
        settings = attrs.evolve(settings, env_path=FilePath(f"{prefix}:{_absolute(target)}"))
    folders = [FilePath(user_code.path_of(each).as_posix()) for each in settings.import_paths]
    if not folders and any(
        user_code.is_file(place) or user_code.is_in_current_folder(place) for place in places if place
    ):
        folders = [FilePath(Path.cwd().as_posix())]
    wrappers = [
        _absolute(entry) if isinstance(entry, str) else {_absolute(name): entry[name] for name in entry}
        for entry in settings.wrappers
    ]
    return attrs.evolve(settings, wrappers=wrappers, import_paths=folders)


def _absolute(reference: str) -> str:
    place, _ = user_code.split_reference(reference)
    return (
        user_code.path_of(place).as_posix() + reference.removeprefix(place) if user_code.is_file(place) else reference
    )


def open_envs(config: Config, source: EnvSource, context: EnvContext) -> EnvPool:
    """Start the envs of `source`, or of the config if it is None. `context` describes the first instance."""
    seed_global_generators(context.seed)
    if kind := _kind_of(source):
        make, count = _from_object(source, kind, context)
    elif callable(source):
        make, count = _from_factory(source, context)
    elif source is None or isinstance(source, str):
        make, count = _from_path(source or config.env_settings.env_path, context)
    else:
        raise UserError(
            f"env is {reprlib.repr(source)}. It must be a name as for --env, {_AN_ENV}, or a function that makes one."
        )
    contexts = [context.for_instance(number) for number in range(count)]
    only_name = next(iter(config.behaviors)) if len(config.behaviors) == 1 else None

    def rename(env: Env, name: str) -> str:
        return only_name if only_name is not None and env.takes_config_name else name

    return EnvPool(make, contexts, rename, is_borrowed=kind is not None)


def _from_path(env_path: str | None, context: EnvContext) -> tuple[Make, int]:
    prefix, target = split_prefix(env_path)
    if env_path == FROM_FACTORY:
        raise UserError(
            "This run's env came from a Python factory or object. Pass that as env again, or name one with --env."
        )
    adapter = registry.load("envs", prefix)
    if prefix in _NAMED_KINDS:  # for a plugin's env, it is unknown which settings it ignores
        _warn_of_unused(context, _NAMED_KINDS[prefix], "name")
    return lambda each: adapter(target, each), adapter.instance_count(context.settings)


def _from_object(env: Any, kind: Kind, context: EnvContext) -> tuple[Make, int]:
    if unused := unused_names(context, kind, "object"):
        raise UserError(
            f"An env object is used as it is, so these would have no effect: {', '.join(unused)}. "
            "Leave them out, or pass a name or a function that makes the env."
        )
    return lambda each: _adapt(env, kind, each), 1


def _from_factory(factory: Callable[[], Any], context: EnvContext) -> tuple[Make, int]:
    """Call the factory once to learn its kind of env. That env becomes the first instance."""
    made = [factory()]
    if not (kind := _kind_of(made[0])):
        raise UserError(f"The env factory returned {made[0]!r}. It must return {_AN_ENV}.")
    _warn_of_unused(context, kind, "factory")

    def next_env() -> Any:
        return made.pop() if made else factory()

    if kind != "gym":
        return lambda each: _adapt(next_env(), kind, each), context.settings.num_envs
    adapter = registry.load("envs", "gym")
    if context.settings.subprocesses:
        made.pop().close()
    return lambda each: adapter(next_env, each), adapter.instance_count(context.settings)


def _adapt(env: Any, kind: Kind, context: EnvContext) -> Env:
    if kind == "rltrain":
        return env
    if kind == "mlagents":
        from rltrain.envs.unity.base_env import BaseEnvAdapter

        return BaseEnvAdapter(env, context)
    return registry.load("envs", "gym" if kind == "vector" else kind)(env, context)


def _warn_of_unused(context: EnvContext, kind: Kind, origin: Origin) -> None:
    if context.index == 0 and (unused := unused_names(context, kind, origin)):
        log.warning("These have no effect on this env: %s.", ", ".join(unused))


def _kind_of(value: object) -> Kind | None:
    """Return the kind of an env object, or None. No library is imported for this check."""
    for (module, class_name), kind in _KINDS.items():
        if isinstance(value, getattr(sys.modules.get(module), class_name, ())):
            return kind
    return None
