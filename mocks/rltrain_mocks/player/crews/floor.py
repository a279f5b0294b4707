"""What the scenes with groups share: discs on a walled floor, stepped with numpy. A point is a complex number."""

import cmath
import math
from argparse import Namespace
from typing import NamedTuple

import numpy as np

from rltrain_mocks.player.game import Agent, Scene, World
from rltrain_mocks.player.games.base import EPISODE
from rltrain_mocks.player.large.arena import BACK, FORWARD, THRUSTS, TURN_LEFT, TURN_RIGHT, TURNS
from rltrain_mocks.player.sensors import Sensor, Vector

TOP_SPEED = 1.0  # in units a decision
INERTIA = 0.5  # the share of its velocity that an agent keeps in a decision
TURN = math.radians(25)
RAY_RADIUS = 0.5  # rays are sphere casts
WALL = 0  # the tag


class Disc(NamedTuple):
    """An agent or an object. Agents push an object whose `mass` is finite."""

    radius: float
    tag: int
    mass: float = 1.0


class Member(Agent):
    """One agent. Its state is in the floor's arrays."""

    def __init__(self, floor: "Floor", area: int, index: int) -> None:
        super().__init__(floor.academy, floor.teams[index])
        self.floor, self.area, self.index = floor, area, index
        self.behavior, self.branches = floor.behavior, floor.branches
        self.group = 1 + 2 * area + self.team

    def observe(self) -> list[Sensor]:
        stacks = zip(self.floor.stacks, ("RayPerceptionSensor", "RearSensor"), strict=False)
        rays: list[Sensor] = [Vector(stack[self.area, self.index].tolist(), name=name) for stack, name in stacks]
        return rays + self.floor.other_sensors(self.area, self.index)

    def on_action(self, continuous: list[float], discrete: list[int]) -> None:
        self.floor.steer(self.area, self.index, discrete)


