"""Roll a ball to a target without falling off the floor."""

from rltrain_mocks.player.games.base import Action, Game, clamp
from rltrain_mocks.player.sensors import Sensor, Vector

CENTER = complex(240, -85)  # of the floor, in the world
EDGE = 10.0
REACHED = 2.0


class Reach(Game):
    """Its faults: world coordinates, and a height and a rotation that never change."""

    behavior = "Reach"
    continuous = 2
    max_step = 60
    goal = 0.8

    def on_episode_begin(self) -> None:
        self.position = self._anywhere(4)
        self.velocity = 0j
        self.target = self.position
        while abs(self.target - self.position) < 2 * REACHED:
            self.target = self._anywhere(8)

    def observe(self) -> list[Sensor]:
        ball = CENTER + self.position
        target = CENTER + self.target
        target_height, ball_height, *rotation = self.jittered(0.5, 0.5, 0.0, 0.0, 0.0, 1.0)
        places = [target.real, target_height, target.imag, ball.real, ball_height, ball.imag]
        return [Vector([*places, self.velocity.real, self.velocity.imag, *rotation])]

    def on_action(self, continuous: list[float], discrete: list[int]) -> None:
        self.velocity = 0.85 * self.velocity + 2 * complex(*map(clamp, continuous))
        self.position += 0.1 * self.velocity
        self.add_reward(-0.002)
        if abs(self.target - self.position) < REACHED:
            self.add_reward(1.0)
            self.end_episode()
        elif max(abs(self.position.real), abs(self.position.imag)) > EDGE:
            self.add_reward(-1.0)
            self.end_episode()

    def heuristic(self) -> Action:
        force = self.target - self.position - 0.3 * self.velocity
        return [clamp(force.real), clamp(force.imag)], []

    def _anywhere(self, spread: float) -> complex:
        return complex(self.rng.uniform(-spread, spread), self.rng.uniform(-spread, spread))
