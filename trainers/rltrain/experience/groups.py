"""Buffers whose rows link to the rows of their group mates."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import numpy as np

from rltrain.experience.batch import Batch
from rltrain.experience.buffer import AgentBuffer
from rltrain.experience.replay import ReplayBuffer
from rltrain.experience.rollout import RolloutBuffer
from rltrain.specs import Status, Steps


class _Groups(AgentBuffer):
    """Links each row to its mates: the latest row of each other member of the group.

    A row's reward also includes what its mates earned while it was pending, each reward once.
    """

    def mates_of(self, rows: np.ndarray) -> np.ndarray:
        """Returns [n, largest group - 1] rows, padded with -1."""
        raise NotImplementedError

    def ends_for_good(self, rows: np.ndarray) -> np.ndarray:
        """Returns [n] bools: whether each row's action ended the episode for the agent and for its whole group.

        An agent that leaves before its group does still bootstraps, and so gets credit for what follows.
        """
        mates = self.mates_of(self["next"][rows])
        group_plays_on = ((mates >= 0) & ~self["is_terminal"][mates]).any(axis=1)
        return super().ends_for_good(rows) & ~group_plays_on

    def _set_mates(self, rows: np.ndarray, mates: np.ndarray) -> None:
        """Stores the mates of `rows`. `mates` is like the result of `mates_of`, but may be wider or narrower."""
        raise NotImplementedError

    def _add_group_columns(self) -> None:
        self.add_column("group", dtype=np.int64)
        self.add_column("mates", (0,), np.int64)
        self.add_column("mates_reward")
        self.add_column("is_terminal", dtype=bool)  # whether the row is the final observation of a terminated episode

    def _join_groups(self, steps: Steps, rows: np.ndarray, previous: np.ndarray, closed: np.ndarray) -> None:
        """Links a tick's new rows to their group mates, and shares rewards. The arguments are as in `_on_added`."""
        endings = steps.endings
        pending = self._pending[self._pending >= 0]
        self["group"][rows] = steps.group
        self["mates_reward"][rows] = 0
        self["is_terminal"][rows] = steps.status == Status.TERMINATED
        self._set_mates(rows, np.zeros((len(rows), 0), np.int64))
        if steps.group.any():
            is_older = ~np.isin(pending, rows, kind="sort")
            self._share_rewards(steps[previous >= 0], closed, silent=pending[is_older])
            self._link(rows[endings:], members=pending)
            if endings:  # final observations link to the group without the agents that start an episode in this tick
                goes_on = is_older | (self["age"][pending] > 0)
                self._link(rows[:endings], members=np.append(rows[:endings], pending[goes_on]))
        self["reward"][closed] += self["mates_reward"][closed]

    def _share_rewards(self, reporting: Steps, closed: np.ndarray, silent: np.ndarray) -> None:
        groups, index = np.unique(np.append(reporting.group, self["group"][silent]), return_inverse=True)
        totals = np.bincount(index[: len(closed)], reporting.reward, len(groups)) * (groups > 0)
        self["mates_reward"][closed] += (totals[index[: len(closed)]] - reporting.reward) * (reporting.group > 0)
        self["mates_reward"][silent] += totals[index[len(closed) :]]

    def _link(self, rows: np.ndarray, members: np.ndarray) -> None:
        """Links each of `rows`, which are among `members`, to the other members of its group."""
        rows = rows[self["group"][rows] > 0]
        if not len(rows):
            return
        members = members[np.argsort(self["group"][members], kind="stable")]
        first, end = (np.searchsorted(self["group"][members], self["group"][rows], side) for side in ("left", "right"))
        places = first[:, None] + np.arange((end - first).max())
        table = np.where(places < end[:, None], members[places % len(members)], -1)  # [rows, largest group]
        self._set_mates(rows, table[table != rows[:, None]].reshape(len(rows), -1))

    def _write_mates(self, rows: np.ndarray, values: np.ndarray, padding: int) -> None:
        """Writes [n, any width] `values` to the column `mates`, which grows to the largest group so far."""
        if (missing := values.shape[1] - self["mates"].shape[1]) > 0:
            self.columns["mates"] = np.pad(self["mates"], [(0, 0), (0, missing)], constant_values=padding)
        self["mates"][rows, : values.shape[1]] = values
        self["mates"][rows, values.shape[1] :] = padding


