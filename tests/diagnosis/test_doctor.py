"""Each flaw of a scene gets its finding and no other, and sound scenes get none."""

import json

import pytest

from helpers import write_config

pytestmark = pytest.mark.slow


@pytest.fixture
def doctor(cli):
    def findings(*words, steps=1200):
        result = cli("doctor", "--json", "--seed", 0, "--steps", steps, *words)
        assert result.code == 0, result.err
        return json.loads(result.out)["findings"]

    return findings


def codes(findings):
    return [each["code"] for each in findings]


def ledge(standin, *words):
    return "--env", standin, "--env-args", "--scene", "ledge", *words


@pytest.mark.parametrize(
    ("flaw", "code", "indices", "cure"),
    [
        ("space-size", "constant_observation", [2, 3], "Space Size"),
        ("cached-input", "constant_observation", [1], "CollectObservations"),
        ("world-coordinates", "unscaled_observation", [0], "normalize: true"),
        ("nan", "not_a_number", None, "division by zero"),
        ("no-reward", "no_reward", None, "AddReward"),
        ("flat-reward", "no_reward", None, "AddReward"),
        ("endless", "endless_episode", None, "Max Step"),
        ("instant", "instant_episode", None, "Decision Requester"),
        ("dying-pays", "dying_pays", None, "EndEpisode"),
        ("huge-rewards", "reward_scale", None, "strength: 0.0001"),
        ("tiny-rewards", "reward_scale", None, "strength: 1e+04"),
    ],
)
def test_a_flaw_gets_its_finding(doctor, standin, flaw, code, indices, cure):
    (finding,) = doctor(*ledge(standin, "--agents", 4, "--flaw", flaw))
    assert list(finding) == ["code", "behavior", "sensor", "indices", "message"]
    assert finding["code"] == code
    assert finding["behavior"] == "Ledge"
    assert finding["indices"] == indices
    assert cure in finding["message"]


@pytest.mark.parametrize(("gamma", "expected"), [(0.9, ["short_horizon"]), (0.99, [])])
def test_a_late_reward_needs_a_long_horizon(doctor, standin, gamma, expected):
    config = write_config("Ledge", reward_signals={"extrinsic": {"gamma": gamma}})
    assert codes(doctor(config, *ledge(standin, "--flaw", "late-reward"))) == expected


@pytest.mark.parametrize("flaw", ["world-coordinates", "huge-rewards"])
def test_what_auto_scales_by_itself_is_no_fault(doctor, standin, flaw):
    assert doctor("--auto", *ledge(standin, "--flaw", flaw)) == []


def test_a_camera_under_no_graphics_is_blank(doctor, standin):
    scene = ("--env", standin, "--env-args", "--scene", "cue", "--sensor", "png", "--delay", 2)
    assert codes(doctor("--no-graphics", *scene, steps=300)) == ["blank_camera"]
    assert doctor(*scene, steps=300) == []


@pytest.mark.parametrize(
    ("flags", "agents", "gain"), [([], 1, "Copy the training area"), (["--time-scale", 1], 4, "20.0")]
)
def test_a_slow_scene_is_told_its_gain(doctor, standin, flags, agents, gain):
    (finding,) = doctor(*flags, *ledge(standin, "--agents", agents), steps=300)
    assert finding["code"] == "slow_scene"
    assert gain in finding["message"]


def test_a_behavior_that_the_config_lacks_is_named(doctor, standin):
    (finding,) = doctor(write_config("Ledg"), *ledge(standin))
    assert "Did you mean 'Ledg'?" in finding["message"]


@pytest.mark.parametrize("scene", ["ledge", "ball", "irregular", "group", "cue --delay 2 --sensor entities"])
def test_a_sound_scene_gets_no_finding(doctor, standin, scene):
    assert doctor("--env", standin, "--env-args", "--scene", *scene.split()) == []


@pytest.mark.parametrize(
    "task", ["CartPole-v1", "Pendulum-v1", "MountainCarContinuous-v0", "FrozenLake-v1", "Blackjack-v1"]
)
def test_a_classic_task_gets_no_finding(doctor, task):
    assert doctor("--env", f"gym:{task}", "--num-envs", 8, steps=10_000) == []


def test_it_reports_the_install_and_writes_nothing(cli, tmp_path):
    result = cli("doctor", "--steps", 300, "--env", "gym:CartPole-v1")
    assert "torch: " in result.out
    assert "editor port: 5004" in result.out
    assert "Nothing is wrong" in result.out
    assert not any(tmp_path.iterdir())


def test_too_few_steps_are_no_verdict(cli):
    assert "too few" in cli("doctor", "--env", "gym:CartPole-v1", "--steps", 50).err


def test_training_runs_the_same_checks_once(cli, standin):
    config = write_config(
        "Ledge", hyperparameters={"batch_size": 512, "buffer_size": 2048}, max_steps=7000, summary_freq=5000
    )
    assert cli(config, *ledge(standin, "--flaw", "space-size", "--agents", 24)).err.count("[constant_observation]") == 1
