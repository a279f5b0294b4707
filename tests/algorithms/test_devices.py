"""Choosing a device."""

import pytest

from helpers import TOY, make_trainer, write_config
from rltrain.algorithms.base import hardware
from rltrain.config.settings import TorchSettings
from rltrain_mocks import mock_spec

pytestmark = pytest.mark.slow


@pytest.mark.parametrize("device", ["cuda:99", "mps"])
def test_a_missing_gpu_is_explained(cli, mocker, device):
    mocker.patch("torch.mps.is_available", return_value=False)
    code, _, err = cli(write_config(), *TOY, "--torch-device", device)
    assert code == 2
    assert "--torch-device cpu" in err


def device_chosen(kind="ppo", sensor=(8,), units=128, named=None, is_shared=False, **hyperparameters):
    def build(device):
        network = {"hidden_units": units, "num_layers": 2}
        settings = {"buffer_size": 8192} | hyperparameters
        trainer = make_trainer(kind, mock_spec("hybrid", [sensor]), hyperparameters=settings, network_settings=network)
        trainer.device = device
        return trainer

    return hardware.built_on_best_device(build, TorchSettings(device=named), is_shared).device.type


@pytest.mark.parametrize(
    ("work", "device"),
    [
        ({"batch_size": 1024}, "cpu"),
        ({"batch_size": 8192}, "cuda"),
        ({"batch_size": 1024, "units": 512}, "cuda"),
        ({"batch_size": 32, "units": 512}, "cpu"),
        ({"batch_size": 128, "kind": "nsac", "critic_units": 128}, "cpu"),
        ({"batch_size": 128, "kind": "nsac", "critic_units": 1024}, "cuda"),
        ({"sensor": "image"}, "cuda"),
        ({"sensor": "image", "named": "cpu"}, "cpu"),
        ({"sensor": "image", "is_shared": True}, "cpu"),
    ],
    ids=str,
)
def test_the_device_follows_the_work(mocker, work, device):
    mocker.patch("torch.cuda.is_available", return_value=True)
    assert device_chosen(**work) == device


def test_any_work_stays_on_the_cpu_without_cuda(mocker):
    mocker.patch("torch.cuda.is_available", return_value=False)
    assert device_chosen(sensor="image") == "cpu"