class GroupBuffer(_Groups, RolloutBuffer):
    """An on-policy buffer with the column `mates`: the latest row of each other member of the group, padded with -1.

    A row's reward also includes what its mates earned while it was pending, each reward once.
    """

    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        self._add_group_columns()

    def mates_of(self, rows: np.ndarray) -> np.ndarray:
        return self["mates"][rows]

    def _set_mates(self, rows: np.ndarray, mates: np.ndarray) -> None:
        self._write_mates(rows, mates, padding=-1)

    def _on_added(self, steps: Steps, rows: np.ndarray, previous: np.ndarray, closed: np.ndarray) -> int:
        self._join_groups(steps, rows, previous, closed)
        return super()._on_added(steps, rows, previous, closed)

    def _keep(self, rows: np.ndarray) -> np.ndarray:
        """Keeps `rows` and their mates, and returns each old row's new place. The mates lose their own links."""
        mates = np.setdiff1d(self["mates"][rows], np.append(rows, -1))
        self["next"][mates] = -1
        self["mates"][mates] = -1
        moved = super()._keep(np.union1d(rows, mates))
        self["mates"][: self.size] = moved[self["mates"][: self.size]]
        return moved


class GroupReplayBuffer(_Groups, ReplayBuffer):
    """A replay buffer that links group mates, from the first tick in which an agent has a group.

    The column `mates` holds how many rows later each mate was added, and 0 as padding. Such distances stay valid when
    the ring is saved, loaded or split.
    """

    @property
    def has_groups(self) -> bool:
        return "mates" in self.columns

    def mates_of(self, rows: np.ndarray) -> np.ndarray:
        distances = self["mates"][rows]
        places = self._place_of(rows)[:, None] + distances
        is_stored = (distances != 0) & (places >= 0) & (places < self.size)
        return np.where(is_stored, (rows[:, None] + distances) % self.capacity, -1)

    def ends_for_good(self, rows: np.ndarray) -> np.ndarray:
        return super().ends_for_good(rows) if self.has_groups else AgentBuffer.ends_for_good(self, rows)

    def add_members(self, batch: Batch) -> None:
        """Gives a batch its `members` and their `shares`, if there are groups. A member that has left has no share."""
        if not self.has_groups:
            return
        rows = np.column_stack([batch.rows, self.mates_of(batch.rows)])  # [n, members]
        exists = rows >= 0
        plays_on = exists & ~self["is_terminal"][rows]
        # If all members have terminated, all count, because some reward signals bootstrap past an episode's end.
        counts = np.where(plays_on.any(axis=1, keepdims=True), plays_on, exists)
        shares = (counts / counts.sum(axis=1, keepdims=True)).astype(np.float32)
        weights = shares * rows.shape[1] * (1 if batch.weights is None else batch.weights[:, None])
        batch.related["members"] = Batch(self, np.where(exists, rows, rows[:, :1]).ravel(), 1, weights.ravel())
        batch["shares"] = shares

    def _set_mates(self, rows: np.ndarray, mates: np.ndarray) -> None:
        self._write_mates(rows, (self._place_of(mates) - self._place_of(rows)[:, None]) * (mates >= 0), padding=0)

    def _place_of(self, rows: np.ndarray) -> np.ndarray:
        """How many stored rows are older than each of `rows`."""
        return (rows - self._head) % max(self.size, 1)

    def _fit_columns(self, saved: Mapping[str, np.ndarray]) -> None:
        if "mates" in saved:
            self._add_group_columns()
            self.add_column("mates", saved["mates"].shape[1:], np.int64)

    def _on_added(self, steps: Steps, rows: np.ndarray, previous: np.ndarray, closed: np.ndarray) -> int:
        if not self.has_groups and steps.group.any():
            self._add_group_columns()
        if self.has_groups:
            self._join_groups(steps, rows, previous, closed)
            # A final observation has no memory of its own, but needs one when it is read as a mate. It gets the
            # previous row's.
            endings = slice(steps.endings)
            self["memory"][rows[endings]] = self["memory"][previous[endings]]
        return super()._on_added(steps, rows, previous, closed)
