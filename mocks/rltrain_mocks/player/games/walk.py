"""Walk on six legs, each with a hip that swings and a knee that lifts the foot."""

from rltrain_mocks.player.games.base import Action, Game, clamp
from rltrain_mocks.player.sensors import Sensor, Vector

LEGS = 6
RANGE = 45.0  # degrees to either side
TOPPLED = 1.0


class Walk(Game):
    """Feet on the ground carry the body as their hips swing back. It rolls toward the side with fewer of them.

    Its faults: degrees, and a world position that only grows.
    """

    behavior = "Walk"
    continuous = 2 * LEGS
    max_step = 80
    goal = 40.0

    def on_episode_begin(self) -> None:
        self.angles = [self.rng.uniform(-20, 20) for _ in range(2 * LEGS)]  # the hips, then the knees
        self.turning = [0.0] * (2 * LEGS)
        self.x = 500.0
        self.speed = 0.0
        self.roll = 0.0

    def observe(self) -> list[Sensor]:
        return [Vector([*self.angles, *self.turning, *self._grips(), self.speed, self.roll, self.x])]

    def on_action(self, continuous: list[float], discrete: list[int]) -> None:
        for joint, target in enumerate(continuous):
            pull = 0.3 * self.turning[joint] + 0.35 * (RANGE * clamp(target) - self.angles[joint])
            self.turning[joint] = clamp(self.angles[joint] + pull, RANGE) - self.angles[joint]
            self.angles[joint] += self.turning[joint]
        grips = self._grips()
        stroke = -sum(grip * turning for grip, turning in zip(grips, self.turning, strict=False)) / max(sum(grips), 2)
        self.speed += 0.5 * (stroke / 25 - self.speed)
        self.roll = 0.8 * self.roll + 0.12 * (sum(grips[::2]) - sum(grips[1::2]))
        self.x += self.speed
        self.add_reward(self.speed - 0.002 * sum(each * each for each in continuous))
        if abs(self.roll) > TOPPLED:
            self.add_reward(-1.0)
            self.end_episode()

    def heuristic(self) -> Action:
        """Two sets of three legs take turns."""
        swings = [1.0 if (self.steps // 3 + leg) % 2 else -1.0 for leg in range(LEGS)]
        lifts = [1.0 if ((self.steps + 1) // 3 + leg) % 2 else -1.0 for leg in range(LEGS)]
        return swings + lifts, []

    def _grips(self) -> list[float]:
        """From 0 for a foot in the air to 1 for one that bears weight."""
        return [0.5 - clamp(knee / 20, 0.5) for knee in self.angles[LEGS:]]
