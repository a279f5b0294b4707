"""`--auto`: what it keeps of a config, what wins over it, and how it fits the machine."""

import itertools
from types import SimpleNamespace

import gymnasium
import numpy as np
import pytest
import torch
import yaml

import rltrain
from helpers import RUN, saved, scalars, small, write_config
from rltrain import ObservationSpec
from rltrain.config.loading import load_config
from rltrain.play.messages import NewBehavior, Rollout
from rltrain.run.learner import Learner
from rltrain.run.plan import resolve
from rltrain.run.trainers import Trainers
from rltrain_mocks import mock_spec
from rltrain_mocks.suite import write_toy_demo

TOY = ("--env", "toy:hybrid", "--seed", 1)
RARE_UPDATES = ("--set", "behaviors.*.hyperparameters.steps_per_update=16")


def steps(count):
    return "--set", f"behaviors.*.max_steps={count}"


def test_it_needs_no_config_and_says_what_it_chose(cli):
    result = cli("--auto", *TOY, *steps(100))
    assert result.code == 0
    assert "--auto chose for 'Toy':\n  nsac" in result.err
    assert load_config(RUN / "configuration.yaml").behaviors["Toy"] == saved().config


@pytest.mark.parametrize("how", [{"flags": ["--auto"]}, {"trainer_type": "auto"}])
def test_it_keeps_the_task_and_replaces_the_rest(cli, how):
    task = {
        "hyperparameters": {"beta": 0.1, "learning_rate": 0.5},
        "network_settings": {"hidden_units": 7, "memory": {"sequence_length": 4}},
        "reward_signals": {"extrinsic": {"strength": 2.0}, "rnd": {"strength": 0.25}},
        "max_steps": 50,
    }
    config = write_config(trainer_type=how.get("trainer_type", "ppo"), **task)
    assert cli(config, *TOY, *how.get("flags", [])).code == 0
    chosen = saved().config
    assert chosen.trainer_type == "nsac"
    assert chosen.hyperparameters.learning_rate != 0.5
    assert chosen.network_settings.hidden_units != 7
    assert chosen.network_settings.memory
    assert chosen.max_steps == 50
    assert {name: each.strength for name, each in chosen.reward_signals.items()} == {"extrinsic": 2, "rnd": 0.25}


def test_only_the_behavior_that_asks_for_it_is_chosen_for(mock_env):
    config = {"behaviors": {"A": small(trainer_type="auto", max_steps=20), "B": small(max_steps=20)}}
    rltrain.train(config, mock_env({"A": mock_spec(), "B": mock_spec()}))
    assert saved("A").config.trainer_type == "nsac"
    assert saved("B").config == load_config(config).behaviors["B"]


def test_a_demo_of_a_cloning_config_goes_into_replay(cli, tmp_path):
    demo = write_toy_demo(tmp_path / "toy.demo", "hybrid", episodes=8).as_posix()
    config = write_config(trainer_type="bc", hyperparameters={"demo_path": demo}, max_steps=20)
    assert "from the demonstrations" in cli(config, "--auto", *TOY).err


def test_set_wins_over_the_choice(cli):
    pins = {"hyperparameters.learning_rate": 0.25, "network_settings.hidden_units": 24}
    flags = [word for key, value in pins.items() for word in ("--set", f"behaviors.*.{key}={value}")]
    cli(write_config(max_steps=20), "--auto", *TOY, *flags)
    assert saved().config.hyperparameters.learning_rate == 0.25
    assert saved().config.network_settings.hidden_units == 24


def test_a_misspelled_pin_is_refused_before_the_editor_is_asked_for(cli):
    result = cli("--auto", "--set", "behaviors.*.hyperparameters.lerning_rate=1")
    assert result.code == 2
    assert "lerning_rate" in result.err


def test_from_python():
    rltrain.train(env="gym:CartPole-v1", auto=True, overrides={"behaviors.*.max_steps": 20})
    assert saved("Agent").config.trainer_type == "nsac"


class Symbols(gymnasium.Env):
    observation_space = gymnasium.spaces.Box(0, 255, (7, 7, 3), np.uint8)
    action_space = gymnasium.spaces.Discrete(2)

    def reset(self, *, seed=None, options=None):
        return self.observation_space.sample() % 10, {}

    def step(self, action):
        return self.reset()[0], 0.0, True, False, {}


def test_a_small_grid_of_codes_is_standardized_as_a_vector_also_after_a_resume():
    for count, resume in ((20, False), (40, True)):
        rltrain.train(env=Symbols, auto=True, resume=resume, overrides={"behaviors.*.max_steps": count})
        assert saved("Agent").policy().body.normalizer.moments["0"].count > count


def test_at_a_fixed_ratio_the_saved_configuration_repeats_the_run(cli):
    cli("--auto", *TOY, *steps(600), *RARE_UPDATES)
    cli(RUN / "configuration.yaml", "--run-id", "again")
    assert saved().trainer["updates"] > 0
    torch.testing.assert_close(saved(run="results/again").trainer, saved().trainer, rtol=0, atol=0)


