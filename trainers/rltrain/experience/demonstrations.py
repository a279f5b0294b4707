"""Demonstrations as a buffer, from Unity's `.demo` files or a Minari dataset."""

from __future__ import annotations

import operator
from collections.abc import Sequence
from pathlib import Path

import attrs
import numpy as np

from rltrain.errors import UserError
from rltrain.experience.batch import Batch
from rltrain.experience.buffer import AgentBuffer
from rltrain.specs import Actions, BehaviorSpec, Steps


@attrs.frozen(eq=False)
class Recording:
    """One agent's records in order. As in a live tick, a record's reward is for the action before it."""

    behavior: str
    spec: BehaviorSpec
    steps: Steps
    actions: Actions[np.ndarray]  # taken on each record's observation, on the environment's scale

    def suits(self, spec: BehaviorSpec) -> bool:
        """A branch may be smaller in a demo, as Unity does not store the sizes of an actuator's."""
        own, other = self.spec.actions.branches, spec.actions.branches
        is_within = len(own) == len(other) and all(map(operator.le, own, other))
        actions = attrs.evolve(self.spec.actions, branches=other if is_within else own)
        return attrs.evolve(self.spec, actions=actions).fits(spec)


class Demonstrations(AgentBuffer):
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
        steps, rows = recording.steps, self._allocate(len(recording.steps))
        for name, values in zip(self.sensor_columns, steps.observations, strict=True):
            self[name][rows] = _as_type(values, self[name].dtype)
        self["mask"][rows] = steps.mask if recording.spec.actions == self.spec.actions else True
        self["env_continuous"][rows], self["discrete"][rows] = recording.actions
        leads_on = np.append(steps.status[:-1] == 0, False)  # never across an ending, nor into the next file
        self["next"][rows] = np.where(leads_on, rows + 1, -1)
        self["reward"][rows[:-1]] = (steps.reward + steps.group_reward)[1:]
        self["status"][rows[:-1]] = steps.status[1:]
        self["age"][rows] = rows - np.maximum.accumulate(np.where(np.roll(leads_on, 1), 0, rows))


def widest_spec(recordings: Sequence[Recording]) -> BehaviorSpec:
    """The first recording's spec, with each branch as large as any recording has it."""
    first = recordings[0].spec
    sizes = [each.spec.actions.branches for each in recordings]
    alike = [each for each in sizes if len(each) == len(sizes[0])]
    return attrs.evolve(first, actions=attrs.evolve(first.actions, branches=tuple(map(max, zip(*alike, strict=True)))))


def _as_type(values: np.ndarray, dtype: np.dtype) -> np.ndarray:
    """One file may hold a camera as PNG, and another as floats."""
    if values.dtype == dtype:
        return values
    return (values.clip(0, 1) * 255).round() if dtype == np.uint8 else values / 255


def read_recordings(path: str, image_order: str = "auto") -> list[Recording]:
    """From a `.demo` file, a folder of them, or `minari:DATASET_ID`."""
    from rltrain.experience import demo_file, minari_dataset

    if path.startswith("minari:"):
        return minari_dataset.read(path.removeprefix("minari:"))
    place = Path(path).expanduser()
    if not place.exists():
        raise UserError(f"demo_path: {path} does not exist. A relative path starts from {Path.cwd()}.")
    files = [place]
    if place.is_dir():  # macOS leaves "._" files beside the real ones
        files = sorted(each for each in place.iterdir() if each.suffix.lower() == ".demo" and each.name[:2] != "._")
    if not files:
        raise UserError(f"demo_path: the folder {path} holds no .demo file.")
    recordings = [demo_file.read(file, image_order) for file in files]
    spec = widest_spec(recordings)
    for file, recording in zip(files, recordings, strict=True):
        if not recording.suits(spec):
            table = recordings[0].spec.beside(recording.spec, (files[0].name, file.name))
            raise UserError(f"The demos in {path} are of different agents. Keep one kind to a folder.\n{table}")
    if not any((each.steps.status[:-1] == 0).any() for each in recordings):
        raise UserError(f"{path} holds no complete step. Record for longer.")
    return recordings
