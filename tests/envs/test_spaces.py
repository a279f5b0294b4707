import json

import cattrs
import numpy as np
import pytest
from gymnasium import spaces
from gymnasium.vector import utils

from rltrain import BehaviorSpec, UserError
from rltrain.envs.codec import ActionCodec, ObservationCodec, behavior_spec
from rltrain.envs.spaces import from_json, to_json

POSITION = spaces.Box(-1, 1, (2,))
WITH_TEXT = spaces.Dict(
    mission=spaces.Text(9), pair=spaces.Tuple([spaces.Sequence(POSITION), spaces.Discrete(3)]), position=POSITION
)


def test_parts_that_no_network_can_read_are_left_out():
    spec = behavior_spec(ObservationCodec(WITH_TEXT), ActionCodec(spaces.Discrete(2)))
    assert [sensor.name for sensor in spec.observations] == ["pair.1", "position"]
    assert spec.spaces.unusable == ("mission", "pair.0")
    assert cattrs.structure(cattrs.unstructure(spec), BehaviorSpec).spaces == spec.spaces


def test_what_is_left_can_be_batched_in_shared_memory():
    codec = ObservationCodec(WITH_TEXT)
    observation = {"mission": "go", "pair": ((), 2), "position": [0.5, 1]}
    memory = utils.create_shared_memory(codec.space, 1)
    utils.write_to_shared_memory(codec.space, 0, codec.checked_copy(observation), memory)
    choice, position = ObservationCodec(codec.space).from_batch(utils.read_from_shared_memory(codec.space, memory), 1)
    assert choice.tolist() == [[0, 0, 1]]
    assert position.tolist() == [[0.5, 1]]


@pytest.mark.parametrize("codec", [ObservationCodec, ActionCodec])
def test_a_space_with_nothing_usable_is_refused(codec):
    with pytest.raises(UserError, match=r"Text.* is not supported"):
        codec(spaces.Dict(mission=spaces.Text(9)))


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(
    "space",
    [
        spaces.Box(0, 255, (84, 84, 3), np.uint8),
        spaces.Box(np.float32([[-np.inf, 0.1]]), np.float32([[0.3, np.inf]])),
        spaces.Box(-np.inf, np.inf, (), np.float64),
        spaces.Box(-np.inf, 7, (2,), np.int32),
        spaces.Box(0, 2**63 - 1, (1,), np.int64),
        spaces.Box(0, 1, (2,), bool),
        spaces.Box(0, 1, (0,)),
        spaces.Discrete(3, start=-1),
        spaces.MultiDiscrete([[2, 3]], np.int32, start=[[1, -1]]),
        spaces.MultiBinary(3),
        spaces.MultiBinary([2, 2]),
        spaces.Dict([("z", POSITION), (1, spaces.Tuple([POSITION])), ((0, 1), POSITION)]),
        ObservationCodec(WITH_TEXT).space,
    ],
    ids=lambda space: type(space).__name__,
)
def test_a_space_comes_back_from_standard_json(space):
    text = to_json(space)
    json.loads(text, parse_constant=pytest.fail)
    assert len(text) < 500
    assert from_json(text) == space
    assert repr(from_json(text)) == repr(space)
    assert to_json(from_json(text)) == text
