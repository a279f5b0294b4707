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


def games_until_found(last_rewards):
    """Two agents of two teams end together, with the rewards that `last_rewards(rng)` gives."""
    rng = np.random.default_rng(0)
    detector, tracker, behavior = RivalryDetector(), EpisodeTracker(), Behavior("A", make_trainer("ppo"))
    for game in range(1, 301):
        tracker.add(mock_steps(SPEC, 2))
        last = mock_steps(SPEC, 2, [Status.TERMINATED] * 2)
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


def rounds_until_found(points, areas=1, status=Status.TRUNCATED, order=None):
    """Games of equal length end together. `points(rng, round)` gives one game's totals, paid before its last step."""
    rng = np.random.default_rng(0)
    detector, tracker, behavior = RivalryDetector(), EpisodeTracker(), Behavior("A", make_trainer("ppo"))
    for number in range(1, 121):
        first, middle, last = (mock_steps(SPEC, 2 * areas, each) for each in (None, None, [status] * 2 * areas))
        totals = np.float32([points(rng, number) for _ in range(areas)])
        middle.reward = np.append(totals[:, 0], totals[order or slice(None), 1])
        last.team, last.reward = np.repeat([0, 1], areas), np.zeros(2 * areas, np.float32)
        tracker.add(first)
        tracker.add(middle)
        detector.add(behavior, tracker.add(last))
        if detector.end_rollout():
            return number
    return None


def goals(rng, _):
    return rng.integers(-3, 4) * np.array([1, -1]) - 0.1


@pytest.mark.parametrize(
    ("scene", "rounds"),
    [({}, 16), ({"status": Status.TERMINATED}, 16), ({"areas": 8}, 2), ({"areas": 4, "order": [3, 2, 1, 0]}, 16)],
    ids=["Max Step", "the game's own timer", "areas in order", "areas out of order"],
)
def test_games_that_end_by_the_clock_are_judged_by_their_points(scene, rounds):
    assert rounds_until_found(goals, **scene) == rounds


@pytest.mark.parametrize("areas", [1, 8])
@pytest.mark.parametrize(
    "points",
    [
        lambda rng, _: rng.poisson(2, 2),
        lambda rng, _: [rng.poisson(2)] * 2,
        lambda rng, _: [0.1, -0.1],
        lambda rng, number: rng.normal([number, -number]),
    ],
    ids=["independent", "cooperating", "constant", "one improves and one declines"],
)
def test_ending_at_the_same_time_limit_makes_no_opponents(points, areas):
    assert rounds_until_found(points, areas) is None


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
