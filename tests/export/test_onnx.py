"""The ONNX file against Unity's contract, and against the policy."""

import itertools
from pathlib import Path

import attrs
import numpy as np
import onnx
import onnxruntime
import pytest
import torch

import rltrain
from helpers import RUN, answer_with, make_trainer, saved, shipped, small, write_config
from rltrain import ActionSpec, ObservationSpec, UserError, registry
from rltrain.export.onnx import UNITY_OPERATORS, ExportError, to_onnx
from rltrain_mocks import mock_spec
from rltrain_mocks.suite import assert_onnx_matches_policy


def memory(cell="lstm", size=8):
    return {"memory": cell and {"cell": cell, "memory_size": size, "sequence_length": 4}}


def export(policy):
    Path("model.onnx").write_bytes(to_onnx(policy))
    return Path("model.onnx")


def run(policy, **inputs):
    session = onnxruntime.InferenceSession(to_onnx(policy))
    values = session.run(None, {name: np.float32(each) for name, each in inputs.items()})
    return dict(zip([each.name for each in session.get_outputs()], values, strict=True))


def signature(model):
    """Each input and output: its type, and its shape without the batch axis."""
    tensors = {each.name: each.type.tensor_type for each in [*model.graph.input, *model.graph.output]}
    return {name: (each.elem_type, [axis.dim_value for axis in each.shape.dim][1:]) for name, each in tensors.items()}


KINDS = ("continuous", "discrete", "hybrid")
SENSORS = ("vector", "image", "entities")
CELLS = (None, "lstm", "gru")
# With ppo and with sac, each pair of actions, sensor and cell occurs.
MATRIX = [
    (trainer, KINDS[kind], SENSORS[sensor], CELLS[(kind + sensor + shift) % 3])
    for shift, trainer in enumerate(["ppo", "sac"])
    for kind, sensor in itertools.product(range(3), repeat=2)
]
# The other trainers share those layers, and meet each kind of actions, each sensor and each cell once.
MATRIX += [
    (trainer, "continuous" if trainer.startswith("d") else KINDS[index], SENSORS[index], CELLS[(index + shift) % 3])
    for shift, trainer in enumerate(["poca", "a2s", "ddpg", "d4pg"], start=2)
    for index in range(3)
]
MATRIX += [(trainer, "hybrid", "goal", "gru") for trainer in ("ppo", "sac", "a2c")]
MATRIX += [(trainer, "hybrid", "float_image", "gru") for trainer in ("ppo", "sac", "reinforce")]


@pytest.mark.slow
@pytest.mark.parametrize(("trainer", "actions", "sensor", "cell"), MATRIX)
def test_a_combination_updates_resumes_and_exports(mock_env, trainer, actions, sensor, cell):
    is_off_policy = issubclass(registry.load("trainers", trainer), rltrain.OffPolicyTrainer)
    settings = {"batch_size": 16, "buffer_size": 32}
    settings |= {"buffer_size": 200, "steps_per_update": 20, "buffer_init_steps": 0} if is_off_policy else {}
    behavior = small(
        trainer_type=trainer, hyperparameters=settings, network_settings=memory(cell) | {"normalize": True}
    )
    env = mock_env({"Toy": mock_spec(actions, [sensor, (3,)])}, grouped=True)
    updates = [0]
    for steps in (100, 220):
        overrides = {
            "behaviors.Toy.max_steps": steps,
            "checkpoint_settings.resume": steps > 100,
            "env_settings.seed": 1,
            "evaluation.automatic": steps > 100,  # one evaluation is enough
        }
        rltrain.train({"behaviors": {"Toy": behavior}}, env, overrides=overrides)
        updates.append(saved().trainer["updates"])
    assert updates[0] < updates[1] < updates[2]
    assert saved().trainer["optimizer"]["counts"][1] == 0, "a gradient was not finite"
    assert_onnx_matches_policy(RUN / "Toy.onnx", shipped().policy())


@pytest.mark.parametrize("encoder", ["simple", "nature_cnn", "resnet", "match3", "fully_connected"])
def test_every_encoder_exports(encoder):
    spec = mock_spec(sensors=[ObservationSpec((2, 36, 40), dtype="uint8"), (0,)])
    policy = make_trainer("ppo", spec, network_settings={"vis_encode_type": encoder}).policy
    assert_onnx_matches_policy(export(policy), policy)


def test_attention_that_trains_fused_exports_written_out():
    policy = make_trainer("ppo", mock_spec(sensors=["vector", (40, 5)])).policy
    assert_onnx_matches_policy(export(policy), policy)


def test_a_small_image_names_the_encoders_that_take_it():
    with pytest.raises(UserError, match="Use match3"):
        make_trainer("ppo", mock_spec(sensors=[(3, 8, 8)]))


