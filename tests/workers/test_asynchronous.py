"""A worker that learns, here in the test's own process."""

from pathlib import Path

import pytest

from helpers import make_trainer, small
from rltrain import EnvContext
from rltrain.config.loading import load_config
from rltrain.envs.opening import open_envs
from rltrain.play.messages import ActingPolicy, Task
from rltrain.workers.asynchronous import LearningSampler, share_weights
from rltrain_mocks import MockEnv, mock_spec


def test_the_shared_schedule_advances_between_broadcasts():
    config = load_config({"behaviors": {"Toy": small(trainer_type="a3c", max_steps=1000)}})
    trainer = make_trainer("a3c", max_steps=1000)
    share_weights(trainer, Path("weights"))
    policies = {"Toy": ActingPolicy(trainer.policy, learning=True, steps=100, shared_weights=Path("weights"))}
    with open_envs(config, lambda: MockEnv({"Toy": mock_spec()}), EnvContext()) as envs:
        sampler = LearningSampler(envs, config, seed=0)
        steps = sum(block.learned[0] for _ in range(40) for block in sampler.collect(policies, Task()).blocks)
    assert steps > 100
    assert trainer.policy.progress.item() == pytest.approx((100 + steps) / 1000)
