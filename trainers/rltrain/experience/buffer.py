"""The storage that every trainer shares: preallocated columns of linked rows."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import attrs
import numpy as np
import torch

from rltrain.experience import links
from rltrain.experience.batch import Batch
from rltrain.specs import BehaviorSpec, Decisions, Status, Steps, with_room_for

# Under torchrun, a batch is divided among the ranks in whole pieces, this many for each rank. That limits the number of
# different batch sizes, each of which is compiled separately.
PIECES_PER_LEARNER = 32


class AgentBuffer:
    """Stores agents' steps. A row holds an observation and the action taken on it.

    A row is pending until its agent reports again. It is then closed: it gets a reward, a status, and a `next` link to
    the new row. A final observation gets a row too, which is never closed. So each observation is stored once.
    """

    def __init__(self, spec: BehaviorSpec, capacity: int, memory_size: int = 0) -> None:
        self.spec = spec
        self.capacity = capacity
        self.size = 0
        self.device = torch.device("cpu")  # the device that batches are put on
        self.share = Share()  # under torchrun, this rank's part of each batch
        self.columns: dict[str, np.ndarray] = {}
        self.sensor_columns = [f"obs_{index}" for index in range(len(spec.observations))]
        self._pending = np.zeros(0, np.int64)  # by agent index, the row that awaits its reward, or -1
        for name, sensor in zip(self.sensor_columns, spec.observations, strict=True):
            self.add_column(name, sensor.shape, sensor.dtype)
        self.add_column("mask", (sum(spec.actions.branches),), bool)
        self.add_column("memory", (memory_size,))
        self.add_column("continuous", (spec.actions.continuous,))
        self.add_column("env_continuous", (spec.actions.continuous,))
        self.add_column("discrete", (len(spec.actions.branches),), np.int64)
        self.add_column("reward")
        self.add_column("status", dtype=np.int8)  # whether the action ended the episode, as a `Status`
        self.add_column("next", dtype=np.int64)  # the agent's next row, or -1 until the agent reports again
        self.add_column("age", dtype=np.int64)  # decisions before this one in the episode

    def __getitem__(self, name: str) -> np.ndarray:
        return self.columns[name]

    def add_column(self, name: str, shape: tuple[int, ...] = (), dtype: Any = np.float32) -> None:
        """Adds a column of zeros. A batch offers it as `batch[name]`."""
        rows = len(self["next"]) if "next" in self.columns else self.capacity  # may exceed `capacity`, to hold demos
        self.columns[name] = np.zeros((rows, *shape), dtype)

    def add(self, steps: Steps, decisions: Decisions | None) -> int:
        """Appends a row for each agent in `steps`. Returns how many new transitions can now be learned from."""
        slots = steps.agent
        endings = steps.endings
        columns = self.columns
        rows = self._allocate(len(steps))
        self._pending = pending = with_room_for(slots, self._pending, -1)
        previous = pending[slots]
        if endings:  # a new episode's first row must not link to the old episode
            pending[slots[:endings]] = -1
            previous[endings:] = pending[slots[endings:]]
        pending[slots[endings:]] = rows[endings:]

        continues = previous >= 0
        closed = previous[continues]
        columns["next"][rows] = -1
        columns["next"][closed] = rows[continues]
        columns["reward"][closed] = (steps.reward + steps.group_reward)[continues]
        columns["status"][closed] = steps.status[continues]
        columns["age"][rows] = (columns["age"][previous] + 1) * continues

        for name, values in zip(self.sensor_columns, steps.observations, strict=True):
            columns[name][rows] = values
        columns["mask"][rows] = steps.mask
        if decisions is not None:
            self._write_decisions(rows[endings:], decisions)
        return self._on_added(steps, rows, previous, closed)

    def ends_for_good(self, rows: np.ndarray) -> np.ndarray:
        """Returns [n] bools: whether each row's action ended the episode, with no value to bootstrap from."""
        return self["status"][rows] == Status.TERMINATED

    def cut(self, slots: np.ndarray) -> int:
        """Ends these agents' trajectories at their last action with a known reward.

        Returns how many new transitions can now be learned from.
        """
        return 0

    def forget(self, slots: np.ndarray) -> None:
        """Forgets the last rows of agents that will not report again, so that those rows are never trained on."""
        self._pending[slots[slots < len(self._pending)]] = -1

    def shrink_to_share(self, index: int, count: int) -> None:
        """Under torchrun, shrinks the buffer to the part for rank `index` of `count`. Call it before adding rows."""

    def batch(self, rows: np.ndarray, real: np.ndarray | None = None, weights: np.ndarray | None = None) -> Batch:
        """Returns a batch of [sequences, length] rows. `real` marks what is not padding; `weights` is [sequences]."""
        row_weights = None if real is None else real / real.mean()
        if weights is not None:
            row_weights = weights[:, None] * (1 if row_weights is None else row_weights)
        return Batch(self, rows.ravel(), rows.shape[1], None if row_weights is None else row_weights.ravel())

    def sequences(self, rows: np.ndarray, length: int) -> tuple[np.ndarray, np.ndarray | None]:
        """Arranges `rows` as [sequences, length] for a recurrent network.

        Also returns a mask that is false for padding.
        """
        if length == 1:
            return rows[:, None], None
        joins = np.zeros(self.size, bool)  # whether each row continues the sequence of the row before it
        joins[rows] = self._position(rows) % length != 0
        chain = np.full(self.size, -1)
        chain[rows] = np.where(joins[self["next"][rows]], self["next"][rows], -1)
        return links.unroll(np.setdiff1d(rows, chain), chain, length)

    def minibatches(self, rows: np.ndarray, batch_size: int, length: int, rng: np.random.Generator) -> Iterator[Batch]:
        """Yields one shuffled epoch of `rows`. An incomplete last batch is dropped."""
        grid, real = self.sequences(rows, length)
        order = rng.permutation(len(grid))
        total = self.share.whole(len(grid))
        count = max(1, min(batch_size // length, total))
        portion = self.share.portion(count)
        # Under torchrun, all ranks must take the same number of batches, so a rank may use a few sequences twice.
        for chosen in np.resize(order, (total // count, portion)):
            yield self.batch(grid[chosen], None if real is None else real[chosen])

    def _write_decisions(self, rows: np.ndarray, decisions: Decisions) -> None:
        if self.spec.actions.continuous:
            self.columns["continuous"][rows] = decisions.action.continuous
            self.columns["env_continuous"][rows] = decisions.env_continuous
        if self.spec.actions.branches:
            self.columns["discrete"][rows] = decisions.action.discrete
        if decisions.memory is not None:
            self.columns["memory"][rows] = decisions.memory
        if "log_prob" in self.columns:
            self.columns["log_prob"][rows] = decisions.log_prob

    def _position(self, rows: np.ndarray) -> np.ndarray:
        """Returns each row's position in its trajectory. Sequences start at multiples of their length."""
        return self["age"][rows]

    def _allocate(self, count: int) -> np.ndarray:
        """Returns `count` new rows at the end, and grows the columns if they are full."""
        if self.size + count > self.capacity:
            self.capacity = (self.size + count) * 3 // 2
            for name, column in self.columns.items():
                self.columns[name] = np.zeros((self.capacity, *column.shape[1:]), column.dtype)
                self.columns[name][: self.size] = column[: self.size]
        self.size += count
        return np.arange(self.size - count, self.size)

    def _on_added(self, steps: Steps, rows: np.ndarray, previous: np.ndarray, closed: np.ndarray) -> int:
        """Called by `add` with the new `rows`.

        Returns how many training steps they complete. `previous` has each agent's earlier row, or -1. `closed` is
        `previous` without the -1s.
        """
        return len(closed)


@attrs.frozen
class Share:
    """Under torchrun, the part of each batch that rank `index` samples, in proportion to the size of its buffer."""

    index: int = 0
    sizes: tuple[int, ...] = (1,)  # for each rank, the number of sequences in its buffer

    @property
    def fraction(self) -> float:
        return self.sizes[self.index] / max(1, sum(self.sizes))

    def portion(self, sequences: int) -> int:
        """Returns how many of a batch's `sequences` this rank samples. That is at least one."""
        total = max(1, sum(self.sizes))
        pieces = sequences if sequences == total else min(sequences, PIECES_PER_LEARNER * len(self.sizes))
        before = round(pieces * sum(self.sizes[: self.index]) / total)
        after = round(pieces * sum(self.sizes[: self.index + 1]) / total)
        return max(1, after * sequences // pieces - before * sequences // pieces)

    def whole(self, own: int) -> int:
        """Estimates a count for all ranks together, from this rank's count `own`."""
        return round(own / self.fraction) if self.fraction else own
