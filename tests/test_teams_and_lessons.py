"""POCA, self-play and curricula in whole runs."""

import json
import logging

import numpy as np
import pytest
import torch
import yaml

import rltrain
from helpers import RUN, make_trainer, saved, scalars, small, wait_until, write_config
from rltrain import Status, registry
from rltrain.config.loading import load_config
from rltrain.demos import demo_file
from rltrain.demos.recording import Recording
from rltrain.play.episodes import EpisodeTracker
from rltrain.play.rollout import Block
from rltrain.play.task import Task
from rltrain.run.behavior import Behavior
from rltrain.run.hooks.curriculum import Curriculum
from rltrain.run.hooks.self_play import SelfPlay
from rltrain_mocks import mock_spec, mock_steps

SPEC = mock_spec()


def finished(reward=0.0, group_reward=0.0, status=Status.TERMINATED):
    episodes = EpisodeTracker()
    last = mock_steps(SPEC, 1, [status])
    episodes.add(mock_steps(SPEC, 1))
    last.reward[:] = reward
    last.group_reward[:] = group_reward
    return episodes.add(last)


def lessons(behavior="A", count=3, **criteria):
    ending = {"completion_criteria": {"behavior": behavior, **criteria}}
    return {
        "size": {
            "curriculum": [{"name": f"L{n}", "value": n} | (ending if n + 1 < count else {}) for n in range(count)]
        }
    }


def curriculum(**criteria):
    return Curriculum(load_config({"behaviors": {"A": None}, "environment_parameters": lessons(**criteria)}))


@pytest.mark.parametrize("measure", ["reward", "group_reward"])
def test_a_lesson_needs_enough_episodes_above_its_threshold(measure):
    course = curriculum(measure=measure, threshold=1, min_lesson_length=2, signal_smoothing=False)
    numbers = []
    for value in (9, -7, 8, -5, 9, 9):
        course.advance("A", 0, finished(**{measure: value}))
        numbers.append(course.lessons["size"])
    assert numbers == [0, 0, 0, 1, 1, 2]  # means of 1 and 0.5 fall short; each lesson starts a new count
    assert course.values["size"].value == 2
    assert course.is_complete


def test_smoothing_and_progress():
    smooth = curriculum(threshold=7)
    timed = curriculum(measure="progress", threshold=0.5)
    for value in (0, 8):
        smooth.advance("A", 0, finished(value))
    assert smooth.describe() == ["size lesson 0: reward 6 of 7"]
    assert [timed.advance(name, progress, None) for name, progress in (("A", 0.5), ("B", 0.9), ("A", 0.51))] == [
        False,
        False,
        True,
    ]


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
    assert (ours.elo, theirs.pool_elos[0]) == pytest.approx((1200 + 10 / 11, 1600 - 10 / 11))
    for each in (finished(0), finished(-1), finished(5, status=Status.TRUNCATED)):
        show(made, each)
    rates = ours.behavior.tally.summarize(0).scalars
    assert [rates[f"Self-play/{name} Rate"] for name in ("Win", "Draw", "Loss")] == pytest.approx([1 / 3] * 3)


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
    assert (
        cli(config, "--env", standin, "--env-args", "--scene", "duel", *["--asymmetric"] * (len(names) - 1)).code == 0
    )
    *lines, last = (RUN / "run_logs/Player-0.log").read_text().splitlines()
    for name in names:
        assert saved(name).step >= 1000
        assert len(saved(name).run["self_play"]["pool"]) >= 3
        assert {"Self-play/ELO", "Self-play/Win Rate", "Self-play/Draw Rate", "Self-play/Loss Rate"} <= set(
            scalars(RUN / name)
        )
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


def test_a_lesson_that_names_a_behavior_which_never_shows_up_is_an_error(cli):
    config = write_config(None, top={"environment_parameters": lessons("Toi")})
    code, _, err = cli(config, "--env", "toy:discrete")
    assert code == 2
    assert "unknown behavior 'Toi'" in err


def test_poca_credits_an_agent_that_has_left(cli, standin):
    settings = {"batch_size": 128, "buffer_size": 512, "learning_rate": 5e-3, "learning_rate_schedule": "constant"}
    config = write_config(
        "Crew",
        trainer_type="poca",
        hyperparameters=settings,
        network_settings={"hidden_units": 32},
        max_steps=16_000,
        summary_freq=2000,
    )
    cli(config, "--env", standin, "--seed", 0, "--env-args", "--scene", "group", "--agents", 24)
    curves = scalars(RUN / "Crew")
    assert curves["Scene/Door Opened"][-1][1] > 0.7  # by chance, 0.25
    assert {"Environment/Group Cumulative Reward", "Losses/Baseline Loss", "Policy/Extrinsic Baseline Estimate"} <= set(
        curves
    )


def test_each_of_unitys_example_configs_trains_and_exports(samples, mock_env, caplog):
    caplog.set_level(logging.ERROR)
    files = [each for each in samples.glob("configs/unity_*.yaml") if "dqn" not in each.name]
    assert len(files) >= 17
    for file in files:
        config = load_config(file)
        overrides = {"checkpoint_settings.run_id": file.stem}
        spec = mock_spec(
            "hybrid", ["vector", "image"] if "Visual" in file.name or "Match3" in file.name else ["vector"]
        )
        steps = mock_steps(spec, 40)
        with open("a.demo", "wb") as demo:  # noqa: PTH123
            demo.write(demo_file.to_bytes(Recording("A", spec, steps, spec.actions.idle(steps.mask))))
        for name, behavior in config.behaviors.items():
            is_off_policy = issubclass(registry.load("trainers", behavior.trainer_type), rltrain.OffPolicyTrainer)
            sizes = {"hyperparameters.batch_size": 64, "hyperparameters.buffer_size": 500 if is_off_policy else 64}
            sizes |= {"network_settings.hidden_units": 8, "max_steps": 200}
            sizes |= {"hyperparameters.buffer_init_steps": 10} if is_off_policy else {}
            sizes |= {"behavioral_cloning.demo_path": "a.demo"} if behavior.behavioral_cloning else {}
            sizes |= {"reward_signals.gail.demo_path": "a.demo"} if "gail" in behavior.reward_signals else {}
            overrides |= {f"behaviors.{name}.{key}": value for key, value in sizes.items()}
        is_game = "self_play" in next(iter(yaml.safe_load(file.read_text())["behaviors"].values()))
        run = rltrain.train(
            file,
            mock_env(dict.fromkeys(config.behaviors, spec), teams=1 + is_game, grouped=is_game),
            overrides=overrides,
        )
        for name in config.behaviors:
            assert saved(name, run).trainer["updates"] > 0, file.name
            assert (run / f"{name}.onnx").exists(), file.name


def test_a_finished_behavior_keeps_acting_until_all_are_done(mock_env):
    rltrain.train(
        {"behaviors": {"A": small(max_steps=50), "B": small(max_steps=600)}}, mock_env({"A": SPEC, "B": SPEC})
    )
    assert saved("A").step < 120
    assert saved("B").step >= 600


def test_a_resumed_learning_team_keeps_its_turn_until_it_appears():
    made = self_play({"A": [0]})
    made.learning_team = 1
    task = made.next_task(Task())
    show(made)
    assert made.next_task(task).learning_team == 1
    assert made.next_task(task).resets == 0
