"""Drive along a winding road by rays, with one branch to steer and one for the pedals."""

import math

from rltrain_mocks.player.games.base import Action, Game
from rltrain_mocks.player.sensors import Sensor, Vector

HALF_WIDTH = 3.0
RAYS = [math.radians(degrees) for degrees in (0, -20, 20, -45, 45, -80, 80)]
RAY_LENGTH = 12
TOP_SPEED = 1.2
STEERING = (0.0, -0.2, 0.2)
PEDALS = (0.0, 0.15, -0.2)


class Drive(Game):
    """Its faults: rewards of a hundredth, a tag that no ray ever hits, and a speed in km/h."""

    behavior = "Drive"
    branches = (3, 3)
    max_step = 80
    goal = 0.7

    def on_episode_begin(self) -> None:
        self.x = self.rng.uniform(0, 1000)
        self.y = self._middle(self.x)
        self.heading = self._bearing(1.0) + self.rng.uniform(-0.3, 0.3)
        self.speed = 0.0

    def observe(self) -> list[Sensor]:
        rays = []
        for angle in RAYS:  # as Unity lays them out: each tag, a miss, and the share of the length
            share = self._cast(self.heading + angle)
            rays += [float(share < 1), 0.0, float(share == 1), share]
        return [Vector(rays), Vector([90 * self.speed])]

    def on_action(self, continuous: list[float], discrete: list[int]) -> None:
        self.speed = max(0.0, min(TOP_SPEED, 0.97 * self.speed + PEDALS[discrete[1]]))
        self.heading += STEERING[discrete[0]] * min(1.0, 2 * self.speed)
        progress = self.speed * math.cos(self.heading)
        self.x += progress
        self.y += self.speed * math.sin(self.heading)
        self.add_reward(0.01 * progress)
        if self._room(self.x, self.y) <= 0:
            self.add_reward(-0.05)
            self.end_episode()

    def heuristic(self) -> Action:
        error = self._bearing(4.0) - self.heading
        return [], [0 if abs(error) < 0.1 else 1 + (error > 0), 1]

    def _middle(self, x: float) -> float:
        return 4 * math.sin(x / 8) + 1.5 * math.sin(x / 4.7)

    def _room(self, x: float, y: float) -> float:
        return HALF_WIDTH - abs(y - self._middle(x))

    def _bearing(self, ahead: float) -> float:
        return math.atan2(self._middle(self.x + ahead) - self.y, ahead)

    def _cast(self, angle: float) -> float:
        along = math.cos(angle)
        across = math.sin(angle)
        before = max(self._room(self.x, self.y), 1e-6)
        for distance in range(2, RAY_LENGTH + 1, 2):
            room = self._room(self.x + distance * along, self.y + distance * across)
            if room < 0:
                return (distance + 2 * room / (before - room)) / RAY_LENGTH
            before = room
        return 1.0
