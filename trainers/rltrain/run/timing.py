"""Times a trainer's updates on this machine, on random steps."""

import time

import numpy as np
import torch

from rltrain.algorithms.base import hardware
from rltrain.algorithms.base.off_policy import OffPolicyTrainer
from rltrain.config.settings import TorchSettings
from rltrain.play.actor import Actor
from rltrain.specs import BehaviorSpec, Steps

AGENTS = 16
MOST_PAIRS = 4
MOST_SECONDS = 1.0


def seconds_per_update(trainer: OffPolicyTrainer, group_size: int, settings: TorchSettings) -> float:
    """The trainer is of no use afterwards. The quickest pair of updates counts, as only every second has a policy's."""
    with torch.random.fork_rng(devices=[] if trainer.device.type != "cuda" else [trainer.device]):
        actor = Actor(trainer.policy)
        while not trainer.is_ready():
            steps = _random_steps(trainer.spec, trainer.rng)
            steps.group = (steps.agent // group_size + 1) * (group_size > 1)
            trainer.observe(steps, actor.act(trainer.policy, steps, deterministic=False, learning=True))
        trainer.pace(has_spare_time=True)
        pairs: list[float] = []
        with hardware.torch_threads(hardware.update_threads(trainer, settings)):
            while len(pairs) < MOST_PAIRS and (len(pairs) < 2 or sum(pairs) < MOST_SECONDS):
                started = time.perf_counter()
                trainer.update()
                trainer.update()
                pairs.append(time.perf_counter() - started)
    return min(pairs) / 2


def _random_steps(spec: BehaviorSpec, rng: np.random.Generator) -> Steps:
    observations = [rng.integers(1, 9, (AGENTS, *each.shape)).astype(each.dtype) for each in spec.observations]
    mask = np.ones((AGENTS, sum(spec.actions.branches)), bool)
    return Steps(np.arange(AGENTS), observations, mask, rng.random(AGENTS, np.float32), np.zeros(AGENTS, np.int8))
