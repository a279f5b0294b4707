"""Each agent acts within its own bounds, and bounds that stand for no limit give usable actions."""

import gymnasium
import numpy as np
import onnxruntime
import pettingzoo
import pytest
import torch
from gymnasium import spaces, wrappers
from gymnasium.vector import SyncVectorEnv

import rltrain
from helpers import actions, small
from playing import pool
from rltrain.envs.codec import ActionCodec
from rltrain.envs.spaces import from_json, with_usable_bounds

CONFIG = {"behaviors": {"Toy": small(max_steps=8)}}


class Unlike(pettingzoo.ParallelEnv):
    possible_agents = ("arm_0", "arm_1")

    def observation_space(self, agent):
        return spaces.Discrete(2, start=0 if agent == "arm_0" else 5)

    def action_space(self, agent):
        return spaces.Box(0, 100 if agent == "arm_0" else 1, (1,))

    def reset(self, seed=None, options=None):
        self.agents = list(self.possible_agents)
        return {"arm_0": 1, "arm_1": 6}, {}

    def step(self, chosen):
        assert all(action in self.action_space(agent) for agent, action in chosen.items())
        return self.reset()[0], dict.fromkeys(chosen, 0.0), dict.fromkeys(chosen, True), {}, {}


def test_agents_that_share_a_behavior_keep_their_own_spaces(cli):
    run = rltrain.train(CONFIG, Unlike)
    assert cli("export", run, "--env-values").code == 0
    for path in (run, run / "Toy.onnx"):
        wide, _ = rltrain.load(path, agent="arm_0").predict(1, deterministic=True)
        narrow, _ = rltrain.load(path, agent="arm_1").predict(6, deterministic=True)
        assert 0 < narrow[0] < 1
        assert wide == pytest.approx(100 * narrow)
        with pytest.raises(rltrain.UserError, match=r"agent=.*arm_0, arm_1"):
            rltrain.load(path)
    session = onnxruntime.InferenceSession(run / "Toy.arm_1.env.onnx")
    assert session.run(["deterministic_action"], {"observation": np.int64([6])})[0][0] == pytest.approx(narrow)


@pytest.mark.parametrize(
    ("low", "high", "dtype", "expected"),
    [
        (np.finfo(np.float32).min, np.finfo(np.float32).max, np.float32, [-1, 0, 1]),
        (np.finfo(np.float64).min, np.finfo(np.float64).max, np.float64, [-1, 0, 1]),
        (-65504, 65504, np.float16, [-1, 0, 1]),
        (-1e10, 1e10, np.float64, [-1, 0, 1]),
        (0, 1e30, np.float32, [0, 1, 2]),
        (-1e30, 5, np.float32, [3, 4, 5]),
        (0, 2**63 - 1, np.int64, [0, 1, 2]),
        (0, 2**31 - 1, np.int32, [0, 1, 2]),
        (0, 1e12, np.float64, [0, 5e11, 1e12]),
        (0, 255, np.uint8, [0, 128, 255]),
        (3, 3, np.float32, [3, 3, 3]),
    ],
)
def test_odd_bounds(low, high, dtype, expected):
    box = spaces.Box(np.array([low], dtype), np.array([high], dtype), dtype=dtype)
    values = ActionCodec(with_usable_bounds(box)).to_batch(actions([[-1], [0], [1]], [[]] * 3))
    assert values[:, 0].tolist() == expected


def pendulum():
    return gymnasium.make("Pendulum-v1")


def clipped():
    return wrappers.RecordEpisodeStatistics(wrappers.ClipAction(pendulum()))


@pytest.mark.parametrize(
    "make", [clipped, lambda: SyncVectorEnv([clipped]), lambda: wrappers.vector.ClipAction(SyncVectorEnv([pendulum]))]
)
def test_clip_action_does_not_hide_the_bounds(make):
    with pool(make) as envs:
        envs.reset()
        assert from_json(envs.specs["Agent"].spaces.action) == spaces.Box(-2, 2, (1,))


def test_a_model_that_was_trained_without_bounds_keeps_its_scale():
    def unbounded():
        return wrappers.TransformAction(pendulum(), lambda action: action, spaces.Box(-np.inf, np.inf, (1,)))

    run = rltrain.train(CONFIG, unbounded)
    now, before = (rltrain.evaluate(run, env, episodes=1)["Toy"].mean for env in (clipped, unbounded))
    assert now == before


@pytest.mark.parametrize("is_clipped", [True, False])
@pytest.mark.parametrize("has_spaces", [True, False])
def test_a_stored_run_keeps_the_scale_that_it_was_trained_on(monkeypatch, is_clipped, has_spaces):
    """Earlier releases scaled to the declared bounds: to 1 under ClipAction, and to 1e30 for that bound."""
    taken = []

    def make():
        bound = 1000 if is_clipped else 1e30
        env = wrappers.TransformAction(pendulum(), lambda each: taken.append(each) or each, spaces.Box(-bound, bound))
        return wrappers.ClipAction(env) if is_clipped else env

    def has_earlier_scale():
        largest = np.abs(taken).max()
        taken.clear()
        return largest <= 1 if is_clipped else largest > 1e20

    with monkeypatch.context() as earlier:
        earlier.setattr("rltrain.envs.gym.with_usable_bounds", lambda space: space)
        earlier.setattr("rltrain.envs.gym_copies.effective_action_space", lambda env: env.action_space)
        run = rltrain.train(CONFIG, make)
    assert has_earlier_scale()
    if has_spaces:
        rltrain.train(CONFIG, make, run_id="heir", overrides={"checkpoint_settings.initialize_from": run.name})
        assert has_earlier_scale()
    else:
        data = torch.load(file := run / "Toy" / "checkpoint.pt")
        torch.save(data | {"format": 1, "spec": data["spec"] | {"spaces": None}}, file)
    for steps in (100, 200):
        rltrain.evaluate(run, make, episodes=1, deterministic=False)
        assert has_earlier_scale()
        rltrain.train(CONFIG, make, resume=True, overrides={"behaviors.Toy.max_steps": steps})
        assert has_earlier_scale()
    rltrain.evaluate(run / "Toy.onnx", make, episodes=1, deterministic=False)
    assert has_earlier_scale()
    rltrain.train(CONFIG, make, run_id="new")
    assert not has_earlier_scale()
