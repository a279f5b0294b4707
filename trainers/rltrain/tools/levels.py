"""`rltrain export --levels`: makes weaker versions of a policy, and tunes each to a share of its score."""

import math
from collections.abc import Iterator, Sequence

import numpy as np
import torch
from torch import Tensor

from rltrain.errors import RltrainError
from rltrain.networks.distributions import ActionDistribution
from rltrain.networks.policy import Policy, WrapperPolicy
from rltrain.tools.grading import Grader

PERSISTENCE = 0.95  # the correlation of an error with that of the decision before
ERROR_SIZES = [0, 0.25, 0.5, 1, 2, 4, 8, 16, 32, 64]  # in standard deviations of each feature
REFINEMENTS = 6  # measurements for each level
TYPICAL_SLOPE = 0.4  # the share that is lost when the logarithm of the error's size rises by 1
SPREAD_STEPS = 2000  # to measure the features' standard deviations


class MisjudgingPolicy(WrapperPolicy):
    """A policy that misjudges its situation: its features get a random error, which drifts slowly.

    It thus acts with purpose on a wrong belief, whereas fresh noise at each decision would make it twitch. Its memory
    holds a flag that is 0 at an episode's start, the error, and the original's memory.
    """

    def __init__(self, original: Policy, error_std: Tensor) -> None:
        """`error_std` is [original.body.size]."""
        super().__init__(original, extra_memory=1 + len(error_std))
        self.original = original
        self.error_std = error_std

    def step(
        self, observations: Sequence[Tensor], mask: Tensor, memory: Tensor | None
    ) -> tuple[ActionDistribution, Tensor | None]:
        assert memory is not None
        end = 1 + len(self.error_std)
        state = memory.reshape(-1, self.body.memory_size)
        features, own = self.original.body.step(observations, memory[:, :, end:])
        kept = PERSISTENCE * state[:, :1]  # [n, 1]; 0 at the start, so that the first error has its full size
        error = kept * state[:, 1:end] + (1 - kept * kept).sqrt() * torch.randn_like(features)
        # Not `ones_like`: Barracuda would turn that into a constant for a batch of one agent.
        parts = [kept * 0 + 1, error] + ([] if own is None else [own.flatten(1)])
        return self.original.distribution(features + error * self.error_std, mask), torch.cat(parts, dim=1)[:, None]

    def to_env_scale(self, continuous: Tensor) -> Tensor:
        return self.original.to_env_scale(continuous)


def at_levels(grader: Grader, levels: Sequence[float]) -> Iterator[Policy]:
    """Yield a policy for each level. `grader` turns it into a share of the way from random play to the trained one."""
    wanted = list(map(grader.share_at, levels))
    trained = grader.trained
    buffer = grader.new_buffer(SPREAD_STEPS, trained.body.memory_size)
    grader.record(trained, buffer, SPREAD_STEPS)
    spread = trained.body(buffer.sample(SPREAD_STEPS, np.random.default_rng(0))).std(dim=0)

    def share_with(size: float, part: int) -> float:
        return grader.grade(MisjudgingPolicy(trained, size * spread), math.ceil(grader.episodes / part)).share

    shares = [1.0]  # at the first of `ERROR_SIZES`, and so on
    for level, share in zip(levels, wanted, strict=True):
        if share == 1:
            yield trained
            continue
        while min(shares) > share:
            if len(shares) == len(ERROR_SIZES):
                raise RltrainError(f"No model that can be made is as weak as level {level:g}. Ask for a higher one.")
            shares.append(share_with(ERROR_SIZES[len(shares)], 8))
        size = float(np.interp(share, sorted(shares), ERROR_SIZES[len(shares) - 1 :: -1]))
        for count in range(1, REFINEMENTS + 1):  # steps of 1 / count average the noise out (Robbins and Monro, 1951)
            size *= math.exp((share_with(size, 4) - share) / (TYPICAL_SLOPE * count))
        yield MisjudgingPolicy(trained, size * spread)
