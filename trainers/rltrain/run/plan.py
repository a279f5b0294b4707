"""Resolves the flags, the YAML and the stored run into one immutable plan."""

import logging
import secrets
from collections.abc import Sequence
from pathlib import Path
from typing import Literal

import attrs

from rltrain import registry
from rltrain.config.auto_settings import AUTO
from rltrain.config.fields import FilePath
from rltrain.config.loading import Override
from rltrain.config.settings import LOCAL_RAY, CheckpointSettings, Config, EnvSettings
from rltrain.envs.base import PerPlayer, SideChannels, no_side_channels, per_player
from rltrain.envs.opening import FROM_FACTORY, EnvSource, is_env_object, split_prefix, with_absolute_paths
from rltrain.envs.unity.player import find_build
from rltrain.errors import UserError
from rltrain.play.messages import MakeFixed
from rltrain.play.playback import can_start_envs
from rltrain.report.stats import Callback
from rltrain.store.checkpoint import SHIPPED
from rltrain.store.folder import RunFolder
from rltrain.store.loader import without_outranked_init_paths
from rltrain.workers import process_group

log = logging.getLogger(__name__)

Sampling = Literal["local", "thread", "processes", "ray", "asynchronous", "offline"]


@attrs.frozen
class RunPlan:
    """All that a run needs to start. `config` has a fixed seed and absolute paths, so that it repeats the run."""

    config: Config
    env: EnvSource  # a factory or an object, or None for the one that the config names
    side_channels: PerPlayer
    sampling: Sampling
    has_ranks: bool  # whether the run was started by torchrun
    callbacks: tuple[Callback, ...] = ()
    loads_shipped: bool = False  # load the checkpoint of the exported model, as the user has named none
    make_fixed: MakeFixed | None = None  # set by `launch`, which reads the fixed models

    @property
    def config_for_loading(self) -> Config:
        """The config, with `checkpoint` set to the one to load. This version is not saved with the run."""
        if not self.loads_shipped:
            return self.config
        settings = attrs.evolve(self.config.checkpoint_settings, checkpoint=SHIPPED)
        return attrs.evolve(self.config, checkpoint_settings=settings)

    @property
    def can_start_more_envs(self) -> bool:
        """Whether evaluations and matches may start environments that the user has not asked for.

        A user's function may return the same env each time, so it is called again only if the run needs several envs
        anyway. A caller's side channels may set up the game, and an extra player would lack them.
        """
        config = self.config
        is_elsewhere = self.sampling in ("processes", "ray", "asynchronous")
        makes_several = config.env_settings.num_envs > 1 or config.evaluation.every_steps or is_elsewhere
        if self.env is not None and (is_env_object(self.env) or not makes_several):
            return False
        return can_start_envs(config.env_settings) and self.side_channels is no_side_channels


def resolve(
    config: Config,
    overrides: Sequence[Override] = (),
    env: EnvSource = None,
    side_channels: SideChannels = (),
    from_python: bool = False,
    callbacks: tuple[Callback, ...] = (),
) -> RunPlan:
    """Make the plan. `overrides` are already applied to `config`, and show what the user gave in this command."""
    if not config.behavior_configs:
        raise UserError("The config names no behavior. Add a 'behaviors:' section, or 'default_settings:'.")
    # A Python caller's objects must stay in this process, as another process would get only copies.
    holds_objects = env is not None or bool(side_channels) or split_prefix(config.env_settings.env_path)[0] != "unity"
    sampling = _sampling(config, stays_here=from_python and holds_objects)
    config = attrs.evolve(
        config,
        fixed_models={name: _absolute(path) for name, path in config.fixed_models.items()},
        env_settings=_resolved_env(config.env_settings, env, sampling),
        checkpoint_settings=_resolved_start(config.checkpoint_settings),
    )
    given = {path.rpartition(".")[2] for path, value in overrides if value}
    if config.checkpoint_settings.initialize_from and "initialize_from" in given and "init_path" not in given:
        config = without_outranked_init_paths(config)
    has_several_players = config.env_settings.num_envs > 1 or config.cluster_settings.worker_count > 0
    channels = per_player(side_channels, has_several_players)
    start = config.checkpoint_settings
    loads_shipped = start.checkpoint == "latest" and "checkpoint" not in given and (start.inference or not start.resume)
    plan = RunPlan(config, env, channels, sampling, process_group.are_launched(), callbacks, loads_shipped)
    _refuse_conflicts(plan)
    if not start.inference:
        _refuse_fixed_conflicts(config)
    return plan


def _absolute(path: str) -> FilePath:
    return FilePath(Path(path).expanduser().absolute().as_posix())


