"""Worker processes that each play their own environment, and apply their gradients to shared weights.

The run's own trainers hold those weights, and so report and checkpoint as always. No lock is taken.
"""

from __future__ import annotations

import contextlib
import multiprocessing.connection
import signal
import time
from collections.abc import Mapping
from typing import Any

import attrs
import cloudpickle
import torch
import torch.multiprocessing

from rltrain.algorithms.trainer import Trainer
from rltrain.cluster.parts import Part
from rltrain.cluster.rollout import open_setup, pack_setup, portable
from rltrain.cluster.workers import GRACE_SECONDS
from rltrain.config.settings import Config
from rltrain.envs import watchdog
from rltrain.envs.base import EnvContext
from rltrain.envs.opening import EnvSource
from rltrain.envs.restarts import RestartBudget
from rltrain.errors import EnvError
from rltrain.run import hardware
from rltrain.run.behavior import Behavior
from rltrain.run.collector import Assignment, Block, Collector, Orders, Report
from rltrain.run.folder import RunFolder
from rltrain.run.parcels import Receiver, Sender
from rltrain.run.roster import Roster

REPORT_SECONDS = 0.05


@attrs.frozen
class _Reply:
    """The run's answer to a report. A worker sends its next report only once it has this."""

    parcel: bytes
    steps: dict[str, int]
    finished: list[str]
    weights: dict[str, list[torch.Tensor]]  # in shared memory; only of behaviors that are new to the worker


class _Worker:
    def __init__(self, config: Config, factory: EnvSource, context: EnvContext, budget: RestartBudget) -> None:
        self.context, self.budget = context, budget
        self.known: set[str] = set()
        self.sender = Sender()
        self.is_owed_reply, self.heard = False, time.monotonic()
        setup = pack_setup(config, factory, attrs.evolve(context, seed=budget.seed(context.seed)))
        processes = torch.multiprocessing.get_context("spawn")
        self.pipe, far_end = processes.Pipe()
        self.process = processes.Process(target=_work, args=(far_end, setup))
        watchdog.start()
        self.process.start()
        watchdog.guard(self.process.pid)
        far_end.close()

    def end(self, patience: float) -> None:
        self.pipe.close()
        self.process.join(patience)
        if self.process.is_alive():
            watchdog.kill_tree(self.process.pid)
            self.process.join()


class AsynchronousWorkers:
    def __init__(
        self, config: Config, factory: EnvSource, context: EnvContext, behaviors: Mapping[str, Behavior]
    ) -> None:
        self._config, self._factory, self._behaviors = config, factory, behaviors
        one_each = attrs.evolve(context.settings, num_envs=1, subprocesses=False)
        self._parts = [Part(index, context.settings.num_envs) for index in range(context.settings.num_envs)]
        self._workers = [
            _Worker(
                config, factory, attrs.evolve(context.for_instance(index), settings=one_each), RestartBudget(one_each)
            )
            for index in range(context.settings.num_envs)
        ]

    def collect(self, orders: Orders) -> Report:
        report, failed = Report(), {}
        for worker in self._workers:
            if worker.is_owed_reply:
                with contextlib.suppress(OSError):  # its death is noticed below
                    self._reply(worker, orders)
        ready = multiprocessing.connection.wait([worker.pipe for worker in self._workers], timeout=0.1)
        for index, worker in enumerate(self._workers):
            if worker.pipe in ready:
                try:
                    report.absorb(self._receive(index, worker))
                except (EOFError, OSError):
                    worker.process.join(1)
                    failed[index] = f"died with exit code {worker.process.exitcode}"
            elif time.monotonic() - worker.heard > self._config.env_settings.timeout_wait + GRACE_SECONDS:
                failed[index] = "stopped answering"
        for index, problem in failed.items():
            report.blocks += self._restart(index, problem)
        return report

    def close(self) -> None:
        for worker in self._workers:
            worker.pipe.close()
        for worker in self._workers:
            worker.end(patience=15)

    def _receive(self, index: int, worker: _Worker) -> Report:
        report = worker.pipe.recv()
        if isinstance(report, Exception):
            raise report
        worker.is_owed_reply = True
        return self._parts[index].adopt(report)

    def _reply(self, worker: _Worker, orders: Orders) -> None:
        behaviors = self._behaviors
        new = {name: _tensors(each.trainer) for name, each in behaviors.items() if name not in worker.known}
        worker.known, worker.is_owed_reply, worker.heard = set(behaviors), False, time.monotonic()
        worker.pipe.send(
            _Reply(
                cloudpickle.dumps(worker.sender.pack(orders)),
                {name: each.steps for name, each in behaviors.items()},
                [name for name, each in behaviors.items() if each.is_finished],
                {name: [tensor.detach().share_memory_() for tensor in tensors] for name, tensors in new.items()},
            )
        )

    def _restart(self, index: int, problem: str) -> list[Block]:
        old, error = self._workers[index], EnvError(f"Worker {index} {problem}.")
        old.end(patience=0)
        if not self._behaviors:
            raise error
        old.budget.spend(error)
        self._workers[index] = _Worker(self._config, self._factory, old.context, old.budget)
        return self._parts[index].abandon()


