"""Like Unity's 3DBall: tilt a platform to keep a ball on it. The best return is 100."""

import math
from argparse import Namespace

from rltrain_mocks.player.game import Agent, Scene, World
from rltrain_mocks.player.sensors import Sensor, Vector

SECONDS_PER_DECISION = 0.1
GRAVITY = 9.81 * 5 / 7  # on a rolling sphere
TURN = math.radians(2)
MAX_TILT = math.radians(29)
EDGE = 3.0


class Balancer(Agent):
    """The platform. It earns 0.1 for each step that the ball stays on it."""

    behavior = "3DBall"
    continuous = 2
    max_step = 1000

    def on_episode_begin(self) -> None:
        self.tilt = [math.radians(self.rng.uniform(-10, 10)) for _ in range(2)]
        self.position = [self.rng.uniform(-1.5, 1.5) for _ in range(2)]
        self.velocity = [0.0, 0.0]
        self.gravity = GRAVITY * self.academy.channels.parameter("gravity_scale", 1.0)

    def observe(self) -> list[Sensor]:
        (tilt_x, tilt_z) = self.tilt
        (x, z) = self.position
        (speed_x, speed_z) = self.velocity
        height = 1 - x * tilt_x - z * tilt_z
        climb = -speed_x * tilt_x - speed_z * tilt_z
        return [Vector([tilt_x / 2, tilt_z / 2, x, height, z, speed_x, climb, speed_z])]

    def on_action(self, continuous: list[float], discrete: list[int]) -> None:
        for axis, turn in enumerate(continuous):
            self.tilt[axis] = max(-MAX_TILT, min(MAX_TILT, self.tilt[axis] + TURN * max(-1, min(1, turn))))
            self.velocity[axis] += self.gravity * math.sin(self.tilt[axis]) * SECONDS_PER_DECISION
            self.position[axis] += self.velocity[axis] * SECONDS_PER_DECISION
        has_fallen = max(map(abs, self.position)) > EDGE
        self.reward += -1.0 if has_fallen else 0.1
        if has_fallen:
            self.end_episode()


class BallScene(Scene):
    """A platform in each area."""

    def __init__(self, academy: World, options: Namespace) -> None:
        super().__init__(academy, options)
        for _ in range(options.agents):
            Balancer(academy).enable()
