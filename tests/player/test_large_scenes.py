"""The large scenes' sizes, rays and goals, the bursts of ticks, and the jitter of constant inputs."""

import itertools
import random
import statistics
from types import SimpleNamespace

import numpy as np
import pytest

from rltrain_mocks.player import frames
from rltrain_mocks.player.games import GAMES
from rltrain_mocks.player.large import LARGE_SCENES, blocks
from rltrain_mocks.player.main import parse


def world():
    ignore = lambda *_, **__: None  # noqa: E731
    return SimpleNamespace(rng=random.Random(0), log=ignore, decisions=0, add=ignore, report_done=ignore)


def arena(name, *words):
    return LARGE_SCENES[name](world(), parse(["--scene", name, *map(str, words)]))


def first_returns(scene, player):
    """Each area's first episode, since the episodes that end first are the lucky ones."""
    returns = {}
    scene.academy.report_done = lambda cube, _: returns.setdefault(cube.area, cube.episode_return)
    while len(returns) < len(scene.cubes):
        for cube in scene.cubes:
            cube.on_action(*(([], [0]) if cube.area in returns else player(cube)))
        scene.after_actions()
    return list(returns.values())


def at_random(cube):
    return [], [cube.rng.randrange(cube.branches[0])]


@pytest.mark.parametrize(
    ("name", "agents", "sizes", "actions"),
    [("blocks", 32, [105, 105], 7), ("pyramids", 16, [56, 56, 56, 4], 5), ("hallway", 16, [105, 3], 5)],
)
def test_a_scene_has_the_sizes_of_unitys(name, agents, sizes, actions):
    cubes = arena(name).cubes
    assert len(cubes) == agents
    assert [len(sensor.values) for sensor in cubes[0].observe()] == sizes
    assert cubes[0].branches == (actions,)


@pytest.mark.parametrize("name", LARGE_SCENES)
def test_a_scripted_player_clears_the_goal_and_a_random_one_is_far_below(name):
    goal = LARGE_SCENES[name].goal
    assert statistics.fmean(first_returns(arena(name), lambda cube: cube.heuristic())) > goal
    assert statistics.fmean(first_returns(arena(name), at_random)) < goal / 2


def test_an_idle_player_times_out_with_a_return_of_minus_one():
    assert first_returns(arena("hallway", "--agents", 1), lambda _: ([], [0])) == pytest.approx([-1])


def test_the_low_rays_hit_the_block_and_the_high_ones_see_past_it():
    scene = arena("blocks", "--agents", 1)
    scene.positions[0] = 2, 1
    scene.centers[0, blocks.BLOCK] = 6.5, 1
    scene.headings[0] = 0
    scene.after_actions()
    low, high = (np.reshape(sensor.values, (3, 7, 5)) for sensor in scene.cubes[0].observe())
    assert low[-1, 0] == pytest.approx([1, 0, 0, 0, 3 / 12])
    assert high[-1, 0] == pytest.approx([0, 1, 0, 0, 7 / 12])
    assert high[-1, 5:] == pytest.approx(np.array([[0, 0, 0, 1, 1], [0, 0, 1, 0, 11 / 12]]))  # right, and left
    assert not low[0].any()  # the episode is only two observations old


@pytest.mark.parametrize(("ticks_per_frame", "ticks"), [(2.5, [3, 5, 8, 10]), (0.5, sorted([*range(1, 11)] * 2))])
def test_a_frame_follows_each_burst_of_ticks(monkeypatch, ticks_per_frame, ticks):
    clock = SimpleNamespace(now=0.0, perf_counter=lambda: clock.now)
    clock.sleep = lambda seconds: setattr(clock, "now", clock.now + seconds)
    monkeypatch.setattr(frames, "time", clock)
    lines = []
    screen = frames.Frames(9, ticks_per_frame, lines.append)
    for tick in range(1, 11):
        clock.sleep(0.040)  # the trainer's answer
        screen.after_tick(tick)
    expected = [(tick, 9 + 40 * (tick - before)) for before, tick in itertools.pairwise(ticks)]
    assert frames.frame_times("\n".join(lines) + "\n") == expected


@pytest.mark.parametrize(("name", "constants"), [("reach", [1, 4, 8, 9, 10, 11]), ("push", [6, 7]), ("shoot", [5])])
def test_constant_inputs_jitter_in_float32_and_leave_the_games_draws_alone(name, constants):
    game = GAMES[name](world())
    game.restart()
    state = game.rng.getstate()
    seen = np.array([game.observe()[0].values for _ in range(50)], np.float32)
    spread = np.ptp(seen, axis=0) / np.maximum(1, np.abs(seen[0]))
    assert np.flatnonzero(spread).tolist() == constants
    assert spread.max() < 1e-6
    assert game.rng.getstate() == state
