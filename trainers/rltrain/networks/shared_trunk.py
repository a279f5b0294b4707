"""A policy and twin critics on one trunk, so that cameras, attention and memory are learned once, by the critics."""

import math
from collections.abc import Sequence
from itertools import pairwise

import attrs
import torch
from torch import Tensor, nn
from torch.nn import functional

from rltrain.config.settings import CriticSettings, NetworkSettings
from rltrain.networks.body import Body
from rltrain.networks.critics import Critic
from rltrain.networks.distributions import ActionDistribution, Categorical, SquashedGaussian, masked_branches
from rltrain.networks.layers import activation_layer, linear, side_by_side, standardized
from rltrain.networks.policy import Policy
from rltrain.networks.sensors import settings_of_each
from rltrain.networks.whitening import Whitening
from rltrain.specs import Actions, BehaviorSpec

TWINS = 2
MOST_WHITENED_INPUTS = 128  # more would cost a decision too much
LONGEST_HOLD = 10  # steps


class Trunk(Body):
    """The encoded observations and, beside them, what memory holds. For plain vectors it has no weights."""

    def __init__(self, spec: BehaviorSpec, settings: NetworkSettings) -> None:
        super().__init__(spec, attrs.evolve(settings, num_layers=1, layer_sizes=None, goal_conditioning_type="none"))
        self.size = self.senses.size
        if self.recurrent:
            self.size += self.recurrent.output_size
        else:
            del self.hidden
        for index, encoder in self.senses.images.items():
            self.senses.images[index] = _BoundedEncoder(encoder)
        for moments in self.normalizer.moments.values():
            moments.get_buffer("count").zero_()  # its made-up first sample would swamp inputs far from 0, or tiny
        read = [each for each in settings_of_each(spec, settings) if each.kind != "ignore"]
        has_only_vectors = len(self.normalizer.moments) == len(read)
        is_whitened = has_only_vectors and self.senses.size <= MOST_WHITENED_INPUTS
        self.whitening = Whitening(self.senses.size) if is_whitened else None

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

    def __init__(self, spec: BehaviorSpec, settings: NetworkSettings) -> None:
        super().__init__(spec, settings)
        self.body = Trunk(spec, settings)
        sizes = [self.body.size, *settings.widths]
        hidden: list[nn.Module] = []
        for inputs, width in pairwise(sizes):
            hidden += [linear(inputs, width), nn.LayerNorm(width), activation_layer(self.activation_under(settings))]
        outputs = 2 * spec.actions.continuous + sum(spec.actions.branches)
        self.head = nn.Sequential(*hidden, linear(sizes[-1], outputs, gain=0.05))
        self.exploration_size = 1 + spec.actions.continuous + len(spec.actions.branches)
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

    def explore(self, action: Actions[Tensor], mask: Tensor, state: Tensor) -> Actions[Tensor]:
        """While wandering, an agent holds each action for a random time (Dabney et al., 2021), and so gets further.

        `state` holds the steps that are left, and the action.
        """
        size = self.spec.actions.continuous
        steps = (torch.rand_like(state[:, :1]) + 1 / LONGEST_HOLD).reciprocal()  # mostly few
        fresh = torch.cat([steps, action.continuous, action.discrete.float()], dim=1)
        state.copy_(torch.where(self.is_wandering & (state[:, :1] > 0), state, fresh))
        state[:, :1] -= 1
        held = state[:, 1 + size :].long()
        allowed = [
            mask[:, columns].gather(1, held[:, branch : branch + 1])
            for branch, columns in enumerate(self.spec.actions.branch_slices)
        ]
        discrete = torch.where(side_by_side(allowed) > 0, held, action.discrete) if allowed else held
        return Actions(state[:, 1 : 1 + size].clone(), discrete)


class TwinCritic(Critic):
    """Two Q functions with layer normalization, run as one stacked product.

    The continuous action is an input. Q is a state's value plus one advantage from each branch, so its
    cost grows with the sum of the branches' sizes, and its expectation over them is exact.
    `network_settings.critic` outranks `width` and `layers`.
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
        biases[0].normal_(std=0.5)  # with none, normalization would hide how far from the mean an input is
        self.weights = nn.ParameterList(weights)
        self.biases = nn.ParameterList(biases)
        # Constants. Torch normalizes faster with them than without.
        self.register_buffer("gain", torch.ones(max(widths, default=0)), persistent=False)
        self.register_buffer("shift", torch.zeros(max(widths, default=0)), persistent=False)

    def forward(self, features: Tensor, continuous: Tensor) -> Tensor:
        """[2, n, signals, 1 + sum(branches)]: the value, and each choice's advantage."""
        *layers, (last_weight, last_bias) = zip(self.weights, self.biases, strict=True)
        hidden = side_by_side([features, continuous]).expand(TWINS, -1, -1)
        for weight, bias in layers:
            hidden = torch.baddbmm(bias, hidden, weight)
            width = hidden.shape[2]
            hidden = self._activation(functional.layer_norm(hidden, (width,), self.gain[:width], self.shift[:width]))
        return torch.baddbmm(last_bias, hidden, last_weight).reshape(self._shape)

    @staticmethod
    def q_of(outputs: Tensor, choices: Tensor) -> Tensor:
        """[2, n, signals] from its outputs. `choices` is [n, sum(branches)]: one-hot, or a policy's probabilities."""
        if not choices.shape[1]:
            return outputs.squeeze(3)
        return (outputs * functional.pad(choices, (1, 0), value=1.0)[:, None]).sum(dim=3)
