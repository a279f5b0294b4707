"""Plays: steps the environments with the policies that it is given, and reports what happened.

The same collector runs in the training loop, on a thread, in a worker and in an evaluation.
"""

from __future__ import annotations

import time
from collections.abc import Mapping
from typing import Any, Protocol

import attrs
import numpy as np

from rltrain.algorithms.trainer import Trainer
from rltrain.config.parameters import Distribution
from rltrain.envs.base import Aggregation, Tick
from rltrain.envs.pool import EnvPool
from rltrain.errors import RltrainError, UserError
from rltrain.networks.policy import Policy
from rltrain.run.actor import Actor
from rltrain.specs import Actions, BehaviorSpec, Decisions, Steps


@attrs.define(eq=False)
class Assignment:
    """How one behavior's agents are to act."""

    policy: Policy
    deterministic: bool = False
    learning: bool = False
    opponent: Policy | None = None  # in self-play, it plays every team but the learning one
    version: int = 0  # how many updates the policy has had
    revision: Any = None  # changes whenever the policy's weights do
    opponent_revision: int = 0
    compiled: bool = False
    backlog: int = 1024  # how many steps a collector may run ahead of the learner


@attrs.define(eq=False)
class Orders:
    """The state that the run wants. A collector compares it with the state that it has."""

    assignments: dict[str, Assignment] = attrs.Factory(dict)
    parameters: Mapping[str, Distribution] = attrs.Factory(dict)
    learning_team: int | None = None
    resets: int = 0  # raise it to have every environment reset
    era: int = 0  # raise it when the task changes, so that steps which were already under way can be told apart
    frames: int = 0  # raise it to get a frame


@attrs.define(eq=False)
class Block:
    """One behavior in one tick. In self-play, `steps` has only the learning team's rows."""

    behavior: str
    steps: Steps | None = None
    decisions: Decisions | None = None
    dropped: np.ndarray | None = None
    skipped: np.ndarray | None = None
    version: int = 0
    era: int = 0
    opponent_teams: np.ndarray | None = None  # the team of each opponent that decided
    learned: tuple[int, dict[str, float]] | None = None  # from a worker that learns: steps, and stats

    def show_to(self, trainer: Trainer) -> None:
        for slots in (self.dropped, self.skipped):
            if slots is not None:
                trainer.forget(slots)
        if self.learned:
            trainer.advance(self.learned[0])
        elif self.steps:
            trainer.observe(self.steps, self.decisions)


@attrs.define(eq=False)
class Report:
    blocks: list[Block] = attrs.Factory(list)
    stats: list[tuple[str, float, Aggregation]] = attrs.Factory(list)
    # Behaviors that wait for an assignment, each with the teams that it came with.
    newcomers: dict[str, tuple[BehaviorSpec, list[int]]] = attrs.Factory(dict)
    frame: np.ndarray | None = None
    env_seconds: float = 0.0
    acting_seconds: float = 0.0

    def absorb(self, other: Report) -> None:
        self.blocks += other.blocks
        self.stats += other.stats
        self.newcomers |= other.newcomers
        self.frame = self.frame if other.frame is None else other.frame
        self.env_seconds += other.env_seconds
        self.acting_seconds += other.acting_seconds


class Source(Protocol):
    """Where a run's experience comes from."""

    def collect(self, orders: Orders) -> Report: ...

    def close(self) -> None: ...


class Collector:
    def __init__(self, envs: EnvPool) -> None:
        self.envs = envs
        self._actors: dict[str, Actor] = {}
        self._parameters: Mapping[str, Distribution] = {}
        self._resets, self._frames = -1, 0
        self._held: Tick | None = None  # until each of its behaviors has an assignment

    def collect(self, orders: Orders) -> Report:
        """One tick. It returns with the actions sent, so the caller works while the players do."""
        started = time.perf_counter()
        tick, self._held = self._held or self._next_tick(orders), None
        if unknown := [name for name in tick.steps if name not in self._actors]:
            if waiting := [name for name in unknown if name not in orders.assignments]:
                self._held = tick
                teams = {name: np.unique(tick.steps[name].team).tolist() for name in waiting}
                return Report(newcomers={name: (self.envs.specs[name], teams[name]) for name in waiting})
            self._actors |= {name: self._new_actor(name, orders.assignments[name]) for name in unknown}
        report = Report(stats=tick.stats)
        if orders.frames != self._frames:
            self._frames, report.frame = orders.frames, self.envs.render()

        received = time.perf_counter()
        actions = {}
        for name in tick.steps | tick.dropped | tick.skipped:
            if name in self._actors:
                block, chosen = self._play(name, tick, orders)
                report.blocks.append(block)
                if chosen:
                    actions[name] = chosen
        report.acting_seconds = time.perf_counter() - received
        self.envs.send(actions)
        report.env_seconds = time.perf_counter() - started - report.acting_seconds
        return report

    def close(self) -> None:
        self.envs.close()

    def _new_actor(self, name: str, assignment: Assignment) -> Actor:
        policy = assignment.policy
        if not policy.spec.fits(spec := self.envs.specs[name]):
            table = policy.spec.beside(spec, ("model", "environment"))
            raise UserError(
                f"The model of '{name}' does not fit this environment. Use the one it was trained in.\n{table}"
            )
        return Actor(policy, assignment.compiled)

    def _next_tick(self, orders: Orders) -> Tick:
        if orders.parameters != self._parameters:
            self._parameters = orders.parameters
            self.envs.set_parameters(orders.parameters)
        if orders.resets == self._resets:
            return self.envs.receive()
        self._resets = orders.resets
        return self.envs.reset()

    def _play(self, name: str, tick: Tick, orders: Orders) -> tuple[Block, Actions[np.ndarray] | None]:
        actor, assignment, steps = self._actors[name], orders.assignments[name], tick.steps.get(name)
        block = Block(name, steps, None, tick.dropped.get(name), tick.skipped.get(name), assignment.version, orders.era)
        if block.dropped is not None:
            actor.forget(block.dropped)
        if steps is None:
            return block, None
        if assignment.opponent is None:
            block.decisions = actor.act(assignment.policy, steps, assignment.deterministic, assignment.learning)
            _require_finite(name, block.decisions)
            return block, block.decisions and block.decisions.env_action

        is_ours, endings = steps.team == orders.learning_team, steps.endings
        ours = steps[is_ours]
        block.steps = ours if len(ours) else None
        block.decisions = actor.act(assignment.policy, ours, assignment.deterministic, assignment.learning)
        theirs = actor.act(assignment.opponent, steps[~is_ours], assignment.deterministic, learning=False)
        block.opponent_teams = steps.team[endings:][~is_ours[endings:]]
        chosen = assignment.policy.spec.actions.idle(steps.mask[endings:])
        for rows, decisions in ((is_ours[endings:], block.decisions), (~is_ours[endings:], theirs)):
            if decisions:
                _require_finite(name, decisions)
                chosen.continuous[rows], chosen.discrete[rows] = decisions.env_action
        return block, chosen


def _require_finite(behavior: str, decisions: Decisions | None) -> None:
    """A discrete choice shows nothing, but its probability does."""
    if decisions is None:
        return
    telling = decisions.action.continuous if decisions.action.continuous.size else decisions.log_prob
    if telling is not None and not np.isfinite(telling).all():
        raise RltrainError(
            f"The policy of '{behavior}' gives NaN or inf, so its actions were not sent. Resume with a lower "
            "learning_rate, and look for huge rewards or observations."
        )
