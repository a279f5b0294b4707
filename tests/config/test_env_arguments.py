"""An env gets its arguments as the user gave them, in training and from the stored run."""

import collections
import datetime
import enum
from pathlib import Path

import gymnasium
import numpy as np
import pytest
import yaml

import rltrain
from helpers import small
from rltrain.config.loading import load_config, parse_override, to_yaml

RECEIVED = []


class Mode(enum.IntEnum):
    HARD = 2


class Recorder(gymnasium.Env):
    observation_space = gymnasium.spaces.Box(-1, 1, (1,))
    action_space = gymnasium.spaces.Discrete(2)

    def __init__(self, coins=(), **kwargs):
        RECEIVED.append(kwargs)
        self.reward = coins.pop() if coins else 0

    def reset(self, seed=None, options=None):
        return np.float32([0]), {}

    def step(self, action):
        return np.float32([0]), float(self.reward), True, False, {}


def recording_wrapper(env, **kwargs):
    RECEIVED.append(kwargs)
    return env


VALUES = {
    "payouts": {0: 1, 1.5: 1, True: 2, None: 3, "on": 4, "7": 5},
    "twins": {1: "number", "1": "text"},
    "walls": {(0, 1): [(2, 3)], Mode.HARD: {"$tuple": [1]}},
    "goal": (3, 4),
    "sets": [{1, 2}, frozenset("a"), b"\x00\xff", range(1, 9, 2), ()],
    "texts": ["1e4", "08", "1_0", "16:9", "no", "null", "", "a\N{NO-BREAK SPACE}b", "a\nb"],
    "numbers": [1e-7, 1e22, -0.0, float("inf"), 2**70, np.float32(0.1), np.int64(3), np.bool_(True)],
    "grid": np.arange(6, dtype=np.uint8).reshape(2, 3),
    "others": [Path("maps/a.txt"), datetime.date(2020, 1, 2), datetime.datetime(2020, 1, 2, 3), Mode.HARD, None],
}


def train(**env_settings):
    RECEIVED.clear()
    config = {"behaviors": {"Agent": small(max_steps=4)}, "env_settings": env_settings}
    return rltrain.train(config, f"gym:{__name__}:Recorder")


def test_python_values_reach_the_env_and_its_wrappers_in_every_command():
    run = train(env_kwargs=VALUES, wrappers=[{f"{__name__}:recording_wrapper": VALUES}])
    rltrain.evaluate(run, episodes=1)
    rltrain.train(resume=True, overrides={"behaviors.*.max_steps": 8})
    rltrain.evaluate(run, episodes=1)
    assert len(RECEIVED) >= 8
    assert set(map(repr, RECEIVED)) == {repr(VALUES)}
    assert yaml.safe_load((run / "configuration.yaml").read_bytes())["env_settings"]["env_kwargs"]["goal"]


@pytest.mark.parametrize(
    ("written", "expected"),
    [
        ("{0: 1, '1': 1, 0.5: 1, true: 1, null: 1, no: 1}", {0: 1, "1": 1, 0.5: 1, True: 1, None: 1, "no": 1}),
        ("[{-1: {2: a}}]", [{-1: {2: "a"}}]),
        ("[!!python/tuple [3, 4], {$tuple: [3, 4]}]", [(3, 4), (3, 4)]),
        ("[!!str 5, 16:9, '1e4', 1e4]", ["5", "16:9", "1e4", 1e4]),
    ],
)
def test_yaml_values_keep_their_types_when_stored(written, expected):
    config = load_config({}, [parse_override(f"env_settings.env_kwargs.x={written}")])
    Path("stored.yaml").write_text(to_yaml(config))
    for each in (config, load_config("stored.yaml")):
        assert repr(each.env_settings.env_kwargs) == repr({"x": expected})


def test_an_override_changes_one_item_and_no_type():
    given = {"env_settings": {"env_kwargs": {"x": [(3, 4), {0: 1, "1": 1}]}}}
    Path("stored.yaml").write_text(to_yaml(load_config(given)))
    changes = [parse_override(f"env_settings.env_kwargs.x.{path}=9") for path in ("0.1", "1.0", "1.1")]
    for source in (given, "stored.yaml"):
        assert load_config(source, changes).env_settings.env_kwargs == {"x": [(3, 9), {0: 9, "1": 9}]}


def test_an_env_that_changes_its_argument_affects_no_other_copy_and_no_later_command():
    run = train(env_kwargs={"coins": [1, 5]}, num_envs=2)
    assert rltrain.evaluate(run, episodes=4)["Agent"].mean == 5


@pytest.mark.parametrize("value", [len, collections.defaultdict(int), np.zeros(10**6)], ids=type)
def test_an_object_that_cannot_be_stored_is_asked_for_again(value):
    run = train(env_kwargs={"rule": value})
    with pytest.raises(rltrain.UserError, match=r"env_kwargs\.rule held a Python object.*overrides"):
        rltrain.evaluate(run, episodes=1)
    rltrain.evaluate(run, episodes=1, overrides={"env_settings.env_kwargs.rule": value})
    assert all(each["rule"] is value for each in RECEIVED)


@pytest.mark.parametrize("written", ["{$tuple: 3}", "{$set: [[1]]}", "{$numpy: [floot, 1]}", "{$tuple: [], a: 1}"])
def test_a_malformed_value_is_refused_by_name(written):
    with pytest.raises(rltrain.UserError, match=r"env_kwargs\.x: cannot read \$"):
        load_config({}, [parse_override(f"env_settings.env_kwargs.x={written}")])
