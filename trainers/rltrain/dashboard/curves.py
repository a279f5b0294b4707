"""One behavior's curves, at a size that does not grow with the run."""

import math
from collections.abc import Mapping
from pathlib import Path

from rltrain.report import stats
from rltrain.report.tensorboard import read_scalars

MAX_POINTS = 600
LOSSES = "Losses/"


class Curves:
    """`points` has each curve's (step, value) pairs. A list in it is replaced, never changed."""

    def __init__(self) -> None:
        self.points: dict[str, list[tuple[int, float]]] = {}

    def add(self, name: str, step: int, value: float | None) -> None:
        """A step that the curve has reached already gets no second point."""
        if value is not None and not (name in self.points and self.points[name][-1][0] >= step):
            self._extend(name, [(step, value)])

    def add_history(self, folder: Path, last_step: int, stored: Mapping[str, list[tuple[int, float]]]) -> None:
        """From earlier starts: the points that a checkpoint has `stored`, and the summaries that came after them."""
        self.points |= stored
        scalars = read_scalars(folder)
        group_rewards = scalars.get(stats.GROUP_REWARD, {})
        rewards = {step: own + group_rewards.get(step, 0) for step, own in scalars.get(stats.REWARD, {}).items()}
        curves = {
            **{tag: values for tag, values in scalars.items() if tag.startswith(LOSSES)},
            "Reward": rewards,
            "ELO": scalars.get(stats.ELO, {}),
            "Evaluation": scalars.get(stats.EVALUATION_REWARD, {}),
        }
        for name, values in curves.items():
            reached = stored[name][-1][0] if name in stored else -1
            self._extend(name, [(step, value) for step, value in values.items() if reached < step <= last_step])

    def _extend(self, name: str, new: list[tuple[int, float]]) -> None:
        if new := [(step, value) for step, value in new if math.isfinite(value)]:
            points = self.points.get(name, []) + new
            self.points[name] = _thinned(points) if len(points) > MAX_POINTS else points


def _thinned(points: list[tuple[int, float]]) -> list[tuple[int, float]]:
    """The first point, and the last of each stretch of steps. So a long run keeps its start as finely as its end."""
    stretch = points[-1][0] // (MAX_POINTS // 2) + 1
    return [points[0], *{step // stretch: (step, value) for step, value in points[1:]}.values()]
