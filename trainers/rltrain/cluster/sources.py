"""Chooses where a run's experience comes from, and refuses what cannot be combined."""

from rltrain import registry
from rltrain.cluster.workers import RolloutWorkers
from rltrain.config.settings import Config
from rltrain.envs.base import EnvContext
from rltrain.envs.opening import EnvSource, open_envs, split_prefix
from rltrain.errors import UserError
from rltrain.run.background import BackgroundCollector
from rltrain.run.collector import Collector, Source
from rltrain.run.offline import DemosOnly
from rltrain.run.orchestrator import Orchestrator


def open_source(run: Orchestrator, factory: EnvSource, context: EnvContext, in_process: bool) -> Source:
    """With `in_process`, a threaded run plays on a thread rather than in a worker."""
    config, cluster = run.config, run.config.cluster_settings
    if all_trainers(config, "asynchronous", True):
        from rltrain.cluster.asynchronous import AsynchronousWorkers

        return AsynchronousWorkers(config, factory, context, run.behaviors)
    if all_trainers(config, "needs_env", False):
        return DemosOnly(config, run.roster)
    if cluster.ray:
        from rltrain.cluster.on_ray import RayCluster

        return RolloutWorkers(RayCluster(cluster.ray), config, factory, context)
    if cluster.workers or (config.is_threaded and not in_process):
        from rltrain.cluster.local import ThisMachine

        return RolloutWorkers(ThisMachine(), config, factory, context)
    collector = Collector(open_envs(config, factory, context))
    run.plays_on_a_thread = config.is_threaded
    return BackgroundCollector(collector) if config.is_threaded else collector


def check_mode(config: Config, under_torchrun: bool) -> None:
    has_workers = bool(config.cluster_settings.worker_count) and not config.checkpoint_settings.inference
    if not (under_torchrun or has_workers):
        return
    mode, env = "torchrun" if under_torchrun else "--ray or --workers", config.env_settings
    refusals = {
        "--inference. Watch with plain rltrain": config.checkpoint_settings.inference,
        "the Editor, which is one environment. Give --env a build": (
            split_prefix(env.env_path) == ("unity", None)
            and not (env.attach or all_trainers(config, "needs_env", False))
        ),
        "an asynchronous trainer, which has workers of its own. Set their number with --num-envs": (
            all_trainers(config, "asynchronous", True)
        ),
        "a trainer that plays no environment": not under_torchrun and all_trainers(config, "needs_env", False),
        "--attach, as a worker's node is not known beforehand": bool(config.cluster_settings.ray) and env.attach,
        "--ray or --workers. Each rank plays its own --num-envs": under_torchrun and has_workers,
        "a numbered --torch-device. With plain cuda, each rank takes its own": (
            under_torchrun and ":" in (config.torch_settings.device or "")
        ),
        "--dashboard, which steers one process. Watch with TensorBoard": (
            under_torchrun and config.dashboard_port is not None
        ),
    }
    for what, is_asked in refusals.items():
        if is_asked:
            raise UserError(f"A run under {mode} cannot have {what}.")


def all_trainers(config: Config, trait: str, value: bool) -> bool:
    """Such a trainer needs a loop of its own, which it cannot share with other kinds."""
    kinds = {each.trainer_type for each in config.behaviors.values() or config.behavior_configs}
    special = {kind for kind in kinds if getattr(registry.load("trainers", kind), trait) == value}
    if special and special != kinds:
        raise UserError(f"{sorted(special)} cannot share a run with {sorted(kinds - special)}. Train them apart.")
    return bool(special)
