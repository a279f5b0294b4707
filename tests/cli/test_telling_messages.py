"""Small scores, unknown parameters, missing extras and endless episodes each get a useful message."""

import re
import sys

import gymnasium
import pytest

from helpers import RUN, TOY, write_config
from rltrain.errors import score_text

PENDULUM = ("--env", "gym:Pendulum-v1", "--seed", 1)
SHORT_EPISODES = {"max_episode_steps": 5}


def tiny_rewards(env):
    return gymnasium.wrappers.TransformReward(env, lambda _: -2.5e-5)


@pytest.mark.parametrize(
    ("value", "text"), [(1.234e-4, "0.000123"), (-2e-7, "-2e-07"), (-0.0, "0.000"), (0.0126, "0.013"), (500, "500.000")]
)
def test_a_score_keeps_its_digits(value, text):
    assert score_text(value) == text


def test_every_command_shows_a_small_return(cli):
    top = {"env_settings": {"wrappers": [f"{__name__}:tiny_rewards"]}, "environment_parameters": SHORT_EPISODES}
    assert "reward -0.000125 " in cli(write_config(top=top, max_steps=100), *PENDULUM).out
    for words in (["eval", RUN, "--episodes", 2], ["eval", RUN, "--episodes", 2, "--checkpoint", "all"], ["runs"]):
        assert "-0.000125" in cli(*words).out


@pytest.mark.parametrize(("parameters", "hint"), [({"player_speed": 1}, "Did you mean 'player_speed'?"), ({}, "none")])
def test_a_parameter_that_the_run_never_had_is_named(cli, parameters, hint):
    assert cli(write_config(top={"environment_parameters": parameters}, max_steps=16), *TOY).code == 0
    for command in (["eval", RUN, "--episodes", 1], ["--resume"]):
        warning = re.search(
            r"'playerspeed' is no.*", cli(*command, "--set", "environment_parameters.playerspeed=0.35").err
        )
        assert hint in warning[0]
    for known in [*parameters, "max_episode_steps"]:
        assert "is no" not in cli("eval", RUN, "--episodes", 1, "--set", f"environment_parameters.{known}=9").err


def test_a_missing_extra_comes_with_its_command(cli, monkeypatch):
    monkeypatch.setitem(sys.modules, "pettingzoo", None)
    err = cli(write_config(), "--env", "pettingzoo:classic/tictactoe-v3").err
    assert re.search(r'pip install .*"rltrain\[pettingzoo\]"', err)
    assert sys.executable in err


@pytest.mark.slow
def test_a_search_stops_at_the_first_trial_without_an_episode(cli):
    tuning = {"trials": 2, "finalists": 1, "seeds": 0}
    words = ("tune", write_config(top={"tuning": tuning}, max_steps=64), *PENDULUM)
    stopped = cli(*words)
    assert stopped.code == 2
    assert "max_episode_steps" in stopped.err
    assert stopped.err.count(" starts: ") == 1
    assert cli(*words, "--trials", 1, "--set", "environment_parameters.max_episode_steps=5").code == 0
