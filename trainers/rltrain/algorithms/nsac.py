"""Normalized soft actor-critic: SAC that needs few steps, and one set of hyperparameters for every task.

Observations, rewards and the critics' layers are all normalized, after SimbaV2 (Lee et al., 2025) and RLPD
(Ball et al., 2023). The discount follows the episodes' length, after TD-MPC2 (Hansen et al., 2024).
"""

import math
from typing import Any

import attrs
import numpy as np
import torch
from torch import Tensor, nn

from rltrain import (
    ActionDistribution,
    Adam,
    Batch,
    BehaviorConfig,
    BehaviorSpec,
    FilePath,
    Loss,
    OffPolicySettings,
    OffPolicyTrainer,
    Policy,
    SettingError,
    Stats,
    between,
    flat_actions,
    positive,
)
from rltrain.experience.demo_replay import DemoReplayBuffer
from rltrain.experience.replay import ReplayBuffer
from rltrain.networks.shared_trunk import TrunkPolicy, TwinCritic

DISCRETE_ENTROPY_SHARE = 0.05  # of a uniform choice's entropy
SHORTEST_HORIZON = 10  # steps
REWARD_SCALE_RATE = 0.002
UPDATES_PER_POLICY_UPDATE = 2


@attrs.frozen
class NSACSettings(OffPolicySettings):
    """The hyperparameters of `trainer_type: nsac`."""

    buffer_size: int = positive(200_000)
    buffer_init_steps: int = positive(256)
    learning_rate: float = positive(1e-3)
    tau: float = between(0, 1, 0.02)
    n_step: int = between(1, 1000, 3)
    init_entcoef: float = positive(0.02)
    critic_units: int = positive(128)
    demo_path: FilePath | None = None

    def __attrs_post_init__(self) -> None:
        super().__attrs_post_init__()
        if self.prioritized_replay:
            raise SettingError("prioritized_replay", "nsac samples evenly. Remove it, or use trainer_type: sac.")


