"""A run's folder, its checkpoints, and the ways to continue from them."""

import errno
import json
import os
import pty
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import pytest
import torch

import rltrain
from helpers import ROOT, RUN, contents, is_gone, saved, scalars, small, wait_until, write_config
from rltrain.algorithms.ppo import PPO
from rltrain.config.loading import load_config
from rltrain.export.onnx import ExportError
from rltrain.store import checkpoint
from rltrain.store.folder import RunFolder, folder_name
from rltrain_mocks import mock_spec
from rltrain_mocks.suite import assert_onnx_matches_policy
from toy_envs import Script

TOY = ("--env", "toy:hybrid", "--seed", 1)
SCRIPT = ("--env", "gym:toy_envs:Script-v0")


def longer(steps):
    return "--resume", "--set", f"behaviors.*.max_steps={steps}"


def test_the_folder_and_the_tags_are_those_of_ml_agents(cli):
    code, out, _ = cli(write_config(checkpoint_interval=100, keep_checkpoints=2), *SCRIPT)
    files = {path.relative_to(RUN).as_posix().partition(".tfevents")[0] for path in contents(RUN)}
    expected = {
        "configuration.yaml",
        "Toy.onnx",
        "run_logs/timers.json",
        "run_logs/training_status.json",
        "Toy/events.out",
        "Toy/best.pt",
        "Toy/best.onnx",
    }
    assert files == expected | {"Toy/checkpoint.pt"} | {
        f"Toy/Toy-{step}.{kind}" for step in (200, 300) for kind in ("pt", "onnx")
    }
    tags = scalars(RUN / "Toy")
    assert {tag.partition("/")[2] for tag in tags} == {
        *("Cumulative Reward", "Episode Length", "Extrinsic Reward", "Extrinsic Value Estimate", "Entropy"),
        *("Learning Rate", "Epsilon", "Beta", "Policy Loss", "Value Loss"),
    }
    assert tags["Environment/Episode Length"] == tags["Environment/Cumulative Reward"] == [(100, 5), (200, 5), (300, 5)]
    assert json.loads((RUN / "run_logs/training_status.json").read_text())["Toy"]["final_checkpoint"]["steps"] == 300
    assert torch.load(RUN / "Toy/checkpoint.pt", weights_only=True)["format"] == 2
    assert load_config(RUN / "configuration.yaml").behaviors == load_config("config.yaml").behaviors
    assert code == 0
    assert "Toy: step 200, reward 5.000 (std 0.000)" in out
    assert "\x1b" not in out
    assert "To go faster" in out


def test_a_terminal_gets_a_progress_bar():
    ours, theirs = pty.openpty()
    command = [sys.executable, "-m", "rltrain", write_config("[bold]Toy", summary_freq=10**6), *map(str, TOY)]
    subprocess.run(
        command, stdout=theirs, check=True, timeout=120, env=os.environ | {"TERM": "xterm", "COLUMNS": "150"}
    )
    shown = os.read(ours, 1 << 16).decode()
    assert all(each in shown for each in ("[bold]Toy", "━", "reward", "steps/s", "left"))


def test_an_existing_run_needs_resume_or_force(cli):
    config = write_config()
    assert "no run to resume" in cli(config, *TOY, "--resume").err
    cli(config, *TOY)
    before = contents(RUN)
    assert cli(config, *TOY).code == 2
    assert cli(config, "--force", "--env", "gym:Nope-v0").code == 2
    assert contents(RUN) == before


def test_force_removes_only_what_a_trainer_wrote(cli):
    cli(write_config("Old"), *TOY)
    cli("config.yaml", *TOY, "--run-id", "ppo/inner")
    own = [RUN / "notes.txt", RUN / "keep.onnx", RUN / "Old/my-favorite.pt", *contents(RUN / "inner")]
    for file in own[:3]:
        file.write_text("mine")
    assert cli(write_config("New"), *TOY, "--force").code == 0
    assert all(file.exists() for file in own)
    assert list((RUN / "Old").iterdir()) == [own[2]]
    assert not (RUN / "Old.onnx").exists()


@pytest.mark.parametrize("run_id", ["..", "a/../../b", "/tmp/x", "C:\\x", "a?b", "NUL", ""])
def test_a_run_id_cannot_leave_the_results_folder(cli, run_id):
    assert cli(write_config(), *TOY, "--force", "--run-id", run_id).code == 2
    assert list(Path().iterdir()) == [Path("config.yaml")]


