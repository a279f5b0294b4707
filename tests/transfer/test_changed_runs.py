"""Whole runs that start from a run of another game, or of another trainer."""

import logging

import numpy as np
import pytest
import torch
from changed_games import vector

import rltrain
from helpers import TOY, longer, saved, small, write_config
from rltrain import ActionSpec, BehaviorSpec
from rltrain.transfer import handover
from rltrain.transfer.handover import Stage
from rltrain_mocks.brains import MockEnv

pytestmark = pytest.mark.slow

AUTO = ("--auto", "--run-id", "new", "--set", "behaviors.*.hyperparameters.steps_per_update=4")
LEARNS = {"hyperparameters": {"learning_rate": 1e-2, "buffer_size": 128}, "max_steps": 4000}


def train(run_id, sensors, start=None, **changes):
    config = {
        "behaviors": {"Toy": small(**changes)},
        "checkpoint_settings": {"initialize_from": start},
        "env_settings": {"seed": 1},
    }
    return rltrain.train(config, lambda: MockEnv({"Toy": BehaviorSpec(sensors, ActionSpec(2))}), run_id=run_id)


def test_a_new_value_finds_its_scale_at_once(caplog):
    caplog.set_level(logging.INFO, "rltrain")
    settings = {"network_settings": {"normalize": True}}
    train("old", (vector(3),), max_steps=2000, **settings)
    run = train("new", (vector(4),), "old", max_steps=200, init_map={"VectorSensor": {"added": [1]}}, **settings)
    assert "added 1" in caplog.text
    mean = saved(run=run).trainer["policy"]["body.senses.normalizer.moments.0.mean"]
    np.testing.assert_allclose(mean, 0.5, atol=0.1)


def test_a_resume_with_other_sensors_offers_initialize_from(cli):
    cli(config := write_config(), *TOY)
    result = cli(config, *TOY, *longer(600), "--set", "env_settings.env_kwargs.sensor=entities")
    assert result.code == 2
    assert "keep the agent under a new --run-id with --initialize-from" in result.err


@pytest.fixture
def short_handover(mocker):
    # The student's noise keeps it about two standard errors behind, so only chance would let the guidance fade.
    mocker.patch.multiple(handover, TEACHER_UPDATES=150, TEACHER_STEPS=0, FADING_UPDATES=40, MOST_UPDATES=300)


def score(run):
    return rltrain.evaluate(run, episodes=64)["Toy"].mean


def test_auto_starts_from_a_ppo_agent_and_the_handover_survives_resumes(cli, short_handover):
    cli(write_config(**LEARNS), *TOY, "--run-id", "old")
    config = write_config(max_steps=628)
    result = cli(config, *TOY, *AUTO, "--initialize-from", "old")
    assert "was still playing" in result.err
    first = saved(run="results/new")
    assert first.settings["trainer_type"] == "nsac"
    assert first.run["handover"]["stage"] == Stage.TEACHER_PLAYS
    assert np.mean(first.run["handover"]["teachers_returns"]) > 0.7
    assert not first.run["scores"]["recent"]

    assert "the new policy plays" in cli(config, *TOY, *AUTO, *longer(1078)).err
    second = saved(run="results/new")
    torch.testing.assert_close(second.run["handover"]["policy"], first.run["handover"]["policy"])
    assert score("results/new") > score("results/old") - 0.05
    assert "latest_weights" not in second.trainer  # an average would lag behind the teaching

    assert "on its own" in cli(config, *TOY, *AUTO, *longer(2000)).err
    assert "latest_weights" in saved(run="results/new").trainer
    assert "handover" not in saved(run="results/new").run


@pytest.mark.parametrize("flags", [(), ("--workers", 1)], ids=["here", "worker"])
def test_a_teacher_with_memory_hands_over_in_a_changed_game(cli, mocker, flags):
    mocker.patch.multiple(handover, TEACHER_UPDATES=10, TEACHER_STEPS=0)
    memory = {"network_settings": {"memory": {"sequence_length": 4, "memory_size": 8}}}
    delay = ("--set", "env_settings.env_kwargs.delay=2")
    cli(write_config(**memory), "--env", "toy:discrete", *delay, "--run-id", "old")
    result = cli(write_config(max_steps=600, **memory), *TOY, *delay, *AUTO, "--initialize-from", "old", *flags)
    assert result.code == 0
    assert "added    continuous actions" in result.err
    assert saved(run="results/new").run["handover"]["stage"] == Stage.STUDENT_IS_GUIDED


def test_inference_does_not_play_an_untaught_policy(cli):
    cli(config := write_config(), *TOY, "--run-id", "old")
    assert "must first learn" in cli(config, *TOY, "--auto", "--initialize-from", "old", "--inference").err


def test_auto_for_groups_takes_the_old_policy_as_its_teacher(cli, standin):
    scene = ("--env", standin, "--env-args", "--scene", "group")
    config = write_config(None, max_steps=0)
    cli(config, "--run-id", "old", *scene)
    assert cli(config, "--run-id", "new", "--auto", "--initialize-from", "old", *scene).code == 0
    new = saved("Crew", "results/new")
    assert new.settings["trainer_type"] == "nsac"
    torch.testing.assert_close(new.run["handover"]["policy"], saved("Crew", "results/old").trainer["policy"])
