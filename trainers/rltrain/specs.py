"""What environments and trainers exchange: the shape of a behavior, and one tick of its agents."""

from __future__ import annotations

import math
from collections.abc import Sequence
from enum import IntEnum
from itertools import accumulate, pairwise
from typing import Any, Generic, Literal, NamedTuple, TypeVar

import attrs
import numpy as np

Array = TypeVar("Array")
ActionKind = Literal["continuous", "discrete", "hybrid"]


@attrs.frozen
class ObservationSpec:
    """One sensor: a vector (n,), a zero-padded list of entities (N, F), or an image (C, H, W)."""

    shape: tuple[int, ...]
    name: str = ""
    dtype: Literal["float32", "uint8"] = "float32"  # uint8 is for images, and stands for 0 to 1
    is_goal: bool = False
    scale: float = 1.0  # networks multiply it by this. See `checkpoint.as_formerly_decoded`
    # In a Python env's own space, before it was flattened or its channels were moved.
    declared_shape: tuple[int, ...] | None = attrs.field(default=None, eq=False, repr=False)

    @property
    def kind(self) -> Literal["vector", "entities", "image"]:
        """By the number of axes."""
        return ("vector", "entities", "image")[len(self.shape) - 1]

    def __str__(self) -> str:
        return f"{self.name} {'goal ' * self.is_goal}{self.kind} {list(self.shape)}".strip()


@attrs.frozen
class ActionSpec:
    """A number of continuous actions, and the size of each discrete branch."""

    continuous: int = 0
    branches: tuple[int, ...] = ()

    @property
    def kind(self) -> ActionKind:
        if self.continuous and self.branches:
            return "hybrid"
        return "continuous" if self.continuous else "discrete"

    @property
    def flat_size(self) -> int:
        """The width of an action with each branch one-hot."""
        return self.continuous + sum(self.branches)

    @property
    def branch_slices(self) -> list[slice]:
        """Where each branch lies in an array that holds all branches side by side."""
        return [slice(start, end) for start, end in pairwise(accumulate(self.branches, initial=0))]

    def idle(self, mask: np.ndarray) -> Actions[np.ndarray]:
        """Zeros and each branch's first allowed choice, for agents that need an action but get no say."""
        discrete = np.zeros((len(mask), len(self.branches)), np.int64)
        for branch, columns in enumerate(self.branch_slices):
            discrete[:, branch] = mask[:, columns].argmax(axis=1)
        return Actions(np.zeros((len(mask), self.continuous), np.float32), discrete)

    def __str__(self) -> str:
        return f"{self.continuous} continuous, branches {list(self.branches)}"


@attrs.frozen
class EnvSpaces:
    """A Gymnasium or PettingZoo env's own spaces, as `envs/space_json.py` writes them."""

    observation: str
    action: str
    unusable: tuple[str, ...] = ()  # the names of the observation's parts that became no sensor
    # PettingZoo agents that share a behavior but not their spaces: each one's name, observation and action.
    agents: tuple[tuple[str, str, str], ...] = ()
    # Of the env's normalizing wrappers, as `envs/running_statistics.py` writes them. They change during training.
    statistics: str | None = attrs.field(default=None, eq=False)
    # A Gymnasium env's action space as declared. Under ClipAction, or with huge bounds, `action` has other bounds.
    declared_action: str | None = attrs.field(default=None, eq=False)

    def by_agent(self) -> dict[str, EnvSpaces]:
        """Empty if all agents have the same spaces."""
        return {name: EnvSpaces(observation, action) for name, observation, action in self.agents}


@attrs.frozen
class BehaviorSpec:
    """The sensors and actions that all agents of one behavior share."""

    observations: tuple[ObservationSpec, ...]  # one for each sensor
    actions: ActionSpec
    unity_version: str | None = None  # of com.unity.ml-agents; the exported graph depends on it
    spaces: EnvSpaces | None = attrs.field(default=None, eq=False, repr=False)

    def fits(self, other: BehaviorSpec) -> bool:
        """Whether one network can serve both. Names and pixel types may differ."""
        shapes, other_shapes = ([sensor.shape for sensor in spec.observations] for spec in (self, other))
        return shapes == other_shapes and self.actions == other.actions

    def advice(self, for_unity: str, for_python: str) -> str:
        """The wording of a message that suits this kind of environment."""
        return for_unity if self.unity_version else for_python

    def with_statistics(self, statistics: str | None) -> BehaviorSpec:
        """A copy whose `spaces`, if it has any, hold these."""
        return attrs.evolve(self, spaces=self.spaces and attrs.evolve(self.spaces, statistics=statistics))

    def with_action_scale_of(self, trained: BehaviorSpec) -> BehaviorSpec:
        """A policy that learned on the declared bounds keeps them. So does one that stored no spaces."""
        own = self.spaces
        if not (own and own.declared_action) or (trained.spaces and trained.spaces.action != own.declared_action):
            return self
        return attrs.evolve(self, spaces=attrs.evolve(own, action=own.declared_action))

    def can_share_arrays_with(self, other: BehaviorSpec) -> bool:
        return self.fits(other) and all(
            a.dtype == b.dtype for a, b in zip(self.observations, other.observations, strict=True)
        )

    def beside(self, other: BehaviorSpec, titles: tuple[str, str]) -> str:
        """A table of both specs, sensor by sensor, with the differences marked."""
        rows = [("", *titles, False)]
        for index in range(max(len(self.observations), len(other.observations))):
            pair = [spec.observations[index : index + 1] for spec in (self, other)]
            left, right = (str(sensors[0]) if sensors else "none" for sensors in pair)
            differs = not all(pair) or pair[0][0].shape != pair[1][0].shape
            rows.append((f"sensor {index}", left, right, differs))
        rows.append(("actions", str(self.actions), str(other.actions), self.actions != other.actions))
        width = max(len(row[1]) for row in rows)
        return "\n".join(
            f"  {label:<10} {left:<{width}}   {right}{'   <- differs' * differs}"
            for label, left, right, differs in rows
        )