def _tensors(trainer: Trainer) -> list[torch.Tensor]:
    """All that learning changes, in an order that is the same in every process."""
    found = []
    for part in trainer.parts().values():
        if isinstance(part, torch.nn.Module):
            found += [*part.parameters(), *part.buffers()]
        elif isinstance(part, torch.Tensor):
            found.append(part)
    for optimizer in trainer.optimizers():
        found += [tensor for tensors in optimizer.state.values() for tensor in tensors]
    return found


def _work(pipe: Any, setup: bytes) -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # the run saves first, then closes the pipe
    try:
        config, collector = open_setup(setup)
        with contextlib.closing(collector):
            _Learner(config, collector, pipe).run()
    except (EOFError, ConnectionError):
        pass
    except Exception as error:
        with contextlib.suppress(OSError):
            pipe.send(portable(error))


class _Learner:
    def __init__(self, config: Config, collector: Collector, pipe: Any) -> None:
        own = attrs.evolve(config, env_settings=attrs.evolve(config.env_settings, seed=torch.initial_seed()))
        self._roster = Roster(own, RunFolder(config.checkpoint_settings.run_dir), restores=False)
        self._collector, self._pipe, self._torch_settings = collector, pipe, config.torch_settings
        self._orders, self._finished, self._receiver = Orders(), set[str](), Receiver()
        self._trainers: dict[str, Trainer] = {}
        self._weights: dict[str, list[torch.Tensor]] = {}

    def run(self) -> None:
        outbox, sent = Report(), time.monotonic()
        self._exchange(Report())
        while True:
            report = self._collector.collect(self._orders)
            for block in report.blocks:
                self._learn(block)
            outbox.absorb(report)
            if report.newcomers or time.monotonic() - sent > REPORT_SECONDS:
                self._exchange(outbox)
                outbox, sent = Report(), time.monotonic()

    def _learn(self, block: Block) -> None:
        trainer, stats = self._trainers[block.behavior], {}
        before = trainer.steps
        if block.behavior not in self._finished:
            block.show_to(trainer)
            stats = trainer.update() if trainer.is_ready() else {}
        block.learned, block.decisions = (trainer.steps - before, stats), None
        if block.steps:
            block.steps.observations = []  # the run needs only the rewards

    def _exchange(self, report: Report) -> None:
        self._pipe.send(report)
        reply: _Reply = self._pipe.recv()
        self._orders, self._finished = self._receiver.unpack(cloudpickle.loads(reply.parcel)), set(reply.finished)
        self._weights |= reply.weights
        for name in report.newcomers:
            spec = self._orders.assignments[name].policy.spec
            self._trainers[name] = trainer = self._roster.new_trainer(name, spec)
            for own, shared in zip(_tensors(trainer), self._weights.pop(name), strict=True):
                own.data = shared
            compiler = hardware.update_compiler(trainer, self._torch_settings)
            for optimizer in trainer.optimizers():
                optimizer.compiler = compiler
        assignments: dict[str, Assignment] = {}
        for name, trainer in self._trainers.items():
            trainer.steps = reply.steps[name]
            assignments[name] = attrs.evolve(self._orders.assignments[name], policy=trainer.policy)
        self._orders.assignments = assignments
