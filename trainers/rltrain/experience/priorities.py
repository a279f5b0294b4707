"""Draws rows in proportion to their priority."""

import numpy as np

PRIORITY = "priority"  # the key under which a loss returns its [n] errors for prioritized replay

FAN_OUT = 32  # children for each node; a wide tree has few levels, and so needs few NumPy calls


class SumTree:
    """A priority for each row, with partial sums, so that a draw in proportion to them takes logarithmic time."""

    def __init__(self, capacity: int) -> None:
        self._levels: list[np.ndarray] = []  # The tree's levels, leaves first. Each is [parent nodes, FAN_OUT].
        while not self._levels or capacity > 1:
            capacity = -(-capacity // FAN_OUT)
            self._levels.append(np.zeros((capacity, FAN_OUT)))

    def __getitem__(self, rows: np.ndarray) -> np.ndarray:
        return self._levels[0].ravel()[rows]

    def __setitem__(self, rows: np.ndarray, priorities: np.ndarray | float) -> None:
        for level in self._levels:
            level.ravel()[rows] = priorities
            rows = rows // FAN_OUT
            priorities = level[rows].sum(axis=1)

    @property
    def total(self) -> float:
        return float(self._levels[-1].sum())

    def find(self, shares: np.ndarray) -> np.ndarray:
        """Returns the rows at which the cumulative priority reaches these shares of the total, from 0 to below 1."""
        nodes = np.zeros(len(shares), np.int64)
        remaining = shares * self.total
        each = np.arange(len(shares))
        for level in reversed(self._levels):
            ends = level[nodes].cumsum(axis=1)  # [n, FAN_OUT]
            # Stay just below the node's total. Otherwise a rounding error could select a child whose priority is 0.
            remaining = remaining.clip(0, ends[:, -1] * (1 - 1e-12))
            child = (ends <= remaining[:, None]).sum(axis=1)
            remaining = remaining - (ends[each, child] - level[nodes, child])
            nodes = nodes * FAN_OUT + child
        return nodes
