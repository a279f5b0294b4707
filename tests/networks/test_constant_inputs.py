"""An input that never varied has no effect, and no statistic changes an input's scale abruptly."""

import numpy as np
import onnxruntime
import pytest
import torch

from helpers import make_trainer
from rltrain.algorithms.base.state import load_trainer_state, trainer_state
from rltrain.export.onnx import to_onnx
from rltrain.networks.normalizer import InputGate, RunningMoments
from rltrain.networks.shared_trunk import Whitening
from rltrain.play.actor import Actor
from rltrain_mocks import mock_spec, mock_steps

SPEC = mock_spec("continuous", [(4,)])
CONSTANTS = np.float32([0, 3])  # the last two inputs


def watch(trainer, ticks, change=lambda values: None):
    """64 agents report. The constants have the jitter of float32 arithmetic."""
    actor = Actor(trainer.policy)
    rng = np.random.default_rng(trainer.steps)
    for _ in range(ticks):
        steps = mock_steps(SPEC, 64, rng=rng)
        steps.observations[0][:, 2:] = CONSTANTS + rng.normal(size=(64, 2)) * [1e-7, 5e-7]
        change(steps.observations[0])
        trainer.observe(steps, actor.act(trainer.policy, steps, False, True))
    return trainer


def trainer_of(kind="sac", normalize=True):
    return make_trainer(kind, SPEC, hyperparameters={"buffer_size": 1000}, network_settings={"normalize": normalize})


def effect(policy, moved):
    """The largest change of the action, when the inputs move by that much."""
    observations = torch.tensor([[0.3, -0.2, *CONSTANTS]]) + torch.tensor([[0.0] * 4, moved])
    with torch.no_grad():
        before, after = policy.step([observations], torch.ones(2, 0), None)[0].mode().continuous
    return float((after - before).abs().max())


@pytest.mark.parametrize("normalize", [True, False])
@pytest.mark.parametrize("kind", ["ppo", "sac", "nsac", "ddpg", "poca"])
def test_a_constant_input_has_no_effect(kind, normalize):
    policy = watch(trainer_of(kind, normalize), 10).policy
    assert effect(policy, [0, 0, 1e-7, 0]) == effect(policy, [0, 0, 90, -3]) == 0
    assert effect(policy, [1, 0, 0, 0]) > 0


@pytest.mark.parametrize(("kind", "normalize"), [("ppo", False), ("nsac", True)])
def test_it_has_none_in_the_exported_model(kind, normalize):
    model = onnxruntime.InferenceSession(to_onnx(watch(trainer_of(kind, normalize), 10).policy))
    observations = np.float32([[0.3, -0.2, *CONSTANTS], [0.3, -0.2, 90, 0], [1.3, -0.2, *CONSTANTS]])
    ((plain, moved, other),) = model.run(["deterministic_continuous_actions"], {"obs_0": observations})
    np.testing.assert_array_equal(moved, plain)
    assert (other != plain).any()


@pytest.mark.parametrize("normalize", [True, False])
def test_an_input_that_comes_alive_fades_in(normalize):
    def come_alive(values):
        values[:, 2] = values[:, 0] * values[:, 1]

    trainer = watch(trainer_of(normalize=normalize), 160)
    gate = trainer.policy.body.normalizer.gates["0"]
    watch(trainer, 4, come_alive)
    assert gate.gain.tolist() == pytest.approx([1, 1, 256 / 10_240, 0])
    watch(trainer, 300, come_alive)
    assert gate.gain.tolist() == [1, 1, 1, 0]


def test_the_averaged_policy_and_a_resumed_one_hide_it_too():
    trainer = watch(trainer_of("nsac"), 10)
    trainer.policy.update_average(1)
    resumed = trainer_of("nsac")
    load_trainer_state(resumed, trainer_state(trainer))
    assert effect(trainer.policy.with_averaged_weights(), [0, 0, 1, 1]) == effect(resumed.policy, [0, 0, 1, 1]) == 0


def test_a_stored_model_with_a_tiny_deviation_loses_that_input():
    state = watch(trainer_of("nsac"), 10).policy.state_dict()
    policy = trainer_of("nsac").policy
    policy.load_state_dict({name: each for name, each in state.items() if ".gates." not in name})
    assert effect(policy, [0, 0, 1e-7, 1]) == 0 < effect(policy, [1, 0, 0, 0])


def test_a_stored_model_without_statistics_keeps_all_inputs_when_it_trains_on():
    trainer = trainer_of(normalize=False)
    trainer.policy.load_state_dict({k: each for k, each in trainer.policy.state_dict().items() if ".gates." not in k})
    assert watch(trainer, 2).policy.body.normalizer.gates["0"].gain.tolist() == [1] * 4


def test_a_stored_model_with_moments_for_an_empty_sensor_loads():
    spec = mock_spec("continuous", [(4,), (0,)])
    stored, policy = (make_trainer("ppo", spec, network_settings={"normalize": True}).policy for _ in range(2))
    stored.body.normalizer.moments["0"].mean.fill_(3)
    stored.body.normalizer.moments["1"] = RunningMoments(0)
    policy.load_state_dict(stored.state_dict())
    assert policy.body.normalizer.moments["0"].mean.tolist() == [3] * 4


def test_an_input_that_varies_for_one_learner_is_open_for_all():
    gates = [InputGate(3) for _ in range(3)]  # the last has seen nothing
    gates[0].update(torch.tensor([[0.0, 0, 0], [1, 0, 0]]))
    gates[1].update(torch.tensor([[0.0, 0, 0], [0, 1, 0]]))
    gates[2].merge([each.state_dict() for each in gates])
    assert gates[2].gain.tolist() == [1, 1, 0]


def test_an_outlier_hardly_changes_a_settled_scale():
    def fall_off_the_world(values):
        values[0, 0] = -1e6

    trainer = watch(trainer_of(), 64)
    moments = trainer.policy.body.normalizer.moments["0"]
    mean, std = float(moments.mean[0]), float(moments.std[0])
    watch(trainer, 4, fall_off_the_world)
    assert std < moments.std[0] < 1.1 * std
    assert moments.mean[0] == pytest.approx(mean, abs=0.01 * std)


def test_a_lasting_change_of_scale_is_followed():
    trainer = watch(watch(trainer_of(), 64), 400, lambda values: np.multiply(values[:, 0], 30, out=values[:, 0]))
    std = trainer.policy.body.normalizer.moments["0"].std
    assert std[0] / std[1] == pytest.approx(30, rel=0.25)


@pytest.mark.parametrize(("scale", "offset"), [(0.3, 0), (0, 0), (0.1, 2), (3, 0)])
def test_whitening_leaves_unrelated_inputs_alone_whatever_their_spread_in_replay(scale, offset):
    whitening = Whitening(2)
    whitening.update(torch.randn(1024, 2) * torch.tensor([scale, 1]) + offset)
    torch.testing.assert_close(whitening.matrix, torch.eye(2), atol=0.02, rtol=0)


def test_whitening_follows_a_new_correlation_in_small_steps():
    whitening = Whitening(2)
    for _ in range(100):
        whitening.update(torch.randn(256, 2))
    for _ in range(200):
        before = whitening.matrix.clone()
        whitening.update(torch.randn(256, 1).expand(-1, 2))
        assert (whitening.matrix - before).abs().max() < 0.03
    assert whitening.matrix[0, 1] < -1
