"""The Python API's `train` and `evaluate`."""

import logging
import os
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from rltrain.config import trust
from rltrain.config.loading import ConfigSource, Override, auto_override, load_config, override
from rltrain.envs.base import SideChannels
from rltrain.envs.opening import EnvSource, is_env_object, split_prefix, without_unused_settings
from rltrain.errors import UserError, show_messages
from rltrain.launch import launch
from rltrain.play import evaluation
from rltrain.play.evaluation import Score
from rltrain.report.stats import Callback
from rltrain.run.plan import resolve
from rltrain.tools.trained import TrainedRun

log = logging.getLogger(__name__)

_FOR_PLAYING = ("env_settings", "engine_settings", "torch_settings", "environment_parameters", "debug")
_EVENTS = [name for name in vars(Callback) if name.startswith("on_")]


def train(
    config: ConfigSource = None,
    env: EnvSource | Path = None,
    *,
    run_id: str | None = None,
    overrides: Mapping[str, Any] | None = None,
    side_channels: SideChannels = (),
    auto: bool = False,
    seed: int | None = None,
    force: bool = False,
    resume: bool = False,
    callbacks: Iterable[Callback] = (),
) -> Path:
    """Train, and return the run's folder.

    `config` is a YAML file's path, or the same data as a dict. `env` is what `--env` takes, a
    Gymnasium, PettingZoo or `mlagents_envs` environment, or a function that makes one. `overrides`
    maps dotted keys to values, like `--set`. `side_channels` is a list for one Unity player, or a
    function from each player's index to its list. `auto` is `--auto`: it chooses the trainer and its settings.
    `seed`, `force` and `resume` are the flags of those names. `callbacks` watch the run, and can stop it.
    """
    show_messages()
    if not isinstance(config, str | os.PathLike | Mapping | None):
        raise UserError(f"config must be a YAML file's path or a dict, not {config!r}. An environment goes in env=.")
    given = [auto_override()] * auto + _overrides(env, overrides or {})
    if run_id is not None:
        given.append(override("checkpoint_settings.run_id", run_id, "run_id"))
    if seed is not None:
        given.append(override("env_settings.seed", seed, "seed"))
    if force:
        given.append(override("checkpoint_settings.force", force, "force"))
    if resume:  # like --resume, this also clears the config's initialize_from
        given.append(override("checkpoint_settings.resume", resume, "resume"))
        given.append(override("checkpoint_settings.initialize_from", None, "resume"))
    loaded = load_config(config, given)
    if isinstance(config, str | os.PathLike) and trust.was_pulled(Path(config).parent):
        trust.require_if_stored(config, [*dict(given), *[trust.ENV_PATH] * (env is not None)])
    if side_channels and (is_env_object(env) or split_prefix(loaded.env_settings.env_path)[0] in ("gym", "pettingzoo")):
        raise UserError("side_channels reach only a Unity build or the Editor. Leave them out.")
    return launch(resolve(loaded, given, _unnamed(env), side_channels, from_python=True, callbacks=_checked(callbacks)))


def evaluate(
    run_dir: str | Path,
    env: EnvSource | Path = None,
    *,
    episodes: int = 100,
    checkpoint: str | int | None = None,
    deterministic: bool | None = None,
    overrides: Mapping[str, Any] | None = None,
) -> dict[str, Score]:
    """Play a run's models, and return each behavior's `Score`.

    `env` and `overrides` are as for `train`; without them, it is the run's own environment.
    `checkpoint` is "latest", "best" or a step. The default is the checkpoint behind `<Behavior>.onnx`. Unless
    `deterministic` is given, a Unity model samples its actions, as in the game, and any other takes the likeliest.
    """
    show_messages()
    if episodes < 1:
        raise UserError(f"The number of episodes must be 1 or more, not {episodes}.")
    overrides = overrides or {}
    if idle := [key for key in overrides if not key.startswith(_FOR_PLAYING)]:
        log.warning("These overrides have no effect on an evaluation: %s.", ", ".join(idle))
    run = TrainedRun.open(Path(run_dir), None if checkpoint is None else str(checkpoint))
    config = run.config(_overrides(env, overrides), has_env=env is not None)
    if not any(key.startswith("env_settings") for key in overrides):
        config = without_unused_settings(config, env)
    with run.playback(config, _unnamed(env), deterministic) as playback:
        return evaluation.evaluate(playback, episodes)


def _checked(callbacks: Iterable[Callback]) -> tuple[Callback, ...]:
    if not isinstance(callbacks, Iterable):
        raise UserError(f"callbacks must be a list, not {callbacks!r}. Put it in brackets.")
    callbacks = tuple(callbacks)
    for callback in callbacks:
        if not isinstance(callback, Callback):
            raise UserError(f"{callback!r} is no callback. Subclass rltrain.Callback, and pass an instance of that.")
        kind = type(callback)
        for name in dir(kind):
            if name.startswith(("on_", "_on_")) and name not in _EVENTS:
                log.warning("rltrain never calls %s.%s. It calls %s.", kind.__name__, name, ", ".join(_EVENTS))
    return callbacks


def _overrides(env: EnvSource | Path, values: Mapping[str, Any]) -> list[Override]:
    named = [override("env_settings.env_path", env, "env")] if isinstance(env, str | Path) else []
    return named + [override(path, value, "overrides") for path, value in values.items()]


def _unnamed(env: EnvSource | Path) -> EnvSource:
    """Return `env` if it is a factory or an env object. A name or a path goes into the config instead."""
    return None if isinstance(env, str | Path) else env
