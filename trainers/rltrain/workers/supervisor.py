"""Manages the workers from the training process: sends them weights, receives their steps, and replaces them."""

import logging
import math
import pickle
import time
from collections.abc import Callable, Sequence
from concurrent import futures
from typing import Protocol

import attrs
import cloudpickle

from rltrain.envs.base import EnvContext
from rltrain.envs.pool import RestartBudget
from rltrain.errors import EnvError
from rltrain.play.messages import Policies, Rollout, Task
from rltrain.play.sampler import Sampler
from rltrain.workers.broadcast import WeightSender
from rltrain.workers.joining import JoinedBlock, Shard, merge_workers

log = logging.getLogger(__name__)

GRACE_SECONDS = 60  # extra time before a silent worker counts as hung, so that it can import torch


class Connection(Protocol):
    """The training process's connection to one `Worker`."""

    place: str  # for messages, such as " on node X"

    def exchange(self, broadcast: bytes) -> futures.Future[bytes]: ...

    def explain(self, error: BaseException) -> str:
        """Describe why an exchange failed, as in "died with exit code 9"."""

    def close(self, politely: bool) -> None: ...


class Host(Protocol):
    """A place where workers are started: this machine, or a Ray cluster."""

    device: str | None  # the device of the workers' policies, or None for the learner's device

    def start(self, setup: bytes) -> Connection: ...

    def close(self) -> None: ...


@attrs.define(eq=False)
class _Handle:
    """The state of one worker process. A restart makes a new handle."""

    connection: Connection
    version: int | None = None  # the version of its weights, or None before its first message
    answer: futures.Future[bytes] | None = None
    asked_at: float = 0.0
    # The time since which the worker has been asked for steps and has sent none. Used to detect a hung worker.
    silent_since: float | None = None
    has_played: bool = False


class Supervisor(Sampler):
    """A sampler that runs a worker for each of `contexts`, and asks each for more steps as soon as it has answered.

    `shares` is the number of samplers, among which the limit on uncollected steps (`backlog`) is divided.
    """

    def __init__(
        self, host: Host, setup_for: Callable[[EnvContext], bytes], contexts: Sequence[EnvContext], shares: int
    ) -> None:
        self._host = host
        self._setup_for = setup_for
        self._contexts = contexts
        self._sender = WeightSender(shares, host.device)
        self._shards = [Shard(index, len(contexts)) for index in range(len(contexts))]
        self._budgets = [RestartBudget(context.settings) for context in contexts]
        self._has_started = False
        self._workers: list[_Handle] = []
        try:
            self._workers.extend(map(self._start, range(len(contexts))))
        except BaseException:
            self.close()
            raise

    def collect(self, policies: Policies, task: Task) -> Rollout:
        if idle := [worker for worker in self._workers if worker.answer is None]:
            self._sender.note(policies, task)
            self._ask(idle)
        futures.wait([each.answer for each in self._workers if each.answer], 0.1, futures.FIRST_COMPLETED)
        rollout = Rollout()
        joined: dict[int, list[JoinedBlock]] = {}
        for index, shard in enumerate(self._shards):
            if problem := self._take_answer(index, rollout, joined):
                self._replace(index, problem)
                rollout.blocks += shard.drop_all_agents()
        rollout.blocks += merge_workers(joined, len(self._workers), policies)
        return rollout

    def close(self) -> None:
        with futures.ThreadPoolExecutor(64) as pool:  # players take seconds to quit
            for worker in self._workers:
                pool.submit(worker.connection.close, True)
        self._host.close()

    def _start(self, index: int) -> _Handle:
        context = self._contexts[index]
        own = attrs.evolve(context, seed=self._budgets[index].seed(context.seed), render=context.render and index == 0)
        return _Handle(self._host.start(self._setup_for(own)))

    def _ask(self, workers: list[_Handle]) -> None:
        """Send each worker a request. The first has no weights, as they would be outdated before the worker starts."""
        broadcasts: dict[int | None, bytes] = {}  # keyed by the version of the weights that the worker already has
        for worker in workers:
            since = worker.version
            if since not in broadcasts:
                broadcast = self._sender.pack_task() if since is None else self._sender.pack(since)
                broadcasts[since] = cloudpickle.dumps(broadcast)
            worker.answer = worker.connection.exchange(broadcasts[since])
            worker.version = 0 if since is None else self._sender.version
            worker.asked_at = time.monotonic()
            worker.silent_since = worker.silent_since or worker.asked_at

    def _take_answer(self, index: int, rollout: Rollout, joined: dict[int, list[JoinedBlock]]) -> str | None:
        """Add a worker's answer, if any, to `rollout` and `joined`. If the worker has failed, return the reason."""
        worker = self._workers[index]
        if worker.answer and worker.answer.done():
            if failure := worker.answer.exception():
                return worker.connection.explain(failure)
            messages, answer, joined[index] = pickle.loads(worker.answer.result())
            worker.answer = None
            origin = worker.connection.place and f"Worker {index}{worker.connection.place}: "
            for level, message in messages:
                log.log(level, "%s%s", origin, message)
            if isinstance(answer, EnvError) and self._has_started and not worker.has_played:
                return f"could not start: {answer}".rstrip(".")
            if isinstance(answer, Exception):
                raise type(answer)(f"{origin}{answer}")
            has_blocks = bool(answer.blocks or joined[index])
            self._has_started |= has_blocks or bool(answer.new_behaviors)
            worker.has_played |= has_blocks
            if has_blocks or answer.is_waiting:
                worker.silent_since = None
            rollout.extend(self._shards[index].adopt(answer, joined[index]))
        # If the worker has answered, count its silence only up to the request. The time after that may be this
        # process's own delay, such as a long update or a pause.
        silence = (time.monotonic() if worker.answer else worker.asked_at) - (worker.silent_since or math.inf)
        settings = self._contexts[index].settings
        limit = (settings.num_envs + 1) * settings.timeout_wait + GRACE_SECONDS
        return f"has sent no step in {limit:g} s" if silence > limit else None

    def _replace(self, index: int, problem: str) -> None:
        connection = self._workers[index].connection
        connection.close(politely=False)
        error = EnvError(f"Worker {index}{connection.place} {problem}.")
        if not self._has_started:
            raise error
        self._budgets[index].spend(error)
        self._workers[index] = self._start(index)
