"""Runs workers as Ray actors. rltrain picks each worker's node itself, so that error messages can name it."""

from __future__ import annotations

import contextlib
import logging
import os
import signal
import threading
import time
from collections import Counter
from collections.abc import Iterator
from concurrent.futures import Future
from typing import Any
from unittest import mock

from rltrain.config.settings import LOCAL_RAY
from rltrain.errors import EnvError, RltrainError, UserError, how_to_install
from rltrain.workers.processes import QUIT_SECONDS
from rltrain.workers.worker import Worker

log = logging.getLogger(__name__)

SUSPECT_SECONDS = 60  # a node that lost a worker is avoided for this long, as Ray still lists a dead node as alive


class RayCluster:
    """Starts workers on a Ray cluster. If the program has called `ray.init` itself, that connection is used."""

    device: str | None = "cpu"

    def __init__(self, address: str) -> None:
        with private_ray() if address == LOCAL_RAY else contextlib.nullcontext():
            self._ray = _import_ray()
            self._owns_connection = not self._ray.is_initialized()
            if self._owns_connection:
                self._connect(address)
        self.workers: Counter[str] = Counter()  # by node id
        self.last_loss: dict[str, float] = {}

    def start(self, setup: bytes) -> _Actor:
        """Start a worker on the node with the fewest workers per CPU. It reserves no CPU, as it mostly waits."""
        nodes = [node for node in self._ray.nodes() if node["Alive"] and node["Resources"].get("CPU")]
        if not nodes:
            raise EnvError("The Ray cluster has no live node with a CPU. Start one, then continue with --resume.")

        def load(node: dict[str, Any]) -> tuple[bool, float]:
            is_suspect = time.monotonic() - self.last_loss.get(node["NodeID"], -float("inf")) < SUSPECT_SECONDS
            return is_suspect, (self.workers[node["NodeID"]] + 1) / node["Resources"]["CPU"]

        return _Actor(self, min(nodes, key=load), setup)

    def close(self) -> None:
        if self._owns_connection:
            self._ray.shutdown()

    def _connect(self, address: str) -> None:
        own = {"include_dashboard": False} if address == LOCAL_RAY else {}
        on_sigterm = signal.getsignal(signal.SIGTERM)
        try:
            self._ray.init(address, logging_level=logging.ERROR, **own)
        except (OSError, RuntimeError, ValueError) as error:
            raise RltrainError(
                f"Cannot reach Ray at '{address}': {error}\n"
                "Check the address with 'ray status', or leave it out to start Ray on this machine."
            ) from error
        if threading.current_thread() is threading.main_thread():
            signal.signal(signal.SIGTERM, on_sigterm)  # Ray's handler would exit before the run has saved


class _Actor:
    """The `Connection` to a worker on one node."""

    def __init__(self, cluster: RayCluster, node: dict[str, Any], setup: bytes) -> None:
        import ray
        from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

        self._cluster = cluster
        self._node_id = node["NodeID"]
        self.place = f" on node {node['NodeManagerHostname']} ({node['NodeManagerAddress']}, id {self._node_id[:8]})"
        there: Any = NodeAffinitySchedulingStrategy(self._node_id, soft=False)
        self._actor: Any = ray.remote(num_cpus=0, scheduling_strategy=there)(Worker).remote(setup)
        cluster.workers[self._node_id] += 1
        log.info("Starting a worker%s.", self.place)

    def exchange(self, broadcast: bytes) -> Future[bytes]:
        return self._actor.exchange.remote(broadcast).future()

    def explain(self, error: BaseException) -> str:
        lines = str(error).strip().splitlines()
        if missing := [line.strip() for line in lines if line.lstrip().startswith("ModuleNotFoundError")]:
            return f"cannot start ({missing[-1]}). Install rltrain and its plugins on every node"
        return f"was lost ({lines[-1].strip().rstrip('.')[:300] if lines else type(error).__name__})"

    def close(self, politely: bool) -> None:
        import ray

        if politely:
            with contextlib.suppress(ray.exceptions.RayError):
                ray.get(self._actor.close.remote(), timeout=QUIT_SECONDS)
        else:
            self._cluster.last_loss[self._node_id] = time.monotonic()
        self._cluster.workers[self._node_id] -= 1
        ray.kill(self._actor)


@contextlib.contextmanager
def private_ray() -> Iterator[None]:
    """Make a Ray that is first imported and started in this block listen only on loopback, and contact no one.

    Even with its dashboard and usage statistics off, Ray starts their server, which queries the cloud providers'
    metadata addresses. So that server is not started, unless the user has turned statistics on.
    """
    os.environ.setdefault("RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER", "0")  # on any system, this means loopback only
    wants_statistics = os.environ.setdefault("RAY_USAGE_STATS_ENABLED", "0") == "1"
    _import_ray()
    with contextlib.ExitStack() as stack:
        try:
            if not wants_statistics:
                stack.enter_context(mock.patch("ray._private.node.Node.start_api_server"))
        except (AttributeError, ImportError) as error:
            raise UserError(
                "This version of Ray cannot start without its statistics server, which contacts cloud metadata "
                "addresses. Use --workers without --ray, or allow that with RAY_USAGE_STATS_ENABLED=1."
            ) from error
        yield


def _import_ray() -> Any:
    try:
        import ray
    except ImportError as error:
        raise UserError(f"--ray needs Ray. {how_to_install('ray')}") from error
    return ray
