"""A GPU that cannot run, and networks that cannot fit in memory."""

import psutil
import pytest
import torch

from helpers import RUN, TOY, write_config

NO_KERNEL = "CUDA error: no kernel image is available for execution on the device"
CAMERA = ["--set", "env_settings.env_kwargs.sensor=image"]


@pytest.fixture
def old_card(mocker):
    """Torch sees it, and fails at its first kernel."""
    ones = torch.ones

    def failing(*sizes, **options):
        if str(options.get("device")).startswith("cuda"):
            raise RuntimeError(NO_KERNEL)
        return ones(*sizes, **options)

    mocker.patch("torch.cuda.is_available", return_value=True)
    mocker.patch("torch.cuda.device_count", return_value=1)
    mocker.patch("torch.ones", failing)


def test_a_gpu_that_cannot_run_is_passed_over_for_the_cpu(cli, old_card):
    result = cli(write_config(max_steps=10), *TOY, *CAMERA)
    assert result.code == 0
    assert "with ppo on cpu" in result.out + result.err
    assert NO_KERNEL in result.err
    assert "cu126" in result.err


def test_a_named_gpu_that_cannot_run_is_refused(cli, old_card):
    result = cli(write_config(), *TOY, "--torch-device", "cuda")
    assert result.code == 2
    assert "cu126" in result.err
    assert not (RUN / "configuration.yaml").exists()


@pytest.mark.parametrize(
    "setting",
    [
        "network_settings.hidden_units=1e6",
        "network_settings.hidden_units=1e18",
        "network_settings.hidden_units=3000",  # it could be allocated, but not trained
        "network_settings.layer_sizes=[8, 9e18]",
        "network_settings.memory={memory_size: 1e6, sequence_length: 2}",
        "network_settings.critic.hidden_units=1e6",
        "reward_signals.curiosity.network_settings.hidden_units=1e6",
        "hyperparameters.buffer_size=1e15",
        "hyperparameters.buffer_size=9e18",
    ],
)
def test_what_cannot_fit_in_memory_is_refused_with_the_cure(cli, mocker, setting):
    mocker.patch("psutil.virtual_memory", return_value=psutil.virtual_memory()._replace(available=100 << 20))
    two_layers = "behaviors.*.network_settings.num_layers=2"
    result = cli(write_config(max_steps=10), *TOY, "--set", two_layers, "--set", f"behaviors.*.{setting}")
    assert result.code == 2
    assert "do not fit in memory" in result.err
    assert "Lower hidden_units" in result.err


def test_a_million_layers_are_refused_before_any_is_built(cli):
    assert "must be from 0 to 1000" in cli("check", write_config(network_settings={"num_layers": 10**6})).err


def test_an_update_that_runs_out_of_memory_names_the_cure(cli, mocker):
    mocker.patch("rltrain.optim.optimizer.Adam.minimize", side_effect=lambda *_, **__: torch.empty(10**15))
    assert "do not fit in memory" in cli(write_config(), *TOY).err
