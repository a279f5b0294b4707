"""What each API makes of given ticks. An agent's observation is its id, and the tick's number."""

import numpy as np
import pytest
from gymnasium import spaces
from gymnasium.error import ResetNeeded

import rltrain
from rltrain import ActionSpec, BehaviorSpec, EnvError, ObservationSpec, Status, Steps, Tick, UserError
from rltrain.envs.codec import ActionCodec, SensorCodec
from rltrain.envs.for_libraries import game, parallel_env

SPEC = BehaviorSpec((ObservationSpec((2,)),), ActionSpec(0, (10,)))
PAUSE = object()


def asks(agent, reward=0.0, group_reward=0.0, behavior="A"):
    return {"agent": agent, "reward": reward, "group_reward": group_reward, "behavior": behavior, "status": 0}


def ends(agent, reward=0.0, status=Status.TERMINATED, **rest):
    return asks(agent, reward, **rest) | {"status": status}


def steps_of(rows, number):
    columns = {key: np.array([row[key] for row in rows]) for key in ("agent", "reward", "status", "group_reward")}
    observations = np.float32([[row["agent"], number] for row in rows])
    return Steps(observations=[observations], mask=np.ones((len(rows), 10), bool), **columns)


@pytest.fixture
def scene(monkeypatch):
    """Has every player play these ticks after each reset. Returns the list that gathers the actions."""
    monkeypatch.setattr(parallel_env, "COUNTING_TICKS", 0)

    def script(*ticks):
        sent = []

        class Scripted(rltrain.Env):
            """Repeats its last tick."""

            def reset(self):
                self.number = -1
                return self.step(None)

            def send(self, actions):
                super().send(actions)
                sent.append({name: each.discrete[:, 0].tolist() for name, each in actions.items()})

            def step(self, actions):
                self.number += 1
                if isinstance(rows := ticks[min(self.number, len(ticks) - 1)], BaseException):
                    raise rows
                if rows is PAUSE:
                    return Tick(is_waiting=True)
                names = sorted({row["behavior"] for row in rows})
                self.specs |= dict.fromkeys(names, SPEC)
                own = {name: [row for row in rows if row["behavior"] == name] for name in names}
                return Tick({name: steps_of(own[name], self.number) for name in names}, [("Tick", self.number, "sum")])

        monkeypatch.setattr(game, "UnityEnv", Scripted)
        return sent

    return script


def started(make, **settings):
    env = make("game", **settings)
    env.reset()
    return env


@pytest.mark.parametrize("status", [Status.TERMINATED, Status.TRUNCATED])
def test_an_env_ends_on_the_final_observation_without_waiting_for_a_restart(scene, status):
    scene([asks(7)], [asks(7, 1, 0.5)], [ends(7, 2, status)], EnvError("it was asked too far"))
    env = started(rltrain.unity_env)
    assert env.step(0)[1:] == (1.5, False, False, {"action_mask": pytest.approx(np.ones(10)), "stats": {"Tick": [1]}})
    observation, reward, terminated, truncated, _ = env.step(0)
    assert observation.tolist() == [7, 2]
    assert reward == 2
    assert terminated is (status == Status.TERMINATED)
    assert truncated is (status == Status.TRUNCATED)
    with pytest.raises(ResetNeeded):
        env.step(0)


def test_endings_between_decisions_reach_the_vector_step_that_caused_them(scene):
    sent = scene(
        [asks(1), asks(2), asks(3)],
        [ends(2, -1, group_reward=0.25)],
        [ends(3, 3, Status.TRUNCATED), ends(2, 99), ends(55, 99)],  # an episode without an action, and a passer-by
        [asks(1, 0.5), asks(2, 99), asks(3, 99)],
    )
    observations, rewards, terminated, truncated, infos = started(rltrain.unity_vector_env).step([4, 5, 6])
    assert sent == [{"A": [4, 5, 6]}, {}, {}]
    assert observations.tolist() == [[1, 3], [2, 3], [3, 3]]
    assert rewards.tolist() == [0.5, -0.75, 3]
    assert terminated.tolist() == [False, True, False]
    assert truncated.tolist() == [False, False, True]
    assert infos["_final_obs"].tolist() == [False, True, True]
    assert [each.tolist() for each in infos["final_obs"][1:]] == [[2, 1], [3, 2]]
    assert infos["stats"]["Tick"][0] == [1, 2, 3]


