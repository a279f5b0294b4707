"""Taking over an ML-Agents checkpoint. test_official.py does the same with real ones."""

from pathlib import Path

import pytest
import torch
from torch.nn import functional

from helpers import saved, write_config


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
        ({"normalize": True, "hidden_units": 8}, "must be [8, 5]"),
        ({"normalize": True, "num_layers": 2}, "4 are needed"),
    ],
)
def test_a_misfit_is_explained(cli, theirs, network, words):
    code, _, err = cli(write_config(network_settings=network), "--env", "toy:hybrid", "--initialize-from", "theirs")
    assert code == 2
    assert words in err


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
