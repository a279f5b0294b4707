"""A behavior's training curves, for the dashboard and the report."""

import math
from pathlib import Path

from rltrain.report import stats
from rltrain.report.tensorboard import read_scalars

MAX_POINTS = 600
LOSSES = "Losses/"


class Curves:
    """Holds each curve's (step, value) pairs in `points`. Lists are replaced whole, so other threads can read them."""

    def __init__(self) -> None:
        self.points: dict[str, list[tuple[int, float]]] = {}

    def add(self, name: str, step: int, value: float | None) -> None:
        """Add a point, unless `value` is None or the curve already has a point at or after `step`."""
        if value is not None and not (name in self.points and self.points[name][-1][0] >= step):
            self._extend(name, [(step, value)])

    def add_history(self, folder: Path, last_step: int) -> None:
        """Read the curves from TensorBoard's events, for a resumed checkpoint that stores none."""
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
            self._extend(name, [(step, value) for step, value in values.items() if step <= last_step])

    def _extend(self, name: str, new: list[tuple[int, float]]) -> None:
        if new := [(step, value) for step, value in new if math.isfinite(value)]:
            points = self.points.get(name, []) + new
            self.points[name] = _thinned(points) if len(points) > MAX_POINTS else points


def _thinned(points: list[tuple[int, float]]) -> list[tuple[int, float]]:
    """Thin out a curve: keep the first point, and the last point in each equal interval of steps."""
    interval = points[-1][0] // (MAX_POINTS // 2) + 1
    return [points[0], *{step // interval: (step, value) for step, value in points[1:]}.values()]
