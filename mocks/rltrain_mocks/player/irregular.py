"""Two behaviors that do all that Unity agents may: appear late, skip steps, die, and come back with new ids.

The best return is close to 1 for both.
"""

from argparse import Namespace

from rltrain_mocks.player.game import Agent, Scene, World
from rltrain_mocks.player.sensors import Sensor, Vector

DECISIONS = 4  # in an episode
STEERERS_APPEAR = 40


class Picker(Agent):
    """Names a shape and a color, at random moments. A wrong shape is masked in some episodes."""

    behavior = "Picker"
    branches = (4, 2)
    has_masked = False

    def on_episode_begin(self) -> None:
        self.answers = 0
        self.masks = self.rng.random() < 0.7
        self._ask()

    def observe(self) -> list[Sensor]:
        return [Vector([float(self.shape == each) for each in range(4)]), Vector([2.0 * self.color - 1])]

    def forbidden(self) -> list[bool]:
        self.has_masked |= self.masks
        wrong = (self.shape + self.rng.randint(1, 3)) % 4
        return [self.masks and each == wrong for each in range(6)] if self.has_masked else []

    def wants_decision(self) -> bool:
        return self.rng.random() < 0.6

    def on_action(self, continuous: list[float], discrete: list[int]) -> None:
        self.reward += ((discrete[0] == self.shape) + (discrete[1] == self.color)) / 2 / DECISIONS
        self.answers += 1
        self._ask()
        if self.answers == DECISIONS:
            self.disable() if self.rng.random() < 0.5 else self.end_episode()

    def _ask(self) -> None:
        self.shape = self.rng.randrange(4)
        self.color = self.rng.randrange(2)


class Steerer(Agent):
    """Points at a target at its own fixed pace, until its time runs out."""

    behavior = "Steerer"
    continuous = 2

    def __init__(self, academy: World, period: int) -> None:
        super().__init__(academy)
        self.period = period
        self.max_step = period * DECISIONS

    def on_episode_begin(self) -> None:
        self.target = [self.rng.uniform(-0.6, 0.6) for _ in range(2)]

    def observe(self) -> list[Sensor]:
        return [Vector(self.target)]

    def wants_decision(self) -> bool:
        return self.steps % self.period == 0

    def on_action(self, continuous: list[float], discrete: list[int]) -> None:
        error = sum(abs(aim - target) for aim, target in zip(continuous, self.target, strict=True))
        self.reward += (1 - error) / DECISIONS
        self.on_episode_begin()


class IrregularScene(Scene):
    """Keeps replacing its pickers, and brings in the steerers late."""

    def __init__(self, academy: World, options: Namespace) -> None:
        super().__init__(academy, options)
        Picker(academy).enable()

    def after_observations(self) -> None:
        if self.academy.agents and self.rng.random() < 0.02:  # an ending that follows its own decision
            self.rng.choice(self.academy.agents).end_episode()

    def after_actions(self) -> None:
        academy = self.academy
        if academy.steps == STEERERS_APPEAR:
            for number in range(self.options.agents):
                Steerer(academy, period=1 + number % 3).enable()
        pickers = sum(isinstance(agent, Picker) for agent in academy.agents)
        for _ in range(self.rng.randint(0, self.options.agents - pickers)):
            Picker(academy).enable()
        if self.rng.random() < 0.02:  # an ending from an agent that never asked for a decision
            passer_by = Picker(academy)
            passer_by.enable()
            passer_by.disable()
        if academy.steps % 10 == 0:
            academy.channels.stat("Scene/Pickers", pickers)
