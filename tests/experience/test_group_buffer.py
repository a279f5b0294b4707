"""Who a step's group mates are, and what their rewards add to it."""

import itertools
from collections import defaultdict

import pytest

from rltrain import GroupBuffer, Status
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
    assert buffer.is_true_end()[[5, 3]].tolist() == [False, True]
