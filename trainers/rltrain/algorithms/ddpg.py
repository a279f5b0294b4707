"""Deep Deterministic Policy Gradient (Lillicrap et al., 2015). Three options make it TD3 (Fujimoto et al., 2018)."""

import torch
from torch import Tensor

from rltrain import (
    Actions,
    Adam,
    Batch,
    BehaviorConfig,
    BehaviorSpec,
    Deterministic,
    Loss,
    OffPolicyTrainer,
    Policy,
    QNetwork,
    Stats,
    linear,
)
from rltrain.algorithms.hyperparameters import DDPGSettings


class DeterministicPolicy(Policy):
    """A policy with one action in [-1, 1] for each observation. In training, noise is added to it."""

    compilable = True

    def __init__(self, spec: BehaviorSpec, config: BehaviorConfig) -> None:
        super().__init__(spec, config.network_settings)
        self.head = linear(self.body.size, spec.actions.continuous, gain=0.1)
        self.exploration_size = spec.actions.continuous
        self._noise = config.hyperparameters
        self._warm_up = self._noise.buffer_init_steps / max(config.planned_steps, 1)

    def distribution(self, features: Tensor, mask: Tensor) -> Deterministic:
        return Deterministic(self.head(features).tanh())

    def explore(self, action: Actions[Tensor], mask: Tensor, state: Tensor) -> Actions[Tensor]:
        settings = self._noise
        std = settings.noise_std + min(settings.final_noise_std - settings.noise_std, 0) * self.progress
        state.mul_(1 - settings.noise_theta if settings.noise == "ornstein_uhlenbeck" else 0)
        state.add_(std * torch.randn_like(state)).mul_(self.progress >= self._warm_up)
        noisy = (action.continuous + state).clamp(-1, 1)
        uniform = 2 * torch.rand_like(state) - 1
        return action._replace(continuous=torch.where(self.progress < self._warm_up, uniform, noisy))


class DDPG(OffPolicyTrainer):
    """The critic learns from bootstrapped targets, and the policy maximizes it. Each has its own optimizer."""

    Settings = DDPGSettings
    compilable = True
    action_kinds = ("continuous",)

    @classmethod
    def make_policy(cls, spec: BehaviorSpec, config: BehaviorConfig) -> Policy:
        return DeterministicPolicy(spec, config)

    def build(self, outputs: int = 1) -> None:
        settings = self.settings
        self.critic = QNetwork(self.policy, len(self.signals), outputs, copies=1 + settings.twin_critics)
        self.target_critic = self.target_of(self.critic)
        self.target_policy = self.target_of(self.policy)
        self.optimizer = Adam(self.policy.parameters(), settings.learning_rate, settings.max_grad_norm)
        self.critic_optimizer = Adam(self.critic.parameters(), settings.critic_learning_rate, settings.max_grad_norm)

    def learn(self, batch: Batch) -> Stats:
        self.critic_optimizer.learning_rate = self.scheduled_learning_rate(self.settings.critic_learning_rate)
        stats = self.critic_optimizer.minimize(self.critic_loss, batch)
        if self._is_policy_due:
            stats |= self.optimizer.minimize(self.loss, batch)
        return stats

    def critic_loss(self, batch: Batch) -> Loss:
        target = batch.rewards + batch.discount * self.next_outputs(batch).amin(dim=0)[..., 0]
        errors = self.critic(batch, batch.action.continuous)[..., 0] - target  # [copies, n, signals]
        loss = batch.mean(errors.square().sum(dim=0))
        return loss, {"Losses/Value Loss": loss, "priority": errors.abs().mean(dim=(0, 2))}

    def loss(self, batch: Batch) -> Loss:
        with torch.no_grad():
            features = self.critic.features(batch)
        value = self.expected(self.critic.judge(features, self.policy(batch).mode().continuous))  # [n, signals]
        loss = -batch.mean(value)
        values = dict(zip(self.signals.tags("Policy/{} Value"), value.mean(dim=0), strict=True))
        return loss, {"Losses/Policy Loss": loss, **values}

    def expected(self, outputs: Tensor) -> Tensor:
        """Returns the Q value from the last axis of the critic's outputs."""
        return outputs[..., 0]

    @torch.no_grad()
    def next_outputs(self, batch: Batch) -> Tensor:
        """Returns the target critic's [copies, n, signals, outputs], for the target policy's action."""
        action = self.target_policy(batch.bootstrap).mode().continuous
        clip = self.settings.target_noise_clip
        if self.settings.target_noise:
            noise = (self.settings.target_noise * torch.randn_like(action)).clamp(-clip, clip)
            action = (action + noise).clamp(-1, 1)
        return self.target_critic(batch.bootstrap, action)

    @property
    def _is_policy_due(self) -> bool:
        return self.updates % self.settings.policy_delay == 0

    def _move_target_networks(self) -> None:
        """As in TD3, the target networks move only when the policy is updated."""
        if self._is_policy_due:
            super()._move_target_networks()
