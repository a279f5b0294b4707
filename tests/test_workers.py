"""Rollout workers, as local processes and on a real Ray cluster of two nodes."""

import ipaddress
import pickle
import signal
import sys
import threading
from pathlib import Path

import gymnasium
import psutil
import pytest
import torch

import rltrain
from helpers import RUN, is_gone, listening_addresses, make_trainer, saved, scalars, small, wait_until, write_config
from rltrain import Status
from rltrain.config.loading import load_config
from rltrain.play.actor import Actor
from rltrain.play.rollout import Block, NewBehavior, Rollout
from rltrain.play.task import ActingPolicy, Task
from rltrain.run.hooks.curriculum import Curriculum
from rltrain.run.learner import Learner
from rltrain.run.orchestrator import Orchestrator
from rltrain.run.plan import resolve
from rltrain.run.trainers import Trainers
from rltrain.workers import supervisor as workers
from rltrain.workers.broadcast import WeightReceiver, WeightSender
from rltrain_mocks import mock_spec, mock_steps
from rltrain_mocks.clusters import ray_cluster

STANDIN = ("--env", "rltrain-standin")


def test_a_broadcast_holds_only_what_has_changed_and_is_written_in_place():
    policy = make_trainer("ppo").policy
    sender = WeightSender(shares=4)
    receiver = WeightReceiver()

    def send(revision):
        broadcast = pickle.loads(
            pickle.dumps(sender.pack({"Toy": ActingPolicy(policy, revision, backlog=100)}, Task()))
        )
        return broadcast, receiver.unpack(broadcast)[0]["Toy"]

    _, first = send(0)
    unchanged, _ = send(0)
    assert unchanged.policies == {}
    assert unchanged.weights == {}
    assert first.backlog == 25
    policy.body.hidden.layers[0].bias.data += 1
    changed, second = send(1)
    assert changed.policies == {}
    assert second.policy == first.policy
    torch.testing.assert_close(second.policy.state_dict(), policy.state_dict())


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


def test_a_worker_whose_env_hangs_is_replaced(cli, mocker):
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
    mocker.patch.object(workers, "GRACE_SECONDS", 15)
    code, _, err = cli(write_config(), "--env", "gym:hanging:Hanging-v0", "--workers", 1, "--timeout-wait", 1)
    assert code == 0
    assert err.count("has sent no step in 17 s") == 1
    assert saved().step >= 300


def test_episodes_of_an_earlier_lesson_do_not_count_for_the_next():
    done = {"measure": "reward", "behavior": "Toy", "threshold": 0.5, "min_lesson_length": 2}
    lessons = [{"value": level, "completion_criteria": done} for level in range(3)] + [{"value": 3}]
    config = load_config(write_config(top={"environment_parameters": {"level": {"curriculum": lessons}}}))
    learner = Learner(resolve(config), Trainers(resolve(config).config))
    curriculum = Curriculum(config)
    spec = mock_spec()
    run = Orchestrator(learner, [curriculum], threading.Event())

    def episodes():
        first = mock_steps(spec, 4)
        last = mock_steps(spec, 4)
        last.status[:] = Status.TERMINATED
        last.reward[:] = 1
        decisions = Actor(policy).act(policy, first, False, True)
        version = run.task.version
        return [Block("Toy", first, decisions, task_version=version), Block("Toy", last, task_version=version)]

    run.learn_from(Rollout(new_behaviors={"Toy": NewBehavior(spec)}))
    policy = learner.behaviors["Toy"].trainer.policy
    run.learn_from(Rollout(episodes() + episodes() + episodes()))
    assert curriculum.lessons == {"level": 1}
    assert learner.behaviors["Toy"].scores.recent_mean is None
    run.learn_from(Rollout(episodes()))
    assert curriculum.lessons == {"level": 2}


def test_one_machine_imports_no_ray(spawn):
    prelude = "import sys; sys.modules['ray'] = None"
    assert spawn(write_config(), "--env", "toy:hybrid", prelude=prelude).finish() == 0
    run = spawn(write_config(), "--env", "toy:hybrid", "--ray", "--force", prelude=prelude)
    assert run.finish() == 2
    assert 'pip install ".[ray]"' in run.output