def test_any_behavior_name_stays_inside_the_run(mock_env):
    names = ["..", "../../up", "a\\b", 'w?"<', "CON", "run_logs", "%2E", "Bär 1.", "007", ".lock"]
    assert folder_name("My Agent (v2) 100%") == "My Agent (v2) 100%"
    assert len(set(map(folder_name, names))) == len(names)
    rltrain.train({"default_settings": small(max_steps=10)}, mock_env(dict.fromkeys(names, mock_spec())))
    assert list(Path().iterdir()) == [Path("results")]
    assert list(Path("results").iterdir()) == [RUN]
    assert sorted(RunFolder(RUN).behaviors()) == sorted(names)
    assert not any(set('\\?"<') & set(path.name) or path.name.endswith(".") for path in RUN.rglob("*"))


@pytest.mark.parametrize("kind", ["ppo", "sac", "a2s"])
def test_resume_restores_everything(cli, mocker, kind):
    config = write_config(trainer_type=kind, network_settings={"normalize": True}, max_steps=150)
    cli(config, *TOY)
    first = saved()
    (RUN / "Toy/checkpoint.pt").unlink()
    mocker.patch("rltrain.play.actor.Actor.act", side_effect=rltrain.Stopped)  # so it is saved anew, with no step taken
    assert cli(config, *TOY, *longer(first.step + 1)).code == 0
    assert (RUN / "Toy/checkpoint.pt").exists()
    first.trainer["policy"]["progress"].fill_(first.step / (first.step + 1))
    torch.testing.assert_close(saved().trainer, first.trainer, rtol=0, atol=0)
    assert saved().run["random"]["numpy"] == first.run["random"]["numpy"]
    assert torch.equal(saved().run["random"]["torch"], first.run["random"]["torch"])
    assert saved().run["scores"]["recent"] == first.run["scores"]["recent"]


def test_resume_continues_the_schedules_and_the_curves(cli):
    config = write_config()
    cli(config, *SCRIPT)
    cli(config, *SCRIPT, *longer(600))
    steps, rates = zip(*scalars(RUN / "Toy")["Policy/Learning Rate"], strict=True)
    assert steps == (100, 200, 300, 400, 500, 600)
    assert rates[3] == pytest.approx(3e-4 * (1 - 365 / 600))


@pytest.mark.parametrize("keeps_replay", [False, True])
def test_without_saved_replay_a_resumed_run_refills_before_it_updates(cli, keeps_replay):
    settings = {
        "buffer_size": 1000,
        "buffer_init_steps": 400,
        "steps_per_update": 16,
        "save_replay_buffer": keeps_replay,
    }
    config = write_config(trainer_type="sac", hyperparameters=settings)
    assert "replay buffer will grow to" in cli(config, *TOY).err
    before = saved().trainer["updates"]
    cli(config, *TOY, *longer(450))
    assert before > 0
    assert (saved().trainer["updates"] > before) == keeps_replay


@pytest.mark.parametrize(
    ("change", "words"),
    [
        ("behaviors.Cue.network_settings.hidden_units=8", "network_settings.hidden_units: was 16, is now 8"),
        ("behaviors.Cue.trainer_type=a2c", "trainer_type: was ppo, is now a2c"),
        ("behaviors.Cue.hyperparameters.shared_critic=true", "shared_critic: was False, is now True"),
        ("behaviors.Cue.behavioral_cloning.demo_path=gone.demo", "gone.demo does not exist"),
        ("env_settings.env_args=[--scene, cue, --sensor, png]", "image [3, 20, 20]   <- differs"),
    ],
)
def test_a_resume_that_does_not_fit_changes_nothing(cli, standin, change, words):
    config = write_config("Cue", top={"env_settings": {"env_path": standin, "env_args": ["--scene", "cue"]}})
    cli(config)
    before = contents(RUN)
    code, _, err = cli(config, *longer(600), "--set", change)
    assert code == 2
    assert words in err
    assert contents(RUN) == before


@pytest.mark.parametrize(
    "damage", [lambda data: data[:999], lambda data: b"", lambda data: data[:9000] + bytes(200) + data[9200:]]
)
def test_a_damaged_checkpoint_gives_way_to_the_newest_whole_one(cli, damage):
    cli(config := write_config(checkpoint_interval=100), *SCRIPT)
    for name in ("checkpoint.pt", "Toy-300.pt"):
        (RUN / "Toy" / name).write_bytes(damage((RUN / "Toy" / name).read_bytes()))
    code, _, err = cli(config, *SCRIPT, "--resume")
    assert code == 0
    assert "checkpoint.pt is cut short" in err
    assert "from step 200" in err
    assert saved().step == 300


