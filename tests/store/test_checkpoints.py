"""What a checkpoint holds, and how a run goes on from it."""

import json
import os
import shutil
from pathlib import Path

import pytest
import torch

import rltrain
from helpers import ROOT, RUN, SCRIPT, TOY, contents, longer, saved, scalars, shipped, small, write_config
from rltrain.store import checkpoint
from rltrain_mocks import mock_spec
from rltrain_mocks.suite import assert_onnx_matches_policy

pytestmark = pytest.mark.slow


@pytest.mark.parametrize("kind", ["ppo", "sac", "a2s"])
def test_resume_restores_everything(cli, mocker, kind):
    config = write_config(trainer_type=kind, network_settings={"normalize": True}, max_steps=150)
    cli(config, *TOY)
    first = saved()
    (RUN / "Toy/checkpoint.pt").unlink()
    mocker.patch("rltrain.play.actor.Actor.act", side_effect=rltrain.Stopped)  # so it is saved anew, with no step taken
    assert cli(config, *TOY, *longer(first.step + 1)).code == 0
    assert (RUN / "Toy/checkpoint.pt").exists()
    first.trainer["policy"]["progress"].fill_(first.step / (first.step + 1))
    torch.testing.assert_close(saved().trainer, first.trainer, rtol=0, atol=0)
    assert saved().run["random"]["numpy"] == first.run["random"]["numpy"]
    assert torch.equal(saved().run["random"]["torch"], first.run["random"]["torch"])
    assert saved().run["scores"]["recent"] == first.run["scores"]["recent"]


def test_resume_continues_the_schedules_and_the_curves(cli):
    config = write_config()
    cli(config, *SCRIPT)
    cli(config, *SCRIPT, *longer(600))
    steps, rates = zip(*scalars(RUN / "Toy")["Policy/Learning Rate"], strict=True)
    assert steps == (100, 200, 300, 400, 500, 600)
    assert rates[3] == pytest.approx(3e-4 * (1 - 365 / 600))


@pytest.mark.parametrize("keeps_replay", [False, True])
def test_without_saved_replay_a_resumed_run_refills_before_it_updates(cli, keeps_replay):
    settings = {
        "buffer_size": 1000,
        "buffer_init_steps": 400,
        "steps_per_update": 16,
        "save_replay_buffer": keeps_replay,
    }
    config = write_config(trainer_type="sac", hyperparameters=settings, max_steps=450)
    assert "replay buffer will grow to" in cli(config, *TOY).err
    before = saved().trainer["updates"]
    cli(config, *TOY, *longer(600))
    assert before > 0
    assert (saved().trainer["updates"] > before) == keeps_replay


@pytest.mark.parametrize(
    ("change", "words"),
    [
        ("behaviors.Toy.network_settings.hidden_units=8", "network_settings.hidden_units: was 16, is now 8"),
        ("behaviors.Toy.trainer_type=a2c", "trainer_type: was ppo, is now a2c"),
        ("behaviors.Toy.hyperparameters.shared_critic=true", "shared_critic: was False, is now True"),
        ("behaviors.Toy.behavioral_cloning.demo_path=gone.demo", "gone.demo does not exist"),
        ("env_settings.env_kwargs.sensor=image", "<- differs"),
    ],
)
def test_a_resume_that_does_not_fit_changes_nothing(cli, change, words):
    config = write_config(max_steps=20, top={"env_settings": {"env_path": "toy:hybrid"}})
    cli(config)
    before = contents(RUN)
    code, _, err = cli(config, *longer(600), "--set", change)
    assert code == 2
    assert words in err
    assert contents(RUN) == before


@pytest.mark.parametrize(
    "damage", [lambda data: data[:999], lambda data: b"", lambda data: data[:9000] + bytes(200) + data[9200:]]
)
def test_a_damaged_checkpoint_gives_way_to_the_newest_whole_one(cli, damage):
    cli(config := write_config(checkpoint_interval=100), *SCRIPT)
    for name in ("checkpoint.pt", "Toy-300.pt"):
        (RUN / "Toy" / name).write_bytes(damage((RUN / "Toy" / name).read_bytes()))
    code, _, err = cli(config, *SCRIPT, "--resume")
    assert code == 0
    assert "checkpoint.pt is cut short" in err
    assert "from step 200" in err
    assert saved().step == 300


def test_a_checkpoint_runs_no_code_and_a_newer_format_is_refused(cli):
    class Trap:
        def __reduce__(self):
            return os.mkdir, ("sprung",)

    torch.save({"format": 1, "trainer": Trap()}, "trap.pt")
    torch.save({"format": checkpoint.FORMAT + 1}, "new.pt")
    assert cli("inspect", "trap.pt").code == 2
    assert not Path("sprung").exists()
    assert "Upgrade" in cli("inspect", "new.pt").err


def test_a_run_of_format_1_still_opens_whole(cli):
    shutil.copytree(ROOT / "tests/fixtures/format-1", RUN)
    for name, step in json.loads((RUN / "steps.json").read_text()).items():
        assert_onnx_matches_policy(RUN / f"{name}.onnx", shipped(name).policy())
        assert json.loads(cli("inspect", RUN / name / "checkpoint.pt", "--json").out)["step"] == step
    code, _, err = cli(RUN / "configuration.yaml", "--env", "rltrain-standin", *longer(400))
    assert code == 0
    assert err.count("Resuming") == 2
    assert "steps of replay" in err
    assert "Warning" not in err


def test_a_run_killed_before_its_first_checkpoint_resumes_from_its_best_model(cli):
    cli(config := write_config(top={"evaluation": {"every_steps": 100}}), *SCRIPT)
    for name in ("checkpoint.pt", "Toy-300.pt"):
        (RUN / "Toy" / name).unlink()
    assert "from step 100" in cli(config, *SCRIPT, "--resume").err


def test_a_resumed_behavior_that_is_gone_is_not_waited_for_forever(mock_env):
    config = {"behaviors": {"A": small(), "B": small()}, "env_settings": {"timeout_wait": 0.2}}
    rltrain.train(config, mock_env({"A": mock_spec(), "B": mock_spec()}))
    rltrain.train(
        config,
        mock_env({"A": mock_spec()}),
        overrides={"checkpoint_settings.resume": True, "behaviors.*.max_steps": 500},
    )
    assert saved("B").step < 500 <= saved("A").step
