"""POCA's baseline, by hand and in a scene that needs it."""

import numpy as np
from pytest import approx

from by_hand import COIN, numbers
from helpers import RUN, answer_with, batch_of, make_trainer, scalars, write_config
from rltrain import Batch
from rltrain.play.actor import Actor
from rltrain_mocks import mock_steps


def test_poca_clips_only_the_baseline():
    trainer = make_trainer("poca", COIN, hyperparameters={"beta": 0, "learning_rate_schedule": "constant"})
    answer_with(trainer.critic.head, 1.0)
    total, stats = trainer.loss(batch_of(trainer, 1, advantage=[[0]], returns=[[3]], baseline=[[0]]))
    assert numbers(stats)["Value Loss"] == approx(2**2)
    assert numbers(stats)["Baseline Loss"] == approx(2.8**2)
    assert total.item() == approx(0.5 * 4 + 0.25 * 2.8**2)


def test_pocas_baseline_sees_only_the_mates_actions_and_the_value_none():
    trainer = make_trainer("poca", COIN)
    steps = mock_steps(COIN, 2)
    steps.group[:] = 1
    trainer.observe(steps, Actor(trainer.policy).act(trainer.policy, steps, False, True))
    outputs = []
    for chosen in ([0, 0], [1, 0], [0, 1]):
        trainer.buffer["discrete"][:2, 0] = chosen
        outputs.append(trainer.critic(Batch(trainer.buffer, np.array([0]))).ravel().tolist())
    assert outputs[0] == outputs[1]
    assert outputs[0][0] == outputs[2][0]
    assert outputs[0][1] != outputs[2][1]


def test_poca_credits_an_agent_that_has_left(cli, standin):
    settings = {"batch_size": 128, "buffer_size": 512, "learning_rate": 5e-3, "learning_rate_schedule": "constant"}
    config = write_config(
        "Crew",
        trainer_type="poca",
        hyperparameters=settings,
        network_settings={"hidden_units": 32},
        max_steps=16_000,
        summary_freq=2000,
    )
    cli(config, "--env", standin, "--seed", 0, "--env-args", "--scene", "group", "--agents", 24)
    curves = scalars(RUN / "Crew")
    assert curves["Scene/Door Opened"][-1][1] > 0.7  # by chance, 0.25
    for tag in ("Environment/Group Cumulative Reward", "Losses/Baseline Loss", "Policy/Extrinsic Baseline Estimate"):
        assert tag in curves
