"""Fits Bradley-Terry ratings on the ELO scale, where a lead of 400 points means odds of ten to one."""

import math
from collections import defaultdict
from typing import Any

import numpy as np
import torch

ELO_PER_LOGIT = 400 / math.log(10)
MEAN_RATING = 1200.0


def fit(
    design: np.ndarray, points: np.ndarray, games: np.ndarray, known: np.ndarray | float = 0.0
) -> tuple[np.ndarray, np.ndarray]:
    """Return the maximum-likelihood ratings [n] and their covariance [n, n], found by Newton's method.

    Each of the m rows is a pair of players. The first one's rating lead is `design @ ratings + known`, and it won
    `points` in `games`. A draw is half a point. What the games cannot determine, such as the mean of all ratings, stays
    at zero.
    """
    # Use torch, whose thread count the run controls. The threads of numpy's BLAS would slow the Unity players.
    signs, taken, played, head_start = (torch.tensor(each).double() for each in (design, points, games, known))
    ratings = signs.new_zeros(signs.shape[1])
    for _ in range(200):
        chance = ((signs @ ratings + head_start) / ELO_PER_LOGIT).sigmoid()
        information = signs.T * (played * chance * (1 - chance)) @ signs
        covariance = torch.linalg.pinv(information, rtol=1e-10, hermitian=True)
        step = covariance @ (signs.T @ (taken - played * chance))
        longest = float(step.abs().max())
        ratings += ELO_PER_LOGIT * step / max(longest, 1)  # a full Newton step may overshoot
        if longest < 1e-6:
            break
    return ratings.numpy(), ELO_PER_LOGIT**2 * covariance.numpy()


def rate(wins: np.ndarray, draws: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return each player's rating and 95% interval. The [n, n] tables hold each row's results against each column.

    Each pair that has played gets one extra draw, so that a player who never loses has a finite rating.
    """
    games = wins + wins.T + draws
    first, second = np.nonzero(np.triu(games))
    players = np.eye(len(games))
    points = wins + (draws + 1) / 2
    ratings, covariance = fit(players[first] - players[second], points[first, second], games[first, second] + 1)
    return ratings + MEAN_RATING, 1.96 * np.sqrt(covariance.diagonal())


def are_linked(met: np.ndarray) -> bool:
    """Whether all players are connected by games. `met` is a symmetric table, nonzero for pairs that played."""
    links = (met > 0).astype(float)
    return bool(np.linalg.matrix_rank(np.diag(links.sum(axis=1)) - links) == len(met) - 1)


Snapshot = tuple[str, int]  # a behavior, and the number of its snapshot, from 0
OPEN_SNAPSHOTS = 100  # only a behavior's newest snapshots are refitted, so that a long run's fit stays quick
PRIOR_DRAWS = 4  # imaginary draws against the previous snapshot, which damp the effect of lucky games


class Ladder:
    """Rates self-play snapshots by the games played in training. The current policy's games count for its next one.

    Unlike the running ELO, it fits all games at once, with a term for the advantage of each team's side.
    """

    def __init__(self) -> None:
        self.ratings: dict[Snapshot, float] = {}
        # Maps (learning snapshot, opponent snapshot, learning team) to the learner's points and the number of games.
        self._scores: dict[tuple[Snapshot, Snapshot, int], list[float]] = defaultdict(lambda: [0.0, 0.0])
        self.games = 0

    def record(self, learner: Snapshot, opponent: Snapshot, team: int, outcome: float) -> None:
        score = self._scores[learner, opponent, team]
        score[0] += outcome
        score[1] += 1
        self.games += 1

    def refit(self, newest: dict[str, int]) -> None:
        """Update `ratings`, up to each behavior's `newest` snapshot."""
        free = [(name, n) for name, last in newest.items() for n in range(max(last - OPEN_SNAPSHOTS, 0), last + 1)]
        for key in [key for key in self._scores if key[0][1] < newest.get(key[0][0], 0) - OPEN_SNAPSHOTS]:
            del self._scores[key]
        teams = {team for _, _, team in self._scores}
        columns = {key: column for column, key in enumerate([*free, *sorted(teams)])}
        prior = [PRIOR_DRAWS / 2, PRIOR_DRAWS]
        # Each entry has the ratings that make up the first side's lead, with their signs, and then [points, games].
        pairings: list[tuple[list[tuple[Any, int]], list[float]]] = [
            *(([(ours, 1), (theirs, -1), (team, 1)], score) for (ours, theirs, team), score in self._scores.items()),
            *(([((name, number), 1), ((name, number - 1), -1)], prior) for name, number in free),
            *(([(team, 1)], prior) for team in teams),
        ]
        design = np.zeros((len(pairings), len(columns)))
        known = np.zeros(len(pairings))
        for row, (terms, _) in enumerate(pairings):
            for key, sign in terms:
                if key in columns:
                    design[row, columns[key]] += sign
                else:
                    known[row] += sign * self.ratings.get(key, 0.0)
        points, games = np.array([score for _, score in pairings]).T
        fitted, _ = fit(design, points, games, known)
        self.ratings |= zip(free, fitted.tolist(), strict=False)

    def state_dict(self) -> dict[str, Any]:
        scores = [[*ours, *theirs, team, *score] for (ours, theirs, team), score in self._scores.items()]
        rated = [[*snapshot, rating] for snapshot, rating in self.ratings.items()]
        return {"games": self.games, "scores": scores, "ratings": rated}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.games = state["games"]
        self.ratings = {(name, number): rating for name, number, rating in state["ratings"]}
        self._scores.clear()
        for name, number, rival, rival_number, team, *score in state["scores"]:
            self._scores[(name, number), (rival, rival_number), team] = score
