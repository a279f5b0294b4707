"""Clusters on one machine that listen on loopback alone, for this project's tests and benchmarks."""

import contextlib
import socket
from collections.abc import Iterator
from typing import Any

from torch import distributed

from rltrain.workers.on_ray import private_ray


@contextlib.contextmanager
def ray_cluster(nodes: int = 2) -> Iterator[Any]:
    """Ray's own `Cluster`: real nodes, each with its raylet and object store. Processes started in here can join it."""
    with private_ray():
        from ray.cluster_utils import Cluster

        cluster = Cluster(shutdown_at_exit=False)
        try:
            for _ in range(nodes):
                cluster.add_node(num_cpus=1, include_dashboard=False, object_store_memory=100 << 20)
            yield cluster
        finally:
            cluster.shutdown()


@contextlib.contextmanager
def rank_variables(count: int) -> Iterator[list[dict[str, str]]]:
    """Each rank's environment variables, as `torchrun` sets them. Its own store would listen on every interface."""
    listener = socket.create_server(("127.0.0.1", 0))
    port = listener.getsockname()[1]
    store = distributed.TCPStore(
        "127.0.0.1", port, is_master=True, wait_for_workers=False, master_listen_fd=listener.detach()
    )
    shared = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(store.port), "TORCHELASTIC_USE_AGENT_STORE": "True"}
    shared |= {"WORLD_SIZE": str(count), "LOCAL_WORLD_SIZE": str(count), "TORCHELASTIC_RESTART_COUNT": "0"}
    yield [shared | {"RANK": str(rank), "LOCAL_RANK": str(rank)} for rank in range(count)]
