"""`rltrain push` and `rltrain pull`, through the real client to a stand-in for the Hub."""

import importlib
import json
import shutil
from pathlib import Path

import pytest
import yaml

import rltrain
from helpers import RUN, TOY, contents, saved, small, write_config
from players import write_mlagents_run
from services import USER, Repo, StandInHub, offline_variables, without_a_network

pytestmark = without_a_network

REPO = f"{USER}/agent"
PULLED = Path("results/agent")


@pytest.fixture
def hub(monkeypatch, tmp_path):
    stand_in = StandInHub()
    with stand_in.serving() as variables:
        for name, value in (offline_variables(tmp_path) | variables).items():
            monkeypatch.setenv(name, value)
        importlib.reload(importlib.import_module("huggingface_hub.constants"))  # it reads them on import
        yield stand_in


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    place = {"checkpoint_settings.results_dir": tmp_path_factory.mktemp("results")}
    return rltrain.train({"behaviors": {"Toy": small()}}, "toy:hybrid", seed=1, overrides=place)


@pytest.fixture
def run(trained):
    return shutil.copytree(trained, RUN)


def change_config(run, section, **values):
    config = yaml.safe_load((run / "configuration.yaml").read_text())
    config[section] |= values
    (run / "configuration.yaml").write_text(yaml.safe_dump(config))


def card_header(hub):
    return yaml.safe_load(hub.repos[REPO].files["README.md"].split(b"---")[1])


def test_a_pulled_run_evaluates_initializes_and_resumes(hub, run, cli):
    before = contents(run)
    assert cli("push", run, REPO).out.strip().endswith(REPO)
    assert contents(run) == before
    assert card_header(hub)["library_name"] == "rltrain"
    assert cli("pull", REPO).out.strip() == str(PULLED)
    for file, data in contents(run / "Toy").items():
        assert (PULLED / file.relative_to(run)).read_bytes() == data
    assert rltrain.evaluate(PULLED, episodes=5) == rltrain.evaluate(run, episodes=5)
    assert cli(write_config(max_steps=10), *TOY, "--run-id", "more", "--initialize-from", "agent").code == 0
    assert cli("--run-id", "agent", "--resume", "--set", "behaviors.*.max_steps=400").code == 0
    assert saved(run=PULLED).step >= 400


def test_a_unity_run_has_the_layout_and_tags_of_ml_agents(hub, cli):
    write_mlagents_run(RUN, {100: 0.5}, "Builds/Soccer", behavior="SoccerTwos")
    assert cli("push", RUN, REPO).code == 0
    assert card_header(hub) == {
        "library_name": "ml-agents",
        "tags": ["SoccerTwos", "deep-reinforcement-learning", "reinforcement-learning", "ML-Agents-SoccerTwos"],
    }
    files = hub.repos[REPO].files
    assert sorted(files) == [
        "README.md",
        "SoccerTwos.onnx",
        "SoccerTwos/SoccerTwos-100.onnx",
        "SoccerTwos/SoccerTwos-100.pt",
        "SoccerTwos/checkpoint.pt",
        "config.json",
        "configuration.yaml",
        "run_logs/training_status.json",
    ]
    assert json.loads(files["config.json"]) == yaml.safe_load(files["configuration.yaml"])
    assert json.loads(files["config.json"])["behaviors"]["SoccerTwos"]["hyperparameters"]["batch_size"] == 32
    assert b"Builds/Soccer" not in b"".join(files.values())
    assert cli("pull", REPO).code == 0
    assert cli("export", PULLED, "--out", "again.onnx").code == 0


@pytest.mark.needs("symlinks")
def test_a_push_publishes_only_the_files_of_a_run(hub, run, cli):
    others = (".env", "notes.txt", "Toy/notes.txt", "run_logs/Player-0.log", "Toy/last_replay_buffer.npz")
    for name in (*others, "run_logs/timers.json"):
        (run / name).write_text("a-secret")
    (run / "Toy/Toy-1.pt").symlink_to((run / ".env").absolute())
    assert cli("push", run, REPO).code == 0
    assert b"a-secret" not in b"".join(hub.repos[REPO].files.values())


