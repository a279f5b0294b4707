"""A rollout buffer whose rows know their groupmates."""

from __future__ import annotations

from typing import Any

import numpy as np

from rltrain.experience.rollout import RolloutBuffer
from rltrain.specs import Status, Steps


class GroupBuffer(RolloutBuffer):
    """Adds the column `mates`: the latest row of each other member of the group, padded with -1.

    A row's reward also takes in what its mates earned while it was pending, each reward once.
    """

    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        self.add_column("group", dtype=np.int64)
        self.add_column("mates", (0,), np.int64)
        self.add_column("mates_reward")
        self.add_column("is_terminal", dtype=bool)  # a final observation, after a true end

    def is_true_end(self) -> np.ndarray:
        """An agent that leaves before its group does still bootstraps, and so gets credit for what follows."""
        mates = self["mates"][self["next"][: self.size]]
        group_plays_on = ((mates >= 0) & ~self["is_terminal"][mates]).any(axis=1)
        return super().is_true_end() & ~group_plays_on

    def _on_added(self, steps: Steps, rows: np.ndarray, previous: np.ndarray, closed: np.ndarray) -> int:
        endings = steps.endings
        pending = self._pending[self._pending >= 0]
        self["group"][rows] = steps.group
        self["mates_reward"][rows] = 0
        self["mates"][rows] = -1
        self["is_terminal"][rows] = steps.status == Status.TERMINATED
        if steps.group.any():
            is_older = pending < rows[0]
            self._share_rewards(steps[previous >= 0], closed, silent=pending[is_older])
            self._link(rows[endings:], members=pending)
            if endings:  # the group as it was: without those who are only starting in this tick
                goes_on = is_older | (self["age"][pending] > 0)
                self._link(rows[:endings], members=np.append(rows[:endings], pending[goes_on]))
        self["reward"][closed] += self["mates_reward"][closed]
        return super()._on_added(steps, rows, previous, closed)

    def _share_rewards(self, reporting: Steps, closed: np.ndarray, silent: np.ndarray) -> None:
        groups, index = np.unique(np.append(reporting.group, self["group"][silent]), return_inverse=True)
        totals = np.bincount(index[: len(closed)], reporting.reward, len(groups)) * (groups > 0)
        self["mates_reward"][closed] += (totals[index[: len(closed)]] - reporting.reward) * (reporting.group > 0)
        self["mates_reward"][silent] += totals[index[len(closed) :]]

    def _link(self, rows: np.ndarray, members: np.ndarray) -> None:
        """Each of `rows`, which are among `members`, gets the other members of its group."""
        rows = rows[self["group"][rows] > 0]
        if not len(rows):
            return
        members = members[np.argsort(self["group"][members], kind="stable")]
        first, end = (np.searchsorted(self["group"][members], self["group"][rows], side) for side in ("left", "right"))
        places = first[:, None] + np.arange((end - first).max())
        table = np.where(places < end[:, None], members[places % len(members)], -1)  # [rows, largest group]
        mates = table[table != rows[:, None]].reshape(len(rows), -1)
        if (missing := mates.shape[1] - self["mates"].shape[1]) > 0:
            self.columns["mates"] = np.pad(self["mates"], [(0, 0), (0, missing)], constant_values=-1)
        self["mates"][rows, : mates.shape[1]] = mates

    def _keep(self, rows: np.ndarray) -> np.ndarray:
        """Their mates stay too, but only to be looked at: they lose their own links."""
        mates = np.setdiff1d(self["mates"][rows], np.append(rows, -1))
        self["next"][mates] = -1
        self["mates"][mates] = -1
        moved = super()._keep(np.union1d(rows, mates))
        self["mates"][: self.size] = moved[self["mates"][: self.size]]
        return moved
