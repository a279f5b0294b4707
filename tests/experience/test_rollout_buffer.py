"""The rollout buffer and its advantages, by hand and against the reference."""

import numpy as np
import pytest

from rltrain import Status
from rltrain.experience import links
from rltrain.experience.rollout import RolloutBuffer
from serial_steps import SEEDS, SPEC, Reference, feed, irregular, serials, tick


def test_gae_by_hand():
    # One episode of three steps that truly ends, with gamma 0.5 and lambda 0.5. Row 3 is the final observation.
    rewards = np.float32([[1], [2], [3], [0]])
    values = np.float32([[4], [2], [8], [100]])
    next_rows = np.array([1, 2, 3, -1])
    within = np.array([1, 2, -1, -1])
    ended = links.advantages(rewards, values, np.float32([[0.5], [0.5], [0], [0]]), 0.5, next_rows, within)
    # Surprises: 1 + 1 - 4 = -2, 2 + 4 - 2 = 4, 3 - 8 = -5. Each adds a quarter of the next advantage.
    assert ended[:3, 0].tolist() == [-2 + 2.75 / 4, 4 - 5 / 4, -5]
    timed_out = links.advantages(rewards, values, np.full((4, 1), 0.5), 0.5, next_rows, within)
    assert timed_out[:3, 0].tolist() == [-2 + 15.25 / 4, 4 + 45 / 4, 3 + 50 - 8]


@pytest.mark.parametrize("seed", SEEDS)
@pytest.mark.parametrize("horizon", [1, 5, 1000])
@pytest.mark.parametrize("cuts", [False, True])
def test_rollouts_and_advantages_match_the_reference(seed, horizon, cuts):
    buffer = RolloutBuffer(SPEC, 8, horizon=horizon)
    reference = Reference(horizon)
    updates = 0
    for lost, steps, decisions in irregular(seed):
        reference.add(lost, steps, cuts)
        if cuts:
            buffer.cut(lost)
        feed(buffer, lost, steps, decisions)
        assert buffer.finished_steps == sum(map(len, reference.segments))
        if buffer.finished_steps <= 30:
            continue
        expected = {}
        for segment in reference.segments:
            advantage = 0
            for serial, reward, following, status in reversed(segment):
                discount = 0.9 * (status != Status.TERMINATED)
                advantage = reward + discount * np.sin(following) - np.sin(serial) + discount * 0.8 * advantage
                expected[serial] = advantage
        rows = buffer.finished_rows()
        size = buffer.size
        discounts = 0.9 * ~buffer.ends_for_good(np.arange(buffer.size))[:, None]
        values = np.sin(buffer["obs_0"][:size])
        actual = links.advantages(
            buffer["reward"][:size, None], values, discounts, 0.8, buffer["next"][:size], buffer.segment_links()
        )
        assert dict(zip(serials(buffer, rows), actual[rows, 0], strict=True)) == pytest.approx(expected, abs=1e-4)
        assert (buffer["log_prob"][rows, 0] == serials(buffer, rows)).all()

        grid, real = buffer.sequences(rows, 3)
        chunks = [
            [each[0] for each in segment[i : i + 3]]
            for segment in reference.segments
            for i in range(0, len(segment), 3)
        ]
        found = [serials(buffer, each[keep]).tolist() for each, keep in zip(grid, real, strict=True)]
        assert sorted(found) == sorted(chunks)
        buffer.clear()
        reference.segments.clear()
        assert buffer.size == len(reference.last) + sum(map(len, reference.open.values()))
        updates += 1
    assert updates >= 2


@pytest.mark.parametrize("seed", SEEDS)
def test_cutting_now_hands_over_every_closed_step_once(seed):
    buffer = RolloutBuffer(SPEC, 8, horizon=4, unit="steps")
    reference = Reference(4)
    seen = []
    for index, (lost, steps, decisions) in enumerate(irregular(seed)):
        reference.add(lost, steps)
        feed(buffer, lost, steps, decisions)
        if index % 10 == 9:
            assert len(buffer.finished_rows()) == buffer.finished_steps
            seen += serials(buffer, buffer.finished_rows()).tolist()
            buffer.clear()
    assert sorted(seen) == sorted(reference.transitions)


def test_minibatches_drop_the_remainder_and_weigh_padding_zero():
    buffer = RolloutBuffer(SPEC, 16)
    for serial in range(8):
        buffer.add(*tick([serial], [0], [serial == 7], [0]))
    rows = buffer.finished_rows()
    rng = np.random.default_rng(0)
    assert [len(each) for each in buffer.minibatches(rows, 3, 1, rng)] == [3, 3]
    (batch,) = buffer.minibatches(rows, 10, 5, rng)
    assert float(batch.mean(batch.observations[0])) == pytest.approx(3)  # of 0 to 6, without the three padded rows