class Floor(Scene):
    """All areas of a scene. The first discs are the agents, and the only rewards are those of groups."""

    behavior: str
    goal: float  # the mean return of team 0 that counts as learned
    areas: int  # unless `--agents` is given
    max_decisions: int
    half_size: complex
    discs: tuple[Disc, ...]
    teams: tuple[int, ...] = (0, 0, 0)  # of each agent
    branches: tuple[int, ...] = (7,)
    tags: int
    ray_degrees: tuple[tuple[float, ...], ...]  # for each sensor
    ray_length = 20.0
    stacked = 3

    def __init__(self, academy: World, options: Namespace) -> None:
        super().__init__(academy, options)
        count, agents = options.agents, len(self.teams)
        self.radii, _, self.masses = np.array(self.discs).T
        self._disc_tags = self.disc_tags()
        self.positions = np.zeros((count, len(self.discs)), complex)
        self.velocities = np.zeros_like(self.positions)
        self.in_play = np.ones(self.positions.shape, bool)
        self.headings = np.zeros((count, agents))
        self.ages = np.zeros(count, int)
        self._thrusts = np.zeros((count, agents), complex)
        self._turns = np.zeros((count, agents))
        self.stacks = [
            np.zeros((count, agents, self.stacked * len(each) * (self.tags + 2))) for each in self.ray_degrees
        ]
        self.members = [[Member(self, area, index) for index in self.learners()] for area in range(count)]
        self._returns = np.zeros(count)
        self._was_reset = False
        for area in range(count):
            self._begin(area)

    def learners(self) -> range:
        """Return the agents that ask the trainer. The script plays the others."""
        return range(len(self.teams))

    def place(self, area: int) -> None:
        """Set the area's discs for a new episode."""
        raise NotImplementedError

    def apply_rules(self, area: int) -> bool:
        """Give the rewards of a step. Return whether the episode has ended."""
        raise NotImplementedError

    def scripted_action(self, area: int, index: int) -> list[int]:
        """Return the action of a player that knows where everything is. It clears the goal."""
        raise NotImplementedError

    def other_sensors(self, area: int, index: int) -> list[Sensor]:
        return []

    def disc_tags(self) -> np.ndarray:
        """Return [agents, discs]: the tag under which each agent sees each disc."""
        return np.array([[disc.tag for disc in self.discs]] * len(self.teams))

    def wall_tags(self, hits: np.ndarray) -> np.ndarray:
        """Return the tag at each of the [areas, agents, rays] points where rays meet the walls."""
        return np.full(hits.shape, WALL)

    def steer(self, area: int, index: int, action: list[int]) -> None:
        self._thrusts[area, index], self._turns[area, index] = self.controls(action)

    def controls(self, action: list[int]) -> tuple[complex, float]:
        """Return the thrust, for an agent that faces along the real axis, and the turn to its left."""
        return THRUSTS[action[0]], TURNS[action[0]]

    def reward(self, area: int, amount: float, team: int = 0) -> None:
        self._returns[area] += amount * (team == 0)
        for member in self.members[area]:
            member.group_reward += amount * (member.team == team and self.in_play[area, member.index])

    def remove(self, area: int, index: int) -> None:
        """Take an agent out of play until the next episode."""
        self.in_play[area, index] = False
        self.members[area][index].disable()

    def touches(self, area: int, disc: int) -> np.ndarray:
        """Return for each agent whether it touches the disc."""
        gaps = np.abs(self.positions[area] - self.positions[area, disc]) - self.radii - self.radii[disc]
        return ((gaps < 0.1) & self.in_play[area] & self.in_play[area, disc])[: len(self.teams)]

    def anywhere(self, share: float) -> complex:
        """Return a random point within that share of the floor."""
        x, y = (self.rng.uniform(-share, share) for _ in range(2))
        return complex(x * self.half_size.real, y * self.half_size.imag)

    def drive_to(self, area: int, index: int, target: complex) -> int:
        """Return the one of seven actions that brings the agent toward `target`."""
        angle = cmath.phase((target - self.positions[area, index]) * cmath.rect(1, -self.headings[area, index]))
        if abs(angle) < 0.35 or abs(angle) > math.pi - 0.35:
            return FORWARD if abs(angle) < 1 else BACK
        return TURN_LEFT if angle > 0 else TURN_RIGHT

    def behind(self, area: int, index: int, disc: int, direction: complex) -> complex:
        """Return where the agent should go next, to push the disc along the unit vector `direction`."""
        reach = self.radii[disc] + self.radii[index]
        offset = (self.positions[area, index] - self.positions[area, disc]) / direction
        if offset.real < -0.6 * abs(offset):
            return complex(self.positions[area, disc] - direction * 0.6 * min(reach, abs(offset.imag) * 3))
        side = 1j * math.copysign(reach + 0.5, offset.imag) * (offset.real > -0.3 * reach)
        return complex(self.positions[area, disc] + direction * (side - reach - 0.5))

    def on_reset(self) -> None:
        self._was_reset = True  # the step of a reset has no decisions
        for area in range(len(self.members)):
            self._begin(area)

    def after_actions(self) -> None:
        if self._was_reset:
            self._was_reset = False
            return
        areas = range(len(self.members))
        for index in range(len(self.learners()), len(self.teams)):
            for area in areas:
                self.steer(area, index, self.scripted_action(area, index))
        self.move()
        self.ages += 1
        self._observe(slice(None))
        for area in areas:
            has_ended = self.apply_rules(area)
            if has_ended or self.ages[area] == self.max_decisions:
                self.academy.log(f"{EPISODE} {self.academy.decisions} {self._returns[area]:.6g}")
                for member in self.members[area]:
                    if self.in_play[area, member.index]:
                        member.end_episode(timed_out=not has_ended)
                self._begin(area)

    def move(self) -> None:
        """Move all discs, and part those that overlap, each by its share of the other's mass."""
        agents = len(self.teams)
        self.headings += TURN * self._turns
        thrusts = self._thrusts * np.exp(1j * self.headings) * TOP_SPEED * (1 - INERTIA)
        self.velocities[:, :agents] = INERTIA * self.velocities[:, :agents] + thrusts
        self.positions += self.velocities
        offsets = self.positions[:, :, None] - self.positions[:, None]  # [areas, disc, other]
        distances = np.abs(offsets)
        both = self.in_play[:, :, None] & self.in_play[:, None] & (distances > 0)
        overlaps = (self.radii[:, None] + self.radii - distances).clip(min=0) * both
        lightness = 1 / self.masses
        shares = lightness[:, None] / (lightness[:, None] + lightness + 1e-9)
        self.positions += (offsets / (distances + 1e-9) * overlaps * shares).sum(axis=2)
        for axis, half in ((self.positions.real, self.half_size.real), (self.positions.imag, self.half_size.imag)):
            axis[:] = axis.clip(self.radii - half, half - self.radii)

    def _begin(self, area: int) -> None:
        self.velocities[area] = self.ages[area] = self._returns[area] = self._thrusts[area] = self._turns[area] = 0
        self.in_play[area] = True
        self.headings[area] = [self.rng.uniform(-math.pi, math.pi) for _ in self.teams]
        self.place(area)
        for stack in self.stacks:
            stack[area] = 0
        self._observe(slice(area, area + 1))
        for member in self.members[area]:
            if member not in self.academy.agents:
                member.enable()

    def _observe(self, areas: slice) -> None:
        for stack, degrees in zip(self.stacks, self.ray_degrees, strict=True):
            rays = self._rays(areas, np.radians(degrees))
            stack[areas] = np.concatenate([stack[areas, :, rays.shape[2] :], rays], axis=2)

    def _rays(self, areas: slice, angles: np.ndarray) -> np.ndarray:
        """Returns [areas, agents, rays x (tags + 2)]. As in Unity, a ray gives each tag, a miss and its length."""
        agents = len(self.teams)
        origins = self.positions[areas, :agents, None]
        directions = np.exp(1j * (self.headings[areas, :, None] + angles + 1e-9))  # [areas, agents, rays]
        to_wall = np.minimum(
            (np.copysign(self.half_size.real, directions.real) - origins.real) / directions.real,
            (np.copysign(self.half_size.imag, directions.imag) - origins.imag) / directions.imag,
        )
        local = (self.positions[areas, None] - origins)[:, :, None] / directions[..., None]  # [.., rays, discs]
        chords = (self.radii + RAY_RADIUS) ** 2 - local.imag**2
        is_hit = (chords > 0) & (local.real > 0) & self.in_play[areas, None, None]
        to_discs = np.where(is_hit, (local.real - np.sqrt(np.abs(chords))).clip(min=0), np.inf)
        disc_tags = self._disc_tags[np.arange(agents)[:, None], to_discs.argmin(axis=3)]
        tags = np.where(to_discs.min(axis=3) < to_wall, disc_tags, self.wall_tags(origins + to_wall * directions))
        shares = (np.minimum(to_discs.min(axis=3), to_wall) / self.ray_length).clip(max=1)
        rays = np.eye(self.tags + 2)[np.where(shares < 1, tags, self.tags)]
        rays[..., -1] = shares
        return rays.reshape(len(origins), agents, -1)
