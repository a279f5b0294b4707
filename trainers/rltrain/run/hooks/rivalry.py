"""Implements `detect_self_play`: finds two teams that play against each other, and derives their self-play settings."""

from collections import defaultdict, deque
from statistics import fmean

import numpy as np

from rltrain.config.settings import SelfPlaySettings
from rltrain.play.episodes import FinishedEpisodes
from rltrain.run.behavior import Behavior

FEWEST_GAMES = 16
MOST_GAMES = 100  # only this many of the latest games are used
OPPOSED = -0.8  # the correlation of the teams' last rewards below which they are opponents
EPISODES_PER_SWAP = 10
EPISODES_PER_SNAPSHOT = 40
SWAP_STEPS_RANGE = (250, 12_500)


class RivalryDetector:
    """Two teams are opponents if their episodes end together, and one's last reward is high when the other's is low.

    Teams that cooperate have a positive correlation, and teams that do not interact have none.
    """

    def __init__(self) -> None:
        self._endings: dict[int, list[float]] = defaultdict(list)  # by team, the last rewards in this rollout
        self._games: dict[tuple[int, ...], deque[list[float]]] = defaultdict(lambda: deque(maxlen=MOST_GAMES))
        self._teams: dict[Behavior, set[int]] = defaultdict(set)
        self._lengths: dict[Behavior, deque[float]] = defaultdict(lambda: deque(maxlen=MOST_GAMES))

    def add(self, behavior: Behavior, episodes: FinishedEpisodes) -> None:
        self._lengths[behavior].extend(episodes.length.tolist())
        is_decided = ~np.isnan(episodes.outcome)
        for team, reward in zip(episodes.team[is_decided].tolist(), episodes.last_reward[is_decided], strict=True):
            self._endings[team].append(reward)
            self._teams[behavior].add(team)

    def end_rollout(self) -> dict[Behavior, set[int]]:
        """Returns the behaviors, with their teams, that this rollout has shown to be opponents."""
        endings, self._endings = self._endings, defaultdict(list)
        if len(endings) != 2:
            return {}
        pair = tuple(sorted(endings))
        self._games[pair].append([fmean(endings[team]) for team in pair])
        rewards = np.array(self._games[pair]).T  # [2, games]
        if rewards.shape[1] < FEWEST_GAMES or not np.ptp(rewards, axis=1).all() or np.corrcoef(rewards)[0, 1] > OPPOSED:
            return {}
        return {behavior: teams for behavior, teams in self._teams.items() if teams & set(pair)}

    def settings_for(self, behavior: Behavior) -> SelfPlaySettings:
        """Returns intervals in proportion to the length of the behavior's episodes."""
        swap_steps = int(np.clip(EPISODES_PER_SWAP * fmean(self._lengths[behavior]), *SWAP_STEPS_RANGE))
        swap_steps = int(float(f"{swap_steps:.2g}"))
        return SelfPlaySettings(swap_steps * EPISODES_PER_SNAPSHOT // EPISODES_PER_SWAP, swap_steps=swap_steps)
