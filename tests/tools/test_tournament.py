"""`rltrain tournament`."""

import json
import math
import re
import subprocess

import numpy as np
import pytest
import torch

from helpers import RUN, free_port, write_config
from players import guesser, write_mlagents_run, write_model
from rltrain import ActionSpec, StochasticPolicy
from rltrain.config.settings import MemorySettings, NetworkSettings
from rltrain.play import matches
from rltrain.play.matches import Arena
from rltrain_mocks import mock_spec

ACCURACIES = {"fair.onnx": 0.6, "weak.onnx": 0.25, "strong.onnx": 0.95}
ORDER = ["strong.onnx", "fair.onnx", "weak.onnx"]
QUIZ = ("--env", "pettingzoo:quiz", "--num-envs", 8, "--seed", 1)


@pytest.fixture(autouse=True)
def short_search_for_teams(monkeypatch):
    """Most games here have no teams, which would take 500 steps to find out."""
    monkeypatch.setattr(matches, "MAX_SCOUTING_TICKS", matches.SCOUTING_TICKS + 1)


@pytest.fixture
def files():
    return [write_model(name, guesser(accuracy)) for name, accuracy in ACCURACIES.items()]


def ratings(cli, *words):
    result = cli("tournament", "--json", *words)
    assert result.code == 0, result.err
    return {each["name"]: each for each in json.loads(result.out)["ratings"]}


def rules(**kwargs):
    return "--set", f"env_settings.env_kwargs={json.dumps(kwargs)}"


@pytest.mark.slow
@pytest.mark.parametrize("scene", [[], ["--asymmetric"]], ids=["symmetric", "asymmetric"])
def test_scripted_players_are_ranked_by_their_strength_in_a_build(cli, standin, files, scene):
    found = ratings(cli, *files, "--games", 60, "--env", standin, "--env-args", "--scene", "duel", *scene)
    assert list(found) == ORDER


@pytest.mark.slow
def test_one_play_session_of_the_editor_serves_all_matches(spawn, standin, files):
    port = free_port()
    run = spawn("tournament", *files, "--games", 60, "--set", f"env_settings.editor_port={port}")
    run.wait_for("Press Play")
    subprocess.run([standin, "--mlagents-port", str(port), "--scene", "duel"], check=True, timeout=60)
    assert run.finish() == 0
    assert re.findall(r"^\d +(\w+\.onnx)", run.output, re.M) == ORDER


def test_the_json_is_exact_and_the_ratings_are_the_true_ones(cli, files):
    printed = json.loads(cli("tournament", *files[:2], "--json", "--games", 1000, *QUIZ).out)
    assert list(printed) == ["ratings"]
    fair, weak = printed["ratings"]
    assert list(fair) == ["name", "rating", "ci95", "games"]
    assert fair["games"] == 1000
    share = 0.5 + (0.6 - 0.25) / 2
    assert fair["rating"] == pytest.approx(1200 + 200 * math.log10(share / (1 - share)), abs=fair["ci95"])
    assert fair["rating"] + weak["rating"] == pytest.approx(2400)


@pytest.mark.parametrize(
    "game",
    [
        rules(loss=0.0),
        rules(names=["cat_0", "mouse_0"]),
        (*rules(times_out=True), "--by", "total"),
        (
            *rules(names=["red_0", "blue_0", "red_1", "blue_1"]),
            *("--set", "env_settings.agents={red*: {group: 1, reward: group}, blue*: {team: 1, group: 2}}"),
        ),
    ],
    ids=["losing is free", "two behaviors", "by total", "groups"],
)
def test_other_kinds_of_game(cli, files, game):
    found = ratings(cli, *files, *QUIZ, *game)
    assert list(found) == ORDER
    assert [each["games"] for each in found.values()] == [200] * 3


def test_sides_are_swapped(cli):
    twins = [write_model(name, guesser(1 - 1e-9)) for name in ("a.onnx", "b.onnx")]
    out = cli("tournament", *twins, *QUIZ, *rules(head_start=True)).out
    assert re.findall(r"\d+-\d+-\d+", out) == ["50-0-50"] * 2
    assert re.findall(r"onnx +(\d+)", out) == ["1200"] * 2