def test_agents_keep_their_seats_in_any_order_and_a_newcomer_takes_the_vacant_one(scene):
    sent = scene([asks(1), asks(2), asks(3)], [ends(1), asks(2), asks(3), asks(9)], [asks(3), asks(9), asks(2)])
    env = started(rltrain.unity_vector_env, num_envs=2)
    assert env.step([0] * 6)[0][:, 0].tolist() == [9, 2, 3] * 2
    assert env.step([9, 2, 3, 6, 7, 8])[0][:, 0].tolist() == [9, 2, 3] * 2
    assert sent[-2:] == [{"A": [2, 3, 9]}, {"A": [7, 8, 6]}]


def test_stable_baselines_gets_terminal_observations_and_time_limits(scene):
    scene([asks(1), asks(2), asks(3)], [ends(1, 4), ends(2, 5, Status.TRUNCATED), asks(1), asks(2), asks(3)])
    env = rltrain.unity_vector_env("game").for_sb3()
    env.reset()
    _, _, dones, infos = env.step(np.array([0, 0, 0]))
    assert dones.tolist() == [True, True, False]
    assert [each["TimeLimit.truncated"] for each in infos] == [False, True, False]
    assert infos[1]["terminal_observation"].tolist() == [2, 1]
    assert infos[1]["episode"]["r"] == 5
    assert np.shape(env.env_method("action_masks")) == (3, 10)


@pytest.mark.parametrize(
    ("tick", "problem"),
    [
        ([asks(1)], "and now 1"),
        ([ends(2), asks(1)], "and now 1"),
        ([asks(1), asks(2), asks(3)], "and now 3"),
        ([asks(3), asks(4)], "take turns"),
        ([asks(1), asks(2), asks(3, behavior="B")], r"behaviors \['A', 'B'\]"),
    ],
)
def test_a_scene_that_does_not_fit_gymnasium_is_refused(scene, tick, problem):
    scene([asks(1), asks(2)], tick)
    with pytest.raises(UserError, match=f"{problem}.*unity_parallel_env"):
        started(rltrain.unity_vector_env).step([0, 0])


def test_a_chosen_behavior_is_waited_for_while_the_others_idle(scene):
    sent = scene([asks(1)], [asks(1), asks(2, behavior="B")], [asks(1)], [asks(2, 3, behavior="B")])
    assert started(rltrain.unity_env, behavior="B").step(8)[1] == 3
    assert sent[-2:] == [{"B": [8]}, {}]
    with pytest.raises(EnvError, match=r"'C' has not asked.*are: A, B"):
        rltrain.unity_env("game", behavior="C", timeout_wait=0.05)


def test_a_paused_editor_is_sent_nothing(scene):
    sent = scene([asks(1)], PAUSE, PAUSE, [asks(1, 2)])
    assert started(rltrain.unity_env).step(5)[1] == 2
    assert sent == [{"A": [5]}]


@pytest.mark.parametrize("error", [EnvError("died"), KeyboardInterrupt()], ids=repr)
def test_reset_recovers_from_a_step_that_was_cut_short(scene, error):
    scene([asks(1)], error)
    env = started(rltrain.unity_env)
    with pytest.raises(type(error)):
        env.step(0)
    with pytest.raises(ResetNeeded):
        env.step(0)
    assert env.reset()[0].tolist() == [1, 0]


