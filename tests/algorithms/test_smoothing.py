"""`network_settings.action_smoothing`, and the jitter that evaluations report."""

import json
from pathlib import Path

import numpy as np
import pytest
import torch

from helpers import REACH, RUN, fill, make_trainer, saved, write_config
from players import write_model
from rltrain import Batch, Deterministic
from rltrain.algorithms.base import description, hardware
from rltrain.config.settings import TorchSettings
from rltrain.export.runtime import OnnxPolicy
from rltrain.play.actor import Actor
from rltrain_mocks import mock_spec, mock_steps

MEMORY = {"memory": {"sequence_length": 4, "memory_size": 8}}


def test_the_loss_is_the_squared_change_to_the_next_decision_of_an_episode():
    trainer = fill(make_trainer("sac", network_settings={"action_smoothing": 2}), 3)
    batch = Batch(trainer.buffer, np.arange(4))
    batch["terminated"] = torch.tensor([0.0, 0, 0, 1])
    later = trainer.policy(Batch(trainer.buffer, np.arange(4, 8))).mode().continuous
    now = Deterministic(later + torch.tensor([[0.1], [-0.2], [0.0], [0.9]]))
    assert trainer.policy.smoothing_loss(batch, now).item() == pytest.approx(2 * (0.01 + 0.04) / 4)


def test_in_sequences_the_loss_skips_the_padding_and_the_gaps_between_them():
    trainer = make_trainer("ppo", network_settings={"action_smoothing": 1} | MEMORY)
    batch = Batch(trainer.buffer, np.arange(8), 4, np.array([1, 1, 1, 1, 1, 1, 0, 0]) * 8 / 6)
    now = Deterministic(3 * torch.tensor([0, 0.1, 0.1, 0.3, -0.5, -0.2, 0.9, 0.9])[:, None])  # the env gets a third
    assert trainer.policy.smoothing_loss(batch, now).item() == pytest.approx((0.01 + 0.04 + 0.09) / 6)


@pytest.mark.parametrize(("kind", "network"), [("ppo", MEMORY), ("poca", {}), ("sac", {}), ("nsac", {})])
def test_a_trainer_learns_smoother_actions_from_the_same_steps(kind, network, caplog):
    def change_after_training(smoothing):
        torch.manual_seed(0)
        learning = {"learning_rate": 0.002, "buffer_size": 128} | ({"num_epoch": 30} if kind in ("ppo", "poca") else {})
        settings = {"hyperparameters": learning, "max_steps": 10**6, "time_horizon": 8}
        trainer = make_trainer(kind, network_settings=network | {"action_smoothing": smoothing}, **settings)
        for weight in trainer.policy.parameters():  # an untrained policy is nearly constant, so make it jitter
            weight.data *= 3
        hardware.compile_updates(trainer, TorchSettings(compile="true"))
        fill(trainer, 9, agents=20)
        for _ in range(1 if kind in ("ppo", "poca") else 60):
            trainer.advance(1)
            trainer.update()
        steps = mock_steps(trainer.spec, 200, rng=np.random.default_rng(1))
        return Actor(trainer.policy).act(trainer.policy, steps, True, False).env_continuous.std(axis=0).mean()

    smooth, plain = map(change_after_training, (1000, 0))  # strong enough to outweigh the random rewards
    assert smooth < plain / 2
    assert not caplog.records


def test_a_smooth_model_samples_its_continuous_actions_only_in_training():
    policy = make_trainer("ppo", network_settings={"action_smoothing": 1}).policy
    steps = mock_steps(policy.spec, 50)
    likeliest = Actor(policy).act(policy, steps, True, False).env_action
    for player in (policy, OnnxPolicy(write_model(Path("smooth.onnx"), policy), policy)):
        sampled = Actor(player).act(player, steps, False, False).env_action
        np.testing.assert_allclose(sampled.continuous, likeliest.continuous, atol=1e-5)
        assert (sampled.discrete != likeliest.discrete).any()
    assert (Actor(policy).act(policy, steps, False, True).env_continuous != likeliest.continuous).all()


@pytest.mark.parametrize(
    ("kind", "actions", "message"), [("ddpg", "continuous", "does not learn smooth"), ("ppo", "discrete", "no effect")]
)
def test_a_trainer_that_cannot_smooth_says_so(kind, actions, message):
    trainer = make_trainer(kind, mock_spec(actions), network_settings={"action_smoothing": 1})
    (warning,) = description.unfollowed_settings(trainer)
    assert message in warning


def test_auto_keeps_the_setting_and_eval_reports_the_change_that_explain_finds(cli):
    config = write_config(None, network_settings={"action_smoothing": 1}, max_steps=30)
    cli(config, "--auto", "--set=behaviors.*.hyperparameters.steps_per_update=1", *REACH)
    assert saved("Agent").network.action_smoothing == 1
    flags = (RUN, "--seed", 1, "--json", "--episodes")
    jitter = json.loads(cli("eval", *flags, 4).out)["Agent"]["jitter"]
    actions = json.loads(cli("explain", *flags, 2).out)["Agent"]["actions"]
    assert jitter == pytest.approx(np.mean([each["change"] for each in actions]), rel=1e-3)
    assert "Jitter: " in cli("eval", RUN, "--episodes", 2).out
