"""Self-play around any trainer. One team learns at a time, against past versions of the others."""

from __future__ import annotations

import copy
import logging
from typing import Any

import numpy as np
from torch import Tensor

from rltrain.run import stats
from rltrain.run.behavior import Behavior
from rltrain.run.collector import Block, Orders
from rltrain.run.episodes import Finished

log = logging.getLogger(__name__)

LATEST = -1


class Contender:
    """One self-play behavior: its rating, its pool of snapshots, and which of them is on the field."""

    def __init__(self, behavior: Behavior, teams: list[int], seed: int) -> None:
        assert behavior.config.self_play
        self.behavior, self.settings, self.teams = behavior, behavior.config.self_play, set(teams)
        self.elo = self.settings.initial_elo
        self.pool = [self._weights()]
        self.pool_elos = [self.elo]
        self.opponent_index = LATEST
        self.snapshots = 1
        self.last_snapshot = self.learning_since = behavior.steps
        self.opponent_steps = 0  # since the last swap
        self._rng = np.random.default_rng(seed)
        self._field(self.pool[0])

    @property
    def opponent_elo(self) -> float:
        return self.elo if self.opponent_index == LATEST else self.pool_elos[self.opponent_index]

    def rate_opponent(self, change: float) -> None:
        if self.opponent_index == LATEST:
            self.elo += change
        else:
            self.pool_elos[self.opponent_index] += change

    def keep_schedule(self) -> None:
        if self.behavior.steps - self.last_snapshot >= self.settings.save_steps:
            self._snapshot()
        if self.opponent_steps >= self.settings.swap_steps:
            self.swap()

    def swap(self) -> None:
        use_latest = self._rng.random() < self.settings.play_against_latest_model_ratio
        self.opponent_index = LATEST if use_latest else int(self._rng.integers(len(self.pool)))
        self._field(self._weights() if use_latest else self.pool[self.opponent_index])
        self.opponent_steps = 0

    def state_dict(self) -> dict[str, Any]:
        assert self.behavior.assignment.opponent
        plain = {name: getattr(self, name) for name in _SAVED}
        opponent = self.behavior.assignment.opponent.state_dict()
        return plain | {
            "teams": sorted(self.teams),
            "opponent": opponent,
            "random": self._rng.bit_generator.state,
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        for name in _SAVED:
            setattr(self, name, state[name])
        self.teams |= set(state["teams"])
        self._rng.bit_generator.state = state["random"]
        self._field(state["opponent"])

    def _snapshot(self) -> None:
        place = self.snapshots % self.settings.window if len(self.pool) >= self.settings.window else len(self.pool)
        self.pool[place : place + 1], self.pool_elos[place : place + 1] = [self._weights()], [self.elo]
        self.snapshots, self.last_snapshot = self.snapshots + 1, self.behavior.steps
        if place == self.opponent_index:  # the one on the field has lost its rating
            self.swap()

    def _weights(self) -> dict[str, Tensor]:
        return {name: tensor.cpu().clone() for name, tensor in self.behavior.trainer.policy.state_dict().items()}

    def _field(self, weights: dict[str, Tensor]) -> None:
        assignment = self.behavior.assignment
        if assignment.opponent is None:
            assignment.opponent = copy.deepcopy(self.behavior.trainer.policy)
        assignment.opponent.load_state_dict(weights)
        assignment.opponent_revision += 1


_SAVED = (
    "elo",
    "pool",
    "pool_elos",
    "opponent_index",
    "snapshots",
    "last_snapshot",
    "learning_since",
    "opponent_steps",
)


class League:
    def __init__(self, orders: Orders) -> None:
        self._orders = orders
        self.contenders: dict[str, Contender] = {}
        self._team_changes = 0

    def join(self, behavior: Behavior, teams: list[int], seed: int, state: dict[str, Any] | None) -> None:
        self.contenders[behavior.name] = contender = Contender(behavior, teams, seed)
        if state:
            contender.load_state_dict(state)
            if state["team_changes"] >= self._team_changes:  # the newest checkpoint decides
                self._team_changes, self._orders.learning_team = state["team_changes"], state["learning_team"]
        if self._orders.learning_team is None:
            self._orders.learning_team = min(teams)

    def state_of(self, behavior: str) -> dict[str, Any] | None:
        shared = {"learning_team": self._orders.learning_team, "team_changes": self._team_changes}
        return self.contenders[behavior].state_dict() | shared if behavior in self.contenders else None

    def observe(self, block: Block, finished: Finished | None) -> None:
        contender = self.contenders[block.behavior]
        if block.opponent_teams is not None:
            contender.opponent_steps += len(block.opponent_teams)
            contender.teams.update(block.opponent_teams.tolist())
        if finished:
            for outcome in finished.outcome[~np.isnan(finished.outcome)].tolist():
                self._rate(contender, outcome)
        contender.keep_schedule()
        if self._is_turn_over():
            self._change_team()

    def _rate(self, learner: Contender, outcome: float) -> None:
        """ELO with K = 1, as in ML-Agents."""
        rivals = [each for each in self.contenders.values() if each.teams - {self._orders.learning_team}]
        if rivals:
            rival = learner if learner in rivals else rivals[0]
            change = outcome - 1 / (1 + 10 ** ((rival.opponent_elo - learner.elo) / 400))
            learner.elo += change
            rival.rate_opponent(-change)
        tally = learner.behavior.tally
        tally.add(stats.ELO, [learner.elo])
        for name, result in (("Win", 1), ("Draw", 0.5), ("Loss", 0)):
            tally.add(f"Self-play/{name} Rate", [float(outcome == result)])

    def _is_turn_over(self) -> bool:
        learners = [each for each in self.contenders.values() if self._orders.learning_team in each.teams]
        active = [each for each in learners if not each.behavior.is_finished]
        if not active:
            return bool(learners)  # after a resume, they may not have appeared yet
        return any(each.behavior.steps - each.learning_since >= each.settings.team_change for each in active)

    def _change_team(self) -> None:
        current = self._orders.learning_team
        assert current is not None
        waiting = {team for each in self.contenders.values() if not each.behavior.is_finished for team in each.teams}
        if not (waiting := waiting - {current}):
            return
        self._orders.learning_team = min(waiting, key=lambda team: (team < current, team))
        self._orders.resets += 1
        self._orders.era += 1
        self._team_changes += 1
        for contender in self.contenders.values():
            contender.learning_since = contender.behavior.steps
            contender.swap()
        log.debug("Team %d is now learning.", self._orders.learning_team)
