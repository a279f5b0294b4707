"""The sizes, rules and goals of the scenes with groups."""

import random
import statistics
from types import SimpleNamespace

import numpy as np
import pytest

from rltrain_mocks.player.crews import CREW_SCENES, escape, haul, soccer
from rltrain_mocks.player.main import parse


def floor(name, *words):
    agents = []
    world = SimpleNamespace(rng=random.Random(0), decisions=0, agents=agents, add=agents.append, lines=[], ended=[])
    world.log = world.lines.append
    world.report_done = lambda member, timed_out: world.ended.append((member.index, member.group_reward))
    return CREW_SCENES[name](world, parse(["--scene", name, *map(str, words)]))


def mean_return(scene, player):
    for _ in range(scene.max_decisions):
        for member in scene.academy.agents:
            member.on_action([], player(member))
        scene.after_actions()
    return statistics.fmean(float(line.split()[2]) for line in scene.academy.lines)


def scripted(member):
    return member.floor.scripted_action(member.area, member.index)


def at_random(member):
    return [member.rng.randrange(size) for size in member.branches]


@pytest.mark.parametrize(
    ("name", "agents", "groups", "sizes"),
    [("soccer", 32, 16, [264, 72]), ("haul", 12, 4, [72]), ("escape", 36, 12, [360, 1])],
)
def test_sizes(name, agents, groups, sizes):
    members = floor(name).academy.agents
    assert (len(members), len({each.group for each in members})) == (agents, groups)
    assert [len(sensor.values) for sensor in members[0].observe()] == sizes


@pytest.mark.parametrize("name", ["haul", "escape"])
def test_a_scripted_group_clears_the_goal_and_a_random_one_is_far_below(name):
    goal = CREW_SCENES[name].goal
    assert mean_return(floor(name), scripted) > goal
    assert mean_return(floor(name), at_random) < goal / 2


def test_the_scripted_team_beats_a_random_one():
    assert mean_return(floor("soccer", "--scripted-opponents", "--agents", 2), at_random) < -0.7


def test_a_goal_pays_one_team_and_costs_the_other():
    scene = floor("soccer", "--agents", 1)
    scene.positions[0, soccer.BALL], scene.velocities[0, soccer.BALL] = -11, -1
    scene.after_actions()
    assert scene.academy.ended == [(0, -1), (1, -1), (2, 1), (3, 1)]


@pytest.mark.parametrize(("pushers", "moves"), [(1, False), (2, True)])
def test_a_block_needs_two_agents(pushers, moves):
    scene = floor("haul", "--agents", 1)
    scene.positions[0] = -2 + 0.5j, -2 - 0.5j, -6, 0, 5j
    scene.headings[0] = 0
    for index in range(pushers):
        scene.steer(0, index, [1])
    for _ in range(3):
        scene.after_actions()
    assert (scene.positions[0, haul.BLOCKS[0]].real > 0) == moves


def test_the_agent_that_slays_the_dragon_leaves_with_no_reward():
    scene = floor("escape", "--agents", 1)
    scene.positions[0, 1] = scene.positions[0, escape.DRAGON] - 1
    scene.after_actions()
    assert scene.academy.ended == [(1, 0)]
    assert np.array_equal(scene.in_play[0, [1, escape.DRAGON, escape.KEY]], [False, False, True])
