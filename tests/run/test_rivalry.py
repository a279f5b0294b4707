"""`detect_self_play`: which teams count as opponents, and what a run does once it has found them."""

import re

import numpy as np
import pytest

from games import SPEC
from helpers import RUN, make_trainer, saved, scalars
from rltrain import Status
from rltrain.config.loading import load_config
from rltrain.play.episodes import EpisodeTracker
from rltrain.run.behavior import Behavior
from rltrain.run.hooks.rivalry import RivalryDetector
from rltrain_mocks import mock_steps

QUICK = ("--auto", "--seed", 0, "--set", "behaviors.*.hyperparameters.steps_per_update=8")


def games_until_found(last_rewards, status=Status.TERMINATED):
    """Two agents of two teams end together, with the rewards that `last_rewards(rng)` gives."""
    rng = np.random.default_rng(0)
    detector, tracker, behavior = RivalryDetector(), EpisodeTracker(), Behavior("A", make_trainer("ppo"))
    for game in range(1, 301):
        tracker.add(mock_steps(SPEC, 2))
        last = mock_steps(SPEC, 2, [status] * 2)
        last.team, last.reward = np.array([0, 3]), np.float32(last_rewards(rng))
        detector.add(behavior, tracker.add(last))
        if found := detector.end_rollout():
            assert found == {behavior: {0, 3}}
            return game
    return None


@pytest.mark.parametrize(
    "last_rewards",
    [
        lambda rng: rng.permutation([1, -1]),
        lambda rng: rng.permutation([1, 0]),
        lambda rng: rng.permutation([rng.uniform(0.2, 1), -1]),
        lambda rng: rng.permutation([1, -1]) * (rng.random() < 0.2) - 0.01,
    ],
    ids=["zero sum", "no penalty", "soccer", "mostly draws"],
)
def test_opponents_are_found_after_16_games(last_rewards):
    assert games_until_found(last_rewards) == 16


@pytest.mark.parametrize(
    "last_rewards",
    [
        lambda rng: rng.choice([1, -1], 2),
        lambda rng: (rng.random(2) < 0.1) - 0.01,
        lambda rng: [rng.choice([1, -1])] * 2,
        lambda rng: [0.1, -0.1],
    ],
    ids=["independent", "independent and rarely won", "cooperating", "constant"],
)
def test_other_teams_are_no_opponents(last_rewards):
    assert games_until_found(last_rewards) is None


def test_time_limits_decide_no_game():
    assert games_until_found(lambda rng: rng.permutation([1, -1]), Status.TRUNCATED) is None


def test_auto_turns_self_play_on_and_a_resume_keeps_it(cli, standin):
    scene = ("--env", standin, "--env-args", "--scene", "duel")
    result = cli(*QUICK, "--set", "behaviors.*.max_steps=2900", *scene)
    assert "self-play is now on, with save_steps 1,000, swap_steps 250, team_change 5,000" in result.err
    assert load_config(RUN / "configuration.yaml").behaviors["Duelist"].self_play.save_steps == 1000
    assert 0 < scalars(RUN / "Duelist")["Self-play/Win Rate"][-1][1] < 1
    snapshots = saved("Duelist").run["self_play"]["snapshots"]
    again = cli(*QUICK, "--resume", "--set", "behaviors.*.max_steps=3900", *scene)
    assert "now on" not in again.err
    assert saved("Duelist").run["self_play"]["snapshots"] == snapshots + 1


def test_two_behaviors_take_turns_and_the_terminal_says_whose_it_is(cli, standin):
    flags = ("--set", "behaviors.*.max_steps=1500", "--set", "behaviors.*.summary_freq=500")
    result = cli(*QUICK, *flags, "--env", standin, "--env-args", "--scene", "duel", "--asymmetric")
    for name, team in (("Striker", 0), ("Goalie", 1)):
        assert re.search(rf"{name}: step 1,000, .*ELO .*, team {team} learns", result.out)
        assert saved(name).step >= 1500


def test_detection_can_be_turned_off(cli, standin):
    flags = ("--set", "behaviors.*.max_steps=1000", "--set", "behaviors.*.detect_self_play=false")
    cli(*QUICK, *flags, "--env", standin, "--env-args", "--scene", "duel")
    assert saved("Duelist").run["self_play"] is None
