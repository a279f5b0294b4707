"""Self-play around any trainer. One team learns at a time, against past versions of the others."""

import copy
import logging
from collections.abc import Sequence
from typing import Any

import attrs
import numpy as np
from torch import Tensor

from rltrain.algorithms.base.factory import seed_of
from rltrain.play.episodes import FinishedEpisodes
from rltrain.play.messages import ActingPolicy, Block, Rollout, Task
from rltrain.play.ratings import Ladder
from rltrain.report import stats
from rltrain.run.behavior import Behavior
from rltrain.run.hook import Hook
from rltrain.run.hooks.rivalry import RivalryDetector

log = logging.getLogger(__name__)

LATEST = -1  # this `opponent_index` means that the opponent is the current policy
_DERIVED = ("save_steps", "swap_steps", "team_change")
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


class OpponentPool:
    """One behavior's rating, its snapshots, and which of them is the opponent now."""

    def __init__(self, behavior: Behavior, seed: int) -> None:
        assert behavior.config.self_play
        self.behavior = behavior
        self.settings = behavior.config.self_play
        self.teams = set(behavior.teams)
        self.elo = self.settings.initial_elo
        self.pool = [self._weights()]
        self.pool_elos = [self.elo]
        self.opponent = ActingPolicy(
            copy.deepcopy(behavior.trainer.policy), 0, behavior.config.network_settings.deterministic
        )
        self.opponent_index = LATEST
        self.opponent_snapshot = 0  # the opponent's snapshot number, under which `Ladder` rates it
        self.snapshots = 1
        self.last_snapshot = self.learning_since = behavior.steps
        self.opponent_steps = 0  # the steps that opponents have taken since the last swap
        self._rng = np.random.default_rng(seed)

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
        self._load_opponent(self._weights() if use_latest else self.pool[self.opponent_index])
        self.opponent_steps = 0
        self._number_opponent()

    def state_dict(self) -> dict[str, Any]:
        state = {name: getattr(self, name) for name in _SAVED}
        opponent = self.opponent.policy.state_dict()
        return state | {"teams": sorted(self.teams), "opponent": opponent, "random": self._rng.bit_generator.state}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        for name in _SAVED:
            setattr(self, name, copy.copy(state[name]))
        self.teams |= set(state["teams"])
        self._rng.bit_generator.state = state["random"]
        self._load_opponent(state["opponent"])
        self._number_opponent()

    def _number_opponent(self) -> None:
        """Sets the opponent's snapshot number from its place in the ring. The current policy has the next number."""
        age = -1 if self.opponent_index == LATEST else (self.snapshots - 1 - self.opponent_index) % len(self.pool)
        self.opponent_snapshot = self.snapshots - 1 - age

    def _snapshot(self) -> None:
        place = self.snapshots % self.settings.window if len(self.pool) >= self.settings.window else len(self.pool)
        self.pool[place : place + 1] = [self._weights()]
        self.pool_elos[place : place + 1] = [self.elo]
        self.snapshots += 1
        self.last_snapshot = self.behavior.steps
        if place == self.opponent_index:  # the current opponent's snapshot was overwritten
            self.swap()

    def _weights(self) -> dict[str, Tensor]:
        return {name: tensor.cpu().clone() for name, tensor in self.behavior.trainer.policy.state_dict().items()}

    def _load_opponent(self, weights: dict[str, Tensor]) -> None:
        self.opponent.policy.load_state_dict(weights)
        self.opponent = attrs.evolve(self.opponent, revision=self.opponent.revision + 1)


