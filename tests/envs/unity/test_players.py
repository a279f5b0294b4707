"""Training against the stand-in player, which is a real process on a real socket."""

import itertools
import socket
import subprocess
from pathlib import Path

import psutil
import pytest
import torch
from mlagents_envs.side_channel.raw_bytes_channel import RawBytesChannel

import hung_player
import rltrain
from helpers import RUN, free_port, saved, scalars, small, wait_until, write_config
from hung_player import has_logged, player_log
from rltrain import EnvContext
from rltrain.config.settings import Config
from rltrain.envs.opening import open_envs
from rltrain.envs.unity.connection import Connection
from rltrain.envs.unity.grpc_server import Server
from rltrain.networks.policy import Policy
from rltrain.run.behavior import Behavior
from rltrain.run.scores import Scores
from rltrain_mocks.player.channels import ECHO


def test_the_irregular_scene_is_learned_without_one_wrong_reply(cli, standin):
    settings = {"batch_size": 128, "buffer_size": 512, "learning_rate": 5e-3}
    config = write_config(
        None,
        hyperparameters=settings,
        reward_signals={"extrinsic": {"gamma": 0.5}},
        max_steps=10_000,
        summary_freq=2500,
    )
    flags = ["--num-envs", 2, "--seed", 1, "--max-lifetime-restarts", 0, "--env-args", "--scene", "irregular"]
    assert cli(config, "--env", standin, *flags).code == 0
    assert all("the trainer said goodbye" in player_log(index) for index in range(2))
    scores = rltrain.evaluate(RUN, deterministic=True)
    assert min(scores["Picker"].mean, scores["Steerer"].mean) > 0.8  # untrained, 0.4
    assert 0 < scalars(RUN / "Steerer")["Scene/Pickers"][-1][1] <= 12


def test_the_stand_in_does_catch_a_masked_action(cli, standin, mocker):
    step = Policy.step
    mocker.patch.object(Policy, "step", lambda self, seen, mask, memory: step(self, seen, mask * 0 + 1, memory))
    code, _, err = cli(
        write_config(None), "--env", standin, "--max-lifetime-restarts", 0, "--env-args", "--scene", "irregular"
    )
    assert code == 1
    assert "VIOLATION: the masked" in err


def test_settings_parameters_and_arguments_reach_each_player(cli, standin):
    parameters = {
        "a": 2.5,
        "b": {"sampler_type": "uniform", "sampler_parameters": {"min_value": 1, "max_value": 2}},
        "c": {"sampler_type": "gaussian", "sampler_parameters": {"mean": 3, "st_dev": 4}},
        "d": {"sampler_type": "multirangeuniform", "sampler_parameters": {"intervals": [[1, 2], [5, 6]]}},
    }
    flags = [
        "--num-envs",
        2,
        "--num-areas",
        3,
        "--seed",
        40,
        "--time-scale",
        7.5,
        "--width",
        640,
        "--no-graphics-monitor",
    ]
    cli(
        write_config("3DBall", top={"environment_parameters": parameters}),
        "--env",
        standin,
        *flags,
        "--env-args",
        "--agents",
        4,
    )
    lines = [
        "connected: seed 41, areas 3",
        "engine resolution: 640 84",
        "engine time scale: 7.5",
        "engine capture rate: 60",
    ]
    lines += [
        "parameter a: constant 2.5",
        "parameter b: uniform 1 2",
        "parameter c: gaussian 3 4",
        "parameter d: multirange 1 2 5 6",
    ]
    assert set(lines) <= set(player_log(1).splitlines())
    assert "-nographics -batchmode" not in player_log(0)
    assert "-nographics -batchmode" in player_log(1)
    assert player_log(1).splitlines()[0].endswith("Player-1.log --agents 4")