class Actions(NamedTuple, Generic[Array]):
    """Actions for n agents, as arrays or tensors. An environment gets continuous ones from -1 to 1."""

    continuous: Array  # [n, continuous] float32
    discrete: Array  # [n, branches] int64


class Decisions(NamedTuple):
    """What a policy chose for the deciding rows of one `Steps`."""

    action: Actions[np.ndarray]  # on the model's scale
    env_continuous: np.ndarray  # [n, continuous], as the environment gets it
    log_prob: np.ndarray | None  # [n, continuous + branches]
    memory: np.ndarray | None  # [n, memory size], from before the decision

    @property
    def env_action(self) -> Actions[np.ndarray]:
        return Actions(self.env_continuous, self.action.discrete)


class Status(IntEnum):
    """Why an agent has a row in `Steps`: it wants an action, or its episode has ended."""

    DECIDING = 0
    TERMINATED = 1  # a true end: nothing follows
    TRUNCATED = 2  # a time limit: the value of what would have followed still counts


def _zeros(dtype: Any) -> Any:
    return attrs.Factory(lambda steps: np.zeros(len(steps.agent), dtype), takes_self=True)


@attrs.define(eq=False)
class Steps:
    """One behavior's reporting agents in one tick, a row each.

    Endings come first, with their final observation, so an agent that ends and restarts in one
    tick has two rows. Rewards belong to the agent's previous action.
    """

    agent: np.ndarray  # [n] int64: any id in an adapter, a dense slot from `EnvPool` on
    observations: list[np.ndarray]  # [n, *shape] per sensor
    mask: np.ndarray  # [n, sum(branches)] bool, True = allowed
    reward: np.ndarray  # [n] float32
    status: np.ndarray  # [n] int8, a `Status`
    team: np.ndarray = _zeros(np.int64)  # [n]
    group: np.ndarray = _zeros(np.int64)  # [n], 0 = in no group
    group_reward: np.ndarray = _zeros(np.float32)  # [n]
    measures: np.ndarray | None = None  # [n] objects: for an ending, a dict of the env's own numbers, or None

    def __len__(self) -> int:
        return len(self.agent)

    @property
    def endings(self) -> int:
        """How many of the first rows end an episode."""
        return int(np.count_nonzero(self.status))

    def __getitem__(self, rows: slice | np.ndarray) -> Steps:
        return Steps(
            self.agent[rows],
            [sensor[rows] for sensor in self.observations],
            self.mask[rows],
            self.reward[rows],
            self.status[rows],
            self.team[rows],
            self.group[rows],
            self.group_reward[rows],
            None if self.measures is None else self.measures[rows],
        )

    @staticmethod
    def join(parts: Sequence[Steps]) -> Steps:
        """All rows of `parts`: first the endings, then the decisions, each in the order given."""
        if len(parts) == 1:
            return parts[0]
        joined = Steps.concatenate(parts)
        return joined[np.argsort(joined.status == 0, kind="stable")] if joined.endings else joined

    @staticmethod
    def concatenate(parts: Sequence[Steps]) -> Steps:
        columns: dict[str, Any] = {
            name: np.concatenate([getattr(part, name) for part in parts])
            for name in attrs.fields_dict(Steps)
            if name not in ("observations", "measures")
        }
        if any(part.measures is not None for part in parts):
            own = [np.full(len(part), None) if part.measures is None else part.measures for part in parts]
            columns["measures"] = np.concatenate(own)
        sensors = zip(*(part.observations for part in parts), strict=True)
        return Steps(observations=[np.concatenate(sensor) for sensor in sensors], **columns)


def has_channels_last(shape: tuple[int, ...]) -> bool:
    """For an image of [H, W], [H, W, C], [C, H, W] or a stack of those. The shorter end holds the channels."""
    return len(shape) > 2 and shape[-1] <= shape[-3]


def as_image_shape(shape: tuple[int, ...]) -> tuple[int, int, int]:
    """The (C, H, W) of such an image. A stack adds channels."""
    height, width = shape[-3:-1] if has_channels_last(shape) else shape[-2:]
    return math.prod(shape) // (height * width), height, width


def with_room_for(slots: np.ndarray, array: np.ndarray, fill: float = 0) -> np.ndarray:
    """`array`, lengthened with `fill` if one of `slots` lies beyond its end."""
    needed = int(slots.max(initial=-1)) + 1
    if needed <= len(array):
        return array
    grown = np.full((2 * needed, *array.shape[1:]), fill, array.dtype)
    grown[: len(array)] = array
    return grown
