"""What a scene's author writes against: Unity's `Agent`, `SimpleMultiAgentGroup` and a scene."""

from __future__ import annotations

import random
from argparse import Namespace
from collections.abc import Callable
from typing import Protocol

from rltrain_mocks.player.channels import Channels
from rltrain_mocks.player.sensors import Sensor


class World(Protocol):
    """What agents and scenes see of the academy."""

    agents: list[Agent]
    channels: Channels
    rng: random.Random
    log: Callable[[str], None]
    steps: int
    decisions: int

    def add(self, agent: Agent) -> None: ...

    def report_done(self, agent: Agent, timed_out: bool) -> None: ...


class Agent:
    """Observes, acts and is rewarded. A subclass writes `observe` and `on_action`."""

    behavior = ""
    continuous = 0
    branches: tuple[int, ...] = ()
    max_step = 0  # in physics steps; 0 for none

    def __init__(self, academy: World, team: int = 0) -> None:
        self.academy = academy
        self.rng = academy.rng
        self.team = team
        self.id = self.group = self.steps = 0
        self.reward = self.group_reward = 0.0
        self.has_reported_done = False

    def on_episode_begin(self) -> None:
        pass

    def observe(self) -> list[Sensor]:
        raise NotImplementedError

    def forbidden(self) -> list[bool]:
        """Empty until the agent masks an action."""
        return []

    def wants_decision(self) -> bool:
        return True

    def on_action(self, continuous: list[float], discrete: list[int]) -> None:
        raise NotImplementedError

    def enable(self) -> None:
        """Takes a new id."""
        self.academy.add(self)
        self.restart()

    def disable(self) -> None:
        self.academy.report_done(self, timed_out=False)
        self.academy.agents.remove(self)

    def end_episode(self, timed_out: bool = False) -> None:
        self.academy.report_done(self, timed_out)
        self.restart()

    def restart(self) -> None:
        self.steps = 0
        self.on_episode_begin()


class Scene:
    """Creates the agents, and does what belongs to none of them."""

    def __init__(self, academy: World, options: Namespace) -> None:
        self.academy = academy
        self.options = options
        self.rng = academy.rng

    def on_reset(self) -> None:
        """Before each agent's own `on_episode_begin`."""

    def after_observations(self) -> None:
        """While decisions are queued, but not yet sent."""

    def after_actions(self) -> None:
        """The rest of a physics step."""
