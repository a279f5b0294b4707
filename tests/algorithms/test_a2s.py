"""A2S: its loss, its choice of actions, and its way back after a collapse."""

import math

import numpy as np
import pytest
import torch
from pytest import approx

from by_hand import BOTH, LINE, LOG_PEAK
from helpers import answer_with, batch_of, fill, make_trainer
from rltrain import Status
from rltrain.algorithms.base.state import load_trainer_state, trainer_state
from rltrain.play.actor import Actor
from rltrain_mocks import mock_steps


def test_a2s_loss_and_pick():
    trainer = make_trainer("a2s", LINE, hyperparameters={"beta": 0, "suggestion_weight": 0.5})
    for layer, output in ((trainer.policy.mean, 0.0), (trainer.policy.q_network[1], 2.0), (trainer.critic.head, 1.0)):
        answer_with(layer, output)
    total, _ = trainer.loss(
        batch_of(
            trainer,
            1,
            continuous=[[1]],
            env_continuous=[[1 / 3]],
            log_prob=[[LOG_PEAK - 0.6]],
            advantage=[[3]],
            returns=[[7]],
        )
    )
    assert total.item() == approx(-3 * math.exp(0.1) - 0.5 * (LOG_PEAK - 0.5) + 0.5 * ((3 - 7) ** 2 + (1 - 7) ** 2))

    trainer.policy.q = lambda features, action: action.continuous
    picks = trainer.policy.step([torch.zeros(5000, 4)], torch.ones(5000, 0), None)[0].sample().continuous
    assert picks.mean().item() == approx(1.163, abs=0.04)  # the expected largest of five unit Gaussians


def test_a2s_goes_back_to_its_best_networks_after_a_clear_fall():
    trainer = make_trainer("a2s", LINE, hyperparameters={"learning_rate_schedule": "constant"}, time_horizon=4)
    best = trainer.policy.mean.weight.clone()
    noise = np.tile([-1.0, 1.0], 10)
    for score, is_restored in ((10, False), (9.5, False), (5, True)):
        fill(trainer, 21).on_episodes(score + noise)
        trainer.update()
        assert torch.equal(trainer.policy.mean.weight, best) == is_restored
    assert trainer.scheduled_learning_rate(1) == 0.7


def a2s_rate_factor_after(trainer, *scores):
    for score in scores:
        fill(trainer, 21).on_episodes(score + np.tile([-1.0, 1.0], 10))
        trainer.update()
    return trainer.rate_factor


@pytest.mark.parametrize("is_resumed", [False, True])
def test_a2s_does_not_take_a_harder_lesson_for_a_collapse(is_resumed):
    trainer = make_trainer("a2s", LINE, time_horizon=4)
    a2s_rate_factor_after(trainer, 10)
    trainer.on_episodes(np.full(200, 10.0))
    trainer.on_new_lesson()
    if is_resumed:
        state = trainer_state(trainer)
        trainer = make_trainer("a2s", LINE, time_horizon=4)
        load_trainer_state(trainer, state)
    assert a2s_rate_factor_after(trainer, 2, 2) == 1
    assert a2s_rate_factor_after(trainer, -5) == 0.7


def test_a2s_does_not_score_episodes_that_began_in_an_earlier_lesson():
    trainer = make_trainer("a2s", LINE, hyperparameters={"restore_episodes": 4}, time_horizon=4)
    trainer.on_new_lesson()
    for score in (10.0, 2.0):
        fill(trainer, 10).observe(mock_steps(LINE, 4, [Status.TERMINATED] * 4), None)
        trainer.on_episodes(np.full(4, score))
    trainer.update()
    assert trainer.best_score == 2


def test_a2s_does_not_take_a_stronger_opponent_for_a_collapse():
    assert a2s_rate_factor_after(make_trainer("a2s", LINE, time_horizon=4, self_play={}), 10, 2) == 1


def test_a2s_takes_a_share_of_random_actions_while_it_trains():
    trainer = make_trainer("a2s", BOTH, hyperparameters={"random_share": 0.4})
    steps = mock_steps(BOTH, 4000)
    answer_with(trainer.policy.mean, 30.0)
    trainer.advance(150)
    taken = Actor(trainer.policy).act(trainer.policy, steps, False, True)
    assert (taken.env_continuous < 1).mean() == approx(0.2, abs=0.03)
    assert steps.mask[np.arange(4000), taken.action.discrete[:, 0]].all()
