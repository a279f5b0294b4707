"""Gymnasium and PettingZoo envs as people really write them, played in every way that rltrain can."""

import functools
import sys

import gymnasium
import numpy as np
import pytest
from gymnasium import spaces
from gymnasium.vector import AsyncVectorEnv, AutoresetMode, SyncVectorEnv, VectorEnv, VectorWrapper
from pettingzoo import ParallelEnv
from pettingzoo.utils import BaseWrapper, parallel_to_aec

from rltrain import EnvContext, Status, UserError
from rltrain.config.loading import load_config
from rltrain.config.parameters import Constant
from rltrain.envs import gym_copies
from rltrain.envs.opening import open_envs
from toy_envs import Given, Thrifty

PAIR = spaces.Box(0, 9, (2,))
CAMERA = spaces.Box(0, 255, (4, 5, 3), np.uint8)


class Solo(ParallelEnv):
    """A Gymnasium env as PettingZoo's only agent."""

    metadata = {}  # noqa: RUF012
    render_mode = None

    def __init__(self, env):
        self.env = env
        self.possible_agents = ["solo"]
        if hasattr(env, "action_masks"):
            self.action_masks = env.action_masks

    def observation_space(self, agent):
        return self.env.observation_space

    def action_space(self, agent):
        return self.env.action_space

    def reset(self, seed=None, options=None):
        self.agents = ["solo"]
        return tuple({"solo": each} for each in self.env.reset())

    def step(self, actions):
        return tuple({"solo": each} for each in self.env.step(actions["solo"]))


def in_turns(parallel):
    env = parallel_to_aec(parallel)
    if hasattr(parallel, "action_masks"):
        env.action_masks = parallel.action_masks
    return env


def opened(way, make):
    same_step = AutoresetMode.SAME_STEP
    sources = {
        "here": make,
        "subprocess": make,
        "vector": lambda: SyncVectorEnv([make] * 2, autoreset_mode=same_step),
        "wrapped vector": lambda: VectorWrapper(SyncVectorEnv([make] * 2, autoreset_mode=same_step)),
        "async vector": lambda: AsyncVectorEnv([make], context="fork"),
        "parallel": lambda: Solo(make()),
        "turns": lambda: in_turns(Solo(make())),
    }
    return pool(sources[way], subprocesses=way == "subprocess", num_envs=2 if way == "here" else 1)


def pool(source, **settings):
    config = load_config({"env_settings": settings})
    return open_envs(config, source, EnvContext(config.env_settings))


def play(envs, count):
    """The steps of the only behavior, from the reset on."""
    with envs:
        ticks = [envs.reset()]
        for _ in range(count):
            ((name, steps),) = ticks[-1].steps.items()
            ticks.append(envs.step({name: envs.specs[name].actions.idle(steps.mask[steps.endings :])}))
    return [steps for tick in ticks for steps in tick.steps.values()]


WAYS = ["here", "vector", "parallel", "turns"]


@pytest.mark.parametrize("way", [*WAYS, "wrapped vector", "subprocess"])
def test_an_env_that_reuses_its_arrays_keeps_its_final_observation_and_mask(way):
    last = play(opened(way, Thrifty), 2)[-1]
    assert last.status[0] == Status.TRUNCATED
    assert last.observations[0][0].tolist() == [2]
    assert last.mask[0].tolist() == [False, False, True]
    assert last.observations[0][-1].tolist() == [0]


@pytest.mark.parametrize("way", [*WAYS, "wrapped vector", "async vector", "subprocess"])
def test_an_action_masks_method_is_obeyed(way):
    played = play(opened(way, functools.partial(Thrifty, has_method=True)), 1)
    assert [steps.mask[0].tolist() for steps in played] == [[True, False, False], [False, True, False]]


@pytest.mark.parametrize("method", [lambda agent: [0, 1], lambda: {"solo": [0, 1]}])
def test_pettingzoo_masks_may_be_by_agent(method):
    env = Solo(Given(PAIR, [0, 0]))
    env.action_masks = method
    assert play(pool(lambda: env), 0)[0].mask.tolist() == [[False, True]]


@pytest.mark.parametrize("way", ["here", "vector"])
def test_info_may_change_its_type_from_copy_to_copy(way):
    infos = iter([{"winner": 1, "action_mask": np.int8([0, 1])}, {"winner": None, "action_mask": None}])
    played = play(opened(way, lambda: Given(PAIR, [0, 0], info=next(infos))), 1)
    assert played[-1].mask.tolist() == [[False, True], [True, True]]


def test_a_vector_env_is_left_as_it_was_and_its_wrappers_see_all_info(mocker):
    inner = SyncVectorEnv([lambda: Given(PAIR, [0, 0], info={"lives": 3})])
    (copy,) = inner.envs
    step = mocker.spy(inner, "step")
    play(pool(lambda: VectorWrapper(inner)), 1)
    assert step.spy_return[-1]["lives"].tolist() == [3]
    assert inner.envs == [copy]


