"""Joined blocks of several workers fill a buffer as their ticks would, one by one."""

import copy
import itertools
import pickle

import numpy as np
import pytest

from rltrain import Actions, ObservationSpec
from rltrain.experience.groups import GroupBuffer
from rltrain.experience.replay import ReplayBuffer
from rltrain.experience.rollout import RolloutBuffer
from rltrain.play.episodes import EpisodeTracker
from rltrain.play.messages import ActingPolicy, Block, Rollout
from rltrain.specs import Decisions
from rltrain.workers.joining import Shard, join, merge_workers
from rltrain_mocks import mock_spec, mock_steps

SPEC = mock_spec("hybrid", [(1,), ObservationSpec((1, 2, 2), dtype="uint8")])
MEMORY = 2
SLOTS = 5
BUFFERS = {
    "segments": lambda: RolloutBuffer(SPEC, 16, MEMORY, 4, "segments"),
    "steps": lambda: RolloutBuffer(SPEC, 16, MEMORY, 4, "steps"),
    "groups": lambda: GroupBuffer(SPEC, 16, MEMORY, 4),
    "replay": lambda: ReplayBuffer(SPEC, 4000, MEMORY, 2),
}


def played(worker, rng):
    """Births, deaths, restarts within a tick, lost agents and empty ticks. The first sensor is a serial number."""
    alive = np.zeros(SLOTS, bool)
    serial = 10_000 * worker
    version = 0
    while True:
        lost = np.flatnonzero(alive & (rng.random(SLOTS) < 0.05))
        alive[lost] = False
        ending = np.flatnonzero(alive & (rng.random(SLOTS) < 0.15))
        deciding = rng.permutation(np.flatnonzero(rng.random(SLOTS) < 0.5))
        alive[ending] = False
        alive[deciding] = True
        version += rng.random() < 0.05
        block = Block("Toy", task_version=version, opponent_teams=np.ones(rng.integers(3), int))
        if len(lost):
            setattr(block, rng.choice(["dropped", "skipped"]), lost)
        if count := len(ending) + len(deciding):
            steps = block.steps = mock_steps(SPEC, count, rng=rng)
            steps.agent = np.append(ending, deciding)
            steps.status = np.int8([*rng.integers(1, 3, len(ending)), *[0] * len(deciding)])
            steps.group = (steps.agent % 3 > 0) * (steps.agent % 3 + 10 * worker)
            steps.reward = np.float32(rng.normal(size=count))
            steps.group_reward = np.float32(rng.normal(size=count))
            steps.observations[0] = np.float32(serial + np.arange(count))[:, None]
            if len(ending) and rng.random() < 0.5:
                steps.measures = np.array([{"serial": serial}] * len(ending) + [None] * len(deciding))
            serial += count
        if len(deciding):
            block.decisions = random_decisions(len(deciding), rng)
        yield block


def with_opponents(worker, rng):
    """As `played`, with a second team in the slots above the first team's."""
    for block, theirs in zip(played(worker, rng), played(worker + 100, rng), strict=True):
        if theirs.steps:
            theirs.steps.agent += SLOTS
            theirs.steps.measures = None  # only the learners' episodes are scored
            block.opponents = Block("Toy", theirs.steps, theirs.decisions)
        yield block


def random_decisions(count, rng):
    def floats(width):
        return np.float32(rng.normal(size=(count, width)))

    continuous = SPEC.actions.continuous
    branches = len(SPEC.actions.branches)
    action = Actions(floats(continuous), rng.integers(2, size=(count, branches)))
    return Decisions(action, floats(continuous), floats(continuous + branches), floats(MEMORY))


def outcome(buffer, blocks):
    """Every row by its serial number, with serial numbers for links; and all that the run counts."""
    tracker = EpisodeTracker()
    finished = 0
    episodes = []
    for block in blocks:
        for slots in (block.dropped, block.skipped):
            if slots is not None:
                finished += buffer.cut(slots)
                buffer.forget(slots)
        if block.steps:
            finished += buffer.add(block.steps, block.decisions)
        if ended := tracker.add_block(block):
            episodes += zip(ended.total.tolist(), ended.length.tolist(), map(str, ended.measures), strict=True)
    serials = np.append(buffer["obs_0"][: buffer.size, 0], -1)
    order = np.argsort(serials[:-1])
    columns = {name: column[order] for name, column in buffer.columns.items()}
    for name in {"next", "mates"} & columns.keys():
        columns[name] = np.sort(serials[columns[name]].reshape(len(order), -1))
    opponents = sum(len(block.opponent_teams) for block in blocks if block.opponent_teams is not None)
    return columns | {"finished": finished, "episodes": sorted(episodes), "opponents": opponents}


@pytest.mark.parametrize("seed", range(6))
@pytest.mark.parametrize("kind", BUFFERS)
def test_joined_blocks_give_the_rows_links_and_episodes_of_single_ticks(kind, seed):
    rng = np.random.default_rng(seed)
    count = int(rng.integers(2, 7))
    workers = [played(index, rng) for index in range(count)]
    policies = {"Toy": ActingPolicy(None, backlog=int(rng.choice([100, 10_000])))}
    single = []
    joined = []
    for _ in range(8):
        answers = {index: [next(each) for _ in range(rng.integers(8))] for index, each in enumerate(workers)}
        shipped = pickle.loads(pickle.dumps({index: join(blocks) for index, blocks in answers.items()}))
        joined += merge_workers(shipped, count, policies)
        for index, blocks in copy.deepcopy(answers).items():
            single += Shard(index, count).adopt(Rollout(blocks)).blocks
    assert len(joined) < len(single)
    assert sum(block.ticks for block in joined) == len(single)
    np.testing.assert_equal(outcome(BUFFERS[kind](), joined), outcome(BUFFERS[kind](), single))


@pytest.mark.parametrize("seed", range(3))
def test_the_opponents_steps_are_joined_like_the_learners(seed):
    rng = np.random.default_rng(seed)
    answers = {index: list(itertools.islice(with_opponents(index, rng), 20)) for index in range(3)}
    shipped = {index: join(blocks) for index, blocks in answers.items()}
    assert max(each.slots for each in shipped[0]) == 2 * SLOTS
    joined = [block.opponents for block in merge_workers(shipped, 3, {"Toy": ActingPolicy(None)}) if block.opponents]
    single = []
    for index, blocks in answers.items():
        single += Shard(index, 3).adopt(Rollout([block.opponents for block in blocks if block.opponents])).blocks
    np.testing.assert_equal(outcome(BUFFERS["replay"](), joined), outcome(BUFFERS["replay"](), single))


def test_a_joined_tick_is_small_beside_the_backlog_and_tells_the_mean_age_of_its_policies():
    shipped = {index: join([Block("Toy", mock_steps(SPEC, 4), updates=index)]) for index in range(6)}
    blocks = merge_workers(shipped, 6, {"Toy": ActingPolicy(None, backlog=64)})
    assert [len(block.steps) for block in blocks] == [8, 8, 8]
    assert [block.updates for block in blocks] == [0.5, 2.5, 4.5]
