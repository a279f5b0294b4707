"""The `Env` interface that every environment adapter implements, and the data that it takes and returns."""

from __future__ import annotations

import random
import threading
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, Literal

import attrs
import numpy as np

from rltrain.config.parameters import Distribution
from rltrain.config.settings import EngineSettings, EnvSettings
from rltrain.errors import EnvError, UserError
from rltrain.specs import Actions, ActionSpec, BehaviorSpec, EnvSpaces, Steps

PerPlayer = Callable[[int], Sequence[Any]]  # maps a Unity player's index to the user's side channels for it
SideChannels = Sequence[Any] | PerPlayer
Aggregation = Literal["mean", "latest", "sum", "histogram"]
ActionsByBehavior = Mapping[str, Actions[np.ndarray]]


class Stopped(Exception):
    """Raise this to end the run, which saves first. An env raises it if the user stops the run while it waits."""


class Rejoined(EnvError):
    """Raised when a Unity game connects again after its connection was lost.

    `EnvPool` then calls `accept` to use the new connection, instead of closing the env and starting another.
    """

    def __init__(self, message: str, accept: Callable[[EnvContext], Env], counts_as_restart: bool) -> None:
        super().__init__(message)
        self.accept = accept
        self.counts_as_restart = counts_as_restart


@attrs.define
class Tick:
    """The result of one step or reset. A behavior with nothing to report is absent from `steps`."""

    steps: dict[str, Steps] = attrs.Factory(dict)  # each behavior's steps, by the behavior's name
    stats: list[tuple[str, float, Aggregation]] = attrs.Factory(list)  # (tag, value, how to aggregate)
    # `EnvPool` fills in the next two fields, with agent indices by behavior. Read them before `steps`.
    dropped: dict[str, np.ndarray] = attrs.Factory(dict)  # agents that a reset or a crash removed
    skipped: dict[str, np.ndarray] = attrs.Factory(dict)  # agents whose step held NaN or inf
    is_waiting: bool = False  # true if there are no steps because the Unity Editor is stopped or paused
    statistics: str | None = None  # the normalizing wrappers' statistics as JSON, if they have changed


def no_side_channels(index: int) -> Sequence[Any]:
    return ()


def per_player(side_channels: SideChannels, has_several: bool) -> PerPlayer:
    """Convert the `side_channels` argument, which is a list or a function, to a function of the player's index."""
    if callable(side_channels):
        return side_channels
    if side_channels and has_several:
        raise UserError("A side channel serves one player. For several, pass a function from index to channels.")
    return (lambda index: side_channels if index == 0 else ()) if side_channels else no_side_channels


@attrs.frozen
class EnvContext:
    """The settings, seed and other inputs of one instance of an environment."""

    settings: EnvSettings = attrs.Factory(EnvSettings)
    engine: EngineSettings = EngineSettings()
    index: int = 0  # this instance's number among all instances of the run
    seed: int = 0
    log_dir: Path | None = None
    render: bool = False
    debug: bool = False
    side_channels: PerPlayer = no_side_channels
    stop: threading.Event = attrs.Factory(threading.Event)  # an env that waits must raise `Stopped` once this is set
    wake: threading.Event = attrs.Factory(threading.Event)  # an env sets this when its `is_ready` turns true

    def for_instance(self, number: int) -> EnvContext:
        """Return the context of the instance at `index + number`."""
        return attrs.evolve(self, index=self.index + number, seed=(self.seed + number) % 2**31)


class Env(ABC):
    """One running environment. Write `reset` and `step`; the rest is optional.

    Agents may carry any integer ids, and episodes restart by themselves. The actions for a
    behavior are in the order in which its agents asked for them in the last tick. Returned arrays must
    not be written to later. Raise `EnvError` to have the instance closed and restarted.
    """

    restartable = True  # if false, an `EnvError` ends the run
    closes_slowly = False  # if true, instances are closed in parallel, each on its own thread
    game_seconds = 0.0  # how long an external game took for the last step, if known
    takes_config_name = False  # if true, its one behavior is named after the config's only behavior

    def __init__(self, target: Any, context: EnvContext) -> None:
        """`target` is what follows the prefix in `--env prefix:target`."""
        self.context = context
        self.specs: dict[str, BehaviorSpec] = {}  # each behavior's spec, by name; a step may add new ones
        self.parameters: Mapping[str, Distribution] = {}

    @classmethod
    def instance_count(cls, settings: EnvSettings) -> int:
        return settings.num_envs

    @abstractmethod
    def reset(self) -> Tick:
        """Restart every episode, and return the first tick. Each behavior in a tick must be in `self.specs`."""

    @abstractmethod
    def step(self, actions: ActionsByBehavior) -> Tick:
        """Apply each behavior's `Actions`, and return the next tick in which an agent reports."""

    def set_parameters(self, parameters: Mapping[str, Distribution]) -> None:
        """Receive the config's `environment_parameters`, at the start and whenever a lesson changes them."""
        self.parameters = parameters

    def adapt_to_policy(self, trained: EnvSpaces, is_learning: bool) -> bool:
        """Use the action bounds and wrapper statistics that a policy was trained with. Returns whether to reset."""
        return False

    def render(self) -> np.ndarray | None:
        """Return the current frame as [H, W, 3] uint8, or None if there is none."""
        return None

    def close(self) -> None:  # noqa: B027 - optional
        """Release all resources. This is also called after an error."""

    # An adapter for an env in another process overrides `send`, `is_ready` and `receive`, so that instances step in
    # parallel.

    def send(self, actions: ActionsByBehavior) -> None:
        self._actions = actions

    def is_ready(self) -> bool:
        return True

    def receive(self) -> Tick:
        return self.step(self._actions)


class RemoteEnv(Env):
    """An environment in another process, which steps between `send` and `receive`."""

    def step(self, actions: ActionsByBehavior) -> Tick:
        self.send(actions)
        return self.receive()


def seed_global_generators(seed: int) -> None:
    """Seed `random` and `np.random`, which many envs use for their random numbers."""
    random.seed(seed)
    np.random.seed(seed % 2**32)


def take_actions(
    actions: Actions[np.ndarray] | None,
    start: int,
    spec: ActionSpec,
    mask: np.ndarray,
    wanted: np.ndarray | None,
) -> tuple[Actions[np.ndarray], int]:
    """Return an action for each row of `mask`, and the index in `actions` after the last one used.

    The `wanted` rows (all, if None) take their actions from index `start` on. The other rows get idle actions.
    """
    end = start + (len(mask) if wanted is None else int(wanted.sum()))
    if actions is None:
        return spec.idle(mask), end
    taken = Actions(actions.continuous[start:end], actions.discrete[start:end])
    if wanted is None:
        return taken, end
    padded = spec.idle(mask)
    padded.continuous[wanted], padded.discrete[wanted] = taken
    return padded, end
