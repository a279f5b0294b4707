import pytest
import torch
from torch import nn

import rltrain
from helpers import RUN, make_trainer, saved, small
from rltrain.algorithms.base import hardware
from rltrain.config.settings import TorchSettings
from rltrain.networks.vision import images_in
from rltrain_mocks import mock_spec

SPEC = mock_spec("hybrid", ["image", (3,)])


def test_features_stay_float32_and_close():
    senses = make_trainer("ppo", SPEC).policy.body.senses
    observations = [torch.rand(4, *sensor.shape) for sensor in SPEC.observations]
    exact, _ = senses(observations)
    with images_in("bfloat16"):
        rounded, _ = senses(observations)
    assert not rounded.equal(exact)
    torch.testing.assert_close(rounded, exact, atol=0.02 * exact.abs().max().item(), rtol=0)
    assert rounded[:, -3:].equal(observations[1])


@pytest.mark.parametrize(
    ("settings", "in_updates"),
    [
        ({}, torch.float32),
        ({"image_precision": "bfloat16"}, torch.bfloat16),
        ({"image_precision": "bfloat16", "compile": "true"}, torch.bfloat16),
    ],
)
def test_only_updates_take_the_precision(mock_env, mocker, caplog, settings, in_updates):
    mocker.patch.object(hardware, "_has_bfloat16", return_value=True)
    with_gradients = set()
    while_acting = set()

    def note(module, inputs, output):
        if isinstance(module, nn.Conv2d) and inputs[0].shape[0] > 1:
            if output.requires_grad:
                with_gradients.add(output.dtype)
            elif len(output) <= 3:
                while_acting.add(output.dtype)

    config = {"behaviors": {"Toy": small()}, "torch_settings": settings}
    with nn.modules.module.register_module_forward_hook(note):
        rltrain.train(config, mock_env({"Toy": SPEC}, agents=3))
    assert with_gradients == {in_updates}
    assert while_acting == {torch.float32}
    assert saved().trainer["optimizer"]["counts"][1] == 0
    assert {each.dtype for each in saved().policy().parameters()} == {torch.float32}
    assert "uncompiled" not in caplog.text
    assert (RUN / "Toy.onnx").exists()


@pytest.mark.parametrize(("has_kernels", "expected"), [(True, "bfloat16"), (False, "float32")])
def test_a_cpu_without_the_kernels_stays_with_float32_and_says_so(mocker, caplog, has_kernels, expected):
    mocker.patch("torch.backends.mkldnn.is_available", return_value=True)
    mocker.patch.object(torch.ops.mkldnn, "_is_mkldnn_bf16_supported", lambda: has_kernels, create=True)
    settings = TorchSettings(image_precision="bfloat16")
    assert hardware.image_precision(make_trainer("ppo", SPEC), settings) == expected
    assert ("no quick bfloat16" in caplog.text) != has_kernels
