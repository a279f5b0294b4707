"""A cooperative group, and a game between two teams."""

from __future__ import annotations

from argparse import Namespace

from rltrain_mocks.player.game import Agent, Scene, World
from rltrain_mocks.player.sensors import Sensor, Vector

CHOICES = 4
ROUNDS = 4


class Guesser(Agent):
    """Sees a cue and a few facts of its area, and is right if it names the cue."""

    branches = (CHOICES,)

    def __init__(self, academy: World, behavior: str, facts: list[float], team: int = 0, group: int = 0) -> None:
        super().__init__(academy, team)
        self.behavior = behavior
        self.facts = facts
        self.group = group
        self.role = 0.0
        self.is_right = False

    def on_episode_begin(self) -> None:
        self.cue = self.rng.randrange(CHOICES)
        self.score = 0

    def observe(self) -> list[Sensor]:
        return [Vector([*(float(self.cue == each) for each in range(CHOICES)), self.role, *self.facts])]

    def on_action(self, continuous: list[float], discrete: list[int]) -> None:
        # The two roles read the cue differently, so that what one learns is of no use to the other.
        self.is_right = discrete[0] == (self.cue + int(self.role)) % CHOICES
        self.score += self.is_right
        self.cue = self.rng.randrange(CHOICES)


class _Heist:
    """A scout has one try at a door's code, and leaves. Rounds later, two carriers each try to take loot."""

    def __init__(self, academy: World, group: int) -> None:
        self.academy = academy
        self.facts = [0.0, 0.0]  # the door, and the time
        self.scout, *self.carriers = (Guesser(academy, "Crew", self.facts, group=group) for _ in range(3))
        self.scout.role = 1.0
        for carrier in self.carriers:
            carrier.enable()
        self.restart()

    def restart(self) -> None:
        self.facts[:] = [0.0, 0.0]
        self.round = 0
        if self.scout not in self.academy.agents:
            self.scout.enable()

    def advance(self) -> None:
        self.round += 1
        self.facts[1] = self.round / ROUNDS
        if self.round == 1:
            self.facts[0] = float(self.scout.is_right)
            self.academy.channels.stat("Scene/Door Opened", self.facts[0])
            self.scout.disable()
        elif self.round == ROUNDS:
            loot = self.facts[0] * sum(carrier.is_right for carrier in self.carriers) / len(self.carriers)
            for carrier in self.carriers:
                carrier.group_reward += loot
                carrier.end_episode()
            self.restart()


class GroupScene(Scene):
    """The only reward is the group's, at most 1, and it is paid after the scout has left."""

    def __init__(self, academy: World, options: Namespace) -> None:
        super().__init__(academy, options)
        self.heists = [_Heist(academy, group) for group in range(1, options.agents + 1)]
        self.was_reset = False

    def on_reset(self) -> None:
        self.was_reset = True
        for heist in self.heists:
            heist.restart()

    def after_actions(self) -> None:
        for heist in () if self.was_reset else self.heists:
            heist.advance()
        self.was_reset = False


class DuelScene(Scene):
    """Whoever names more cues in a few rounds wins 1, and the other loses 1."""

    def __init__(self, academy: World, options: Namespace) -> None:
        super().__init__(academy, options)
        names = ("Striker", "Goalie") if options.asymmetric else ("Duelist", "Duelist")
        self.pairs = [
            [Guesser(academy, name, [], team) for team, name in enumerate(names)] for _ in range(options.agents)
        ]
        self.round = 0
        for pair in self.pairs:
            for agent in pair:
                agent.enable()

    def on_reset(self) -> None:
        self.round = -1  # the step of a reset has no decisions

    def after_actions(self) -> None:
        self.round += 1
        if self.round == 0:  # the actions after a reset must not score
            for first, second in self.pairs:
                first.score = second.score = 0
        if self.round < ROUNDS:
            return
        self.round = 0
        for first, second in self.pairs:
            outcome = (first.score > second.score) - (first.score < second.score)
            for agent, reward in ((first, outcome), (second, -outcome)):
                agent.reward += reward
                agent.end_episode()
