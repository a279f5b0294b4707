"""A GridSensor with one tag fills only the red of its PNG files, and stands for 1.0 in the game."""

import io
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
from mlagents_envs import base_env, rpc_utils
from mlagents_envs.communicator_objects.agent_info_pb2 import AgentInfoProto
from mlagents_envs.communicator_objects.brain_parameters_pb2 import BrainParametersProto
from PIL import Image

from rltrain import EnvContext, ObservationSpec
from rltrain.demos import demo_file
from rltrain.demos.demonstrations import Recording
from rltrain.envs.unity import decoding
from rltrain.envs.unity.base_env import BaseEnvAdapter

BRAIN = BrainParametersProto(brain_name="A?team=0", action_spec={"discrete_branch_sizes": [2]})
FRAMES = np.uint8([[[255, 0, 0], [0, 255, 0]], [[0, 0, 255], [255, 0, 0]]])  # [frames, H, W]
GRIDS = [("Grid-OneHot", 1), ("StackingSensor_size2_Grid-OneHot", 2), ("Match3 Sensor (cells)", 1)]


def record(name, frames):
    """As package 2.x sends it."""
    file = io.BytesIO()
    for red in FRAMES[:frames]:
        Image.fromarray(np.stack([red, 0 * red, 0 * red], axis=-1)).save(file, "PNG")
    sensor = {
        "name": name,
        "shape": [2, 3, frames],
        "dimension_properties": [2, 2, 1],
        "compression_type": 1,
        "compressed_data": file.getvalue(),
        "compressed_channel_mapping": [0, 0, 0, 1, 1, 1] if frames == 2 else [],
    }
    return AgentInfoProto(observations=[sensor])


def decoded(sent):
    decoder = decoding.Decoder(BRAIN, sent, "2.0.1", "auto")
    return decoder.spec, decoder.steps([sent, sent])


@pytest.mark.parametrize(("name", "frames"), GRIDS)
def test_a_live_grid_has_the_value_that_the_game_gives_the_model(name, frames):
    _, steps = decoded(record(name, frames))
    np.testing.assert_array_equal(steps.observations[0][0], FRAMES[:frames])


def test_a_gray_camera_is_still_the_mean_of_its_colors():
    _, steps = decoded(record("Camera", 1))
    np.testing.assert_array_equal(steps.observations[0][0], FRAMES[:1] // 3)


@pytest.mark.parametrize(("name", "frames"), GRIDS)
def test_a_written_demo_holds_a_third_as_mlagents_expects_and_is_read_whole(name, frames):
    spec, steps = decoded(record(name, frames))
    data = demo_file.to_bytes(Recording("A", spec, steps, spec.actions.idle(steps.mask)))
    stored = np.asarray(Image.open(io.BytesIO(data[data.index(b"\x89PNG") :])))
    np.testing.assert_array_equal(stored[..., 0], FRAMES[0] // 3)
    Path("a.demo").write_bytes(data)
    np.testing.assert_array_equal(demo_file.read(Path("a.demo")).steps.observations[0][0], FRAMES[:frames])


@pytest.mark.parametrize(("name", "frames"), GRIDS)
def test_a_grid_that_mlagents_envs_has_decoded_is_put_right(name, frames):
    sent = record(name, frames)
    theirs = rpc_utils.behavior_spec_from_proto(BRAIN, sent)
    image = rpc_utils.process_pixels(
        sent.observations[0].compressed_data, frames, list(sent.observations[0].compressed_channel_mapping)
    )
    zero = np.zeros(1)
    steps = base_env.DecisionSteps([image[None]], zero, zero, None, zero, zero), base_env.TerminalSteps.empty(theirs)
    env = SimpleNamespace(reset=lambda: None, behavior_specs={"A?team=0": theirs}, get_steps=lambda name: steps)
    seen = BaseEnvAdapter(env, EnvContext()).reset().steps["A"].observations[0][0]
    np.testing.assert_array_equal(seen, FRAMES[:frames] / 255)


@pytest.mark.parametrize(
    ("name", "channels", "dtype", "expected"),
    [
        ("Grid-OneHot", 1, "uint8", True),
        ("StackingSensor_size3_Grid-OneHot", 3, "uint8", True),
        ("Grid-OneHot", 1, "float32", False),
        ("Grid-OneHot", 3, "uint8", False),
        ("StackingSensor_size2_Grid-OneHot", 4, "uint8", False),
        ("StackingSensor_size2_Camera", 2, "uint8", False),
    ],
)
def test_which_sensors_are_one_tag_grids(name, channels, dtype, expected):
    assert decoding.is_one_tag_grid(ObservationSpec((channels, 5, 5), name, dtype)) is expected
