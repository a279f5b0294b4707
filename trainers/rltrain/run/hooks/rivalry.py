"""Implements `detect_self_play`: finds two teams that play against each other, and derives their self-play settings."""

import math
from collections import defaultdict, deque
from collections.abc import Hashable
from statistics import fmean

import numpy as np

from rltrain.config.settings import SelfPlaySettings
from rltrain.play.episodes import FinishedEpisodes
from rltrain.run.behavior import Behavior

FEWEST_GAMES = 16
MOST_GAMES = 100  # only this many of the latest games are used
OPPOSED = -0.8  # the correlation of the teams' results below which they are opponents
EPISODES_PER_SWAP = 10
EPISODES_PER_SNAPSHOT = 40
SWAP_STEPS_RANGE = (250, 12_500)


class RivalryDetector:
    """Two teams are opponents if their episodes end together, and one's result is high when the other's is low.

    Teams that cooperate have a positive correlation, and teams that do not interact have none. A decided game's result
    is its last reward. A game that runs to the time limit is decided by points, so its result is the total reward.
    """

    def __init__(self) -> None:
        self._results: dict[str, dict[int, list[float]]] = defaultdict(dict)  # in this rollout, by kind and team
        # The pairs of results in the latest games. Each kind of result and way of pairing has its own series.
        self._games: dict[Hashable, deque[tuple[float, ...]]] = defaultdict(lambda: deque(maxlen=MOST_GAMES))
        self._teams: dict[Behavior, set[int]] = defaultdict(set)
        self._lengths: dict[Behavior, deque[float]] = defaultdict(lambda: deque(maxlen=MOST_GAMES))

    def add(self, behavior: Behavior, episodes: FinishedEpisodes) -> None:
        self._lengths[behavior].extend(episodes.length.tolist())
        # The length shows a time limit, also if the game's own timer ends the episode. It can vary by one decision.
        has_run_out = episodes.length >= max(self._lengths[behavior]) - 1
        kinds = {"last": (episodes.last_reward, ~np.isnan(episodes.outcome)), "total": (episodes.total, has_run_out)}
        for kind, (results, counts) in kinds.items():
            for team, result in zip(episodes.team[counts].tolist(), results[counts].tolist(), strict=True):
                self._results[kind].setdefault(team, []).append(result)
                self._teams[behavior].add(team)

    def end_rollout(self) -> dict[Behavior, set[int]]:
        """Returns the behaviors, with their teams, that this rollout has shown to be opponents.

        The env does not say who plays whom. If several games end together, as they do at a time limit, they are paired
        in order. In case that order is wrong, their mean also counts as one game.
        """
        results, self._results = self._results, defaultdict(dict)
        for kind, by_team in results.items():
            if len(pair := tuple(sorted(by_team))) != 2:
                continue
            for pairing, count in (("in order", math.gcd(*map(len, by_team.values()))), ("mean", 1)):
                games = self._games[kind, pair, pairing]
                sides = [np.reshape(by_team[team], (count, -1)).mean(axis=1).round(6).tolist() for team in pair]
                games.extend(zip(*sides, strict=True))
                if _are_opposed(np.array(games).T):
                    return {behavior: teams for behavior, teams in self._teams.items() if teams & set(pair)}
        return {}

    def settings_for(self, behavior: Behavior) -> SelfPlaySettings:
        """Returns intervals in proportion to the length of the behavior's episodes."""
        swap_steps = int(np.clip(EPISODES_PER_SWAP * fmean(self._lengths[behavior]), *SWAP_STEPS_RANGE))
        swap_steps = int(float(f"{swap_steps:.2g}"))
        return SelfPlaySettings(swap_steps * EPISODES_PER_SNAPSHOT // EPISODES_PER_SWAP, swap_steps=swap_steps)


def _are_opposed(results: np.ndarray) -> bool:
    """Whether the [2, games] results are opposed. So must their changes be, as two unrelated trends correlate too."""
    return results.shape[1] >= FEWEST_GAMES and all(
        np.ptp(each, axis=1).all() and np.corrcoef(each)[0, 1] <= OPPOSED for each in (results, np.diff(results))
    )