def test_one_forward_pass_serves_all_players(cli, standin, mocker):
    mocker.patch("rltrain.run.hooks.saving.require_finite", lambda saved, observations: saved)  # a pass of its own
    spy = mocker.spy(Policy, "step")
    cli(write_config("Cue"), "--env", standin, "--num-envs", 3, "--env-args", "--scene", "cue")
    assert {int(call.args[1][0].shape[0]) for call in spy.call_args_list} == {36, 2, 3}  # the export traces 2 and 3


def test_a_users_own_side_channel(standin):
    channel = RawBytesChannel(ECHO)
    channel.send_raw_data(b"hello")
    rltrain.train({"default_settings": small()}, standin, side_channels=[channel])
    assert channel.get_and_clear_received_messages() == [b"hello"]


def test_the_same_seed_gives_the_same_weights(cli, standin):
    config = write_config(None, network_settings={"normalize": True}, max_steps=1000)
    for run_id, seed in (("a", 1), ("b", 1), ("c", 2)):
        cli(
            config,
            "--run-id",
            run_id,
            "--seed",
            seed,
            "--num-envs",
            2,
            "--env",
            standin,
            "--env-args",
            "--scene",
            "irregular",
        )
    first, again, other = (saved("Steerer", f"results/{run_id}").trainer["policy"] for run_id in "abc")
    torch.testing.assert_close(first, again, rtol=0, atol=0)
    assert not torch.equal(first["mean.weight"], other["mean.weight"])


def loopback_hosts():
    addresses = {each.address for interface in psutil.net_if_addrs().values() for each in interface}
    return addresses & {"127.0.0.1", "::1"}


def test_the_server_listens_on_loopback_only():
    server = Server(None, None, lambda: None)
    listening = [each.laddr for each in psutil.Process().net_connections() if each.status == "LISTEN"]
    server.stop()
    assert {each.ip.removeprefix("::ffff:") for each in listening if each.port == server.port} == loopback_hosts()


@pytest.mark.parametrize("host", ["127.0.0.1", "[::1]"])
def test_the_editor_connects_by_itself_and_stop_saves(spawn, standin, host):
    if host.strip("[]") not in loopback_hosts():
        pytest.skip("this machine has no IPv6")
    port = free_port()
    run = spawn(
        write_config("3DBall", max_steps=10**9), "--base-port", 5005, "--set", f"env_settings.editor_port={port}"
    )
    run.wait_for("Press Play")
    subprocess.run([standin, "--mlagents-port", str(port), "--host", host, "--fault", "quit"], check=True, timeout=60)
    assert run.finish() == 0
    assert saved("3DBall").step > 200
    assert (RUN / "3DBall.onnx").exists()


def test_attach_waits_for_the_players_that_the_user_starts(spawn, standin):
    port = free_port()
    while not is_free(port + 1):
        port = free_port()
    run = spawn(write_config("3DBall"), "--attach", "--num-envs", 2, "--base-port", port, "--bind-address", "127.0.0.1")
    run.wait_for(f"--mlagents-port {port + 1}")
    players = [subprocess.Popen([standin, "--mlagents-port", str(each)]) for each in (port + 1, port)]
    assert run.finish() == 0
    for player in players:
        assert player.wait(60) == 0


def is_free(port):
    try:
        socket.create_server(("127.0.0.1", port)).close()
    except OSError:
        return False
    return True


def test_a_ready_made_mlagents_env_trains(standin, mocker):
    import grpc
    from mlagents_envs.environment import UnityEnvironment

    def on_loopback(*arguments, server=grpc.server, **options):  # the official class would bind every interface
        made = server(*arguments, **options)
        bind = made.add_insecure_port
        made.add_insecure_port = lambda address: bind(address.replace("[::]", "127.0.0.1"))
        return made

    mocker.patch("grpc.server", on_loopback)
    mocker.patch("mlagents_envs.rpc_communicator.RpcCommunicator.check_port")
    arguments = ["--scene", "cue", "--actions", "hybrid", "--sensor", "png", "--package-version", "2.0.1"]
    rltrain.train(
        {"default_settings": small()},
        lambda: UnityEnvironment(standin, base_port=free_port(), additional_args=arguments),
    )
    assert [each.shape for each in saved("Cue").spec.observations] == [(3, 20, 20), (1,)]


