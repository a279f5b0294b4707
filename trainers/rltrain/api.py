"""`train` and `evaluate`: they choose the parts that a config calls for, and wire them together."""

from __future__ import annotations

import contextlib
import logging
import os
import secrets
import threading
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

import attrs

from rltrain.cluster import ranks, sources
from rltrain.config.fields import FilePath
from rltrain.config.loading import ConfigSource, Override, load_config, override
from rltrain.config.settings import Config
from rltrain.envs.base import EnvContext
from rltrain.envs.opening import FROM_FACTORY, EnvSource, is_env_object, split_prefix, without_unused_settings
from rltrain.errors import UserError
from rltrain.run import evaluation, hardware, inference, restoring
from rltrain.run.display import say
from rltrain.run.evaluation import Score
from rltrain.run.folder import RunFolder
from rltrain.run.interrupts import stop_on_signals
from rltrain.run.messages import show_messages
from rltrain.run.orchestrator import Orchestrator
from rltrain.run.periodic import Examiner
from rltrain.run.saving import Saver
from rltrain.run.trained import TrainedRun, seeded

log = logging.getLogger(__name__)

_FOR_PLAYING = ("env_settings", "engine_settings", "torch_settings", "environment_parameters", "debug")
PerPlayer = Callable[[int], Sequence[Any]]
SideChannels = Sequence[Any] | PerPlayer


def train(
    config: ConfigSource = None,
    env: EnvSource | Path = None,
    *,
    run_id: str | None = None,
    overrides: Mapping[str, Any] | None = None,
    side_channels: SideChannels = (),
) -> Path:
    """Train, and return the run's folder.

    `config` is a YAML file's path, or the same data as a dict. `env` is what `--env` takes, a
    Gymnasium, PettingZoo or `mlagents_envs` environment, or a function that makes one. `overrides` maps
    dotted keys to values, like `--set`. `side_channels` is a list for one Unity player, or a
    function from each player's index to its list.
    """
    show_messages()
    named = {"checkpoint_settings.run_id": run_id} if run_id is not None else {}
    if not isinstance(config, str | os.PathLike | Mapping | None):
        raise UserError(f"config must be a YAML file's path or a dict, not {config!r}. An environment goes in env=.")
    given = list(_overrides(env, {**(overrides or {}), **named}))
    loaded, factory = load_config(config, given), _unnamed(env)
    if side_channels and (is_env_object(env) or split_prefix(loaded.env_settings.env_path)[0] in ("gym", "pettingzoo")):
        raise UserError("side_channels reach only a Unity build or the Editor. Leave them out.")
    # Another process would get only copies of the caller's objects, and none of the envs that it has registered.
    in_process = factory is not None or bool(side_channels) or split_prefix(loaded.env_settings.env_path)[0] != "unity"
    return run_training(loaded, factory, side_channels, in_process, given)


def evaluate(
    run_dir: str | Path,
    env: EnvSource | Path = None,
    *,
    episodes: int = 100,
    checkpoint: str | int = "latest",
    deterministic: bool = True,
    overrides: Mapping[str, Any] | None = None,
) -> dict[str, Score]:
    """Each behavior's `mean`, `std`, `ci95` and `episodes`. `checkpoint` is "latest", "best" or a step."""
    show_messages()
    run = TrainedRun(Path(run_dir), str(checkpoint))
    factory = _unnamed(env)
    config = run.config(_overrides(env, overrides or {}), has_env=factory is not None)
    if not any(key.startswith("env_settings") for key in overrides or {}):
        config = without_unused_settings(config, factory)
    if idle := [key for key in overrides or {} if not key.startswith(_FOR_PLAYING)]:
        log.warning("These overrides have no effect on an evaluation: %s.", ", ".join(idle))
    return run_evaluation(run, config, factory, episodes, deterministic)


def run_evaluation(
    run: TrainedRun, config: Config, factory: EnvSource, episodes: int, deterministic: bool, onnx: bool = False
) -> dict[str, Score]:
    if episodes < 1:
        raise UserError(f"The number of episodes must be 1 or more, not {episodes}.")
    with run.playing(config, factory, deterministic, onnx=onnx) as (collector, orders):
        return evaluation.evaluate(collector, orders, episodes)


def run_training(
    config: Config,
    factory: EnvSource = None,
    side_channels: SideChannels = (),
    in_process: bool = False,
    overrides: Sequence[Override] = (),
) -> Path:
    show_messages(config.debug)
    config, stop = _settled(config, factory), threading.Event()
    given = {path.rpartition(".")[2] for path, value in overrides if value}
    if config.checkpoint_settings.initialize_from and "initialize_from" in given and "init_path" not in given:
        config = restoring.without_outranked_init_paths(config)
    if is_env_object(factory) and (
        config.cluster_settings.worker_count
        or config.evaluation.every_steps
        or config.evaluation.gif_every_steps
        or sources.all_trainers(config, "asynchronous", True)
    ):
        raise UserError(
            "Workers and periodic evaluations need environments of their own. Pass a function that makes one."
        )
    folder, channels = RunFolder(config.checkpoint_settings.run_dir), _per_player(side_channels, config)
    under_torchrun = ranks.are_launched()
    sources.check_mode(config, under_torchrun)
    with stop_on_signals(stop), hardware.tuned_for_small_networks(), contextlib.ExitStack() as stack:
        peers = stack.enter_context(ranks.joined()) if under_torchrun else None
        config = peers.agree_on(config) if peers else config
        stack.enter_context(seeded(config.env_settings.seed))
        leads = not (peers and peers.index)
        if leads:
            _check_folder(config, folder)
        if config.checkpoint_settings.inference:
            inference.watch(config, factory, stop, side_channels=channels)
            return folder.path
        if leads:
            stack.enter_context(folder.claimed())
            _check_folder(config, folder)  # another run may have come and gone meanwhile
        run = Orchestrator(config, folder, stop, peers)
        if not run.roster.is_done():
            _orchestrate(run, factory, channels, peers, in_process)
        elif leads:
            _refresh_models(run)
    return folder.path


