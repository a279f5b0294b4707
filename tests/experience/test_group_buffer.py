"""Who a step's group mates are, and what their rewards add to it."""

import itertools
from collections import defaultdict
from pathlib import Path

import numpy as np
import pytest

from rltrain import Batch, GroupBuffer, Status
from rltrain.experience.groups import GroupReplayBuffer
from serial_steps import SEEDS, SPEC, feed, irregular, serials, tick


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
    assert buffer.ends_for_good(np.array([5, 3])).tolist() == [False, True]


def linked_serials(buffer):
    """For each stored step: its reward, whether it ends for good, and its mates."""
    rows = np.flatnonzero(buffer["next"][: buffer.size] >= 0)
    mates = [sorted(serials(buffer, each[each >= 0])) for each in buffer.mates_of(rows)]
    steps = zip(buffer["reward"][rows].round(4), buffer.ends_for_good(rows), mates, strict=True)
    return dict(zip(serials(buffer, rows), steps, strict=True))


@pytest.mark.parametrize("seed", SEEDS)
@pytest.mark.parametrize("capacity", [2000, 150])
def test_replay_links_the_same_mates_as_the_rollout_buffer_also_after_saving(seed, capacity):
    rollout, replay, loaded = GroupBuffer(SPEC, 8, 0, 1000), *(GroupReplayBuffer(SPEC, capacity, 0, 1, 0) for _ in "ab")
    for lost, steps, decisions in irregular(seed, slots=9):
        feed(rollout, lost, steps, decisions)
        feed(replay, lost, steps, decisions)
    with Path("replay.npz").open("wb") as file:
        replay.save(file)
    loaded.load(Path("replay.npz"))
    found, expected, stored = linked_serials(replay), linked_serials(rollout), serials(replay, slice(replay.size))
    assert linked_serials(loaded) == found
    assert sum(bool(mates) for *_, mates in found.values()) > 20
    for serial, (reward, ends, mates) in found.items():
        assert mates == [each for each in expected[serial][2] if each in stored]
        if set(expected[serial][2]) <= set(stored):
            assert (reward, ends) == expected[serial][:2]


def test_groups_that_appear_late_are_linked_and_a_member_that_has_left_has_no_share():
    buffer = GroupReplayBuffer(SPEC, 16, 0, 1, 0)
    buffer.add(*tick([0, 1, 2], [0, 1, 2], [0, 0, 0], [0, 0, 0]))
    buffer.add(*tick([3, 4, 5], [0, 1, 2], [0, 0, 0], [0, 0, 0], [1, 1, 1]))
    buffer.add(*tick([6, 7, 8], [0, 1, 2], [Status.TERMINATED, 0, 0], [0, 0, 0], [1, 1, 1]))
    batch = Batch(buffer, np.array([0, 3, 6]))
    buffer.add_members(batch)
    members = batch.members.observations[0].view(3, 3)
    shares = [
        {int(serial): float(share) for serial, share in zip(*each, strict=True) if share}
        for each in zip(members, batch["shares"], strict=True)
    ]
    assert shares == [{0: 1}, pytest.approx({3: 1 / 3, 4: 1 / 3, 5: 1 / 3}), {7: 0.5, 8: 0.5}]