def test_a_camera_under_no_graphics_is_refused_unless_it_is_ignored(cli, standin):
    flags = ["--env", standin, "--no-graphics", "--env-args", "--scene", "cue", "--sensor", "png", "--agents", 1]
    assert "CameraSensor sees nothing under --no-graphics" in cli(write_config("Cue", max_steps=10), *flags).err
    ignoring = {"sensors": {"CameraSensor": {"kind": "ignore"}}}
    assert cli(write_config("Cue", max_steps=10, network_settings=ignoring), *flags).code == 0


@pytest.mark.parametrize("is_blind", [True, False])
def test_a_camera_that_never_changes_gives_a_warning(cli, standin, is_blind):
    flags = ["--env-args", "--scene", "cue", "--sensor", "png", "--agents", 1] + ["-nographics"] * is_blind
    assert ("has not changed" in cli(write_config("Cue", max_steps=210), "--env", standin, *flags).err) == is_blind


def test_a_step_above_4_mib_works_up_to_the_stated_limit(cli, standin, mocker):
    config = write_config(
        "Cue", max_steps=20, network_settings={"vis_encode_type": "fully_connected", "hidden_units": 2}
    )
    command = [
        config,
        "--force",
        "--env",
        standin,
        "--env-args",
        "--scene",
        "cue",
        "--sensor",
        "floats",
        "--pixels",
        200,
    ]
    assert cli(*command).code == 0
    mocker.patch("rltrain.envs.unity.connection.MAX_STEP_BYTES", 5 << 20)
    code, _, err = cli(*command)
    assert code == 1
    assert "the limit is 5 MiB" in err


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (["--fault", "never-connect"], ["did not connect to port", "no trainer; playing on"]),
        (["--scene", "empty"], ["no agent asked for a decision", "Decision Requester"]),
        (["--fault", "die-at-start"], ["died with exit code 7 before it connected", "Failed to open a display"]),
        (["--api-version", "2.0.0"], ["speaks version '2.0.0'"]),
    ],
)
def test_a_failed_start_is_explained_and_leaves_nothing_behind(cli, standin, mocker, arguments, words):
    hours = itertools.count(3600, 3600)
    last_line = "connected: " if "empty" in arguments else "no trainer; playing on"
    clock = mocker.patch("rltrain.envs.unity.connection.time")
    clock.monotonic = lambda: next(hours) if has_logged(last_line) else 0  # time passes once the player is silent
    config = write_config("3DBall")
    code, _, err = cli(config, "--env", standin, "--env-args", *arguments)
    mocker.stop(clock)
    assert code == (2 if "--api-version" in arguments else 1)
    for each in words:
        assert each in err
    assert not psutil.pid_exists(int(player_log().split()[2].strip(":")))
    assert cli(config, "--env", standin).code == 0


def test_a_port_in_use_is_named(cli, standin):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        command = [write_config("3DBall"), "--env", standin, "--base-port", taken.getsockname()[1]]
        code, _, err = cli(*command)
    assert code == 1
    assert f"port {command[-1]}" in err
    assert cli(*command).code == 0