def test_copies_that_did_not_reset_keep_their_masks():
    makers = [functools.partial(Thrifty, length=length) for length in (1, 2)]
    last = play(pool(lambda: SyncVectorEnv(makers, autoreset_mode=AutoresetMode.DISABLED)), 1)[-1]
    assert last.mask[last.endings :].tolist() == [[True, False, False], [False, True, False]]


@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize(
    ("space", "value", "words"),
    [
        (PAIR, np.zeros(3), r"'observation' is declared as float32 of shape \[2\], but came with the shape \[3\]"),
        (PAIR, None, "but came as None"),
        (PAIR, ["left", "right"], r"but came as \['left', 'right'\]"),
        (spaces.Dict(eye=CAMERA), {"eye": np.zeros((3, 4, 5), np.uint8)}, r"'eye' .* \[4, 5, 3\], .* \[3, 4, 5\]"),
        (spaces.Dict(eye=CAMERA), {"ear": 1}, r"'eye' .* is missing from a dict with the keys \['ear'\]"),
        (CAMERA, np.full((4, 5, 3), 0.5), "declared as uint8 .* came as float64, with the value 0.5"),
        (spaces.Discrete(3), 3, r"declared as Discrete\(3\), but came with the value 3"),
        (spaces.Discrete(3), -1, "came with the value -1"),
        (spaces.Discrete(3), 1.5, "with the value 1.5"),
        (spaces.MultiDiscrete([2, 3]), np.array([2, 0]), "came with the value 2"),
    ],
)
def test_a_wrong_observation_is_explained(way, space, value, words):
    with pytest.raises(UserError, match=words):
        play(opened(way, lambda: Given(space, value)), 1)


@pytest.mark.parametrize("way", ["here", "vector", "parallel"])
@pytest.mark.parametrize(
    ("outcome", "words"),
    [
        ((np.ones(2), False, False), r"reward.* must be one number .* shape \[2\]"),
        ((None, False, False), "reward.* must be one number .* None"),
        ((1.0, np.zeros(2, bool), False), "terminat.* must be one number"),
        ((1.0, False), r"step\(\) must return .* but returned 4 values"),
    ],
)
def test_a_wrong_outcome_is_explained(way, outcome, words):
    with pytest.raises(UserError, match=words):
        play(opened(way, lambda: Given(PAIR, [0, 0], outcome)), 1)


def test_a_wrong_outcome_of_a_turn_is_explained():
    with pytest.raises(UserError, match="reward for 'solo' must be one number"):
        play(opened("turns", lambda: Given(PAIR, [0, 0], (np.ones(2), False, False))), 1)
    env = in_turns(Solo(Given(PAIR, [0, 0])))
    env.last = lambda: ([0, 0], 0.0, False, {})
    with pytest.raises(UserError, match=r"last\(\) must return .* but returned 4 values"):
        play(pool(lambda: env), 0)


@pytest.mark.filterwarnings("ignore:.*Worker-0", "ignore:.*Raising the last exception")
def test_a_worker_that_breaks_its_promise_is_explained_and_not_restarted():
    with pytest.raises(UserError, match=r"came with the shape \[1\]"):
        play(opened("subprocess", functools.partial(Given, PAIR, [0])), 1)


def test_the_old_api_is_explained_under_a_wrapper_and_at_reset():
    with pytest.raises(UserError, match="returned 4 values"):
        play(pool(lambda: gymnasium.wrappers.TimeLimit(Given(PAIR, [0, 0], (1.0, False)), 5)), 1)
    env = Given(PAIR, [0, 0])
    env.reset = lambda seed, options: np.zeros(2)
    with pytest.raises(UserError, match=r"reset\(\) must return \(observation, info\)"):
        play(pool(lambda: env), 0)
    env.reset = lambda: np.zeros(2)
    with pytest.raises(UserError, match="must take seed and options"):
        play(pool(lambda: env), 0)


class Batched(VectorEnv):
    """Written as a vector env from the start."""

    num_envs = 2
    single_observation_space = PAIR
    single_action_space = spaces.Discrete(2)

    def __init__(self, observation, reward):
        self.result = observation, reward, [0, 0], [0, 0], {"action_mask": np.eye(2)}

    def reset(self, seed):
        return np.zeros((2, 2)), {}

    def step(self, actions):
        return self.result


def test_the_batches_of_a_native_vector_env_are_checked():
    last = play(pool(lambda: Batched(np.ones((2, 2)), np.ones((2, 1)))), 1)[-1]
    assert last.reward.tolist() == [1, 1]
    assert last.mask.tolist() == [[True, False], [False, True]]
    with pytest.raises(UserError, match=r"came with the shape \[2, 3\] for 2 copies"):
        play(pool(lambda: Batched(np.ones((2, 3)), np.ones(2))), 1)
    with pytest.raises(UserError, match="reward must be one number for each agent"):
        play(pool(lambda: Batched(np.ones((2, 2)), np.ones((2, 2)))), 1)


