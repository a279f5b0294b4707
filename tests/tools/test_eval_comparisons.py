"""`rltrain eval` with `--at-least`, several models, and `--sweep`."""

import json
from pathlib import Path

import pytest

from players import guesser, write_mlagents_run, write_model
from quiz import Quiz
from rltrain.envs.pool import EnvPool

FEW = ("--episodes", 10)


@pytest.fixture(autouse=True)
def theirs():
    """A run that scores 2, which is the parameter `size` in its last lesson."""
    write_mlagents_run("theirs", {100: 0.9}, "gym:quiz:Quiz-v0")


def test_at_least_sets_the_exit_code_by_the_reward_or_a_measure(cli, monkeypatch):
    step = Quiz.step
    monkeypatch.setattr(Quiz, "step", lambda env, action: (*step(env, action)[:4], {"laps": 3}))
    assert cli("eval", "theirs", *FEW, "--at-least", 2, "--at-least", "laps=3", "--at-least", -5).code == 0
    low = cli("eval", "theirs", *FEW, "--json", "--at-least", 2.5)
    assert (low.code, json.loads(low.out)["Duelist"]["mean"]) == (1, 2)
    assert "is 2, which is below 2.5" in low.err
    assert cli("eval", "theirs", *FEW, "--at-least", "laps=4").code == 1
    misspelled = cli("eval", "theirs", *FEW, "--at-least", "lap=1")
    assert misspelled.code == 2
    assert "Did you mean 'laps'?" in misspelled.err
    with pytest.raises(SystemExit):
        cli("eval", "theirs", "--at-least", "nan")


def test_runs_and_files_are_ranked_and_a_tie_is_called_noise(cli):
    models = (write_model("bad.onnx", guesser(0.1)), "theirs", write_model("twin.onnx", guesser(0.9)))
    ranking = json.loads(cli("eval", *models, *FEW, "--json").out)["Duelist"]
    assert [(each["run"], each["mean"], each["within_noise"]) for each in ranking] == [
        ("theirs", 2, None),
        ("twin.onnx", 2, True),
        ("bad.onnx", 0, False),
    ]
    result = cli("eval", *models, *FEW, "--at-least", 1)
    assert "The lead over twin.onnx is within the noise" in result.out
    assert result.code == 1
    assert "bad.onnx is 0" in result.err


@pytest.mark.parametrize(("can_start", "openings"), [(True, 3), (False, 1)], ids=["build", "editor"])
def test_a_sweep_replaces_the_lesson_with_each_value(cli, mocker, can_start, openings):
    mocker.patch("rltrain.tools.ranking.can_start_envs", return_value=can_start)
    closed = mocker.spy(EnvPool, "close")
    Path("sweep.png").write_text("the user's own")
    result = cli("eval", "theirs", *FEW, "--json", "--sweep", "environment_parameters.size=1,3,0.5")
    scores = {each["value"]: each["mean"] for each in json.loads(result.out)["Duelist"]}
    assert scores == {"1": 1, "3": 3, "0.5": 0.5}
    assert closed.call_count == openings
    assert Path("sweep.png").read_text() == "the user's own"
    assert Path("sweep.rltrain.png").read_bytes().startswith(b"\x89PNG")


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["--sweep", "size"], "write it as"),
        (["--sweep", "env_settings.num_envs=1,many"], "--sweep env_settings.num_envs=many"),
        (["theirs", "--sweep", "debug=true"], "takes one model"),
    ],
)
def test_a_wrong_sweep_is_refused(cli, words, message):
    result = cli("eval", "theirs", *words)
    assert result.code == 2
    assert message in result.err
