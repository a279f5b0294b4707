"""The off-policy buffer: a ring that is sampled from."""

from __future__ import annotations

import logging
import zipfile
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
import psutil

from rltrain.errors import UserError
from rltrain.experience import links
from rltrain.experience.batch import Batch
from rltrain.experience.buffer import AgentBuffer
from rltrain.experience.priorities import SumTree
from rltrain.specs import BehaviorSpec, Steps

log = logging.getLogger(__name__)

FORMAT = 2
# With a `recent_window`, this share of the draws favors new rows: a row's probability grows with the square of its
# position, counted from the oldest. The other draws are uniform.
RECENT_SHARE = 0.75


class ReplayBuffer(AgentBuffer):
    """The buffer of off-policy trainers: a ring in which the oldest rows are overwritten first.

    Samples are sequences of `length` that start at multiples of it within an episode. With a
    `priority_exponent` above zero they are drawn by priority (Schaul et al., 2016).
    """

    def __init__(
        self, spec: BehaviorSpec, capacity: int, memory_size: int = 0, length: int = 1, priority_exponent: float = 0
    ) -> None:
        self.row_bytes = bytes_per_row(spec, memory_size)
        if self.row_bytes * capacity > (total := machine_memory()):
            raise UserError(
                f"A replay buffer of {capacity:,} steps needs {self.row_bytes * capacity / 2**30:,.1f} GiB, and this "
                f"machine has {total / 2**30:.1f}. Lower buffer_size well below {total // self.row_bytes:,}."
            )
        super().__init__(spec, capacity, memory_size)
        self.add_column("slot", dtype=np.int64)
        self.starts = 0  # how many rows a sample can start from
        self.other_shares: list[dict[str, np.ndarray]] = []  # the `contents` of other learners, to be saved with it
        self.recent_window = 0  # if set, only this many of the newest rows are drawn, and newer ones more often
        self._length = length
        self._exponent = priority_exponent
        self._head = 0
        self._priorities = SumTree(capacity) if priority_exponent else None
        self._highest_priority = 1.0
        self._demo_starts = np.zeros(0, np.int64)

    def add_demonstrations(self, demonstrations: Iterable[AgentBuffer]) -> None:
        """Stores demonstrations past the ring's end, where they are never overwritten or saved.

        Call it on an empty buffer.
        """
        shown = list(demonstrations)
        start, end = self.capacity, self.capacity + sum(each.size for each in shown)
        self.columns |= {name: np.zeros((end, *each.shape[1:]), each.dtype) for name, each in self.columns.items()}
        for each in shown:
            rows = slice(start, start + each.size)
            for name in (*self.sensor_columns, "mask", "env_continuous", "discrete", "reward", "status", "age"):
                self[name][rows] = each[name][: each.size]
            self["continuous"][rows] = self["env_continuous"][rows].clip(-1, 1)
            self["next"][rows] = np.where(each["next"] >= 0, each["next"] + start, -1)[: each.size]
            start += each.size
        self._demo_starts = self.capacity + np.flatnonzero(self._is_start(np.arange(self.capacity, end)))

    def sample(
        self, batch_size: int, rng: np.random.Generator, correction: float = 1.0, with_demos: bool = False
    ) -> Batch:
        """Returns a random batch. `correction`, from 0 to 1, is how fully its weights make up for the priorities.

        If `with_demos`, half of the batch comes from the demonstrations, as in RLPD (Ball et al., 2023).
        """
        count = self.share.portion(max(1, batch_size // self._length))
        weights = None
        if self._priorities:
            starts = self._priorities.find((np.arange(count) + rng.random(count)) / count)
            weights = self._priorities[starts] ** -correction
            weights /= weights.max()
        else:
            starts = np.zeros(0, np.int64)
            while len(starts) < count:
                candidates = self._random_rows((count + 16) * self.size // self.starts, rng)
                starts = np.append(starts, candidates[self._is_start(candidates)])[:count]
        if with_demos and len(self._demo_starts):
            starts[1::2] = rng.choice(self._demo_starts, count // 2)
        if self._length == 1:
            return self.batch(starts[:, None], None, weights)
        rows, real = links.unroll(starts, self["next"], self._length)
        real &= self["next"][rows] >= 0
        return self.batch(np.where(real, rows, starts[:, None]), real, weights)

    def following(self, batch: Batch, steps: int) -> tuple[list[np.ndarray], Batch]:
        """Returns the rows of the next `steps` transitions (-1 after an episode's end), and the batch they lead to."""
        transitions = [batch.rows]
        landing = self["next"][batch.rows]
        hops = np.ones(len(batch), np.int64)
        for _ in range(steps - 1):
            goes_on = self["next"][landing] >= 0
            transitions.append(np.where(goes_on, landing, -1))
            landing = np.where(goes_on, self["next"][landing], landing)
            hops = hops + goes_on
        bootstrap = Batch(self, landing)
        if self["memory"].shape[1]:
            span = batch.length + steps
            history, _ = links.unroll(batch.rows[:: batch.length], self["next"], span)
            first_rows = np.repeat(batch.rows[:: batch.length], batch.length)
            bootstrap.related["history"] = Batch(self, history.ravel(), span)
            # `place_in_history` is each bootstrap row's index within its sequence of `history`.
            bootstrap["place_in_history"] = self["age"][batch.rows] - self["age"][first_rows] + hops
        return transitions, bootstrap

    def newest_rows(self, count: int) -> np.ndarray:
        """Returns those of the newest `count` rows that have their reward."""
        rows = (self._head - 1 - np.arange(min(self.size, count))) % self.size
        return rows[self["next"][rows] >= 0]

    def set_priorities(self, batch: Batch, errors: np.ndarray) -> None:
        """Sets the batch's priorities from its [n] errors. A sequence gets its largest error."""
        assert self._priorities
        errors = errors if batch.weights is None else errors * (batch.weights > 0)
        priorities = (np.abs(errors).reshape(-1, batch.length).max(axis=1) + 1e-6) ** self._exponent
        if np.isfinite(priorities).all():
            self._priorities[batch.rows[:: batch.length]] = priorities
            self._highest_priority = max(self._highest_priority, float(priorities.max()))

    def shrink_to_share(self, index: int, count: int) -> None:
        """Keeps this learner's part of the loaded rows, and all demonstrations."""
        contents = self.contents()
        kept = np.array_split(np.arange(self.size), count)[index]
        for name, column in self.columns.items():
            # A new array of zeros takes no memory until it is written to.
            self.columns[name] = np.zeros(column.shape, column.dtype)
            self.columns[name][self.capacity :] = column[self.capacity :]
            self.columns[name][: len(kept)] = contents[name][kept]
        self.capacity = -(-self.capacity // count)
        self._priorities = self._priorities and SumTree(self.capacity)
        self._relink(kept, self.size, contents.get("priority", np.ones(self.size))[kept])

    def contents(self) -> dict[str, np.ndarray]:
        """Returns a copy of the columns, oldest row first."""
        contents = {name: np.roll(column, -self._head, axis=0) for name, column in self._stored_columns().items()}
        contents["next"] = np.where(contents["next"] >= 0, (contents["next"] - self._head) % max(self.size, 1), -1)
        return contents

    def save(self, file: BinaryIO) -> None:
        if self.other_shares:
            np.savez(file, format=FORMAT, head=0, **_stacked([self.contents(), *self.other_shares]))
        else:
            np.savez(file, format=FORMAT, head=self._head, **self._stored_columns())

    def load(self, path: Path) -> None:
        """Loads a saved buffer into this empty one. If this one is smaller, the newest rows are kept."""
        try:
            with np.load(path) as saved:
                if saved["format"] > FORMAT:
                    raise UserError(f"{path} was written by a newer rltrain. Upgrade it.")
                self._fit_columns(saved)
                size = len(saved["next"])
                kept = np.roll(np.arange(size), -int(saved["head"]))[-self.capacity :]
                for name, column in self.columns.items():
                    values = saved[name]
                    if values.dtype != column.dtype or values.shape != (size, *column.shape[1:]):
                        raise ValueError(f"its column {name} is {values.dtype} {list(values.shape)}")
                    np.take(values, kept, axis=0, out=column[: len(kept)], mode="clip")
                for name, sensor in zip(self.sensor_columns, self.spec.observations, strict=True):
                    # Format 1 stored these observations already multiplied by the sensor's scale.
                    if saved["format"] == 1 and sensor.scale != 1:
                        self[name][: len(kept)] = (self[name][: len(kept)] / sensor.scale).round().clip(0, 255)
                priorities = saved["priority"][kept] if "priority" in saved else np.ones(len(kept))
        except (OSError, ValueError, KeyError, EOFError, zipfile.BadZipFile) as error:
            log.warning("%s cannot be used (%s). The replay buffer starts empty.", path, error)
            return
        self._relink(kept, size, priorities)
        log.info("Loaded %s steps of replay.", f"{self.size:,}")

    def _fit_columns(self, saved: Mapping[str, np.ndarray]) -> None:
        """Adds the optional columns that a saved buffer has."""

    def _random_rows(self, count: int, rng: np.random.Generator) -> np.ndarray:
        """Draws rows uniformly or, with a `recent_window`, the newest row ten times as often as its oldest."""
        if not self.recent_window:
            return rng.integers(self.size, size=count)
        size = min(self.size, self.recent_window)
        uniform = rng.integers(size, size=count)
        # `by_age` counts from the oldest row in the window.
        by_age = (rng.random(count) ** (1 / 3) * size).astype(np.int64)
        return (self._head - size + np.where(rng.random(count) < RECENT_SHARE, by_age, uniform)) % self.size

    def _stored_columns(self) -> dict[str, Any]:
        columns = {name: column[: self.size] for name, column in self.columns.items()}
        if self._priorities:
            columns["priority"] = self._priorities[np.arange(self.size)]
        return columns

    def _relink(self, kept: np.ndarray, size: int, priorities: np.ndarray) -> None:
        """Repairs the links and priorities after the rows `kept`, out of `size`, were copied to the front."""
        moved = np.full(size + 1, -1)
        moved[kept] = rows = np.arange(len(kept))
        self["next"][rows] = moved[self["next"][rows]]
        self.size = len(kept)
        self._head = len(kept) % self.capacity
        is_start = self._is_start(rows)
        self.starts = int(is_start.sum())
        if self._priorities:
            self._highest_priority = float(priorities.max(initial=1))
            self._priorities[rows] = np.where(priorities > 0, priorities, self._highest_priority) * is_start

    def _is_start(self, rows: np.ndarray) -> np.ndarray:
        is_closed = self["next"][rows] >= 0
        return is_closed if self._length == 1 else is_closed & (self["age"][rows] % self._length == 0)

    def _allocate(self, count: int) -> np.ndarray:
        if 2 * count > self.capacity:
            raise UserError(f"buffer_size ({self.capacity}) is too small for {count} agents at once. Raise it.")
        rows = np.arange(self._head, self._head + count) % self.capacity
        if self.size + count > self.capacity:
            self._release(rows[rows < self.size])
        self._head = (self._head + count) % self.capacity
        self.size = min(self.size + count, self.capacity)
        return rows

    def _release(self, rows: np.ndarray) -> None:
        self.starts -= int(np.count_nonzero(self._is_start(rows)))
        if self._priorities:
            self._priorities[rows] = 0
        rows = rows[self["slot"][rows] < len(self._pending)]
        slots = self["slot"][rows]
        # An agent loses its pending row if it has not reported again before the ring overwrites that row.
        self._pending[slots[self._pending[slots] == rows]] = -1

    def _on_added(self, steps: Steps, rows: np.ndarray, previous: np.ndarray, closed: np.ndarray) -> int:
        self["slot"][rows] = steps.agent
        starts = closed if self._length == 1 else closed[self._is_start(closed)]
        self.starts += len(starts)
        if self._priorities:
            self._priorities[starts] = self._highest_priority
        return len(closed)


def _stacked(shares: list[dict[str, np.ndarray]]) -> dict[str, Any]:
    """Joins the `contents` of several buffers. Columns for groups, which may be absent or narrower, get zeros."""
    sizes = [len(each["next"]) for each in shares]
    columns = {}
    for name in dict.fromkeys(name for each in shares for name in each):
        widest = max((each[name] for each in shares if name in each), key=lambda column: column.shape[1:])
        columns[name] = joined = np.zeros((sum(sizes), *widest.shape[1:]), widest.dtype)
        for part, each in zip(np.split(joined, np.cumsum(sizes)[:-1]), shares, strict=True):
            if name in each:
                part[tuple(map(slice, each[name].shape))] = each[name]
    columns["next"] += (columns["next"] >= 0) * np.repeat(np.cumsum(sizes) - sizes, sizes)
    return columns


def bytes_per_row(spec: BehaviorSpec, memory_size: int) -> int:
    """Returns the bytes that one row of the replay buffer takes, including its `slot` column."""
    return sum(column.nbytes for column in AgentBuffer(spec, 1, memory_size).columns.values()) + 8


def machine_memory() -> int:
    """Returns the machine's memory in bytes, or the container's limit if that is lower."""
    limit = Path("/sys/fs/cgroup/memory.max")
    text = limit.read_text().strip() if limit.exists() else ""
    total: int = psutil.virtual_memory().total
    return min(total, int(text)) if text.isdigit() else total
