"""A policy and twin critics on one trunk, so that cameras, attention and memory are learned once, by the critics."""

import math
from collections.abc import Sequence
from itertools import pairwise

import attrs
import torch
from torch import Tensor, nn
from torch.nn import functional

from rltrain.config.settings import CriticSettings, NetworkSettings
from rltrain.experience.batch import Batch
from rltrain.networks.body import Body
from rltrain.networks.critics import Critic
from rltrain.networks.distributions import (
    ActionDistribution,
    Categorical,
    Deterministic,
    SquashedGaussian,
    masked_branches,
)
from rltrain.networks.layers import activation_layer, linear, side_by_side, standardized
from rltrain.networks.policy import Policy
from rltrain.networks.sensors import settings_of_each
from rltrain.specs import Actions, BehaviorSpec

TWINS = 2
MOST_WHITENED_INPUTS = 128  # with more inputs, whitening would slow each decision too much
LONGEST_HOLD = 16  # an agent keeps the same exploration noise for at most this many steps
# In training, this share of the discrete choices is sampled at the distillation temperature. A choice then has about
# the odds that the critics find it best, so agents explore where the critics are unsure.
SOFT_SHARE = 0.5
RIDGE = 0.02  # added to each variance in whitening, so that no direction is stretched more than sevenfold
# Each whitening update moves the average of the correlations at least this share of the way to the new estimate.
SLOWEST_RATE = 0.05
LOOSE = 0.8  # whitening ignores correlations below this, because removing them slows learning
CLOSE = 0.9  # whitening fully removes correlations above this


class Trunk(Body):
    """A body whose features are the encoded observations and the memory's output. For vectors it has no weights."""

    def __init__(self, spec: BehaviorSpec, settings: NetworkSettings) -> None:
        super().__init__(spec, attrs.evolve(settings, num_layers=1, layer_sizes=None, goal_conditioning_type="none"))
        self.size = self.senses.size
        if self.recurrent:
            self.size += self.recurrent.output_size
        else:
            del self.hidden
        for index, encoder in self.senses.images.items():
            self.senses.images[index] = _BoundedEncoder(encoder)
        self.normalizer.drop_initial_sample()
        read = [each for each in settings_of_each(spec, settings) if each.kind != "ignore"]
        has_only_vectors = len(self.normalizer.moments) == len(read)
        is_whitened = has_only_vectors and self.senses.size <= MOST_WHITENED_INPUTS
        self.whitening = Whitening(self.senses.size) if is_whitened else None

    def of_members(self, batch: Batch) -> Tensor:
        """Returns the [n x members, size] features of `batch.members`. Mates use their stored memory at every step."""
        features = self(batch.members)
        if batch.members is batch or not self.recurrent:
            return features
        mates = features.view(len(batch), -1, self.size)[:, 1:]
        return torch.cat([self(batch)[:, None], mates], dim=1).flatten(0, 1)

    def encode(self, observations: Sequence[Tensor], extra: Tensor | None = None) -> Tensor:
        features, _ = self.senses(observations)
        return self.whitening(features) if self.whitening else features

    def step(
        self, observations: Sequence[Tensor], memory: Tensor | None, length: int = 1
    ) -> tuple[Tensor, Tensor | None]:
        features = self.encode(observations)
        if self.recurrent is None:
            return features, None
        recalled, memory = self.recurrent(self.hidden(features), memory, length)
        return side_by_side([features, recalled]), memory


class _BoundedEncoder(nn.Module):
    """An image encoder whose features keep the scale of normalized vectors, however its weights grow."""

    def __init__(self, encoder: nn.Module) -> None:
        super().__init__()
        self.encoder = encoder

    def forward(self, images: Tensor) -> Tensor:
        return standardized(self.encoder(images - 0.5)).tanh()


