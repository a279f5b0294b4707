"""`rltrain.load`, and the models that describe themselves."""

import json

import attrs
import gymnasium
import numpy as np
import onnx
import onnxruntime
import pytest
import torch
from gymnasium import spaces
from gymnasium.vector.utils import batch_space, iterate

import rltrain
from helpers import ROOT, make_trainer, saved, small
from rltrain.algorithms.base.state import trainer_state
from rltrain.envs.codec import ActionCodec, ObservationCodec, behavior_spec
from rltrain.envs.spaces import leaves_of, lookup, name_of
from rltrain.store.checkpoint import RUN_PARTS, Checkpoint
from rltrain.store.folder import RunFolder
from rltrain_mocks import mock_spec

STORED = ROOT / "tests/fixtures"
OBSERVATIONS = spaces.Dict(
    {
        "action_mask": spaces.MultiBinary(12),
        "camera": spaces.Box(0, 255, (2, 5, 6, 3), np.uint8),
        "entities": spaces.Box(-1, 1, (3, 2)),
        "mission": spaces.Text(4),
        "parts": spaces.Tuple([spaces.Discrete(3, start=-1), spaces.MultiDiscrete([2, 3]), spaces.MultiBinary(2)]),
        "table": spaces.Box(-5, 5, (2, 3), np.float64),
    }
)
ACTIONS = spaces.Dict(
    {
        "buttons": spaces.MultiBinary(2),
        "force": spaces.Box(np.array([[0.1], [-30]]), np.array([[0.3], [10]]), dtype=np.float64),
        "gear": spaces.Discrete(3, start=5),
        "rest": spaces.Tuple([spaces.Box(2, 9, (1,), np.int32), spaces.MultiDiscrete([2, 3], np.int32)]),
    }
)
NETWORK = {"vis_encode_type": "fully_connected", "memory": {"sequence_length": 4, "memory_size": 6}}


def write_run(folder, spec, behavior="Agent", **network):
    """A checkpoint whose policy depends strongly on its inputs."""
    trainer = make_trainer("ppo", spec, network_settings=network)
    with torch.no_grad():
        for parameter in trainer.policy.parameters():
            parameter += 0.3 * torch.randn_like(parameter)
    run = {part: {} for part in RUN_PARTS}
    (folder / behavior).mkdir(parents=True)
    data = Checkpoint(behavior, 0, spec, attrs.asdict(trainer.config), trainer_state(trainer), run).to_bytes()
    (folder / behavior / "checkpoint.pt").write_bytes(data)
    return folder


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    """With both of its ONNX files, away from the checkpoint."""
    from rltrain.cli.main import main

    torch.manual_seed(0)
    spec = behavior_spec(ObservationCodec(OBSERVATIONS), ActionCodec(ACTIONS))
    folder = write_run(tmp_path_factory.mktemp("run"), spec, **NETWORK)
    for flags in ([], ["--env-values"]):
        assert main(["export", str(folder), "--out", str(folder / "alone"), *flags]) == 0
    return folder


def observations(count, seed=0):
    space = batch_space(OBSERVATIONS, count)
    space.seed(seed)
    return space.sample() | {"action_mask": np.ones((count, 12), np.int8)}


def one_by_one(batch, space=OBSERVATIONS):
    return list(iterate(batch_space(space, len(lookup(batch, ("table" if "table" in batch else "gear",)))), batch))


def assert_same_actions(actual, expected):
    for path, leaf in leaves_of(ACTIONS):
        assert lookup(actual, path).dtype == leaf.dtype
        np.testing.assert_allclose(lookup(actual, path), lookup(expected, path), atol=1e-4, strict=True)


def test_a_batch_acts_as_its_rows_do_in_the_envs_own_space(run):
    policy = rltrain.load(run)
    assert policy.action_space == ACTIONS
    batch = observations(4)
    actions, states = policy.predict(batch, deterministic=True)
    assert actions in batch_space(ACTIONS, 4)
    for observation, expected, state in zip(one_by_one(batch), one_by_one(actions, ACTIONS), states, strict=True):
        action, own_state = policy.predict(observation, deterministic=True)
        assert_same_actions(action, expected)
        assert own_state[0] == pytest.approx(state, abs=1e-5)
        assert policy.predict(observation)[0] in ACTIONS


