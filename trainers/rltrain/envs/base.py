"""What an environment adapter provides, and what it is given."""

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
from rltrain.errors import EnvError
from rltrain.specs import Actions, ActionSpec, BehaviorSpec, EnvSpaces, Steps

Aggregation = Literal["mean", "latest", "sum", "histogram"]
ActionsByBehavior = Mapping[str, Actions[np.ndarray]]


class Stopped(Exception):
    """Ends the run, which saves first. The user asked to stop, while the run was waiting for an environment."""


class Rejoined(EnvError):
    """A new player has taken the place of a lost one, and waits on its connection, which must stay open."""

    def __init__(self, message: str, welcome: Callable[[EnvContext], Env]) -> None:
        super().__init__(message)
        self.welcome = welcome  # stands in for closing the env and making another


@attrs.define
class Tick:
    """What came back from one step. A behavior with nothing to report is absent."""

    steps: dict[str, Steps] = attrs.Factory(dict)  # by behavior
    stats: list[tuple[str, float, Aggregation]] = attrs.Factory(list)  # each a tag, a value, and how to add up
    # `EnvPool` fills these in. Both hold slots, and apply before `steps`.
    dropped: dict[str, np.ndarray] = attrs.Factory(dict)  # gone without an ending: a reset or a crash
    skipped: dict[str, np.ndarray] = attrs.Factory(dict)  # this step was unusable
    is_waiting: bool = False  # the Editor is stopped or paused, so nothing came
    statistics: str | None = None  # as in `EnvSpaces`, if they have changed


@attrs.frozen
class EnvContext:
    """The settings and surroundings of one instance of an environment."""

    settings: EnvSettings = attrs.Factory(EnvSettings)
    engine: EngineSettings = EngineSettings()
    index: int = 0  # among all instances of the run
    seed: int = 0
    log_dir: Path | None = None
    render: bool = False
    debug: bool = False
    side_channels: Callable[[int], Sequence[Any]] = lambda index: ()
    stop: threading.Event = attrs.Factory(threading.Event)  # while waiting, raise `Stopped` if set
    wake: threading.Event = attrs.Factory(threading.Event)  # set this when `is_ready` turns true

    def for_instance(self, number: int) -> EnvContext:
        """That of the instance `number` places after this one."""
        return attrs.evolve(self, index=self.index + number, seed=(self.seed + number) % 2**31)


class Env(ABC):
    """One running environment. Write `reset` and `step`; the rest is optional.

    Agents may carry any integer ids, and episodes restart by themselves. The actions for a
    behavior are in the order of its deciding rows in the last tick. Arrays that are returned must
    not be written to later. Raise `EnvError` to have the instance closed and started anew.
    """

    restartable = True  # if false, an `EnvError` ends the run
    closes_slowly = False  # if true, `close` is called on a thread, beside those of other instances
    game_seconds = 0.0  # that a game in another process took over the last step, if the adapter knows
    takes_config_name = False  # if true, its one behavior is named after the config's only behavior

    def __init__(self, target: Any, context: EnvContext) -> None:
        """`target` is what follows the prefix in `--env prefix:target`."""
        self.context = context
        self.specs: dict[str, BehaviorSpec] = {}  # may grow at any step
        self.parameters: Mapping[str, Distribution] = {}

    @classmethod
    def instance_count(cls, settings: EnvSettings) -> int:
        return settings.num_envs

    @abstractmethod
    def reset(self) -> Tick:
        """Start every episode anew. Each behavior that a tick reports must be in `self.specs` by then."""

    @abstractmethod
    def step(self, actions: ActionsByBehavior) -> Tick:
        """Apply the `Actions` under each behavior's name, and play on until some agent reports."""

    def set_parameters(self, parameters: Mapping[str, Distribution]) -> None:
        """Given the config's `environment_parameters` at the start, and whenever a lesson changes them."""
        self.parameters = parameters

    def adapt_to_policy(self, trained: EnvSpaces, is_learning: bool) -> bool:
        """Take over what a policy has stored about its env. Returns whether a reset must follow."""
        return False

    def render(self) -> np.ndarray | None:
        """The current frame as [H, W, 3] uint8, if there is one."""
        return None

    def close(self) -> None:  # noqa: B027 - optional
        """Release everything. Also called after an error."""

    # An adapter for another process overrides these three, so that instances work side by side.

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
    """Seed `random` and `np.random`, from which many envs draw."""
    random.seed(seed)
    np.random.seed(seed % 2**32)


def take_actions(
    actions: Actions[np.ndarray] | None,
    start: int,
    spec: ActionSpec,
    mask: np.ndarray,
    wanted: np.ndarray | None,
) -> tuple[Actions[np.ndarray], int]:
    """An action for each row of `mask`, and the position in `actions` after the last one used.

    The `wanted` rows (all, if None) take the next of `actions`. The others get an idle one.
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