def test_a_time_out_is_a_draw(cli, files):
    result = cli("tournament", *files[:2], *QUIZ, *rules(times_out=True))
    assert "0-100-0" in result.out
    assert "--by total" in result.err


def test_tic_tac_toe_needs_no_teams(cli):
    """One player prefers the centre and then the corners, and the other the edges."""
    spec = mock_spec(ActionSpec(0, (9,)), [(18,)])
    for name, sign in (("edges.onnx", -1), ("centre.onnx", 1)):
        policy = StochasticPolicy(spec, NetworkSettings(hidden_units=1))
        policy.logits.bias.data = sign * 5 * torch.tensor([1.0, 0, 1, 0, 2, 0, 1, 0, 1])
        write_model(name, policy)
    found = ratings(cli, "edges.onnx", "centre.onnx", "--games", 40, "--env", "pettingzoo:classic/tictactoe-v3")
    assert found["centre.onnx"]["rating"] - found["centre.onnx"]["ci95"] > 1200


def test_runs_checkpoints_and_models_meet(cli, files):
    write_mlagents_run("theirs", {100: 0.95, 200: 0.6, 300: 0.1}, "pettingzoo:quiz")
    steps = ratings(cli, "theirs", "--num-envs", 8)
    assert list(steps) == [f"theirs/Duelist/Duelist-{step}.pt" for step in (100, 200, 300)]
    cli(write_config("Other", max_steps=1), *QUIZ)
    found = ratings(cli, "theirs", RUN, "theirs/Duelist/Duelist-100.pt", "fair.onnx", "--games", 200, *QUIZ)
    assert list(found) == ["theirs/Duelist/Duelist-100.pt", "fair.onnx", str(RUN), "theirs"]


def test_a_model_of_one_side_stays_on_it(cli):
    cats = [write_model(f"cat-{step}.onnx", guesser(accuracy)) for step, accuracy in ((1, 0.25), (2, 0.95))]
    game = (*QUIZ, *rules(names=["cat_0", "mouse_0"]))
    assert "all have the same side" in cli("tournament", *cats, *game).err
    found = ratings(cli, *cats, write_model("mouse.onnx", guesser(0.6)), *game)
    assert list(found) == ["cat-2.onnx", "mouse.onnx", "cat-1.onnx"]
    assert [each["games"] for each in found.values()] == [100, 200, 100]


def test_a_stopped_tournament_rates_the_matches_that_had_ended(cli, files, mocker):
    play = Arena.play
    left = iter(range(3, -1, -1))

    def stop_in_the_fourth(arena, *arguments):
        if not next(left):
            arena.sampler.envs.stop.set()
        return play(arena, *arguments)

    mocker.patch.object(Arena, "play", stop_in_the_fourth)
    found = ratings(cli, *files, *QUIZ)
    np.testing.assert_equal([found[name]["games"] for name in files], [150, 100, 50])


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        (["fair.onnx", "./fair.onnx", *QUIZ], "needs two players"),
        (["fair.onnx", "missing", *QUIZ], "missing holds no checkpoint"),
        (["fair.onnx", "config.yaml", *QUIZ], "not a checkpoint"),
        (["fair.onnx", "other.onnx", *QUIZ], "other.onnx cannot play"),
        (["fair.onnx", "weak.onnx", "--env", "gym:quiz:Quiz-v0"], "Games need two sides"),
    ],
)
def test_bad_input_is_explained(cli, files, words, cause):
    write_config()
    write_model("other.onnx", StochasticPolicy(mock_spec(), NetworkSettings()))
    result = cli("tournament", *words)
    assert result.code == 2
    assert cause in result.err


def test_players_with_and_without_memory_share_a_behavior(cli):
    memory = MemorySettings(memory_size=8)
    spec = guesser(0.5).spec
    write_model("memory.onnx", StochasticPolicy(spec, NetworkSettings(hidden_units=4, memory=memory)))
    found = ratings(cli, "memory.onnx", write_model("strong.onnx", guesser(0.95)), *QUIZ)
    assert list(found) == ["strong.onnx", "memory.onnx"]
