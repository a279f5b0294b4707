"""Hides the inputs that have never varied in training, so that a network cannot react to them later."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

ROUNDING = 1e-5  # the largest change that is not variation. Above 1, it is relative to the value
LONGEST_FADE = 20_000  # samples


class InputGate(nn.Module):
    """A gain from 0 to 1 for each input of a vector sensor. Before the first `update`, all inputs pass.

    The gain is 0 until the input varies. It then rises to 1 over about as many samples as came before, and over
    `LONGEST_FADE` at most, because the weights that read the input are untrained.
    """

    count: Tensor
    first: Tensor
    gain: Tensor

    def __init__(self, size: int) -> None:
        super().__init__()
        self.register_buffer("count", torch.zeros(size, dtype=torch.int64))  # by input, as a grown sensor has new ones
        self.register_buffer("first", torch.zeros(size))
        self.register_buffer("gain", torch.ones(size))

    def forward(self, values: Tensor, are_standardized: bool) -> Tensor:
        """[n, size]. A hidden input reads as it did in training: as 0 if standardized, or else as its first value."""
        if are_standardized:
            return values * self.gain
        return torch.addcmul(self.first - self.first * self.gain, values, self.gain)

    @torch.no_grad()
    def update(self, values: Tensor) -> None:
        """`values` is [n, size], and not standardized."""
        is_new = self.count == 0
        self.first.copy_(torch.where(is_new, values[0], self.first))
        gain = self.gain * ~is_new
        has_varied = (gain > 0) | exceeds_rounding((values - self.first).abs().amax(dim=0), self.first)
        self.gain.copy_((gain + has_varied * len(values) / self.count.clamp(1, LONGEST_FADE)).clamp(max=1))
        self.count.add_(len(values))

    def merge(self, states: Sequence[dict[str, Tensor]]) -> None:
        """Takes the state of several learners' gates. An input that varies for one of them is open for all."""
        if seen := [each for each in states if each["count"].any()]:
            highest = {name: torch.stack([each[name] for each in seen]).amax(dim=0) for name in ("count", "gain")}
            self.load_state_dict(seen[0] | highest)


def exceeds_rounding(change: Tensor, value: Tensor) -> Tensor:
    """Whether each change is larger than float32 arithmetic, as in a physics engine, gives to a constant."""
    return change > ROUNDING * value.abs().clamp(min=1)