def test_a_parallel_round_with_agents_that_wait_join_and_leave(scene):
    sent = scene(
        [asks(1), asks(2)],
        [asks(2, 1, 0.5), asks(3, 99)],
        [ends(1, 2), asks(1), asks(3, 3)],
        [asks(1)],  # its second episode, which no name has
        [ends(2, 4, Status.TRUNCATED), ends(3, 5)],
    )
    env = started(rltrain.unity_parallel_env, max_agents={"A": 3})
    assert env.agents == ["A_0", "A_1"]

    observations, rewards, _, _, infos = env.step({"A_0": 5, "A_1": 6})
    assert {name: each.tolist() for name, each in observations.items()} == {"A_0": [1, 0], "A_1": [2, 1], "A_2": [3, 1]}
    assert rewards == {"A_0": 0, "A_1": 1.5, "A_2": 0}
    assert [name for name in env.agents if infos[name]["is_deciding"]] == ["A_1", "A_2"]

    with pytest.raises(UserError, match="'A_2' has asked"):
        env.step({"A_1": 7})
    observations, rewards, terminations, _, _ = env.step({"A_0": 9, "A_1": 7, "A_2": 8})
    assert observations["A_0"].tolist() == [1, 2]
    assert rewards == {"A_0": 2, "A_1": 0, "A_2": 3}
    assert terminations == {"A_0": True, "A_1": False, "A_2": False}

    _, rewards, terminations, truncations, _ = env.step({"A_2": 4})
    assert rewards == {"A_1": 4, "A_2": 5}
    assert terminations == {"A_1": False, "A_2": True}
    assert truncations == {"A_1": True, "A_2": False}
    assert env.agents == []
    assert sent == [{"A": [5, 6]}, {"A": [7, 8]}, {"A": [0, 4]}, {}]


def test_more_agents_than_names_are_refused(scene):
    scene([asks(1)], [asks(1), asks(2)])
    with pytest.raises(UserError, match=r"max_agents=\{'A': 2\}"):
        started(rltrain.unity_parallel_env).step({"A_0": 0})


@pytest.mark.parametrize(
    ("make", "settings", "problem"),
    [
        (rltrain.unity_env, {}, "2 agents of 'A'.*unity_vector_env"),
        (rltrain.unity_env, {"num_envs": 2}, "one player"),
        (rltrain.unity_vector_env, {"no_graphic": True}, "Did you mean 'no_graphics'"),
        (rltrain.unity_vector_env, {"time_scale": "fast"}, "time_scale.*not a number"),
        (rltrain.unity_vector_env, {"num_envs": 2, "side_channels": [object()]}, "serves one player"),
        (rltrain.unity_parallel_env, {"max_agents": 4}, "must map behaviors"),
    ],
)
def test_wrong_settings_are_named(scene, make, settings, problem):
    scene([asks(1), asks(2)])
    with pytest.raises(UserError, match=problem):
        make("game", **settings)


@pytest.mark.parametrize(
    ("actions", "given", "problem"),
    [
        (ActionSpec(2), [0.5], r"shape \(1,\)"),
        (ActionSpec(2), [0.5, np.nan], "NaN"),
        (ActionSpec(0, (3,)), 3, "not in Discrete"),
        (ActionSpec(0, (3, 2)), [-1, 0], "not in MultiDiscrete"),
        (ActionSpec(0, (3,)), 0.5, "not in Discrete"),
        (ActionSpec(1, (3,)), [0.5, 1], "a dict of 'continuous' and 'discrete'"),
    ],
)
def test_a_wrong_action_never_reaches_the_game(actions, given, problem):
    with pytest.raises(UserError, match=problem):
        ActionCodec.for_spec(actions).from_env(given)


def test_sensors_become_a_dict_with_images_channels_last():
    sensors = [((3, 4, 5), "Eye", "uint8"), ((0,), "Empty"), ((2,), "Ray"), ((6, 2), "Ray")]
    codec = SensorCodec([ObservationSpec(*each) for each in sensors])
    space = codec.space
    assert list(space) == ["Eye", "Ray_2", "Ray_3"]
    assert space["Eye"] == spaces.Box(0, 255, (4, 5, 3), np.uint8)
    image = np.arange(60, dtype=np.uint8).reshape(1, 3, 4, 5)
    observation = codec.to_env([image, *(np.zeros((1, *each[0]), np.float32) for each in sensors[1:])], 0)
    assert observation in space
    assert observation["Eye"][1, 2].tolist() == image[0, :, 1, 2].tolist()
