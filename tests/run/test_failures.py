"""Envs that crash or hang, and numbers that are not finite."""

import itertools
import sys
from pathlib import Path

import pytest
import torch

import rltrain
from helpers import RUN, SCRIPT, contents, longer, saved, scalars, small, write_config
from rltrain.algorithms.ppo import PPO
from toy_envs import Script

pytestmark = pytest.mark.slow


@pytest.mark.parametrize("fault", ["crash", "hang", "raise"])
def test_a_failing_env_worker_is_restarted(cli, mocker, caplog, fault):
    hours = itertools.count(3600, 3600)

    def clock():
        """Time passes only from the hang until it is noticed."""
        return next(hours) if fault == "hang" and Path("once").exists() and "Restarting" not in caplog.text else 0

    mocker.patch("rltrain.envs.gym_copies.time").monotonic = clock
    settings = f"env_settings={{subprocesses: true, env_path: '{SCRIPT[1]}', "
    settings += f"env_kwargs: {{fault: {fault}, marker: once}}}}"
    code, _, err = cli(write_config(), "--set", settings)
    assert code == 0
    assert err.count("Restarting it") == 1
    lengths = {value for _, value in scalars(RUN / "Toy")["Environment/Episode Length"]}
    assert lengths == {5}  # the unfinished one is dropped


def test_a_dead_asynchronous_worker_is_restarted(cli):
    code, _, err = cli(
        write_config(trainer_type="a3c"), *SCRIPT, "--set", "env_settings.env_kwargs={fault: crash, marker: once}"
    )
    assert code == 0
    assert "Worker 0 died with exit code 9" in err
    assert saved().step >= 300


def test_a_bug_in_an_env_keeps_its_traceback_and_the_run_is_saved():
    with pytest.raises(ZeroDivisionError):
        rltrain.train({"behaviors": {"Toy": small()}}, lambda: Script(fault="raise"))
    assert saved().step == 25


@pytest.mark.parametrize("length", [5, 7])  # so that it strikes an ending, and the middle of an episode
@pytest.mark.parametrize(("fault", "place"), [("nan", "sensor 0 (vector [1])"), ("inf", "the reward")])
def test_a_value_that_is_not_finite_is_named_and_kept_out(cli, fault, place, length):
    config = write_config(network_settings={"normalize": True})
    code, _, err = cli(
        config, *SCRIPT, "--set", f"env_settings.env_kwargs={{fault: {fault}, marker: once, length: {length}}}"
    )
    assert code == 0
    assert f"Behavior 'Toy', agent 0 of env 0: NaN or inf in {place}" in err
    assert saved().trainer["updates"] > 2
    assert saved().trainer["optimizer"]["counts"][1] == 0


def test_values_that_stay_bad_stop_the_run(cli):
    code, _, err = cli(write_config(), *SCRIPT, "--set", "env_settings.env_kwargs={fault: nan}")
    assert code == 1
    assert "100 steps in a row" in err
    assert saved().step == 29


def test_a_loss_that_is_not_finite_skips_the_step_and_such_weights_are_never_saved(cli, mocker):
    config = write_config(checkpoint_interval=100)
    loss = PPO.loss
    mocker.patch.object(
        PPO, "loss", lambda self, batch: (loss(self, batch)[0] * (torch.nan if self.updates == 1 else 1), {})
    )
    code, _, err = cli(config, *SCRIPT)
    assert code == 0
    assert "6 gradient steps were skipped" in err
    before = contents(RUN / "Toy")
    mocker.patch.object(PPO, "after_epochs", lambda self, rows: (self.critic.head.bias.data.fill_(torch.inf), {})[1])
    code, _, err = cli(config, *SCRIPT, *longer(600))
    assert code == 1
    assert "are not saved" in err
    assert before.items() <= contents(RUN / "Toy").items()


@pytest.mark.parametrize("threaded", [False, True])
def test_an_env_that_exits_the_program_does_not_lose_the_run(threaded):
    with pytest.raises(SystemExit):
        rltrain.train(
            {"behaviors": {"Toy": small(threaded=threaded)}},
            lambda: Script(reward=lambda env: env.total < 30 or sys.exit()),
        )
    assert saved().step == 25
