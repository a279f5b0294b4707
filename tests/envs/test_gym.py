"""The Gymnasium adapter, and the pool around it."""

import functools

import gymnasium
import numpy as np
import pytest
from gymnasium import spaces
from gymnasium.vector import AutoresetMode, SyncVectorEnv

import rltrain
from helpers import actions, saved, small
from playing import play, pool, rows
from rltrain import Status, UserError
from rltrain.config.parameters import Constant, MultiRangeUniform, Uniform
from rltrain.envs.codec import ActionCodec, ObservationCodec
from toy_envs import Anything, Script


@pytest.mark.slow
@pytest.mark.parametrize("terminates", [True, False])
@pytest.mark.parametrize("mode", ["here", "subprocess", *AutoresetMode])
def test_an_ending_has_the_true_final_observation(mode, terminates):
    make = functools.partial(Script, length=2, terminates=terminates)
    source = make if isinstance(mode, str) else lambda: SyncVectorEnv([make], autoreset_mode=mode)
    with pool(source, subprocesses=mode == "subprocess") as envs:
        episode = [(0, 0, 0), (1, 1, 0), (2, 1, Status.TERMINATED if terminates else Status.TRUNCATED)]
        assert rows(play(envs, 7))[:6] == episode * 2


def test_observation_spaces_become_sensors():
    space = spaces.Dict(
        action_mask=spaces.MultiBinary(3),
        board=spaces.Box(0, 1, (3, 3, 2), np.int8),
        camera=spaces.Box(0, 255, (20, 24, 3), np.uint8),
        entities=spaces.Box(-1, 1, (5, 2)),
        frames=spaces.Box(0, 255, (4, 20, 24), np.uint8),
        goal=spaces.Discrete(3, start=-1),
        pair=spaces.Tuple([spaces.MultiDiscrete([2, 3]), spaces.MultiBinary(2), spaces.Box(0, 1, ())]),
    )
    codec = ObservationCodec(space)
    value = space.sample() | {"goal": 1, "pair": (np.array([1, 0]), np.int8([0, 1]), 0.5)}
    assert [str(each) for each in codec.specs] == [
        "board vector [18]",
        "camera image [3, 20, 24]",
        "entities entities [5, 2]",
        "frames image [4, 20, 24]",
        "goal goal vector [3]",
        "pair.0 vector [5]",
        "pair.1 vector [2]",
        "pair.2 vector [1]",
    ]
    _, camera, _, frames, goal, *pair = (each[0] for each in codec.from_each([value]))
    assert camera.dtype == np.uint8
    assert camera[2, 5, 7] == value["camera"][5, 7, 2]
    assert frames[3, 5, 7] == value["frames"][3, 5, 7]
    assert goal.tolist() == [0, 0, 1]
    assert [each.tolist() for each in pair] == [[0, 1, 1, 0, 0], [0, 1], [0.5]]


ACTIONS = spaces.Dict(
    a=spaces.Box(np.float32([0, -4]), np.float32([10, 0])),
    b=spaces.Tuple([spaces.Discrete(3, start=5), spaces.MultiDiscrete([2, 4]), spaces.MultiBinary(2)]),
    c=spaces.Box(0, 4, (1,), np.int64),
)


def test_actions_are_scaled_to_their_bounds():
    codec = ActionCodec(ACTIONS)
    chosen = actions([[1, -0.5, 0.5]], [[2, 1, 3, 0, 1]])
    (action,) = codec.to_each(chosen)
    assert str(codec.spec) == "3 continuous, branches [3, 2, 4, 2, 2]"
    assert np.ravel(action["a"]).tolist() == [10, -3]
    assert [np.ravel(each).tolist() for each in action["b"]] == [[7], [1, 3], [0, 1]]
    assert np.ravel(action["c"]).tolist() == [3]
    np.testing.assert_equal(tuple(codec.from_env(codec.to_batch(chosen), 1)), tuple(chosen))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("space", "mask", "is_legal"),
    [
        (ACTIONS, None, lambda action: True),
        (spaces.Discrete(3), np.int8([0, 1, 1]), lambda action: action != 0),
        (
            spaces.MultiDiscrete([2, 3]),
            (np.int8([0, 1]), np.int8([1, 1, 0])),
            lambda action: action[0] == 1 and action[1] < 2,
        ),
    ],
)
def test_any_space_trains_and_masks_hold(space, mask, is_legal):
    made = []

    def make():
        made.append(Anything(spaces.Tuple([spaces.Discrete(2), spaces.Box(0, 1, (2, 2))]), space, mask))
        return made[-1]

    rltrain.train({"behaviors": {"Any name": small()}, "env_settings": {"num_envs": 2}}, make)
    taken = [action for env in made for action in env.actions]
    assert len(made) == 2
    assert saved("Any name").step >= 300
    assert all(map(is_legal, taken))
    assert len(set(map(repr, taken))) > 1


