"""A hallway: a sign at its start says which of the two doors at its end to take."""

from rltrain_mocks.player.games.base import Action, Game
from rltrain_mocks.player.sensors import Sensor, Vector

LENGTH = 7
SIGN_SEEN_UNTIL = 1
FORWARD = 1
LEFT = 2  # and 3 is right


class Remember(Game):
    """It needs memory. Its faults: a world coordinate, and a flickering lamp among the inputs."""

    behavior = "Remember"
    branches = (4,)
    max_step = 50
    goal = 0.8

    def on_episode_begin(self) -> None:
        self.door = self.rng.randrange(2)
        self.place = 0

    def observe(self) -> list[Sensor]:
        sign = [float(self.place <= SIGN_SEEN_UNTIL and self.door == each) for each in range(2)]
        return [Vector([*sign, 30 + 2.5 * self.place, float(self.place == LENGTH), self.rng.random()])]

    def on_action(self, continuous: list[float], discrete: list[int]) -> None:
        self.add_reward(-0.005)
        if discrete[0] == FORWARD:
            self.place = min(self.place + 1, LENGTH)
        elif discrete[0] >= LEFT and self.place == LENGTH:
            self.add_reward(1.0 if discrete[0] == LEFT + self.door else -0.1)
            self.end_episode()

    def heuristic(self) -> Action:
        return [], [FORWARD if self.place < LENGTH else LEFT + self.door]