class TrunkPolicy(Policy):
    """A squashed Gaussian and a categorical for each branch, from hidden layers of its own on a `Trunk`."""

    body: Trunk
    is_wandering: Tensor
    default_activation = "relu"
    # A branch is distilled from the advantages at this temperature (Hinton et al., 2015). At 1, a policy that cannot
    # follow the noise in the advantages learns how often each choice is best, and stays nearly random.
    distillation_temperature = 5

    def __init__(self, spec: BehaviorSpec, settings: NetworkSettings) -> None:
        super().__init__(spec, settings)
        self.body = Trunk(spec, settings)
        sizes = [self.body.size, *settings.widths]
        hidden: list[nn.Module] = []
        for inputs, width in pairwise(sizes):
            hidden += [linear(inputs, width), nn.LayerNorm(width), activation_layer(self.activation_under(settings))]
        outputs = 2 * spec.actions.continuous + sum(spec.actions.branches)
        self.head = nn.Sequential(*hidden, linear(sizes[-1], outputs, gain=0.05))
        self.exploration_size = 1 + spec.actions.continuous + sum(spec.actions.branches)
        # True until the rewards first vary. Until then, nsac does not learn from the game's rewards.
        self.register_buffer("is_wandering", torch.tensor(True))

    def distribution(self, features: Tensor, mask: Tensor) -> ActionDistribution:
        actions = self.spec.actions
        size = actions.continuous
        outputs = self.head(features)  # means, deviations, logits
        continuous = None
        if size:
            log_std = (outputs[:, size : 2 * size] + 0.7).tanh() * 3 - 2  # from -5 to 1, and near 0 at first
            continuous = SquashedGaussian(outputs[:, :size], log_std)
        branches = masked_branches(outputs[:, 2 * size :], mask, actions) if actions.branches else []
        return ActionDistribution(continuous, [Categorical(logits) for logits in branches])

    def training_action(self, actions: ActionDistribution, mask: Tensor, state: Tensor) -> Actions[Tensor]:
        """Returns a sample whose noise each agent keeps for a random number of steps, so that it explores further.

        The odds of k steps fall about as 1/k² (Dabney et al., 2021). `state` holds the steps that are left, Gaussian
        noise for each continuous action, and Gumbel noise for each choice. Some choices, and all until the first
        reward, are sampled at the distillation temperature. So an agent that is stuck tries others.
        """
        spec = self.spec.actions
        left, gaussian, gumbel = state[:, :1], state[:, 1 : 1 + spec.continuous], state[:, 1 + spec.continuous :]
        steps = (torch.rand_like(left) + 1 / LONGEST_HOLD).reciprocal() - 1
        fresh = [steps, torch.randn_like(gaussian), -torch.empty_like(gumbel).exponential_().clamp(min=1e-20).log()]
        if spec.branches:
            is_soft = (torch.rand_like(left) < SOFT_SHARE) | self.is_wandering
            fresh[2] = torch.where(is_soft, self.distillation_temperature * fresh[2], fresh[2])
        state.copy_(torch.where(left > 0, state, torch.cat(fresh, dim=1)))
        left -= 1
        continuous = None
        if actions.continuous:
            continuous = (actions.continuous.mean + gaussian * actions.continuous.log_std.exp()).tanh()
        branches = zip(actions.branches, spec.branch_slices, strict=True)
        return Deterministic(continuous, [each.logits + gumbel[:, columns] for each, columns in branches]).mode()

    def normalized_layers(self) -> list[tuple[Tensor, Tensor]]:
        """The [inputs, units] weight and [1, units] bias of each layer that a layer normalization follows."""
        *hidden, _ = (each for each in self.head if isinstance(each, nn.Linear))
        return [(each.weight.T, each.bias[None]) for each in hidden]


