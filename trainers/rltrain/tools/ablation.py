"""Finds the inputs that an agent needs, by measuring the score that it loses when each is hidden (an ablation)."""

import functools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Literal

import attrs
import numpy as np

from rltrain.diagnosis.scene import SensorRange
from rltrain.errors import RltrainError
from rltrain.play.evaluation import Score, evaluate
from rltrain.play.playback import Playback
from rltrain.specs import Steps
from rltrain.tools.ranking import PATIENCE
from rltrain.transfer.matching import stacks_of

# Thresholds for the score that is lost when one input is hidden, as fractions of the loss when all are hidden. Above
# NEEDED_ABOVE the input is "needed", and below UNUSED_BELOW it is "unused".
NEEDED_ABOVE = 0.02
UNUSED_BELOW = 0.1
RETRY_FACTOR = 4  # an unclear result is measured again, with this many times the episodes

Places = dict[int, list[int]]  # by sensor index, the values or channels to hide


@attrs.frozen
class Loss:
    """The score lost when a sensor, or a part of one, is hidden. The true loss is within ± `ci95` of it."""

    sensor: str
    index: int | None  # a single value's position within one stacked frame; None for other parts
    score_lost: float
    ci95: float
    verdict: Literal["needed", "unused", "unclear", "constant"]
    part: str  # such as "value 3" or "tag 0"; "all" for a whole sensor
    indices: list[int]  # all positions that were hidden


def parts_of(sensor: SensorRange) -> Iterator[tuple[str, int | None, list[int]]]:
    """Yield the name, index and positions of each part of a sensor that can be removed in Unity's Inspector."""
    stacks = stacks_of(sensor.spec)
    places = np.arange(sensor.spec.shape[0]).reshape(stacks, -1)  # the oldest stack comes first
    if sensor.spec.kind == "vector":
        width = 0 if sensor.is_binary.all() else sensor.ray_width
        if width and places.shape[1] % (2 * width) == width:  # Unity casts an odd number of rays
            rays = places.reshape(stacks, -1, width)
            yield from ((f"tag {tag}", None, rays[..., tag].ravel().tolist()) for tag in range(width - 2))
            yield from ((f"ray {ray}", None, rays[:, ray].ravel().tolist()) for ray in range(rays.shape[1]))
        else:
            yield from ((f"value {index}", index, own.tolist()) for index, own in enumerate(places.T))
    for count in range(1, stacks):
        yield f"oldest {count} of {stacks} stacks", None, places[:count].ravel().tolist()


class Ablation:
    """Plays one behavior with some inputs hidden: at each step, they are replaced from a random row of `samples`.

    So a hidden input keeps its usual range but says nothing about the game, and hiding pure noise changes nothing.
    If the behavior has several `teams`, only the first is scored, and the others see everything.
    """

    def __init__(
        self, playback: Playback, behavior: str, samples: list[np.ndarray], teams: Sequence[int], episodes: int
    ) -> None:
        self._playback = playback
        self._behavior = behavior
        self._samples = samples  # [n, *shape] per sensor
        self._teams = teams
        self._episodes = episodes
        self._rng = np.random.default_rng(0)
        self._whole = {index: list(range(each.shape[1])) for index, each in enumerate(samples)}
        self.score = self._play({}, RETRY_FACTOR * episodes)
        self.blind_score = self._play(self._whole, episodes)

    def losses(self, sensors: Sequence[SensorRange], show: Callable[[float], None]) -> tuple[list[Loss], list[Loss]]:
        """Return the loss of each whole sensor, and of each part, largest first. A sensor with no parts is in both."""
        wholes, parts = [], []
        for number, sensor in enumerate(sensors):
            wholes.append(whole := self._loss(number, sensor, "all", None, self._whole[number]))
            own = list(parts_of(sensor))
            parts += [whole] * (not own)
            for done, (name, index, places) in enumerate(own):
                show((number + done / len(own)) / len(sensors))
                if places == whole.indices:
                    parts.append(attrs.evolve(whole, part=name, index=index))
                else:
                    parts.append(self._loss(number, sensor, name, index, places))
        return sorted(wholes, key=lambda each: -each.score_lost), sorted(parts, key=lambda each: -each.score_lost)

    def _loss(self, number: int, sensor: SensorRange, part: str, index: int | None, places: list[int]) -> Loss:
        loss = functools.partial(Loss, sensor.spec.name or f"obs_{number}", index, part=part, indices=places)
        if sensor.spec.kind != "entities" and sensor.is_constant[places].all():
            return loss(0.0, 0.0, "constant")
        at_stake = abs(self.score.mean - self.blind_score.mean)
        for episodes in (self._episodes, RETRY_FACTOR * self._episodes):
            hidden = self._play({number: places}, episodes)
            lost = self.score.mean - hidden.mean
            noise = math.hypot(self.score.ci95, hidden.ci95)
            if lost - noise > NEEDED_ABOVE * at_stake:
                return loss(lost, noise, "needed")
            if lost + noise <= UNUSED_BELOW * at_stake:
                return loss(lost, noise, "unused")
        return loss(lost, noise, "unclear")

    def _play(self, hidden: Places, episodes: int) -> Score:
        playback, name = self._playback, self._behavior
        seeing = playback.policies[name]
        playback.restart(learning_team=self._teams[0], opponents={name: seeing} if len(self._teams) > 1 else {})
        playback.policies[name] = attrs.evolve(seeing, hide=functools.partial(self._hide, hidden))
        scores = evaluate(playback, episodes, behaviors=[name], patience=PATIENCE)
        playback.policies[name] = seeing
        if name not in scores:
            raise RltrainError(f"No agent of '{name}' played after a reset. Have the scene add them on each reset.")
        return scores[name]

    def _hide(self, hidden: Places, steps: Steps) -> Steps:
        observations = list(steps.observations)
        rows = self._rng.integers(len(self._samples[0]), size=(len(steps), 1))
        for sensor, places in hidden.items():
            observations[sensor] = observations[sensor].copy()
            observations[sensor][:, places] = self._samples[sensor][rows, places]
        return attrs.evolve(steps, observations=observations)
