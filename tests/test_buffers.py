"""The buffers, against references that follow one agent at a time. Each observation is a serial number."""

import io
import itertools
from collections import defaultdict
from pathlib import Path

import numpy as np
import pytest

from rltrain import Actions, GroupBuffer, Status, Steps, UserError
from rltrain.experience import links
from rltrain.experience.priorities import SumTree
from rltrain.experience.replay import ReplayBuffer
from rltrain.experience.rollout import RolloutBuffer
from rltrain.specs import Decisions
from rltrain_mocks import mock_spec

SPEC = mock_spec("continuous", [(1,)])
SEEDS = range(12)


def tick(serials, slots, status, reward, group=None):
    serials = np.float32(serials).reshape(-1, 1)
    count = len(slots)
    steps = Steps(np.int64(slots), [serials], np.ones((count, 0), bool), np.float32(reward), np.int8(status))
    steps.group = steps.group if group is None else np.int64(group)
    chosen = serials[steps.endings :].repeat(2, axis=1)
    return steps, Decisions(Actions(chosen, np.zeros((len(chosen), 0), int)), chosen, chosen, None)


def irregular(seed, ticks=150, slots=6):
    """Births, deaths, restarts within a tick, skipped ticks, and agents lost without an ending."""
    rng = np.random.default_rng(seed)
    alive = set()
    serials = itertools.count(1)
    pace = rng.uniform(0.1, 1, slots)
    for _ in range(ticks):
        lost = [slot for slot in sorted(alive) if rng.random() < 0.02]
        ending = [slot for slot in sorted(alive - set(lost)) if rng.random() < 0.1]
        deciding = [slot for slot in rng.permutation(slots).tolist() if rng.random() < pace[slot]]
        alive = (alive - set(lost) - set(ending)) | set(deciding)
        agents = ending + deciding
        status = [*rng.integers(1, 3, len(ending)), *[0] * len(deciding)]
        rows = tick([next(serials) for _ in agents], agents, status, rng.normal(size=len(agents)), np.int64(agents) % 3)
        yield np.int64(lost), *rows


class Reference:
    """Each transition is (serial, reward, next serial, status)."""

    def __init__(self, horizon):
        self.horizon = horizon
        self.last = {}
        self.open = defaultdict(list)
        self.segments = []
        self.transitions = {}

    def add(self, lost, steps, cuts=False):
        for slot in lost.tolist():
            if cuts and self.open[slot]:
                self.segments.append(self.open[slot])
            self.last.pop(slot, None)
            self.open.pop(slot, None)
        for slot, serial, reward, status in zip(
            steps.agent, steps.observations[0][:, 0], steps.reward, steps.status, strict=True
        ):
            if slot in self.last:
                transition = (self.last.pop(slot), reward, serial, status)
                self.transitions[transition[0]] = transition
                self.open[slot].append(transition)
                if status or len(self.open[slot]) == self.horizon:
                    self.segments.append(self.open.pop(slot))
            if not status:
                self.last[slot] = serial


def feed(buffer, lost, steps, decisions):
    buffer.forget(lost)
    return buffer.add(steps, decisions) if len(steps) else 0


def serials(buffer, rows):
    return buffer["obs_0"][rows, 0]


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
        discounts = 0.9 * ~buffer.is_true_end()[:, None]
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
        assert sorted(serials(buffer, each[keep]).tolist() for each, keep in zip(grid, real, strict=True)) == sorted(
            chunks
        )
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
        draws = draws + 1
        transitions, bootstrap = buffer.following(batch, 3)
        for place in np.flatnonzero(batch.weights) if batch.weights is not None else range(len(batch)):
            serial = serials(buffer, batch.rows[place])
            for row in (each[place] for each in transitions if each[place] >= 0):
                assert serials(buffer, row) == buffer["continuous"][row, 0] == serial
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


@pytest.mark.parametrize("seed", SEEDS)
def test_mates_and_their_rewards_match_the_reference(seed):
    buffer = GroupBuffer(SPEC, 8, 0, 5)
    latest = {}
    owed = defaultdict(float)
    mates = {}
    rewards = {}
    checked = 0
    for lost, steps, decisions in irregular(seed, slots=9):
        feed(buffer, lost, steps, decisions)
        for slot in lost.tolist():
            latest.pop(slot)
            owed.pop(slot, None)
        rows = list(zip(steps.agent, steps.observations[0][:, 0], steps.reward, steps.status, strict=True))
        ended = {slot: serial for slot, serial, _, status in rows if status}
        closing = [row for row in rows if row[0] in latest and (row[3] or row[0] not in ended)]
        for (slot, _, reward, _), other in itertools.product(closing, latest):
            owed[other] += reward * (other == slot or (slot % 3 > 0 and other % 3 == slot % 3))
        rewards |= {latest[slot]: owed.pop(slot) for slot, *_ in closing}
        as_it_was = latest | {slot: serial for slot, serial, *_ in closing}
        latest = {slot: each for slot, each in latest.items() if slot not in ended}
        latest |= {slot: serial for slot, serial, _, status in rows if not status}
        for slot, serial, _, status in rows:
            members = (as_it_was if status else latest).items()
            mates[serial] = sorted(each for other, each in members if other != slot and other % 3 == slot % 3 > 0)

        if buffer.finished_steps > 30:
            assert len(buffer.finished_rows()) == buffer.finished_steps
            for row in buffer.finished_rows():
                assert buffer["reward"][row] == pytest.approx(rewards[serials(buffer, row)], abs=1e-4)
                for each in (row, buffer["next"][row]):
                    linked = buffer["mates"][each]
                    assert sorted(serials(buffer, linked[linked >= 0])) == mates[serials(buffer, each)]
                checked += 1
            buffer.clear()
    assert checked > 60


def test_a_slow_mates_reward_is_credited_once_and_only_the_whole_groups_end_is_final():
    buffer = GroupBuffer(SPEC, 16, 0, 100)
    buffer.add(*tick([0, 1], [0, 1], [0, 0], [0, 0], [1, 1]))
    buffer.add(*tick([2, 3], [0, 1], [0, 0], [0, 1], [1, 1]))  # the slow mate earns 1, then stays silent
    for serial in (4, 5):
        buffer.add(*tick([serial], [0], [0], [0], [1]))
    buffer.add(*tick([6], [0], [Status.TERMINATED], [0], [1]))
    buffer.add(*tick([7], [1], [Status.TERMINATED], [0], [1]))
    assert buffer["reward"][[0, 2, 4, 5]].tolist() == [1, 0, 0, 0]
    assert buffer.is_true_end()[[5, 3]].tolist() == [False, True]
