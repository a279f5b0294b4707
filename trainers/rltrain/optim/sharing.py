"""Averages gradients over the processes (learners) that train one model under torchrun, each on its own batches."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple, Protocol

import numpy as np
import torch
from torch import Tensor

from rltrain.experience.batch import Batch
from rltrain.experience.buffer import Share
from rltrain.experience.priorities import PRIORITY

Gradients = tuple[list[Tensor], Tensor, Tensor, dict[str, Any]]  # gradients, norm, 1 if not finite, and stats

NOTHING = -2  # the `_Request.subject` of a learner that has finished its update
# The `_Request.subject` for averaging one number. From 0 up, the subject is the index of an optimizer, whose gradients
# are to be averaged.
NUMBER = -1


class Peers(Protocol):
    """The group of `count` learners. This process is the one at `index`."""

    index: int
    count: int

    def add_up(self, tensor: Tensor) -> None:
        """Sums the tensor over all learners, in place."""


class Optimizer(Protocol):
    """The members of `Adam` that an `Averager` uses."""

    parameters: list[Tensor]
    learning_rate: float
    averager: Averager | None

    def apply(self, gradients: list[Tensor], norm: Tensor, is_bad: Tensor, learning_rate: float) -> None: ...


class _Request(NamedTuple):
    """What one process wants to average in the next all-reduce: an optimizer's gradients, a number, or nothing."""

    subject: int
    size: int = 0
    weight: float = 0.0
    learning_rate: float = 0.0


class Averager:
    """Makes one behavior's optimizers take the same steps on all learners.

    Before each all-reduce, the learners exchange their requests. A learner with another request, or with no data,
    contributes zeros and takes the step too. So a trainer that branches on its own data cannot cause a deadlock.
    """

    def __init__(self, peers: Peers) -> None:
        self.share = Share(peers.index, (1,) * peers.count)
        self.is_open = False
        self.own_steps = 0  # gradient steps that this learner has requested in the current update
        self._peers = peers
        self._optimizers: list[Optimizer] = []

    def enroll(self, optimizer: Optimizer) -> None:
        """Adds an optimizer. All learners must add theirs in the same order."""
        self._optimizers.append(optimizer)
        optimizer.averager = self

    @contextlib.contextmanager
    def opened(self) -> Iterator[None]:
        """A context for one update, in which gradients are averaged across processes.

        Leaving it waits until every process has finished its update.
        """
        self.is_open = True
        self.own_steps = 0
        try:
            yield
            self._averaged(_Request(NOTHING), torch.zeros(0))
        finally:
            self.is_open = False

    def step(self, optimizer: Optimizer, gradients_of: Callable[..., Gradients], *batches: Batch) -> dict[str, Any]:
        """Takes one step on all learners' batches together, and returns stats. The loss must be a mean over rows."""
        gradients, _, is_bad, stats = gradients_of(*self._portions(batches))
        numbers = {tag: value for tag, value in stats.items() if tag != PRIORITY and _is_scalar(value)}
        own = torch.cat([each.reshape(-1).to(is_bad) for each in (is_bad, *gradients, *numbers.values())])
        weights = batches[0].weights
        # `real_share` is the share of the batch's rows that are not padding.
        real_share = 1.0 if weights is None else np.count_nonzero(weights) / len(weights)
        place = self._optimizers.index(optimizer)
        mean = self._averaged(_Request(place, len(own), self.share.fraction * real_share, optimizer.learning_rate), own)
        self.own_steps += 1
        means = mean[len(mean) - len(numbers) :]
        return stats | {tag: each.view_as(numbers[tag]) for tag, each in zip(numbers, means, strict=True)}

    def mean(self, value: float) -> float:
        """Returns the mean over all learners' rows, given the mean over this learner's."""
        return float(self._averaged(_Request(NUMBER, 1, self.share.fraction), torch.tensor([value])))

    def _portions(self, batches: Sequence[Batch]) -> Sequence[Batch]:
        """Cuts batches that are not yet divided among the processes, such as those of demos, to this process's part."""
        total = len(batches[0]) // batches[0].length  # sequences
        is_portion = getattr(batches[0].buffer, "share", None) is self.share
        if is_portion or any(len(batch) % (total * batch.length) for batch in batches):
            return batches
        return [batch.part(0, self.share.portion(total), total) for batch in batches]

    def _averaged(self, request: _Request, own: Tensor) -> Tensor:
        """Returns the average of `own` over all processes.

        If their requests differ, the lowest rank's is served first.
        """
        while True:
            requests = self._all_requests(request)
            first = next((each for each in requests if each.subject != NOTHING), None)
            if first is None:
                return own
            alike = [each for each in requests if each[:2] == first[:2]]
            optimizer = None if first.subject == NUMBER else self._optimizers[first.subject]
            is_own = request[:2] == first[:2]
            if is_own:
                total = sum(each.weight for each in alike)
                mean = own.mul_(request.weight / total if total else 1 / len(alike))
            else:
                mean = torch.zeros(first.size, device=optimizer.parameters[0].device if optimizer else None)
            self._peers.add_up(mean)
            if optimizer:
                _take_step(optimizer, mean, first.learning_rate)
            if is_own:
                return mean

    def _all_requests(self, request: _Request) -> list[_Request]:
        table = torch.zeros(self._peers.count, len(request), dtype=torch.float64)
        table[self._peers.index] = torch.tensor(request, dtype=torch.float64)
        self._peers.add_up(table)
        return [_Request(int(subject), int(size), *rest) for subject, size, *rest in table.tolist()]


def _take_step(optimizer: Optimizer, mean: Tensor, learning_rate: float) -> None:
    """Applies averaged gradients. `mean` holds the flag for a non-finite gradient, the gradients, then the stats."""
    sizes = [each.numel() for each in optimizer.parameters]
    flat = mean[1 : 1 + sum(sizes)]
    pairs = zip(flat.split(sizes), optimizer.parameters, strict=True)
    gradients = [piece.view_as(parameter).to(parameter.dtype) for piece, parameter in pairs]
    optimizer.apply(gradients, flat.dot(flat).sqrt(), (mean[0] > 0).float(), learning_rate)


def _is_scalar(value: Any) -> bool:
    return isinstance(value, Tensor) and value.numel() == 1
