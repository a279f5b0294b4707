"""Walk along a ledge to a flag. It is a sound scene until `--flaw` gives it one of the faults that people make."""

from argparse import Namespace

from rltrain_mocks.player.game import Agent, Scene, World
from rltrain_mocks.player.sensors import Sensor, Vector

FLAWS = [
    *("space-size", "cached-input", "world-coordinates", "nan", "no-reward", "flat-reward", "endless", "instant"),
    *("dying-pays", "huge-rewards", "tiny-rewards", "late-reward"),
]
MAX_STEPS = {"endless": 0, "instant": 1, "late-reward": 60}


class Walker(Agent):
    """Sees its place, the flag's, and three rays of one tag, of which the last never hits anything."""

    behavior = "Ledge"
    continuous = 1

    def __init__(self, academy: World, flaw: str | None) -> None:
        super().__init__(academy)
        self.flaw = flaw
        self.max_step = MAX_STEPS.get(flaw or "", 30)

    def on_episode_begin(self) -> None:
        self.place = self.rng.uniform(-0.3, 0.3)
        self.flag = self.rng.choice([-1, 1]) * self.rng.uniform(0.6, 0.9)

    def observe(self) -> list[Sensor]:
        place = float("nan") if self.flaw == "nan" and self.steps == 3 else self.place
        values = [place + 500 * (self.flaw == "world-coordinates"), 0.5 if self.flaw == "cached-input" else self.flag]
        rays: list[float] = []
        for distance in (self.flag - self.place, self.place - self.flag, -1):
            rays += [1.0, 0.0, distance] if 0 < distance < 1 else [0.0, 1.0, 1.0]
        return [Vector(values + [0.0, 0.0] * (self.flaw == "space-size")), Vector(rays)]

    def on_action(self, continuous: list[float], discrete: list[int]) -> None:
        self.place = max(-1, min(1, self.place + 0.3 * continuous[0]))
        is_there = abs(self.flag - self.place) < 0.15
        if self.flaw in ("no-reward", "flat-reward"):
            self.reward += 0.1 * (self.flaw == "flat-reward")
        elif self.flaw == "late-reward":
            self.reward += self.place * self.flag * (self.steps + 1 == self.max_step)
        elif self.flaw == "dying-pays":
            self.reward -= 0.1
            if abs(self.place) == 1:
                self.end_episode()
        else:
            scale = {"huge-rewards": 1e4, "tiny-rewards": 1e-4}.get(self.flaw or "", 1)
            self.reward += scale * (1.0 if is_there else -0.01)
            if is_there and self.flaw != "endless":
                self.end_episode()


class LedgeScene(Scene):
    """A ledge for each agent."""

    def __init__(self, academy: World, options: Namespace) -> None:
        super().__init__(academy, options)
        for _ in range(options.agents):
            Walker(academy, options.flaw).enable()
