"""A2C and REINFORCE, against values worked out by hand."""

import math

import numpy as np
from pytest import approx

from by_hand import COIN
from helpers import answer_with, batch_of, make_trainer
from rltrain.play.actor import Actor
from rltrain_mocks import mock_steps


def test_a2c_and_reinforce():
    a2c, reinforce = (make_trainer(kind, COIN, hyperparameters={"beta": 0.1}) for kind in ("a2c", "reinforce"))
    answer_with(a2c.critic.head, 1.0)
    entropy = -(0.25 * math.log(0.25) + 0.75 * math.log(0.75))
    policy_loss = -(2 * math.log(0.25) - math.log(0.75)) / 2
    for trainer, value_term in ((a2c, 0.5 * 5), (reinforce, 0)):
        answer_with(trainer.policy.logits, 0.0, math.log(3))
        total, _ = trainer.loss(batch_of(trainer, 2, discrete=[[0], [1]], advantage=[[2], [-1]], returns=[[4], [0]]))
        assert total.item() == approx(policy_loss + value_term - 0.1 * entropy)


def test_reinforce_uses_whole_episodes_and_their_mean_return_as_baseline():
    settings = {"batch_size": 2, "buffer_size": 2, "min_episodes": 2}
    trainer = make_trainer(
        "reinforce", COIN, hyperparameters=settings, reward_signals={"extrinsic": {"gamma": 0.5}}, time_horizon=1
    )
    actor = Actor(trainer.policy)
    readiness = []
    for status, reward in ((0, 0), (0, 2), (1, 4), (0, 0), (1, 1)):
        steps = mock_steps(COIN, 1, [status])
        steps.reward[:] = reward
        trainer.observe(steps, actor.act(trainer.policy, steps, False, True))
        readiness.append(trainer.is_ready())
    assert readiness == [False] * 4 + [True]
    trainer.estimate_targets(rows := trainer.buffer.finished_rows())
    assert trainer.buffer["returns"][rows, 0].tolist() == [4, 4, 1]
    assert trainer.buffer["advantage"][rows, 0] == approx(np.array([1, 1, -2]) / math.sqrt(2))
