"""Action distributions. `torch.distributions` is not used, as it makes several times as many operator calls."""

import contextvars
import functools
import math

import torch
from torch import Tensor
from torch.nn import functional

from rltrain.networks.layers import side_by_side
from rltrain.specs import Actions, ActionSpec

IS_EXPORTING = contextvars.ContextVar("is_exporting", default=False)
_LOG_SQRT_2PI = 0.5 * math.log(2 * math.pi)


class Gaussian:
    """A normal distribution with c independent dimensions. Samples carry gradients."""

    def __init__(self, mean: Tensor, log_std: Tensor) -> None:
        self.mean = mean  # [n, c]
        self.log_std = log_std  # [n, c] or [1, c]

    def sample(self) -> Tensor:
        return self.mean + torch.randn_like(self.mean) * self.log_std.exp()

    def mode(self) -> Tensor:
        return self.mean

    def log_prob(self, action: Tensor) -> Tensor:
        """Returns the [n, c] log-probabilities, one for each dimension."""
        deviations = (action - self.mean) * (-self.log_std).exp()
        return -0.5 * deviations.square() - (self.log_std + _LOG_SQRT_2PI)

    def entropy(self) -> Tensor:
        """Returns the [n] entropy, averaged over the dimensions."""
        return (self.log_std.mean(dim=1) + (0.5 + _LOG_SQRT_2PI)).expand(len(self.mean))


class SquashedGaussian(Gaussian):
    """The tanh of a Gaussian."""

    def sample(self) -> Tensor:
        return super().sample().tanh()

    def mode(self) -> Tensor:
        return self.mean.tanh()

    def log_prob(self, action: Tensor) -> Tensor:
        return self._log_prob_before_tanh(action.clamp(-0.999999, 0.999999).atanh())

    def sample_with_log_prob(self) -> tuple[Tensor, Tensor]:
        """Returns an [n, c] sample and its [n, c] log-probability, which is exact even where tanh rounds to 1."""
        raw = super().sample()
        return raw.tanh(), self._log_prob_before_tanh(raw)

    def _log_prob_before_tanh(self, raw: Tensor) -> Tensor:
        log_slope = -2 * (raw + functional.softplus(-2 * raw) - math.log(2))  # log(1 - tanh²)
        return super().log_prob(raw) - log_slope


class Categorical:
    """One branch of k choices."""

    def __init__(self, logits: Tensor) -> None:
        self.logits = logits  # [n, k], with forbidden choices far below the rest

    @functools.cached_property
    def log_probs(self) -> Tensor:
        return self.logits.log_softmax(dim=1)

    def sample(self) -> Tensor:
        probabilities = self.logits.softmax(dim=1)
        if IS_EXPORTING.get():  # an exported model uses multinomial, which Unity supports
            return torch.multinomial(probabilities, 1)
        # This samples as `torch.multinomial` does, but skips the input checks that take most of its time.
        return (probabilities / torch.empty_like(probabilities).exponential_()).argmax(dim=1, keepdim=True)

    def mode(self) -> Tensor:
        return self.logits.argmax(dim=1, keepdim=True)

    def log_prob(self, action: Tensor) -> Tensor:
        """Returns the [n, 1] log-probabilities of the [n, 1] choices in `action`."""
        return self.log_probs.gather(1, action)

    def entropy(self) -> Tensor:
        log_probs = self.log_probs
        return -(log_probs.exp() * log_probs).sum(dim=1)


class ActionDistribution:
    """A policy's distribution for n agents: a Gaussian for continuous actions, and a categorical for each branch."""

    def __init__(self, continuous: Gaussian | None, branches: list[Categorical]) -> None:
        self.continuous = continuous
        self.branches = branches

    def sample(self) -> Actions[Tensor]:
        """Returns a random action for each agent. The continuous part carries gradients."""
        continuous = self.continuous.sample() if self.continuous else None
        return _joined(continuous, [each.sample() for each in self.branches])

    def mode(self) -> Actions[Tensor]:
        """Returns the likeliest action for each agent. The continuous part carries gradients."""
        continuous = self.continuous.mode() if self.continuous else None
        return _joined(continuous, [each.mode() for each in self.branches])

    def log_prob(self, action: Actions[Tensor]) -> Tensor:
        """Returns [n, continuous + branches] log-probabilities. As in ML-Agents, they are not summed."""
        parts = [self.continuous.log_prob(action.continuous)] if self.continuous else []
        parts += [each.log_prob(action.discrete[:, i : i + 1]) for i, each in enumerate(self.branches)]
        return side_by_side(parts)

    def probabilities(self) -> Tensor:
        """Returns the [n, sum(branches)] probabilities of the discrete choices. Without branches, the width is 0."""
        if self.continuous and not self.branches:
            return self.continuous.mean[:, :0]
        return torch.cat([each.log_probs.exp() for each in self.branches], dim=1)

    def entropy(self) -> Tensor:
        """Returns the [n] entropy: the mean over continuous actions plus the sum over branches, as in ML-Agents."""
        first, *rest = (part.entropy() for part in filter(None, [self.continuous, *self.branches]))
        return sum(rest, first)


class Deterministic(ActionDistribution):
    """A distribution that always gives the same action, for policies that add their noise in `Policy.explore`."""

    def __init__(self, continuous: Tensor | None = None, branches: list[Tensor] | None = None) -> None:
        """`continuous` is [n, c]; `branches` holds [n, k] scores, of which the highest wins."""
        super().__init__(
            None if continuous is None else Gaussian(continuous, torch.zeros(1, 1, device=continuous.device)),
            [Categorical(scores) for scores in branches or []],
        )

    @staticmethod
    def at_random(mask: Tensor, spec: ActionSpec) -> "Deterministic":
        """Draws a uniformly random action for each row of `mask`: values from -1 to 1, and allowed choices."""
        continuous = 2 * torch.rand_like(mask.new_empty(len(mask), spec.continuous)) - 1 if spec.continuous else None
        return Deterministic(continuous, masked_branches(torch.rand_like(mask), mask, spec) if spec.branches else None)

    def sample(self) -> Actions[Tensor]:
        return self.mode()


def _joined(continuous: Tensor | None, branches: list[Tensor]) -> Actions[Tensor]:
    """Returns `Actions` in which the missing kind, continuous or discrete, has a width of zero."""
    if continuous is None:
        discrete = side_by_side(branches)
        return Actions(discrete.new_empty((discrete.shape[0], 0), dtype=torch.float32), discrete)
    if not branches:
        return Actions(continuous, continuous.new_empty((continuous.shape[0], 0), dtype=torch.int64))
    return Actions(continuous, side_by_side(branches))


def masked_branches(scores: Tensor, mask: Tensor, spec: ActionSpec) -> list[Tensor]:
    """Splits [n, sum(branches)] scores into a tensor for each branch, with the masked choices at -1e8."""
    scores = scores * mask + (mask - 1) * 1e8
    return [scores] if len(spec.branches) == 1 else [scores[:, columns] for columns in spec.branch_slices]


def flat_actions(action: Actions[Tensor], spec: ActionSpec) -> Tensor:
    """Returns the action as a network input of [n, continuous + sum(branches)], with each branch one-hot."""
    parts = [action.continuous] if spec.continuous else []
    for branch, size in enumerate(spec.branches):
        choices = torch.arange(size, dtype=torch.float32, device=action.discrete.device)
        parts.append(((action.discrete[:, branch : branch + 1].float() - choices).abs() < 0.5).float())
    return side_by_side(parts)
