"""`max_steps: auto`: the rule on made-up histories, and runs that end by it."""

import re

import numpy as np
import pytest

import rltrain
from games import lessons
from helpers import RUN, make_trainer, saved, small
from lever import Lever, script_weights, train
from players import make_guess
from quiz import Duel
from rltrain.algorithms.ppo import PPO
from rltrain.config.loading import auto_override, load_config, override
from rltrain.errors import UserError
from rltrain.run.behavior import Behavior
from rltrain.run.hooks.curriculum import Curriculum, StopRules
from rltrain.run.plateau import Plateau
from rltrain.tools.overview import overview

RESUME = {"checkpoint_settings.resume": True}


def stop_step(curve, draw=lambda mean, rng: mean, plateau=None, seed=0):
    """Feeds ten episodes each 1,000 steps, along the (step, mean) points of `curve`. Returns None if it never stops."""
    plateau = plateau or Plateau()
    rng = np.random.default_rng(seed)
    for step in range(plateau.start + 1000, curve[-1][0], 1000):
        plateau.add(draw(np.full(10, np.interp(step, *zip(*curve, strict=True))), rng).tolist(), step)
        if plateau.reason:
            return step
    return None


def win_or_lose(mean, rng):
    return np.where(rng.random(len(mean)) < (mean + 1) / 2, 1.0, -1.0)


def noisy(mean, rng):
    return rng.normal(mean, 0.01)


@pytest.mark.parametrize("learned", [5000, 50_000, 600_000])
@pytest.mark.parametrize(("first", "last"), [(0, 1), (-3, -1)])
def test_it_stops_soon_after_the_reward_levels_off(learned, first, last):
    assert 1.5 * learned < stop_step([(0, first), (learned, last), (10**7, last)], noisy) < 3.5 * learned


@pytest.mark.parametrize("seed", range(5))
def test_it_waits_on_a_plateau_that_the_better_episodes_are_far_above(seed):
    guessing = [(0, -0.7), (20_000, -0.7), (60_000, 0), (170_000, 0), (200_000, 0.7), (10**7, 0.7)]
    assert 200_000 < stop_step(guessing, win_or_lose, seed=seed) < 2_000_000


def test_early_wins_before_the_first_time_outs_are_no_plateau():
    curve = [(0, 4.8), (30_000, 4.8), (31_000, -1), (33_000, -1), (34_000, 4.7), (10**6, 4.7)]
    assert 66_000 < stop_step(curve, noisy) < 100_000


def test_a_slow_rise_goes_on():
    assert stop_step([(0, 0), (5000, 1), (400_000, 9)], noisy) is None


@pytest.mark.parametrize("reward", [0, -0.3])
def test_it_never_stops_before_a_first_reward(reward):
    plateau = Plateau()
    assert stop_step([(0, reward), (3_000_000, reward)], plateau=plateau) is None
    assert plateau.until == "seeking a first reward"


@pytest.mark.parametrize(
    ("curve", "plateau", "least"),
    [
        ([(0, -1), (3000, 0), (10**7, 0)], Plateau(), 1_000_000),  # it has learned only to avoid a penalty
        ([(0, 1), (10**7, 1)], Plateau(), 1_000_000),
        ([(0, 1), (10**7, 1)], Plateau(is_warm_start=True), 100_000),
        ([(0, 1), (10**7, 1)], Plateau(start=300_000), 600_000),
    ],
)
def test_without_a_gain_or_a_positive_reward_it_waits_long(curve, plateau, least):
    assert least <= stop_step(curve, plateau=plateau) < 1.15 * least


@pytest.mark.parametrize(
    ("given", "expected"),
    [
        ({}, "auto"),
        ({"max_steps": None, "stop": {"minutes": None}}, "auto"),
        ({"max_steps": 7}, 7),
        ({"stop": {"reward": 0}}, 500_000),
        ({"reward_signals": {"extrinsic": {"gamma": 0.9}, "rnd": {"strength": 1}}}, "auto"),
        ({"reward_signals": {"extrinsic": False, "rnd": {"strength": 1}}}, 500_000),
        ({"max_steps": "Auto", "stop": {"minutes": 5}}, "auto"),
    ],
)
def test_auto_sets_no_step_limit_unless_an_end_is_given(given, expected):
    assert load_config({"behaviors": {"A": given}}, [auto_override()]).behaviors["A"].max_steps == expected
    flags = [auto_override(), *(override(f"behaviors.*.{key}", value, "--set") for key, value in given.items())]
    assert load_config(None, flags).default_settings.max_steps == expected


def test_a_trainer_without_episodes_needs_a_number():
    with pytest.raises(UserError, match="Give a number"):
        rltrain.train(
            {"default_settings": {"trainer_type": "bc", "max_steps": "auto", "hyperparameters": {"demo_path": "x"}}}
        )


