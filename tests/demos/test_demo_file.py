"""Reading and writing `.demo` files: ours, Unity's, and damaged ones."""

import json
import random
from pathlib import Path

import attrs
import numpy as np
import pytest
from pytest import approx

from by_hand import LINE
from helpers import small, write_config
from recordings import recording, write
from rltrain import ActionSpec, Batch, ObservationSpec, UserError
from rltrain.algorithms.base.factory import TrainerFactory
from rltrain.config.loading import load_config
from rltrain.demos import demo_file
from rltrain.demos.demonstrations import Demonstrations
from rltrain.demos.sources import read_recordings
from rltrain_mocks import mock_spec


def test_a_record_holds_the_previous_action_and_is_paired_with_the_next():
    recorded = recording()
    data = demo_file.to_bytes(recorded)
    pairs = demo_file.Messages(data).records()
    assert [each.action_info.continuous_actions[0] for each in pairs] == approx([0, 0.1, 0.2, 0, 0.4])

    write("demos/a.demo", recorded)
    write("demos/b.demo", recorded)
    shown = Demonstrations(read_recordings("demos"), LINE)
    assert shown.transitions.tolist() == [0, 1, 3, 5, 6, 8]  # none across an ending, or from file to file
    batch = Batch(shown, shown.transitions[:3])
    assert batch.env_action.continuous[:, 0].tolist() == approx([0.1, 0.2, 0.4])
    assert batch.reward.tolist() == approx(recorded.steps.reward[[1, 2, 4]])
    assert batch.terminated.tolist() == [0, 1, 0]
    assert shown["age"][:7].tolist() == [0, 1, 2, 0, 1, 0, 1]


def test_every_kind_of_sensor_survives_a_demo():
    spec = mock_spec(
        "hybrid",
        ["vector", "goal", "entities", "image", "float_image", ObservationSpec((4, 5, 6), dtype="uint8"), (0,)],
    )
    original = recording(spec)
    (read,) = read_recordings(write("a.demo", original))
    assert read.spec == spec
    for ours, theirs in zip(
        [*read.steps.observations, read.steps.mask], [*original.steps.observations, original.steps.mask], strict=True
    ):
        np.testing.assert_array_equal(ours, theirs)


@pytest.mark.parametrize(
    ("damage", "words"),
    [(lambda data: data[:-40], "is cut off"), (lambda data: bytes(33) + data[33:-40], "never closed")],
)
def test_an_unfinished_demo_gives_its_whole_records(caplog, damage, words):
    Path("a.demo").write_bytes(damage(demo_file.to_bytes(recording())))
    assert len(read_recordings("a.demo")[0].steps) == 4
    assert words in caplog.text


@pytest.mark.slow
def test_a_damaged_demo_gives_a_clear_error_or_sane_data():
    whole = demo_file.to_bytes(recording(mock_spec("hybrid", ["vector", ObservationSpec((3, 2, 2), dtype="uint8")])))
    rng = random.Random(0)
    refused = 0
    for _ in range(1500):
        data = bytearray(whole[: rng.choice([len(whole), len(whole), rng.randrange(1, len(whole))])])
        for _ in range(rng.randint(1, 4)):
            place = rng.randrange(len(data))
            data[place : place + rng.randint(0, 2)] = rng.choice([b"\xff\xff\xff\xff\x07", b"\0", rng.randbytes(1)])
        Path("a.demo").write_bytes(data)
        try:
            recordings = read_recordings("a.demo")
        except UserError:
            refused += 1
        else:
            assert Demonstrations(recordings, recordings[0].spec).size <= 5
    assert 100 < refused < 1500


@pytest.mark.parametrize(
    ("name", "steps", "shapes"),
    [
        ("Expert3DBall", 549, [[8]]),
        ("ExpertBasic", 73, [[20]]),
        ("ExpertPyramid", 1751, [[56], [56], [56], [4]]),
        ("ExpertFood_hybrid", 4000, [[49], [4]]),
        ("testdcvis_png", 38, [[3, 84, 84], [0]]),
    ],
)
def test_real_demos(samples, cli, name, steps, shapes):
    facts = json.loads(cli("inspect", samples / f"demos/{name}.demo", "--json").out)
    assert facts["steps"] == steps
    assert facts["observations"] == shapes


def test_real_demos_are_paired_correctly(samples):
    (food,) = read_recordings(str(samples / "demos/ExpertFood_hybrid.demo"))
    assert food.actions.continuous[998].tolist() == approx([1, 1, -0.429], abs=1e-3)  # stored in the terminal record
    assert food.actions.continuous[1000].any()  # where the file has an episode's zero action
    assert food.steps.reward.sum() == approx(49)
    (ball,) = read_recordings(str(samples / "demos/Expert3DBall.demo"))  # converted by Unity, so not shifted
    assert ball.actions.continuous[0].tolist() == approx([-0.06, -0.12], abs=0.01)


@pytest.mark.parametrize("name", ["Expert3DBall_2018_format", "ExpertGrid_old_visual_format"])
def test_the_2018_layout_is_refused_by_name(samples, cli, name):
    code, _, err = cli("inspect", samples / f"demos/{name}.demo")
    assert code == 2
    assert "(2018)" in err


def test_a_demo_of_another_agent_is_shown_sensor_by_sensor(cli):
    config = write_config(
        behavioral_cloning={"demo_path": write("a.demo", recording(mock_spec("discrete", ["vector", (9,)])))}
    )
    code, _, err = cli(config, "--env", "toy:discrete")
    (difference,) = [line.split() for line in err.splitlines() if "differs" in line]
    assert code == 2
    assert difference[:6] == ["sensor", "1", "vector", "[9]", "vector", "[1]"]


def rewritten(recorded, change):
    """A demo of these records, each passed through `change`, as Unity could have written it."""
    messages = demo_file.Messages(demo_file.to_bytes(recorded))
    records = list(messages.records())
    for message in [messages.brain, *records]:
        change(message)
    Path("a.demo").write_bytes(demo_file.pack(messages.meta, messages.brain, records))
    return "a.demo"


@pytest.mark.parametrize("branches", [(9,), (9, 9)])
def test_a_demo_of_an_actuator_component_is_read_though_its_spec_is_missing(branches):
    spec = mock_spec(ActionSpec(0, branches))
    path = rewritten(recording(spec), lambda each: hasattr(each, "action_spec") and each.ClearField("action_spec"))
    (read,) = read_recordings(path)
    assert read.suits(spec)
    assert (read.spec == spec) == (len(branches) == 1)


def test_float_images_in_a_demo_are_read_by_the_connected_players_version():
    recorded = recording(mock_spec(ActionSpec(1), ["float_image"]))

    def channels_first(message):
        for sensor in message.agent_info.observations if hasattr(message, "agent_info") else ():
            sensor.float_data.data[:] = np.reshape(sensor.float_data.data, (20, 20, 3)).transpose(2, 0, 1).ravel()
            sensor.shape[:] = [3, 20, 20]
            sensor.dimension_properties[:] = [1, 2, 2]

    config = load_config(
        {"default_settings": small(behavioral_cloning={"demo_path": rewritten(recorded, channels_first)})}
    )
    trainer = TrainerFactory(config, seed=0).build("Toy", attrs.evolve(recorded.spec, unity_version="4.0.3"))
    np.testing.assert_array_equal(trainer.demonstrations["a.demo"]["obs_0"], recorded.steps.observations[0])
