"""How one axis of a tensor grows, and the copying of a tensor along two such axes."""

from __future__ import annotations

import attrs
import torch
from torch import Tensor

from rltrain.transfer.matching import NEW, Sources

MARGIN = 0.01  # by which a new choice scores below the mean of its branch, so that it wins no tie


@attrs.frozen(eq=False)
class Axis:
    """Each position's old one. A new input has no weight, and a new output is random unless it is listed here."""

    sources: Sources
    old_size: int
    blends: dict[int, list[int]] = attrs.Factory(dict)  # new outputs that are the mean of these old ones
    idle: list[int] = attrs.Factory(list)  # new outputs that depend on no input
    mix: Tensor | None = None  # as an input: the weights of its first old positions are multiplied by this matrix

    @staticmethod
    def units(old_size: int, size: int) -> Axis:
        return Axis([index if index < old_size else NEW for index in range(size)], old_size)

    @staticmethod
    def repeated_units(old_size: int, size: int) -> Axis:
        """For outputs that are normalized together: whole copies leave their mean and variance as they were."""
        return Axis([index % old_size for index in range(size)], old_size)

    @staticmethod
    def actions(sources: Sources, old_size: int) -> Axis:
        return Axis(sources, old_size, idle=[index for index, source in enumerate(sources) if source == NEW])

    @staticmethod
    def joined(parts: list[Axis], starts: list[int], old_size: int) -> Axis:
        """`starts` says where each part began in the old axis, whose order may have been another."""
        whole = Axis([], old_size)
        for part, start in zip(parts, starts, strict=True):
            here = len(whole)
            whole.sources.extend(NEW if source == NEW else start + source for source in part.sources)
            whole.blends.update({here + index: [start + each for each in olds] for index, olds in part.blends.items()})
            whole.idle.extend(here + index for index in part.idle)
        return whole

    def __len__(self) -> int:
        return len(self.sources)

    def __add__(self, other: Axis) -> Axis:
        both = Axis.joined([self, other], [0, self.old_size], self.old_size + other.old_size)
        return attrs.evolve(both, mix=self.mix)

    def __mul__(self, count: int) -> Axis:
        return self.within(Axis.units(count, count))

    def within(self, outer: Axis) -> Axis:
        """The flattened [outer, self]. All that lies under a new outer position is idle."""
        absent = Axis.actions([NEW] * len(self), 0)
        parts = [absent if source == NEW else self for source in outer.sources]
        return Axis.joined(parts, [source * self.old_size for source in outer.sources], outer.old_size * self.old_size)


def grown_weight(old: Tensor, fresh: Tensor, outputs: Axis, inputs: Axis) -> Tensor:
    """Both are [outputs, inputs, ...]."""
    sources = torch.tensor(inputs.sources, dtype=torch.int64)
    if inputs.mix is not None:
        mixed, rest = old.movedim(1, -1).tensor_split([len(inputs.mix)], dim=-1)
        old = torch.cat([(mixed.double() @ inputs.mix).to(old.dtype), rest], dim=-1).movedim(-1, 1)
    widened = old.new_zeros((len(old), *fresh.shape[1:]))
    widened[:, sources != NEW] = old[:, sources[sources != NEW]]
    grown = grown_values(widened, fresh, outputs, margin=0)
    grown[outputs.idle] = 0
    return grown


def grown_values(old: Tensor, fresh: Tensor, outputs: Axis, margin: float = MARGIN) -> Tensor:
    """Both are [outputs, ...], such as a bias."""
    sources = torch.tensor(outputs.sources, dtype=torch.int64)
    grown = fresh.clone()
    grown[sources != NEW] = old[sources[sources != NEW]]
    for index, olds in outputs.blends.items():
        grown[index] = old[olds].mean(dim=0) - margin
    return grown
