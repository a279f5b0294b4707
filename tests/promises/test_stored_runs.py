"""What a user stored with a release opens whole. Never change a fixture, or a test here, to pass."""

import functools
import importlib
import json
import shutil
from pathlib import Path

import numpy as np
import onnxruntime
import pytest
import torch

import rltrain
from interface import output_of
from rltrain_mocks import MockEnv
from stored_runs import (
    BEHAVIOR,
    FIXTURES,
    PLUGINS,
    REPLAY,
    RUNS,
    Script,
    answers,
    attribute_at,
    checkpoint_in,
    copy_of,
    recording_of,
    resume,
    spec_of,
    trainers_built,
)

NAMES = list(RUNS)
GRID = "sac-grid"  # trained where a tag read 85. An env now sends 255 for it
UNCHANGED = [name for name in NAMES if name != GRID]


@pytest.fixture(autouse=True)
def frozen_plugins(monkeypatch):
    for folder in PLUGINS:
        monkeypatch.syspath_prepend(folder)


def todays_recording(run):
    recording = recording_of(run)
    return recording | {"obs_0": recording["obs_0"] * 3} if run.name == GRID else recording


def script_for(run, **options):
    return functools.partial(Script, spec_of(run), todays_recording(run), **options)


def hold_still(trainer):
    """It learns nothing, not even its normalizer. If it has no env to stop the run, it does so itself."""

    def is_ready():
        if not trainer.needs_env:
            raise rltrain.Stopped
        return False

    trainer.observe = lambda *arguments: None
    trainer.is_ready = is_ready


def assert_holds(live, stored, path):
    """All that is in `stored` is in `live`, which may hold more."""
    if isinstance(live, torch.nn.Module):
        for name, tensor in stored.items():
            assert_holds(functools.reduce(getattr, name.split("."), live), tensor, f"{path}.{name}")
    elif hasattr(live, "state_dict"):
        assert_holds(live.state_dict(), stored, path)
    elif isinstance(stored, dict):
        for name, item in stored.items():
            assert_holds(live[name], item, f"{path}.{name}")
    elif isinstance(stored, list | tuple):
        assert len(live) == len(stored), path
        for index, item in enumerate(stored):
            assert_holds(live[index], item, f"{path}.{index}")
    elif isinstance(stored, torch.Tensor):
        assert torch.equal(live, stored), path
    else:
        assert live == stored, path


def assert_same_actions(actions, recording):
    np.testing.assert_allclose(actions["continuous"], recording["continuous"], atol=1e-5)
    np.testing.assert_array_equal(actions["discrete"], recording["discrete"])


def test_the_fixtures_cover_every_trainer_and_reward_signal_of_the_releases():
    settings = [checkpoint_in(run)["settings"] for run in RUNS.values()]
    trainers = {"a2c", "a2s", "a3c", "bc", "d4pg", "ddpg", "nsac", "poca", "ppo", "reinforce", "sac"}
    assert {each["trainer_type"] for each in settings} == trainers | {"frozen_dqn", "frozen_keeper"}
    signals = {"curiosity", "extrinsic", "gail", "rnd", "frozen_count"}
    assert {name for each in settings for name in each["reward_signals"]} == signals


@pytest.mark.parametrize("name", UNCHANGED)
def test_every_tensor_and_counter_arrives_where_it_belongs(name):
    run = copy_of(name)
    stored = checkpoint_in(run)
    with trainers_built(hold_still) as built:
        resume(run, script_for(run, ticks=1))
    trainer = built[-1]

    stored["trainer"]["policy"]["progress"] = torch.tensor(stored["step"] / trainer.config.max_steps)
    if latest := stored["trainer"].pop("latest_weights", None):  # the policy holds their average
        assert_holds(trainer.policy.with_averaged_weights(), stored["trainer"]["policy"], "the average")
        stored["trainer"]["policy"] |= latest
    collections = importlib.import_module("frozen_keeper").KEPT if name == "plugin-collections" else {}
    for part, state in stored["trainer"].items():
        if part in collections:  # a checkpoint holds them packed
            assert repr(getattr(trainer, part)) == repr(collections[part])
        else:
            assert_holds(attribute_at(trainer, part), state, part)
    for optimizer, names in json.loads((run / "optimizers.json").read_text()).items():
        for parameter, path in zip(attribute_at(trainer, optimizer).parameters, names, strict=True):
            assert parameter is attribute_at(trainer, path), f"{optimizer} has the moments of {path} elsewhere"


@pytest.mark.parametrize("name", NAMES)
def test_the_policy_gives_the_recorded_actions(name):
    run = copy_of(name)
    recording = todays_recording(run)
    assert_same_actions(answers(run, recording), recording)


