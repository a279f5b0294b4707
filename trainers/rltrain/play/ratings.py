"""Bradley-Terry ratings on the ELO scale, where 400 points more are odds of ten to one."""

import math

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
