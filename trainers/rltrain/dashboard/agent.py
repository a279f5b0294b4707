"""What one agent sees and does just now."""

import io
from typing import Any

import numpy as np

from rltrain.algorithms.base.trainer import Trainer
from rltrain.experience.batch import Batch
from rltrain.experience.buffer import AgentBuffer
from rltrain.play import capture
from rltrain.play.sampler import Block


def picture(rendering: np.ndarray | None, block: Block) -> bytes | None:
    """A PNG, for the block's first deciding agent."""
    assert block.steps
    frame = capture.frame_in(rendering, block, block.steps.endings)
    if frame is None:
        return None
    capture.enlarged(frame).save(file := io.BytesIO(), "PNG", compress_level=1)
    return file.getvalue()


def decision(trainer: Trainer, block: Block) -> dict[str, Any]:
    """That of the block's first deciding agent."""
    assert block.steps and block.decisions
    mask = block.steps.mask[block.steps.endings]
    choices = zip(block.decisions.action.discrete[0].tolist(), trainer.spec.actions.branch_slices, strict=True)
    return {
        "continuous": block.decisions.env_continuous[0].tolist(),
        "branches": [{"chosen": chosen, "allowed": mask[columns].tolist()} for chosen, columns in choices],
        "distribution": _value_distribution(trainer, block),
    }


def _value_distribution(trainer: Trainer, block: Block) -> list[list[float]] | None:
    assert block.steps
    tick = AgentBuffer(trainer.spec, len(block.steps), trainer.policy.body.memory_size)
    tick.device = trainer.device
    tick.add(block.steps, block.decisions)
    found = trainer.value_distribution(Batch(tick, np.array([block.steps.endings])))
    return found and [np.nan_to_num(each).tolist() for each in found]