def _sampling(config: Config, stays_here: bool) -> Sampling:
    if _all_trainers(config, "asynchronous", True):
        return "asynchronous"
    if _all_trainers(config, "needs_env", False):
        return "offline"
    if config.cluster_settings.ray:
        return "ray"
    if config.cluster_settings.workers or (config.is_threaded and not stays_here):
        return "processes"
    return "thread" if config.is_threaded else "local"


def _all_trainers(config: Config, trait: str, value: bool) -> bool:
    """Whether every trainer class has the attribute `trait` set to `value`.

    Raises UserError if only some have, as one run cannot mix such trainers.
    """
    kinds = {each.trainer_type for each in config.behaviors.values() or config.behavior_configs}
    special = {kind for kind in kinds if kind != AUTO and getattr(registry.load("trainers", kind), trait) == value}
    if special and special != kinds:
        raise UserError(f"{sorted(special)} cannot share a run with {sorted(kinds - special)}. Train them apart.")
    return bool(special)


def _resolved_env(settings: EnvSettings, env: EnvSource, sampling: Sampling) -> EnvSettings:
    settings = with_absolute_paths(settings)
    if settings.seed < 0:
        settings = attrs.evolve(settings, seed=secrets.randbelow(10_000))
    if env is not None:
        return attrs.evolve(settings, env_path=FilePath(FROM_FACTORY))
    adapter, target = split_prefix(settings.env_path)
    if adapter == "unity" and target and not settings.attach and sampling != "offline":
        try:
            return attrs.evolve(settings, env_path=FilePath(find_build(target).as_posix()))
        except UserError:
            if sampling != "ray":  # with Ray, the build may exist only on the workers' machines
                raise
    return settings


def _resolved_start(settings: CheckpointSettings) -> CheckpointSettings:
    resume = settings.resume or settings.load_model or (settings.inference and not settings.initialize_from)
    if resume and settings.initialize_from:
        log.warning("Both resume and initialize_from are set. The run is resumed.")
    return attrs.evolve(settings, resume=resume, initialize_from=None if resume else settings.initialize_from)


def _refuse_conflicts(plan: RunPlan) -> None:
    config = plan.config
    env = config.env_settings
    inference = config.checkpoint_settings.inference
    has_workers = bool(config.cluster_settings.worker_count) and not inference
    records = config.evaluation.gif_every_steps and not inference
    if is_env_object(plan.env) and (has_workers or records or plan.sampling == "asynchronous"):
        raise UserError("Workers and GIFs need environments of their own. Pass a function that makes one.")
    if plan.sampling == "offline" and any(each.stops_by_itself for each in config.behavior_configs):
        raise UserError("max_steps: auto goes by the reward, and this trainer plays no episodes. Give a number.")
    is_editor = split_prefix(env.env_path) == ("unity", None) and not env.attach and plan.sampling != "offline"
    refusals = {
        "--inference. Watch with plain rltrain": inference,
        "the Editor, which is one environment. Give --env a build": is_editor,
        "an asynchronous trainer, which has workers of its own. Set their number with --num-envs": (
            plan.sampling == "asynchronous"
        ),
        "a trainer that plays no environment": not plan.has_ranks and plan.sampling == "offline",
        "--attach, as a worker's node is not known beforehand": plan.sampling == "ray" and env.attach,
        "--ray without an address, as each rank would start a Ray of its own": (
            plan.has_ranks and config.cluster_settings.ray == LOCAL_RAY
        ),
        "a numbered --torch-device. With plain cuda, each rank takes its own": (
            plan.has_ranks and ":" in (config.torch_settings.device or "")
        ),
        "--torch-device mps, whose tensors the ranks cannot exchange. Pass cpu": (
            plan.has_ranks and (config.torch_settings.device or "").lower() == "mps"
        ),
        "--dashboard, which steers one process. Watch with TensorBoard": (
            plan.has_ranks and config.dashboard_port is not None
        ),
    }
    for what, is_asked in refusals.items():
        if is_asked and (plan.has_ranks or has_workers):
            raise UserError(f"A run under {'torchrun' if plan.has_ranks else '--ray or --workers'} cannot have {what}.")


def _refuse_fixed_conflicts(config: Config) -> None:
    start = config.checkpoint_settings
    lessons = [lesson for parameter in config.environment_parameters.values() for lesson in parameter.curriculum[:-1]]
    measured = {lesson.completion_criteria.behavior for lesson in lessons if lesson.completion_criteria}
    for name, path in config.fixed_models.items():
        if Path(path).resolve().is_relative_to(start.run_dir.resolve()):
            raise UserError(f"fixed_models.{name} is in the run's own folder, where training may replace it. Copy it.")
        if start.resume and name in RunFolder(start.run_dir).behaviors():
            raise UserError(
                f"This run trains '{name}', so a resume cannot hold it fixed. "
                f"Use a new --run-id, with --initialize-from {start.run_id}."
            )
        if name in measured:
            raise UserError(f"A lesson waits for '{name}', which is fixed and never improves. Name another behavior.")