def test_a_checkpoint_runs_no_code_and_a_newer_format_is_refused(cli):
    class Trap:
        def __reduce__(self):
            return os.mkdir, ("sprung",)

    torch.save({"format": 1, "trainer": Trap()}, "trap.pt")
    torch.save({"format": checkpoint.FORMAT + 1}, "new.pt")
    assert cli("inspect", "trap.pt").code == 2
    assert not Path("sprung").exists()
    assert "Upgrade" in cli("inspect", "new.pt").err


def test_a_run_of_format_1_still_opens_whole(cli):
    shutil.copytree(ROOT / "tests/fixtures/format-1", RUN)
    for name, step in json.loads((RUN / "steps.json").read_text()).items():
        assert_onnx_matches_policy(RUN / f"{name}.onnx", saved(name).policy())
        assert json.loads(cli("inspect", RUN / name / "checkpoint.pt", "--json").out)["step"] == step
    code, _, err = cli(RUN / "configuration.yaml", "--env", "rltrain-standin", *longer(400))
    assert code == 0
    assert err.count("Resuming") == 2
    assert "steps of replay" in err
    assert "Warning" not in err


def test_initialize_from_takes_the_networks_and_starts_at_step_zero(cli):
    cli(config := write_config(network_settings={"normalize": True}), *TOY, "--run-id", "old")
    for index, flags in enumerate(
        [["--initialize-from", "old"], ["--set", "behaviors.Toy.init_path=results/old/Toy/checkpoint.pt"]]
    ):
        cli(config, *TOY, "--run-id", index, "--set", "behaviors.Toy.max_steps=0", *flags)
        new = saved(run=f"results/{index}")
        old = saved(run="results/old")
        old.trainer["policy"]["progress"].fill_(1)
        torch.testing.assert_close(
            [new.trainer[part] for part in ("policy", "critic")], [old.trainer[part] for part in ("policy", "critic")]
        )
        assert new.step == 0
        assert new.trainer["optimizer"]["counts"][0] == 0
    assert "holds no checkpoint" in cli(config, *TOY, "--initialize-from", "nope").err
    assert "the run itself" in cli(config, *TOY, "--run-id", "old", "--initialize-from", "old", "--force").err


def test_inference_without_a_config_plays_the_runs_own_model_however_it_was_trained(cli, mocker):
    assert cli(write_config(), *TOY, "--run-id", "old").code == 0
    assert cli(write_config(), *TOY, "--initialize-from", "old", "--workers", 1).code == 0
    watch = mocker.patch("rltrain.tools.inference.watch")
    assert cli("--inference").code == 0
    settings = watch.call_args.args[0].config.checkpoint_settings
    assert settings.resume
    assert settings.initialize_from is None


def test_inference_plays_until_stopped_and_writes_nothing(cli, spawn):
    cli(config := write_config(), *TOY)
    before = contents(RUN)
    run = spawn(config, *TOY, "--resume", "--inference")
    wait_until(lambda: run.output.count("Not training") > 5)
    run.press(signal.SIGINT)
    assert run.finish() == 0
    assert "from step 304" in run.output
    assert contents(RUN) == before


def test_a_missing_gpu_is_explained(cli):
    code, _, err = cli(write_config(), *TOY, "--torch-device", "cuda:99")
    assert code == 2
    assert "--torch-device cpu" in err


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")
@pytest.mark.parametrize("kind", ["ppo", "sac", "poca"])
def test_a_checkpoint_moves_between_devices(cli, kind):
    config = write_config(
        trainer_type=kind, network_settings={"normalize": True}, reward_signals={"extrinsic": {}, "rnd": {}}
    )
    for index, device in enumerate(["cuda", "cpu", "cuda"]):
        assert (
            cli(
                config,
                *TOY,
                "--torch-device",
                device,
                "--compile",
                index == 2,
                *(longer(300 + 300 * index) if index else ()),
            ).code
            == 0
        )
    assert_onnx_matches_policy(RUN / "Toy.onnx", saved().policy())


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
    assert_onnx_matches_policy(RUN / f"{name}.onnx", saved(name).policy())
    wait_until(lambda: all(map(is_gone, children)), 10)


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
        if not any(word in " ".join(child.cmdline()) for word in ("watchdog", "resource_tracker")):
            child.suspend()
    run.end()
    wait_until(lambda: all(map(is_gone, children)), 10)
    code, _, err = cli(*command, "--resume", "--set", "default_settings.max_steps=1")
    assert code == 0
    assert "Resuming" in err


