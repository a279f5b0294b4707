"""Taking over an ML-Agents checkpoint. test_official.py does the same with real ones."""

from pathlib import Path

import onnx
import pytest
import torch
from torch.nn import functional

from helpers import saved, write_config

HYBRID = ("--env", "toy:hybrid", "--initialize-from", "theirs")


@pytest.fixture
def theirs():
    """A policy for toy:hybrid, with one layer of 16 and a normalizer, under ML-Agents' names."""
    layers = {
        "network_body._body_endoder.seq_layers.0": (16, 5),
        "action_model._continuous_distribution.mu": (2, 16),
        "action_model._discrete_distribution.branches.0": (4, 16),
        "action_model._discrete_distribution.branches.1": (2, 16),
    }
    state = {"action_model._continuous_distribution.log_sigma": torch.randn(1, 2)}
    for name, shape in layers.items():
        state |= {f"{name}.weight": torch.randn(shape), f"{name}.bias": torch.randn(shape[0])}
    for index, size in enumerate((4, 1)):
        moments = {
            "normalization_steps": torch.tensor(10),
            "running_mean": torch.ones(size),
            "running_variance": torch.full((size,), 40.0),
        }
        state |= {
            f"network_body.observation_encoder.processors.{index}.normalizer.{key}": value
            for key, value in moments.items()
        }
    Path("results/theirs/Toy").mkdir(parents=True)
    torch.save(
        {"Policy": state, "global_step": {"_GlobalSteps__global_step": torch.tensor([9.0])}},
        "results/theirs/Toy/checkpoint.pt",
    )
    return state


def test_the_policy_computes_what_its_weights_say(cli, theirs):
    config = write_config(network_settings={"normalize": True}, max_steps=0)
    assert cli(config, "--env", "toy:hybrid", "--initialize-from", "theirs").code == 0

    def layer(name, inputs):
        (prefix,) = {key.rpartition(".")[0] for key in theirs if f"{name}." in key}
        return functional.linear(inputs, theirs[f"{prefix}.weight"], theirs[f"{prefix}.bias"])

    seen = torch.randn(3, 5)
    hidden = functional.silu(layer("seq_layers.0", (seen - 1) / 2))
    actions, _ = saved().policy().step([seen[:, :4], seen[:, 4:]], torch.ones(3, 6), None)
    torch.testing.assert_close(
        [actions.continuous.mean, actions.branches[1].logits], [layer("mu", hidden), layer("branches.1", hidden)]
    )


@pytest.mark.parametrize(
    ("network", "words"),
    [
        ({}, "normalize: true"),
        ({"normalize": True, "hidden_units": 8}, "its hidden layers are [16], and the config asks for [8]"),
        ({"normalize": True, "num_layers": 2}, "the config asks for [16, 16]"),
    ],
)
def test_a_misfit_is_explained(cli, theirs, network, words):
    code, _, err = cli(write_config(network_settings=network), "--env", "toy:hybrid", "--initialize-from", "theirs")
    assert code == 2
    assert words in err


def test_a_trainer_with_a_fixed_deviation_takes_it_too(cli, theirs):
    settings = {"trainer_type": "a2c", "hyperparameters": {"action_std": "fixed"}, "max_steps": 0}
    assert cli(write_config(network_settings={"normalize": True}, **settings), *HYBRID).code == 0
    weights = theirs["action_model._continuous_distribution.mu.weight"]
    assert torch.equal(saved().trainer["policy"]["mean.weight"], weights)


def test_resume_points_to_initialize_from(cli, theirs):
    assert "with --initialize-from" in cli(write_config(), "--env", "toy:hybrid", "--run-id", "theirs", "--resume").err


@pytest.mark.parametrize("processors", ["vector_processors", "processors"], ids=["0.23", "0.25"])
def test_a_checkpoint_from_before_0_26_is_called_too_old(cli, theirs, processors):
    renamed = {
        key.replace("_body_endoder", "linear_encoder").replace("observation_encoder.processors", processors): value
        for key, value in theirs.items()
    }
    torch.save({"Policy": renamed}, "results/theirs/Toy/checkpoint.pt")
    config = write_config(network_settings={"normalize": True})
    result = cli(config, "--env", "toy:hybrid", "--initialize-from", "theirs")
    assert result.code == 2
    assert "is too old: mlagents 0.25 or earlier wrote it" in result.err


def test_without_a_model_the_normalizers_tell_the_old_sensors(cli, theirs):
    assert cli(write_config(network_settings={"normalize": True}, max_steps=0), *HYBRID, "--run-id", "same").code == 0
    config = write_config(network_settings={"normalize": True, "hidden_units": 24}, max_steps=0)
    result = cli(config, *HYBRID, "--set", "env_settings.env_kwargs.sensor=entities")
    assert "dropped  vector [4]" in result.err
    assert "widened  hidden_units from 16 to 24" in result.err

    clock = torch.randn(3, 1)
    before, _ = saved(run="results/same").policy().step([torch.ones(3, 4), clock], torch.ones(3, 6), None)
    after, _ = saved().policy().step([torch.randn(3, 6, 5), clock], torch.ones(3, 6), None)
    torch.testing.assert_close(after.continuous.mean, before.continuous.mean)


def test_the_model_beside_it_tells_the_old_sensors(cli, theirs):
    """Its first layer alone would fit sensors of 4 and 1 as well."""
    plain = {key: value for key, value in theirs.items() if "normalizer" not in key}
    torch.save({"Policy": plain}, "results/theirs/Toy/checkpoint.pt")
    inputs = [onnx.helper.make_tensor_value_info(f"obs_{i}", 1, ["batch", size]) for i, size in enumerate((1, 4))]
    onnx.save(onnx.helper.make_model(onnx.helper.make_graph([], "theirs", inputs, [])), "results/theirs/Toy.onnx")
    assert cli(write_config(max_steps=0), *HYBRID).code == 0
    weights = theirs["network_body._body_endoder.seq_layers.0.weight"]
    assert torch.equal(saved().trainer["policy"]["body.hidden.layers.0.weight"], weights[:, [1, 2, 3, 4, 0]])


def test_auto_takes_it_as_a_teacher(cli, theirs):
    assert "the old policy plays first" in cli(write_config(max_steps=32), *HYBRID, "--auto").err
    teacher = saved().run["handover"]["policy"]
    assert torch.equal(teacher["mean.weight"], theirs["action_model._continuous_distribution.mu.weight"])
