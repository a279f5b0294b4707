"""Like Unity's Hallway: see a symbol in the middle of a hall, and go to the door with that symbol at its end."""

import numpy as np

from rltrain_mocks.player.large import boxes
from rltrain_mocks.player.large.arena import Arena, Box

DOORS = (0, 1)  # the tags, and the first four boxes: for O, and for X
SYMBOLS = (2, 3)
WALL = 4


class Hallway(Arena):
    """The right door pays 1, and the wrong one -0.1. No ray reaches the symbol from a door, so it needs memory."""

    behavior = "Hallway"
    goal = 0.7
    areas = 16
    action_count = 5
    max_decisions = 500
    layout = (
        *(Box(0, 0, 2, 0.5, tag) for tag in DOORS),
        *(Box(0, 0, 2, 0.5, tag) for tag in SYMBOLS),
        *(Box(*wall, WALL) for wall in boxes.walls(10, 25)),
    )
    tags = 5
    ray_sensors = 1
    ray_degrees = (0, -35, 35, -70, 70)
    ray_length = 12
    stacked = 3
    top_speed = 2.1
    inertia = 0.6
    turn_degrees = 18

    def place(self, area: int) -> None:
        self.centers[area, SYMBOLS] = boxes.AWAY
        self.centers[area, self.rng.choice(SYMBOLS)] = self.rng.uniform(-3, 3), self.rng.uniform(-5, 5)
        self.positions[area] = self.rng.uniform(-3, 3), self.rng.uniform(-20, -10)
        side = self.rng.choice((-7, 7))
        self.centers[area, DOORS] = (side, 22.3), (-side, 22.3)

    def sense(self, areas: slice) -> list[np.ndarray]:
        return [*super().sense(areas), self.ages[areas, None] / self.max_decisions]

    def outcomes(self) -> np.ndarray:
        is_shown = self.centers[:, SYMBOLS, 0] != boxes.AWAY
        return np.sum([self.touches(door) * np.where(is_shown[:, door], 1, -0.1) for door in DOORS], axis=0)

    def scripted_action(self, area: int) -> int:
        """Pass the symbol along the right door's wall."""
        door = complex(*self.centers[area, DOORS[self.centers[area, SYMBOLS, 0].argmin()]])
        return self.drive_to(area, complex(door.real, self.positions[area, 1] + 6), speed=1.5)