class NSAC(OffPolicyTrainer):
    """The critics train the trunk. Entropy is no part of their target, where it would pay for not finishing."""

    Settings = NSACSettings
    compilable = True
    policy: TrunkPolicy

    @classmethod
    def make_policy(cls, spec: BehaviorSpec, config: BehaviorConfig) -> Policy:
        return TrunkPolicy(spec, config.network_settings)

    def make_buffer(self) -> ReplayBuffer:
        if not self.demonstrations:
            return super().make_buffer()
        sizes = (self.settings.buffer_size, self.policy.body.memory_size, self.sequence_length)
        return DemoReplayBuffer(self.spec, *sizes, self.demonstrations.values())

    def build(self) -> None:
        settings = self.settings
        actions = self.spec.actions
        self.critic = TwinCritic(self.policy, len(self.signals), settings.critic_units, layers=2)
        self.target_critic = self.target_of(self.critic)
        targets = [-float(actions.continuous)] if actions.continuous else []
        targets += [DISCRETE_ENTROPY_SHARE * math.log(size) for size in actions.branches]
        self.target_entropy = torch.tensor(targets)  # [parts]: the continuous block, and each branch
        self.log_alpha = nn.Parameter(torch.full((len(targets),), math.log(settings.init_entcoef)))
        self.reward_mean_square = torch.zeros(())
        self.longest_episode = 0
        step = (settings.learning_rate, settings.max_grad_norm)
        self.optimizer = Adam([*self.critic.parameters(), *self.policy.body.parameters()], *step)
        self.policy_optimizer = Adam([*self.policy.head.parameters(), self.log_alpha], *step)

    @property
    def look_ahead_steps(self) -> int:
        return self.settings.n_step

    def sample(self) -> Batch:
        """With rewards on a scale of 1. All signals share one divisor, which keeps their strengths in proportion."""
        buffer = self.buffer
        draw = buffer.sample_with_demonstrations if isinstance(buffer, DemoReplayBuffer) else buffer.sample
        batch = draw(self.settings.batch_size, self.rng)
        self.longest_episode = max(self.longest_episode, int(buffer["age"][batch.rows].max()))
        gammas = self.signals.gammas.clip(max=1 - 1 / max(self.longest_episode / 2, SHORTEST_HORIZON))
        rewards = self._look_ahead(batch, self.look_ahead_steps, gammas)
        mean_square = batch.mean(rewards.sum(dim=1).square())
        self.reward_mean_square.lerp_(mean_square, max(1 / (self.updates + 1), REWARD_SCALE_RATE))
        batch["rewards"] = rewards / (self.reward_mean_square.sqrt() + 1e-12)
        return batch

    def learn(self, batch: Batch) -> Stats:
        stats = self.optimizer.minimize(self.loss, batch)
        if self.updates % UPDATES_PER_POLICY_UPDATE == 0:
            self.policy_optimizer.learning_rate = self.optimizer.learning_rate
            stats |= self.policy_optimizer.minimize(self.policy_loss, batch)
        return stats

    def loss(self, batch: Batch) -> Loss:
        with torch.no_grad():
            next_features = self.policy.body(batch.bootstrap)
            continuous, choices, _ = self._act(self.policy.distribution(next_features, batch.bootstrap.mask), batch)
            target = batch.rewards + batch.discount * self.target_critic(next_features, continuous, choices).amin(dim=0)

        taken = flat_actions(batch.action, self.spec.actions)[:, self.spec.actions.continuous :]
        q = self.critic(self.policy.body(batch), batch.action.continuous, taken)  # [2, n, signals]
        value_loss = batch.mean((q - target).square().transpose(0, 1))
        return value_loss, {"Losses/Value Loss": value_loss}

    def policy_loss(self, batch: Batch) -> Loss:
        alpha = self.log_alpha.detach().exp()
        with torch.no_grad():
            features = self.policy.body(batch)
        actions = self.policy.distribution(features, batch.mask)
        continuous, choices, entropy = self._act(actions, batch)
        value = self.critic(features, continuous, choices).mean(dim=0)  # [n, signals]
        policy_loss = -batch.mean(value.sum(dim=1) + (entropy * alpha).sum(dim=1))
        alpha_loss = batch.mean((self.log_alpha * (entropy.detach() - self.target_entropy)).sum(dim=1))

        stats: dict[str, Any] = {"Losses/Policy Loss": policy_loss, "Policy/Entropy": batch.mean(entropy.sum(dim=1))}
        stats |= zip(
            self.signals.tags("Policy/{} Value"), value.mean(dim=0) * self.reward_mean_square.sqrt(), strict=True
        )
        if actions.continuous:
            stats["Policy/Continuous Entropy Coeff"] = alpha[0]
        if actions.branches:
            stats["Policy/Discrete Entropy Coeff"] = alpha[-len(actions.branches) :].mean()
        return policy_loss + alpha_loss, stats

    def _act(self, actions: ActionDistribution, batch: Batch) -> tuple[Tensor, Tensor, Tensor]:
        """A sampled continuous action, the [n, choices] probabilities, and each part's entropy as [n, parts]."""
        continuous: Any = actions.continuous
        sample = batch.action.continuous  # of width 0, if there are only branches
        entropies = [branch.entropy() for branch in actions.branches]
        if continuous:
            sample, log_prob = continuous.sample_with_log_prob()
            entropies.insert(0, -log_prob.sum(dim=1))
        choices = torch.cat([branch.log_probs.exp() for branch in actions.branches] or [batch.mask], dim=1)
        return sample, choices, torch.stack(entropies, dim=1)

    def _look_ahead(self, batch: Batch, steps: int, gammas: np.ndarray) -> Tensor:
        """The [n, signals] discounted rewards of the next `steps`. It sets the batch's `discount` and `bootstrap`."""
        transitions, batch.related["bootstrap"] = self.buffer.following(batch, steps)
        exists = np.stack(transitions)[..., None] >= 0  # [steps, n, 1]
        rows = np.where(exists[..., 0], transitions, batch.rows).ravel()
        rewards = self.signals.rewards(Batch(self.buffer, rows)).view(steps, len(batch), -1)
        if self.signals.learn:
            self._reward_stats = self.signals.per_step_stats(rewards[0])
        factors = self._discounts(rows).clip(max=gammas).reshape(rewards.shape)
        discounts = np.where(exists, factors, 1).cumprod(axis=0)
        batch["discount"] = discounts[-1]
        weights = torch.as_tensor(discounts[:-1] * exists[1:], device=self.device)
        return rewards[0] + (weights * rewards[1:]).sum(dim=0)
