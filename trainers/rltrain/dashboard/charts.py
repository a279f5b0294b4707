"""Prepares the data that the page draws for a behavior: its training curves, and one agent's view and action."""

import io
import math
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from rltrain.algorithms.base.trainer import Trainer
from rltrain.experience.batch import Batch
from rltrain.experience.buffer import AgentBuffer
from rltrain.play import capture
from rltrain.play.messages import Block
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

    def add_history(self, folder: Path, last_step: int, stored: Mapping[str, list[tuple[int, float]]]) -> None:
        """Restore the curves of a resumed run, from the checkpoint's `stored` points and later TensorBoard events."""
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
    """Thin out a curve: keep the first point, and the last point in each equal interval of steps."""
    interval = points[-1][0] // (MAX_POINTS // 2) + 1
    return [points[0], *{step // interval: (step, value) for step, value in points[1:]}.values()]


def picture(rendering: np.ndarray | None, block: Block) -> bytes | None:
    """Return a PNG of the env or of the first deciding agent's camera, or None if there is no image."""
    assert block.steps
    frame = capture.frame_in(rendering, block, block.steps.endings)
    if frame is None:
        return None
    capture.enlarged(frame).save(file := io.BytesIO(), "PNG", compress_level=1)
    return file.getvalue()


def decision(trainer: Trainer, block: Block) -> dict[str, Any]:
    """Describe the action of the block's first deciding agent, for the page."""
    assert block.steps and block.decisions
    mask = block.steps.mask[block.steps.endings]
    choices = zip(block.decisions.action.discrete[0].tolist(), trainer.spec.actions.branch_slices, strict=True)
    return {
        "continuous": block.decisions.env_continuous[0].tolist(),
        "branches": [{"chosen": chosen, "allowed": mask[columns].tolist()} for chosen, columns in choices],
        "distribution": _value_distribution(trainer, block),
    }


def _value_distribution(trainer: Trainer, block: Block) -> list[list[float]] | None:
    """Return the possible returns and their probabilities, or None if the critic is not distributional."""
    if not hasattr(trainer, "value_distribution"):
        return None
    assert block.steps
    tick = AgentBuffer(trainer.spec, len(block.steps), trainer.policy.body.memory_size)
    tick.device = trainer.device
    tick.add(block.steps, block.decisions)
    found = trainer.value_distribution(Batch(tick, np.array([block.steps.endings])))
    return [np.nan_to_num(each).tolist() for each in found]
