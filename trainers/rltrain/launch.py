"""Runs a `RunPlan` (a checked config): builds its learner, hooks and sampler, and starts the training loop."""

import contextlib
import functools
import logging
import threading
from collections.abc import Sequence
from pathlib import Path

import attrs

from rltrain.algorithms.base import hardware, memory_limit
from rltrain.algorithms.base.factory import TrainerFactory
from rltrain.config.settings import Config
from rltrain.dashboard.monitor import Dashboard
from rltrain.envs.base import EnvContext
from rltrain.envs.opening import open_envs
from rltrain.errors import show_messages
from rltrain.play.playback import seeded
from rltrain.play.sampler import LocalSampler, OfflineSampler, Sampler, SharedSampler
from rltrain.report.display import say
from rltrain.run.extra_envs import ExtraEnvs
from rltrain.run.hook import Hook
from rltrain.run.hooks.best_by_games import BestByGames
from rltrain.run.hooks.callbacks import Callbacks
from rltrain.run.hooks.curriculum import Curriculum, StopRules
from rltrain.run.hooks.diagnostics import Diagnostics
from rltrain.run.hooks.evaluations import Evaluations
from rltrain.run.hooks.report import Report
from rltrain.run.hooks.saving import Saving
from rltrain.run.hooks.self_play import SelfPlay
from rltrain.run.hooks.summaries import Summaries, Timers
from rltrain.run.hooks.warm_starts import WarmStarts
from rltrain.run.interrupts import stop_on_signals
from rltrain.run.learner import Learner
from rltrain.run.orchestrator import Orchestrator
from rltrain.run.plan import RunPlan
from rltrain.run.ranks.loop import RankOrchestrator
from rltrain.run.trainers import Trainers
from rltrain.store.folder import RunFolder
from rltrain.store.run_store import RunStore
from rltrain.tools import inference
from rltrain.tools.fixed_models import read_fixed_models
from rltrain.workers import process_group
from rltrain.workers.background import BackgroundSampler
from rltrain.workers.on_ray import RayCluster
from rltrain.workers.processes import ThisMachine
from rltrain.workers.supervisor import Supervisor
from rltrain.workers.worker import pack_setup

log = logging.getLogger(__name__)


def launch(plan: RunPlan, extra_hooks: Sequence[Hook] = ()) -> Path:
    """Train, or play for `--inference`, and return the run's folder. `extra_hooks` run after the built-in ones."""
    show_messages(plan.config.debug)
    stop = threading.Event()
    with stop_on_signals(stop), hardware.tuned_for_small_networks(), contextlib.ExitStack() as stack:
        peers = stack.enter_context(process_group.joined()) if plan.has_ranks else None
        if peers:
            plan = attrs.evolve(plan, config=peers.agree_on(plan.config))
        plan = attrs.evolve(plan, make_fixed=read_fixed_models(plan.config))
        stack.enter_context(memory_limit.explained())
        stack.enter_context(seeded(plan.config.env_settings.seed))
        store = None if peers and peers.index else RunStore(plan.config)  # only rank 0 writes files
        if plan.config.checkpoint_settings.inference:
            inference.watch(plan, stop)
        else:
            stack.enter_context(store.claimed() if store else contextlib.nullcontext())
            _train(plan, store, peers, extra_hooks, stop, stack)
    return plan.config.checkpoint_settings.run_dir


def _train(
    plan: RunPlan,
    store: RunStore | None,
    peers: process_group.Ranks | None,
    extra_hooks: Sequence[Hook],
    stop: threading.Event,
    stack: contextlib.ExitStack,
) -> None:
    config = plan.config
    trainers = Trainers(plan.config_for_loading)
    if trainers.are_done():
        if store:
            _report_nothing_to_train(trainers, store)
        return
    learner = stack.enter_context(contextlib.closing(Learner(plan, trainers)))
    learners = peers.count if peers else 1
    hooks = _hooks(plan, trainers, learner, store, learners, stop, stack)

    steps_so_far = sum(saved.step for saved in trainers.checkpoints.values())
    context = EnvContext(
        config.env_settings,
        config.engine_settings,
        seed=(config.env_settings.seed + steps_so_far) % 2**31,  # so that a resumed run gets new episodes
        log_dir=RunFolder(config.checkpoint_settings.run_dir).logs.absolute(),
        render=config.dashboard_port is not None,
        debug=config.debug,
        side_channels=plan.side_channels,
        stop=stop,
    )
    if store:
        store.set_logs_aside()
    if peers:
        # Wait for all ranks, so that no Unity player starts before rank 0 has prepared the folder.
        peers.gather(None)
        context = context.for_instance(peers.index * _players_per_learner(config))
    sampler = stack.enter_context(contextlib.closing(open_sampler(plan, context, trainers.factory, learners)))
    for evaluations in (each for each in hooks if isinstance(each, Evaluations)):
        sampler = evaluations.training = SharedSampler(sampler)
    hooks = [*hooks, *extra_hooks]
    if peers:
        # Under torchrun, hooks get only a summary of all ranks' steps. `Diagnostics` needs every step, so it is passed
        # as a watcher, which gets the steps of this rank.
        watchers = [each for each in hooks if isinstance(each, Diagnostics)]
        RankOrchestrator(learner, hooks, stop, peers, watchers, context.seed).run(sampler)
    else:
        Orchestrator(learner, hooks, stop).run(sampler)