@pytest.fixture
def quick(monkeypatch):
    """The agent learns `Lever` at step 40, and the rule's least steps are a hundredth of the real ones."""
    script_weights(monkeypatch, lambda step: 1e-9 if step < 40 else 1 - 1e-9)
    monkeypatch.setattr("rltrain.run.plateau.FEWEST_STEPS", (100, 10_000))
    monkeypatch.setattr("rltrain.run.plateau.TRAINED_STEPS", 200)


def test_a_run_ends_by_itself_says_why_and_trains_more_when_resumed(quick, capsys, caplog):
    train(max_steps="auto", summary_freq=100)
    first = saved().step
    out = capsys.readouterr().out
    assert 100 <= first < 250
    assert re.search(rf"'Toy' stops at step {first}, as its reward has not risen since step \d+\.", caplog.text)
    assert "until it stops improving" in out
    assert " left" not in out
    assert f"{RUN / 'Toy.onnx'}, from step {first} (score 2 +/- 0 over 20 episodes)" in out
    assert out.endswith("start the run again with --resume.\n")
    train(overrides=RESUME, max_steps="auto")
    assert 1.5 * first <= saved().step < 2 * first
    train(overrides=RESUME, max_steps=600)
    assert saved().step == 600


class Endless(Lever):
    """Its episodes end only in the first `mortal_steps`."""

    def __init__(self, pay, mortal_steps):
        super().__init__(pay)
        self.mortal_steps = mortal_steps

    def step(self, action):
        observation, reward, has_ended, *rest = super().step(action)
        if self.total > 400:
            raise rltrain.Stopped
        return observation, reward, has_ended and self.total <= self.mortal_steps, *rest


@pytest.mark.parametrize(
    ("pay", "mortal_steps", "last_step", "state"),
    [(1, 0, 100, "finished"), (1, 60, 160, "finished"), (0, 0, 400, "stopped")],
    ids=["no episode ends", "episodes cease", "no reward yet"],
)
def test_a_rewarded_agent_stops_if_its_episodes_do_not_end(pay, mortal_steps, last_step, state, quick, mocker):
    mocker.patch("rltrain.run.plateau.LONGEST_WAIT", 100)
    train(Endless(pay, mortal_steps), {"evaluation.automatic": False}, max_steps="auto", time_horizon=2)
    (row,) = overview(RUN)
    assert (row.steps, row.state) == (last_step, state)


def test_a_resumed_run_waits_for_episodes_anew():
    plateau = Plateau.resumed(Plateau().state_dict(), step=3_000_000)
    for step, is_over in ((3_999_999, False), (4_000_000, True)):
        plateau.judge_without_episodes(step, is_earning=lambda: True)
        assert bool(plateau.reason) == is_over


def test_it_waits_for_the_last_lesson(quick, monkeypatch):
    monkeypatch.setattr("rltrain.config.settings.DEFAULT_STEPS", 1000)
    curriculum = lessons("Toy", count=2, measure="progress", threshold=0.4)
    train(overrides={"environment_parameters": curriculum}, max_steps="auto")
    assert saved().run["lessons"] == {"size": 1}
    assert 800 <= saved().step < 900


def test_behaviors_stop_together():
    behaviors = {name: Behavior(name, make_trainer("ppo", max_steps="auto")) for name in "AB"}
    rules = StopRules(behaviors, Curriculum(load_config(None)))
    for flat, expected in zip(behaviors.values(), ([False, False], [True, True]), strict=True):
        flat.scores.plateau.reason = "it is flat"
        rules.after_rollout(None)
        assert [each.is_finished for each in behaviors.values()] == expected


@pytest.mark.parametrize("env", ["pettingzoo:quiz", Duel()], ids=["matches", "ratings"])
def test_self_play_stops_when_it_no_longer_beats_its_past(env, mocker, caplog):
    def is_ready(trainer):
        make_guess(trainer.policy, 0.02 if trainer.steps < 100 else 0.5 if trainer.steps < 200 else 1 - 1e-9)
        return False

    mocker.patch.object(PPO, "is_ready", is_ready)
    mocker.patch.object(PPO, "observe", lambda trainer, steps, _: trainer.advance(steps.endings))
    mocker.patch("rltrain.run.hooks.best_by_games.FEWEST_SNAPSHOTS", 2)
    mocker.patch("rltrain.run.plateau.MATCH_PATIENCE", 2)
    play = {"save_steps": 100, "swap_steps": 10, "team_change": 100, "window": 2, "play_against_latest_model_ratio": 0}
    behavior = small(self_play=play, max_steps="auto", summary_freq=10**6, network_settings={"hidden_units": 4})
    behavior["stop"] = {"minutes": 0.5}  # so that a fault cannot train forever
    teams = {"*_0": {"team": 0}, "*_1": {"team": 1}}
    copies = 8 if isinstance(env, str) else 1
    rltrain.train({"default_settings": behavior, "env_settings": {"agents": teams, "seed": 1, "num_envs": copies}}, env)
    past = saved("player").run["past"]["step"]
    assert 200 <= past < 600
    assert 2 * past <= saved("player").step < 3 * past
    assert f"does not clearly beat its own policy of step {past}" in caplog.text
