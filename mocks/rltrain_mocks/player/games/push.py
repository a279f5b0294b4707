"""Get behind a block, and push it over a line. Nothing else is rewarded."""

from rltrain_mocks.player.games.base import Action, Game, clamp
from rltrain_mocks.player.sensors import Sensor, Vector

MOVES = (0, 0.7, -0.7, 0.7j, -0.7j)
WALL = 4.0
LINE = 2.5  # the block's x must pass it
TOUCH = 1.3


class Push(Game):
    """Its faults: a reward at the goal alone, and the goal's fixed place among the inputs."""

    behavior = "Push"
    branches = (5,)
    max_step = 60
    goal = 0.85

    def on_episode_begin(self) -> None:
        self.block = complex(self.rng.uniform(-0.5, 1), self.rng.uniform(-1.5, 1.5))
        self.position = self.block
        while abs(self.position - self.block) < TOUCH:
            self.position = complex(self.rng.uniform(-3, 1), self.rng.uniform(-3, 3))

    def observe(self) -> list[Sensor]:
        offset = self.block - self.position
        places = [self.position.real, self.position.imag, self.block.real, self.block.imag]
        return [Vector([*places, offset.real, offset.imag, *self.jittered(LINE, 0.0)])]

    def on_action(self, continuous: list[float], discrete: list[int]) -> None:
        move = MOVES[discrete[0]]
        self.position = _within_walls(self.position + move)
        offset = self.block - self.position
        if max(abs(offset.real), abs(offset.imag)) < TOUCH * 0.75:
            self.block = _within_walls(self.block + move)
        if self.block.real > LINE:
            self.add_reward(1.0)
            self.end_episode()

    def heuristic(self) -> Action:
        offset = self.block - self.position
        if abs(offset.imag) < 0.8 and offset.real > 0:
            return [], [1]
        if offset.real < 1:
            return [], [2]
        return [], [3 if offset.imag > 0 else 4]


def _within_walls(place: complex) -> complex:
    return complex(clamp(place.real, WALL), clamp(place.imag, WALL))
