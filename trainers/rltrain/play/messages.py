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
    """A policy as a sampler gets it: with the options for choosing actions, and its trainer's counters."""

    policy: Policy
    revision: Any = None  # changes with the weights, so that workers know when to update their copies
    deterministic: bool = False
    learning: bool = False  # if true, the policy explores, and log-probabilities are stored
    compiled: bool = False
    steps: int = 0
    updates: int = 0
    is_finished: bool = False
    needs_lockstep: bool = True  # if false, each build gets its actions without waiting for the others
    learns_from_opponents: bool = False  # if true, blocks get their `opponents`
    backlog: int = 1024  # the most steps that a background sampler may collect before the trainer reads them
    shared_weights: Path | None = None  # the file that holds an asynchronous trainer's weights
    hide: Callable[[Steps], Steps] | None = None  # if set, it alters the observations before the policy sees them


Policies = Mapping[str, ActingPolicy]  # by behavior
# A function that is called at each step with the behaviors seen so far. It returns the policies of `fixed_models`,
# which play but do not learn.
FixedPolicies = Callable[[Mapping[str, BehaviorSpec]], Policies]
MakeFixed = Callable[[], FixedPolicies]  # called once for each sampler, as the result keeps state


@attrs.frozen(eq=False)
class Task:
    """What the environments should play now. A sampler applies whatever differs from the previous task."""

    parameters: Mapping[str, Distribution] = attrs.Factory(dict)
    learning_team: int | None = None
    opponents: Policies = attrs.Factory(dict)  # these policies play all teams but the learning one
    version: int = 0  # rises when the lesson or the learning team changes, to tell older episodes apart
    resets: int = 0  # raise this to reset every environment
    frames: int = 0  # raise this to get a rendered image in the next `Rollout`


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
    dropped: np.ndarray | None = None  # the indices of the agents that a reset or a crash removed
    skipped: np.ndarray | None = None
    updates: float = 0  # how many updates the acting policy had; a mean if several workers' blocks were merged
    task_version: int = 0
    opponent_teams: np.ndarray | None = None  # the team of each opponent that decided
    opponents: Block | None = None  # the other teams' steps and decisions, if the behavior is on the learning team too
    learned: tuple[int, dict[str, float]] | None = None  # set by an A3C worker: its step count and update stats
    ticks: float = 1  # the env steps in this block: several if workers were merged, or a share if some builds lag

    def add_to(self, buffer: AgentBuffer) -> int:
        """Store the block in a buffer, without telling a trainer. Returns the number of steps that this completes."""
        for slots in (self.dropped, self.skipped):
            if slots is not None:
                buffer.forget(slots)
        return buffer.add(self.steps, self.decisions) if self.steps else 0

    def feed_to(self, trainer: Trainer) -> None:
        for slots in (self.dropped, self.skipped):
            if slots is not None:
                trainer.advance(trainer.buffer.cut(slots))  # their earlier steps are still trained on
                trainer.buffer.forget(slots)
        if self.learned:
            trainer.advance(self.learned[0])
            trainer.updates += bool(self.learned[1])
        elif self.steps:
            trainer.observe(self.steps, self.decisions)
        if self.opponents:  # they go into replay, but do not count as the trainer's steps
            self.opponents.add_to(trainer.buffer)


@attrs.define(eq=False)
class Rollout:
    """The experience of one tick, or of several if the sampler runs in the background."""

    blocks: list[Block] = attrs.Factory(list)
    stats: list[tuple[str, float, Aggregation]] = attrs.Factory(list)
    new_behaviors: dict[str, NewBehavior] = attrs.Factory(dict)
    frame: np.ndarray | None = None
    env_seconds: float = 0.0
    acting_seconds: float = 0.0
    # How long the Unity game took for its last step. Unlike `env_seconds`, it includes time that overlapped with
    # updates.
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
