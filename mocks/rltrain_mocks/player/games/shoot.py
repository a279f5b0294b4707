"""Turn a turret toward a drifting target, and fire. Firing is masked while the gun reloads."""

from rltrain_mocks.player.games.base import Action, Game, clamp
from rltrain_mocks.player.sensors import Sensor, Vector

TURN = 15.0  # degrees a step
HIT = 10.0  # degrees off
RELOAD = 4


class Shoot(Game):
    """Its faults: degrees, rewards in points, and a range and a health that do not matter."""

    behavior = "Shoot"
    continuous = 1
    branches = (2,)
    max_step = 60
    goal = 700.0
    drift: float

    def on_episode_begin(self) -> None:
        self.aim = 0.0
        self.reloading = 0
        self._next_target()

    def observe(self) -> list[Sensor]:
        return [Vector([self.aim, self.bearing, self.drift, self.range, float(self.reloading), *self.jittered(100.0)])]

    def forbidden(self) -> list[bool]:
        return [False, self.reloading > 0]

    def on_action(self, continuous: list[float], discrete: list[int]) -> None:
        self.aim = clamp(self.aim + TURN * clamp(continuous[0]), 90)
        self.reloading = RELOAD if discrete[0] else max(0, self.reloading - 1)
        if discrete[0] and abs(self.bearing - self.aim) < HIT:
            self.add_reward(100.0)
            self._next_target()
        elif discrete[0]:
            self.add_reward(-10.0)
        self.bearing += self.drift
        if abs(self.bearing) > 70:
            self.drift = -self.drift

    def heuristic(self) -> Action:
        error = self.bearing - self.aim
        return [clamp(error / TURN)], [int(not self.reloading and abs(error) < TURN + HIT)]

    def _next_target(self) -> None:
        self.bearing = self.rng.uniform(-70, 70)
        self.drift = self.rng.uniform(-2, 2)
        self.range = self.rng.uniform(20, 300)
