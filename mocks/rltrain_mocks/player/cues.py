"""One of four cues is shown through a sensor, and must be named, at once or later. The best return is 1."""

from argparse import Namespace

import numpy as np

from rltrain_mocks.player.game import Agent, Scene, World
from rltrain_mocks.player.sensors import Camera, Entities, Sensor, Vector

SENSORS = ["vector", "goal", "entities", "png", "floats"]
CUES = 4
LEVELS = (-0.6, -0.2, 0.2, 0.6)  # each cue's continuous answer


def picture(cue: int | None, pixels: int) -> np.ndarray:
    """[H, W, 3]: a red square in the cue's corner, and a blue one in the opposite corner."""
    image = np.full((pixels, pixels, 3), 40, np.uint8)
    half = pixels // 2
    for corner, channel in () if cue is None else ((cue, 0), (3 - cue, 2)):
        top = corner // 2 * half
        left = corner % 2 * half
        image[top : top + half, left : left + half, channel] = 255
    return image


class Reader(Agent):
    """Sees the cue for one step, waits out the delay, and answers."""

    behavior = "Cue"

    def __init__(self, academy: World, options: Namespace) -> None:
        super().__init__(academy)
        self.options = options
        self.continuous = int(options.actions != "discrete")
        self.branches = (CUES,) if options.actions != "continuous" else ()

    def on_episode_begin(self) -> None:
        self.cue = self.rng.randrange(CUES)
        self.waited = 0
        self.has_looked = False

    def observe(self) -> list[Sensor]:
        self.has_looked = True
        cue = self.cue if self.waited == 0 else None
        kind = self.options.sensor
        clock = Vector([self.waited / max(self.options.delay, 1)])
        if kind in ("png", "floats"):
            return [Camera(picture(cue, self.options.pixels), png=kind == "png"), clock]
        if kind != "entities":
            return [Vector(_one_hot(cue), is_goal=kind == "goal"), clock]
        decoys = [[-1.0, *_one_hot(self.rng.randrange(CUES))] for _ in range(self.rng.randint(1, 5))]
        decoys.insert(self.rng.randint(0, len(decoys)), [1.0, *_one_hot(cue)])
        return [Entities(decoys, capacity=8, features=1 + CUES), clock]

    def on_action(self, continuous: list[float], discrete: list[int]) -> None:
        if self.waited < self.options.delay:
            self.waited += self.has_looked  # the action after a reset comes before the cue was shown
            return
        scores = [float(choice == self.cue) for choice in discrete]
        scores += [1 - abs(value - LEVELS[self.cue]) for value in continuous]
        self.reward += sum(scores) / len(scores)
        self.end_episode()


class CueScene(Scene):
    """A reader in each area."""

    def __init__(self, academy: World, options: Namespace) -> None:
        super().__init__(academy, options)
        for _ in range(options.agents):
            Reader(academy, options).enable()


def _one_hot(cue: int | None) -> list[float]:
    return [float(cue == each) for each in range(CUES)]
