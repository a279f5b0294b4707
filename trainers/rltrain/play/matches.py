"""Games between two players, each of which has the agents of one side."""

from __future__ import annotations

import itertools
from collections import Counter
from collections.abc import Callable, Collection, Hashable, Mapping
from typing import NamedTuple

import attrs
import numpy as np

from rltrain.envs.base import Stopped, Tick
from rltrain.envs.pool import EnvPool
from rltrain.errors import UserError
from rltrain.networks.policy import Policy
from rltrain.play.actor import Actor
from rltrain.play.playback import EpisodeLimit, no_model_of
from rltrain.play.sampler import require_fit
from rltrain.specs import Actions, Status, Steps

HOME = 0
AWAY = 1
SCOUTING_TICKS = 20  # in a game of turns, the sides do not all show at once
MAX_SCOUTING_TICKS = 500

Player = Mapping[str, Policy]  # by behavior


class NoSides(UserError):
    """The environment is no game between two sides."""


@attrs.frozen
class Sides:
    """The lowest team is at home, and the others are away. Without teams, each of two behaviors is a side."""

    seats: frozenset[tuple[str, int]]  # each a behavior and a team that it plays for

    @staticmethod
    def scout(envs: EnvPool, rivals: Collection[str] = ()) -> Sides:
        """Watches idle agents for a moment. If there are `rivals`, other behaviors are bystanders."""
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

    def of(self, behavior: str, teams: np.ndarray) -> np.ndarray:
        """[n] HOME or AWAY."""
        known = {team for _, team in self.seats}
        is_away = teams != min(known) if len(known) > 1 else np.full(len(teams), behavior != min(self.seats)[0])
        return is_away.astype(np.int64)

    def behaviors(self, side: int) -> set[str]:
        return {name for name, team in self.seats if self.of(name, np.array([team]))[0] == side}


class Result(NamedTuple):
    """As the home player sees it."""

    wins: int
    draws: int
    losses: int


@attrs.define(eq=False)
class _Party:
    """A group, or an agent that is in none, for the length of one game."""

    key: Hashable
    side: int
    counts: bool
    members: int = 0
    playing: int = 0
    total: float = 0.0
    last: float = 0.0  # the reward of those who ended last, unless time ran out


class _Referee:
    """Judges the first `games` of the home side to *begin*. Taking the first to end would favor short ones.

    Nothing says which agents share a field, so those who end in the same tick are paired in their order. A party
    that ends without an opponent is measured against zero.
    """

    def __init__(self, sides: Sides, games: int, by_total: bool) -> None:
        self.verdicts = Counter[int]()  # 1, 0 or -1
        self._sides = sides
        self._rivals = {name for name, _ in sides.seats}
        self._unbegun = games
        self._by_total = by_total
        self._parties: dict[Hashable, _Party] = {}
        self._party_of: dict[tuple[str, int], _Party] = {}  # by behavior and slot

    def watch(self, tick: Tick) -> None:
        for name, slots in tick.dropped.items():
            for slot in slots.tolist():
                if party := self._leave(name, slot):  # its game is void, and another is played instead
                    self._unbegun += party.counts
                    party.counts = False
        rivals = {name: steps for name, steps in tick.steps.items() if name in self._rivals}
        self._judge([party for name, steps in rivals.items() for party in self._end(name, steps[: steps.endings])])
        for name, steps in rivals.items():
            self._go_on(name, steps[steps.endings :])

    def _end(self, name: str, steps: Steps) -> list[_Party]:
        """Returns the parties that have nobody left."""
        ended = []
        rewards = (steps.reward + steps.group_reward).tolist()
        for slot, reward, status in zip(steps.agent.tolist(), rewards, steps.status.tolist(), strict=True):
            if party := self._leave(name, slot):
                party.total += reward
                party.last = reward if status == Status.TERMINATED else 0.0
                ended += [party] * (not party.playing)
        return ended

    def _leave(self, name: str, slot: int) -> _Party | None:
        if party := self._party_of.pop((name, slot), None):
            party.playing -= 1
            if not party.playing:
                del self._parties[party.key]
        return party

    def _go_on(self, name: str, steps: Steps) -> None:
        columns = (steps.agent, steps.group, self._sides.of(name, steps.team), steps.reward + steps.group_reward)
        for slot, group, side, reward in zip(*(column.tolist() for column in columns), strict=True):
            if party := self._party_of.get((name, slot)):
                party.total += reward
                continue
            key = (side, group) if group else (name, slot)
            if key not in self._parties:
                counts = side == HOME and self._unbegun > 0
                self._unbegun -= counts
                self._parties[key] = _Party(key, side, counts)
            self._party_of[name, slot] = party = self._parties[key]
            party.members += 1
            party.playing += 1

    def _judge(self, ended: list[_Party]) -> None:
        home = [party for party in ended if party.side == HOME]
        away = [self._merit(party) for party in ended if party.side == AWAY]
        for party, against in zip(home, away if len(away) == len(home) else itertools.repeat(0.0), strict=False):
            if party.counts:
                self.verdicts[int(np.sign(self._merit(party) - against))] += 1

    def _merit(self, party: _Party) -> float:
        return round(party.total / party.members, 6) if self._by_total else float(np.sign(party.last))


@attrs.define(eq=False)
class Arena:
    """The last reward's sign decides a game, and a time-out is a draw. With `by_total`, the higher total wins."""

    envs: EnvPool
    sides: Sides
    deterministic: bool = False
    by_total: bool = False
    ticks: int = 0  # of all matches so far

    def play(self, home: Player, away: Player, games: int, on_games: Callable[[int], None] | None = None) -> Result:
        """`on_games` is told how many have ended."""
        referee = _Referee(self.sides, games, self.by_total)
        actors: dict[tuple[str, int], Actor] = {}
        limit = EpisodeLimit()
        tick = self.envs.reset()
        while not self.envs.stop.is_set():
            referee.watch(tick)
            ended = referee.verdicts.total()
            if on_games:
                on_games(ended)
            if ended == games:
                return Result(referee.verdicts[1], referee.verdicts[0], referee.verdicts[-1])
            limit.tick(ended)
            for (name, _), actor in actors.items():
                if name in tick.dropped:
                    actor.forget(tick.dropped[name])
            actions = {name: self._act(name, steps, (home, away), actors) for name, steps in tick.steps.items()}
            tick = self.envs.step(actions)
            self.ticks += 1
        raise Stopped

    def _act(
        self, name: str, steps: Steps, players: tuple[Player, Player], actors: dict[tuple[str, int], Actor]
    ) -> Actions[np.ndarray]:
        spec = self.envs.specs[name]
        actions = spec.actions.idle(steps.mask[steps.endings :])
        sides = self.sides.of(name, steps.team)
        for side in np.unique(sides).tolist():
            if (policy := players[side].get(name)) is None:
                raise no_model_of(name, players[side])
            if (name, side) not in actors:
                require_fit(name, policy.spec, spec)
                actors[name, side] = Actor(policy)
            if decisions := actors[name, side].act(policy, steps[sides == side], self.deterministic, False):
                rows = sides[steps.endings :] == side
                actions.continuous[rows], actions.discrete[rows] = decisions.env_action
        return actions
