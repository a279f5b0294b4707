"""The data that environments and trainers exchange: a behavior's sensors and actions, and its agents' steps."""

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
    dtype: Literal["float32", "uint8"] = "float32"  # uint8 is for images; 0 to 255 means 0 to 1
    is_goal: bool = False
    scale: float = 1.0  # a factor that networks apply to the values; 1 except in some older checkpoints
    # The shape in a Python env's own space, before flattening or moving the channels.
    declared_shape: tuple[int, ...] | None = attrs.field(default=None, eq=False, repr=False)

    @property
    def kind(self) -> Literal["vector", "entities", "image"]:
        """The kind of sensor, which follows from the number of axes."""
        return ("vector", "entities", "image")[len(self.shape) - 1]

    def __str__(self) -> str:
        return f"{self.name} {'goal ' * self.is_goal}{self.kind} {list(self.shape)}".strip()


@attrs.frozen
class ActionSpec:
    """The number of continuous actions, and the size of each discrete branch."""

    continuous: int = 0
    branches: tuple[int, ...] = ()

    @property
    def kind(self) -> ActionKind:
        """Whether the actions are continuous, discrete or both."""
        if self.continuous and self.branches:
            return "hybrid"
        return "continuous" if self.continuous else "discrete"

    @property
    def flat_size(self) -> int:
        """The length of an action vector in which each branch is one-hot."""
        return self.continuous + sum(self.branches)

    @property
    def branch_slices(self) -> list[slice]:
        """The columns of each branch, in an array that holds all branches side by side."""
        return [slice(start, end) for start, end in pairwise(accumulate(self.branches, initial=0))]

    def idle(self, mask: np.ndarray) -> Actions[np.ndarray]:
        """Return a default action for each row of `mask`: zeros, and each branch's first allowed choice."""
        discrete = np.zeros((len(mask), len(self.branches)), np.int64)
        for branch, columns in enumerate(self.branch_slices):
            discrete[:, branch] = mask[:, columns].argmax(axis=1)
        return Actions(np.zeros((len(mask), self.continuous), np.float32), discrete)

    def __str__(self) -> str:
        return f"{self.continuous} continuous, branches {list(self.branches)}"


@attrs.frozen
class EnvSpaces:
    """A Gymnasium or PettingZoo env's own spaces, as JSON from `spaces.to_json`."""

    observation: str
    action: str
    unusable: tuple[str, ...] = ()  # the names of the observation's parts that no network can read, such as text
    # If a behavior's PettingZoo agents have different spaces: each agent's name, observation space and action space.
    agents: tuple[tuple[str, str, str], ...] = ()
    # The running means and variances of the env's normalizing wrappers, as JSON. They change during training.
    statistics: str | None = attrs.field(default=None, eq=False)
    # The action space that a Gymnasium env declares. It differs from `action` if the env is wrapped in ClipAction, or
    # if its bounds are so large that rltrain treats them as missing.
    declared_action: str | None = attrs.field(default=None, eq=False)

    def by_agent(self) -> dict[str, EnvSpaces]:
        """Return each agent's spaces by its name, or an empty dict if all agents have the same."""
        return {name: EnvSpaces(observation, action) for name, observation, action in self.agents}


