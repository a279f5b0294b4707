"""Makes a Gymnasium or PettingZoo env from what follows the prefix in `--env`."""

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
from rltrain.envs.user_code import callable_in, described, import_place, is_file, split_reference, wrapped
from rltrain.errors import UserError, did_you_mean, how_to_install


def make_gym(target: str, settings: EnvSettings, render: bool, seed: int = 0) -> Any:
    """Make one Gymnasium env or, with `settings.vectorized`, a native vector env. Only a vector env uses `seed`."""
    found = _find_gym(target, settings)
    if settings.vectorized:
        make = functools.partial(_native_vector, found) if isinstance(found, str) else _seeded(found, target, seed)
        make = functools.partial(make, num_envs=settings.num_envs)
    else:
        make = functools.partial(gymnasium.make, found) if isinstance(found, str) else found
    # The EnvPool library rejects an unknown game with an AssertionError.
    refusals = (TypeError, AssertionError) if settings.vectorized else (TypeError,)
    try:
        env = _call(make, target, settings, False, refusals)
        if not isinstance(env, gymnasium.Env | VectorEnv):
            raise UserError(
                f"'{target}' must make a Gymnasium env, but made {type(env).__name__}. Subclass gymnasium.Env or, "
                "for a PettingZoo env, write pettingzoo: in place of gym:."
            )
        if render and "rgb_array" in env.metadata.get("render_modes", ()):
            env.close()
            env = _call(make, target, settings, True, refusals)
    except (gymnasium.error.Error, ImportError) as error:
        raise UserError(f"Cannot make the Gymnasium env '{target}': {error}") from error
    if isinstance(env, VectorEnv) == settings.vectorized:
        return env
    env.close()
    if settings.vectorized:
        raise UserError(f"'{target}' makes one env, not a vector env. Remove env_settings.vectorized.")
    raise UserError(f"'{target}' makes a vector env. Set env_settings.vectorized, which gives it num_envs.")


def with_gym_wrappers(env: Any, settings: EnvSettings) -> Any:
    if isinstance(env, VectorEnv):
        return wrapped(env, settings, lambda outer: isinstance(outer, VectorEnv), "a vector env")
    return wrapped(env, settings, lambda outer: isinstance(outer, gymnasium.Env), "a Gymnasium env")


def make_pettingzoo(target: Any, settings: EnvSettings, render: bool) -> Any:
    """Make a PettingZoo env, unless `target` already is one, and apply the wrappers."""

    def is_env(env: Any) -> bool:
        return callable(getattr(env, "observation_space", None))

    try:
        env = _call(_find_pettingzoo(target, settings), target, settings, render) if isinstance(target, str) else target
    except (ImportError, AttributeError, ValueError) as error:
        raise UserError(f"Cannot load '{target}'. {described(error)}") from error
    if not is_env(env):
        raise UserError(f"'{target}' must make a PettingZoo env, but made {type(env).__name__}. Is it for gym:?")
    return wrapped(env, settings, is_env, "a PettingZoo env")


def _call(make: Callable[..., Any], target: str, settings: EnvSettings, render: bool, refusals: Any = TypeError) -> Any:
    """Make the env with `env_kwargs`. An exception of a type in `refusals` is reported as a wrong argument."""
    kwargs = for_call(settings.env_kwargs, "env_settings.env_kwargs.")
    if render:
        with contextlib.suppress(TypeError, AssertionError):  # envs reject a render mode with either error
            return make(**kwargs | {"render_mode": "rgb_array"})
    try:
        return make(**kwargs)
    except refusals as error:
        raise UserError(f"Cannot make '{target}'. Check env_settings.env_kwargs: {described(error)}") from error


def _find_gym(target: str, settings: EnvSettings) -> Any:
    """Return an id in Gymnasium's registry, or a class or function."""
    place, name = split_reference(target)
    if not place:
        return name
    module = import_place(place, settings.import_paths)
    if name and not name.isidentifier():
        return name
    registered = [spec for spec in gymnasium.registry.values() if spec.id.partition("-v")[0] == name]
    # As in `gymnasium.make`, an id that the module registered takes priority over its attribute of that name.
    if hasattr(module, name):
        others = [spec for spec in registered if not str(spec.entry_point).startswith("gymnasium.")]
        registered = [] if is_file(place) else others
    return name if registered else callable_in(module, name, place)


def _native_vector(env_id: str, **kwargs: Any) -> VectorEnv:
    if env_id in gymnasium.registry and not gymnasium.spec(env_id).vector_entry_point:
        raise UserError(f"'{env_id}' has no vector env of its own. Remove env_settings.vectorized.")
    return gymnasium.make_vec(env_id, vectorization_mode="vector_entry_point", **kwargs)


def _seeded(make: Callable[..., Any], target: str, seed: int) -> Callable[..., Any]:
    """Pass `seed` to a function that makes a vector env, if it takes one. A `seed` in `env_kwargs` overrides it."""
    parameters = inspect.signature(make).parameters
    if "num_envs" not in parameters and all(each.kind != each.VAR_KEYWORD for each in parameters.values()):
        raise UserError(f"Under env_settings.vectorized, '{target}' must take num_envs and make a vector env.")
    if "seed" not in parameters and not target.startswith("envpool:"):
        return make
    # The EnvPool library would otherwise warn at each seeded reset.
    warnings.filterwarnings("ignore", "EnvPool seeds are fixed")
    return functools.partial(make, seed=seed)


def _find_pettingzoo(target: str, settings: EnvSettings) -> Any:
    """Return the constructor for `place:NAME`, for a module or file, or for an id such as `classic/tictactoe-v3`."""
    try:
        import pettingzoo
    except ImportError as error:
        raise UserError(f"This env needs PettingZoo. {how_to_install('pettingzoo')}") from error
    place, name = split_reference(target)
    if place and name:
        return callable_in(import_place(place, settings.import_paths), name, place)
    if "/" in target and not place:
        kind = "parallel" if target in pettingzoo.parallel_registry else "aec"
        if target not in pettingzoo.aec_registry and kind == "aec":
            raise UserError(f"'{target}' is not registered. {did_you_mean(target, pettingzoo.aec_registry)}")
        return functools.partial(pettingzoo.make, kind, target)
    try:
        module = import_place(target, settings.import_paths)
        return getattr(module, "parallel_env", None) or callable_in(module, "env", target)
    except UserError as error:
        raise UserError(
            f"{error}\nName a module or file that has parallel_env() or env(), or add :NAME. "
            "A module's version suffix changes between releases."
        ) from error
