"""The public functions that open a Unity scene: `unity_env`, `unity_vector_env` and `unity_parallel_env`."""

import contextlib
import os
import secrets
from collections.abc import Iterator, Mapping
from numbers import Integral
from pathlib import Path
from typing import TYPE_CHECKING, Any

import attrs

from rltrain.config.loading import load_config, override
from rltrain.config.settings import EngineSettings
from rltrain.envs.base import EnvContext, per_player
from rltrain.envs.for_libraries.game import PARAMETERS, Game
from rltrain.envs.for_libraries.gym_envs import UnityGymEnv, UnityVectorEnv
from rltrain.errors import UserError, did_you_mean, show_messages

if TYPE_CHECKING:
    from rltrain.envs.for_libraries.parallel_env import UnityParallelEnv

MAX_AGENTS = 10_000

_ENV_KEYS = ("num_envs", "num_areas", "seed", "env_args", "timeout_wait", "float_image_order")
_SERVER_KEYS = ("attach", "base_port", "editor_port", "bind_address")
_SECTIONS = {
    **dict.fromkeys([*_ENV_KEYS, *_SERVER_KEYS], "env_settings"),
    **dict.fromkeys(attrs.fields_dict(EngineSettings), "engine_settings"),
}


def unity_env(build: str | Path | None = None, *, behavior: str | None = None, **settings: Any) -> UnityGymEnv:
    """Open a Unity scene that has one agent as a Gymnasium `Env`.

    `build` is the path of a build; without it, this waits for the Editor. `behavior` picks one of several behaviors.
    `settings` takes the Unity keys of `env_settings` and `engine_settings`, such as `seed`, `env_args` and
    `no_graphics`. It also takes `environment_parameters`, as in a config, and `side_channels`, as for `train`.
    """
    with _connected(build, settings, takes_several=False) as [game]:
        return UnityGymEnv(game, behavior)


def unity_vector_env(
    build: str | Path | None = None, *, behavior: str | None = None, **settings: Any
) -> UnityVectorEnv:
    """Open a Unity scene as a Gymnasium `VectorEnv`, with a sub-environment for each agent.

    The arguments are those of `unity_env`. `num_envs` starts several players, and the result has the agents of all.
    Call the result's `for_sb3()` to get a Stable-Baselines3 `VecEnv`.
    """
    with _connected(build, settings, takes_several=True) as games:
        return UnityVectorEnv(games, behavior)


def unity_parallel_env(
    build: str | Path | None = None, *, max_agents: Mapping[str, int] | None = None, **settings: Any
) -> "UnityParallelEnv":
    """Open a Unity scene, with all its behaviors, as a PettingZoo `ParallelEnv`.

    `build` and `settings` are as for `unity_env`. `max_agents` maps a behavior to the most agents that one team can
    have at once. It is needed only if more agents appear after the scene's first steps.
    """
    # Imported here, as it needs the `pettingzoo` extra.
    from rltrain.envs.for_libraries.parallel_env import UnityParallelEnv

    max_agents = {} if max_agents is None else max_agents
    if not (isinstance(max_agents, Mapping) and all(map(_is_a_count, max_agents.values()))):
        raise UserError(f"max_agents must map behaviors to numbers from 1 to {MAX_AGENTS:,}, not {max_agents!r}.")
    with _connected(build, settings, takes_several=False) as [game]:
        return UnityParallelEnv(game, max_agents)


def _is_a_count(value: Any) -> bool:
    return isinstance(value, Integral) and 1 <= int(value) <= MAX_AGENTS


@contextlib.contextmanager
def _connected(build: str | Path | None, settings: dict[str, Any], takes_several: bool) -> Iterator[list[Game]]:
    """Start the Unity builds in parallel, and close them if the `with` block raises."""
    show_messages()
    parameters = settings.pop(PARAMETERS, None)
    context = _context(settings)
    count = context.settings.num_envs
    if count > 1 and not takes_several:
        raise UserError("This kind of env is one player. Leave out num_envs, or use unity_vector_env.")
    path = None if build is None else os.fspath(build)
    games = [Game(path, context.for_instance(index)) for index in range(count)]
    with contextlib.ExitStack() as on_failure:
        for game in games:
            on_failure.callback(game.close)
            game.prepare(options={PARAMETERS: parameters})
        yield games
        on_failure.pop_all()


def _context(settings: dict[str, Any]) -> EnvContext:
    side_channels = settings.pop("side_channels", ())
    for key in settings.keys() - _SECTIONS.keys():
        hint = did_you_mean(key, [*_SECTIONS, PARAMETERS, "side_channels"])
        raise UserError(f"'{key}' is not a setting of this env. {hint}")
    overrides = [override(f"{_SECTIONS[key]}.{key}", value, key) for key, value in settings.items()]
    config = load_config({"stats_writers": []}, overrides)
    env = config.env_settings
    seed = env.seed if env.seed >= 0 else secrets.randbelow(2**31)
    return EnvContext(env, config.engine_settings, seed=seed, side_channels=per_player(side_channels, env.num_envs > 1))
