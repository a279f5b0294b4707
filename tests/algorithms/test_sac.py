"""SAC's losses, against values worked out by hand."""

import math

import numpy as np
import torch
from pytest import approx

from by_hand import BOTH, LOG_HALF, LOG_PEAK, numbers, off_policy_batch, pin_q
from helpers import answer_with, batch_of, make_trainer
from rltrain import ActionSpec
from rltrain_mocks import mock_spec


def test_hybrid_sac_adds_both_entropies_to_its_target(mocker):
    mocker.patch("torch.randn_like", torch.zeros_like)
    trainer = make_trainer("sac", BOTH, hyperparameters={"init_entcoef": 0.1})
    for layer, outputs in (
        (trainer.policy.mean, [0.0]),
        (trainer.policy.std_head, [0.0]),
        (trainer.policy.logits, [0.0, 0.0]),
    ):
        answer_with(layer, *outputs)
    pin_q(trainer.critic, [1.0, 2.0], [3.0, 6.0])
    pin_q(trainer.target_critic, [4.0, 8.0], [6.0, 2.0])
    total, stats = trainer.loss(off_policy_batch(trainer, discrete=[[1]]))
    bonus = 0.1 * (-LOG_PEAK - LOG_HALF)
    target = 1 + 0.5 * ((4 + 2) / 2 + bonus)
    expected = {"Q1 Loss": 0.5 * (2 - target) ** 2, "Q2 Loss": 0.5 * (6 - target) ** 2, "Policy Loss": -(1.5 + bonus)}
    assert {name: numbers(stats)[name] for name in expected} == approx(expected, rel=1e-5)
    (slope,) = torch.autograd.grad(total, trainer.log_alpha)
    assert slope.tolist() == approx([-LOG_PEAK + 1, 0.8 * math.log(2)])  # entropy minus its target


def test_sac_takes_the_smaller_twin_for_the_whole_action():
    trainer = make_trainer("sac", mock_spec(ActionSpec(0, (2, 2))), hyperparameters={"init_entcoef": 1e-9})
    answer_with(trainer.policy.logits, 0.0, 0.0, 0.0, math.log(3))
    pin_q(trainer.critic, [0.0] * 4, [0.0] * 4)
    pin_q(trainer.target_critic, [100.0, 104.0, -100.0, -92.0], [-98.0, -98.0, 100.0, 104.0])
    batch = batch_of(trainer, 1, rewards=[[0]], discount=[[1]])
    batch.related["bootstrap"] = batch
    targets = [trainer.loss(batch)[1]["priority"].item() for _ in range(400)]
    # The four actions are worth 0, 4, 2 and 6 to one twin, and 1, 3, 1 and 3 to the other.
    assert np.mean(targets) == approx((0 + 3 * 3 + 1 + 3 * 3) / 8, abs=0.1)
