"""Array algorithms on chains of buffer rows. `links[i]` is the row that follows row i, or -1 at a chain's end."""

import numpy as np


def chain_ends(links: np.ndarray) -> np.ndarray:
    """Returns [n]: the last row of each row's chain."""
    ends = np.where(links >= 0, links, np.arange(len(links)))
    while not np.array_equal(further := ends[ends], ends):
        ends = further
    return ends


def discounted_sums(terms: np.ndarray, factors: np.ndarray, links: np.ndarray) -> np.ndarray:
    """Solves x[i] = terms[i] + factors[i] * x[links[i]], for terms and factors of [n, signals].

    It uses pointer doubling: each pass doubles the number of terms in every sum, so a chain of 1,000 takes ten passes.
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

    A row's TD error uses the value of its row in `next_rows`, and `discounts` is zero where an episode terminates. The
    errors are summed along `links`, which equals `next_rows` except for -1 at the end of each trajectory segment.
    """
    td_errors = rewards + discounts * values[next_rows] - values
    return discounted_sums(td_errors, discounts * lambd, links).astype(np.float32)


def unroll(starts: np.ndarray, links: np.ndarray, length: int) -> tuple[np.ndarray, np.ndarray]:
    """Follows `links` from each start, and returns the [sequences, length] rows, and a mask that is false for padding.

    A chain that is too short is padded with its last row.
    """
    rows = np.empty((len(starts), length), np.int64)
    rows[:, 0] = starts
    for step in range(1, length):
        following = links[rows[:, step - 1]]
        rows[:, step] = np.where(following >= 0, following, rows[:, step - 1])
    return rows, np.diff(rows, axis=1, prepend=-1) != 0
