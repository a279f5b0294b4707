"""Plays matches between two models. Each controls the agents of one side, called home and away."""

from __future__ import annotations

import itertools
from collections import Counter
from collections.abc import Callable, Collection, Hashable, Mapping
from typing import NamedTuple

import attrs
import numpy as np

from rltrain.config.parameters import Distribution
from rltrain.config.settings import Config
from rltrain.envs.base import Tick
from rltrain.envs.pool import EnvPool
from rltrain.errors import UserError
from rltrain.networks.policy import Policy
from rltrain.play.messages import ActingPolicy, Task
from rltrain.play.playback import EpisodeLimit, Playback
from rltrain.play.sampler import LocalSampler
from rltrain.specs import Status, Steps

HOME = 0
AWAY = 1
SCOUTING_TICKS = 20  # steps played to find all teams, which in a turn-based game appear one by one
MAX_SCOUTING_TICKS = 500

Player = Mapping[str, Policy]  # by behavior


class NoSides(UserError):
    """The environment is not a game between two sides."""


@attrs.frozen
class Sides:
    """Splits a game's agents into two sides.

    The lowest team is the home side, and all other teams are away. Without teams, each of two behaviors is a side.
    """

    seats: frozenset[tuple[str, int]]  # the (behavior, team) pairs in the game

    @staticmethod
    def scout(envs: EnvPool, rivals: Collection[str] = ()) -> Sides:
        """Find the game's teams by playing a few steps with default actions.

        If given, only the behaviors `rivals` count.
        """
        seats = set[tuple[str, int]]()
        tick = envs.reset()
        for count in range(MAX_SCOUTING_TICKS):
            playing = {name: steps for name, steps in tick.steps.items() if name in rivals or not rivals}
            seats |= {(name, team) for name, steps in playing.items() for team in steps.team.tolist()}
            if len(seats) > 1 and count >= SCOUTING_TICKS:
                break
            tick = envs.step({})
        if len({team for _, team in seats}) < 2 and len(seats) != 2:
            raise NoSides(
                f"Games need two sides, and {sorted({name for name, _ in seats})} are all in one team. Give the "
                "opponents another Team Id in Behavior Parameters or, for PettingZoo, a team in env_settings.agents. "
                "To compare rewards, use 'rltrain eval'."
            )
        return Sides(frozenset(seats))

    @property
    def home_team(self) -> int | None:
        """The lowest team, or None if all agents are in one team."""
        teams = {team for _, team in self.seats}
        return min(teams) if len(teams) > 1 else None

    def of(self, behavior: str, teams: np.ndarray) -> np.ndarray:
        """Return HOME or AWAY for each of a behavior's agents, given their `teams`."""
        if self.home_team is None:
            return np.full(len(teams), HOME if behavior == min(self.seats)[0] else AWAY)
        return np.where(teams == self.home_team, HOME, AWAY)

    def behaviors(self, side: int) -> set[str]:
        return {name for name, team in self.seats if self.of(name, np.array([team]))[0] == side}


def rivals_in(config: Config) -> list[str]:
    """Return the behaviors that `Sides.scout` should look at. If the list is empty, it looks at all."""
    has_bystanders = len(config.behaviors) > 1 or config.fixed_models
    return [name for name, behavior in config.behaviors.items() if behavior.self_play and has_bystanders]


class MatchResult(NamedTuple):
    """The result of a match, as seen by the home side's model."""

    wins: int
    draws: int
    losses: int


@attrs.define(eq=False)
class _Squad:
    """An agent group, or a single agent without a group, during one game."""

    key: Hashable
    side: int
    counts: bool  # whether this game counts toward the match's result
    members: int = 0
    playing: int = 0
    total: float = 0.0
    last: float = 0.0  # the last reward of the last member to finish, or 0 after a time limit

    @property
    def scores(self) -> np.ndarray:
        """The sign of its last reward, and its members' mean return."""
        return np.array([np.sign(self.last), round(self.total / self.members, 6)])


