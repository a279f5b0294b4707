"""nsac learns with its latest weights, and ships their average."""

import pytest
import torch

from helpers import RUN, TOY, fill, longer, make_trainer, saved, write_config
from rltrain.algorithms.base.state import LATEST_WEIGHTS, load_trainer_state, trainer_state
from rltrain.play.playback import Playback
from rltrain_mocks.suite import assert_onnx_matches_policy

SMALL = {"buffer_size": 1000, "buffer_init_steps": 32, "critic_units": 16, "steps_per_update": 1}


def nsac():
    return make_trainer("nsac", hyperparameters=SMALL)


@torch.no_grad()
def set_weights(trainer, value):
    for weight in trainer.policy.parameters():
        weight.fill_(value)


def values_in(policy):
    return set(torch.nn.utils.parameters_to_vector(policy.parameters()).tolist())


@pytest.fixture
def moved():
    """Its weights went from 2 to 6, and their average a quarter of that way."""
    trainer = nsac()
    for value in (2, 6):
        set_weights(trainer, value)
        trainer.policy.update_average(0.25)
    return trainer


def test_the_average_is_shipped(moved):
    assert values_in(moved.policy.with_averaged_weights()) == {3}
    assert values_in(moved.policy) == {6}


def test_a_resume_takes_up_both(moved):
    resumed = nsac()
    load_trainer_state(resumed, trainer_state(moved))
    assert values_in(resumed.policy.with_averaged_weights()) == {3}
    assert values_in(resumed.policy) == {6}


def test_before_an_update_the_latest_weights_are_shipped():
    trainer = nsac()
    set_weights(trainer, 5)  # as --initialize-from does
    assert values_in(trainer.policy.with_averaged_weights()) == {5}
    assert LATEST_WEIGHTS not in trainer_state(trainer)


@pytest.mark.parametrize(("updates", "rate"), [(8, 1), (160, 1), (1600, 0.1), (20_000, 0.008), (800_000, 0.008)])
def test_the_average_spans_a_twentieth_of_the_updates_up_to_a_thousand(mocker, updates, rate):
    trainer = fill(nsac(), 20)
    trainer.policy.is_wandering.fill_(False)
    trainer.gradient_steps = updates - 8
    average = mocker.spy(trainer.policy, "update_average")
    for _ in range(8):
        trainer.learn(trainer.sample())
    average.assert_called_once_with(pytest.approx(rate))


@pytest.mark.slow
def test_the_model_and_the_evaluation_have_the_checkpoints_average(cli, mocker):
    playback = mocker.spy(Playback, "__init__")
    config = write_config(trainer_type="nsac", hyperparameters=SMALL, max_steps=400)
    assert cli(config, *TOY, "--set", "evaluation.every_steps=400").code == 0
    shipped = dict(saved().policy().named_parameters())
    evaluated = dict(playback.call_args.args[2]["Toy"].named_parameters())
    assert not torch.equal(shipped["head.0.weight"], saved().trainer[LATEST_WEIGHTS]["head.0.weight"])
    torch.testing.assert_close(evaluated, shipped, rtol=0, atol=0)
    assert_onnx_matches_policy(RUN / "Toy.onnx", saved().policy())
    assert cli(config, *TOY, *longer(500)).code == 0