@pytest.mark.parametrize(
    ("source", "words"),
    [
        ("gym:CartPol-v1", "CartPole"),
        ("gim:CartPole-v1", "Did you mean 'gym'"),
        ("pettingzoo:no.such", "parallel_env"),
        ("builds/Nothing", "No Unity build was found"),
        (lambda: 3, "must return a Gymnasium"),
        (lambda: Anything(spaces.Text(3), spaces.Discrete(2)), "not supported"),
    ],
)
def test_a_wrong_env_is_explained(source, words):
    with pytest.raises(UserError, match=words):
        pool(source)


def test_env_kwargs_reach_the_constructor():
    with pool("gym:toy_envs:Script-v0", env_kwargs={"length": 1}) as envs:
        assert rows(play(envs, 2))[1] == (1, 1, Status.TERMINATED)


def test_parameters_are_drawn_at_each_reset_and_can_limit_the_episode():
    env = Script(length=100)
    with pool(lambda: env) as envs:
        envs.set_parameters(
            {"mass": Uniform(2, 3), "size": MultiRangeUniform([[0, 1], [7, 10]]), "max_episode_steps": Constant(1)}
        )
        assert rows(play(envs, 400))[1] == (1, 1, Status.TRUNCATED)
        envs.set_parameters({"mass": Constant(5), "max_episode_steps": Constant(3)})
        assert [status for *_, status in rows(play(envs, 4))] == [0, 0, 0, Status.TRUNCATED, 0]
    masses, sizes = np.array([list(each.values()) for each in env.options[:400]]).T
    assert len(set(masses)) == 400
    assert masses.min() >= 2
    assert masses.max() <= 3
    assert env.options[-1] == {"mass": 5}
    assert (sizes > 7).mean() == pytest.approx(0.75, abs=0.07)
    assert not ((sizes > 1) & (sizes < 7)).any()


@pytest.mark.slow
def test_cartpole_is_learned():
    settings = {"batch_size": 128, "buffer_size": 512, "learning_rate": 3e-3, "num_epoch": 4}
    behavior = small(
        hyperparameters=settings, network_settings={"hidden_units": 32, "normalize": True}, max_steps=12_000
    )
    run = rltrain.train(
        {"behaviors": {"Pole": behavior}, "env_settings": {"num_envs": 16, "seed": 0}},
        lambda: gymnasium.make("CartPole-v1"),
    )
    assert rltrain.evaluate(run, "gym:CartPole-v1", episodes=16)["Pole"].mean > 150  # at random, 22


def test_each_copy_and_each_final_observation_has_its_own_mask():
    class Masked(Script):
        observation_space = spaces.Dict(
            x=Script.observation_space, action_mask=spaces.Tuple([spaces.MultiBinary(2)] * 2)
        )
        action_space = spaces.MultiDiscrete([2, 2])

        def reset(self, **options):
            return {"x": super().reset(**options)[0], "action_mask": np.int8([[1, 1], [1, 0]])}, {}

        def step(self, action):
            x, *rest = super().step(action)
            return {"x": x, "action_mask": np.int8([[0, 1], [1, 1]])}, *rest

    with pool(lambda: Masked(length=1), num_envs=2) as envs:
        assert list(play(envs, 2))[1].steps["Agent"].mask.tolist() == [[0, 1, 1, 1]] * 2 + [[1, 1, 1, 0]] * 2
