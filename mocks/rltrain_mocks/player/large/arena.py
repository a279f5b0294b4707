"""What the large scenes share: cubes that drive among boxes and see them by rays, stepped with numpy."""

import cmath
import math
from argparse import Namespace
from typing import NamedTuple

import numpy as np

from rltrain_mocks.player.game import Scene, World
from rltrain_mocks.player.games.base import Action, Game
from rltrain_mocks.player.large import boxes
from rltrain_mocks.player.sensors import Sensor, Vector

RADIUS = 0.5  # of a cube, and of its rays, which are sphere casts
IDLE, FORWARD, BACK, TURN_RIGHT, TURN_LEFT, STEP_LEFT, STEP_RIGHT = range(7)
THRUSTS = np.array([0, 1, -1, 0, 0, 0.75j, -0.75j])  # by action, for a cube that faces along the real axis
TURNS = np.array([0, 0, 0, -1, 1, 0, 0])


class Box(NamedTuple):
    """A wall or an object."""

    x: float
    y: float
    half_x: float
    half_y: float
    tag: int
    height: int = 3  # how many of the ray sensors hit it, counted from the lowest
    is_solid: bool = True


class Cube(Game):
    """The agent of one area. Its state is a row of the arena's arrays."""

    def __init__(self, arena: "Arena", area: int) -> None:
        super().__init__(arena.academy)
        self.arena = arena
        self.area = area
        self.behavior = arena.behavior
        self.branches = (arena.action_count,)
        self._names = [*(f"RayPerceptionSensor{level}" for level in range(arena.ray_sensors)), "VectorSensor"]

    def on_episode_begin(self) -> None:
        self.arena.begin(self.area)

    def observe(self) -> list[Sensor]:
        stacks = zip(self.arena.stacks, self._names, strict=False)
        return [Vector(stack[self.area].tolist(), name=name) for stack, name in stacks]

    def on_action(self, continuous: list[float], discrete: list[int]) -> None:
        self.arena.actions[self.area] = discrete[0]

    def heuristic(self) -> Action:
        return [], [self.arena.scripted_action(self.area)]


class Arena(Scene):
    """All areas of a scene. One step is one decision, and an episode that times out has paid -1 in step penalties."""

    behavior: str
    goal: float  # the mean return that counts as learned
    areas: int  # unless `--agents` is given
    action_count: int
    max_decisions: int
    layout: tuple[Box, ...]
    tags: int
    ray_sensors: int
    ray_degrees: tuple[float, ...]
    ray_length: float
    stacked: int  # observations in each sensor, the oldest first
    top_speed: float  # in units a decision
    inertia: float  # the share of its velocity that a cube keeps in a decision
    turn_degrees: float

    def __init__(self, academy: World, options: Namespace) -> None:
        super().__init__(academy, options)
        count = options.agents
        layout = np.array(self.layout, float)
        self.centers = np.tile(layout[:, :2], (count, 1, 1))
        self.halves = layout[:, 2:4] + RADIUS  # so that cubes and rays can be treated as points
        self.solid = np.flatnonzero(layout[:, 6])
        self.positions = np.zeros((count, 2))
        self.velocities = np.zeros((count, 2))
        self.headings = np.zeros(count)
        self.ages = np.zeros(count, int)
        self.actions = np.zeros(count, int)
        self._angles = np.radians(self.ray_degrees)
        self._too_low = np.where(layout[:, 5] > np.arange(self.ray_sensors)[:, None], 0, np.inf)[:, None, None]
        self._codes = np.eye(self.tags + 2)[[*layout[:, 4].astype(int), self.tags]]  # by box, and last for a miss
        self.stacks = [np.tile(values, self.stacked) for values in self.sense(slice(None))]
        self.cubes = [Cube(self, area) for area in range(count)]
        for cube in self.cubes:
            cube.enable()

    def place(self, area: int) -> None:
        """Set the area's cube and objects for a new episode."""
        raise NotImplementedError

    def outcomes(self) -> np.ndarray:
        """Apply the scene's rules after a move. Return each area's final reward, or 0 where the episode goes on."""
        raise NotImplementedError

    def scripted_action(self, area: int) -> int:
        """Return the action of a player that knows where everything is. It clears the goal."""
        raise NotImplementedError

    def begin(self, area: int) -> None:
        self.velocities[area] = self.ages[area] = self.actions[area] = 0
        self.headings[area] = self.rng.uniform(-math.pi, math.pi)
        self.place(area)
        for stack in self.stacks:
            stack[area] = 0
        self._observe(slice(area, area + 1))

    def after_actions(self) -> None:
        self.headings += math.radians(self.turn_degrees) * TURNS[self.actions]
        thrusts = THRUSTS[self.actions] * np.exp(1j * self.headings) * self.top_speed * (1 - self.inertia)
        self.velocities = self.inertia * self.velocities + thrusts.view(float).reshape(-1, 2)
        for axis in range(2):
            self.move(axis)
        self.ages += 1
        outcomes = self.outcomes().tolist()
        self._observe(slice(None))
        for cube, outcome, age in zip(self.cubes, outcomes, self.ages.tolist(), strict=True):
            cube.add_reward(outcome - 1 / self.max_decisions)
            if outcome or age == self.max_decisions:
                cube.end_episode(timed_out=not outcome)

    def move(self, axis: int) -> None:
        """Move the cubes along one axis, as far as the solid boxes let them."""
        speeds = self.velocities[:, axis]
        signs = np.sign(speeds)
        offsets = self.centers[:, self.solid] - self.positions[:, None]
        room = boxes.gaps(offsets, self.halves[self.solid], axis, signs).min(1)
        self.positions[:, axis] += signs * np.minimum(np.abs(speeds), room)
        speeds[np.abs(speeds) > room] = 0

    def touches(self, box: int) -> np.ndarray:
        return (np.abs(self.centers[:, box] - self.positions) < self.halves[box] + 0.01).all(1)

    def sense(self, areas: slice) -> list[np.ndarray]:
        """Return each sensor's values. As in Unity, a ray gives each tag, a miss, and the share of its length."""
        offsets = self.centers[areas] - self.positions[areas, None]
        distances = boxes.ray_distances(offsets, self.halves, self.headings[areas, None] + self._angles) + self._too_low
        shares = np.minimum(distances.min(-1) / self.ray_length, 1)
        rays = self._codes[np.where(shares < 1, distances.argmin(-1), -1)]
        rays[..., -1] = shares
        return list(rays.reshape(self.ray_sensors, len(offsets), len(self._angles) * (self.tags + 2)))

    def drive_to(self, area: int, target: complex, speed: float) -> int:
        """Return the action that best brings the cube's velocity to `speed`, toward `target`."""
        way = target - complex(*self.positions[area])
        wanted = cmath.rect(min(speed, 0.3 * abs(way)), cmath.phase(way))
        error = (wanted - self.inertia * complex(*self.velocities[area])) * cmath.rect(1, -self.headings[area])
        if abs(cmath.phase(error)) < 0.5:
            return FORWARD
        if abs(cmath.phase(error)) > math.pi - 0.5:
            return BACK
        return TURN_LEFT if error.imag > 0 else TURN_RIGHT

    def _observe(self, areas: slice) -> None:
        for stack, values in zip(self.stacks, self.sense(areas), strict=True):
            stack[areas] = np.concatenate([stack[areas, values.shape[1] :], values], axis=1)
