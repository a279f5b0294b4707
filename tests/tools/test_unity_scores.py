"""A Unity model is scored as the game plays it: with sampled actions, unless Deterministic Inference is ticked."""

import json

import attrs
import numpy as np
import pytest
from mlagents_envs.base_env import (
    ActionSpec,
    BaseEnv,
    BehaviorMapping,
    BehaviorSpec,
    DecisionSteps,
    ObservationSpec,
    ObservationType,
    TerminalSteps,
)

import rltrain
from helpers import RUN, saved
from lever import Lever, script_weights, train
from rltrain.envs.codec import behavior_spec

ENV = "gym:lever:Lever"


@pytest.fixture
def package(monkeypatch):
    """Has the env report a version of the Unity package."""

    def report(version):
        def with_version(*arguments):
            return attrs.evolve(behavior_spec(*arguments), unity_version=version)

        monkeypatch.setattr("rltrain.envs.gym.behavior_spec", with_version)

    script_weights(monkeypatch, lambda step: 0.6)  # sampled it scores 1.2, and with the likeliest actions 2
    return report


def test_eval_samples_and_says_when_the_checkbox_helps(package, cli, capsys):
    package("3.0.0")
    train(ENV, max_steps=50)
    assert "score 2 " not in capsys.readouterr().out
    assert saved().run["scores"]["best"] < 1.9
    score = json.loads(cli("eval", RUN, "--json").out)["Toy"]
    assert score["mean"] == pytest.approx(1.2, abs=0.3)
    assert score["deterministic"]["mean"] == 2
    assert "With Deterministic Inference ticked in Behavior Parameters, it scores 2.000" in cli("eval", RUN).out
    assert cli("eval", RUN, "--deterministic").out.startswith("Toy: 2.000")
    assert rltrain.evaluate(RUN)["Toy"].mean == score["mean"]
    assert json.loads(cli("eval", RUN, "--json", "--checkpoint", "all").out)["Toy"][0]["mean"] == score["mean"]
    assert cli("eval", RUN, "--deterministic", "--sample").code == 2


@pytest.mark.parametrize(("version", "can_tick"), [("2.0.1", False), ("2.2.1-exp.1", True)])
def test_the_checkbox_counts_only_where_the_package_has_it(package, cli, version, can_tick):
    package(version)
    train(ENV, {"evaluation.deterministic_inference": True}, max_steps=50)
    assert (saved().run["scores"]["best"] == 2) == can_tick
    report = cli("eval", RUN).out
    assert ("Toy: 2.000" in report) == can_tick
    assert "Deterministic Inference" not in report


def test_a_python_env_gets_the_likeliest_actions(package):
    train(Lever, max_steps=50)
    assert saved().run["scores"]["best"] == rltrain.evaluate(RUN, Lever)["Toy"].mean == 2


class LeverScene(BaseEnv):
    """One agent of a Unity game, as `mlagents_envs` shows it. Action 1 pays 1, and each episode has one step."""

    behavior_specs = BehaviorMapping(
        {"Toy?team=0": BehaviorSpec([ObservationSpec((1,), (1,), ObservationType.DEFAULT, "")], ActionSpec(0, (2,)))}
    )

    def reset(self):
        self.reward = None

    def set_actions(self, behavior_name, action):
        self.reward = np.float32(action.discrete[:, 0])

    def get_steps(self, behavior_name):
        seen, zero = [np.zeros((1, 1), np.float32)], np.zeros(1, np.int32)
        endings = TerminalSteps.empty(self.behavior_specs[behavior_name])
        if self.reward is not None:
            endings = TerminalSteps(seen, self.reward, zero > 0, zero, zero, np.float32(zero))
        return DecisionSteps(seen, np.float32(zero), zero, None, zero, np.float32(zero)), endings

    step = close = set_action_for_agent = lambda *_: None


def test_a_unity_game_behind_mlagents_envs_is_sampled_too(package):
    train(LeverScene, max_steps=50)
    assert saved().run["scores"]["best"] < 1
    assert rltrain.evaluate(RUN, LeverScene)["Toy"].mean == pytest.approx(0.6, abs=0.2)
    train(LeverScene, {"evaluation.deterministic_inference": True, "checkpoint_settings.force": True}, max_steps=50)
    assert saved().run["scores"]["best"] == 1
