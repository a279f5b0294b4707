"""An endless runner: jump over each hurdle at the right moment."""

from rltrain_mocks.player.games.base import Action, Game
from rltrain_mocks.player.sensors import Sensor, Vector

TAKE_OFF = 40.0
GRAVITY = 10.0
HURDLE_HEIGHT = 50.0
HURDLE_HALF_WIDTH = 20.0


class Jump(Game):
    """Its faults: pixels for units, rewards of a thousand, and a score and a cloud among the inputs."""

    behavior = "Jump"
    branches = (2,)
    max_step = 100
    goal = 4000.0

    def on_episode_begin(self) -> None:
        self.height = 0.0
        self.climb = 0.0
        self.cloud = self.rng.uniform(0, 800)
        self._next_hurdle()

    def observe(self) -> list[Sensor]:
        runner = [self.height, self.climb, float(self.height == 0)]
        return [Vector([self.distance, self.speed, *runner, self.cloud, self.episode_return])]

    def on_action(self, continuous: list[float], discrete: list[int]) -> None:
        if discrete[0] and self.height == 0:
            self.climb = TAKE_OFF
            self.add_reward(-20.0)
        self.height = max(0.0, self.height + self.climb)
        self.climb = self.climb - GRAVITY if self.height else 0.0
        self.distance -= self.speed
        self.cloud = (self.cloud - 7) % 800
        if abs(self.distance) < HURDLE_HALF_WIDTH and self.height < HURDLE_HEIGHT:
            self.add_reward(-1000.0)
            self.end_episode()
        elif self.distance <= -HURDLE_HALF_WIDTH:
            self.add_reward(1000.0)
            self._next_hurdle()

    def heuristic(self) -> Action:
        return [], [int(3 < self.distance / self.speed < 5)]

    def _next_hurdle(self) -> None:
        self.speed = self.rng.uniform(14, 26)
        self.distance = self.speed * self.rng.uniform(11, 22)
