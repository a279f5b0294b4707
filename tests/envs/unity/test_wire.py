"""Decoding and encoding Unity's messages, with no player."""

import io
import random

import numpy as np
import pytest
from mlagents_envs.communicator_objects.unity_output_pb2 import UnityOutputProto
from mlagents_envs.communicator_objects.unity_rl_input_pb2 import UnityRLInputProto
from mlagents_envs.communicator_objects.unity_rl_output_pb2 import UnityRLOutputProto
from PIL import Image

from helpers import actions
from rltrain import EnvContext, EnvError, RltrainError
from rltrain.envs.unity import png
from rltrain.envs.unity.channels import Channels
from rltrain.envs.unity.connection import Exchange

PIXELS = np.arange(2 * 4 * 3, dtype=np.uint8).reshape(2, 4, 3) * 10  # [H, W, C]


def png_of(pixels):
    Image.fromarray(pixels).save(file := io.BytesIO(), "PNG")
    return file.getvalue()


def record(agent, sensor=None, **fields):
    return {"id": agent, "observations": [sensor or {"shape": [1], "float_data": {"data": [agent]}}], **fields}


def message(records, spec=None):
    spec = spec or {"action_spec": {"discrete_branch_sizes": [3]}}
    brains = [{"brain_name": name, **spec} for name, own in records.items() if own]
    infos = {name: UnityRLOutputProto.ListAgentInfoProto(value=own) for name, own in records.items()}
    return UnityOutputProto(rl_output={"agentInfos": infos}, rl_initialization_output={"brain_parameters": brains})


def replied(exchange, chosen):
    exchange.write(chosen, reply := UnityRLInputProto())
    return {name: [each.discrete_actions[0] for each in own.value] for name, own in reply.agent_actions.items()}


def test_endings_go_first_and_actions_return_in_the_order_of_the_records():
    exchange = Exchange({}, "3.0.0", "auto")
    first = [
        record(9),
        record(0, done=True, max_step_reached=True, reward=2),
        record(0, action_mask=[True, False, False]),
    ]
    steps = exchange.read(
        message({"A?team=0": first, "A?team=1": [record(5, done=True), record(4)], "Later?team=0": []})
    )
    assert list(steps) == ["A"]
    assert steps["A"].agent.tolist() == [0, 5, 9, 0, 4]
    assert steps["A"].status.tolist() == [2, 1, 0, 0, 0]
    assert steps["A"].team.tolist() == [0, 1, 0, 0, 1]
    assert steps["A"].reward.tolist() == [2, 0, 0, 0, 0]
    assert steps["A"].mask[:, 0].tolist() == [1, 1, 1, 0, 1]
    assert replied(exchange, {"A": actions(discrete=[0, 1, 2])}) == {"A?team=0": [0, 1], "A?team=1": [2]}


def test_a_decision_that_is_followed_by_its_ending_keeps_its_slot_and_its_reward():
    exchange = Exchange({}, "3.0.0", "auto")
    masked = [True, False, False]
    steps = exchange.read(
        message({"A?team=0": [record(1, reward=1, action_mask=masked), record(2), record(1, done=True, reward=2)]})
    )["A"]
    assert steps.agent.tolist() == [1, 2]
    assert steps.status.tolist() == [1, 0]
    assert steps.reward.tolist() == [3, 0]
    assert replied(exchange, {"A": actions(discrete=[2])}) == {"A?team=0": [1, 2]}


@pytest.mark.parametrize(("kind", "expected"), [(1, "2 continuous, branches []"), (0, "0 continuous, branches [2]")])
def test_deprecated_action_fields(kind, expected):
    specs = {}
    old = {"vector_action_size_deprecated": [2], "vector_action_space_type_deprecated": kind}
    Exchange(specs, "1.0.0", "auto").read(message({"A": [record(0)]}, old))
    assert str(specs["A"].actions) == expected


