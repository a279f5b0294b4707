"""What the yardstick's games share."""

from rltrain_mocks.player.game import Agent

Action = tuple[list[float], list[int]]  # continuous, and discrete
EPISODE = "episode"  # begins the log line of a finished episode: the decisions of all agents so far, and its return


class Game(Agent):
    """One agent in an area of its own. It logs each episode, so that all trainers are measured in one way."""

    goal: float  # the mean return that counts as learned

    def heuristic(self) -> Action:
        """What a scripted player does now. It clears the goal."""
        raise NotImplementedError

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
