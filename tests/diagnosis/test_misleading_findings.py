"""Findings suit the policy that plays, and the kind of environment."""

import re

import gymnasium
import numpy as np
import pytest

import rltrain
from helpers import small, write_config

UNITY_WORDS = r"AddReward|CollectObservations|EndEpisode|Max Step|Behavior Parameters|Decision Requester|no-graphics"


class Flat(gymnasium.Env):
    """Looks as a solved CartPole does: each step pays the same, and all episodes have one length."""

    observation_space = gymnasium.spaces.Box(-np.inf, np.inf, (4,))
    action_space = gymnasium.spaces.Discrete(2)

    def __init__(self, length=5, reward=1.0, dies=False):
        self.length, self.reward, self.dies = length, reward, dies

    def reset(self, seed=None, options=None):
        self.steps = 0
        return np.float32([0, 1, 500, 0]), {}

    def step(self, action):
        self.steps += 1
        is_over = self.steps == self.length
        return np.float32([self.steps, 1, 500, 0]), self.reward, is_over and self.dies, is_over, {}


def doctor(cli, kwargs, steps=300):
    result = cli(
        "doctor", "--env", f"gym:{__name__}:Flat", "--steps", steps, "--set", f"env_settings.env_kwargs={kwargs}"
    )
    assert result.code == 0, result.err
    return result.out


@pytest.mark.parametrize(
    ("kwargs", "codes"),
    [
        ("{reward: 1000.0}", {"constant_observation", "unscaled_observation", "no_reward", "reward_scale"}),
        ("{length: 0}", {"endless_episode"}),
        ("{length: 1}", {"instant_episode"}),
        ("{reward: -1.0, dies: true}", {"dying_pays"}),
    ],
)
def test_a_python_env_gets_no_advice_about_unity(cli, kwargs, codes):
    out = doctor(cli, kwargs)
    assert codes <= set(re.findall(r"^\[(\w+)\]", out, re.M))
    assert not re.search(UNITY_WORDS, out)


def test_endings_are_no_steps(cli):
    assert "300 steps and 59 episodes" in doctor(cli, "{length: 5}")


@pytest.mark.parametrize("start", [{"resume": True}, {"run_id": "next"}])
def test_a_trained_policy_is_not_judged_as_random_play(start, caplog, monkeypatch):
    monkeypatch.setattr("rltrain.run.hooks.diagnostics.SURVEY_STEPS", 200)
    monkeypatch.setattr("rltrain.run.hooks.diagnostics.SURVEY_EPISODES", 10)

    def findings(steps, top, **options):
        caplog.clear()
        settings = {"num_envs": 8, "seed": 1}
        rltrain.train({"behaviors": {"Toy": small(max_steps=steps)}, "env_settings": settings} | top, Flat, **options)
        return set(re.findall(r"\[(\w+)\] 'Toy'", caplog.text))

    assert findings(250, {}) >= {"no_reward", "constant_observation", "unscaled_observation"}
    assert findings(520, {"checkpoint_settings": {"initialize_from": "ppo"}}, **start) == {"unscaled_observation"}


def test_default_ppo_finds_that_dying_pays(cli, standin):
    config = write_config("Ledge", hyperparameters={"batch_size": 1024, "buffer_size": 10240}, max_steps=5200)
    scene = ("--env", standin, "--env-args", "--scene", "ledge", "--flaw", "dying-pays", "--agents", 16)
    assert "[dying_pays]" in cli(config, "--seed", 0, *scene).err
