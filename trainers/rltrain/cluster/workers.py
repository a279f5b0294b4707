"""The learner's side of rollout workers: orders go out, reports come in, and a lost worker is replaced."""

from __future__ import annotations

import logging
import math
import pickle
import time
from concurrent import futures
from typing import Protocol

import attrs
import cloudpickle

from rltrain.cluster.parts import Part
from rltrain.cluster.rollout import pack_setup
from rltrain.config.settings import Config
from rltrain.envs.base import EnvContext
from rltrain.envs.opening import EnvSource
from rltrain.envs.restarts import RestartBudget
from rltrain.errors import EnvError
from rltrain.run.collector import Orders, Report
from rltrain.run.parcels import Sender

log = logging.getLogger(__name__)

GRACE_SECONDS = 60  # for a worker to import torch, on top of the time in which it deals with silent players itself


class Link(Protocol):
    """To one `RolloutWorker`."""

    place: str  # as in " on node X"

    def exchange(self, parcel: bytes) -> futures.Future[bytes]: ...

    def explain(self, error: BaseException) -> str:
        """Why an exchange failed, as in "died with exit code 9"."""

    def close(self, politely: bool) -> None: ...


class Host(Protocol):
    """Where workers run."""

    device: str | None  # of their policies; None for the learner's

    def start(self, setup: bytes) -> Link: ...

    def close(self) -> None: ...


@attrs.define(eq=False)
class _Worker:
    link: Link
    sender: Sender
    answer: futures.Future[bytes] | None = None
    asked_at: float = 0.0
    silent_since: float | None = None  # when it was first asked in vain
    has_played: bool = False


class RolloutWorkers:
    """Each has `--num-envs` environments of its own, and one exchange under way at a time."""

    def __init__(self, host: Host, config: Config, factory: EnvSource, context: EnvContext) -> None:
        self._host, self._config, self._factory, self._context = host, config, factory, context
        count = config.cluster_settings.worker_count or 1
        self._parts = [Part(index, count) for index in range(count)]
        self._budgets = [RestartBudget(context.settings) for _ in range(count)]
        self._has_started = False
        self._workers: list[_Worker] = []
        try:
            self._workers.extend(map(self._start, range(count)))
        except BaseException:
            self.close()
            raise

    def collect(self, orders: Orders) -> Report:
        for worker in self._workers:
            if worker.answer is None:
                worker.answer = worker.link.exchange(cloudpickle.dumps(worker.sender.pack(orders)))
                worker.asked_at = time.monotonic()
                worker.silent_since = worker.silent_since or worker.asked_at
        futures.wait([each.answer for each in self._workers if each.answer], 0.1, futures.FIRST_COMPLETED)
        report = Report()
        for index in range(len(self._workers)):
            if problem := self._take_answer(index, report):
                self._replace(index, problem)
                report.blocks += self._parts[index].abandon()
        return report

    def close(self) -> None:
        with futures.ThreadPoolExecutor(64) as pool:  # players take seconds to quit
            for worker in self._workers:
                pool.submit(worker.link.close, True)
        self._host.close()

    def _start(self, index: int) -> _Worker:
        own = self._context.for_instance(index * self._context.settings.num_envs)
        own = attrs.evolve(own, seed=self._budgets[index].seed(own.seed), render=own.render and index == 0)
        link = self._host.start(pack_setup(self._config, self._factory, own))
        return _Worker(link, Sender(len(self._parts), self._host.device))

    def _take_answer(self, index: int, report: Report) -> str | None:
        """Adds the worker's answer to `report`, if it has come. Returns a problem that calls for another worker."""
        worker = self._workers[index]
        if worker.answer and worker.answer.done():
            if failure := worker.answer.exception():
                return worker.link.explain(failure)
            (messages, answer), worker.answer = pickle.loads(worker.answer.result()), None
            origin = worker.link.place and f"Worker {index}{worker.link.place}: "
            for level, message in messages:
                log.log(level, "%s%s", origin, message)
            if isinstance(answer, EnvError) and self._has_started and not worker.has_played:
                return f"could not start: {answer}".rstrip(".")
            if isinstance(answer, Exception):
                raise type(answer)(f"{origin}{answer}")
            if answer.blocks:
                self._has_started, worker.has_played, worker.silent_since = True, True, None
            report.absorb(self._parts[index].adopt(answer))
        # An answer that lay waiting through a long update or a pause speaks only for the time when it was asked for.
        silence = (time.monotonic() if worker.answer else worker.asked_at) - (worker.silent_since or math.inf)
        settings = self._context.settings
        limit = (settings.num_envs + 1) * settings.timeout_wait + GRACE_SECONDS
        return f"has sent no step in {limit:g} s" if silence > limit else None

    def _replace(self, index: int, problem: str) -> None:
        link = self._workers[index].link
        link.close(politely=False)
        error = EnvError(f"Worker {index}{link.place} {problem}.")
        if not self._has_started:
            raise error
        self._budgets[index].spend(error)
        self._workers[index] = self._start(index)
