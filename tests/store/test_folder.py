"""What a run's folder holds, and what keeps it safe."""

import json
from pathlib import Path

import pytest
import torch

import rltrain
from helpers import RUN, SCRIPT, TOY, contents, longer, saved, scalars, small, write_config
from rltrain.config.loading import load_config
from rltrain.store.folder import RunFolder, folder_name
from rltrain_mocks import mock_spec


def test_the_folder_and_the_tags_are_those_of_ml_agents(cli):
    code, out, _ = cli(write_config(checkpoint_interval=100, keep_checkpoints=2), *SCRIPT)
    files = {path.relative_to(RUN).as_posix().partition(".tfevents")[0] for path in contents(RUN)}
    expected = {
        "configuration.yaml",
        "Toy.onnx",
        "report.html",
        "run_logs/timers.json",
        "run_logs/training_status.json",
        "Toy/events.out",
        "Toy/best.pt",
        "Toy/best.onnx",
        "Toy/checkpoint.pt",
        *(f"Toy/Toy-{step}.{kind}" for step in (200, 300) for kind in ("pt", "onnx")),
    }
    assert files == expected
    tags = scalars(RUN / "Toy")
    assert {tag.partition("/")[2] for tag in tags} == {
        *("Cumulative Reward", "Episode Length", "Extrinsic Reward", "Extrinsic Value Estimate", "Entropy"),
        *("Learning Rate", "Epsilon", "Beta", "Policy Loss", "Value Loss", "KL", "Clip Fraction", "Explained Variance"),
    }
    assert tags["Environment/Episode Length"] == [(100, 5), (200, 5), (300, 5)]
    assert tags["Environment/Cumulative Reward"] == [(100, 5), (200, 5), (300, 5)]
    assert json.loads((RUN / "run_logs/training_status.json").read_text())["Toy"]["final_checkpoint"]["steps"] == 300
    assert torch.load(RUN / "Toy/checkpoint.pt", weights_only=True)["format"] == 3
    assert load_config(RUN / "configuration.yaml").behaviors == load_config("config.yaml").behaviors
    assert code == 0
    assert "Toy: step 200, reward 5.000 (std 0.000)" in out
    assert "\x1b" not in out
    assert "To go faster" in out


def test_an_existing_run_needs_resume_or_force(cli):
    config = write_config()
    assert "no run to resume" in cli(config, *TOY, "--resume").err
    cli(config, *TOY)
    before = contents(RUN)
    assert cli(config, *TOY).code == 2
    assert cli(config, "--force", "--env", "gym:Nope-v0").code == 2
    assert contents(RUN) == before


def test_force_removes_only_what_a_trainer_wrote(cli):
    cli(write_config("Old"), *TOY)
    cli("config.yaml", *TOY, "--run-id", "ppo/inner")
    own = [RUN / "notes.txt", RUN / "keep.onnx", RUN / "Old/my-favorite.pt", *contents(RUN / "inner")]
    for file in own[:3]:
        file.write_text("mine")
    assert cli(write_config("New"), *TOY, "--force").code == 0
    assert all(file.exists() for file in own)
    assert list((RUN / "Old").iterdir()) == [own[2]]
    assert not (RUN / "Old.onnx").exists()


@pytest.mark.parametrize("run_id", ["..", "a/../../b", "/tmp/x", "C:\\x", "a?b", "NUL", ""])
def test_a_run_id_cannot_leave_the_results_folder(cli, run_id):
    assert cli(write_config(), *TOY, "--force", "--run-id", run_id).code == 2
    assert list(Path().iterdir()) == [Path("config.yaml")]


def test_any_behavior_name_stays_inside_the_run(mock_env):
    names = ["..", "../../up", "a\\b", 'w?"<', "CON", "run_logs", "%2E", "Bär 1.", "007", ".lock"]
    assert folder_name("My Agent (v2) 100%") == "My Agent (v2) 100%"
    assert len(set(map(folder_name, names))) == len(names)
    rltrain.train({"default_settings": small(max_steps=10)}, mock_env(dict.fromkeys(names, mock_spec())))
    assert list(Path().iterdir()) == [Path("results")]
    assert list(Path("results").iterdir()) == [RUN]
    assert sorted(RunFolder(RUN).behaviors()) == sorted(names)
    assert not any(set('\\?"<') & set(path.name) or path.name.endswith(".") for path in RUN.rglob("*"))


def test_the_saved_config_holds_no_flag_that_would_act_again_and_serves_a_bare_resume(cli):
    cli(write_config(keep_checkpoints=0), *SCRIPT, "--force")
    assert "already holds a run" in cli(RUN / "configuration.yaml").err
    assert cli(*longer(400)).code == 0
    assert saved().step == 400
    assert saved().config.keep_checkpoints == 0
