"""What nsac does in self-play, where a game's result is its only reward."""

import numpy as np
import pytest

from helpers import RUN, make_trainer, saved
from rltrain import Batch, Status
from rltrain.play.actor import Actor
from rltrain_mocks import mock_spec, mock_steps

WIN, LOSS, TIME_OUT = (Status.TERMINATED, 0.5), (Status.TERMINATED, -1), (Status.TRUNCATED, 0)
SETTINGS = {"batch_size": 32, "buffer_size": 50_000, "buffer_init_steps": 32, "critic_units": 16}


def after_games(results, length=100, step_reward=0, actions="discrete", **sections):
    """A trainer that has seen one game for each of `results`, side by side, and has sampled a batch twice."""
    sections = {"self_play": {"save_steps": 100}, "hyperparameters": SETTINGS} | sections
    trainer = make_trainer("nsac", mock_spec(actions), **sections)
    actor, rng = Actor(trainer.policy), np.random.default_rng(0)
    statuses, rewards = zip(*results, strict=True)
    for tick in range(length + 1):
        steps = mock_steps(trainer.spec, len(results), statuses if tick == length else None, rng)
        steps.reward[:] = rewards if tick == length else step_reward
        trainer.observe(steps, actor.act(trainer.policy, steps, False, True))
    trainer.sample()  # the first batch shows how long the games are
    trainer.sample()
    return trainer


def counted_results(trainer):
    rows = np.flatnonzero(trainer.buffer["status"] == Status.TERMINATED)
    return sorted(set(trainer.rewards_of(Batch(trainer.buffer, rows)).ravel().tolist()))


@pytest.mark.parametrize(("time_outs", "loss"), [(0, -1), (2, -0.6), (18, -0.1)])
def test_a_loss_counts_less_while_games_run_out_of_time(time_outs, loss):
    trainer = after_games([WIN, LOSS] * 9 + [TIME_OUT] * time_outs)
    assert counted_results(trainer) == pytest.approx([loss, 0.5])


@pytest.mark.parametrize(
    ("results", "options"),
    [
        ([WIN, LOSS, LOSS, LOSS], {}),
        ([WIN, LOSS], {"step_reward": -0.01}),
        ([WIN, LOSS], {"length": 20}),
        ([WIN, LOSS], {"self_play": None}),
    ],
    ids=["a defender", "other rewards", "short games", "no self-play"],
)
def test_other_games_keep_their_rewards(results, options):
    assert counted_results(after_games(results + [TIME_OUT] * 4, **options)) == [-1, 0.5]


@pytest.mark.parametrize(("length", "mean"), [(100, 5), (400, 10)])
def test_targets_sum_a_tenth_of_the_horizon_on_average(length, mean):
    trainer = after_games([WIN, LOSS], length)
    lengths = [trainer.steps_per_target() for _ in range(2000)]
    assert np.mean(lengths) == pytest.approx(mean, rel=0.1)
    assert (min(lengths), max(lengths)) == (1, 3 * mean)


@pytest.mark.parametrize(
    "options",
    [
        {"step_reward": 0.1},
        {"actions": "hybrid"},
        {"network_settings": {"memory": {"sequence_length": 4, "memory_size": 16}}},
    ],
)
def test_other_targets_sum_n_step_steps(options):
    trainer = after_games([WIN, LOSS], **options)
    assert {trainer.steps_per_target() for _ in range(20)} == {3}


@pytest.mark.parametrize(("step_reward", "window", "updates"), [(0, 50_000, 2), (0.1, 20_000, 64)])
def test_rare_results_are_kept_longer_and_the_game_waits_for_fewer_updates(step_reward, window, updates):
    settings = SETTINGS | {"steps_per_update": 1, "max_updates_per_step": 1}
    trainer = after_games([WIN, LOSS], step_reward=step_reward, hyperparameters=settings)
    assert trainer.buffer.recent_window == window
    trainer.pace(has_spare_time=False)
    trainer.update()
    trainer.advance(64)
    while trainer.is_ready():
        trainer.update()
    assert trainer.updates == 1 + updates


@pytest.mark.parametrize(
    ("scene", "name", "teams"), [([], "Duelist", 2), (["--asymmetric"], "Striker", 1)], ids=["both teams", "one team"]
)
def test_replay_gets_the_opponents_steps_if_the_behavior_plays_on_both_teams(cli, standin, scene, name, teams):
    settings = ("max_steps=600", "self_play.save_steps=100", "hyperparameters.steps_per_update=50")
    flags = [f"--set=behaviors.*.{each}" for each in settings]
    cli("--auto", "--seed", 0, *flags, "--env", standin, "--env-args", "--scene", "duel", *scene)
    with np.load(RUN / name / "last_replay_buffer.npz") as replay:
        assert np.count_nonzero(replay["next"] >= 0) == pytest.approx(teams * saved(name).step, rel=0.05)