class SelfPlay(Hook):
    """Rates the games, swaps the opponents, and passes the turn to learn from team to team."""

    def __init__(self, seed: int, may_detect: bool = True) -> None:
        self.pools: dict[str, OpponentPool] = {}
        self.learning_team: int | None = None
        self.ladder = Ladder()
        self._team_changes = 0
        self._seed = seed
        self._detector = RivalryDetector() if may_detect else None
        # Whether self-play was turned on during the run. Episodes were then under way, so the first learning team needs
        # a reset too.
        self._was_detected = False

    def on_new_behaviors(self, behaviors: Sequence[Behavior]) -> None:
        for behavior in (each for each in behaviors if each.config.self_play):
            self.pools[behavior.name] = pool = OpponentPool(behavior, seed_of(behavior.name, self._seed))
            if behavior.resumed and (state := behavior.resumed.run["self_play"]):
                pool.load_state_dict(state)
                if (ladder := behavior.resumed.run.get("ladder")) and ladder["games"] >= self.ladder.games:
                    self.ladder.load_state_dict(ladder)
                if state["team_changes"] >= self._team_changes:  # the newest checkpoint decides
                    self._team_changes = state["team_changes"]
                    self.learning_team = state["learning_team"]
            if self.learning_team is None:
                self.learning_team = min(behavior.teams)

    def on_steps(self, behavior: Behavior, block: Block, episodes: FinishedEpisodes | None) -> None:
        if not (pool := self.pools.get(behavior.name)):
            if self._detector and episodes and behavior.config.detect_self_play and not self.pools:
                self._detector.add(behavior, episodes)
            return
        if block.opponent_teams is not None:
            pool.opponent_steps += len(block.opponent_teams)
            pool.teams.update(block.opponent_teams.tolist())
        for outcome in episodes.outcome[~np.isnan(episodes.outcome)].tolist() if episodes else ():
            self._rate(pool, outcome)
        pool.keep_schedule()
        if self._is_turn_over():
            self._change_team()

    def after_rollout(self, rollout: Rollout) -> None:
        """Turns self-play on for behaviors with `detect_self_play`, once their teams prove to be opponents."""
        if self._detector and (rivals := self._detector.end_rollout()):
            for behavior, teams in rivals.items():
                behavior.teams = tuple(sorted(teams))
                settings = self._detector.settings_for(behavior)
                behavior.trainer.config = attrs.evolve(behavior.config, self_play=settings)
                log.info(
                    "'%s' plays against another team, so self-play is now on, with %s.",
                    *(behavior.name, ", ".join(f"{key} {getattr(settings, key):,}" for key in _DERIVED)),
                )
            self.on_new_behaviors(list(rivals))
            self._was_detected = True

    def is_waiting(self, behavior: Behavior) -> bool:
        """Whether the behavior plays only as an opponent now, and so takes no steps."""
        return behavior.name in self.pools and self.learning_team not in self.pools[behavior.name].teams

    def describe_turn(self, behavior: Behavior) -> str:
        """Says which team is learning. It is empty without self-play, and for a finished behavior."""
        if behavior.name not in self.pools or behavior.is_finished:
            return ""
        return f"{'waits while ' * self.is_waiting(behavior)}team {self.learning_team} learns"

    def next_task(self, task: Task) -> Task:
        opponents = {name: pool.opponent for name, pool in self.pools.items()}
        if opponents == task.opponents and self.learning_team == task.learning_team:
            return task
        if task.learning_team != self.learning_team and (task.learning_team is not None or self._was_detected):
            task = attrs.evolve(task, version=task.version + 1, resets=task.resets + 1)
        return attrs.evolve(task, learning_team=self.learning_team, opponents=opponents)

    def state_dict(self, behavior: Behavior) -> dict[str, Any]:
        if not (pool := self.pools.get(behavior.name)):
            return {"self_play": None}
        shared = {"learning_team": self.learning_team, "team_changes": self._team_changes}
        return {"self_play": pool.state_dict() | shared, "ladder": self.ladder.state_dict()}

    def _rate(self, learner: OpponentPool, outcome: float) -> None:
        """Updates both ELO ratings with K = 1, as in ML-Agents."""
        if rivals := [each for each in self.pools.values() if each.teams - {self.learning_team}]:
            rival = learner if learner in rivals else rivals[0]
            change = outcome - 1 / (1 + 10 ** ((rival.opponent_elo - learner.elo) / 400))
            learner.elo += change
            rival.rate_opponent(-change)
            players = (learner.behavior.name, learner.snapshots), (rival.behavior.name, rival.opponent_snapshot)
            self.ladder.record(*players, self.learning_team or 0, outcome)
        learner.behavior.tally.add(stats.ELO, [learner.elo])
        for name, result in (("Win", 1), ("Draw", 0.5), ("Loss", 0)):
            learner.behavior.tally.add(f"Self-play/{name} Rate", [float(outcome == result)])

    def _is_turn_over(self) -> bool:
        learners = [each for each in self.pools.values() if self.learning_team in each.teams]
        active = [each for each in learners if not each.behavior.is_finished]
        if not active:
            return bool(learners)  # after a resume, the learning team's behaviors may not have appeared yet
        return any(each.behavior.steps - each.learning_since >= each.settings.team_change for each in active)

    def _change_team(self) -> None:
        current = self.learning_team
        assert current is not None
        unfinished = {team for each in self.pools.values() if not each.behavior.is_finished for team in each.teams}
        if not (waiting := unfinished - {current}):
            return
        self.learning_team = min(waiting, key=lambda team: (team < current, team))
        self._team_changes += 1
        for pool in self.pools.values():
            pool.learning_since = pool.behavior.steps
            pool.swap()
        log.debug("Team %d is now learning.", self.learning_team)
