"""`rltrain runs`, and which runs `rltrain plot` takes for seeds of one experiment."""

import json
import os
import time
from pathlib import Path

import filelock
import pytest
import yaml
from PIL import Image

from helpers import SCRIPT, longer, small, write_config
from players import write_mlagents_run
from rltrain import Summary
from rltrain.report import stats
from rltrain.report.tensorboard import TensorBoardWriter


def write_run(name, seed=-1, env=None, start=None, rewards=(1.0, 3.0, 2.0), **settings):
    """A config and a curve. With no `env`, it is from the Editor."""
    folder = Path("results", name, "Toy")
    folder.mkdir(parents=True, exist_ok=True)
    config = {
        "behaviors": {"Toy": small(**settings)},
        "env_settings": {"env_path": env, "seed": seed},
        "checkpoint_settings": {"run_id": name, "initialize_from": start},
    }
    (folder.parent / "configuration.yaml").write_text(yaml.safe_dump(config))
    writer = TensorBoardWriter("Toy", folder, 0)
    for number, reward in enumerate(rewards, 1):
        writer.write(Summary(100 * number, {stats.REWARD: reward}))
    writer.close()


def rows(cli, *words):
    return {each["run"]: each for each in json.loads(cli("runs", "--json", *words).out)["runs"]}


def groups(cli, *words):
    printed = json.loads(cli("plot", "results", "--out", "a.csv", "--json", *words).out)
    return {label: [Path(run).name for run in runs] for label, runs in printed["groups"].items()}


def test_runs_of_both_trainers_are_listed(cli):
    cli(write_config(max_steps=100), *SCRIPT, "--run-id", "done")
    cli(write_config(stop={"reward": 1}, score_episodes=5), *SCRIPT, "--run-id", "sweep/early")
    write_mlagents_run("results/theirs", {100: 0.5, 310: 0.5}, "Game")
    found = rows(cli)
    assert {name: row["state"] for name, row in found.items()} == {
        "done": "finished",
        "sweep/early": "stopped",
        "theirs": "finished",
    }
    assert [row["steps"] for row in found.values()] == [100, 100, 310]
    assert [row["best_score"] for row in found.values()] == [5, 5, None]
    assert found["done"]["seconds"] == json.loads(Path("results/done/run_logs/timers.json").read_text())["total"]
    assert list(rows(cli, "results/done")) == ["done"]
    assert cli("runs").out.splitlines()[1].split()[:7] == ["done", "Toy", "finished", "100", "100", "5.000", "5.000"]


def test_the_time_between_two_starts_is_left_out(cli, mocker):
    cli(write_config(max_steps=100), *SCRIPT)
    now = time.time
    mocker.patch("time.time", lambda: now() + 3600)
    cli(*longer(200))
    assert 0 < rows(cli)["ppo"]["seconds"] < 60


def test_a_run_without_an_end_is_running_or_unfinished(cli):
    write_run("a", max_steps=1000)
    assert rows(cli)["a"]["state"] == "unfinished"
    assert rows(cli)["a"]["best_score"] == 3
    with filelock.FileLock("results/a/.lock"):
        assert rows(cli)["a"]["state"] == "running"


def test_only_settings_that_differ_are_shown(cli):
    write_run("a", reward_signals={"extrinsic": {"gamma": 0.9}}, hyperparameters={"beta": 0.1})
    write_run("b", reward_signals={"extrinsic": {"gamma": 0.9}, "rnd": {}}, hyperparameters={"batch_size": 8})
    assert rows(cli)["a"]["settings"] == {"batch_size": 32, "rnd": None}
    assert rows(cli)["b"]["settings"] == {"batch_size": 8, "rnd": "set"}


def test_a_damaged_run_does_not_hide_the_others(cli):
    for name in "ab":
        write_run(name)
    Path("results/a/configuration.yaml").write_text("behaviors: [")
    Path("results/a/Toy/best.pt").write_text("junk")
    assert [row["steps"] for row in rows(cli).values()] == [300, 300]
    assert len(groups(cli)) == 2


@pytest.mark.parametrize("command", ["runs", "plot"])
def test_a_folder_without_runs_is_refused(cli, command):
    assert "results is no folder" in cli(command, "results").err
    assert "holds no run" in cli(command, ".").err


def test_runs_in_the_editor_are_not_seeds_unless_asked(cli):
    for number in (1, 2, 3):
        write_run(f"try{number}", seed=1000 + number, start="try2" if number == 3 else None)
    assert len(groups(cli)) == 3
    assert "--group averages them" in cli("plot", "results", "--out", "a.csv").err
    assert list(groups(cli, "--group").values()) == [["try1", "try2"], ["try3"]]
    assert groups(cli, "--group", "name") == {"try": ["try1", "try2", "try3"]}


def test_runs_that_are_named_by_their_seeds_are_grouped(cli):
    for name, seed in {"wide-s1": 1, "wide-s12": 12, "walls-s1": 1, "walls-s2": 2}.items():
        write_run(name, seed)
    assert groups(cli) == {"walls": ["walls-s1", "walls-s2"], "wide": ["wide-s1", "wide-s12"]}
    assert len(groups(cli, "--group", "none")) == 4


def test_runs_of_a_named_env_are_grouped_unless_a_seed_repeats(cli):
    write_run("a", 5, "gym:CartPole-v1")
    write_run("b", 6, "gym:CartPole-v1")
    assert groups(cli) == {"a, b": ["a", "b"]}
    write_run("b", 5, "gym:CartPole-v1")
    assert len(groups(cli)) == 2


def test_runs_of_a_build_are_grouped_until_it_is_built_anew(cli):
    Path("Game_Data").mkdir()
    for file in ("Game.x86_64", "Game_Data/level0"):
        Path(file).touch()
        os.utime(file, (0, 0))
    for name in "ab":
        write_run(name, env="Game.x86_64")
    assert len(groups(cli)) == 1
    os.utime("Game_Data/level0", (time.time() + 5,) * 2)
    assert len(groups(cli)) == 2


def test_many_long_names_leave_the_curves_their_room(cli, mocker):
    for number in range(15):
        write_run(f"a_very_long_name_that_tells_all_that_was_changed_in_the_scene_this_time_{number}")
    saving = mocker.spy(pytest.importorskip("matplotlib.figure").Figure, "savefig")
    assert cli("plot", "results").code == 0
    figure = saving.call_args.args[0]
    (axes,) = figure.axes
    assert axes.bbox.width > 1000
    assert axes.bbox.height > 550
    assert figure.legends[0].get_window_extent().width < Image.open("curves.png").width
    assert len({(line.get_color(), line.get_linestyle()) for line in axes.lines}) == 15