def test_a_local_ray_stays_on_loopback_and_sigterm_saves_and_leaves_nothing(spawn):
    config = write_config("3DBall", max_steps=10**9, summary_freq=1000)
    run = spawn(config, "--ray", "--workers", 1, *STANDIN)
    run.wait_for("step 1,000")
    family = run.children()
    addresses = listening_addresses([psutil.Process(run.popen.pid), *family])
    assert len(addresses) > 3
    assert all(ipaddress.ip_address(each.removeprefix("::ffff:")).is_loopback for each in addresses), addresses
    assert not any("dashboard.py" in word for each in family if not is_gone(each) for word in each.cmdline())
    run.popen.send_signal(signal.SIGTERM)
    assert run.finish() == 0, run.output
    assert saved("3DBall").step >= 1000, run.output
    wait_until(lambda: all(map(is_gone, family)))


def test_self_play_and_lessons_run_on_two_nodes_and_outlive_one(spawn):
    done = {"measure": "progress", "behavior": "Duelist", "threshold": 1e-7}
    lessons = [{"name": "first", "value": 1, "completion_criteria": done}, {"name": "second", "value": 2}]
    config = write_config(
        "Duelist",
        top={"environment_parameters": {"level": {"curriculum": lessons}}},
        self_play={"save_steps": 300, "swap_steps": 200, "team_change": 600},
        hyperparameters={"buffer_size": 256},
        network_settings={"normalize": True},
        time_horizon=8,
        max_steps=10**9,
        summary_freq=500,
    )
    with ray_cluster() as cluster:
        run = spawn(config, "--ray", cluster.address, *STANDIN, "--env-args", "--scene", "duel", "--frame-ms", 5)
        logs = [RUN / f"run_logs/Player-{index}.log" for index in range(2)]
        wait_until(lambda: all(log.exists() and "level" in log.read_text() for log in logs))
        run.wait_for("step 1,500")
        players = [psutil.Process(int(log.read_text().split()[2].rstrip(":"))) for log in logs]
        (node,) = cluster.worker_nodes
        cluster.remove_node(node, allow_graceful=False)
        run.wait_for(f"id {node.node_id[:8]}) was lost")
        wait_until(lambda: run.output.count("connected, with") == 3)
        summaries = run.output.count("ELO")
        wait_until(lambda: run.output.count("ELO") > summaries + 1)
        run.press(signal.SIGINT)
        assert run.finish() == 0, run.output
    wait_until(lambda: all(map(is_gone, players)))
    last = saved("Duelist")
    assert last.run["lessons"] == {"level": 1}
    assert last.run["self_play"]["team_changes"] > 2
    assert 0 < max(lag for _, lag in scalars(RUN / "Duelist")["Policy/Lag"]) <= 2


def test_a_build_or_plugin_that_a_node_lacks_is_reported_with_the_node(spawn):
    (plugin := Path("here-only/mine-1.0.dist-info")).mkdir(parents=True)
    (plugin / "METADATA").write_text("Name: mine\nVersion: 1.0\n")
    (plugin / "entry_points.txt").write_text("[rltrain.trainers]\nmine = mine:Mine\n")
    (plugin.parent / "mine.py").write_text(
        "from rltrain.algorithms.a2c import A2C, A2CSettings\n"
        "class Settings(A2CSettings): pass\n"
        "class Mine(A2C): Settings = Settings\n"
    )
    with ray_cluster(nodes=1) as cluster:
        flags = ("--ray", cluster.address, "--workers", 1)
        no_build = spawn(write_config(), *flags, "--env", "Builds/Game", "--run-id", "build")
        mine = write_config(path="mine.yaml", trainer_type="mine")
        path = str(plugin.parent.absolute())
        no_plugin = spawn(mine, *flags, "--env", "toy:hybrid", env={"PYTHONPATH": path})
        for run, cause in ((no_build, "No Unity build was found"), (no_plugin, "No module named 'mine'")):
            assert run.finish() == 2, run.output
            assert f"id {cluster.head_node.node_id[:8]}): {cause}" in run.output, run.output