@pytest.mark.parametrize(
    ("fault", "threaded"), [("crash", False), ("hang", False), ("quit", False), ("crash", True), ("hang", True)]
)
def test_only_the_player_that_fails_is_restarted(cli, standin, mocker, caplog, fault, threaded):
    steps_since = []

    def stop_a_while_after_the_restart(self, step, is_last_lesson):
        if caplog.text.count("connected, with") >= 3:
            steps_since.append(step)
            return "the test has seen enough" if step > steps_since[0] + 500 else None
        return None if step < 10**6 else "no restart has come"

    mocker.patch.object(hung_player, "hung", [])
    mocker.patch.object(Connection, "_silent_seconds", hung_player.silent_seconds)
    mocker.patch.object(Scores, "reason_to_stop", stop_a_while_after_the_restart)
    config = write_config("3DBall", max_steps=10**9, threaded=threaded)
    faulty = ["--env-args", "--fault", fault, "--fault-step", 5, "--fault-once", Path("once").absolute()]
    flags = ["--num-envs", 2, "--set", "evaluation.automatic=false"]  # which starts a player too
    flags += ["--set", "env_settings.side_channels=[hung_player:channel]"]
    code, _, err = cli(config, "--env", standin, *flags, *faulty)
    assert code == 0
    assert err.count("Restarting it") == 1
    assert err.count("connected, with") == 3


def test_a_player_does_not_time_out_while_the_trainer_is_paused(standin, mocker):
    clock = mocker.patch("rltrain.envs.unity.connection.time").monotonic
    clock.return_value = 0
    with open_envs(Config(), str(standin), EnvContext()) as envs:
        envs.reset()
        clock.return_value += 3600  # the player waits for its actions
        envs.send({})
        wait_until(lambda: not envs.is_stepping())
        clock.return_value += 3600  # the player's answer waits to be read
        tick = envs.receive()
    assert tick.steps
    assert not tick.dropped


def test_past_the_restart_limit_it_saves_and_fails(cli, standin):
    code, _, err = cli(write_config("3DBall", max_steps=10**9), "--env", standin, "--env-args", "--fault", "crash")
    assert code == 1
    assert "--restarts-rate-limit-n is 1" in err
    assert "exit code 7" in err
    assert saved("3DBall").step > 600  # more than one life's worth


def test_a_name_that_matches_nothing_shows_both_lists(cli, standin):
    config = write_config("3dBall")
    code, _, err = cli(config, "--env", standin)
    assert code == 2
    assert "The environment has ['3DBall'], and the config has ['3dBall']" in err
    code, _, err = cli(config, "--env", standin, "--set", "default_settings.max_steps=50")
    assert code == 0
    assert "and the config has ['3dBall']. It trains with default_settings" in err


@pytest.mark.needs("sh")
def test_a_threaded_player_does_not_wait_for_another_and_the_lag_is_bounded(cli, standin, monkeypatch):
    replaced_at = {}  # the step at which the policy of so many updates was replaced
    outdated_for = []  # in steps, as updates come unevenly: they wait for segments, which finish in bursts
    record = Behavior.record

    def record_age(behavior, block):
        trainer = behavior.trainer
        replaced_at.setdefault(trainer.updates - 1, trainer.steps)
        outdated_for.append(trainer.steps - replaced_at.get(block.updates, trainer.steps))
        return record(behavior, block)

    monkeypatch.setattr(Behavior, "record", record_age)
    build = Path("uneven")
    first_one_hangs = 'case "$*" in *Player-0*) fault="--fault hang --fault-step 5";; esac'
    build.write_text(f'#!/bin/sh\n{first_one_hangs}\nexec "{standin}" "$@" $fault\n')
    build.chmod(0o755)
    settings = {"batch_size": 32, "buffer_size": 512}
    config = write_config("3DBall", threaded=True, hyperparameters=settings, max_steps=6000)
    flags = ("--num-envs", 2, "--timeout-wait", 300, "--set", "evaluation.automatic=false")
    code, _, err = cli(config, "--env", build, *flags)
    assert code == 0
    assert has_logged("fault: hang")
    assert "Restarting" not in err
    assert max(lag for _, lag in scalars(RUN / "3DBall")["Policy/Lag"]) > 0
    backlog = 512 + 48  # with the tick that fills it: an ending and a decision for each of 24 agents
    assert 0 < max(outdated_for) <= 2 * backlog  # one on its way, and one played meanwhile