class TwinCritic(Critic):
    """Two Q functions with layer normalization, run as one stacked product.

    The continuous action is an input. Q is a state's value plus one advantage from each branch, so its
    cost grows with the sum of the branches' sizes, and its expectation over them is exact.
    `network_settings.critic` overrides `width` and `layers`.
    """

    gain: Tensor
    shift: Tensor

    def __init__(self, policy: Policy, signals: int, width: int, layers: int) -> None:
        widths = (policy.settings.critic or CriticSettings()).widths([width] * layers)
        super().__init__(widths, TrunkPolicy.activation_under(policy.settings.for_critic))
        self._activation = activation_layer(self.activation_name)
        actions = policy.spec.actions
        self._shape = (TWINS, -1, signals, 1 + sum(actions.branches))
        sizes = [policy.body.size + actions.continuous, *widths, signals * self._shape[-1]]
        weights = [torch.randn(TWINS, inputs, outputs) / math.sqrt(inputs) for inputs, outputs in pairwise(sizes)]
        biases = [torch.zeros(TWINS, 1, outputs) for outputs in sizes[1:]]
        weights[-1] *= 0.01
        biases[0].normal_(std=0.5)  # without biases, layer normalization would hide how far an input is from the mean
        self.weights = nn.ParameterList(weights)
        self.biases = nn.ParameterList(biases)
        # The constant weight and bias of layer normalization. Torch's kernel is faster with them than with None.
        self.register_buffer("gain", torch.ones(max(widths, default=0)), persistent=False)
        self.register_buffer("shift", torch.zeros(max(widths, default=0)), persistent=False)

    def forward(self, features: Tensor, continuous: Tensor) -> Tensor:
        """Returns [2, n, signals, 1 + sum(branches)]: the value, and each choice's advantage."""
        return self.later_layers(self.first_layer(features, continuous))

    def first_layer(self, features: Tensor, continuous: Tensor) -> Tensor:
        """Returns the first layer's [2, n, width] output, before normalization."""
        inputs = side_by_side([features, continuous]).expand(TWINS, -1, -1)
        return torch.baddbmm(self.biases[0], inputs, self.weights[0])

    def with_action_moved(self, first_layer: Tensor, change: Tensor) -> Tensor:
        """Returns the first layer's output for an action that differs by the [n, continuous] `change`."""
        if not (size := change.shape[1]):
            return first_layer
        return torch.baddbmm(first_layer, change.expand(TWINS, -1, -1), self.weights[0][:, -size:])

    def later_layers(self, hidden: Tensor) -> Tensor:
        """Runs the remaining layers on the output of `first_layer`."""
        for weight, bias in list(zip(self.weights, self.biases, strict=True))[1:]:
            width = hidden.shape[2]
            hidden = self._activation(functional.layer_norm(hidden, (width,), self.gain[:width], self.shift[:width]))
            hidden = torch.baddbmm(bias, hidden, weight)
        return hidden.reshape(self._shape)

    def normalized_layers(self) -> list[tuple[Tensor, Tensor]]:
        """The [2, inputs, units] weight and [2, 1, units] bias of each layer that a layer normalization follows."""
        return list(zip(self.weights, self.biases, strict=True))[:-1]

    @staticmethod
    def q_of(outputs: Tensor, choices: Tensor) -> Tensor:
        """Returns the [2, n, signals] Q. `choices` is [n, sum(branches)]: one-hot, or a policy's probabilities."""
        if not choices.shape[1]:
            return outputs.squeeze(3)
        return (outputs * torch.cat([torch.ones_like(choices[:, :1]), choices], dim=1)[:, None]).sum(dim=3)


class Whitening(nn.Module):
    """ZCA whitening among the inputs that nearly repeat each other. The others stay as they are.

    Where training areas lie side by side, an agent and its target have almost the same world coordinates.
    Standardizing shrinks their difference, which is all that matters, and this stretches it again.
    """

    count: Tensor
    correlation: Tensor
    matrix: Tensor

    def __init__(self, size: int) -> None:
        super().__init__()
        self.register_buffer("count", torch.tensor(0))
        self.register_buffer("correlation", torch.eye(size))
        self.register_buffer("matrix", torch.eye(size))

    def forward(self, values: Tensor) -> Tensor:
        return (values @ self.matrix).clamp(-5, 5)

    @torch.no_grad()
    def update(self, values: Tensor) -> None:
        """Updates the whitening matrix from [n, size] samples. The matrix is the mean of all estimates so far."""
        self.count += 1
        centered = values - values.mean(dim=0)
        scaled = centered / (centered.square().mean(dim=0).sqrt() + 1e-6)
        measured = (scaled.T @ scaled / len(values)).fill_diagonal_(1)  # a constant input correlates with no other
        self.correlation.lerp_(measured, max(1 / int(self.count), SLOWEST_RATE))
        correlation = self.correlation.cpu().double()  # MPS has no float64
        closeness = ((correlation.abs() - LOOSE) / (CLOSE - LOOSE)).clamp(0, 1)
        variances, directions = torch.linalg.eigh(correlation * closeness)
        variances = variances.abs()  # dropping the weak correlations can make an eigenvalue negative
        estimate = directions * (variances + RIDGE).rsqrt() @ directions.T
        self.matrix.lerp_(estimate.to(self.matrix), 1 / int(self.count))