@pytest.mark.parametrize("name", NAMES)
def test_the_exported_model_gives_the_recorded_actions(name):
    run = copy_of(name)
    recording = todays_recording(run)
    output_of("export", run, "--out", "model.onnx")
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    model = onnxruntime.InferenceSession("model.onnx", options)
    inputs = {each.name: each.shape for each in model.get_inputs()}
    ticks, agents, _ = recording["mask"].shape
    memory = np.zeros((agents, *inputs.get("recurrent_in", [0])[1:]), np.float32)

    for tick in range(ticks):
        now = {key: values[tick] for key, values in recording.items()}
        in_game = {key: values / 255 if values.dtype == np.uint8 else values for key, values in now.items()}
        in_game |= {"action_masks": now["mask"], "recurrent_in": memory}
        values = model.run(None, {key: in_game[key].astype(np.float32) for key in inputs})
        outputs = {each.name: value for each, value in zip(model.get_outputs(), values, strict=True)}
        memory = outputs.get("recurrent_out")
        none = np.zeros((agents, 0))
        actions = {kind: outputs.get(f"deterministic_{kind}_actions", none) for kind in ("continuous", "discrete")}
        assert_same_actions(actions, now)


@pytest.mark.parametrize("name", ["ppo-self-play-lessons", "ppo-ladder", "gym-measure", "nsac-handover"])
def test_lessons_opponents_scores_teachers_and_random_state_are_saved_again_as_they_were(name):
    run = copy_of(name)
    stored = checkpoint_in(run)
    league = stored["run"]["self_play"]
    script = script_for(run, ticks=2, team=league["learning_team"] if league else 0)
    resume(run, script, **{"time_horizon": 1, "network_settings.deterministic": True})

    saved = checkpoint_in(run)
    assert saved["step"] > stored["step"]
    assert_holds(saved["run"], stored["run"], "run")


@pytest.mark.parametrize("name", [name for name, run in RUNS.items() if (run / BEHAVIOR / REPLAY).exists()])
def test_replay_is_saved_again_as_it_was(name):
    run = copy_of(name)
    with np.load(run / BEHAVIOR / REPLAY) as file:
        stored = dict(file)
    no_update = {"hyperparameters.buffer_size": 1000, "hyperparameters.buffer_init_steps": 1000}
    resume(run, script_for(run, ticks=2), **no_update)

    oldest_first = np.roll(np.arange(len(stored["next"])), -stored.pop("head"))
    del stored["format"]
    stored["next"] = np.where(stored["next"] < 0, -1, np.argsort(oldest_first)[stored["next"]])
    if name == GRID:
        stored["obs_0"] = stored["obs_0"] * 3
    with np.load(run / BEHAVIOR / REPLAY) as saved:
        assert len(saved["next"]) > len(oldest_first)
        for column, values in stored.items():
            np.testing.assert_array_equal(saved[column][: len(values)], values[oldest_first], column)


@pytest.mark.parametrize(
    "name", ["plugins", "ppo-imitation", "sac-goal", GRID, "auto-demos", "nsac-handover", "gym-measure"]
)
def test_training_goes_on(name):
    run = copy_of(name)
    stored = checkpoint_in(run)
    env = None if name == "gym-measure" else functools.partial(MockEnv, {BEHAVIOR: spec_of(run)})
    resume(run, env, max_steps=stored["step"] + 80)

    saved = checkpoint_in(run)
    assert saved["step"] >= stored["step"] + 80
    assert saved["trainer"]["updates"] > stored["trainer"]["updates"]


@pytest.mark.parametrize("file", ["", f"{BEHAVIOR}.onnx", f"{BEHAVIOR}.env.onnx"])
def test_a_loaded_policy_takes_and_gives_the_envs_own_values(file):
    run = copy_of("gym-measure")
    env = importlib.import_module("frozen_maze").Maze()
    with np.load(run / "predictions.npz") as recorded:
        observations = dict(recorded)
    expected = observations.pop("action")

    policy = rltrain.load(run / file)
    assert policy.observation_space == env.observation_space
    assert policy.action_space == env.action_space
    actions, _ = policy.predict(observations, deterministic=True)
    np.testing.assert_allclose(actions, expected, atol=1e-4)  # on a range of 10


@pytest.mark.parametrize("search", sorted(FIXTURES.glob("search-*")), ids=lambda folder: folder.name)
def test_a_search_keeps_its_results_and_goes_on(search):
    shutil.copytree(search, ".", dirs_exist_ok=True)
    stored = json.loads(Path("result.json").read_text())
    assert_holds(json.loads(output_of("tune", "search.yaml", "--json")), stored, "result")

    count = len(stored["trials"])
    *earlier, new = json.loads(output_of("tune", "search.yaml", "--json", "--trials", count + 1, "--seeds", 0))[
        "trials"
    ]
    assert_holds(earlier, stored["trials"], "trials")
    assert new["outcome"] == "complete"
