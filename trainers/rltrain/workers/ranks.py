"""Several learners under `torchrun`. Each plays its own environments, and all keep the same buffer.

Since every rank sees every step, in one order, all agree by themselves on normalizers, step
counts, lessons and when to update, however uneven their agents. They split each minibatch.
"""

from __future__ import annotations

import contextlib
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
from rltrain.envs.base import Stopped
from rltrain.errors import RltrainError, UserError, first_line
from rltrain.play.rollout import Rollout
from rltrain.play.sampler import Sampler
from rltrain.play.task import Policies, Task
from rltrain.workers.shards import Shard


class Ranks:
    """All learners, of which this process is number `index`."""

    def __init__(self) -> None:
        self.index = distributed.get_rank()
        self.count = distributed.get_world_size()

    def gather(self, value: Any) -> list[Any]:
        """Every rank's, in their order."""
        values: list[Any] = [None] * self.count
        with self._naming_the_loss():
            distributed.all_gather_object(values, value)
        return values

    def add_up(self, tensor: Tensor) -> None:
        with self._naming_the_loss():
            distributed.all_reduce(tensor)

    def agree_on(self, config: Config) -> Config:
        """With rank 0's seed. What decides the course of learning must be the same for all."""
        learning = Config(
            config.default_settings, config.behaviors, environment_parameters=config.environment_parameters
        )
        own = zlib.crc32(to_yaml(learning).encode()), config.env_settings.num_envs, config.checkpoint_settings.resume
        seeds, settings = zip(*self.gather((config.env_settings.seed, own)), strict=True)
        if differing := [rank for rank, each in enumerate(settings) if each != settings[0]]:
            raise UserError(f"Rank {differing[0]} has another config than rank 0. Give all the same file and flags.")
        return attrs.evolve(config, env_settings=attrs.evolve(config.env_settings, seed=seeds[0]))

    @contextlib.contextmanager
    def _naming_the_loss(self) -> Iterator[None]:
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
    """A program that has set up `torch.distributed` itself keeps its group."""
    with contextlib.ExitStack() as stack:
        if not distributed.is_initialized():
            if os.environ.get("LOCAL_WORLD_SIZE") == os.environ["WORLD_SIZE"] and (name := _loopback_interface()):
                os.environ.setdefault("GLOO_SOCKET_IFNAME", name)
            if gpus := torch.cuda.device_count():
                torch.cuda.set_device(int(os.environ.get("LOCAL_RANK", 0)) % gpus)
            # NCCL needs a GPU for each rank. Gloo can share one.
            use_nccl = gpus >= int(os.environ.get("LOCAL_WORLD_SIZE", 1)) and distributed.is_nccl_available()
            distributed.init_process_group("cpu:gloo,cuda:nccl" if use_nccl else "gloo")
            stack.callback(distributed.destroy_process_group)
        ranks = Ranks()
        if ranks.index:
            logging.getLogger("rltrain").setLevel(logging.WARNING)
        yield ranks


class JoinedSampler(Sampler):
    """Every rank's rollouts as one. Leaving it as a context tells the other ranks to save and stop."""

    def __init__(self, sampler: Sampler, ranks: Ranks, seed: int) -> None:
        self._sampler = sampler
        self._ranks = ranks
        self._seed = seed
        self._shards = [Shard(index, ranks.count) for index in range(ranks.count)]
        self._checksums: dict[str, int] = {}  # of each behavior's first weights
        self._is_over = False

    def __enter__(self) -> JoinedSampler:
        return self

    def __exit__(self, failure: object, *_: object) -> None:
        # After a failure the others may be in the middle of an update. They notice when this process ends.
        if not (failure or self._is_over):
            with contextlib.suppress(RltrainError):
                self._ranks.gather(None)

    def collect(self, policies: Policies, task: Task) -> Rollout:
        for name in sorted(policies.keys() - self._checksums.keys()):
            weights = torch.nn.utils.parameters_to_vector(policies[name].policy.parameters())
            self._checksums[name] = zlib.crc32(weights.numpy(force=True).tobytes())
            if self._ranks.index:  # a checkpoint gives all ranks one random state
                torch.manual_seed(zlib.crc32(name.encode(), self._seed))
        own = self._sampler.collect(policies, task)
        self._sampler.start_step()
        own.finished = [name for name, each in policies.items() if each.is_finished]
        positions = {name: (each.steps, each.updates, self._checksums[name]) for name, each in policies.items()}
        news = self._ranks.gather((own, positions))
        if None in news:
            self._is_over = True
            raise Stopped
        joined = Rollout(finished=news[0][0].finished)  # clocks and evaluations are rank 0's
        for rank, (rollout, positions) in enumerate(news):
            if positions != news[0][1]:
                raise UserError(
                    f"Rank {rank} has other weights or step counts than rank 0. They need the same torch, and "
                    "to resume or start from a checkpoint, every rank must see the same results folder."
                )
            joined.extend(self._shards[rank].adopt(rollout))
        return joined


def _loopback_interface() -> str | None:
    for name, addresses in psutil.net_if_addrs().items():
        if any(each.address == "127.0.0.1" for each in addresses):
            return name
    return None
