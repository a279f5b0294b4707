"""Rows of a buffer as tensors."""

from __future__ import annotations

import functools
from collections.abc import Iterable, Iterator
from typing import Any, Protocol

import numpy as np
import torch
from torch import Tensor

from rltrain.specs import Actions, Status

Path = tuple[str, ...]  # leads to a tensor through related batches, such as ("next", "obs_0")

_CPU = torch.device("cpu")


class Columns(Protocol):
    """The members of a buffer that `Batch` uses."""

    columns: dict[str, np.ndarray]
    sensor_columns: list[str]
    device: torch.device

    def __getitem__(self, name: str) -> np.ndarray: ...


class Batch:
    """n rows of a buffer, as tensors. A column is copied when it is first read, so unused columns cost nothing.

    For a recurrent network the rows are sequences of `length`, one after the other, and padded.
    Take means with `batch.mean`, which leaves the padding out.
    """

    def __init__(self, buffer: Columns, rows: np.ndarray, length: int = 1, weights: np.ndarray | None = None) -> None:
        self.buffer = buffer
        self.rows = rows
        self.length = length
        self.weights = weights  # [n] row weights for `mean`, or None if all rows count equally
        self.tensors: dict[str, Tensor] = {}
        self.related: dict[str, Batch] = {}

    def __len__(self) -> int:
        return len(self.rows)

    def __getitem__(self, name: str) -> Tensor:
        """Returns a column of the buffer, or a tensor that was set on this batch."""
        if name not in self.tensors:
            self[name] = self._gather(name)
        return self.tensors[name]

    def __setitem__(self, name: str, values: np.ndarray | Tensor) -> None:
        self.tensors[name] = torch.as_tensor(values, device=self.buffer.device)

    def mean(self, values: Tensor) -> Tensor:
        """Returns the mean of [n, ...] values, without padding, and corrected for prioritized sampling."""
        if self.weights is None:
            return values.mean()
        return (values.reshape(len(self), -1).mean(dim=1) * self["weights"]).mean()

    @property
    def observations(self) -> list[Tensor]:
        """The [n, *shape] values of each sensor, as the environment sent them."""
        return [self[name] for name in self.buffer.sensor_columns]

    @property
    def mask(self) -> Tensor:
        """The [n, sum(branches)] action mask: 1 where a choice is allowed, and 0 where not."""
        return self["mask"]

    @property
    def action(self) -> Actions[Tensor]:
        """The actions that the policy chose, on its own scale."""
        return Actions(self["continuous"], self["discrete"])

    @property
    def env_action(self) -> Actions[Tensor]:
        """The actions as the environment received them. Demonstrations have only these."""
        return Actions(self["env_continuous"], self["discrete"])

    @property
    def log_prob(self) -> Tensor:
        """The [n, continuous + branches] log-probabilities under the policy that acted. On-policy only."""
        return self["log_prob"]

    @property
    def reward(self) -> Tensor:
        """The environment's [n] rewards for the actions, including group rewards."""
        return self["reward"]

    @property
    def terminated(self) -> Tensor:
        """[n] flags: 1 where the action ended the episode, and 0 otherwise. A time limit gives 0."""
        return self["terminated"]

    @property
    def next(self) -> Batch:
        """The rows that hold the next observations."""
        return self.relative("next")

    @property
    def advantage(self) -> Tensor:
        """The [n, 1] advantages, averaged over signals and standardized over the buffer. On-policy only."""
        return self["advantage"]

    @property
    def returns(self) -> Tensor:
        """The critic's [n, signals] targets. On-policy only."""
        return self["returns"]

    @property
    def rewards(self) -> Tensor:
        """The [n, signals] discounted sums of the rewards of `n_step` steps. Off-policy only."""
        return self["rewards"]

    @property
    def discount(self) -> Tensor:
        """The [n, signals] multipliers of the value of `bootstrap`: 0 after a termination. Off-policy only."""
        return self["discount"]

    @property
    def bootstrap(self) -> Batch:
        """The rows reached after `n_step` steps, or at the episode's end. Off-policy only."""
        return self.related["bootstrap"]

    @property
    def members(self) -> Batch:
        """A batch of n x members rows: each row, followed by its group mates. Without groups, it is this batch."""
        return self.related.get("members", self)

    def mean_of_members(self, values: Tensor) -> Tensor:
        """Averages [copies, n x members, signals] values over each row's group, to [copies, n, signals]."""
        if self.members is self:
            return values
        return (values.reshape(len(values), len(self), -1, values.shape[2]) * self["shares"][..., None]).sum(dim=2)

    @property
    def layout(self) -> tuple[int, ...]:
        """A key that is equal for batches whose tensors have the same shapes."""
        mates = self.buffer.columns.get("mates")
        return len(self), self.length, self.weights is None, -1 if mates is None else mates.shape[1]

    def relative(self, column: str) -> Batch:
        """Returns the batch of the rows that `column` points to, such as "next".

        A row that has -1 there gives itself.
        """
        if column not in self.related:
            links = self.buffer[column][self.rows].reshape(len(self), -1)
            self.related[column] = Batch(self.buffer, np.where(links >= 0, links, self.rows[:, None]).ravel())
        return self.related[column]

    def paths(self) -> Iterator[Path]:
        """Yields the path of each tensor that has been read so far, in this batch or a related one."""
        yield from ((name,) for name in self.tensors)
        for name, relative in self.related.items():
            yield from ((name, *path) for path in relative.paths())

    def at(self, path: Path) -> Tensor | np.ndarray:
        """Returns the tensor at `path`. On the CPU, a column that was not read yet is returned as an array."""
        name = path[0]
        if len(path) > 1:
            return self.relative(name).at(path[1:])
        return self[name] if name in self.tensors or self.buffer.device != _CPU else self._gather(name)

    def holding(self, paths: Iterable[Path], tensors: Iterator[Tensor]) -> Batch:
        """Returns a copy of the batch, with the next of `tensors` stored at each of `paths`."""
        twin = self.part(0, 1, 1)
        for *relatives, name in paths:
            functools.reduce(Batch.relative, relatives, twin).tensors[name] = next(tensors)
        return twin

    def part(self, start: int, end: int, total: int) -> Batch:
        """Splits the batch and its related batches into `total` equal pieces, and returns pieces `start` to `end`."""

        def cut(values: Any) -> Any:
            return values if end - start == total else values[len(values) * start // total : len(values) * end // total]

        part = Batch(self.buffer, cut(self.rows), self.length, None if self.weights is None else cut(self.weights))
        part.tensors = {name: cut(each) for name, each in self.tensors.items()}
        part.related = {name: each.part(start, end, total) for name, each in self.related.items()}
        return part

    def _gather(self, name: str) -> np.ndarray:
        if name == "weights":
            assert self.weights is not None
            return self.weights.astype(np.float32)
        if name == "terminated":
            return (self.buffer["status"][self.rows] == Status.TERMINATED).astype(np.float32)
        if name.endswith("memory"):  # only the memory at the start of each sequence is needed
            return self.buffer[name].take(self.rows[:: self.length], axis=0)
        values = self.buffer[name].take(self.rows, axis=0)
        return values.astype(np.float32) if values.dtype == bool else values
