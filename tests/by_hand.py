"""For losses that are worked out by hand, with the networks' outputs pinned."""

import math

import torch

from helpers import batch_of
from rltrain import ActionSpec
from rltrain_mocks import mock_spec

LOG_HALF = math.log(0.5)  # of a fair coin
LOG_PEAK = -0.5 * math.log(2 * math.pi)  # of a unit Gaussian at its mean
COIN = mock_spec(ActionSpec(0, (2,)))
LINE = mock_spec(ActionSpec(1))
BOTH = mock_spec(ActionSpec(1, (2,)))


def numbers(stats):
    return {
        tag.split("/")[-1]: value.tolist() if isinstance(value, torch.Tensor) else value for tag, value in stats.items()
    }


@torch.no_grad()
def pin_q(network, *outputs):
    """One list of outputs for each copy."""
    network.weights[-1].zero_()
    network.biases[-1].copy_(torch.tensor(outputs)[:, None])


def off_policy_batch(trainer, **columns):
    batch = batch_of(trainer, 1, rewards=[[1]], discount=[[0.5]], **columns)
    batch.related["bootstrap"] = batch_of(trainer, 1)
    return batch
