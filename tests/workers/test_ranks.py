"""Several learners through torch.distributed, as real processes on gloo."""

import contextlib
import shutil
import signal
import subprocess
import sys

import psutil
import pytest
import torch

from helpers import RUN, is_gone, listening_addresses, saved, wait_until, write_config
from rltrain_mocks.clusters import rank_variables

pytestmark = pytest.mark.slow

# Each rank leaves its own final state beside the run.
KEEP_STATE = """
import os, torch
from rltrain.algorithms.base.state import trainer_state
from rltrain.run.orchestrator import Orchestrator
def finish(self, original=Orchestrator._finish):
    states = {name: trainer_state(each.trainer) for name, each in self._learner.behaviors.items()}
    torch.save(states, f"rank-{os.environ['RANK']}.pt")
    original(self)
Orchestrator._finish = finish
"""


@pytest.fixture
def launch(spawn):
    """Starts a rank for each list of extra words."""
    stack = contextlib.ExitStack()

    def start(words, *extras, prelude=""):
        variables = stack.enter_context(rank_variables(len(extras)))
        return [spawn(*words, *extra, env=env, prelude=prelude) for extra, env in zip(extras, variables, strict=True)]

    with stack:
        yield start


def test_uneven_ranks_keep_identical_weights_and_one_learner_resumes_their_run(launch, cli):
    """In the irregular scene, agents come and go, and one behavior appears late."""
    config = write_config(None, max_steps=1200, time_horizon=8, network_settings={"normalize": True})
    words = [config, "--compile", "false", "--env", "rltrain-standin", "--env-args", "--scene"]
    ranks = launch(words, ["irregular"], ["irregular", "--agents", 5], prelude=KEEP_STATE)
    for rank in ranks:
        assert rank.finish() == 0, [each.output for each in ranks]
    first, second = (torch.load(f"rank-{rank}.pt") for rank in range(2))
    torch.testing.assert_close(first, second, rtol=0, atol=0)
    assert set(first) == {"Picker", "Steerer"}
    assert "Picker" not in ranks[1].output
    for name in first:
        assert first[name]["updates"] > 0
        torch.testing.assert_close(saved(name).trainer, first[name], rtol=0, atol=0)
    code, _, err = cli(config, "--resume", "--set", "default_settings.max_steps=1400", *words[1:], "irregular")
    assert code == 0
    assert "Resuming 'Picker'" in err
    assert saved("Picker").step >= 1400


def test_ranks_with_workers_resume_one_learners_run_and_stop_by_rank_zeros_rules(launch, cli):
    settings = {"steps_per_update": 10, "buffer_size": 5000, "prioritized_replay": True, "save_replay_buffer": True}
    config = write_config(trainer_type="sac", hyperparameters=settings, score_episodes=10_000)
    assert cli(config, "--env", "toy:hybrid").code == 0
    longer = ["--set", "behaviors.*.max_steps=1e9", "--set", "behaviors.*.stop.reward=-100"]
    longer += ["--set", "evaluation.every_steps=600"]  # only rank 0 evaluates, and so learns of the score
    ranks = launch([config, "--env", "toy:hybrid", "--resume", "--workers", 1, *longer], [], [], prelude=KEEP_STATE)
    for rank in ranks:
        assert rank.finish() == 0, [each.output for each in ranks]
    first, second = (torch.load(f"rank-{rank}.pt") for rank in range(2))
    torch.testing.assert_close(first, second, rtol=0, atol=0)
    assert first["Toy"]["steps"] == saved().step
    assert saved().step >= 600


@pytest.mark.needs("signals")
@pytest.mark.parametrize(("victim", "name"), [(1, "SIGKILL"), (0, "SIGKILL"), (1, "SIGTERM")])
def test_when_one_rank_goes_the_job_ends_with_its_checkpoint_whole(launch, victim, name):
    config = write_config("3DBall", max_steps=10**9, checkpoint_interval=500, summary_freq=1000)
    ranks = launch([config, "--env", "rltrain-standin"], [], [])
    ranks[0].wait_for("step 1,000")
    family = [each for rank in ranks for each in (psutil.Process(rank.popen.pid), *rank.children())]
    assert {each.removeprefix("::ffff:") for each in listening_addresses(family)} <= {"127.0.0.1", "::1"}
    ranks[victim].popen.send_signal(signal.Signals[name])
    survivor = ranks[1 - victim]
    was_killed = name == "SIGKILL"
    assert survivor.finish() == int(was_killed)
    assert ("has lost another rank" in survivor.output) == was_killed
    assert saved("3DBall").step >= 500
    assert ("Saved '3DBall'" in ranks[0].output) == (victim == 1)
    wait_until(lambda: all(map(is_gone, family)))


def test_ranks_with_different_configs_are_refused(launch):
    ranks = launch([write_config(), "--env", "toy:hybrid"], [], ["--set", "behaviors.*.time_horizon=3"])
    for rank in ranks:
        assert rank.finish() == 2
        assert "Rank 1 has another config" in rank.output
    assert not RUN.exists()


@pytest.mark.parametrize(
    "flags",
    [
        ["--dashboard"],
        ["--ray"],
        ["--inference"],
        ["--torch-device", "cuda:0"],
        ["--set", "behaviors.*.trainer_type=a3c"],
    ],
)
def test_what_ranks_cannot_do_is_refused_before_they_meet(cli, monkeypatch, flags):
    for name, value in {"WORLD_SIZE": "2", "RANK": "0", "MASTER_ADDR": "127.0.0.1"}.items():
        monkeypatch.setenv(name, value)
    code, _, err = cli(write_config(), "--env", "toy:hybrid", *flags)
    assert code == 2
    assert "A run under torchrun cannot have" in err


def test_torchrun_itself():
    """It listens on every interface, so it gets a network of its own that has only loopback."""
    isolated = ["unshare", "--net", "--map-root-user", "sh", "-c", 'ip link set lo up && exec "$@"', "sh"]
    if not shutil.which("unshare") or subprocess.run([*isolated, "true"], capture_output=True).returncode:
        pytest.skip("needs unshare and ip")
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node", "2", "--master-addr", "127.0.0.1"]
    words = ["-m", "rltrain", write_config(), "--run-id", "ppo", "--env", "toy:hybrid"]
    job = subprocess.run([*isolated, *torchrun, *words], capture_output=True, text=True, timeout=200)
    assert job.returncode == 0, job.stderr
    assert job.stdout.count("Saved 'Toy'") == 1, job.stdout
    assert saved().step >= 300