@pytest.mark.parametrize("file", ["Agent/checkpoint.pt", "alone/Agent.onnx", "alone/Agent.env.onnx"])
def test_each_kind_of_file_acts_alike(run, file):
    state = np.random.default_rng(0).normal(size=(8, 6))
    expected, expected_state = rltrain.load(run).predict(observations(8), state, deterministic=True)
    actions, next_state = rltrain.load(run / file).predict(observations(8), state, deterministic=True)
    assert_same_actions(actions, expected)
    assert next_state == pytest.approx(expected_state, abs=1e-4)


def test_the_model_with_env_values_needs_only_onnxruntime(run):
    batch = observations(32)
    session = onnxruntime.InferenceSession(run / "alone/Agent.env.onnx")
    feed = {f"observation.{key}": batch[key] for key in ("camera", "entities", "table")}
    feed |= {f"observation.parts.{index}": values for index, values in enumerate(batch["parts"])}
    feed |= {"action_masks": np.ones((32, 12), np.float32), "recurrent_in": np.zeros((32, 1, 6), np.float32)}
    outputs = dict(zip([each.name for each in session.get_outputs()], session.run(None, feed), strict=True))
    expected, _ = rltrain.load(run).predict(batch, deterministic=True)
    for path, leaf in leaves_of(ACTIONS):
        likeliest = outputs[f"deterministic_action.{name_of(path)}"]
        np.testing.assert_allclose(likeliest, lookup(expected, path), atol=1e-4, strict=True)
        assert outputs[f"action.{name_of(path)}"] in batch_space(leaf, 32)


def test_the_usual_model_names_its_inputs_and_bounds(run):
    metadata = {each.key: each.value for each in onnx.load(run / "alone/Agent.onnx").metadata_props}
    inputs = json.loads(metadata["inputs"])
    assert inputs["obs_0"] == {"name": "camera", "shape": [6, 5, 6], "holds": "channels first, divided by 255"}
    assert inputs["obs_2"] == {"name": "parts.0", "shape": [3], "holds": "each choice one-hot"}
    assert dict(json.loads(metadata["action_space"])["spaces"])["force"]["low"] == [0.1, -30]


def test_memory_is_carried_and_cleared_where_an_episode_starts(run):
    policy = rltrain.load(run)
    _, first = policy.predict(observations(2))
    given = first.copy()
    _, second = policy.predict(observations(2), given, episode_start=np.array([True, False]))
    assert second[0] == pytest.approx(first[0])
    assert second[1] != pytest.approx(first[1], abs=1e-3)
    assert np.array_equal(given, first)


def test_masks_come_from_the_argument_or_else_the_observation(run):
    policy = rltrain.load(run)
    branches = [[0, 1], [1, 0], [0, 0, 1], [0, 1], [0, 1, 0]]
    masks = np.tile(np.concatenate(branches), (20, 1))
    in_observation = observations(20) | {"action_mask": masks}
    for actions, _ in (policy.predict(in_observation), policy.predict(observations(20), action_masks=masks == 1)):
        assert (actions["buttons"] == [1, 0]).all()
        assert (actions["gear"] == 7).all()
        assert (actions["rest"][1] == [1, 1]).all()
    assert policy.predict(one_by_one(observations(1))[0], action_masks=branches)[0]["gear"] == 7


@pytest.mark.parametrize(
    ("change", "arguments", "words"),
    [
        ({"table": np.zeros((2, 3, 2))}, {}, r"input 'table' is Box\(-5.0, 5.0, \(2, 3\).*the shape \[2, 3, 2\]"),
        ({"table": np.zeros((3, 2, 3))}, {}, r"input 'table' .* the shape \[3, 2, 3\]"),
        ({"table": np.full((2, 2, 3), np.nan)}, {}, "input 'table' holds NaN"),
        ({"camera": np.full((2, 2, 5, 6, 3), 0.5)}, {}, "input 'camera' .* came as float64"),
        ({"camera": np.zeros((0, 2, 5, 6, 3))}, {}, "is empty"),
        ({"camera": "text"}, {}, "input 'camera' .* came as 'text'"),
        ({"parts": ()}, {}, "input 'parts.0' .* is missing"),
        ({"parts": ([0, 2], np.zeros((2, 2)), np.zeros((2, 2)))}, {}, "input 'parts.0' .* the value 2"),
        ({}, {"action_masks": np.ones((2, 11))}, "action_masks must hold 12 numbers for each of 2"),
        ({}, {"action_masks": np.ones((3, 12))}, "action_masks must hold"),
        ({}, {"state": np.zeros((3, 6))}, r"state has the shape \[3, 6\]"),
        ({}, {"episode_start": [True] * 3}, "episode_start has 3 values"),
    ],
)
def test_a_wrong_input_is_named(run, change, arguments, words):
    with pytest.raises(rltrain.UserError, match=words):
        rltrain.load(run).predict(observations(2) | change, **arguments)


