"""Self-play: ELO, snapshots, swaps and team changes."""

import json

import numpy as np
import pytest
import torch

import rltrain
from games import SPEC, finished, lessons
from helpers import RUN, make_trainer, saved, scalars, wait_until, write_config
from rltrain import Status
from rltrain.play.episodes import EpisodeTracker
from rltrain.play.messages import Block, Task
from rltrain.run.behavior import Behavior
from rltrain.run.hooks.self_play import SelfPlay
from rltrain_mocks import mock_steps


def self_play(teams):
    settings = {
        "save_steps": 10,
        "team_change": 100,
        "swap_steps": 6,
        "window": 3,
        "play_against_latest_model_ratio": 0,
    }
    hook = SelfPlay(seed=0)
    hook.on_new_behaviors([Behavior(name, make_trainer("ppo", self_play=settings), own) for name, own in teams.items()])
    return hook


def show(hook, episodes=None, **fields):
    hook.on_steps(hook.pools["A"].behavior, Block("A", **fields), episodes)


def test_elo_by_hand():
    made = self_play({"A": [0], "B": [1]})
    ours, theirs = made.pools.values()
    theirs.pool_elos[0] = 1600
    theirs.swap()
    show(made, finished(reward=-1, group_reward=3))
    assert ours.elo == pytest.approx(1200 + 10 / 11)
    assert theirs.pool_elos[0] == pytest.approx(1600 - 10 / 11)
    for each in (finished(0), finished(-1), finished(5, status=Status.TRUNCATED)):
        show(made, each)
    rates = ours.behavior.tally.summarize(0).scalars
    for name in ("Win", "Draw", "Loss"):
        assert rates[f"Self-play/{name} Rate"] == pytest.approx(1 / 3)


def test_an_agent_that_leaves_before_its_group_has_no_outcome():
    episodes = EpisodeTracker()
    outcomes = []
    for agents, status in (([0, 1], [0, 0]), ([0], [1]), ([1], [1])):
        steps = mock_steps(SPEC, agents, status)
        steps.group[:] = 1
        steps.reward[:] = 1
        outcomes += [each.outcome[0] for each in filter(None, [episodes.add(steps)])]
    np.testing.assert_equal(outcomes, [np.nan, 1])


def test_snapshots_count_learner_steps_and_swaps_count_opponent_steps():
    made = self_play({"A": [0, 1]})
    (pool,) = made.pools.values()
    task = made.next_task(Task())
    trainer = pool.behavior.trainer
    opponents = []
    for _ in range(9):
        trainer.advance(10)
        trainer.policy.logits.bias.data.fill_(trainer.steps)
        show(made)
    assert sorted(each["logits.bias"][0].item() for each in pool.pool) == [70, 80, 90]
    assert pool.opponent.policy.logits.bias[0] == 0
    for _ in range(6):
        show(made, opponent_teams=np.array([1, 1]))
        opponents.append(pool.opponent.revision)
    assert [opponents[i] == opponents[i + 1] for i in range(5)] == [True, False, True, True, False]
    assert pool.opponent.policy.logits.bias[0] >= 70
    assert made.next_task(task).learning_team == 0
    assert made.next_task(task).resets == 0
    trainer.advance(10)
    show(made)
    assert made.next_task(task).learning_team == 1
    assert made.next_task(task).resets == 1


PLAY = {"save_steps": 100, "team_change": 300, "swap_steps": 50, "window": 4}


@pytest.mark.parametrize(
    ("kind", "names"),
    [("ppo", ["Duelist"]), ("sac", ["Duelist"]), ("a3c", ["Duelist"]), ("poca", ["Striker", "Goalie"])],
)
def test_self_play_works_around_any_trainer(cli, standin, kind, names):
    pace = {"steps_per_update": 50} if kind == "sac" else {}
    config = write_config(None, trainer_type=kind, hyperparameters=pace, self_play=PLAY, max_steps=1000)
    scene = ["--scene", "duel", *["--asymmetric"] * (len(names) - 1)]
    assert cli(config, "--env", standin, "--env-args", *scene).code == 0
    *lines, last = (RUN / "run_logs/Player-0.log").read_text().splitlines()
    for name in names:
        assert saved(name).step >= 1000
        assert len(saved(name).run["self_play"]["pool"]) >= 3
        curves = scalars(RUN / name)
        for tag in ("ELO", "Win Rate", "Draw Rate", "Loss Rate"):
            assert f"Self-play/{tag}" in curves
    assert lines.count("reset") >= 1
    assert int(last.split()[2]) >= 2 * sum(saved(name).step for name in names)  # only one team learns at a time


def test_after_kill_9_the_lesson_the_elo_and_the_opponents_are_those_of_the_checkpoint(spawn, cli, standin, mocker):
    top = {"environment_parameters": lessons("Duelist", 2, measure="progress", threshold=1e-7, require_reset=True)}
    command = (
        write_config("Duelist", top=top, self_play=PLAY, max_steps=10**9, checkpoint_interval=700),
        "--env",
        standin,
    )
    run = spawn(*command, "--env-args", "--scene", "duel")
    wait_until((RUN / "Duelist.onnx").exists)
    run.end()
    before = saved("Duelist").run
    (RUN / "Duelist/checkpoint.pt").rename(RUN / f"Duelist/Duelist-{saved('Duelist').step}.pt")
    mocker.patch("rltrain.play.actor.Actor.act", side_effect=rltrain.Stopped)  # so it is saved anew, with no step taken
    cli(*command, "--resume", "--env-args", "--scene", "duel")
    assert (RUN / "Duelist/checkpoint.pt").exists()
    after = saved("Duelist").run
    assert after["lessons"] == {"size": 1}
    assert before["self_play"]["pool_elos"] != [1200] * 4
    assert after["self_play"].pop("random") == before["self_play"].pop("random")
    torch.testing.assert_close(after["self_play"], before["self_play"], rtol=0, atol=0)
    received = [
        line for line in (RUN / "run_logs/Player-0.log").read_text().splitlines() if line.startswith("parameter")
    ]
    assert received == ["parameter size: constant 1"]
    assert json.loads((RUN / "run_logs/training_status.json").read_text())["size"] == {"lesson_num": 1}


def test_a_resumed_learning_team_keeps_its_turn_until_it_appears():
    made = self_play({"A": [0]})
    made.learning_team = 1
    task = made.next_task(Task())
    show(made)
    assert made.next_task(task).learning_team == 1
    assert made.next_task(task).resets == 0
