"""`sensors`, `layer_sizes`, `activation` and `critic`."""

import numpy as np
import onnxruntime
import pytest
import torch
from gymnasium import spaces
from torch import nn

from helpers import fill, make_trainer
from rltrain import ObservationSpec, UserError
from rltrain.algorithms.base import description
from rltrain.envs.codec import ActionCodec, ObservationCodec, behavior_spec
from rltrain.export.onnx import to_onnx
from rltrain_mocks import mock_spec, mock_steps

GRID = spaces.Box(0, 255, (7, 7, 3), np.uint8)
UNITY = mock_spec("hybrid", ["vector", "goal", "entities", "image", ObservationSpec((50,), "board")])


def trainer_with(kind="ppo", spec=UNITY, hyperparameters=(), **network):
    return make_trainer(kind, spec, network_settings=network, hyperparameters=dict(hyperparameters))


def spec_of(space):
    return behavior_spec(ObservationCodec(space), ActionCodec(spaces.Discrete(2)))


def read(space, values, **settings):
    """What the layers get of a batch of a Python env's observations."""
    sensors = {"observation": settings}
    policy = trainer_with(spec=spec_of(space), sensors=sensors, vis_encode_type="fully_connected").policy
    given = ObservationCodec(space).from_batch(values, len(values))
    return policy.body.normalizer(list(map(torch.from_numpy, given)))[0].numpy()


def counting(*shape):
    return np.arange(np.prod(shape)).reshape(shape) % 251


def test_a_symbolic_grid_as_a_vector_has_the_envs_own_numbers():
    grid = counting(2, 7, 7, 3)
    assert np.array_equal(read(GRID, grid, kind="vector"), grid.transpose(0, 3, 1, 2).reshape(2, -1))


@pytest.mark.parametrize(
    ("shape", "settings", "expected"),
    [
        ((5, 6, 2), {"kind": "image"}, counting(2, 5, 6, 2).transpose(0, 3, 1, 2)),
        ((2, 5, 6), {"kind": "image"}, counting(2, 2, 5, 6)),
        ((5, 6), {"kind": "image"}, counting(2, 1, 5, 6)),
        ((3, 5, 6, 2), {"kind": "image"}, counting(2, 3, 5, 6, 2).transpose(0, 1, 4, 2, 3).reshape(2, 6, 5, 6)),
        ((5, 6), {"kind": "entities"}, counting(2, 5, 6)),
        ((30,), {"kind": "entities", "shape": [5, 6]}, counting(2, 5, 6)),
    ],
)
def test_a_box_that_was_flattened_gets_its_axes_back(shape, settings, expected):
    assert np.array_equal(read(spaces.Box(0, 999, shape), counting(2, *shape), **settings), expected)


def test_a_flattened_image_is_normalized_like_any_vector():
    trainer = trainer_with(spec=spec_of(GRID), normalize=True, sensors={"obs_0": {"kind": "vector"}})
    grids = torch.randint(10, (4000, 3, 7, 7), dtype=torch.uint8, generator=torch.Generator().manual_seed(0))
    normalizer = trainer.policy.body.normalizer
    normalizer.update([grids])
    assert normalizer([grids])[0].mean() == pytest.approx(0, abs=0.01)
    assert normalizer([grids])[0].std() == pytest.approx(1, abs=0.01)


def test_a_sensors_name_need_not_decide_whether_it_is_a_goal():
    def weights(name, **sensors):
        spec = spec_of(spaces.Dict({"at": spaces.Box(0, 1, (2,)), name: spaces.Box(0, 1, (2,))}))
        return sum(each.numel() for each in trainer_with(spec=spec, sensors=sensors).policy.parameters())

    assert weights("goal") > 5 * weights("target")
    assert weights("goal", goal={"kind": "vector"}) == weights("target")
    assert weights("target", target={"kind": "goal"}) == weights("goal")


SENSORS = {
    "vector": {"kind": "ignore"},
    "entities": {"kind": "vector"},
    "image": {"kind": "ignore"},
    "board": {"kind": "image", "shape": [5, 5, 2], "encoder": "match3"},
}


