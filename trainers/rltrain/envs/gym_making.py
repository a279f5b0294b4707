"""From what follows `gym:` to a Gymnasium env, or to a native vector env."""

import contextlib
import functools
import inspect
import warnings
from collections.abc import Callable
from typing import Any

import gymnasium
from gymnasium.vector import VectorEnv

from rltrain.config.arguments import for_call
from rltrain.config.settings import EnvSettings
from rltrain.envs import imports, wrapping
from rltrain.errors import UserError


def make_one(target: str, settings: EnvSettings, render: bool) -> gymnasium.Env:
    found = _find(target, settings)
    make = functools.partial(gymnasium.make, found) if isinstance(found, str) else found
    env = _call(make, target, settings, render)
    if isinstance(env, VectorEnv):
        env.close()
        raise UserError(f"'{target}' makes a vector env. Set env_settings.vectorized, which gives it num_envs.")
    return env


def make_vector(target: str, settings: EnvSettings, render: bool, seed: int) -> VectorEnv:
    """`seed` is for one that takes it when it is made, and not at a reset."""
    found = _find(target, settings)
    make = functools.partial(_native_vector, found) if isinstance(found, str) else _seeded(found, target, seed)
    try:
        env = _call(lambda **kwargs: make(num_envs=settings.num_envs, **kwargs), target, settings, render)
    except AssertionError as error:  # how EnvPool and ALE refuse a game's name
        raise _bad_arguments(target, error) from error
    if not isinstance(env, VectorEnv):
        env.close()
        raise UserError(f"'{target}' makes one env, not a vector env. Remove env_settings.vectorized.")
    return env


def with_wrappers(env: Any, settings: EnvSettings) -> Any:
    if isinstance(env, VectorEnv):
        return wrapping.wrapped(env, settings, lambda outer: isinstance(outer, VectorEnv), "a vector env")
    return wrapping.wrapped(env, settings, lambda outer: isinstance(outer, gymnasium.Env), "a Gymnasium env")


def _find(target: str, settings: EnvSettings) -> str | Callable[..., Any]:
    """An id in Gymnasium's registry, or a class or function."""
    place, name = imports.split_reference(target)
    if not place:
        return name
    module = imports.import_place(place, settings.import_paths)
    if name and not name.isidentifier():
        return name
    registered = [spec for spec in gymnasium.registry.values() if spec.id.partition("-v")[0] == name]
    if hasattr(module, name):  # then only a module's own id goes first, as it does in `gymnasium.make`
        others = [spec for spec in registered if not str(spec.entry_point).startswith("gymnasium.")]
        registered = [] if imports.is_file(place) else others
    return name if registered else imports.callable_in(module, name, place)


def _call(make: Callable[..., Any], target: str, settings: EnvSettings, render: bool) -> Any:
    def made(**more: Any) -> Any:
        env = make(**for_call(settings.env_kwargs, "env_settings.env_kwargs.") | more)
        if not isinstance(env, gymnasium.Env | VectorEnv):
            raise UserError(
                f"'{target}' must make a Gymnasium env, but made {type(env).__name__}. Subclass gymnasium.Env or, "
                "for a PettingZoo env, write pettingzoo: in place of gym:."
            )
        return env

    try:
        if render:
            with contextlib.closing(made()) as trial:
                can_draw = "rgb_array" in trial.metadata.get("render_modes", ())
            if can_draw:
                with contextlib.suppress(TypeError):  # a factory need not take it
                    return made(render_mode="rgb_array")
        return made()
    except (gymnasium.error.Error, ImportError) as error:
        raise UserError(f"Cannot make the Gymnasium env '{target}': {error}") from error
    except TypeError as error:
        raise _bad_arguments(target, error) from error


def _bad_arguments(target: str, error: Exception) -> UserError:
    return UserError(f"Cannot make '{target}'. Check env_settings.env_kwargs: {wrapping.described(error)}")


def _native_vector(env_id: str, **kwargs: Any) -> VectorEnv:
    if env_id in gymnasium.registry and not gymnasium.spec(env_id).vector_entry_point:
        raise UserError(f"'{env_id}' has no vector env of its own. Remove env_settings.vectorized.")
    return gymnasium.make_vec(env_id, vectorization_mode="vector_entry_point", **kwargs)


def _seeded(make: Callable[..., Any], target: str, seed: int) -> Callable[..., Any]:
    """A `seed` in `env_kwargs` outranks this one."""
    parameters = inspect.signature(make).parameters
    if "num_envs" not in parameters and all(each.kind != each.VAR_KEYWORD for each in parameters.values()):
        raise UserError(f"Under env_settings.vectorized, '{target}' must take num_envs and make a vector env.")
    if "seed" not in parameters and not target.startswith("envpool:"):
        return make
    warnings.filterwarnings("ignore", "EnvPool seeds are fixed")  # which it says at a seeded reset
    return functools.partial(make, seed=seed)
