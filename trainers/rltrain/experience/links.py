"""Array algorithms along the links between rows. A link of -1 leads nowhere."""

import numpy as np


def chain_ends(links: np.ndarray) -> np.ndarray:
    """Returns [n]: the last row of each row's chain."""
    ends = np.where(links >= 0, links, np.arange(len(links)))
    while not np.array_equal(further := ends[ends], ends):
        ends = further
    return ends


def discounted_sums(terms: np.ndarray, factors: np.ndarray, links: np.ndarray) -> np.ndarray:
    """Solves x[i] = terms[i] + factors[i] * x[links[i]], for terms and factors of [n, signals].

    Each pass doubles the distance that every row has summed over, so a chain of 1,000 takes ten.
    """
    sums = terms.astype(np.float64)
    factors = factors.astype(np.float64)
    links = links.copy()
    while len(rows := np.flatnonzero(links >= 0)):
        ahead = links[rows]
        sums[rows] += factors[rows] * sums[ahead]
        factors[rows] *= factors[ahead]
        links[rows] = links[ahead]
    return sums


def advantages(
    rewards: np.ndarray,
    values: np.ndarray,
    discounts: np.ndarray,
    lambd: float,
    next_rows: np.ndarray,
    links: np.ndarray,
) -> np.ndarray:
    """Returns generalized advantage estimates, [n, signals] like the first three arguments.

    A row bootstraps from its next row, times its discount, which is zero at a true end. Sums run
    along `links`, which are `next_rows` broken at the end of each segment.
    """
    td_errors = rewards + discounts * values[next_rows] - values
    return discounted_sums(td_errors, discounts * lambd, links).astype(np.float32)


def unroll(starts: np.ndarray, links: np.ndarray, length: int) -> tuple[np.ndarray, np.ndarray]:
    """Returns [sequences, length] rows from each start, and which are not padding. Padding repeats the last row."""
    rows = np.empty((len(starts), length), np.int64)
    rows[:, 0] = starts
    for step in range(1, length):
        following = links[rows[:, step - 1]]
        rows[:, step] = np.where(following >= 0, following, rows[:, step - 1])
    return rows, np.diff(rows, axis=1, prepend=-1) != 0
