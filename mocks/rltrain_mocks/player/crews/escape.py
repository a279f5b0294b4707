"""Like Unity's DungeonEscape: one agent must die with the dragon, so that another can take its key to the door."""

from argparse import Namespace

import numpy as np

from rltrain_mocks.player.crews.floor import Disc, Floor
from rltrain_mocks.player.game import World
from rltrain_mocks.player.sensors import Sensor, Vector

MATE, DRAGON_TAG, KEY_TAG, DOOR_TAG, PORTAL_TAG = range(1, 6)
DRAGON, KEY, DOOR, PORTAL = range(3, 7)  # the discs
DRAGON_SPEED = 0.15


class Escape(Floor):
    """The door pays the group 1. The episode is lost if the dragon reaches its portal."""

    behavior = "Escape"
    goal = 0.8
    areas = 12
    max_decisions = 200
    half_size = 8 + 8j
    discs = (
        *[Disc(0.5, MATE)] * 3,
        Disc(0.8, DRAGON_TAG, mass=np.inf),
        Disc(0.5, KEY_TAG, mass=np.inf),
        Disc(1, DOOR_TAG, mass=np.inf),
        Disc(1, PORTAL_TAG, mass=np.inf),
    )
    tags = 6
    ray_degrees = (tuple(np.linspace(-120, 120, 15)),)

    def __init__(self, academy: World, options: Namespace) -> None:
        self._has_key = np.zeros((options.agents, 3), bool)
        super().__init__(academy, options)

    def place(self, area: int) -> None:
        side = 1j ** self.rng.randrange(4)
        self.positions[area, :3] = [self.anywhere(0.3) + side * (3j * (index - 1) - 3) for index in range(3)]
        self.positions[area, [DRAGON, DOOR, PORTAL]] = side * np.array([5 + 5j, -7, 7 - 7j])
        self.in_play[area, KEY] = self._has_key[area] = False

    def other_sensors(self, area: int, index: int) -> list[Sensor]:
        return [Vector([float(self._has_key[area, index])])]

    def apply_rules(self, area: int) -> bool:
        way = self.positions[area, PORTAL] - self.positions[area, DRAGON]
        self.velocities[area, DRAGON] = DRAGON_SPEED * way / abs(way) * self.in_play[area, DRAGON]
        if (slayers := self.touches(area, DRAGON)).any():
            self.remove(area, int(slayers.argmax()))
            self.positions[area, KEY] = self.positions[area, DRAGON]
            self.in_play[area, [DRAGON, KEY]] = False, True
        elif (finders := self.touches(area, KEY)).any():
            self._has_key[area, finders.argmax()] = True
            self.in_play[area, KEY] = False
        elif (self.touches(area, DOOR) & self._has_key[area]).any():
            self.reward(area, 1)
            return True
        return bool(self.in_play[area, DRAGON] and abs(way) < 1)

    def scripted_action(self, area: int, index: int) -> list[int]:
        """Go for the dragon, then for the key, and with it to the door."""
        target = DRAGON if self.in_play[area, DRAGON] else KEY if self.in_play[area, KEY] else DOOR
        is_needed = target != DOOR or self._has_key[area, index]
        return [self.drive_to(area, index, self.positions[area, target]) if is_needed else 0]
