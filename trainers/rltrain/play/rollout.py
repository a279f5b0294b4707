"""What a sampler gives back."""

from __future__ import annotations

import attrs
import numpy as np

from rltrain.algorithms.base.trainer import Trainer
from rltrain.envs.base import Aggregation
from rltrain.specs import BehaviorSpec, Decisions, Steps


@attrs.frozen
class NewBehavior:
    """A behavior as its first tick shows it. It waits for a policy."""

    spec: BehaviorSpec
    teams: tuple[int, ...] = (0,)
    agents: int = 1
    has_groups: bool = False


@attrs.define(eq=False)
class Block:
    """One behavior in one tick. In self-play, `steps` has only the learning team's rows."""

    behavior: str
    steps: Steps | None = None
    decisions: Decisions | None = None
    dropped: np.ndarray | None = None  # slots, as in `Tick`
    skipped: np.ndarray | None = None
    updates: float = 0  # that the acting policy had had; a mean, if there were several
    task_version: int = 0
    opponent_teams: np.ndarray | None = None  # the team of each opponent that decided
    learned: tuple[int, dict[str, float]] | None = None  # from a worker that learns: steps, and stats
    ticks: int = 1  # how many it stands for, where those of several samplers are joined

    def show_to(self, trainer: Trainer) -> None:
        for slots in (self.dropped, self.skipped):
            if slots is not None:
                trainer.forget(slots)
        if self.learned:
            trainer.advance(self.learned[0])
            trainer.updates += bool(self.learned[1])
        elif self.steps:
            trainer.observe(self.steps, self.decisions)


@attrs.define(eq=False)
class Rollout:
    """The experience of one tick or, from a sampler that plays on by itself, of several."""

    blocks: list[Block] = attrs.Factory(list)
    stats: list[tuple[str, float, Aggregation]] = attrs.Factory(list)
    new_behaviors: dict[str, NewBehavior] = attrs.Factory(dict)
    frame: np.ndarray | None = None
    env_seconds: float = 0.0
    acting_seconds: float = 0.0
    game_seconds: float = 0.0  # as in `EnvPool`. Unlike `env_seconds`, it includes time in which the learner worked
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