@pytest.mark.parametrize("flags", [["config.yaml", "--auto"], ["--auto"], []])
def test_a_resume_keeps_the_choice(cli, mocker, flags):
    cli(write_config(max_steps=20), "--auto", *TOY, *RARE_UPDATES)
    first = saved().config
    mocker.patch("rltrain.run.auto.choose", side_effect=AssertionError)
    assert cli(*flags, "--resume", *TOY, *steps(80)).code == 0
    assert saved().step >= 80
    assert saved().config.hyperparameters == first.hyperparameters


def test_a_resume_keeps_cloning_to_one_batch_an_update(cli, tmp_path):
    write_toy_demo(tmp_path / "toy.demo", "hybrid", episodes=8)
    config = write_config(max_steps=20, behavioral_cloning={"demo_path": "toy.demo"})
    cli(config, "--auto", *TOY, *RARE_UPDATES)
    assert cli(config, "--auto", "--resume", *TOY, *steps(80)).code == 0
    assert saved().config.behavioral_cloning.samples_per_update == 128


def test_a_group_learns_to_give_up_a_member_and_goes_on_after_a_resume(cli, standin):
    scene = ("--env", standin, "--seed", 0, "--env-args", "--scene", "group", "--agents", 24)
    flags = (
        "--auto",
        "--set",
        "behaviors.*.hyperparameters.steps_per_update=8",
        "--set",
        "behaviors.*.summary_freq=1000",
    )
    assert "Groups of " in cli(*flags, *steps(5000), *scene).err
    assert "steps of replay" in cli(*flags, *steps(6000), "--resume", *scene).err
    assert scalars(RUN / "Crew")["Scene/Door Opened"][-1][1] > 0.7  # by chance, 0.25


def test_a_resume_heeds_edits_to_the_saved_choice(cli):
    cli("--auto", *TOY, *steps(20))
    stored = yaml.safe_load((RUN / "configuration.yaml").read_text())
    stored["behaviors"]["Toy"]["hyperparameters"]["tau"] = 0.5
    (RUN / "configuration.yaml").write_text(yaml.safe_dump(stored))
    cli("--auto", "--resume", *steps(80))
    assert saved().config.hyperparameters.tau == 0.5


def test_it_times_an_update_and_writes_the_ratio_down(cli, mocker):
    mocker.patch("rltrain.run.timing.time", SimpleNamespace(perf_counter=itertools.count(step=0.09).__next__))
    result = cli("--auto", "--env", "gym:CartPole-v1", *steps(20))
    assert "An update takes 45 ms here, so steps_per_update is 4." in result.err
    assert load_config(RUN / "configuration.yaml").behaviors["Agent"].hyperparameters.steps_per_update == 4


def test_timing_leaves_the_run_as_its_saved_configuration_gives_it(cli):
    cli("--auto", *TOY, *steps(100))
    cli(RUN / "configuration.yaml", "--run-id", "again")
    torch.testing.assert_close(saved(run="results/again").trainer, saved().trainer, rtol=0, atol=0)
    assert torch.equal(*(saved(run=run).run["random"]["torch"] for run in (RUN, "results/again")))


def replay_of_cameras(mocker, count, **behavior):
    """The bytes that each behavior's replay would grow to, on a machine with 1 GiB."""
    mocker.patch("rltrain.run.trainers.machine_memory", return_value=1 << 30)
    plan = resolve(load_config({"default_settings": behavior}))
    learner = Learner(plan, Trainers(plan.config))
    new = NewBehavior(mock_spec("discrete", [ObservationSpec((3, 20, 20), dtype="uint8")]))
    for first in range(0, count, 4):
        learner.admit(Rollout(new_behaviors={f"B{index}": new for index in range(first, first + 4)}))
    return [each.trainer.buffer.row_bytes * each.trainer.buffer.capacity for each in learner.behaviors.values()]


def test_all_behaviors_share_one_budget_for_replay(mocker):
    mocker.patch("rltrain.run.timing.seconds_per_update", return_value=0.01)
    sizes = replay_of_cameras(mocker, 8, trainer_type="auto")
    assert 1 << 28 < sum(sizes) <= 1 << 29
    assert min(sizes) > 10 << 20


def test_buffers_that_fit_only_one_by_one_are_refused(mocker):
    with pytest.raises(rltrain.UserError, match=r"of 3 behaviors need 1\.1 GiB together"):
        replay_of_cameras(mocker, 4, trainer_type="sac", hyperparameters={"buffer_size": 320_000})


def test_buffers_that_will_never_fill_are_not_refused(mocker):
    sizes = replay_of_cameras(mocker, 4, trainer_type="sac", max_steps=1000, hyperparameters={"buffer_size": 320_000})
    assert len(sizes) == 4