def test_kill_9_in_the_middle_of_a_save(spawn, cli):
    dies_in_the_second_save = """
import os, signal
def fsync(number):
    if all(os.path.exists("results/ppo/" + name) for name in ("Toy.onnx", "Toy/checkpoint.pt.unfinished")):
        os.ftruncate(number, 100)
        os.kill(os.getpid(), signal.SIGKILL)
os.fsync = fsync"""
    config = write_config(checkpoint_interval=100)
    assert spawn(config, *SCRIPT, prelude=dies_in_the_second_save).finish() == -signal.SIGKILL
    code, _, err = cli(config, *SCRIPT, "--resume")
    assert code == 0
    assert "from step 100" in err
    assert "cut short" not in err
    assert list(RUN.rglob("*.unfinished")) == []
    assert [step for step, _ in scalars(RUN / "Toy")["Environment/Episode Length"]] == [100, 200, 300]


def test_a_full_disk_keeps_earlier_checkpoints_whole(cli, spawn):
    cli(config := write_config(checkpoint_interval=100), *SCRIPT)
    before = contents(RUN / "Toy")
    no_room_for_checkpoints = "import resource; resource.setrlimit(resource.RLIMIT_FSIZE, (8000, 8000))"
    run = spawn(config, *SCRIPT, *longer(500), prelude=no_room_for_checkpoints)
    assert run.finish() == 1
    assert "Traceback" not in run.output
    assert "step 500, reward" in run.output
    assert f"{os.strerror(errno.EFBIG)}. Earlier checkpoints are whole" in run.output
    assert before.items() <= contents(RUN / "Toy").items()


def test_a_failing_export_is_reported_at_the_start_and_never_ends_training(cli, mocker):
    mocker.patch("rltrain.store.saver.to_onnx", side_effect=ExportError("No such operator."))
    code, out, err = cli(write_config(max_steps=100), *SCRIPT)
    assert code == 0
    assert err.count("cannot be exported: No such operator.") == 3
    assert saved().step == 100
    assert "its model" not in out


@pytest.mark.parametrize("fault", ["crash", "hang", "raise"])
def test_a_failing_env_worker_is_restarted(cli, fault):
    settings = f"env_settings={{subprocesses: true, env_path: '{SCRIPT[1]}', timeout_wait: 3, "
    settings += f"env_kwargs: {{fault: {fault}, marker: once}}}}"
    code, _, err = cli(write_config(), "--set", settings)
    assert code == 0
    assert err.count("Restarting it") == 1
    assert {value for _, value in scalars(RUN / "Toy")["Environment/Episode Length"]} == {
        5
    }  # the unfinished one is dropped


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


def test_a_run_killed_before_its_first_checkpoint_resumes_from_its_best_model(cli):
    cli(config := write_config(score_episodes=2), *SCRIPT)
    for name in ("checkpoint.pt", "Toy-300.pt"):
        (RUN / "Toy" / name).unlink()
    assert "from step 100" in cli(config, *SCRIPT, "--resume").err


def test_the_saved_config_holds_no_flag_that_would_act_again_and_serves_a_bare_resume(cli):
    cli(write_config(keep_checkpoints=0), *SCRIPT, "--force")
    assert "already holds a run" in cli(RUN / "configuration.yaml").err
    assert cli(*longer(400)).code == 0
    assert saved().step == 400
    assert saved().config.keep_checkpoints == 0


def test_a_step_stands_for_the_newest_checkpoint_up_to_it(cli):
    cli(config := write_config(checkpoint_interval=100), *SCRIPT, "--run-id", "old")
    assert (
        "networks in results/old/Toy/Toy-200.pt"
        in cli(config, *SCRIPT, "--initialize-from", "old", "--checkpoint", 250).err
    )


def test_a_resumed_behavior_that_is_gone_is_not_waited_for_forever(mock_env):
    config = {"behaviors": {"A": small(), "B": small()}, "env_settings": {"timeout_wait": 0.2}}
    rltrain.train(config, mock_env({"A": mock_spec(), "B": mock_spec()}))
    rltrain.train(
        config,
        mock_env({"A": mock_spec()}),
        overrides={"checkpoint_settings.resume": True, "behaviors.*.max_steps": 500},
    )
    assert saved("B").step < 500 <= saved("A").step


@pytest.mark.parametrize("threaded", [False, True])
def test_an_env_that_exits_the_program_does_not_lose_the_run(threaded):
    with pytest.raises(SystemExit):
        rltrain.train(
            {"behaviors": {"Toy": small(threaded=threaded)}},
            lambda: Script(reward=lambda env: env.total < 30 or sys.exit()),
        )
    assert saved().step == 25
