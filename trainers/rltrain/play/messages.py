"""What the training loop and a sampler exchange: policies and a `Task` go in, and a `Rollout` comes back."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import attrs
import numpy as np

from rltrain.algorithms.base.trainer import Trainer
from rltrain.config.parameters import Distribution
from rltrain.envs.base import Aggregation
from rltrain.experience.buffer import AgentBuffer
from rltrain.networks.policy import Policy
from rltrain.specs import BehaviorSpec, Decisions, Steps


@attrs.frozen(eq=False)
class ActingPolicy:
    """A policy, with the options for how it acts and its trainer's progress."""

    policy: Policy
    revision: Any = None  # changes with the weights, so that workers know when to update their copies
    deterministic: bool = False
    learning: bool = False  # if true, the policy explores, and log-probabilities are stored
    compiled: bool = False
    steps: int = 0
    updates: int = 0
    is_finished: bool = False
    backlog: int = 1024  # how many steps may be sampled ahead of the learner
    shared_weights: Path | None = None  # the file that holds an asynchronous trainer's weights
    hide: Callable[[Steps], Steps] | None = None  # returns the steps that the policy sees in place of the real ones


Policies = Mapping[str, ActingPolicy]  # by behavior
# Called for each tick with the specs seen so far. It returns the policies of those behaviors that are held fixed.
FixedPolicies = Callable[[Mapping[str, BehaviorSpec]], Policies]
MakeFixed = Callable[[], FixedPolicies]  # each sampler needs its own


@attrs.frozen(eq=False)
class Task:
    """What the environments should play now. A sampler applies whatever differs from the previous task."""

    parameters: Mapping[str, Distribution] = attrs.Factory(dict)
    learning_team: int | None = None
    opponents: Policies = attrs.Factory(dict)  # these policies play all teams but the learning one
    version: int = 0  # rises with each lesson and learning team, so that earlier episodes can be told apart
    resets: int = 0  # a change resets every environment
    frames: int = 0  # a change asks for a rendered frame


@attrs.frozen
class NewBehavior:
    """A behavior that has just appeared and has no policy yet, as seen in its first tick."""

    spec: BehaviorSpec
    teams: tuple[int, ...] = (0,)
    agents: int = 1
    group_size: int = 1  # the number of agents in the largest group


@attrs.define(eq=False)
class Block:
    """One behavior's experience in one tick. In self-play, `steps` has only the learning team's rows."""

    behavior: str
    steps: Steps | None = None
    decisions: Decisions | None = None
    dropped: np.ndarray | None = None  # the slots of the dropped agents, as in `Tick.dropped`
    skipped: np.ndarray | None = None
    updates: float = 0  # the acting policy's update count, averaged if blocks were joined
    task_version: int = 0
    opponent_teams: np.ndarray | None = None  # the team of each opponent that decided
    learned: tuple[int, dict[str, float]] | None = None  # from an A3C worker: its steps, and its update's stats
    ticks: int = 1  # how many ticks were joined into this block

    def add_to(self, buffer: AgentBuffer) -> int:
        """Store the block in a buffer that no trainer owns. Returns the number of steps that this completes."""
        for slots in (self.dropped, self.skipped):
            if slots is not None:
                buffer.forget(slots)
        return buffer.add(self.steps, self.decisions) if self.steps else 0

    def show_to(self, trainer: Trainer) -> None:
        for slots in (self.dropped, self.skipped):
            if slots is not None:
                trainer.advance(trainer.buffer.cut(slots))  # their steps before the last action still count
                trainer.buffer.forget(slots)
        if self.learned:
            trainer.advance(self.learned[0])
            trainer.updates += bool(self.learned[1])
        elif self.steps:
            trainer.observe(self.steps, self.decisions)


@attrs.define(eq=False)
class Rollout:
    """The experience of one tick, or of several if the sampler runs in the background."""

    blocks: list[Block] = attrs.Factory(list)
    stats: list[tuple[str, float, Aggregation]] = attrs.Factory(list)
    new_behaviors: dict[str, NewBehavior] = attrs.Factory(dict)
    frame: np.ndarray | None = None
    env_seconds: float = 0.0
    acting_seconds: float = 0.0
    # A copy of `EnvPool.game_seconds`. Unlike `env_seconds`, it includes time in which the learner worked.
    game_seconds: float = 0.0
    is_waiting: bool = False  # as in `Tick`
    statistics: str | None = None  # as in `Tick`

    def extend(self, other: Rollout) -> None:
        self.blocks += other.blocks
        self.stats += other.stats
        self.new_behaviors |= other.new_behaviors
        self.frame = self.frame if other.frame is None else other.frame
        self.env_seconds += other.env_seconds
        self.acting_seconds += other.acting_seconds
        self.is_waiting |= other.is_waiting
        self.statistics = other.statistics or self.statistics
