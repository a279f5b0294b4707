"""Like Unity's PushBlock: push a block onto the strip along one wall, for a reward of 5."""

import cmath
from argparse import Namespace

import numpy as np

from rltrain_mocks.player.game import World
from rltrain_mocks.player.large import boxes
from rltrain_mocks.player.large.arena import RADIUS, THRUSTS, TURN_LEFT, TURN_RIGHT, Arena, Box

HALF_FLOOR = 12.5
HALF_BLOCK = 1.0
HALF_STRIP = 1.5
BLOCK_INERTIA = 0.9  # the share of its velocity that the block keeps in a decision
BLOCK, STRIP, WALL = range(3)  # the tags, and the first two boxes


class Blocks(Arena):
    """The strip is always at +x. A cube has no compass, so to it the side is as random as its heading."""

    behavior = "Blocks"
    goal = 4.5
    areas = 32
    action_count = 7
    max_decisions = 1000
    layout = (
        Box(0, 0, HALF_BLOCK, HALF_BLOCK, BLOCK, height=1),
        Box(HALF_FLOOR - HALF_STRIP, 0, HALF_STRIP, HALF_FLOOR, STRIP, is_solid=False),
        *(Box(*wall, WALL) for wall in boxes.walls(HALF_FLOOR, HALF_FLOOR)),
    )
    tags = 3
    ray_sensors = 2
    ray_degrees = (0, -30, 30, -60, 60, -90, 90)
    ray_length = 12
    stacked = 3
    top_speed = 2.3
    inertia = 0.66
    turn_degrees = 20

    def __init__(self, academy: World, options: Namespace) -> None:
        self._slides = np.zeros((options.agents, 2))  # the blocks' velocities
        super().__init__(academy, options)

    def place(self, area: int) -> None:
        self._slides[area] = 0
        self.centers[area, BLOCK] = self.positions[area] = self._anywhere()
        while np.abs(self.centers[area, BLOCK] - self.positions[area]).max() < HALF_BLOCK + 2.5:
            self.positions[area] = self._anywhere()

    def move(self, axis: int) -> None:
        """A cube and the block that it runs into have equal masses, and go on at the mean of their speeds."""
        speeds, slides = self.velocities[:, axis], self._slides[:, axis]
        offsets = self.centers[:, :1] - self.positions[:, None]
        gaps = boxes.gaps(offsets, self.halves[:1], axis, np.sign(speeds - slides))[:, 0]
        is_pushing = np.abs(speeds - slides) > gaps
        slides[:] = np.where(is_pushing, (speeds + slides) / 2, BLOCK_INERTIA * slides)
        limit = HALF_FLOOR - HALF_BLOCK
        self.centers[:, BLOCK, axis] = np.clip(self.centers[:, BLOCK, axis] + slides, -limit, limit)
        slides[np.abs(self.centers[:, BLOCK, axis]) == limit] = 0
        super().move(axis)
        speeds[is_pushing] = slides[is_pushing]

    def outcomes(self) -> np.ndarray:
        return 5.0 * (self.centers[:, BLOCK, 0] + HALF_BLOCK > HALF_FLOOR - 2 * HALF_STRIP)

    def scripted_action(self, area: int) -> int:
        """Face the strip, go around the block by side steps, and push."""
        facing = cmath.rect(1, self.headings[area])
        if abs(cmath.phase(facing)) > 0.18:
            return TURN_RIGHT if facing.imag > 0 else TURN_LEFT
        block = complex(*(self.centers[area, BLOCK] - self.positions[area]))
        clear = HALF_BLOCK + RADIUS
        if block.real < clear - 0.01:  # beside the block, or past it
            way = -2 if abs(block.imag) > clear + 0.3 else -2j * np.sign(block.imag)
        else:
            way = 2 + 1j * block.imag if abs(block.imag) < HALF_BLOCK else block - clear - 1.5
        error = (0.4 * way - self.inertia * complex(*self.velocities[area])) / facing
        return int((THRUSTS * error.conjugate()).real.argmax())

    def _anywhere(self) -> list[float]:
        return [self.rng.uniform(-HALF_FLOOR / 2, HALF_FLOOR / 2) for _ in range(2)]
