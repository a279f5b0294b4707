"""Rollout workers on real Ray clusters of one and two nodes."""

import ipaddress
import signal
import socket
import sys
from pathlib import Path

import psutil
import pytest

from helpers import RUN, is_gone, listening_addresses, saved, scalars, wait_until, write_config
from rltrain_mocks.clusters import ray_cluster

STANDIN = ("--env", "rltrain-standin")


@pytest.fixture
def own_network():
    """Ray has many servers, and some call out. So it starts only where there is nothing but loopback."""
    addresses = [each for interface in psutil.net_if_addrs().values() for each in interface]
    if not all(is_loopback(each.address) for each in addresses if each.family in (socket.AF_INET, socket.AF_INET6)):
        pytest.skip("starts Ray, so it needs a network namespace of its own, as in .ci/run")


def is_loopback(address):
    return ipaddress.ip_address(address.removeprefix("::ffff:")).is_loopback


def test_without_ray_the_flag_names_the_extra(cli, monkeypatch):
    monkeypatch.setitem(sys.modules, "ray", None)
    code, _, err = cli(write_config(), "--env", "toy:hybrid", "--ray")
    assert code == 2
    assert '"rltrain[ray]"' in err


def test_a_local_ray_stays_on_loopback_and_sigterm_saves_and_leaves_nothing(spawn, own_network):
    config = write_config("3DBall", max_steps=10**9, summary_freq=1000)
    run = spawn(config, "--ray", "--workers", 1, *STANDIN)
    run.wait_for("step 1,000")
    family = run.children()
    addresses = listening_addresses([psutil.Process(run.popen.pid), *family])
    assert len(addresses) > 3
    assert all(map(is_loopback, addresses)), addresses
    assert not any("dashboard.py" in word for each in family if not is_gone(each) for word in each.cmdline())
    run.popen.send_signal(signal.SIGTERM)
    assert run.finish() == 0, run.output
    assert saved("3DBall").step >= 1000
    wait_until(lambda: all(map(is_gone, family)))


def test_self_play_and_lessons_run_on_two_nodes_and_outlive_one(spawn, own_network):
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
        # Only the workers' players count, and not the one that judges best.pt.
        wait_until(lambda: run.output.count("): Player ") == 3)
        summaries = run.output.count("ELO")
        wait_until(lambda: run.output.count("ELO") > summaries + 1)
        run.press(signal.SIGINT)
        assert run.finish() == 0, run.output
    wait_until(lambda: all(map(is_gone, players)))
    last = saved("Duelist")
    assert last.run["lessons"] == {"level": 1}
    assert last.run["self_play"]["team_changes"] > 2
    assert 0 < max(lag for _, lag in scalars(RUN / "Duelist")["Policy/Lag"]) <= 2


def test_a_build_or_plugin_that_a_node_lacks_is_reported_with_the_node(spawn, own_network):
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
