"""A plugin's dropout and batch normalization train only in gradient steps."""

import copy

import numpy as np
import pytest
import torch
from torch import nn

from helpers import fill, make_trainer
from rltrain.optim.compiler import RECORD_AFTER
from rltrain.play.actor import Actor
from rltrain_mocks import mock_steps


def with_layers(network, *layers):
    network.body.hidden.layers.extend(layers)
    return network


@pytest.mark.parametrize("compiled", [False, True])
def test_a_policy_and_its_opponent_act_in_evaluation_mode(compiled):
    policy = with_layers(make_trainer("ppo").policy, nn.BatchNorm1d(16), nn.Dropout(), nn.Dropout().eval())
    modes = [each.training for each in policy.modules()]
    steps = mock_steps(policy.spec, 1)
    expected = Actor(policy).act(copy.deepcopy(policy).eval(), steps, True, False).env_continuous
    actor = Actor(policy, compiled)
    for each in (policy, copy.deepcopy(policy)) * (RECORD_AFTER + 6):
        np.testing.assert_allclose(actor.act(each, steps, True, False).env_continuous, expected, rtol=1e-5)
    assert [each.training for each in policy.modules()] == modes


def test_built_in_networks_are_never_switched(mocker):
    trainer = make_trainer("ppo", network_settings={"normalize": True, "memory": {"sequence_length": 4}})
    writes = mocker.spy(nn.Module, "__setattr__")
    fill(trainer, 3)
    assert "training" not in [call.args[1] for call in writes.call_args_list]


def test_only_gradient_steps_update_batch_statistics():
    trainer = make_trainer("ppo", hyperparameters={"learning_rate_schedule": "adaptive"}, time_horizon=4)
    layers = [nn.BatchNorm1d(16), nn.BatchNorm1d(16)]
    with_layers(trainer.policy, layers[0])
    with_layers(trainer.critic, layers[1])
    fill(trainer, 21).update()
    steps_taken = trainer.optimizer.state["counts"][0]
    assert steps_taken == 6
    assert torch.stack([each.num_batches_tracked for each in layers]).tolist() == [6, 6]
