"""The replay buffer and its priorities, by hand and against the reference."""

import io
from pathlib import Path

import numpy as np
import pytest

from rltrain import UserError
from rltrain.experience.priorities import SumTree
from rltrain.experience.replay import ReplayBuffer
from rltrain_mocks import mock_spec
from serial_steps import SEEDS, SPEC, Reference, feed, irregular, serials, tick


@pytest.mark.parametrize("seed", SEEDS)
@pytest.mark.parametrize(("length", "exponent"), [(1, 0), (4, 0), (4, 0.6)])
def test_replay_only_ever_gives_real_transitions(seed, length, exponent):
    buffer = ReplayBuffer(SPEC, 23, 2 * (length > 1), length, exponent)
    reference = Reference(10**9)
    rng = np.random.default_rng(seed)
    draws = 0
    for index, (lost, steps, decisions) in enumerate(irregular(seed)):
        reference.add(lost, steps)
        feed(buffer, lost, steps, decisions)
        assert buffer.starts == buffer._is_start(np.arange(buffer.size)).sum()
        if not buffer.starts or index % 5:
            continue
        batch = buffer.sample(8, rng)
        draws += 1
        transitions, bootstrap = buffer.following(batch, 3)
        for place in np.flatnonzero(batch.weights) if batch.weights is not None else range(len(batch)):
            serial = serials(buffer, batch.rows[place])
            for row in (each[place] for each in transitions if each[place] >= 0):
                assert serials(buffer, row) == serial
                assert buffer["continuous"][row, 0] == serial
                _, reward, serial, status = reference.transitions[serial]
                assert buffer["reward"][row] == reward
                assert buffer["status"][row] == status
            assert serials(buffer, bootstrap.rows[place]) == serial
            if length > 1:
                history = bootstrap.related["history"].rows.reshape(-1, bootstrap.related["history"].length)
                assert history[place // length, bootstrap["place_in_history"][place]] == bootstrap.rows[place]
        assert (buffer["age"][batch.rows[::length]] % length == 0).all()
    assert draws > 10


@pytest.mark.parametrize("capacity", [15, 40, 100])
def test_saved_replay_loads_into_any_size(capacity):
    buffer = ReplayBuffer(SPEC, 40)
    loaded = ReplayBuffer(SPEC, capacity)
    for serial in range(55):
        buffer.add(*tick([serial], [0], [0], [serial]))
    buffer.save(file := io.BytesIO())
    Path("replay.npz").write_bytes(file.getvalue())
    loaded.load(Path("replay.npz"))
    batch = loaded.sample(2000, np.random.default_rng(0))
    assert set(serials(loaded, batch.rows)) == set(range(55 - min(capacity, 40), 54))
    assert (batch.next.observations[0][:, 0] == batch.reward).all()
    assert (batch.reward == batch.observations[0][:, 0] + 1).all()


def test_replay_keeps_images_once_as_bytes_and_refuses_what_cannot_fit():
    camera = mock_spec("discrete", ["image"])
    assert 3 * 20 * 20 < ReplayBuffer(camera, 10).row_bytes < 3 * 20 * 20 + 64
    with pytest.raises(UserError, match="Lower buffer_size"):
        ReplayBuffer(camera, 10**12)


def test_priorities_by_hand():
    tree = SumTree(2000)
    tree[np.array([3, 40, 1999])] = [1, 2, 5]
    assert tree.find(np.array([0, 0.124, 0.126, 0.374, 0.376, 0.999999])).tolist() == [3, 3, 40, 40, 1999, 1999]

    buffer = ReplayBuffer(SPEC, 10, priority_exponent=0.5)
    for serial in range(3):
        buffer.add(*tick([serial], [0], [0], [0]))
    buffer.set_priorities(buffer.batch(np.array([[0], [1]])), np.array([-1.0, 9.0]))
    batch = buffer.sample(8, np.random.default_rng(0), correction=1)
    assert batch.rows.tolist() == [0, 0, 1, 1, 1, 1, 1, 1]  # 1 to 3, the square roots of the errors
    assert batch.weights == pytest.approx([1, 1, *[1 / 3] * 6], abs=1e-5)


@pytest.mark.parametrize("ticks", [60, 170])
def test_a_recent_window_draws_only_its_rows_and_favors_the_newest(ticks):
    buffer = ReplayBuffer(SPEC, 100)
    for serial in range(ticks):
        buffer.add(*tick([serial], [0], [0], [0]))
    buffer.recent_window = 21
    drawn = serials(buffer, buffer.sample(4000, np.random.default_rng(0)).rows)
    assert (drawn.min(), drawn.max()) == (ticks - 21, ticks - 2)  # the newest row is still pending
    assert (drawn == ticks - 2).sum() > 5 * (drawn == ticks - 21).sum()
