"""What the yardstick's games share."""

import random
from functools import cached_property

from rltrain_mocks.player.game import Agent

Action = tuple[list[float], list[int]]  # continuous, and discrete
EPISODE = "episode"  # begins the log line of a finished episode: the decisions of all agents so far, and its return


class Game(Agent):
    """One agent in an area of its own. It logs each episode, so that all trainers are measured in one way."""

    goal: float  # the mean return that counts as learned

    def heuristic(self) -> Action:
        """What a scripted player does now. It clears the goal."""
        raise NotImplementedError

    def jittered(self, *constants: float) -> list[float]:
        """Return the constants with the float32 rounding errors of a physics engine. It draws nothing from `rng`."""
        return [each + self._rounding.gauss(0, 1e-7) * max(1, abs(each)) for each in constants]

    @cached_property
    def _rounding(self) -> random.Random:
        return random.Random(self.id)

    def add_reward(self, reward: float) -> None:
        self.reward += reward
        self.episode_return += reward

    def end_episode(self, timed_out: bool = False) -> None:
        self.academy.log(f"{EPISODE} {self.academy.decisions} {self.episode_return:.6g}")
        super().end_episode(timed_out)

    def restart(self) -> None:
        self.episode_return: float = 0.0
        super().restart()


def clamp(value: float, limit: float = 1.0) -> float:
    return max(-limit, min(limit, value))
