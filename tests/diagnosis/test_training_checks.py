"""Warnings about learning curves, from made-up summaries and from real runs."""

import numpy as np
import pytest

import rltrain
from helpers import RUN, make_trainer, scalars, small
from rltrain import ActionSpec
from rltrain.config.parameters import CompletionCriteria
from rltrain.diagnosis.training import TrainingChecks
from rltrain.play.episodes import FinishedEpisodes
from rltrain_mocks import MockEnv, mock_spec
from toy_envs import Script

SPEC = mock_spec(ActionSpec(0, (4,)))
LESSON = {"size": CompletionCriteria("Toy", threshold=9)}


def faults(rewards, stats=None, lessons=None, teams=2, **settings):
    """The codes that come of a summary for each of `rewards`, 5,000 steps apart."""
    checks = TrainingChecks(make_trainer("ppo", **settings).config, SPEC, 0)
    found = set()
    for number, reward in enumerate(rewards, start=1):
        zeros = np.zeros(40)
        checks.add(FinishedEpisodes(reward + np.tile([-0.1, 0.1], 20), *[zeros] * 7))
        summary = {"Environment/Episode Length": 100, "Policy/Entropy": 1.0} | (stats or {})
        found |= {
            code for code, _ in checks.faults(5000 * number, summary, lessons or {}, teams * ("self_play" in settings))
        }
    return found


@pytest.mark.parametrize(
    ("arguments", "expected"),
    [
        ({"rewards": range(30)}, set()),
        ({"rewards": [1] * 30}, {"plateau"}),
        ({"rewards": [*range(20), *[19] * 12]}, set()),  # for less long than it has risen
        ({"rewards": [1] * 30, "lessons": LESSON}, {"unreachable_lesson"}),
        ({"rewards": range(8), "lessons": LESSON}, set()),
        (
            {"rewards": [1], "lessons": {"size": CompletionCriteria("Toy", "progress", threshold=1)}},
            {"unreachable_lesson"},
        ),
        ({"rewards": [1, 1], "stats": {"Policy/Entropy": 0.01}}, {"entropy_collapse"}),
        ({"rewards": [1, 1], "stats": {"Policy/Extrinsic Value Estimate": 1e5}}, {"diverging_critic"}),
        ({"rewards": [1e4], "stats": {"Policy/Extrinsic Value Estimate": 1e4}}, set()),
        ({"rewards": [0], "teams": 1, "self_play": {}}, {"self_play_one_team"}),
        ({"rewards": [0] * 3, "self_play": {}, "stats": {"Self-play/Draw Rate": 1}}, {"self_play_no_winner"}),
        ({"rewards": [0] * 30, "self_play": {}, "stats": {"Self-play/Draw Rate": 0.5}}, set()),
    ],
)
def test_each_fault_and_its_sound_neighbor(arguments, expected):
    assert faults(**arguments) == expected


def test_low_entropy_is_no_collapse_once_the_task_is_learned():
    checks = TrainingChecks(make_trainer("ppo").config, SPEC, 0)
    for reward, entropy in ((0, 1.3), (1, 0.001)):
        checks.add(FinishedEpisodes(np.full(40, reward), *[np.zeros(40)] * 7))
        assert list(checks.faults(100, {"Policy/Entropy": entropy}, {}, 0)) == []


def test_a_run_warns_once(caplog):
    rltrain.train({"behaviors": {"Toy": small(self_play={})}}, MockEnv({"Toy": mock_spec()}))
    assert caplog.text.count("[self_play_one_team]") == 1


@pytest.mark.parametrize(("rate", "has_moved"), [(0, False), (0.05, True)])
def test_ppo_logs_how_far_its_policy_has_moved(rate, has_moved):
    settings = small(hyperparameters={"learning_rate": rate, "learning_rate_schedule": "constant"})
    rltrain.train({"behaviors": {"Toy": settings}, "env_settings": {"seed": 0}}, Script())
    curves = {tag: max(value for _, value in points) for tag, points in scalars(RUN / "Toy").items()}
    assert (curves["Policy/KL"] > 1e-5) == has_moved
    assert (curves["Policy/Clip Fraction"] > 0) == has_moved
    assert (curves["Policy/Explained Variance"] > 0.5) == has_moved
