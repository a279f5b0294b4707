"""Standardizes observations, and sets to zero the inputs that have never varied in training."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from rltrain.specs import BehaviorSpec

# A change up to this size counts as rounding error. For values above 1, the limit is relative to the value.
ROUNDING = 1e-5
LONGEST_FADE = 20_000  # when a constant input starts to vary, its gain reaches 1 within this many samples
# After this many samples the network relies on an input's scale, so that scale may change only slowly.
SETTLED_COUNT = 2048
LARGEST_GROWTH = 0.2  # after `SETTLED_COUNT` samples, one update may raise a variance by at most this fraction


class RunningMoments(nn.Module):
    """The running mean and variance of a vector.

    As in ML-Agents, it starts as one sample with mean 0 and variance 1.
    """

    count: Tensor
    mean: Tensor
    variance: Tensor
    std: Tensor

    def __init__(self, size: int) -> None:
        super().__init__()
        self.register_buffer("count", torch.tensor(1))
        self.register_buffer("mean", torch.zeros(size))
        self.register_buffer("variance", torch.ones(size))
        self.register_buffer("std", torch.ones(size))

    def forward(self, values: Tensor) -> Tensor:
        return ((values - self.mean) / self.std).clamp(-5, 5)

    @torch.no_grad()
    def update(self, values: Tensor, is_settled: Tensor | None = None) -> None:
        """Adds [n, size] samples. The sums need float64, which MPS lacks, and so are taken on the CPU.

        `is_settled` is a [size] mask of the inputs whose scale the network already relies on. There, values far outside
        the known range get less weight, so that an outlier or a new level of the game changes the scale gradually.
        """
        mean, variance = self.mean.cpu().double(), self.variance.cpu().double()
        deviations = values.cpu().double() - mean
        shift, spread = deviations.mean(dim=0), deviations.square().mean(dim=0)
        self.count.add_(len(values))
        weight = torch.full_like(mean, len(values) / int(self.count))
        if is_settled is not None:
            limit = LARGEST_GROWTH * variance / spread
            weight = torch.where(is_settled.cpu() & (limit < weight), limit, weight)
        self.mean.copy_((mean + weight * shift).float())
        variance = variance.lerp(spread, weight) - (weight * shift).square()
        self.variance.copy_(variance.clamp(1e-30, 1e38).float())
        self.std.copy_(self.variance.sqrt())


class Normalizer(nn.Module):
    """Turns bytes into 0 to 1 and, if `enabled`, standardizes vectors. A policy shares it with its critics.

    If `is_gated`, it also holds each vector input at its first value until that input has varied in training.
    """

    def __init__(self, spec: BehaviorSpec, enabled: bool, is_gated: bool = True) -> None:
        super().__init__()
        sensors = enumerate(spec.observations)
        sizes = {str(index): each.shape[0] for index, each in sensors if each.kind == "vector" and each.shape[0]}
        self.moments: Any = nn.ModuleDict({key: RunningMoments(size) for key, size in sizes.items() if enabled})
        self.gates: Any = nn.ModuleDict({key: InputGate(size) for key, size in sizes.items() if is_gated})
        # The indices of the sensors that `update` reads.
        self.sensors = [int(key) for key in sizes if enabled or is_gated]
        self.updates = 0  # counts the calls of `update`, so that copies of a policy can tell when they are outdated
        self._scales = {index: sensor.scale for index, sensor in enumerate(spec.observations) if sensor.scale != 1}
        self.register_load_state_dict_pre_hook(_add_missing_gates)
        self.register_load_state_dict_pre_hook(_drop_empty_moments)

    def forward(self, observations: Sequence[Tensor]) -> list[Tensor]:
        scaled = [values.float().div_(255) if values.dtype == torch.uint8 else values for values in observations]
        for index, scale in self._scales.items():
            scaled[index] = scaled[index] * scale
        for key, moments in self.moments.items():
            scaled[int(key)] = moments(scaled[int(key)])
        for key, gate in self.gates.items():
            scaled[int(key)] = gate(scaled[int(key)], are_standardized=key in self.moments)
        return scaled

    def drop_initial_sample(self) -> None:
        """Sets the sample count to 0. The initial mean of 0 and variance of 1 would distort tiny or offset inputs."""
        for moments in self.moments.values():
            moments.count.zero_()

    def update(self, observations: Sequence[Tensor] | dict[int, Tensor]) -> None:
        self.updates += 1
        is_settled = {key: (gate.gain == 1) & (gate.count >= SETTLED_COUNT) for key, gate in self.gates.items()}
        for key, moments in self.moments.items():
            moments.update(observations[int(key)], is_settled.get(key))
        for key, gate in self.gates.items():
            gate.update(observations[int(key)])


def _drop_empty_moments(_normalizer: Normalizer, state: dict[str, Tensor], prefix: str, *_: Any) -> None:
    """Drops the moments that checkpoint formats 1 and 2 store for a sensor of size 0."""
    empty = tuple(name.removesuffix("mean") for name in state if name.endswith(".mean") and not state[name].numel())
    for name in [each for each in state if each.startswith(f"{prefix}moments.") and each.startswith(empty)]:
        del state[name]


def _add_missing_gates(normalizer: Normalizer, state: dict[str, Tensor], prefix: str, *_: Any) -> None:
    """Adds the `InputGate` tensors to a state dict from ML-Agents or from checkpoint format 1 or 2, which lack them.

    The new gates hide only the inputs whose stored variance shows that they were constant. A gate that has already seen
    data is left unchanged.

    A gate that has seen data stays as it is, so that loading only the weights changes no gate.
    """
    for key, gate in normalizer.gates.items():
        added = gate.state_dict()
        if f"{prefix}gates.{key}.count" not in state and not gate.count.any():
            added["count"] = torch.full_like(gate.count, SETTLED_COUNT)
            if (std := state.get(f"{prefix}moments.{key}.std")) is not None:
                added["first"] = state[f"{prefix}moments.{key}.mean"]
                added["gain"] = exceeds_rounding(std, added["first"]).float()
        for name, values in added.items():
            state.setdefault(f"{prefix}gates.{key}.{name}", values)


class InputGate(nn.Module):
    """Hides the inputs of a vector sensor that have never varied in training, with a gain from 0 to 1 for each.

    The weights that read such an input are untrained, so a sudden change would disturb the policy. Once the input
    varies, its gain rises to 1 over about as many samples as came before, at most `LONGEST_FADE`. Before the first
    `update`, all gains are 1.
    """

    count: Tensor
    first: Tensor
    gain: Tensor

    def __init__(self, size: int) -> None:
        super().__init__()
        # Each input has its own count, because a sensor may gain inputs when a run starts from another.
        self.register_buffer("count", torch.zeros(size, dtype=torch.int64))
        self.register_buffer("first", torch.zeros(size))
        self.register_buffer("gain", torch.ones(size))

    def forward(self, values: Tensor, are_standardized: bool) -> Tensor:
        """Returns the [n, size] values with the gain applied.

        A hidden input reads as it did in training: as 0 if it is standardized, or else as its first value.
        """
        if are_standardized:
            return values * self.gain
        return torch.addcmul(self.first - self.first * self.gain, values, self.gain)

    @torch.no_grad()
    def update(self, values: Tensor) -> None:
        """Raises the gain of each input that has varied. `values` is [n, size], and not standardized."""
        is_new = self.count == 0
        self.first.copy_(torch.where(is_new, values[0], self.first))
        gain = self.gain * ~is_new
        has_varied = (gain > 0) | exceeds_rounding((values - self.first).abs().amax(dim=0), self.first)
        self.gain.copy_((gain + has_varied * len(values) / self.count.clamp(1, LONGEST_FADE)).clamp(max=1))
        self.count.add_(len(values))

    def merge(self, states: Sequence[dict[str, Tensor]]) -> None:
        """Merges the gates of all ranks under torchrun. An input that has varied on any rank passes on all."""
        if seen := [each for each in states if each["count"].any()]:
            highest = {name: torch.stack([each[name] for each in seen]).amax(dim=0) for name in ("count", "gain")}
            self.load_state_dict(seen[0] | highest)


def exceeds_rounding(change: Tensor, value: Tensor) -> Tensor:
    """Whether each change is larger than the float32 rounding error that a physics engine adds to a constant."""
    return change > ROUNDING * value.abs().clamp(min=1)