def test_a_run_without_its_envs_arguments_is_not_played_as_another_game(hub, run, cli):
    change_config(run, "env_settings", env_kwargs={"sensor": "vector"})
    assert "env_settings.env_kwargs" in cli("push", run, REPO).err
    assert b"`env_settings.env_kwargs`" in hub.repos[REPO].files["README.md"]
    cli("pull", REPO)
    assert "published without its environment's settings" in cli("eval", PULLED).err
    assert cli("eval", PULLED, *TOY, "--episodes", 1).code == 0
    cli("push", run, REPO, "--include", "env_settings.env_kwargs")
    cli("pull", REPO, "--run-id", "whole")
    assert cli("eval", "results/whole", "--episodes", 1).code == 0


def test_a_pulled_config_runs_nothing_even_if_a_program_names_it(hub, run, cli):
    change_config(run, "env_settings", env_path="gym:os:mkdir", env_kwargs={"path": "made"})
    cli("push", run, REPO, "--include", "env_settings.*")
    cli("pull", REPO)
    with pytest.raises(rltrain.UserError, match="rltrain trust"):
        rltrain.train(PULLED / "configuration.yaml", run_id="more")
    assert not Path("made").exists()


def test_a_dry_run_sends_nothing(hub, run, cli):
    assert "Toy/checkpoint.pt" in cli("push", run, REPO, "--dry-run").out
    assert hub.repos == {}


def test_a_push_replaces_an_earlier_run_and_keeps_other_files(hub, run, cli):
    hub.repos[REPO] = repo = Repo(files=dict.fromkeys(["Toy/Toy-999.pt", "Old/best.pt", "Old.onnx", "video.mp4"], b"x"))
    first = repo.head
    cli("push", run, REPO)
    assert [name for name, data in repo.files.items() if data == b"x"] == ["video.mp4"]
    assert cli("pull", REPO, "--revision", first).code == 0
    assert (PULLED / "Old/best.pt").exists()


def test_private_means_private(hub, run, cli, monkeypatch):
    hub.repos[f"{USER}/open"] = Repo()
    assert "is public" in cli("push", run, f"{USER}/open", "--private").err
    assert hub.repos[f"{USER}/open"].files == {}
    assert cli("push", run, REPO, "--private").code == 0
    monkeypatch.delenv("HF_TOKEN")
    assert "no model your-name/agent that you may see" in cli("pull", REPO).err
    assert "hf auth login" in cli("push", run, REPO).err


def test_a_pull_replaces_nothing(hub, run, cli):
    cli("push", run, REPO)
    before = contents("results")
    assert "a pull replaces nothing" in cli("pull", REPO, "--run-id", "ppo").err
    assert contents("results") == before


def test_a_pull_that_fails_leaves_nothing(hub, cli):
    hub.repos[REPO] = Repo(files={"A/checkpoint.pt": b"1", "B/checkpoint.pt": b"2"})
    hub.broken_file = "B/checkpoint.pt"
    assert "The transfer of your-name/agent has failed: 404" in cli("pull", REPO).err
    assert list(Path("results").iterdir()) == []


def test_a_pull_takes_only_the_files_of_a_run(hub, cli):
    hub.repos[REPO] = Repo(files=dict.fromkeys(["A/checkpoint.pt", "env.py", "A/start.sh", "../best.pt"], b"1"))
    assert cli("pull", REPO).code == 0
    assert list(contents("results")) == [PULLED / "A/checkpoint.pt"]


@pytest.mark.parametrize(
    ("words", "problem"),
    [
        (["push", "nowhere", REPO], "nowhere holds no checkpoint"),
        (["pull", "a/b/c"], "Write it as user/name"),
        (["pull", f"{USER}/unknown"], "has no model"),
        (["pull", REPO], "holds no checkpoint of rltrain or ML-Agents"),
        (["pull", REPO, "--revision", "v9"], "no such revision"),
        (["pull", REPO, "--run-id", "../up"], "cannot name a folder"),
    ],
)
def test_wrong_input_is_named(hub, cli, words, problem):
    hub.repos[REPO] = Repo(files={"model.zip": b""})
    result = cli(*words)
    assert result.code == 2
    assert problem in result.err
