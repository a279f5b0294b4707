"""Rollout workers as local processes."""

import sys
from pathlib import Path

import gymnasium
import pytest

import rltrain
from helpers import RUN, saved, small, wait_until, write_config
from rltrain.workers import supervisor as workers

pytestmark = pytest.mark.slow


def test_an_asynchronous_trainer_learns_in_an_env_that_only_the_callers_script_has_registered(mocker):
    mocker.patch.dict(gymnasium.registry)
    gymnasium.register("OnlyHere-v0", "gymnasium.envs.classic_control:CartPoleEnv")
    rltrain.train({"behaviors": {"Toy": small(trainer_type="a3c")}}, "gym:OnlyHere-v0")
    assert saved().trainer["optimizer"]["counts"][0] > 0  # the worker's steps, seen through the shared weights


def test_local_workers_keep_the_update_ratio_and_a_resume_may_have_fewer(cli):
    settings = {"steps_per_update": 10, "buffer_init_steps": 0, "buffer_size": 5000}
    config = write_config(trainer_type="d4pg", hyperparameters=settings, max_steps=1500)
    assert cli(config, "--env", "toy:continuous", "--workers", 2).code == 0
    assert saved().trainer["updates"] == pytest.approx((saved().step - 32) / 10, abs=2)
    code, _, err = cli(
        config, "--env", "toy:continuous", "--workers", 1, "--resume", "--set", "behaviors.*.max_steps=1800"
    )
    assert code == 0
    assert "from step 1,5" in err
    assert saved().step >= 1800


def test_a_killed_local_worker_is_replaced_within_the_limits(spawn):
    run = spawn(write_config(max_steps=10**9, summary_freq=1000), "--env", "toy:hybrid", "--workers", 1)
    for restarts in range(2):
        summaries = run.output.count("reward")
        wait_until(lambda: run.output.count("reward") > summaries + restarts)  # noqa: B023
        (worker,) = (each for each in run.children() if "rltrain.workers.processes" in each.cmdline())
        worker.kill()
        run.wait_for("Worker 0 died with exit code -9.\nRestarting it.")
    assert run.finish() == 1
    assert "--restarts-rate-limit-n is 1" in run.output
    assert saved().step >= 2000


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        (["--ray"], "the Editor"),
        (["--ray", "--attach"], "--attach"),
        (["--workers", 2, "--env", "toy:hybrid", "--set", "behaviors.*.trainer_type=a3c"], "an asynchronous trainer"),
    ],
)
def test_what_workers_cannot_do_is_refused_at_the_start(cli, flags, cause):
    code, _, err = cli(write_config(), *flags)
    assert code == 2
    assert f"cannot have {cause}" in err
    assert not RUN.exists()


def test_a_worker_whose_env_hangs_is_replaced(cli, mocker, caplog):
    Path("hanging.py").write_text(
        "import pathlib, time, gymnasium\n"
        "from gymnasium.envs.classic_control import CartPoleEnv\n"
        "class Hanging(CartPoleEnv):\n"
        "    steps = 0\n"
        "    def step(self, action):\n"
        "        self.steps += 1\n"
        "        if self.steps == 200 and not pathlib.Path('hung').exists():\n"
        "            pathlib.Path('hung').touch()\n"
        "            time.sleep(600)\n"
        "        return super().step(action)\n"
        "gymnasium.register('Hanging-v0', Hanging)\n"
    )
    mocker.patch("sys.path", [str(Path.cwd()), *sys.path])
    now = 1

    def clock():
        """Time passes only from the hang until it is noticed."""
        nonlocal now
        now += 10 * (Path("hung").exists() and "has sent no step" not in caplog.text)
        return now

    mocker.patch.object(workers, "time").monotonic = clock
    code, _, err = cli(write_config(), "--env", "gym:hanging:Hanging-v0", "--workers", 1, "--timeout-wait", 1)
    assert code == 0
    assert err.count("has sent no step in 62 s") == 1
    assert saved().step >= 300
