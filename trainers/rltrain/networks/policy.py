"""Policies: the networks that choose actions in training, as opponents, and in exported models."""

import copy
import math
from collections.abc import Sequence
from types import SimpleNamespace

import torch
from torch import Tensor, nn

from rltrain.config.settings import MemorySettings, NetworkSettings, StdKind
from rltrain.experience.batch import Batch
from rltrain.networks.body import Body
from rltrain.networks.distributions import (
    ActionDistribution,
    Categorical,
    Gaussian,
    SquashedGaussian,
    masked_branches,
)
from rltrain.networks.layers import DEFAULT_ACTIVATION, linear
from rltrain.specs import Actions, BehaviorSpec

GAUSSIAN_RANGE = 3.0  # as in ML-Agents, a Gaussian action is clamped to ± this, and then divided by it


class Policy(nn.Module):
    """The base class of policies. It builds the body; a subclass adds a head and implements `distribution`.

    It has `spec`, `settings`, the `Body` as `body`, and `progress`, a tensor that goes from 0 to 1 over `max_steps`.
    """

    progress: Tensor
    exploration_size = 0  # the size of the `state` that `explore` keeps for each agent
    needs_log_probs = False  # whether log-probabilities are stored while acting
    default_activation = DEFAULT_ACTIVATION
    is_smooth = False  # if true, continuous actions are sampled only in training

    def __init__(self, spec: BehaviorSpec, settings: NetworkSettings) -> None:
        super().__init__()
        self.spec = spec
        self.settings = settings
        self.is_smooth = bool(settings.action_smoothing and spec.actions.continuous)
        self.body = Body(spec, settings)
        self.register_buffer("progress", torch.tensor(0.0))  # from 0 to 1 over max_steps, for schedules
        # The moving average of each parameter, by name. It is empty until `update_average` is called.
        self.weight_average: dict[str, Tensor] = {}

    @classmethod
    def activation_under(cls, settings: NetworkSettings) -> str:
        return settings.activation or cls.default_activation

    def distribution(self, features: Tensor, mask: Tensor) -> ActionDistribution:
        """Returns the action distribution for [n, body.size] features and an [n, sum(branches)] mask (1: allowed)."""
        raise NotImplementedError

    def forward(self, batch: Batch) -> ActionDistribution:
        """Returns the action distribution for each row of a batch. Call it as `policy(batch)`."""
        return self.distribution(self.body(batch), batch.mask)

    def step(
        self, observations: Sequence[Tensor], mask: Tensor, memory: Tensor | None
    ) -> tuple[ActionDistribution, Tensor | None]:
        """Returns the distribution for one decision, and the new memory. Memory is [n, 1, memory size], or None."""
        features, memory = self.body.step(observations, memory)
        return self.distribution(features, mask), memory

    def sampled_action(self, actions: ActionDistribution) -> Actions[Tensor]:
        """Returns a sample, for play outside training. A smooth policy adds no noise to its continuous actions."""
        sample = actions.sample()
        return sample._replace(continuous=actions.mode().continuous) if self.is_smooth else sample

    def smoothing_loss(self, batch: Batch, actions: ActionDistribution) -> Tensor:
        """Returns `action_smoothing` times the mean squared change of the continuous actions between two decisions.

        This is the temporal term of CAPS (Mysore et al., 2021), but squared, so that fine corrections cost little.
        `actions` is the policy's distribution for `batch`.
        """
        now = self.to_env_scale(actions.mode().continuous)  # [n, continuous]
        if batch.length > 1:  # a sequence holds each row's predecessor, with the right memory
            sequences = now.view(-1, batch.length, now.shape[1])
            change = now - torch.cat([sequences[:, :1], sequences[:, :-1]], dim=1).flatten(0, 1)
        else:
            change = (self.to_env_scale(self(batch.next).mode().continuous) - now) * (1 - batch.terminated[:, None])
        return self.settings.action_smoothing * batch.mean(change.square())

    def training_action(self, actions: ActionDistribution, mask: Tensor, state: Tensor) -> Actions[Tensor]:
        """Returns the action to play in training. By default, `explore` is applied to a sample."""
        return self.explore(actions.sample(), mask, state)

    def explore(self, action: Actions[Tensor], mask: Tensor, state: Tensor) -> Actions[Tensor]:
        """Returns the action with exploration noise. It is called in training only.

        `state` is [n, exploration_size]. It is zero at an episode's start, and keeps what is written to it in place.
        """
        return action

    def to_env_scale(self, continuous: Tensor) -> Tensor:
        """Maps [n, continuous] actions to the range -1 to 1 that the environment gets. The default is the identity."""
        return continuous

    def to_model_scale(self, continuous: Tensor) -> Tensor:
        """The inverse of `to_env_scale`, for actions from a demo."""
        return continuous

    @torch.no_grad()
    def update_average(self, rate: float) -> None:
        """Moves a moving average of the weights `rate` of the way toward the current ones (Polyak averaging).

        From the first call on, checkpoints, models and evaluations use the average. Training plays the current weights.
        """
        self.weight_average = self.weight_average or self.copy_of_weights()
        for name, weight in self.named_parameters(remove_duplicate=False):
            self.weight_average[name].lerp_(weight, rate)

    def with_averaged_weights(self) -> "Policy":
        """Returns the policy that a checkpoint would hold now: a copy with the averaged weights, or else this one."""
        if not self.weight_average:
            return self
        policy = copy.deepcopy(self)
        policy.load_state_dict(self.weight_average, strict=False)
        return policy

    def copy_of_weights(self) -> dict[str, Tensor]:
        return {name: each.detach().clone() for name, each in self.named_parameters(remove_duplicate=False)}


