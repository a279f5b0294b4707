"""A run from elsewhere starts, imports and writes nothing until the user has agreed."""

import shutil
from pathlib import Path

import pytest
import yaml

import rltrain
from helpers import small

POLE = "gym:CartPole-v1"
THEIRS = Path("results/theirs")
RESUME = ["--resume", "--run-id", "theirs", "--set", "behaviors.*.max_steps=60"]
CODE = """
import gymnasium, pathlib
pathlib.Path("ran").touch()
def make(): return gymnasium.make("CartPole-v1")
def wrap(env): return env
"""


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    place = {"checkpoint_settings.results_dir": tmp_path_factory.mktemp("results")}
    return rltrain.train({"behaviors": {"Agent": small(max_steps=20)}}, POLE, overrides=place)


@pytest.fixture
def code(tmp_path):
    """A file that leaves `ran` behind when it is imported."""
    (file := tmp_path / f"{tmp_path.name}.py").write_text(CODE)
    return file.as_posix()


@pytest.fixture
def unzip(trained):
    def with_settings(section="env_settings", **values):
        shutil.copytree(trained, THEIRS, dirs_exist_ok=True)
        config = yaml.safe_load((THEIRS / "configuration.yaml").read_text())
        config["checkpoint_settings"]["results_dir"] = "results"
        (config[section] if section else config).update(values)
        (THEIRS / "configuration.yaml").write_text(yaml.safe_dump(config))

    return with_settings


@pytest.mark.parametrize(
    "command",
    [
        ["eval", THEIRS],
        ["eval", THEIRS, "--checkpoint", "all"],
        ["eval", THEIRS / "Agent.onnx"],
        ["record", THEIRS, "--out", "x.demo"],
        ["tournament", THEIRS, THEIRS / "Agent.onnx"],
        RESUME,
        ["--inference", "--run-id", "theirs"],
        [THEIRS / "configuration.yaml", "--run-id", "more"],
        ["doctor", THEIRS / "configuration.yaml"],
        ["tune", THEIRS / "configuration.yaml"],
    ],
    ids=lambda words: " ".join(map(str, words)),
)
def test_no_command_runs_a_strangers_code(cli, unzip, code, command):
    unzip(env_path=f"gym:{code}:make")
    result = cli(*command)
    assert not Path("ran").exists()
    assert result.code == 2
    assert code in result.err
    assert "rltrain trust" in result.err


def test_no_function_runs_a_strangers_code(unzip, code):
    unzip(wrappers=[f"{code}:wrap"])
    for call in (lambda: rltrain.evaluate(THEIRS, POLE), lambda: rltrain.train(run_id="theirs", resume=True)):
        with pytest.raises(rltrain.UserError, match="rltrain trust"):
            call()
    assert not Path("ran").exists()


@pytest.mark.parametrize(
    ("section", "key", "value"),
    [
        ("env_settings", "env_path", "gym:os:mkdir"),
        ("env_settings", "env_path", "GYM:mine.py"),
        ("env_settings", "env_path", "pettingzoo:mine"),
        ("env_settings", "env_path", "unity:Game"),
        ("env_settings", "env_path", "Game"),
        ("env_settings", "env_args", ["-logFile", "notes"]),
        ("env_settings", "env_args", ["--save-to", "../notes"]),
        ("env_settings", "env_kwargs", {"log": {"to": ["../notes.txt"]}}),
        ("env_settings", "wrappers", [{"gymnasium.wrappers.RecordVideo": {"video_folder": "videos"}}]),
        ("env_settings", "wrappers", [{"gymnasium.wrappers.RecordVideo": {"video_folder": {"$bytes": [118]}}}]),
        ("env_settings", "env_kwargs", {"log": {"$path": ["results", "notes"]}}),
        ("env_settings", "import_paths", ["results/theirs"]),
        ("env_settings", "side_channels", ["mine:Channel"]),
        ("env_settings", "bind_address", "127.0.0.1"),
        ("checkpoint_settings", "export_to", "Models"),
        ("checkpoint_settings", "results_dir", "elsewhere"),
        (None, "stats_writers", ["mlflow"]),
    ],
    ids=str,
)
def test_each_way_out_of_the_folder_is_listed(cli, unzip, section, key, value):
    unzip(section, **{key: value})
    result = cli(THEIRS / "configuration.yaml", "--run-id", "more")
    assert f"{key}: {value!r}" in result.err
    assert [each.name for each in Path().iterdir()] == ["results"]
    assert not Path("results/more").exists()


def test_a_registered_id_needs_no_agreement(cli, unzip):
    unzip(
        env_kwargs={"sutton_barto_reward": True}, wrappers=[{"gymnasium.wrappers.TimeLimit": {"max_episode_steps": 9}}]
    )
    assert cli("eval", THEIRS, "--episodes", 1).code == 0
    assert cli(*RESUME).code == 0


def test_a_model_with_the_users_own_env_plays_without_the_folders_code(cli, unzip, code):
    unzip(env_path=f"gym:{code}:make", wrappers=[f"{code}:wrap"])
    result = cli("eval", THEIRS / "Agent.onnx", "--env", POLE, "--episodes", 1)
    assert not Path("ran").exists()
    assert result.code == 0
    assert "env_settings.wrappers" in result.err


def test_only_training_needs_agreement_to_export_to(cli, unzip):
    unzip("checkpoint_settings", export_to="Models")
    assert cli("eval", THEIRS, "--episodes", 1).code == 0
    assert cli(*RESUME).code == 2
    assert cli(*RESUME, "--set", "checkpoint_settings.export_to=null").code == 0
    assert not Path("Models").exists()


def test_agreement_is_for_those_values_in_that_folder(cli, unzip, code):
    unzip(env_path=f"gym:{code}:make")
    assert code in cli("trust", THEIRS).out
    assert cli("eval", THEIRS, "--episodes", 1).code == 0
    assert Path("ran").exists()
    assert cli("eval", shutil.copytree(THEIRS, "copy")).code == 2
    unzip(env_path=f"gym:{code}:make", wrappers=[f"{code}:wrap"])
    assert "rltrain trust" in cli("eval", THEIRS).err


def test_a_run_that_was_trained_here_needs_no_agreement(cli, code):
    overrides = {"checkpoint_settings.export_to": "Models", "env_settings.wrappers": [f"{code}:wrap"]}
    rltrain.train(
        {"behaviors": {"Agent": small(max_steps=20)}}, f"gym:{code}:make", run_id="theirs", overrides=overrides
    )
    assert cli("eval", THEIRS, "--episodes", 1).code == 0
    assert cli(*RESUME).code == 0


@pytest.mark.needs("symlinks")
def test_nothing_is_written_through_a_strangers_link(cli, unzip):
    unzip()
    (notes := Path("notes.txt").absolute()).write_text("mine")
    (THEIRS / "Agent.onnx.unfinished").symlink_to(notes)
    assert "is a link to" in cli(*RESUME).err
    assert cli("export", THEIRS).code == 0
    assert notes.read_bytes() == b"mine"
