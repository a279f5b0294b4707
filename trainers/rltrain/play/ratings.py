"""Bradley-Terry ratings on the ELO scale, where 400 points more are odds of ten to one."""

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
    """The likeliest [n] ratings and their [n, n] covariance, by Newton's method.

    In each of m pairings, one side leads by `design @ ratings + known`, and took `points` from `games`. A draw is
    half a point. What the games leave open, such as the mean of all ratings, stays at zero.
    """
    # In torch, whose threads a run controls. Those of numpy's BLAS would spin on the players' cores.
    signs, taken, played, head_start = (torch.tensor(each).double() for each in (design, points, games, known))
    ratings = signs.new_zeros(signs.shape[1])
    for _ in range(200):
        chance = ((signs @ ratings + head_start) / ELO_PER_LOGIT).sigmoid()
        information = signs.T * (played * chance * (1 - chance)) @ signs
        covariance = torch.linalg.pinv(information, rtol=1e-10, hermitian=True)
        step = covariance @ (signs.T @ (taken - played * chance))
        longest = float(step.abs().max())
        ratings += ELO_PER_LOGIT * step / max(longest, 1)  # a whole step may overshoot
        if longest < 1e-6:
            break
    return ratings.numpy(), ELO_PER_LOGIT**2 * covariance.numpy()


def rate(wins: np.ndarray, draws: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Each player's rating and its 95% interval, from [n, n] tables of the row's results against the column.

    Each pair that has met gets one draw more, so that a player who never loses has a finite rating.
    """
    games = wins + wins.T + draws
    first, second = np.nonzero(np.triu(games))
    players = np.eye(len(games))
    points = wins + (draws + 1) / 2
    ratings, covariance = fit(players[first] - players[second], points[first, second], games[first, second] + 1)
    return ratings + MEAN_RATING, 1.96 * np.sqrt(covariance.diagonal())


def are_linked(met: np.ndarray) -> bool:
    """Whether the pairs that are nonzero in this symmetric table put all players on one scale."""
    links = (met > 0).astype(float)
    return bool(np.linalg.matrix_rank(np.diag(links.sum(axis=1)) - links) == len(met) - 1)


Snapshot = tuple[str, int]  # a behavior, and how many of its snapshots came before
OPEN_SNAPSHOTS = 100  # of each behavior. Older ones keep their rating, so that a long run's fit stays quick
PRIOR_DRAWS = 4  # tie each snapshot to the one before it, so that a few lucky games do not lift it far


class Ladder:
    """The learner's games count for the snapshot that follows them.

    Unlike the running ELO, all games are fitted at once, with a term for what the learning team gains by its side.
    """

    def __init__(self) -> None:
        self.ratings: dict[Snapshot, float] = {}
        # By learner, opponent and learning team: the learner's points, and the games.
        self._scores: dict[tuple[Snapshot, Snapshot, int], list[float]] = defaultdict(lambda: [0.0, 0.0])
        self.games = 0

    def record(self, learner: Snapshot, opponent: Snapshot, team: int, outcome: float) -> None:
        score = self._scores[learner, opponent, team]
        score[0] += outcome
        score[1] += 1
        self.games += 1

    def refit(self, newest: dict[str, int]) -> None:
        """Brings `ratings` up to date, as far as each behavior's `newest` snapshot."""
        free = [(name, n) for name, last in newest.items() for n in range(max(last - OPEN_SNAPSHOTS, 0), last + 1)]
        for key in [key for key in self._scores if key[0][1] < newest.get(key[0][0], 0) - OPEN_SNAPSHOTS]:
            del self._scores[key]
        teams = {team for _, _, team in self._scores}
        columns = {key: column for column, key in enumerate([*free, *sorted(teams)])}
        prior = [PRIOR_DRAWS / 2, PRIOR_DRAWS]
        # Each pairing: the sign of each rating in the first side's lead, its points, and the games.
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
