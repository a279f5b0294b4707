"""The reports that the processes (ranks) under torchrun exchange before an update, and how they are combined."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

import attrs
import numpy as np
import torch

from rltrain.networks.normalizer import RunningMoments
from rltrain.play.episodes import FinishedEpisodes
from rltrain.play.messages import Block, NewBehavior, Rollout
from rltrain.specs import Steps


class Moments(NamedTuple):
    """A float64 copy of the sample count, mean and variance in a `RunningMoments`."""

    samples: int
    mean: np.ndarray
    variance: np.ndarray

    @staticmethod
    def of(running: RunningMoments) -> Moments:
        mean, variance = (each.numpy(force=True).astype(np.float64) for each in (running.mean, running.variance))
        return Moments(int(running.count), mean, variance)

    def merged(self, branches: Sequence[Moments]) -> Moments:
        """Combine the ranks' moments. Each of `branches` started from these moments, and added its own samples."""
        samples = self.samples + sum(each.samples - self.samples for each in branches)
        shift = sum(each.samples * (each.mean - self.mean) for each in branches) / samples
        squares = sum(each.samples * (each.variance + (each.mean - self.mean) ** 2) for each in branches)
        squares = squares - (len(branches) - 1) * self.samples * self.variance
        return Moments(samples, self.mean + shift, np.clip(squares / samples - shift**2, 1e-30, 1e38))

    def write_to(self, running: RunningMoments) -> None:
        running.count.fill_(self.samples)
        running.mean.copy_(torch.from_numpy(self.mean).float())
        running.variance.copy_(torch.from_numpy(self.variance).float())
        running.std.copy_(running.variance.sqrt())


@attrs.define(eq=False)
class Report:
    """One behavior's steps, episodes and input statistics on one rank, since the ranks last synchronized."""

    ticks: float = 0
    rows: int = 0
    steps: int = 0  # the steps that count toward `max_steps`
    episodes: list[FinishedEpisodes] = attrs.Factory(list)
    # Episodes that were played in an earlier lesson, or for an earlier learning team.
    outdated_episodes: list[FinishedEpisodes] = attrs.Factory(list)
    opponent_teams: list[np.ndarray] = attrs.Factory(list)
    skipped: list[np.ndarray] = attrs.Factory(list)
    last_tick: Steps | None = None
    # The state at the end of the round:
    moments: list[Moments] = attrs.Factory(list)  # one entry for each normalized sensor
    gates: dict[str, dict[str, torch.Tensor]] = attrs.Factory(dict)  # the state of each vector sensor's input gate
    sequences: int = 0  # how many sequences a batch can be drawn from
    finished_steps: int = 0  # the steps that an on-policy buffer has ready for an update
    finished_episodes: int = 0

    def add(self, block: Block, episodes: FinishedEpisodes | None, is_current: bool) -> None:
        self.ticks += block.ticks
        if block.steps:
            self.rows += len(block.steps)
            self.last_tick = block.steps
        if episodes:
            (self.episodes if is_current else self.outdated_episodes).append(episodes)
        if block.opponent_teams is not None:
            self.opponent_teams.append(block.opponent_teams)
        if block.skipped is not None:
            self.skipped.append(block.skipped)

    def compact(self) -> None:
        """Concatenate the lists of arrays, as many small arrays are slow to pickle."""
        self.opponent_teams = [np.concatenate(self.opponent_teams)] if self.opponent_teams else []
        for episodes in (self.episodes, self.outdated_episodes):
            if joined := joined_episodes([episodes]):
                episodes[:] = [joined]


@attrs.frozen(eq=False)
class RankRound:
    """All that one rank has collected since the ranks last synchronized."""

    rollout: Rollout  # the rank's rollout, with its blocks left out
    reports: dict[str, Report]  # by behavior
    seconds: float


def joined_rollout(rounds: Sequence[RankRound]) -> Rollout:
    """Combine the ranks' rollouts, without blocks. Times are averaged, and a new behavior's agents are summed."""
    joined = Rollout()
    for each in rounds:
        joined.extend(each.rollout)
    joined.env_seconds /= len(rounds)
    joined.acting_seconds /= len(rounds)
    for name in joined.new_behaviors:
        seen = [each.rollout.new_behaviors[name] for each in rounds if name in each.rollout.new_behaviors]
        teams = tuple(sorted({team for each in seen for team in each.teams}))
        agents = sum(each.agents for each in seen)
        joined.new_behaviors[name] = NewBehavior(seen[0].spec, teams, agents, max(each.group_size for each in seen))
    return joined


def summary_block(behavior: str, reports: Sequence[Report]) -> Block:
    """Return one `Block` that sums up all ranks' reports for the hooks. It has only each rank's last steps."""
    last_ticks = [each.last_tick for each in reports if each.last_tick]
    teams = [teams for each in reports for teams in each.opponent_teams]
    skipped = [slots for each in reports for slots in each.skipped]
    return Block(
        behavior,
        Steps.join(last_ticks) if last_ticks else None,
        skipped=np.concatenate(skipped) if skipped else None,
        opponent_teams=np.concatenate(teams) if teams else None,
        ticks=sum(each.ticks for each in reports),
    )


def joined_episodes(by_rank: Sequence[Sequence[FinishedEpisodes]]) -> FinishedEpisodes | None:
    """Interleave the ranks' episodes evenly, so that a window of recent episodes includes every rank."""
    parts = [each for own in by_rank for each in own]
    if not parts:
        return None
    counts = [sum(len(each.reward) for each in own) for own in by_rank]
    order = np.argsort(np.concatenate([np.linspace(0, 1, count + 2)[1:-1] for count in counts]), kind="stable")
    names = attrs.fields_dict(FinishedEpisodes).keys() - {"measures"}
    columns: dict[str, Any] = {name: np.concatenate([getattr(each, name) for each in parts])[order] for name in names}
    measures = [measures for each in parts for measures in each.measures]
    return FinishedEpisodes(**columns, measures=[measures[place] for place in order])
