"""The yardstick's goals lie between what chance and a scripted player get."""

import random
import statistics
from types import SimpleNamespace

import pytest

from rltrain_mocks.player.games import GAMES


def at_random(game):
    allowed = [not each for each in game.forbidden()] or [True] * sum(game.branches)
    discrete = []
    for size in game.branches:
        discrete.append(game.rng.choices(range(size), allowed[:size])[0])
        allowed = allowed[size:]
    return [game.rng.uniform(-1, 1) for _ in range(game.continuous)], discrete


def mean_return(name, player, episodes=100):
    lines = []
    world = SimpleNamespace(rng=random.Random(0), log=lines.append, decisions=0, report_done=lambda *_: None)
    game = GAMES[name](world)
    game.restart()
    while len(lines) < episodes:
        game.on_action(*player(game))
        game.steps += 1
        if game.steps == game.max_step:
            game.observe()
            game.end_episode(timed_out=True)
    return statistics.fmean(float(line.split()[2]) for line in lines)


@pytest.mark.parametrize("name", GAMES)
def test_a_scripted_player_clears_the_goal(name):
    assert mean_return(name, GAMES[name].heuristic) > GAMES[name].goal


@pytest.mark.parametrize("name", GAMES)
def test_a_random_player_is_far_from_the_goal(name):
    assert mean_return(name, at_random) < GAMES[name].goal / 2