def _refresh_models(run: Orchestrator) -> None:
    for name, saved in run.roster.saved.items():
        saver = Saver(name, run.records.folder, saved.config)
        saver.resume(saved, is_rollback=run.config.checkpoint_settings.checkpoint != "latest")
        shipped = f" Its model is {saver.model}." * saver.has_model
        log.warning(
            "'%s' is already at step %s, so there is nothing to train. To go on, raise max_steps.%s",
            *(name, f"{saved.step:,}", shipped),
        )


def _unnamed(env: EnvSource | Path) -> EnvSource:
    """A factory or an env object. A name goes into the config instead."""
    return None if isinstance(env, str | Path) else env


def _orchestrate(
    run: Orchestrator, factory: EnvSource, side_channels: PerPlayer, peers: ranks.Ranks | None, in_process: bool
) -> None:
    config, folder = run.config, run.records.folder
    steps_so_far = sum(saved.step for saved in run.roster.saved.values())
    context = EnvContext(
        config.env_settings,
        config.engine_settings,
        seed=(config.env_settings.seed + steps_so_far) % 2**31,  # a resumed run must not replay its first episodes
        log_dir=folder.logs.absolute(),
        render=config.dashboard_port is not None,
        debug=config.debug,
        side_channels=side_channels,
        stop=run.stop,
    )
    with contextlib.ExitStack() as stack:
        if run.leads:
            collectors = peers.count if peers else config.cluster_settings.worker_count or 1
            players = collectors * config.env_settings.num_envs
            _add_watchers(run, factory, lambda index: side_channels(players + index), stack)
            folder.set_logs_aside()
        if peers:
            peers.gather(None)  # no player starts before rank 0 has the folder ready
            context = context.for_instance(peers.index * config.env_settings.num_envs)
        source = stack.enter_context(contextlib.closing(sources.open_source(run, factory, context, in_process)))
        if peers:
            source = stack.enter_context(ranks.JoinedSources(source, peers, run.behaviors, context.seed))
        run.run(source)


def _add_watchers(run: Orchestrator, factory: EnvSource, side_channels: PerPlayer, stack: contextlib.ExitStack) -> None:
    examiner = Examiner(run, factory, side_channels)
    run.watchers.append(stack.enter_context(contextlib.closing(examiner)))
    if (port := run.config.dashboard_port) is not None:
        from rltrain.dashboard.server import Board, serving

        run.watchers.append(board := Board(run, examiner))
        say(f"Dashboard: {stack.enter_context(serving(board, port))}")


def _overrides(env: EnvSource | Path, values: Mapping[str, Any]) -> Iterable[Override]:
    if isinstance(env, str | Path):
        yield override("env_settings.env_path", env, "env")
    for path, value in values.items():
        yield override(path, value, "overrides")


def _settled(config: Config, factory: EnvSource) -> Config:
    """With all that was left open decided, so that the saved configuration repeats the run."""
    env, saving = config.env_settings, config.checkpoint_settings
    if env.seed < 0:
        env = attrs.evolve(env, seed=secrets.randbelow(10_000))
    adapter, target = split_prefix(env.env_path)
    if factory is not None:
        env = attrs.evolve(env, env_path=FilePath(FROM_FACTORY))
    elif adapter == "unity" and target and not env.attach and not sources.all_trainers(config, "needs_env", False):
        from rltrain.envs.unity.player import find_build

        # On Ray, the build may be on the workers' nodes alone.
        with contextlib.suppress(UserError) if config.cluster_settings.ray else contextlib.nullcontext():
            env = attrs.evolve(env, env_path=FilePath(find_build(target).as_posix()))
    resume = saving.resume or saving.load_model or (saving.inference and not saving.initialize_from)
    if resume and saving.initialize_from:
        log.warning("Both resume and initialize_from are set. The run is resumed.")
    saving = attrs.evolve(saving, resume=resume, initialize_from=None if resume else saving.initialize_from)
    if not config.behavior_configs:
        raise UserError("The config names no behavior. Add a 'behaviors:' section, or 'default_settings:'.")
    return attrs.evolve(config, env_settings=env, checkpoint_settings=saving)


def _check_folder(config: Config, folder: RunFolder) -> None:
    settings = config.checkpoint_settings
    if settings.resume and not folder.holds_a_run():
        raise UserError(f"There is no run to resume in {folder.path}. Check --run-id and --results-dir.")
    if folder.holds_a_run() and not (settings.resume or settings.force or settings.inference):
        raise UserError(
            f"{folder.path} already holds a run. Continue it with --resume, replace it with --force, "
            "or choose another --run-id."
        )
    if settings.initialize_from:
        source = restoring.run_to_start_from(settings)
        if source.path.resolve() == folder.path.resolve() and not settings.inference:
            raise UserError("--initialize-from names the run itself. Use --resume, or another --run-id.")


def _per_player(side_channels: SideChannels, config: Config) -> PerPlayer:
    if callable(side_channels):
        return side_channels
    if side_channels and (config.env_settings.num_envs > 1 or config.cluster_settings.worker_count):
        raise UserError("A side channel serves one player. For several, pass a function from index to channels.")
    return lambda index: side_channels if index == 0 else ()