@pytest.mark.parametrize(
    ("kind", "activation"),
    [("ppo", "tanh"), ("poca", "relu"), ("sac", "elu"), ("nsac", "leaky_relu"), ("a2s", "tanh")],
)
def test_trainers_follow_all_of_it_and_export_it(kind, activation):
    hyperparameters = {"buffer_init_steps": 32, "steps_per_update": 100} if "sac" in kind else {}
    critic = {"layer_sizes": [13, 11, 7], "activation": "swish"}
    network = {"sensors": SENSORS, "layer_sizes": [15, 10], "activation": activation, "critic": critic}
    trainer = trainer_with(kind, hyperparameters=hyperparameters, normalize=True, num_layers=2, **network)
    assert fill(trainer, 80).is_ready()
    assert np.isfinite(list(trainer.update().values())).all()
    assert list(description.unfollowed_settings(trainer)) == []
    assert {15, 10} <= {each.out_features for each in trainer.policy.modules() if isinstance(each, nn.Linear)}
    assert {13, 11, 7} <= {size for each in trainer.critic.parameters() for size in each.shape}
    assert not {15, 10} & {size for each in trainer.critic.parameters() for size in each.shape}
    assert any(type(each).__name__.lower() == activation.replace("_", "") for each in trainer.policy.modules())
    assert not any(isinstance(each, nn.Tanh | nn.ReLU | nn.ELU) for each in trainer.critic.modules())

    steps = mock_steps(UNITY, 3, rng=np.random.default_rng(0))
    mask = steps.mask.astype(np.float32)
    actions, _ = trainer.policy.step(list(map(torch.tensor, steps.observations)), torch.tensor(mask), None)
    session = onnxruntime.InferenceSession(to_onnx(trainer.policy))
    shapes = [tuple(each.shape[1:]) for each in session.get_inputs()]
    assert shapes[:-1] == [sensor.shape for sensor in UNITY.observations]
    feed = {f"obs_{index}": values.astype(np.float32) for index, values in enumerate(steps.observations)}
    feed["obs_0"] += 100  # it is left out
    (exported,) = session.run(["deterministic_continuous_actions"], feed | {"action_masks": mask})
    assert exported == pytest.approx(trainer.policy.to_env_scale(actions.mode().continuous).detach().numpy(), abs=1e-5)


def test_a_reward_signal_reads_the_sensors_as_the_policy_does():
    network = {"sensors": {"observation": {"kind": "vector"}}}
    trainer = make_trainer("ppo", spec_of(GRID), network_settings=network, reward_signals={"rnd": {}})
    assert trainer.signals.members[0].target.senses.size == 7 * 7 * 3


@pytest.mark.parametrize(
    ("sensors", "words"),
    [
        ({"bord": {"kind": "ignore"}}, "sensors.bord: there is no such sensor. Did you mean 'board'"),
        ({"vector": {"kind": "ignore"}, "obs_0": {"kind": "goal"}}, "has an entry already"),
        ({"board": {"kind": "image"}}, r"board: the shape \[50\] does not suit the kind image. Set shape"),
        ({"board": {"kind": "entities", "shape": [7, 7]}}, r"\[7, 7\] does not hold the sensor's 50 values"),
        ({"board": {"shape": [5, 10]}}, "shape is for a vector"),
        ({"board": {"encoder": "match3"}}, "only an image has an encoder"),
        ({"image": {"encoder": "resnett"}}, "Sensor 'image': .*Did you mean 'resnet'"),
        ({"image": {"encoder": "nature_cnn"}}, "Sensor 'image': .* too small .* `kind: vector`"),
        ({"image": {"kind": "entities"}}, "Choose another kind"),
        ({"entities": {"kind": "goal"}}, "cannot be a goal"),
        ({"image": {"kind": "picture"}}, "sensors.image.kind"),
        ({f"obs_{index}": {"kind": "ignore"} for index in range(5)}, "leaves out every sensor"),
    ],
)
def test_a_wrong_sensor_setting_is_named(sensors, words):
    with pytest.raises(UserError, match=words):
        trainer_with(sensors=sensors)


@pytest.mark.parametrize(
    "network",
    [{"layer_sizes": []}, {"layer_sizes": [8, 0]}, {"critic": {"layer_sizes": [8], "num_layers": 2}}],
)
def test_wrong_layer_sizes_are_refused(network):
    with pytest.raises(UserError, match="layer_sizes"):
        trainer_with(**network)


@pytest.mark.parametrize(
    ("kind", "hyperparameters", "network", "words"),
    [
        ("ppo", {"shared_critic": True}, {"critic": {"hidden_units": 8}}, "critic has no effect"),
        ("reinforce", {}, {"critic": {"hidden_units": 8}}, "critic has no effect"),
        ("ppo", {}, {"layer_sizes": [16, 8], "num_layers": 3}, "num_layers has no effect"),
        ("ppo", {}, {"layer_sizes": [8]}, "hidden_units has no effect"),
        ("nsac", {}, {"sensors": {"vector": {"kind": "goal"}}}, "sensors.vector is read as any other"),
    ],
)
def test_a_setting_that_is_not_followed_is_told(kind, hyperparameters, network, words):
    (problem,) = description.unfollowed_settings(trainer_with(kind, mock_spec(), hyperparameters, **network))
    assert words in problem


def test_the_choices_are_told():
    told = description.networks_of(trainer_with(sensors=SENSORS, critic={"num_layers": 2, "activation": "tanh"}))
    assert "policy: hidden layers [16] with swish" in told
    assert "critic: hidden layers [16, 16] with tanh" in told
    assert "sensor vector: left out" in told
    assert "sensor goal: goal vector [4]" in told
    assert "sensor board: image [2, 5, 5], through the encoder match3" in told


def test_a_space_that_is_left_out_anyway_may_be_listed():
    spec = spec_of(spaces.Dict(mission=spaces.Text(4), direction=spaces.Discrete(4)))
    policy = trainer_with(spec=spec, sensors={"mission": {"kind": "ignore"}}).policy
    assert policy.body.senses.spec == spec
