"""Demonstrations as a buffer that batches are drawn from."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from rltrain.demos.recording import Recording
from rltrain.experience.batch import Batch
from rltrain.experience.buffer import AgentBuffer
from rltrain.specs import BehaviorSpec


class Demonstrations(AgentBuffer):
    """Recordings end to end. `transitions` are the rows that have an action and an outcome."""

    def __init__(self, recordings: Sequence[Recording], spec: BehaviorSpec, memory_size: int = 0) -> None:
        """`spec` is that of the agent that will learn from them."""
        super().__init__(spec, sum(len(each.steps) for each in recordings), memory_size)
        for recording in recordings:
            self._append(recording)
        self.transitions = np.flatnonzero(self["next"] >= 0)
        for branch, columns in enumerate(spec.actions.branch_slices):  # what was done must have been allowed
            self["mask"][np.arange(self.size), columns.start + self["discrete"][:, branch]] = True

    def sample(self, count: int, rng: np.random.Generator) -> Batch:
        return Batch(self, rng.choice(self.transitions, count))

    def _append(self, recording: Recording) -> None:
        steps = recording.steps
        rows = self._allocate(len(recording.steps))
        for name, values in zip(self.sensor_columns, steps.observations, strict=True):
            self[name][rows] = _as_type(values, self[name].dtype)
        self["mask"][rows] = steps.mask if recording.spec.actions == self.spec.actions else True
        self["env_continuous"][rows], self["discrete"][rows] = recording.actions
        leads_on = np.append(steps.status[:-1] == 0, False)  # never across an ending, nor into the next file
        self["next"][rows] = np.where(leads_on, rows + 1, -1)
        self["reward"][rows[:-1]] = (steps.reward + steps.group_reward)[1:]
        self["status"][rows[:-1]] = steps.status[1:]
        self["age"][rows] = rows - np.maximum.accumulate(np.where(np.roll(leads_on, 1), 0, rows))


def _as_type(values: np.ndarray, dtype: np.dtype) -> np.ndarray:
    """One file may hold a camera as PNG, and another as floats."""
    if values.dtype == dtype:
        return values
    return (values.clip(0, 1) * 255).round() if dtype == np.uint8 else values / 255
