"""From `--env`, or a Python factory, to a running `EnvPool`."""

import re
import sys
from collections.abc import Callable
from typing import Any

from rltrain import registry
from rltrain.config.settings import Config
from rltrain.envs.base import Env, EnvContext
from rltrain.envs.pool import EnvPool
from rltrain.errors import UserError

EnvSource = str | Callable[[], Any] | None
FROM_FACTORY = "python:"  # the env_path that is saved for a run whose env has no name


def split_prefix(env_path: str | None) -> tuple[str, str | None]:
    """The adapter's name and its target. One letter before a colon is a Windows drive."""
    match = re.match(r"(\w{2,}):(.*)", env_path or "")
    return (match[1].lower(), match[2]) if match else ("unity", env_path)


def open_envs(config: Config, source: EnvSource, context: EnvContext) -> EnvPool:
    """Without a `source`, the config's. `context` is the first instance's, and the others count up from it."""
    source = source or config.env_settings.env_path
    make, count = _from_factory(source, context) if callable(source) else _from_path(source, context)
    contexts = [context.for_instance(number) for number in range(count)]
    only_name = next(iter(config.behaviors)) if len(config.behaviors) == 1 else None

    def rename(env: Env, name: str) -> str:
        return only_name if only_name is not None and env.takes_config_name else name

    return EnvPool(make, contexts, rename)


def _from_path(env_path: str | None, context: EnvContext) -> tuple[Callable[[EnvContext], Env], int]:
    prefix, target = split_prefix(env_path)
    if env_path == FROM_FACTORY:
        raise UserError("This run's env came from a Python factory. Pass that as env again, or name one with --env.")
    adapter = registry.load("envs", prefix)
    return lambda each: adapter(target, each), adapter.instance_count(context.settings)


def _from_factory(factory: Callable[[], Any], context: EnvContext) -> tuple[Callable[[EnvContext], Env], int]:
    """The first env that the factory makes tells its kind, and is then put to use."""
    made = [factory()]
    first, count = made[0], context.settings.num_envs

    def next_env() -> Any:
        return made.pop() if made else factory()

    if isinstance(first, Env):
        return lambda _: next_env(), count
    if _is_instance(first, "gymnasium.vector", "VectorEnv"):
        return lambda each: registry.load("envs", "gym")(next_env(), each), count
    if _is_instance(first, "gymnasium", "Env"):
        adapter = registry.load("envs", "gym")
        if context.settings.subprocesses:
            made.pop().close()
        return lambda each: adapter(next_env, each), adapter.instance_count(context.settings)
    if _is_instance(first, "pettingzoo", "AECEnv") or _is_instance(first, "pettingzoo", "ParallelEnv"):
        return lambda each: registry.load("envs", "pettingzoo")(next_env(), each), count
    if _is_instance(first, "mlagents_envs.base_env", "BaseEnv"):
        from rltrain.envs.unity.base_env import BaseEnvAdapter

        return lambda each: BaseEnvAdapter(next_env(), each), count
    raise UserError(f"The env factory returned {first!r}. It must return a Gymnasium, PettingZoo or mlagents_envs env.")


def _is_instance(value: object, module: str, class_name: str) -> bool:
    """Imports nothing: if the module is not loaded, `value` cannot be of its class."""
    return isinstance(value, getattr(sys.modules.get(module), class_name, ()))
