"""What a run says of itself is true."""

import signal
from pathlib import Path

import gymnasium
import pytest

import rltrain
from helpers import RUN, SCRIPT, small, wait_until, write_config
from toy_envs import Script


def test_a_run_without_an_update_says_so_at_its_start_and_its_end(cli):
    result = cli(write_config(max_steps=50), *SCRIPT)
    assert "will learn nothing" in result.err
    assert "ended before its first update" in result.err


def test_a_replay_that_fills_before_buffer_init_steps_learns_without_a_warning(cli):
    settings = {"buffer_init_steps": 1000, "steps_per_update": 20}
    result = cli(write_config(trainer_type="sac", hyperparameters=settings, max_steps=100), *SCRIPT)
    assert "will learn nothing" not in result.err
    assert "ended before its first update" not in result.err


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["ppo", "a3c"])
def test_a_run_that_learns_gets_no_such_warning(cli, kind):
    assert "first update" not in cli(write_config(trainer_type=kind), *SCRIPT).err


def test_sigterm_saves_while_an_env_hangs_in_this_process(spawn):
    run = spawn(write_config(), *SCRIPT, "--set", "env_settings.env_kwargs={fault: hang, marker: hangs}")
    wait_until(Path("hangs").exists)
    run.press(signal.SIGTERM)
    assert run.popen.wait(30) == 0
    assert "Saved 'Toy' at step 25" in run.output


def test_an_env_object_is_trained_on_and_evaluated():
    config = {"behaviors": {"Toy": small(max_steps=50)}, "env_settings": {"env_path": SCRIPT[1], "num_envs": 2}}
    rltrain.train(config)
    assert rltrain.evaluate(RUN, gymnasium.make("Script-v0", length=9), episodes=3)["Toy"].mean == 9
    env = Script()
    rltrain.train({"behaviors": {"Toy": small(max_steps=50)}, "env_settings": {"timeout_wait": 1}}, env, run_id="own")
    assert env.total in (50 + 20 * 5, 51 + 20 * 5)  # training, and the last evaluation's episodes


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ({"env": 7}, "env is 7"),
        ({"env": 0}, "env is 0"),
        ({"config": Script()}, "goes in env="),
        ({"env": SCRIPT[1], "side_channels": [object()]}, "side_channels"),
        ({"env": Script(), "overrides": {"cluster_settings.workers": 2}}, "environments of their own"),
    ],
)
def test_an_argument_that_would_be_ignored_is_refused(arguments, cause):
    config = {"behaviors": {"Toy": small()}, "env_settings": {"timeout_wait": 1}}
    with pytest.raises(rltrain.UserError, match=cause):
        rltrain.train(**{"config": config} | arguments)
