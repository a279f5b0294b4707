"""Like Unity's PushBlockCollab: three agents push blocks to the wall at +x. No block moves for one agent alone."""

import numpy as np

from rltrain_mocks.player.crews.floor import WALL, Disc, Floor

STRIP, MATE, BLOCK = range(1, 4)  # the tags
BLOCKS = (3, 4)  # the discs
PUSHERS = 2  # that a block needs
BLOCK_SPEED = 0.4
HALF_STRIP = 1.0


class Haul(Floor):
    """Each block pays the group 1. An episode that times out has paid -0.5 in step penalties."""

    behavior = "Haul"
    goal = 1.4
    areas = 4
    max_decisions = 300
    half_size = 7 + 7j
    discs = (*[Disc(0.5, MATE)] * 3, *[Disc(1.5, BLOCK, mass=np.inf)] * 2)
    tags = 4
    ray_degrees = (tuple(range(-150, 181, 30)),)
    stacked = 1

    def place(self, area: int) -> None:
        self.positions[area, :3] = [self.anywhere(0.25) - 4.5 + 3j * (index - 1) for index in range(3)]
        self.positions[area, BLOCKS] = self.anywhere(0.15) + 3j, self.anywhere(0.15) - 3j

    def wall_tags(self, hits: np.ndarray) -> np.ndarray:
        return np.where(hits.real > self.half_size.real - 2 * HALF_STRIP, STRIP, WALL)

    def apply_rules(self, area: int) -> bool:
        self.reward(area, -0.5 / self.max_decisions)
        for block in BLOCKS:
            offsets = self.positions[area, block] - self.positions[area, :3]
            is_pushing = self.touches(area, block) & ((self.velocities[area, :3] / offsets).real > 0.05)
            push = (offsets / np.abs(offsets))[is_pushing].mean() if is_pushing.sum() >= PUSHERS else 0
            self.velocities[area, block] = 0.8 * self.velocities[area, block] + BLOCK_SPEED * push
            is_home = self.positions[area, block].real + self.radii[block] > self.half_size.real - 2 * HALF_STRIP
            if is_home and self.in_play[area, block]:
                self.in_play[area, block] = False
                self.reward(area, 1)
        return not self.in_play[area, BLOCKS].any()

    def scripted_action(self, area: int, index: int) -> list[int]:
        """All push the first block that is left."""
        block = BLOCKS[int(self.in_play[area, BLOCKS].argmax())]
        return [self.drive_to(area, index, self.behind(area, index, block, 1))]
