"""In self-play, the best model is the strongest."""

import json
from pathlib import Path

import numpy as np
import pytest
import torch

import rltrain
from helpers import RUN, saved, small
from players import make_guess
from quiz import Duel
from rltrain.algorithms.ppo import PPO
from rltrain.play import ratings
from rltrain.play.matches import Sides
from rltrain.run.hook import Hook

PERIOD = 400
# The reward peaks in the second period, against weak opponents. Strength does in the fourth.
ACCURACIES = [0.02, 0.6, 0.7, 0.99, 0.5, 0.25]
PLAY = {"save_steps": PERIOD, "swap_steps": 40, "team_change": 2 * PERIOD, "window": 2}
TEAMS = {"*_0": {"team": 0}, "*_1": {"team": 1}}


def train(env="pettingzoo:quiz", periods=6, run_id=None, overrides=None, **env_settings):
    network = {"hidden_units": 4}
    behavior = small(self_play=PLAY, max_steps=periods * PERIOD, summary_freq=PERIOD, network_settings=network)
    behavior["hyperparameters"] = {"batch_size": 200, "buffer_size": 200, "num_epoch": 1}
    config = {"default_settings": behavior, "env_settings": {"agents": TEAMS, "seed": 1, "num_envs": 8} | env_settings}
    rltrain.train(config, env, run_id=run_id, overrides=overrides)


@pytest.fixture
def scripted(mocker):
    """The learner has each accuracy for one period."""

    def is_ready(trainer):
        make_guess(trainer.policy, ACCURACIES[min((trainer.steps - 1) // PERIOD, 5) if trainer.steps else 0])
        return False

    mocker.patch.object(PPO, "is_ready", is_ready)
    mocker.patch.object(PPO, "observe", lambda trainer, steps, _: trainer.advance(steps.endings))


def test_matches_find_the_strongest(scripted, capsys, cli):
    train(overrides={"checkpoint_settings.export_to": "Models"})
    assert saved("player", which="best").step == 4 * PERIOD
    assert "against step" in capsys.readouterr().out
    assert (RUN / "player/best.onnx").read_bytes() == Path("Models/player.onnx").read_bytes()
    assert (RUN / "player/best.onnx").read_bytes() == (RUN / "player.onnx").read_bytes()
    assert json.loads(cli("inspect", RUN / "player/best.pt", "--json").out)["best_score"] is None


@pytest.mark.slow
def test_in_an_asymmetric_game_each_behavior_has_its_strongest(scripted):
    train(env_kwargs={"names": ["cat_0", "mouse_1"]})
    for name in ("cat", "mouse"):
        assert saved(name, which="best").step == 4 * PERIOD


@pytest.mark.slow
def test_without_an_env_of_its_own_trainings_games_find_it_across_a_resume(scripted, capsys):
    train(Duel(head_start=True), periods=4, num_envs=1)
    assert "by training's games" in capsys.readouterr().out
    train(Duel(head_start=True), overrides={"checkpoint_settings.resume": True}, num_envs=1)
    assert saved("player", which="best").step == 4 * PERIOD
    assert saved("player").run["ladder"]["games"] == 6 * PERIOD


def test_a_match_that_fails_does_not_end_the_run(scripted, mocker, caplog):
    mocker.patch.object(Sides, "scout", side_effect=OSError("no licence for a second copy"))
    train()
    assert caplog.text.count("no licence") == 1
    assert saved("player", which="best").step == 4 * PERIOD


def test_matches_leave_the_weights_as_they_would_be(mocker, capsys):
    def weights(run_id):
        np.random.seed(0)
        train(periods=3, run_id=run_id, env_kwargs={"is_global": True})
        return saved("player", f"results/{run_id}").trainer["policy"]

    scout = mocker.spy(Sides, "scout")
    with_matches = weights("with")
    assert scout.call_count == 1
    mocker.patch("rltrain.launch.BestByGames", return_value=Hook())
    torch.testing.assert_close(weights("without"), with_matches, rtol=0, atol=0)


def test_with_one_team_the_reward_decides(capsys):
    train(periods=1, agents={})
    assert "new best score" in capsys.readouterr().out


def test_the_ladder_sees_through_a_sides_advantage_and_keeps_old_ratings(mocker):
    mocker.patch.object(ratings, "OPEN_SNAPSHOTS", 8)
    true = 300 * np.sin(np.arange(30) / 6)
    rungs = ratings.Ladder()
    for number in range(1, 30):
        team = number // 5 % 2
        for opponent in range(max(number - 4, 0), number + 1):
            lead = true[number] - true[opponent] + (200, -200)[team]
            for _ in range(100):
                rungs.record(("A", number), ("A", opponent), team, 1 / (1 + 10 ** (-lead / 400)))
        rungs.refit({"A": number})
    found = np.array([rungs.ratings["A", number] for number in range(30)])
    assert found - found[0] == pytest.approx(true, abs=25)
    assert len(rungs.state_dict()["scores"]) == 9 * 5
