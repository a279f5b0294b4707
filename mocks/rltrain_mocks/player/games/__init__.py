"""The yardstick of `benchmarks/auto.py`: games like those that people build, with their usual faults.

Stored step counts depend on every number in these files. To change a game, add another.
"""

from argparse import Namespace

from rltrain_mocks.player.game import Scene, World
from rltrain_mocks.player.games import drive, jump, push, reach, remember, shoot, steer, walk
from rltrain_mocks.player.games.base import Game

GAMES: dict[str, type[Game]] = {
    "reach": reach.Reach,
    "drive": drive.Drive,
    "jump": jump.Jump,
    "shoot": shoot.Shoot,
    "push": push.Push,
    "walk": walk.Walk,
    "steer": steer.Steer,
    "remember": remember.Remember,
}


class GameScene(Scene):
    """An area of the named game for each agent."""

    def __init__(self, academy: World, options: Namespace) -> None:
        super().__init__(academy, options)
        for _ in range(options.agents):
            GAMES[options.scene](academy).enable()
