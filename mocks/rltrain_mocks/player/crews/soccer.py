"""Like Unity's SoccerTwos: two teams of two. A goal pays up to 1, and costs the other team 1."""

import cmath

import numpy as np

from rltrain_mocks.player.crews.floor import WALL, Disc, Floor

BALL_TAG, OWN_GOAL, OTHER_GOAL, MATE, OPPONENT = range(1, 6)
BALL = 4  # the disc
HALF_GOAL = 3.5
KICK_SPEED = 1.3
BALL_INERTIA = 0.92
SIGNS = (0, 1, -1)  # by the choice in a branch


class Soccer(Floor):
    """Team 0 attacks toward +x. With `--scripted-opponents`, only team 0 asks the trainer."""

    behavior = "Soccer"
    goal = 0.5  # against the scripted team
    areas = 8
    max_decisions = 300
    half_size = 12 + 6j
    discs = (*[Disc(0.5, MATE)] * 4, Disc(0.5, BALL_TAG, mass=0.2))
    teams = (0, 0, 1, 1)
    branches = (3, 3, 3)  # forward or back, a step left or right, a turn left or right
    tags = 6
    ray_degrees = (tuple(range(-60, 61, 12)), (135, 180, 225))
    attacks = np.array([1, 1, -1, -1])  # the sign of x at the goal that each agent attacks

    def disc_tags(self) -> np.ndarray:
        tags = super().disc_tags()
        tags[:, :BALL] = np.where(self.attacks[:, None] == self.attacks, MATE, OPPONENT)
        return tags

    def learners(self) -> range:
        return range(2 if self.options.scripted_opponents else 4)

    def place(self, area: int) -> None:
        for index, sign in enumerate(self.attacks):
            self.positions[area, index] = -sign * (self.rng.uniform(3, 7) + 2j * (-1) ** index)
            self.headings[area, index] = cmath.phase(sign) + self.rng.uniform(-0.2, 0.2)
        self.positions[area, BALL] = self.anywhere(0.2)

    def controls(self, action: list[int]) -> tuple[complex, float]:
        return complex(SIGNS[action[0]], 0.4 * SIGNS[action[1]]), SIGNS[action[2]]

    def wall_tags(self, hits: np.ndarray) -> np.ndarray:
        goals = np.where(hits.real * self.attacks[:, None] > 0, OTHER_GOAL, OWN_GOAL)
        return np.where(np.abs(hits.imag) < HALF_GOAL, goals, WALL)

    def move(self) -> None:
        """A touch kicks the ball away from the agent. The ball bounces off the walls."""
        super().move()
        ball = self.positions[:, BALL]
        offsets = ball[:, None] - self.positions[:, :BALL]
        kicks = (offsets / (np.abs(offsets) + 1e-9) * (np.abs(offsets) < 1.1)).sum(axis=1)
        speeds = np.where(
            kicks, KICK_SPEED * kicks / np.abs(kicks).clip(min=1), BALL_INERTIA * self.velocities[:, BALL]
        )
        for part, at, half in (
            (speeds.real, ball.real, self.half_size.real),
            (speeds.imag, ball.imag, self.half_size.imag),
        ):
            part[(np.abs(at) >= half - 0.5) & (part * at > 0)] *= -1
        self.velocities[:, BALL] = speeds

    def apply_rules(self, area: int) -> bool:
        ball = self.positions[area, BALL]
        if abs(ball.real) < self.half_size.real - 0.5 or abs(ball.imag) > HALF_GOAL:
            return False
        scorer = int(ball.real < 0)
        self.reward(area, 1 - (self.ages[area] - 1) / self.max_decisions, scorer)
        self.reward(area, -1, 1 - scorer)
        return True

    def scripted_action(self, area: int, index: int) -> list[int]:
        """Go behind the ball, and kick it toward the goal."""
        way = self.attacks[index] * self.half_size.real - self.positions[area, BALL]
        target = self.behind(area, index, BALL, way / abs(way))
        angle = cmath.phase((target - self.positions[area, index]) * cmath.rect(1, -self.headings[area, index]))
        return [int(abs(angle) < 0.8), 0, 0 if abs(angle) < 0.22 else 1 if angle > 0 else 2]
