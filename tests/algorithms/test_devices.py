"""Choosing a device, and changing it."""

import pytest
import torch

from helpers import RUN, TOY, longer, saved, write_config
from rltrain_mocks.suite import assert_onnx_matches_policy

pytestmark = pytest.mark.slow


def test_a_missing_gpu_is_explained(cli):
    code, _, err = cli(write_config(), *TOY, "--torch-device", "cuda:99")
    assert code == 2
    assert "--torch-device cpu" in err


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")
@pytest.mark.parametrize("kind", ["ppo", "sac", "poca"])
def test_a_checkpoint_moves_between_devices(cli, kind):
    config = write_config(
        trainer_type=kind, network_settings={"normalize": True}, reward_signals={"extrinsic": {}, "rnd": {}}
    )
    for index, device in enumerate(["cuda", "cpu", "cuda"]):
        resume = longer(300 + 300 * index) if index else ()
        assert cli(config, *TOY, "--torch-device", device, "--compile", index == 2, *resume).code == 0
    assert_onnx_matches_policy(RUN / "Toy.onnx", saved().policy())
