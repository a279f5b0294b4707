"""DDPG, TD3 and D4PG, against values worked out by hand."""

import math

import numpy as np
import pytest
import torch
from pytest import approx

from by_hand import LINE, off_policy_batch, pin_q
from helpers import answer_with, fill, make_trainer
from rltrain.algorithms.d4pg import project
from rltrain.play.actor import Actor
from rltrain_mocks import mock_steps


@pytest.mark.parametrize(("twin", "loss"), [(False, (1 - 4) ** 2), (True, (1 - 3) ** 2 + (2 - 3) ** 2)])
def test_ddpg(twin, loss):
    trainer = make_trainer("ddpg", LINE, hyperparameters={"twin_critics": twin})
    pin_q(trainer.critic, *[[1.0], [2.0]][: 1 + twin])
    pin_q(trainer.target_critic, *[[6.0], [4.0]][: 1 + twin])
    assert trainer.critic_loss(off_policy_batch(trainer))[0].item() == loss
    assert trainer.loss(off_policy_batch(trainer))[0].item() == -1


def test_td3_delays_the_actor_and_targets_move_by_tau():
    settings = {"policy_delay": 3, "tau": 0.25, "buffer_init_steps": 0, "target_noise": 0.2, "steps_per_update": 4}
    trainer = fill(make_trainer("ddpg", LINE, hyperparameters=settings), 9)
    assert trainer.is_ready()
    before = trainer.target_critic.biases[0].clone()
    trainer.update()
    torch.testing.assert_close(trainer.target_critic.biases[0], 0.75 * before + 0.25 * trainer.critic.biases[0])
    fill(trainer, 5).update()
    assert trainer.optimizer.state["counts"][0] == 2
    assert trainer.critic_optimizer.state["counts"][0] == 6


def test_td3_moves_its_targets_only_with_the_actor():
    settings = {"policy_delay": 3, "buffer_init_steps": 0, "steps_per_update": 4}
    trainer = fill(make_trainer("ddpg", LINE, hyperparameters=settings), 8)
    moves = []
    for _ in range(5):
        before = [trainer.target_critic.biases[0].clone(), trainer.target_policy.head.bias.clone()]
        assert fill(trainer, 1).is_ready()
        trainer.update()
        after = [trainer.target_critic.biases[0], trainer.target_policy.head.bias]
        moves.append(sum(not torch.equal(*pair) for pair in zip(before, after, strict=True)))
    assert moves == [2, 0, 0, 2, 0]


@pytest.mark.parametrize(("noise", "correlation"), [("gaussian", 0), ("ornstein_uhlenbeck", 0.85)])
def test_ddpg_warms_up_at_random_then_explores_with_decaying_noise(noise, correlation):
    settings = {"noise": noise, "noise_std": 0.1, "final_noise_std": 0, "buffer_init_steps": 10}
    trainer = make_trainer("ddpg", LINE, hyperparameters=settings)
    answer_with(trainer.policy.head, 0.0)
    actor = Actor(trainer.policy)
    steps = mock_steps(LINE, 4000)
    assert actor.act(trainer.policy, steps, False, True).env_continuous.std() == approx(1 / math.sqrt(3), rel=0.05)
    trainer.advance(150)
    first, second = (actor.act(trainer.policy, steps, False, True).env_continuous[:, 0] for _ in range(2))
    assert first.std() == approx(0.05, rel=0.05)
    assert np.polyfit(first, second, 1)[0] == approx(correlation, abs=0.05)
    assert not actor.act(trainer.policy, steps, False, learning=False).env_continuous.any()


def test_categorical_projection():
    support = torch.tensor([0.0, 1, 2])
    probabilities = torch.tensor([0.5, 0.3, 0.2])
    assert project(torch.tensor([0.25, 1, 7]), probabilities, support).tolist() == approx([0.375, 0.425, 0.2])
    assert project(torch.tensor([-3.0, -3, 2]), probabilities, support).tolist() == approx([0.8, 0, 0.2])


def test_d4pg():
    trainer = make_trainer("d4pg", LINE, hyperparameters={"v_min": 0, "v_max": 2, "num_atoms": 3})
    pin_q(trainer.target_critic, [0.0, 0.0, 0.0])  # returns of 1, 1.5 and 2 project to [0, 1/2, 1/2]
    pin_q(trainer.critic, [0.0, 0.0, math.log(2)])
    assert trainer.critic_loss(off_policy_batch(trainer))[0].item() == approx(-0.5 * (math.log(0.25) + math.log(0.5)))
    assert trainer.loss(off_policy_batch(trainer))[0].item() == approx(-(0.25 + 2 * 0.5))
