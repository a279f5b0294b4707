"""Reading a demo takes a small multiple of its size, and a long one comes out whole."""

import tracemalloc
from pathlib import Path

import numpy as np
import pytest

from rltrain import ActionSpec
from rltrain.demos import demo_file
from rltrain.demos.demonstrations import Recording
from rltrain_mocks import mock_spec, mock_steps

pytestmark = pytest.mark.slow

RECORDS = 10_000


@pytest.fixture(scope="module")
def recorded():
    spec = mock_spec(ActionSpec(2), [(8,)])
    steps = mock_steps(spec, RECORDS)
    continuous = np.random.default_rng(0).uniform(-1, 1, (RECORDS, 2)).astype(np.float32)
    recording = Recording("A", spec, steps, spec.actions.idle(steps.mask)._replace(continuous=continuous))
    return recording, demo_file.to_bytes(recording)


def test_reading_takes_at_most_three_times_the_size_of_the_file(recorded):
    _, data = recorded
    Path("a.demo").write_bytes(data)
    tracemalloc.start()
    try:
        demo_file.read(Path("a.demo"))
        _, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert peak < 3 * len(data)


def test_rows_and_actions_stay_paired_from_chunk_to_chunk(recorded):
    original, data = recorded
    Path("a.demo").write_bytes(data)
    read = demo_file.read(Path("a.demo"))
    np.testing.assert_array_equal(read.steps.observations[0], original.steps.observations[0])
    np.testing.assert_array_equal(read.steps.reward, original.steps.reward)
    np.testing.assert_array_equal(read.actions.continuous[:-1], original.actions.continuous[:-1])
