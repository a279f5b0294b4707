"""A3C-style workers. Each learns from its own experience, and updates shared weights without a lock.

The main process's trainers use the same shared weights, so reporting and checkpoints work as usual.
"""

import itertools
from pathlib import Path

import attrs
import numpy as np
import torch

from rltrain.algorithms.base import hardware
from rltrain.algorithms.base.factory import TrainerFactory
from rltrain.algorithms.base.state import optimizers_of, parts_of
from rltrain.algorithms.base.trainer import Trainer
from rltrain.config.settings import Config
from rltrain.envs.pool import EnvPool
from rltrain.play.messages import Policies, Rollout, Task
from rltrain.play.sampler import LocalSampler

ALIGNMENT = 64  # each tensor in the shared file starts at a multiple of this many bytes


class LearningSampler(LocalSampler):
    """The sampler in an A3C worker, which also updates the shared weights.

    The main process gets only rewards and the updates' stats from it, and no observations or actions.
    """

    def __init__(self, envs: EnvPool, config: Config, seed: int) -> None:
        super().__init__(envs)
        self._factory = TrainerFactory(config, seed)
        self._torch_settings = config.torch_settings
        self._trainers: dict[str, Trainer] = {}

    def collect(self, policies: Policies, task: Task) -> Rollout:
        for name, acting in policies.items():
            if name not in self._trainers:
                assert acting.shared_weights
                self._trainers[name] = trainer = self._factory.build(name, acting.policy.spec)
                share_weights(trainer, acting.shared_weights)
                hardware.compile_updates(trainer, self._torch_settings)
            # The main process's step count lags behind this worker's. Keep the higher, so that schedules never go back.
            self._trainers[name].steps = max(self._trainers[name].steps, acting.steps)
        own = {name: attrs.evolve(acting, policy=self._trainers[name].policy) for name, acting in policies.items()}
        rollout = super().collect(own, task)
        self.start_step()
        for block in rollout.blocks:
            trainer = self._trainers[block.behavior]
            before = trainer.steps
            stats = {}
            if not policies[block.behavior].is_finished:
                block.feed_to(trainer)
                stats = trainer.update() if trainer.is_ready() else {}
            block.learned = trainer.steps - before, stats
            block.decisions = None
            if block.steps:
                block.steps.observations = []  # the main process needs only the rewards
        return rollout


def share_weights(trainer: Trainer, path: Path) -> None:
    """Move a trainer's tensors into a memory-mapped file. The first caller fills it, and the others read it."""
    tensors = _learned_tensors(trainer)
    starts = list(itertools.accumulate((-(-each.nbytes // ALIGNMENT) * ALIGNMENT for each in tensors), initial=0))
    is_first = not path.exists()
    memory = np.memmap(path, np.uint8, "w+" if is_first else "r+", shape=starts.pop())
    for tensor, start in zip(tensors, starts, strict=True):
        flat = torch.frombuffer(memory, dtype=tensor.dtype, count=tensor.numel(), offset=start)
        shared = flat.as_strided(tensor.shape, torch.empty_like(tensor).stride())
        tensor.data = shared.copy_(tensor.detach()) if is_first else shared


def _learned_tensors(trainer: Trainer) -> list[torch.Tensor]:
    """List each weight, buffer and optimizer tensor once, in the same order in every process."""
    found = []
    for part in parts_of(trainer).values():
        if isinstance(part, torch.nn.Module):
            found += [*part.parameters(), *part.buffers()]
        elif isinstance(part, torch.Tensor):
            found.append(part)
    for optimizer in optimizers_of(trainer):
        found += [tensor for tensors in optimizer.state.values() for tensor in tensors]
    return [tensor for tensor in dict.fromkeys(found) if tensor.numel()]