def test_the_file_keeps_unitys_contract():
    spec = mock_spec(ActionSpec(2, (2, 3)), ["vector", "image", "entities", "goal"])
    policy = make_trainer("ppo", spec, network_settings=memory() | {"normalize": True}).policy
    model = onnx.load(export(policy))
    assert [each.version for each in model.opset_import] == [9]
    assert model.ir_version == 6
    assert list(Path().iterdir()) == [Path("model.onnx")]
    assert {node.op_type for node in model.graph.node} <= UNITY_OPERATORS - {"Split", "Expand", "Shape"}
    for node in model.graph.node:
        attributes = {each.name: onnx.helper.get_attribute_value(each) for each in node.attribute}
        assert node.op_type != "Softmax" or "axis" in attributes
        assert attributes.get("perm") != [0, 2, 3, 1]
    assert [node.op_type for node in model.graph.node if "recurrent_in" in node.input] == ["Transpose"]

    blank = {each.name: np.zeros([1, *signature(model)[each.name][1]]) for each in model.graph.input}
    outputs = run(policy, **blank)  # as Unity does, to read the constants and for finished agents
    assert outputs["version_number"].tolist() == [3]
    assert outputs["memory_size"].tolist() == [8]
    assert outputs["continuous_action_output_shape"].tolist() == [2]
    assert outputs["discrete_action_output_shape"].tolist() == [[2, 3]]
    assert all(np.isfinite(each).all() for each in outputs.values())
    not_floats = {name for name, each in outputs.items() if each.dtype != np.float32}
    assert not_floats == {"discrete_actions", "deterministic_discrete_actions"}


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "sensors", "actions", "cell"),
    [
        ("Walker_continuous", [(243,)], ActionSpec(39), None),
        ("Hallway_recurrent", [(105,), (3,)], ActionSpec(0, (5,)), "lstm"),
        ("PushBlockCollab_visual_poca", [(6, 20, 20), (10,)], ActionSpec(0, (7,)), None),
        ("hybrid_recurrent_v2", [(8,)], ActionSpec(2, (2, 3)), "lstm"),
        ("user_Trafiko", [(100,)], ActionSpec(0, (2, 2, 2, 2)), None),
    ],
)
def test_names_shapes_and_types_are_those_of_real_models(samples, name, sensors, actions, cell):
    policy = make_trainer("ppo", mock_spec(actions, sensors), network_settings=memory(cell, 128)).policy
    ours = signature(onnx.load(export(policy)))
    theirs = signature(onnx.load(samples / f"onnx/{name}.onnx"))
    assert theirs.items() <= ours.items()
    assert all(extra.startswith("deterministic_") for extra in ours.keys() - theirs.keys())


def test_sampling_masking_and_scaling_are_in_the_graph():
    policy = make_trainer("ppo", mock_spec(ActionSpec(2, (3,)))).policy
    answer_with(policy.mean, 0.6, 30.0)
    answer_with(policy.logits, 0.0, 9.0, np.log(3))
    outputs = run(policy, obs_0=np.zeros((8000, 4)), action_masks=np.tile([1, 0, 1], (8000, 1)))
    near, far = outputs["continuous_actions"].T
    assert near.mean() == pytest.approx(0.2, abs=0.03)
    assert near.std() == pytest.approx(1 / 3, abs=0.03)
    assert set(far) == {1}
    assert np.bincount(outputs["discrete_actions"][:, 0]) / 8000 == pytest.approx([0.25, 0, 0.75], abs=0.03)


def test_sacs_deterministic_output_is_squashed():
    policy = make_trainer("sac", mock_spec(ActionSpec(1))).policy
    answer_with(policy.mean, 2.5)
    assert run(policy, obs_0=np.zeros((1, 4)))["deterministic_continuous_actions"].item() == pytest.approx(np.tanh(2.5))


def test_a_buffer_sensor_gets_the_graph_of_its_unity_version():
    policy = make_trainer("ppo", mock_spec("continuous", ["entities"])).policy
    rows = np.random.default_rng(0).random((3, 6, 5))
    expected = run(policy, obs_0=rows)["deterministic_continuous_actions"]
    as_barracuda_has_them = rows.reshape(3, 5, 6).transpose(0, 2, 1)
    for version, fed in (
        ("2.0.1", as_barracuda_has_them),
        ("2.3.0-exp.3", as_barracuda_has_them),
        ("3.0.0-exp.1", rows),
    ):
        policy.spec = attrs.evolve(policy.spec, unity_version=version)
        assert run(policy, obs_0=fed)["deterministic_continuous_actions"] == pytest.approx(expected, abs=1e-6)


def test_an_operator_that_unity_lacks_is_named():
    policy = make_trainer("ppo").policy
    policy.body.hidden = torch.nn.Sequential(policy.body.hidden, torch.nn.GELU())
    with pytest.raises(ExportError, match="Erf"):
        to_onnx(policy)


def test_export_needs_no_environment(cli):
    cli(write_config(checkpoint_interval=100), "--env", "toy:hybrid")
    shipped = (RUN / "Toy.onnx").read_bytes()
    for file in (RUN / "Toy.onnx", RUN / "configuration.yaml"):
        file.unlink()
    assert cli("export", RUN).code == 0
    assert cli("export", RUN, "--checkpoint", 112, "--out", "out/old.onnx").code == 0
    assert (RUN / "Toy.onnx").read_bytes() == shipped
    assert Path("out/old.onnx").read_bytes() != shipped
    assert_onnx_matches_policy(Path("out/old.onnx"), saved(which="112").policy())
    assert "It has: latest, best, 112" in cli("export", RUN, "--checkpoint", 5).err