@attrs.frozen
class BehaviorSpec:
    """The sensors and actions that all agents of one behavior share."""

    observations: tuple[ObservationSpec, ...]  # one for each sensor
    actions: ActionSpec
    unity_version: str | None = None  # the version of Unity's ML-Agents package, which the export depends on
    spaces: EnvSpaces | None = attrs.field(default=None, eq=False, repr=False)
    from_base_env: bool = attrs.field(default=False, repr=False)  # whether an `mlagents_envs.BaseEnv` is the source

    @property
    def is_unity(self) -> bool:
        """Whether the behavior is in a Unity game."""
        return bool(self.unity_version) or self.from_base_env

    def fits(self, other: BehaviorSpec) -> bool:
        """Whether both specs have the same sensor shapes and actions. Names and pixel types may differ."""
        shapes, other_shapes = ([sensor.shape for sensor in spec.observations] for spec in (self, other))
        return shapes == other_shapes and self.actions == other.actions

    def advice(self, for_unity: str, for_python: str) -> str:
        """Return `for_unity` if the behavior is in a Unity game, and otherwise `for_python`."""
        return for_unity if self.is_unity else for_python

    def with_statistics(self, statistics: str | None) -> BehaviorSpec:
        """Return a copy whose `spaces` hold these normalizer statistics. A spec without `spaces` gets none."""
        return attrs.evolve(self, spaces=self.spaces and attrs.evolve(self.spaces, statistics=statistics))

    def with_action_scale_of(self, trained: BehaviorSpec) -> BehaviorSpec:
        """Return a copy that scales actions as the policy with the spec `trained` did.

        Usually rltrain adjusts unusable action bounds. The copy keeps the env's declared bounds instead, if `trained`
        used those or stored no spaces.
        """
        own = self.spaces
        if not (own and own.declared_action) or (trained.spaces and trained.spaces.action != own.declared_action):
            return self
        return attrs.evolve(self, spaces=attrs.evolve(own, action=own.declared_action))

    def can_share_arrays_with(self, other: BehaviorSpec) -> bool:
        return self.fits(other) and all(
            a.dtype == b.dtype for a, b in zip(self.observations, other.observations, strict=True)
        )

    def beside(self, other: BehaviorSpec, titles: tuple[str, str]) -> str:
        """Format both specs as a table, sensor by sensor, with the differences marked."""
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
    """The actions that a policy chose for the agents in one `Steps` that asked for an action."""

    action: Actions[np.ndarray]  # as the policy sampled it, before it is scaled for the environment
    env_continuous: np.ndarray  # [n, continuous], as the environment gets it
    log_prob: np.ndarray | None  # [n, continuous + branches]
    memory: np.ndarray | None  # [n, memory size], the recurrent memory before the decision

    @property
    def env_action(self) -> Actions[np.ndarray]:
        return Actions(self.env_continuous, self.action.discrete)


class Status(IntEnum):
    """Why an agent has a row in `Steps`: it wants an action, or its episode has ended."""

    DECIDING = 0
    TERMINATED = 1  # a terminal state: no reward follows
    TRUNCATED = 2  # a time limit: the value of the final observation is bootstrapped


def _zeros(dtype: Any) -> Any:
    return attrs.Factory(lambda steps: np.zeros(len(steps.agent), dtype), takes_self=True)


@attrs.define(eq=False)
class Steps:
    """One behavior's part of an environment step (a tick), with a row for each agent that must act or has ended.

    Rows that end an episode come first, and hold its final observation. An agent that ends and restarts in one tick has
    two rows. Rewards belong to the agent's previous action.
    """

    agent: np.ndarray  # [n] int64: any id from an env, which `EnvPool` replaces with a small array index
    observations: list[np.ndarray]  # [n, *shape] per sensor
    mask: np.ndarray  # [n, sum(branches)] bool, True = allowed
    reward: np.ndarray  # [n] float32
    status: np.ndarray  # [n] int8, a `Status`
    team: np.ndarray = _zeros(np.int64)  # [n]
    group: np.ndarray = _zeros(np.int64)  # [n], 0 = in no group
    group_reward: np.ndarray = _zeros(np.float32)  # [n]
    measures: np.ndarray | None = None  # for each row, a dict of the numbers in its episode's last `info`, if any

    def __len__(self) -> int:
        return len(self.agent)

    @property
    def endings(self) -> int:
        """The number of rows that end an episode. They are the first rows."""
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
        """Concatenate `parts`, with all endings before all decisions and otherwise in the order given."""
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
    """Guess whether an image, or a stack of images, is [H, W, C] rather than [C, H, W]. C is the smaller end."""
    return len(shape) > 2 and shape[-1] <= shape[-3]


def as_image_shape(shape: tuple[int, ...]) -> tuple[int, int, int]:
    """Return an image's shape as (C, H, W). The frames of a stack become channels."""
    height, width = shape[-3:-1] if has_channels_last(shape) else shape[-2:]
    return math.prod(shape) // (height * width), height, width


def with_room_for(slots: np.ndarray, array: np.ndarray, fill: float = 0) -> np.ndarray:
    """Return `array`, extended with `fill` if one of the indices in `slots` is beyond its end."""
    needed = int(slots.max(initial=-1)) + 1
    if needed <= len(array):
        return array
    grown = np.full((2 * needed, *array.shape[1:]), fill, array.dtype)
    grown[: len(array)] = array
    return grown