def _players_per_learner(config: Config) -> int:
    return (config.cluster_settings.worker_count or 1) * config.env_settings.num_envs


def _hooks(
    plan: RunPlan,
    trainers: Trainers,
    learner: Learner,
    store: RunStore | None,
    learners: int,
    stop: threading.Event,
    stack: contextlib.ExitStack,
) -> list[Hook]:
    """Build the hooks, in calling order. Under torchrun, ranks other than 0 have no `store`, and get fewer hooks."""
    config = plan.config
    # Runs with several ranks do not detect self-play, as the ranks would turn it on at different steps.
    self_play = SelfPlay(config.env_settings.seed, may_detect=not plan.has_ranks)
    curriculum = Curriculum(config, trainers.checkpoints.values())
    summaries = stack.enter_context(contextlib.closing(Summaries(store, config.stats_writers, curriculum, self_play)))
    hooks: list[Hook] = [WarmStarts(trainers.warm_starts), self_play, curriculum, summaries]
    if not store:
        return hooks
    saving = Saving(store, hooks)
    extra_envs = stack.enter_context(contextlib.closing(ExtraEnvs(plan, stop, learners * _players_per_learner(config))))
    evaluations = Evaluations(plan, extra_envs, trainers, store, summaries, saving)
    diagnostics = Diagnostics(config, trainers.warm_starts, curriculum, self_play)
    summaries.listeners.append(diagnostics.on_summary)
    report = stack.enter_context(Report(store, curriculum, self_play, summaries, saving, diagnostics, evaluations))
    hooks += [saving, BestByGames(extra_envs, self_play, saving), diagnostics, report, evaluations]
    if config.dashboard_port is not None:
        from rltrain.dashboard.server import serving  # needs the `dashboard` extra

        dashboard = Dashboard(config, report, saving, evaluations, stop)
        say(f"Dashboard: {stack.enter_context(serving(dashboard.board, config.dashboard_port))}")
        hooks.append(stack.enter_context(dashboard))
    hooks += [StopRules(learner.behaviors, curriculum), Timers(store, config.env_settings.env_path)]
    if plan.callbacks:
        callbacks = Callbacks(plan.callbacks)
        summaries.listeners.append(callbacks.on_summary)
        saving.listeners.append(callbacks.on_saved)
        hooks.append(callbacks)
    return hooks


def _report_nothing_to_train(trainers: Trainers, store: RunStore) -> None:
    for name, saved in trainers.checkpoints.items():
        saver = store.saver_for(name, saved.config)
        saver.resume(saved, store.is_rollback)
        log.warning(
            "'%s' is already at step %s, so there is nothing to train. To go on, raise max_steps.%s",
            *(name, f"{saved.step:,}", f" {saver.describe()}".rstrip()),
        )


def open_sampler(plan: RunPlan, context: EnvContext, factory: TrainerFactory, learners: int) -> Sampler:
    """Start the envs, and return the sampler that collects experience from them.

    `learners` is the number of ranks under torchrun, or else 1. `context` describes this rank's first env.
    """
    config = plan.config
    if plan.sampling == "offline":
        return OfflineSampler(factory.specs_of_demos())
    if plan.sampling in ("local", "thread"):
        sampler = LocalSampler(open_envs(config, plan.env, context))
        sampler.envs.reports_waiting = True
        sampler.hold_fixed(plan.make_fixed)
        return sampler if plan.sampling == "local" else BackgroundSampler(sampler, shares=learners)

    learns = plan.sampling == "asynchronous"
    count = context.settings.num_envs if learns else config.cluster_settings.worker_count or 1
    if learns:
        context = attrs.evolve(context, settings=attrs.evolve(context.settings, num_envs=1, subprocesses=False))
    contexts = [context.for_instance(index * context.settings.num_envs) for index in range(count)]
    host = RayCluster(config.cluster_settings.ray) if config.cluster_settings.ray else ThisMachine()
    setup_for = functools.partial(pack_setup, config, plan.env, learns=learns, make_fixed=plan.make_fixed)
    return Supervisor(host, setup_for, contexts, shares=1 if learns else learners * count)
