"""`train` and `evaluate`, for Python programs."""

import logging
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from rltrain.config.loading import ConfigSource, Override, auto_override, load_config, override
from rltrain.envs.opening import EnvSource, is_env_object, split_prefix, without_unused_settings
from rltrain.errors import UserError, show_messages
from rltrain.launch import launch
from rltrain.play import evaluation
from rltrain.play.evaluation import Score
from rltrain.run.plan import SideChannels, resolve
from rltrain.tools.trained import TrainedRun

log = logging.getLogger(__name__)

_FOR_PLAYING = ("env_settings", "engine_settings", "torch_settings", "environment_parameters", "debug")


def train(
    config: ConfigSource = None,
    env: EnvSource | Path = None,
    *,
    run_id: str | None = None,
    overrides: Mapping[str, Any] | None = None,
    side_channels: SideChannels = (),
    auto: bool = False,
) -> Path:
    """Train, and return the run's folder.

    `config` is a YAML file's path, or the same data as a dict. `env` is what `--env` takes, a
    Gymnasium, PettingZoo or `mlagents_envs` environment, or a function that makes one. `overrides`
    maps dotted keys to values, like `--set`. `side_channels` is a list for one Unity player, or a
    function from each player's index to its list. `auto` is `--auto`: it chooses the trainer and its settings.
    """
    show_messages()
    if not isinstance(config, str | os.PathLike | Mapping | None):
        raise UserError(f"config must be a YAML file's path or a dict, not {config!r}. An environment goes in env=.")
    named = {} if run_id is None else {"checkpoint_settings.run_id": run_id}
    given = [auto_override()] * auto + _overrides(env, {**(overrides or {}), **named})
    loaded = load_config(config, given)
    if side_channels and (is_env_object(env) or split_prefix(loaded.env_settings.env_path)[0] in ("gym", "pettingzoo")):
        raise UserError("side_channels reach only a Unity build or the Editor. Leave them out.")
    return launch(resolve(loaded, given, _unnamed(env), side_channels, from_python=True))


def evaluate(
    run_dir: str | Path,
    env: EnvSource | Path = None,
    *,
    episodes: int = 100,
    checkpoint: str | int = "latest",
    deterministic: bool = True,
    overrides: Mapping[str, Any] | None = None,
) -> dict[str, Score]:
    """Play a run's models, and return each behavior's `Score`.

    `env` and `overrides` are as for `train`; without them, it is the run's own environment.
    `checkpoint` is "latest", "best" or a step.
    """
    show_messages()
    if episodes < 1:
        raise UserError(f"The number of episodes must be 1 or more, not {episodes}.")
    overrides = overrides or {}
    if idle := [key for key in overrides if not key.startswith(_FOR_PLAYING)]:
        log.warning("These overrides have no effect on an evaluation: %s.", ", ".join(idle))
    run = TrainedRun.open(Path(run_dir), str(checkpoint))
    config = run.config(_overrides(env, overrides), has_env=env is not None)
    if not any(key.startswith("env_settings") for key in overrides):
        config = without_unused_settings(config, env)
    with run.playback(config, _unnamed(env), deterministic) as playback:
        return evaluation.evaluate(playback, episodes)


def _overrides(env: EnvSource | Path, values: Mapping[str, Any]) -> list[Override]:
    named = [override("env_settings.env_path", env, "env")] if isinstance(env, str | Path) else []
    return named + [override(path, value, "overrides") for path, value in values.items()]


def _unnamed(env: EnvSource | Path) -> EnvSource:
    """A factory or an env object. A name goes into the config instead."""
    return None if isinstance(env, str | Path) else env