class _Referee:
    """Counts wins, draws and losses in the first `games` games that begin. The first to end would be the short ones.

    The env does not say which agents play each other, so home and away groups that end in the same step are paired in
    order. A group that ends without an opponent is compared with a score of zero.
    """

    def __init__(self, sides: Sides, games: int) -> None:
        # The counts of the home side's wins (1), draws (0) and losses (-1), by the last reward and by the total.
        self.by_last = Counter[int]()
        self.by_total = Counter[int]()
        self._sides = sides
        self._rivals = {name for name, _ in sides.seats}
        self._games_to_begin = games
        self._squads: dict[Hashable, _Squad] = {}
        self._squad_of: dict[tuple[str, int], _Squad] = {}  # by behavior and slot

    def watch(self, tick: Tick) -> None:
        for name, slots in tick.dropped.items():
            for slot in slots.tolist():
                # The game of a dropped agent does not count, and another is played instead.
                if squad := self._leave(name, slot):
                    self._games_to_begin += squad.counts
                    squad.counts = False
        rivals = {name: steps for name, steps in tick.steps.items() if name in self._rivals}
        self._judge([squad for name, steps in rivals.items() for squad in self._end(name, steps[: steps.endings])])
        for name, steps in rivals.items():
            self._continue(name, steps[steps.endings :])

    def _end(self, name: str, steps: Steps) -> list[_Squad]:
        """Add the agents' final rewards to their groups. Returns the groups whose members have all ended."""
        ended = []
        rewards = (steps.reward + steps.group_reward).tolist()
        for slot, reward, status in zip(steps.agent.tolist(), rewards, steps.status.tolist(), strict=True):
            if squad := self._leave(name, slot):
                squad.total += reward
                squad.last = reward if status == Status.TERMINATED else 0.0
                ended += [squad] * (not squad.playing)
        return ended

    def _leave(self, name: str, slot: int) -> _Squad | None:
        if squad := self._squad_of.pop((name, slot), None):
            squad.playing -= 1
            if not squad.playing:
                del self._squads[squad.key]
        return squad

    def _continue(self, name: str, steps: Steps) -> None:
        columns = (steps.agent, steps.group, self._sides.of(name, steps.team), steps.reward + steps.group_reward)
        for slot, group, side, reward in zip(*(column.tolist() for column in columns), strict=True):
            if squad := self._squad_of.get((name, slot)):
                squad.total += reward
                continue
            key = (side, group) if group else (name, slot)
            if key not in self._squads:
                counts = side == HOME and self._games_to_begin > 0
                self._games_to_begin -= counts
                self._squads[key] = _Squad(key, side, counts)
            self._squad_of[name, slot] = squad = self._squads[key]
            squad.members += 1
            squad.playing += 1

    def _judge(self, ended: list[_Squad]) -> None:
        home = [squad for squad in ended if squad.side == HOME]
        away = [squad.scores for squad in ended if squad.side == AWAY]
        for squad, against in zip(home, away if len(away) == len(home) else itertools.repeat(0.0), strict=False):
            if squad.counts:
                by_last, by_total = np.sign(squad.scores - against).astype(int).tolist()
                self.by_last[by_last] += 1
                self.by_total[by_total] += 1


@attrs.define(eq=False)
class Arena:
    """Plays matches on a sampler, with these environment `parameters`.

    The sign of the last reward decides a game, and a time limit is a draw. With `by_total`, the higher return wins.
    If that is None, the returns decide a match in which the last rewards decide no game.
    """

    sampler: LocalSampler
    sides: Sides
    parameters: Mapping[str, Distribution]
    deterministic: bool = False
    by_total: bool | None = None
    ticks: int = 0  # the ticks that all matches so far have taken

    def play(
        self, home: Player, away: Player, games: int, on_games: Callable[[int], None] | None = None
    ) -> MatchResult:
        """Play `games` games. `on_games` is called with the number that have ended."""
        referee = _Referee(self.sides, games)
        limit = EpisodeLimit()
        for _ in self._playback(home, away).ticks():
            referee.watch(self.sampler.last_tick)
            self.ticks += 1
            ended = referee.by_last.total()
            if on_games:
                on_games(ended)
            if ended == games:
                break
            limit.tick(ended)
        by_total = referee.by_last[0] == games if self.by_total is None else self.by_total
        verdicts = referee.by_total if by_total else referee.by_last
        return MatchResult(verdicts[1], verdicts[0], verdicts[-1])

    def _playback(self, home: Player, away: Player) -> Playback:
        """Assign the two models to the sides. As in self-play, the away model is passed as the task's `opponents`."""
        task = Task(self.parameters, resets=self.ticks + 1)
        if self.sides.home_team is None:
            policies = {**home, **away} | {name: home[name] for name in self.sides.behaviors(HOME)}
            return Playback(self.sampler, policies, task, self.deterministic)
        opponents = {name: ActingPolicy(policy, deterministic=self.deterministic) for name, policy in away.items()}
        task = attrs.evolve(task, learning_team=self.sides.home_team, opponents=opponents)
        return Playback(self.sampler, {**away, **home}, task, self.deterministic)
