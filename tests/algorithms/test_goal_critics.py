"""Q networks are conditioned on goals, but for those of runs that began without."""

import copy

import numpy as np
import pytest
import torch

from helpers import fill, make_trainer
from rltrain import Batch, QNetwork
from rltrain.algorithms.base.state import load_trainer_state, trainer_state
from rltrain_mocks import mock_spec

SPEC = mock_spec("continuous", [(3,), "goal", (2,)])
SETTINGS = {"buffer_init_steps": 0, "steps_per_update": 4, "tau": 0.5}


def trainer_with_steps(kind="sac", **network):
    return fill(make_trainer(kind, SPEC, hyperparameters=SETTINGS, network_settings=network), 9)


def update(trainer):
    assert trainer.is_ready()
    torch.manual_seed(0)
    trainer.update()


@pytest.mark.parametrize("layers", [1, 2])
@pytest.mark.parametrize(("conditioning", "has_effect"), [("hyper", True), ("none", False)])
def test_the_goal_makes_weights(conditioning, has_effect, layers):
    critic = trainer_with_steps(goal_conditioning_type=conditioning, num_layers=layers).critic
    critic.weights[0].data[:, 3:7] = 0  # the goal's way in as a plain input
    features = torch.ones(2, 9)
    features[1, 3:7] = -1
    values = critic.evaluate(features, torch.zeros(2, 2)).flatten(1)
    assert ((values[:, 0] - values[:, 1]).abs() > 1e-4).tolist() == [has_effect] * 2


def test_the_policy_is_judged_by_the_first_copy_and_does_not_train_it():
    trainer = trainer_with_steps()
    critic = trainer.critic
    features = critic.features(Batch(trainer.buffer, np.arange(5)))
    action = torch.randn(5, 2, requires_grad=True)
    judged = critic.judge(features, action)
    torch.testing.assert_close(judged, critic.evaluate(features, action)[0])
    judged.sum().backward()
    assert action.grad.abs().min() > 0
    assert all(each.grad is None for each in critic.parameters())


@pytest.mark.parametrize("kind", ["sac", "ddpg", "d4pg"])
@pytest.mark.parametrize("began_conditioned", [False, True])
def test_a_resumed_run_goes_on_with_the_critic_that_it_had(mocker, kind, began_conditioned):
    if not began_conditioned:
        build = QNetwork.__init__

        def build_unconditioned(self, *arguments, **options):
            build(self, *arguments, **options)
            self.hypernetworks = torch.nn.ModuleList()

        mocker.patch.object(QNetwork, "__init__", build_unconditioned)
    first = trainer_with_steps(kind)
    mocker.stopall()
    update(first)
    assert any("hypernetworks" in key for key in first.critic.state_dict()) == began_conditioned

    resumed = make_trainer(kind, SPEC, hyperparameters=SETTINGS)
    load_trainer_state(resumed, copy.deepcopy(trainer_state(first)))
    batch = first.sample()
    for trainer in (first, resumed):
        mocker.patch.object(trainer, "sample", return_value=batch)
        trainer.buffer = first.buffer
        torch.manual_seed(0)
        trainer._gradient_step()
    for name in ("policy", "critic", "target_critic", "optimizer"):
        torch.testing.assert_close(trainer_state(resumed)[name], trainer_state(first)[name], rtol=0, atol=0)
