"""PPO and the on-policy cycle, against values worked out by hand."""

import math

import numpy as np
import pytest
import torch
from pytest import approx

from by_hand import BOTH, COIN, LINE, LOG_HALF, LOG_PEAK, numbers
from helpers import answer_with, batch_of, fill, make_trainer


def test_ppo_clips_each_action_on_its_own():
    trainer = make_trainer("ppo", BOTH, hyperparameters={"beta": 0.1})
    for layer, outputs in (
        (trainer.policy.mean, [0.0]),
        (trainer.policy.logits, [0.0, 0.0]),
        (trainer.critic.head, [1.0]),
    ):
        answer_with(layer, *outputs)
    old = [[LOG_PEAK - math.log(ratio), LOG_HALF - math.log(other)] for ratio, other in ((1.5, 0.9), (0.5, 1.5))]
    total, stats = trainer.loss(batch_of(trainer, 2, log_prob=old, advantage=[[2], [-1]], returns=[[4], [0]]))
    policy_loss = -(1.2 * 2 + 0.9 * 2 + 0.8 * -1 + 1.5 * -1) / 4
    entropy = (0.5 - LOG_PEAK) - LOG_HALF
    assert numbers(stats) == approx({"Policy Loss": 0.475, "Value Loss": (9 + 1) / 2, "Entropy": entropy, "Beta": 0.1})
    assert total.item() == approx(policy_loss + 0.5 * 5 - 0.1 * entropy)


@pytest.mark.parametrize(("epsilon", "halfway"), [(0.3, 0.2), (0.05, 0.05)])
def test_schedules_fall_linearly_and_never_rise(epsilon, halfway):
    trainer = make_trainer("ppo", hyperparameters={"epsilon": epsilon, "learning_rate": 0.002}, max_steps=1000)
    trainer.advance(500)
    assert float(trainer.epsilon) == approx(halfway)
    assert trainer.scheduled_learning_rate(0.002) == approx(0.001)


def test_kl_penalty(mocker):
    trainer = make_trainer("ppo", COIN, hyperparameters={"objective": "kl_penalty", "desired_kl": 0.01})
    trainer.kl_coefficient.fill_(3)
    objective = trainer.objective(torch.tensor([[math.log(2)]]), torch.tensor([[5.0]]))
    assert objective.item() == approx(2 * 5 - 3 * (2 - 1 - math.log(2)))
    mocker.patch.object(trainer, "kl_from_actor", side_effect=[0.016, 0.014, 0.007, 0.006])
    assert [float(trainer.after_epochs(None)["Policy/KL Coefficient"]) for _ in range(4)] == [6, 6, 6, 3]


@pytest.mark.parametrize(("kl", "factor"), [(0.021, 1 / 1.5), (0.019, 1), (0.006, 1), (0.004, 1.5)])
def test_adaptive_learning_rate(mocker, kl, factor):
    trainer = fill(
        make_trainer("ppo", hyperparameters={"learning_rate_schedule": "adaptive", "num_epoch": 2}, time_horizon=4), 20
    )
    mocker.patch.object(trainer, "kl_from_actor", return_value=kl)
    assert trainer.update()["Policy/Learning Rate"] == approx(3e-4 * factor)


@pytest.mark.parametrize(("kind", "std"), [("fixed", 0.8), ("linear", 0.5), ("learned", 0.8), ("network", 0.8)])
def test_action_std(kind, std):
    trainer = make_trainer("ppo", LINE, hyperparameters={"action_std": kind, "initial_std": 0.8, "final_std": 0.2})
    trainer.advance(150)
    log_std = trainer.policy(batch_of(trainer, 1)).continuous.log_std
    assert log_std.exp().item() == approx(std)
    assert log_std.requires_grad == (kind in ("learned", "network"))


def test_advantages_are_averaged_over_signals_then_standardized_once():
    trainer = fill(make_trainer("ppo", reward_signals={"extrinsic": {}, "rnd": {"gamma": 0.5}}, time_horizon=4), 21)
    rows = trainer.buffer.finished_rows()
    trainer.estimate_targets(rows)
    raw = (trainer.buffer["returns"][rows] - trainer.run_critic()[rows]).mean(axis=1)
    assert trainer.buffer["advantage"][rows, 0] == approx((raw - raw.mean()) / raw.std(), abs=1e-4)


def test_ppo_waits_until_finished_segments_exceed_the_buffer():
    trainer = fill(make_trainer("ppo", time_horizon=8), 24)  # four agents, each 23 steps in
    assert trainer.steps == 64
    assert not trainer.is_ready()
    assert fill(trainer, 1).steps == 96
    assert trainer.is_ready()


def test_a_recurrent_critic_keeps_a_memory_for_each_agent_across_updates():
    memory = {"memory": {"memory_size": 8, "sequence_length": 4}}
    trainer = fill(make_trainer("ppo", network_settings=memory, time_horizon=4), 5, agents=3)
    first = trainer.buffer["obs_0"][:12].copy()
    trainer.run_critic()
    trainer.buffer.clear()
    values = fill(trainer, 3, agents=3, seed=1).run_critic()
    for agent in range(3):
        history = torch.tensor(np.concatenate([first[agent::3], trainer.buffer["obs_0"][agent:12:3]]))
        features, _ = trainer.critic.body.step([history], torch.zeros(1, 1, 8), length=8)
        assert values[agent::3] == approx(trainer.critic.head(features)[4:].detach().numpy(), abs=1e-5)


@pytest.mark.parametrize(("max_steps", "rate"), [(500_000, 1e-10), ("auto", 1e-4)])
def test_a_linear_learning_rate_ends_above_zero_if_the_run_has_no_last_step(max_steps, rate):
    trainer = make_trainer("ppo", max_steps=max_steps)
    trainer.steps = 600_000
    assert trainer.scheduled_learning_rate(1e-3) == pytest.approx(rate)
