"""Steer by camera toward a green pillar, and away from a red one."""

import cmath
import math

import numpy as np

from rltrain_mocks.player.games.base import Action, Game
from rltrain_mocks.player.sensors import Camera, Sensor

PIXELS = 32
VIEW = math.radians(110)
TURNS = (0.0, -0.25, 0.25)
TOUCH = 1.0
GREEN = (40, 200, 60)
RED = (210, 50, 40)


class Steer(Game):
    """It rolls forward by itself. Its faults: most of the picture is sky and floor, whose light varies."""

    behavior = "Steer"
    branches = (3,)
    max_step = 30
    goal = 0.8

    def on_episode_begin(self) -> None:
        bearing = self.rng.uniform(-0.8, 0.8)
        apart = self.rng.choice((-1, 1)) * self.rng.uniform(0.5, 1.0)
        # As the agent sees them: it stands at 0, and looks along the real axis.
        self.green = cmath.rect(self.rng.uniform(5, 9), bearing)
        self.red = cmath.rect(self.rng.uniform(5, 9), bearing + apart)
        light = self.rng.uniform(0.7, 1.0)
        self.backdrop = np.empty((PIXELS, PIXELS, 3), np.uint8)
        self.backdrop[: PIXELS // 2] = light * np.array([130, 170, 230])
        self.backdrop[PIXELS // 2 :] = light * np.array([120, 110, 100])

    def observe(self) -> list[Sensor]:
        image = self.backdrop.copy()
        for place, color in sorted([(self.green, GREEN), (self.red, RED)], key=lambda each: -abs(each[0])):
            column = PIXELS * (0.5 + cmath.phase(place) / VIEW)
            radius = PIXELS / VIEW * 0.5 / max(abs(place), TOUCH)
            rows = slice(max(0, round(PIXELS / 2 - 3 * radius)), round(PIXELS / 2 + 2 * radius))
            image[rows, max(0, round(column - radius)) : max(0, round(column + radius))] = color
        return [Camera(image, png=True)]

    def on_action(self, continuous: list[float], discrete: list[int]) -> None:
        turn = cmath.rect(1, -TURNS[discrete[0]])
        self.green = self.green * turn - 0.5
        self.red = self.red * turn - 0.5
        self.add_reward(-0.005)
        if min(abs(self.green), abs(self.red)) < TOUCH:
            self.add_reward(1.0 if abs(self.green) < TOUCH else -1.0)
            self.end_episode()

    def heuristic(self) -> Action:
        error = cmath.phase(self.green)
        return [], [0 if abs(error) < 0.13 else 1 + (error > 0)]