class WrapperPolicy(Policy):
    """The base of policies that act through the policy `inner`, and keep `extra_memory` more numbers for each agent."""

    def __init__(self, inner: Policy, extra_memory: int) -> None:
        nn.Module.__init__(self)  # skip `Policy.__init__`, which would build a body
        self.spec = inner.spec
        self.is_smooth = inner.is_smooth
        self.body = SimpleNamespace(memory_size=inner.body.memory_size + extra_memory)  # type: ignore[assignment]
        self.register_buffer("progress", inner.progress)


def smallest_network(memory_size: int = 0) -> NetworkSettings:
    """Returns settings for a policy that never runs its body, such as one that runs an ONNX file."""
    memory = MemorySettings(memory_size=memory_size, cell="gru") if memory_size else None
    return NetworkSettings(hidden_units=1, vis_encode_type="fully_connected", memory=memory)


class StochasticPolicy(Policy):
    """A policy with a Gaussian for the continuous actions, and a categorical for each branch.

    The standard deviation is learned as one number for each action, fixed at `initial_std`, moved
    linearly from there to `final_std`, or computed by the network. With `squash`, a continuous
    action is the tanh of its sample.
    """

    def __init__(
        self,
        spec: BehaviorSpec,
        settings: NetworkSettings,
        squash: bool = False,
        std: StdKind = "learned",
        initial_std: float = 1.0,
        final_std: float = 1.0,
    ) -> None:
        super().__init__(spec, settings)
        self.squash = squash
        self.needs_log_probs = not squash
        self._std_kind = std
        self._initial_std = initial_std
        self._final_std = final_std
        size = self.body.size
        continuous = spec.actions.continuous
        choices = sum(spec.actions.branches)
        if continuous:
            self.mean = linear(size, continuous, gain=0.2)
            if std == "network":
                self.std_head = linear(size, continuous, gain=0.2)
                nn.init.constant_(self.std_head.bias, math.log(initial_std))
            elif std == "learned":
                self.log_std = nn.Parameter(torch.full((1, continuous), math.log(initial_std)))
        if choices:
            self.logits = linear(size, choices, gain=0.1)

    def distribution(self, features: Tensor, mask: Tensor) -> ActionDistribution:
        actions = self.spec.actions
        continuous = None
        branches = []
        if actions.continuous:
            kind = SquashedGaussian if self.squash else Gaussian
            continuous = kind(self.mean(features), self._log_std(features))
        if actions.branches:
            branches = [Categorical(each) for each in masked_branches(self.logits(features), mask, actions)]
        return ActionDistribution(continuous, branches)

    def to_env_scale(self, continuous: Tensor) -> Tensor:
        return continuous if self.squash else continuous.clamp(-GAUSSIAN_RANGE, GAUSSIAN_RANGE) / GAUSSIAN_RANGE

    def to_model_scale(self, continuous: Tensor) -> Tensor:
        return continuous if self.squash else continuous * GAUSSIAN_RANGE

    def _log_std(self, features: Tensor) -> Tensor:
        if self._std_kind == "learned":
            return self.log_std
        if self._std_kind == "network":
            return self.std_head(features).clamp(-20, 2)
        change = self._final_std - self._initial_std if self._std_kind == "linear" else 0.0
        return (self.progress * change + self._initial_std).log().reshape(1, 1)
