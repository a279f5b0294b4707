"""Connects the processes (ranks) that `torchrun` starts, and wraps their collective calls."""

from __future__ import annotations

import contextlib
import datetime
import logging
import os
import zlib
from collections.abc import Iterator
from typing import Any

import attrs
import psutil
import torch
from torch import Tensor, distributed

from rltrain.config.loading import to_yaml
from rltrain.config.settings import Config
from rltrain.errors import RltrainError, UserError, first_line

# Ranks wait while rank 0 evaluates, which can exceed torch's 30-minute timeout. A dead rank is still noticed at once.
LONGEST_WAIT = datetime.timedelta(days=1)


class Ranks:
    """The group of all ranks. This process is rank `index` of `count`."""

    def __init__(self) -> None:
        self.index = distributed.get_rank()
        self.count = distributed.get_world_size()

    def gather(self, value: Any) -> list[Any]:
        """Return every rank's `value`, in rank order."""
        values: list[Any] = [None] * self.count
        with self._explaining_lost_rank():
            distributed.all_gather_object(values, value)
        return values

    def gather_on_first(self, value: Any) -> list[Any]:
        """Return every rank's `value` on rank 0, and an empty list on the other ranks."""
        values: list[Any] = [None] * self.count * (self.index == 0)
        with self._explaining_lost_rank():
            distributed.gather_object(value, values or None)
        return values

    def broadcast(self, value: Any, source: int) -> Any:
        """Return the `value` of the rank `source`."""
        values = [value]
        with self._explaining_lost_rank():
            distributed.broadcast_object_list(values, source)
        return values[0]

    def add_up(self, tensor: Tensor) -> None:
        with self._explaining_lost_rank():
            distributed.all_reduce(tensor)

    def agree_on(self, config: Config) -> Config:
        """Check that all ranks have the same learning settings, and return `config` with rank 0's seed."""
        learning = Config(
            config.default_settings, config.behaviors, environment_parameters=config.environment_parameters
        )
        players = config.env_settings.num_envs, config.cluster_settings.worker_count
        own = zlib.crc32(to_yaml(learning).encode()), players, config.checkpoint_settings.resume
        seeds, settings = zip(*self.gather((config.env_settings.seed, own)), strict=True)
        if differing := [rank for rank, each in enumerate(settings) if each != settings[0]]:
            raise UserError(f"Rank {differing[0]} has another config than rank 0. Give all the same file and flags.")
        return attrs.evolve(config, env_settings=attrs.evolve(config.env_settings, seed=seeds[0]))

    @contextlib.contextmanager
    def _explaining_lost_rank(self) -> Iterator[None]:
        try:
            yield
        except RuntimeError as error:
            raise RltrainError(
                f"Rank {self.index} has lost another rank, whose output may say why. Continue with --resume.\n"
                f"{first_line(error)}"
            ) from error


def are_launched() -> bool:
    return {"RANK", "MASTER_ADDR"} <= os.environ.keys() and os.environ.get("WORLD_SIZE", "1") != "1"


@contextlib.contextmanager
def joined() -> Iterator[Ranks]:
    """Join torchrun's process group. If the program has set up `torch.distributed` itself, that group is used."""
    with contextlib.ExitStack() as stack:
        if not distributed.is_initialized():
            if os.environ.get("LOCAL_WORLD_SIZE") == os.environ["WORLD_SIZE"] and (name := _loopback_interface()):
                os.environ.setdefault("GLOO_SOCKET_IFNAME", name)
            if gpus := torch.cuda.device_count():
                torch.cuda.set_device(int(os.environ.get("LOCAL_RANK", 0)) % gpus)
            # NCCL needs a GPU for each rank. Gloo can share one.
            use_nccl = gpus >= int(os.environ.get("LOCAL_WORLD_SIZE", 1)) and distributed.is_nccl_available()
            distributed.init_process_group("cpu:gloo,cuda:nccl" if use_nccl else "gloo", timeout=LONGEST_WAIT)
            stack.callback(distributed.destroy_process_group)
        ranks = Ranks()
        if ranks.index:
            logging.getLogger("rltrain").setLevel(logging.WARNING)
        yield ranks


def _loopback_interface() -> str | None:
    for name, addresses in psutil.net_if_addrs().items():
        if any(each.address == "127.0.0.1" for each in addresses):
            return name
    return None
