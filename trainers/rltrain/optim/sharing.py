"""Splits one gradient step among several learners that hold the same batch."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, Protocol

import torch
from torch import Tensor

from rltrain.experience.batch import Batch
from rltrain.experience.priorities import PRIORITY

Gradients = tuple[list[Tensor], Tensor, Tensor, dict[str, Any]]  # see `Adam.gradients`


class Peers(Protocol):
    """All learners, of which this is number `index`."""

    index: int
    count: int

    def add_up(self, tensor: Tensor) -> None:
        """In place, over all of them."""


def shared_gradients(
    peers: Peers, gradients_of: Callable[..., Gradients], batches: Sequence[Batch], learning_rate: float
) -> tuple[Gradients, float]:
    """Those of the whole batches, as long as the loss is a mean over rows; and one rate for all to apply.

    An adaptive rate is worked out by each learner, and rounding on unlike hardware must not part them.
    """
    total = len(batches[0]) // batches[0].length  # sequences
    can_split = total >= peers.count and all(len(batch) % (total * batch.length) == 0 for batch in batches)
    start, end = (total * each // peers.count for each in (peers.index, peers.index + 1)) if can_split else (0, total)
    share = (end - start) / total if can_split else 1 / peers.count
    gradients, _, is_bad, stats = gradients_of(*(batch.part(start, end, total) for batch in batches))

    tags = [tag for tag, value in stats.items() if isinstance(value, Tensor)]
    terms = [each * share for each in (is_bad, *gradients)]
    for tag in tags:
        value = stats[tag].to(is_bad)
        if tag == PRIORITY and can_split:  # one for each row
            width = len(value) // (end - start)
            terms.append(torch.nn.functional.pad(value, (start * width, (total - end) * width)))
        else:
            terms.append(value * share)
    terms.append(is_bad.new_tensor(learning_rate if peers.index == 0 else 0))
    flat = torch.cat([each.reshape(-1) for each in terms])
    peers.add_up(flat)

    pieces = flat.split([each.numel() for each in terms])
    bad_share, *sums, rate = (piece.view(term.shape) for piece, term in zip(pieces, terms, strict=True))
    values = sums[len(gradients) :]
    gradients = sums[: len(gradients)]
    norm = torch.nn.utils.get_total_norm(gradients)
    return (gradients, norm, (bad_share > 0).float(), stats | dict(zip(tags, values, strict=True))), float(rate)
