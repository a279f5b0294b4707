"""Ctrl-C, SIGTERM, SIGKILL and a closing terminal, sent to real processes."""

import signal

import pytest

from helpers import RUN, SCRIPT, is_gone, saved, shipped, wait_until, write_config
from rltrain.store.folder import RunFolder
from rltrain_mocks.suite import assert_onnx_matches_policy


def endless(standin, kind):
    """Each way in which a run has other processes."""
    config = write_config(
        None,
        trainer_type="a3c" if kind == "a3c" else "ppo",
        threaded=kind == "threaded",
        max_steps=10**9,
        checkpoint_interval=200,
    )
    env = (*SCRIPT, "--set", "env_settings.subprocesses=true") if kind in ("gym", "a3c") else ("--env", standin)
    return config, *env, "--num-envs", 2


@pytest.mark.parametrize(
    ("number", "kind"),
    [(signal.SIGINT, "unity"), (signal.SIGTERM, "threaded"), (signal.SIGINT, "gym"), (signal.SIGINT, "a3c")],
)
def test_a_signal_saves_exports_and_closes_everything(spawn, standin, number, kind):
    run = spawn(*endless(standin, kind))
    run.wait_for("step 300")
    children = run.children()
    run.press(number)
    assert run.finish() == 0
    assert "Traceback" not in run.output
    (name,) = RunFolder(RUN).behaviors()
    assert f"Saved '{name}' at step {saved(name).step:,}" in run.output
    assert_onnx_matches_policy(RUN / f"{name}.onnx", shipped(name).policy())
    wait_until(lambda: all(map(is_gone, children)), 10)


def test_closing_the_terminal_saves(spawn, standin):
    closes_it = """
import consoles, os, threading, time
def close():
    while not os.path.exists("results/ppo/run_logs/training_status.json"):
        time.sleep(0.02)
    consoles.close_own_terminal()
threading.Thread(target=close, daemon=True).start()"""
    run = spawn(*endless(standin, "unity"), prelude=closes_it)
    run.finish()
    (name,) = RunFolder(RUN).behaviors()
    assert f"Saved '{name}' at step {saved(name).step:,}" in run.output


def test_a_second_ctrl_c_leaves_at_once(spawn):
    stuck = "env_settings.env_kwargs={fault: hang}"
    run = spawn(write_config(checkpoint_interval=25), *SCRIPT, "--set", stuck)
    wait_until((RUN / "run_logs/training_status.json").exists)
    wait_until(lambda: run.press(signal.SIGINT) or run.popen.poll() is not None, 20)
    assert run.finish() != 0
    assert saved().step == 25


@pytest.mark.parametrize("kind", ["unity", "gym", "a3c"])
def test_after_kill_9_nothing_stays_alive_and_the_lock_is_free(spawn, cli, standin, kind):
    command = endless(standin, kind)
    run = spawn(*command)
    run.wait_for("step 300")
    refused = cli(*command, "--resume")
    assert refused.code == 2
    assert "Another process is training" in refused.err
    children = run.children()
    for child in children:  # so that they cannot notice the broken connection and leave by themselves
        if not any(word in " ".join(child.cmdline()) for word in ("watchdog", "resource_tracker", "conhost")):
            child.suspend()
    run.end()
    wait_until(lambda: all(map(is_gone, children)), 10)
    (name,) = RunFolder(RUN).behaviors()
    in_this_process = ("--num-envs", 1, "--set", "env_settings.subprocesses=false")
    code, _, err = cli(
        *command, *in_this_process, "--resume", "--set", f"default_settings.max_steps={saved(name).step + 1}"
    )
    assert code == 0
    assert "Resuming" in err