@pytest.mark.parametrize(
    ("version", "setting", "shape", "properties", "order"),
    [
        ("2.0.1", "auto", [2, 4, 3], [2, 2, 1], (0, 1, 2)),
        ("3.0.0-exp.1", "auto", [3, 2, 4], [1, 2, 2], (0, 1, 2)),
        ("4.0.0", "auto", [3, 2, 4], [1, 2, 2], (0, 1, 2)),
        ("4.0.1", "auto", [3, 2, 4], [1, 2, 2], (2, 0, 1)),
        ("4.0.0", "chw", [3, 2, 4], [1, 2, 2], (2, 0, 1)),
    ],
)
def test_images_come_out_channels_first_in_every_era(version, setting, shape, properties, order):
    sensor = {"shape": shape, "dimension_properties": properties}
    floats = sensor | {"float_data": {"data": PIXELS.transpose(order).ravel().tolist()}}
    for each in (floats, sensor | {"compression_type": 1, "compressed_data": png_of(PIXELS)}):
        steps = Exchange({}, version, setting).read(message({"A": [record(0, each)]}))["A"]
        np.testing.assert_array_equal(steps.observations[0][0], PIXELS.transpose(2, 0, 1))


def test_png_channels():
    planes = PIXELS.transpose(2, 0, 1)
    two = png_of(PIXELS) + png_of(PIXELS + 1)
    black = png_of(0 * PIXELS)
    np.testing.assert_array_equal(png.decode(png_of(PIXELS), (1, 2, 4), []), planes[1:2])  # the plain mean
    np.testing.assert_array_equal(png.decode(two, (4, 2, 4), []), [*planes, planes[0] + 1])
    np.testing.assert_array_equal(png.decode(two, (2, 2, 4), [0, 0, 0, 1, 1, 1]), [planes[1], planes[1] + 1])
    # A stack of two frames of four channels, whose empty first frame came as only one file.
    stacked = png.decode(black + two, (8, 2, 4), [0, 1, 2, 3, -1, -1, 4, 5, 6, 7, -1, -1])
    np.testing.assert_array_equal(stacked, [*np.zeros((4, 2, 4)), *planes, planes[0] + 1])


@pytest.mark.parametrize(
    ("bad", "words"),
    [
        (record(1, {"shape": [2], "float_data": {"data": [1, 2]}}), "came with 1 or 2 values"),
        (record(1, action_mask=[True]), "1 entries for 3 actions"),
        ({"id": 1}, "number of sensors"),
    ],
)
def test_agents_that_differ_are_explained(bad, words):
    with pytest.raises(EnvError, match=words):
        Exchange({}, "3.0.0", "auto").read(message({"A": [record(0), bad]}))


def test_damaged_steps_give_a_clear_error():
    from google.protobuf.message import DecodeError

    camera = {
        "shape": [2, 4, 3],
        "compression_type": 1,
        "compressed_data": png_of(PIXELS),
        "compressed_channel_mapping": [0, 1, 2],
    }
    records = {
        "A?team=0": [record(0, camera), record(1, camera, done=True)],
        "B?team=1": [record(2, action_mask=[False] * 3)],
    }
    whole = message(records).SerializeToString()
    rng = random.Random(0)
    refused = 0
    for _ in range(4000):
        data = bytearray(whole)
        for _ in range(rng.randint(1, 3)):
            data[rng.randrange(len(data))] = rng.choice([0, 1, 0x7F, 0xFF, rng.randrange(256)])
        try:
            steps = Exchange({}, "3.0.0", "auto").read(UnityOutputProto.FromString(bytes(data)))
        except (RltrainError, DecodeError):
            refused += 1
        else:
            assert sum(sensor.nbytes for each in steps.values() for sensor in each.observations) < 10**6
    assert 1000 < refused < 4000


def test_a_huge_declared_shape_is_refused_before_anything_is_allocated():
    huge = {"shape": [2**15, 2**15, 3], "compression_type": 1, "compressed_data": png_of(PIXELS)}
    with pytest.raises(EnvError, match="not supported"):
        Exchange({}, "3.0.0", "auto").read(message({"A": [record(0, huge)]}))


@pytest.mark.parametrize("length", [-20, 5])
def test_a_broken_side_channel_frame_cannot_hang(length):
    with pytest.raises(EnvError, match="side-channel"):
        Channels(EnvContext()).incoming(bytes(16) + length.to_bytes(4, "little", signed=True))
