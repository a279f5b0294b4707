"""Prepares what the dashboard shows of one agent: its view and its action."""

import io
from typing import Any

import numpy as np

from rltrain.algorithms.base.trainer import Trainer
from rltrain.experience.batch import Batch
from rltrain.experience.buffer import AgentBuffer
from rltrain.play import capture
from rltrain.play.messages import Block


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
