"""The action distributions, against values worked out by hand."""

import math

import torch
from pytest import approx

from by_hand import LOG_PEAK
from helpers import answer_with, batch_of, make_trainer
from rltrain import ActionSpec
from rltrain.networks.distributions import SquashedGaussian
from rltrain_mocks import mock_spec


def test_entropy_is_the_mean_over_dimensions_plus_the_sum_over_branches():
    trainer = make_trainer("ppo", mock_spec(ActionSpec(3, (2, 4))))
    answer_with(trainer.policy.logits, *[0.0] * 6)
    entropy = trainer.policy(batch_of(trainer, 1, mask=[[1, 1, 1, 0, 1, 1]])).entropy()
    assert entropy.item() == approx(0.5 - LOG_PEAK + math.log(2) + math.log(3))


def test_squashed_gaussian():
    distribution = SquashedGaussian(torch.tensor([[2.5]]), torch.tensor([[math.log(2)]]))
    assert distribution.mode().item() == approx(math.tanh(2.5))
    by_hand = LOG_PEAK - math.log(2) - 0.5 * ((0.5 - 2.5) / 2) ** 2 - math.log(1 - math.tanh(0.5) ** 2)
    assert distribution.log_prob(torch.tensor([[math.tanh(0.5)]])).item() == approx(by_hand, rel=1e-5)
