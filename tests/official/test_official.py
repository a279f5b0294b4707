"""Against the official trainer. Opt in by setting RLTRAIN_MLAGENTS_LEARN to an `mlagents-learn` 1.1.0.

As published, that program listens on every interface. Point its server at loopback first.
"""

import os
import subprocess
from pathlib import Path

import numpy as np
import onnxruntime
import pytest
import torch

from helpers import RUN, free_port, saved, scalars, write_config
from rltrain.play.actor import Actor
from rltrain_mocks import mock_steps

OFFICIAL = os.environ.get("RLTRAIN_MLAGENTS_LEARN")
pytestmark = pytest.mark.skipif(not OFFICIAL, reason="RLTRAIN_MLAGENTS_LEARN does not name an mlagents-learn")


def train_officially(standin, scene, **settings):
    config = write_config(None, **{"trainer_type": "ppo"} | settings)
    command = [
        OFFICIAL,
        config,
        "--run-id",
        "theirs",
        "--base-port",
        str(free_port()),
        "--env",
        standin,
        "--env-args",
        "--scene",
    ]
    subprocess.run([*command, *scene.split()], check=True, capture_output=True, timeout=400)
    assert "the trainer said goodbye" in Path("results/theirs/run_logs/Player-0.log").read_text()
    return config


@pytest.mark.parametrize(
    ("scene", "name", "settings", "tag"),
    [
        ("irregular", "Picker", {}, "Environment/Cumulative Reward"),
        (
            "duel",
            "Duelist",
            {"self_play": {"save_steps": 2000, "team_change": 10**6, "swap_steps": 10**6}},
            "Environment/Cumulative Reward",
        ),
    ],
)
def test_the_official_trainer_learns_the_stand_ins_scenes(standin, scene, name, settings, tag):
    sizes = {"batch_size": 128, "buffer_size": 512, "learning_rate": 3e-3}
    train_officially(
        standin,
        scene,
        hyperparameters=sizes,
        network_settings={"hidden_units": 64},
        max_steps=8000,
        summary_freq=1000,
        **settings,
    )
    curve = scalars(Path("results/theirs") / name)[tag]
    assert curve[-1][1] > curve[0][1] + 0.15


def test_the_official_trainer_sees_the_stand_ins_groups(standin):
    """It does not learn the scout's act within a short run, so this checks only what it receives and updates."""
    train_officially(standin, "group", trainer_type="poca", max_steps=1500, summary_freq=500)
    curves = scalars("results/theirs/Crew")
    assert max(value for _, value in curves["Environment/Group Cumulative Reward"]) > 0
    assert len(curves["Losses/Baseline Loss"]) == 3


@pytest.mark.parametrize(
    ("scene", "trainer", "network"),
    [
        ("ball", "ppo", {"normalize": True, "num_layers": 2}),
        ("cue --actions hybrid", "poca", {}),
        ("cue --actions hybrid --delay 2", "ppo", {"memory": {"sequence_length": 4, "memory_size": 16}}),
        ("cue --actions hybrid --sensor png", "ppo", {}),
        ("cue --actions hybrid --sensor png", "ppo", {"vis_encode_type": "resnet"}),
        ("cue --actions hybrid --sensor entities", "ppo", {}),
        ("cue --actions hybrid --sensor goal", "ppo", {"num_layers": 2}),
        ("cue --actions hybrid", "sac", {"normalize": True}),
    ],
)
def test_an_imported_policy_acts_as_the_official_model(cli, standin, scene, trainer, network):
    config = train_officially(
        standin, scene, trainer_type=trainer, network_settings=network, hyperparameters={"learning_rate": 3e-3}
    )
    flags = [
        "--initialize-from",
        "theirs",
        "--set",
        "default_settings.max_steps=0",
        "--env",
        standin,
        "--env-args",
        "--scene",
        *scene.split(),
    ]
    assert cli(config, *flags).code == 0
    (model,) = Path("results/theirs").glob("*.onnx")
    policy = saved(model.stem).policy()
    session = onnxruntime.InferenceSession(model)
    rng = np.random.default_rng(0)
    actor = Actor(policy)
    memory = np.zeros((50, 1, policy.body.memory_size))
    for _ in range(3):
        steps = mock_steps(policy.spec, 50, rng=rng)
        feed = {f"obs_{i}": each / 255 if each.dtype == np.uint8 else each for i, each in enumerate(steps.observations)}
        feed |= {"action_masks": steps.mask, "recurrent_in": memory}
        values = session.run(None, {each.name: np.float32(feed[each.name]) for each in session.get_inputs()})
        theirs = dict(zip([each.name for each in session.get_outputs()], values, strict=True))
        ours = actor.act(policy, steps, True, False)
        expected = theirs["deterministic_continuous_actions"]
        memory = theirs.get("recurrent_out", memory)
        np.testing.assert_allclose(ours.env_continuous, np.tanh(expected) if trainer == "sac" else expected, atol=1e-4)
        np.testing.assert_array_equal(
            ours.action.discrete, theirs.get("deterministic_discrete_actions", np.zeros((50, 0)))
        )
    if trainer == "ppo":
        critic = torch.load(f"results/theirs/{model.stem}/checkpoint.pt", weights_only=True)["Optimizer:critic"]
        assert torch.equal(
            saved(model.stem).trainer["critic"]["head.weight"], critic["value_heads.value_heads.extrinsic.weight"]
        )
    assert cli("check", "results/theirs/configuration.yaml").code == 0


def test_the_official_loader_opens_a_recorded_demo(cli, standin):
    scene = ("--scene", "cue", "--sensor", "png", "--actions", "hybrid", "--delay", 2)
    cli(write_config(None), "--env", standin, "--env-args", *scene)
    cli("record", RUN, "--out", "a.demo", "--episodes", 5)
    program = "from mlagents.trainers.demo_loader import *;"
    program += "s, b = demo_to_buffer('a.demo', 1); print(s.observation_specs[0].shape, b.num_experiences)"
    done = subprocess.run(
        [Path(OFFICIAL).with_name("python"), "-c", program], check=True, capture_output=True, text=True
    )
    assert done.stdout.strip() == "(3, 20, 20) 19"


@pytest.mark.parametrize(
    ("sensor", "network"),
    [("goal", {"num_layers": 2, "memory": {"sequence_length": 4, "memory_size": 16}}), ("png", {}), ("entities", {})],
)
def test_an_imported_policy_grows(cli, standin, sensor, network):
    train_officially(standin, f"cue --actions discrete --sensor {sensor}", network_settings=network, max_steps=64)
    policies = []
    for actions, width in (("discrete", 16), ("hybrid", 32)):
        config = write_config(None, network_settings=network | {"hidden_units": width}, max_steps=0)
        scene = ("--env-args", "--scene", "cue", "--actions", actions, "--sensor", sensor)
        result = cli(config, "--initialize-from", "theirs", "--run-id", actions, "--env", standin, *scene)
        (model,) = Path("results/theirs").glob("*.onnx")
        policies.append(saved(model.stem, f"results/{actions}").policy())
    assert "added    continuous actions" in result.err
    assert "start untrained" not in result.err
    steps = mock_steps(policies[0].spec, 50)
    inputs = (list(map(torch.from_numpy, steps.observations)), torch.from_numpy(steps.mask).float())
    before, after = (each.step(*inputs, torch.zeros(50, 1, each.body.memory_size))[0] for each in policies)
    torch.testing.assert_close(after.branches[0].logits, before.branches[0].logits, atol=1e-5, rtol=0)
