"""Runs on a real CUDA device. They are skipped without one."""

import math

import pytest
import torch
from device_cases import CASES, OFF_POLICY, ON_POLICY, command_for
from torch import nn

import rltrain
from helpers import RUN, TOY, longer, saved, write_config
from rltrain import Adam
from rltrain_mocks.clusters import rank_variables
from rltrain_mocks.suite import PASS_MARK, assert_onnx_matches_policy

pytestmark = [pytest.mark.slow, pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")]

CUDA = ("--torch-device", "cuda")
CAMERA = ("--env", "toy:hybrid", "--set", "env_settings.env_kwargs.sensor=image", "--seed", 1)


def weights(run=RUN):
    return dict(saved(run=run).policy().named_parameters())


@pytest.mark.parametrize("kind", CASES)
def test_a_trainer_trains_and_exports(cli, kind):
    result = cli(*command_for(kind, max_steps=400), *CUDA, "--debug")
    assert result.code == 0, result.err
    assert f"with {kind} on cuda" in result.err
    assert saved().trainer["updates"]
    assert_onnx_matches_policy(RUN / "Toy.onnx", saved().policy())


@pytest.mark.parametrize("kind", CASES)
def test_a_cuda_graph_learns_what_the_plain_update_does(cli, mocker, kind):
    mocker.patch("torch.backends.cudnn.deterministic", True)
    replay = mocker.spy(torch.cuda.CUDAGraph, "replay")
    command = [*command_for(kind, max_steps=800), *CUDA, "--seed", 1]
    assert cli(*command, "--run-id", "plain").code == 0
    result = cli(*command, "--compile", "true")
    assert result.code == 0, result.err
    assert "runs uncompiled" not in result.err
    assert replay.call_count
    torch.testing.assert_close(weights(), weights("results/plain"), rtol=0, atol=1e-4)


def test_adam_clips_and_skips_as_on_the_cpu():
    def stepped(device):
        weight = nn.Parameter(torch.tensor([1.0, -2.0], device=device))
        optimizer = Adam([weight], 0.1, max_grad_norm=3)
        for scale in (1, math.nan, 5, math.inf, 0.1):
            optimizer.minimize(lambda scale=scale: (scale * weight.square().sum(), {}))
        return weight, optimizer.state

    torch.testing.assert_close(stepped("cuda"), stepped("cpu"), check_device=False)


@pytest.mark.parametrize(
    "flags",
    [
        (),
        ("--compile", "true"),
        ("--workers", 2),
        ("--set", "behaviors.*.threaded=true"),
        ("--set", "torch_settings.image_precision=bfloat16"),
        ("--auto", "--set", "behaviors.*.max_steps=2500"),
    ],
    ids=str,
)
def test_a_camera_is_learned_on_cuda_unasked(cli, flags):
    config = write_config(max_steps=8000, hyperparameters={"buffer_size": 128, "learning_rate": 1e-3})
    result = cli(config, *CAMERA, *flags)
    assert result.code == 0, result.err
    assert " on cuda" in result.err
    assert rltrain.evaluate(RUN)["Toy"].mean >= PASS_MARK


@pytest.mark.parametrize("kind", ["ppo", "sac", "nsac", "poca"])
def test_a_checkpoint_moves_between_devices(cli, kind):
    config = write_config(
        trainer_type=kind, network_settings={"normalize": True}, reward_signals={"extrinsic": {}, "rnd": {}}
    )
    for index, device in enumerate(["cuda", "cpu", "cuda"]):
        resume = longer(300 + 300 * index) if index else ()
        assert cli(config, *TOY, "--torch-device", device, "--compile", index == 2, *resume).code == 0
    assert_onnx_matches_policy(RUN / "Toy.onnx", saved().policy())


def test_a_machine_without_a_gpu_resumes_the_run(cli, spawn):
    config = write_config(trainer_type="sac", hyperparameters=OFF_POLICY | {"save_replay_buffer": True})
    assert cli(config, *CAMERA).code == 0
    resumed = spawn(config, *CAMERA, *longer(600), env={"CUDA_VISIBLE_DEVICES": ""})
    assert resumed.finish() == 0, resumed.output
    assert saved().step >= 600


def test_a_policy_is_widened_and_handed_over(cli):
    config = write_config(hyperparameters=ON_POLICY, network_settings={"normalize": True})
    assert cli(config, *TOY, *CUDA).code == 0
    start = (*TOY, *CUDA, "--initialize-from", "ppo")
    assert cli(config, *start, "--run-id", "wider", "--set", "behaviors.*.network_settings.hidden_units=24").code == 0
    student = write_config(path="nsac.yaml", trainer_type="nsac", hyperparameters=OFF_POLICY)
    assert cli(student, *start, "--run-id", "student").code == 0
    assert saved(run="results/student").run["handover"]["optimizer"]["counts"][0]


def test_self_play_swaps_opponents(cli, standin):
    self_play = {"save_steps": 100, "swap_steps": 50, "team_change": 200}
    config = write_config(None, max_steps=800, self_play=self_play)
    result = cli(config, *CUDA, "--env", standin, "--env-args", "--scene", "duel")
    assert result.code == 0, result.err


@pytest.mark.parametrize("kind", ["ppo", "sac"])
def test_two_ranks_train_on_cuda(spawn, kind):
    config = write_config(trainer_type=kind, max_steps=600, network_settings={"normalize": True})
    with rank_variables(2) as variables:
        ranks = [spawn(config, *TOY, *CUDA, env=env) for env in variables]
        for rank in ranks:
            assert rank.finish() == 0, [each.output for each in ranks]
    assert saved().trainer["updates"]
