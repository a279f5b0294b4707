"""The buffer of on-policy trainers, which is emptied after each update."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Literal

import numpy as np

from rltrain.experience import links
from rltrain.experience.buffer import AgentBuffer
from rltrain.specs import BehaviorSpec, Status, Steps

Unit = Literal["segments", "steps", "episodes"]


class RolloutBuffer(AgentBuffer):
    """The buffer of on-policy trainers. An agent's rows form segments, which end with its episode or at `horizon`.

    `unit` says what an update learns from: finished segments, as in ML-Agents; all closed steps; or only whole
    episodes. The other rows stay for the next update.
    """

    def __init__(
        self,
        spec: BehaviorSpec,
        capacity: int,
        memory_size: int = 0,
        horizon: int = 64,
        unit: Unit = "segments",
    ) -> None:
        super().__init__(spec, capacity, memory_size)
        self._horizon = np.iinfo(np.int64).max if unit == "episodes" else horizon
        self._unit = unit
        self.finished_steps = self.finished_episodes = 0
        self.add_column("log_prob", (spec.actions.continuous + len(spec.actions.branches),))

    def cut(self, slots: np.ndarray) -> int:
        """Truncates these agents' trajectories, as a time limit would.

        Each one's newest row is its final observation.
        """
        if self._unit == "steps":
            return 0
        pending = self._pending[slots[slots < len(self._pending)]]
        last_rows = np.flatnonzero(np.isin(self["next"][: self.size], pending[pending >= 0]))
        last_rows = last_rows[~self._ends_segment(last_rows)]
        self["status"][last_rows] = Status.TRUNCATED
        finished = int(self._position(last_rows).sum()) + len(last_rows)
        self.finished_steps += finished
        self.finished_episodes += len(last_rows)
        return finished

    def shrink_to_share(self, index: int, count: int) -> None:
        self.capacity = -(-self.capacity // count)
        self.columns |= {name: column[: self.capacity].copy() for name, column in self.columns.items()}

    def segment_links(self) -> np.ndarray:
        """Returns [size]: each row's next row within its segment, or -1."""
        following = self["next"][: self.size]
        goes_on = (following >= 0) & ~self._ends_segment(np.arange(self.size))
        if self._unit == "steps":
            goes_on &= following[following] >= 0
        return np.where(goes_on, following, -1)

    def finished_rows(self) -> np.ndarray:
        """Returns the rows to learn from."""
        return np.flatnonzero(self["next"][links.chain_ends(self.segment_links())] >= 0)

    def waves(self) -> Iterator[np.ndarray]:
        """Yields the first row of every trajectory, then the second row of every trajectory, and so on."""
        wave = np.setdiff1d(np.arange(self.size), self["next"][: self.size])
        while len(wave):
            yield wave
            wave = self["next"][wave]
            wave = wave[wave >= 0]

    def clear(self) -> None:
        """Deletes the rows that an update has used. The unfinished trajectory segments stay."""
        is_pending = np.zeros(self.size + 1, bool)  # the extra last entry absorbs the indices of -1
        is_pending[self._pending] = True
        self._keep(np.flatnonzero(is_pending[links.chain_ends(self.segment_links())]))
        self.finished_steps = self.finished_episodes = 0

    def _keep(self, rows: np.ndarray) -> np.ndarray:
        """Moves `rows` to the front. Returns each old row's new place, where -1 maps to -1."""
        moved = np.full(self.size + 1, -1)
        moved[rows] = np.arange(len(rows))
        for column in self.columns.values():
            column[: len(rows)] = column[rows]
        self.size = len(rows)
        self["next"][: self.size] = moved[self["next"][: self.size]]
        self._pending = moved[self._pending]
        return moved

    def _position(self, rows: np.ndarray) -> np.ndarray:
        return self["age"][rows] % self._horizon

    def _ends_segment(self, rows: np.ndarray) -> np.ndarray:
        return self["status"][rows].astype(bool) | (self._position(rows) == self._horizon - 1)

    def _on_added(self, steps: Steps, rows: np.ndarray, previous: np.ndarray, closed: np.ndarray) -> int:
        self.finished_episodes += steps.endings
        if self._unit == "steps":
            finished = len(closed)
        else:
            last_rows = closed[self._ends_segment(closed)]
            finished = int(self._position(last_rows).sum()) + len(last_rows) if len(last_rows) else 0
        self.finished_steps += finished
        return finished