@pytest.mark.parametrize("behavior", [None, "Pickr"])
def test_one_of_several_behaviors_must_be_named(behavior):
    with pytest.raises(rltrain.UserError, match=r"with behavior=.*Picker"):
        rltrain.load(STORED / "format-1", behavior)


@pytest.mark.parametrize("name", ["ppo", "ppo-camera", "ppo-entities-shared", "ppo-lstm", "sac-goal", "a2s", "d4pg"])
def test_a_run_of_the_release_acts_as_it_did(name):
    folder = STORED / "runs-0.1.0" / name
    policy = rltrain.load(folder)
    recording = dict(np.load(folder / "recording.npz"))
    state = None
    for tick, mask in enumerate(recording["mask"]):
        sensors = [recording[key][tick] for key in sorted(recording) if key.startswith("obs_")]
        sensors = [np.moveaxis(each, 1, -1) if each.ndim == 4 else each for each in sensors]
        given = dict(zip(policy.observation_space, sensors, strict=True)) if len(sensors) > 1 else sensors[0]
        action, state = policy.predict(given, state, deterministic=True, action_masks=mask if mask.size else None)
        parts = action if isinstance(action, dict) else {"discrete" if mask.size else "continuous": action}
        for kind, values in parts.items():
            assert values.reshape(len(mask), -1) == pytest.approx(recording[kind][tick], abs=1e-5)


def test_a_unity_agent_takes_its_sensors_by_name(tmp_path, cli, caplog):
    spec = attrs.evolve(mock_spec("discrete", ["vector", (0,), "image"]), unity_version="3.0.0")
    policy = rltrain.load(write_run(tmp_path / "unity", spec))
    action, state = policy.predict({"vector": [0, 1, 2, 3], "image": np.zeros((20, 20, 3), np.uint8)})
    assert action in spaces.MultiDiscrete(spec.actions.branches)
    assert state is None
    assert not caplog.records
    assert "--env-values needs the spaces" in cli("export", tmp_path / "unity", "--env-values").err


@pytest.mark.slow
def test_a_run_without_spaces_says_so_and_a_resume_stores_them(caplog):
    config = {"behaviors": {"Toy": small(max_steps=1)}}
    run = rltrain.train(config, "gym:Pendulum-v1")
    before = saved()
    bare = attrs.evolve(before, spec=attrs.evolve(before.spec, spaces=None))
    (RunFolder(run).of("Toy") / "checkpoint.pt").write_bytes(bare.to_bytes())
    assert rltrain.load(run).action_space == spaces.Box(-1, 1, (1,))
    assert "does not hold an env's spaces" in caplog.text
    more = {"behaviors.Toy.max_steps": before.step + 1, "checkpoint_settings.resume": True}
    rltrain.train(config, "gym:Pendulum-v1", overrides=more)
    assert rltrain.load(run / "Toy.onnx").action_space == spaces.Box(-2, 2, (1,))


@pytest.mark.parametrize("env_id", ["Pendulum-v1", "Taxi-v4"])
def test_stable_baselines_scores_it_as_rltrain_does(env_id, tmp_path):
    evaluation = pytest.importorskip("stable_baselines3.common.evaluation")

    class SameStart(gymnasium.Wrapper):
        def reset(self, **_):
            return self.env.reset(seed=3)[0], {}

        def step(self, action):
            return *self.env.step(action)[:4], {}  # without Taxi's mask, which evaluate_policy does not pass on

    def make():
        return SameStart(gymnasium.make(env_id, max_episode_steps=15))

    spec = behavior_spec(ObservationCodec(make().observation_space), ActionCodec(make().action_space))
    run = write_run(tmp_path / "run", spec, **NETWORK)
    (run / "configuration.yaml").write_text("default_settings: {}")
    mean, deviation = evaluation.evaluate_policy(rltrain.load(run), make(), n_eval_episodes=2, warn=False)
    assert mean == pytest.approx(rltrain.evaluate(run, make, episodes=1)["Agent"].mean, rel=1e-4)
    assert deviation == 0
