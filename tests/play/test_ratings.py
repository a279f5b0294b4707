"""Bradley-Terry ratings and their intervals."""

import math

import numpy as np
from pytest import approx

from rltrain.play import ratings


def test_two_players_by_hand():
    rating, interval = ratings.rate(np.array([[0, 29], [9, 0]]), np.array([[0, 1], [1, 0]]))  # 30 to 10 with the prior
    assert rating[0] - rating[1] == approx(400 * math.log10(3))
    assert rating.mean() == approx(1200)
    assert interval == approx(1.96 * 400 / math.log(10) / math.sqrt(40 * 0.75 * 0.25) / 2)


def test_players_who_never_lose_to_the_next_have_finite_ratings():
    rating, interval = ratings.rate(np.triu(np.full((20, 20), 10_000), 1), np.zeros((20, 20)))
    assert (np.diff(rating) < -400).all()
    assert np.isfinite(interval).all()


def test_the_intervals_hold_the_true_ratings_19_times_in_20():
    rng = np.random.default_rng(0)
    true = np.array([1000, 1150, 1250, 1400])
    chances = 1 / (1 + 10 ** ((true - true[:, None]) / 400))
    held = []
    for _ in range(200):
        won = np.triu(rng.binomial(100, chances), 1)
        rating, interval = ratings.rate(won + np.triu(100 - won, 1).T, np.zeros((4, 4)))
        held += list(abs(rating - true) <= interval)
    assert np.mean(held) == approx(0.95, abs=0.025)


def test_players_are_linked_through_others():
    chain = np.eye(4, k=1) + np.eye(4, k=-1)
    assert ratings.are_linked(chain)
    chain[1, 2] = chain[2, 1] = 0
    assert not ratings.are_linked(chain)
