"""Holds recorded episodes, and samples batches from them for imitation learning."""

from __future__ import annotations

import operator
from collections.abc import Sequence

import attrs
import numpy as np

from rltrain.experience.batch import Batch
from rltrain.experience.buffer import AgentBuffer
from rltrain.specs import Actions, BehaviorSpec, Steps


@attrs.frozen(eq=False)
class Recording:
    """One agent's recorded steps, in order. As in `Steps`, a row's reward belongs to the previous action."""

    behavior: str
    spec: BehaviorSpec
    steps: Steps
    actions: Actions[np.ndarray]  # the action taken on each row's observation, on the environment's scale

    def suits(self, spec: BehaviorSpec) -> bool:
        """Whether the recording has the sensors and actions of `spec`.

        Its discrete branches may be smaller, because their sizes are guessed if the demo lacks them.
        """
        own = self.spec.actions.branches
        other = spec.actions.branches
        is_within = len(own) == len(other) and all(map(operator.le, own, other))
        actions = attrs.evolve(self.spec.actions, branches=other if is_within else own)
        return attrs.evolve(self.spec, actions=actions).fits(spec)


def widest_spec(recordings: Sequence[Recording]) -> BehaviorSpec:
    """Return the first recording's spec, with each branch at its largest size in any recording."""
    first = recordings[0].spec
    sizes = [each.spec.actions.branches for each in recordings]
    alike = [each for each in sizes if len(each) == len(sizes[0])]
    return attrs.evolve(first, actions=attrs.evolve(first.actions, branches=tuple(map(max, zip(*alike, strict=True)))))


class Demonstrations(AgentBuffer):
    """A buffer that holds several recordings. `transitions` lists the rows that have an action and a next step."""

    def __init__(self, recordings: Sequence[Recording], spec: BehaviorSpec, memory_size: int = 0) -> None:
        """`spec` is the spec of the agent that will learn from the recordings."""
        super().__init__(spec, sum(len(each.steps) for each in recordings), memory_size)
        for recording in recordings:
            self._append(recording)
        self.transitions = np.flatnonzero(self["next"] >= 0)
        for branch, columns in enumerate(spec.actions.branch_slices):  # unmask each action that the demo took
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
        has_next = np.append(steps.status[:-1] == 0, False)  # the last row of an episode or a file has no next row
        self["next"][rows] = np.where(has_next, rows + 1, -1)
        self["reward"][rows[:-1]] = (steps.reward + steps.group_reward)[1:]
        self["status"][rows[:-1]] = steps.status[1:]
        self["age"][rows] = rows - np.maximum.accumulate(np.where(np.roll(has_next, 1), 0, rows))


def _as_type(values: np.ndarray, dtype: np.dtype) -> np.ndarray:
    """Convert pixels between uint8 and float, as demos may store the same camera either way."""
    if values.dtype == dtype:
        return values
    return (values.clip(0, 1) * 255).round() if dtype == np.uint8 else values / 255