@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize(
    ("space", "value", "expected"),
    [
        (PAIR, np.float64([1.5, 2]), [1.5, 2]),
        (PAIR, [1, 20], [1, 20]),
        (PAIR, np.float32([[1, 2]]), [1, 2]),
        (spaces.Discrete(2), np.array([1]), [0, 1]),
        (spaces.Discrete(2), 1.0, [0, 1]),
        (spaces.MultiBinary(2), [True, False], [1, 0]),
        (CAMERA, np.full((4, 5, 3), 200.4), [200] * 60),
    ],
)
def test_what_has_one_meaning_is_accepted(way, space, value, expected):
    last = play(opened(way, lambda: Given(space, value, (np.array([2.0]), 0, np.False_))), 1)[-1]
    assert last.observations[0][0].ravel().tolist() == expected
    assert last.reward[0] == 2


@pytest.mark.parametrize("way", WAYS)
def test_a_mask_that_forbids_everything_gets_one_warning(way, caplog):
    play(opened(way, lambda: Given(PAIR, [0, 0], info={"action_mask": [0, 0]})), 3)
    assert caplog.text.count("forbids every action of branch 0") == 1


def test_a_final_mask_may_forbid_everything(caplog):
    play(pool("pettingzoo:classic/tictactoe-v3"), 9)
    assert "forbids" not in caplog.text


class Race(ParallelEnv):
    """Runner n is paid 1 a step, and 10 as it finishes at step n. It then gets no observation."""

    metadata = {}  # noqa: RUF012
    render_mode = None

    def __init__(self, style="absent"):
        self.possible_agents = ["runner_1", "runner_3"]
        self.style = style

    def observation_space(self, agent):
        return PAIR

    def action_space(self, agent):
        return Given.action_space

    def reset(self, seed=None, options=None):
        self.agents = list(self.possible_agents)
        self.count = 0
        return {name: [0, 0] for name in self.agents}, {name: {} for name in self.agents}

    def step(self, actions):
        self.count += 1
        ends = {name: name == f"runner_{self.count}" for name in self.agents}
        rewards = {name: 10 if ends[name] else 1 for name in ends}
        self.agents = [name for name in ends if not ends[name]]
        seen = dict.fromkeys(ends if self.style == "none" else ()) | {name: [self.count, 0] for name in self.agents}
        flags = {} if self.style == "unflagged" else ends
        return seen, rewards, flags, dict.fromkeys(flags, False), {name: {} for name in ends}


def endings(played):
    """The last observation, reward and status of each episode."""
    return [
        (steps.observations[0][row, 0], steps.reward[row], steps.status[row])
        for steps in played
        for row in range(steps.endings)
    ]


@pytest.mark.parametrize(
    ("style", "takes_turns"),
    [("absent", False), ("none", False), ("unflagged", False), ("absent", True), ("none", True)],
)
def test_an_agent_without_a_last_observation_keeps_its_ending_and_its_reward(style, takes_turns):
    played = play(pool(lambda: in_turns(Race(style)) if takes_turns else Race(style)), 4 if takes_turns else 3)
    assert sorted(endings(played)) == [(0, 10, Status.TERMINATED), (2, 10, Status.TERMINATED)]


class PublicOnly(BaseWrapper):
    """As from a PettingZoo that has renamed its `_cumulative_rewards`."""

    unwrapped = property(lambda self: self)

    def __getattr__(self, name):
        if name.startswith("_"):
            raise AttributeError(name)
        return getattr(self.env, name)

    def last(self, observe=True):
        return self.env.last(observe)


def test_the_step_limit_pays_what_is_owed_without_pettingzoos_private_names():
    race = Race()
    race.possible_agents = ["runner_8", "runner_9"]
    envs = pool(lambda: PublicOnly(in_turns(race)))
    envs.set_parameters({"max_episode_steps": Constant(3)})
    assert endings(play(envs, 3)) == [(1, 0, Status.TRUNCATED), (1, 1, Status.TRUNCATED)]


class WithoutState(AsyncVectorEnv):
    """As from a Gymnasium that has renamed its `_state`."""

    def __getattribute__(self, name):
        if name.startswith("_") and sys._getframe(1).f_globals["__name__"].startswith("rltrain"):
            raise AttributeError(name)
        return super().__getattribute__(name)


@pytest.mark.parametrize("is_stepping", [False, True])
def test_a_worker_is_closed_without_gymnasiums_private_names(is_stepping, mocker):
    made = mocker.patch.object(gym_copies, "AsyncVectorEnv", side_effect=WithoutState)
    kill = mocker.spy(gym_copies.watchdog, "kill_tree")
    with opened("subprocess", Thrifty) as envs:
        envs.reset()
        if is_stepping:
            envs.send({})
    assert made.call_count == 1
    assert kill.call_count == is_stepping
