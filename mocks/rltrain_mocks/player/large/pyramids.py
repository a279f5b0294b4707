"""Like Unity's Pyramids: press a switch, knock over the pyramid that appears, and touch its gold brick for 2."""

import cmath
import itertools

import numpy as np

from rltrain_mocks.player.large import boxes
from rltrain_mocks.player.large.arena import Arena, Box

ROOM = 32.0  # the width of each of the 3 x 3 rooms
ARM = 9.0  # of the crosses where four rooms meet. The doorways are between them
ROOMS = list(itertools.product((-ROOM, 0.0, ROOM), repeat=2))
CROSSES = list(itertools.product((-ROOM / 2, ROOM / 2), repeat=2))
PARTITION, WALL, GOLD, OFF, ON, STONE = range(6)  # the tags
BRICK, SWITCH, PRESSED_SWITCH, PYRAMID = range(4)  # the first boxes
DECOYS = range(4, 10)
TOPPLING_SPEED = 0.5
DECISIONS_A_SECOND = 10


class Pyramids(Arena):
    """The cube, the switch, the pyramid and six decoys of loose stones each get a room. Only the brick is rewarded."""

    behavior = "Pyramids"
    goal = 1.75
    areas = 16
    action_count = 5
    max_decisions = 1000
    layout = (
        Box(0, 0, 1, 1, GOLD),
        Box(0, 0, 2, 2, OFF),
        Box(0, 0, 2, 2, ON),
        Box(0, 0, 3, 3, STONE, height=2),  # the top sensor sees the brick above it
        *(Box(0, 0, 3, 3, STONE, height=2, is_solid=False) for _ in DECOYS),
        *(Box(x, y, *halves, PARTITION) for x, y in CROSSES for halves in ((ARM, 0.5), (0.5, ARM))),
        *(Box(*wall, WALL) for wall in boxes.walls(1.5 * ROOM, 1.5 * ROOM)),
    )
    tags = 6
    ray_sensors = 3
    ray_degrees = (0, -70 / 3, 70 / 3, -140 / 3, 140 / 3, -70, 70)
    ray_length = 35
    stacked = 1
    top_speed = 4.1
    inertia = 0.78
    turn_degrees = 20

    def place(self, area: int) -> None:
        spots = [[each + self.rng.uniform(-8, 8) for each in room] for room in self.rng.sample(ROOMS, len(ROOMS))]
        self.positions[area] = spots[0]
        self.centers[area, [SWITCH, PYRAMID, *DECOYS]] = spots[1:]
        self.centers[area, [BRICK, PRESSED_SWITCH]] = boxes.AWAY
        self.centers[area, PYRAMID] += boxes.AWAY  # until the switch is pressed

    def move(self, axis: int) -> None:
        if axis == 0:
            self._speeds = np.hypot(*self.velocities.T)  # before a collision takes them
        super().move(axis)

    def outcomes(self) -> np.ndarray:
        rewards = 2.0 * self.touches(BRICK)
        for area in np.flatnonzero(self.touches(PYRAMID) & (self._speeds > TOPPLING_SPEED)):
            fall = cmath.rect(self.rng.uniform(3, 6), self.rng.uniform(-np.pi, np.pi))
            self.centers[area, BRICK] += fall.real, fall.imag
            self.centers[area, PYRAMID] = boxes.AWAY
        for area in np.flatnonzero(self.touches(SWITCH)):
            centers = self.centers[area]
            centers[[BRICK, PYRAMID]] = centers[PYRAMID] - boxes.AWAY
            centers[[SWITCH, PRESSED_SWITCH]] = centers[[PRESSED_SWITCH, SWITCH]]
        return rewards

    def sense(self, areas: slice) -> list[np.ndarray]:
        """After the rays: whether the switch is on, and the cube's velocity to its right, upward and forward."""
        local = DECISIONS_A_SECOND * self.velocities[areas].view(complex)[:, 0] * np.exp(-1j * self.headings[areas])
        upward = 1e-7 * np.sin(1e3 * self.positions[areas].sum(1))  # constant but for the rounding of physics
        is_on = self.centers[areas, SWITCH, 0] == boxes.AWAY
        return [*super().sense(areas), np.stack([is_on, -local.imag, upward, local.real], axis=1)]

    def scripted_action(self, area: int) -> int:
        """Drive from doorway to doorway to the switch, and then to the brick."""
        target = self.centers[area, BRICK if self.centers[area, SWITCH, 0] == boxes.AWAY else SWITCH]
        room = np.round(self.positions[area] / ROOM)
        rooms_to_go = np.round(target / ROOM) - room
        if rooms_to_go.any():
            axis = np.abs(rooms_to_go).argmax()
            room[axis] += 0.6 * np.sign(rooms_to_go[axis])
            target = ROOM * room
        way = complex(*(target - self.positions[area]))
        return self.drive_to(area, complex(*target) + cmath.rect(5, cmath.phase(way)), speed=2.5)
