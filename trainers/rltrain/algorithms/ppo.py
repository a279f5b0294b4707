"""Proximal Policy Optimization (Schulman et al., 2017), with ML-Agents' meanings for its settings."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from rltrain import (
    Batch,
    Loss,
    OnPolicyTrainer,
    Stats,
    kl_estimate,
)
from rltrain.algorithms.hyperparameters import PPOSettings

FINAL_EPSILON = 0.1
FINAL_BETA = 1e-5
SMOOTHING_WEIGHT = 0.3  # It suits any scale of rewards, because the advantages are standardized.


class PPO(OnPolicyTrainer):
    """Runs several epochs on each buffer. Clipping or a KL penalty keeps the policy near the one that acted."""

    Settings = PPOSettings
    compilable = True
    smooths_actions = True

    def build(self) -> None:
        self.kl_coefficient = torch.tensor(1.0)

    def loss(self, batch: Batch) -> Loss:
        actor_loss, stats = self.actor_loss(batch)
        value_loss = batch.mean((self.critic(batch) - batch.returns).square())  # unclipped, as in ML-Agents
        return actor_loss + 0.5 * value_loss, stats | {"Losses/Value Loss": value_loss}

    def actor_loss(self, batch: Batch) -> Loss:
        settings = self.settings
        beta = self.scheduled(settings.beta, FINAL_BETA, settings.beta_schedule)
        actions = self.policy(batch)
        log_ratio = actions.log_prob(batch.action) - batch.log_prob  # [n, actions]: each action has its own ratio
        policy_loss = -batch.mean(self.objective(log_ratio, batch.advantage))
        entropy = batch.mean(actions.entropy())
        total = policy_loss - beta * entropy
        if self.policy.is_smooth:
            total = total + SMOOTHING_WEIGHT * self.policy.smoothing_loss(batch, actions)
        return total, {
            "Losses/Policy Loss": policy_loss.abs(),
            "Policy/Entropy": entropy,
            "Policy/Beta": beta,
        }

    def objective(self, log_ratio: Tensor, advantage: Tensor) -> Tensor:
        ratio = log_ratio.exp()
        if self.settings.objective == "kl_penalty":
            return (ratio * advantage).sum(dim=1) - self.kl_coefficient * kl_estimate(log_ratio)
        # PPO's clipped objective, min(ratio * A, clip(ratio) * A), rewritten so that its backward pass is faster.
        side = advantage.sign()
        limit = 1 + self.epsilon * side
        return torch.where((ratio.detach() - limit) * side > 0, limit, ratio) * advantage

    @property
    def epsilon(self) -> Any:
        return self.scheduled(self.settings.epsilon, FINAL_EPSILON, self.settings.epsilon_schedule)

    def after_epochs(self, rows: np.ndarray) -> Stats:
        if self.settings.objective == "clip":
            return {"Policy/Epsilon": self.epsilon, **self._drift(rows)}
        kl = self.kl_from_actor(rows)
        target = self.settings.desired_kl
        factor = 2.0 if kl > target * 1.5 else 0.5 if kl < target / 1.5 else 1.0
        self.kl_coefficient.mul_(factor).clamp_(1e-4, 1e4)
        return {"Policy/KL": kl, "Policy/KL Coefficient": self.kl_coefficient}

    @torch.no_grad()
    def _drift(self, rows: np.ndarray) -> Stats:
        """Returns the KL divergence and the clip fraction after the update, from one batch of evenly spaced rows."""
        grid, real = self.buffer.sequences(rows, self.config.network_settings.sequence_length)
        spread = slice(None, None, max(1, grid.size // self.settings.batch_size))
        batch = self.buffer.batch(grid[spread], None if real is None else real[spread])
        log_ratio = self._measured_log_ratio(batch)
        is_clipped = (log_ratio.exp() - 1).abs() > self.epsilon
        return {"Policy/KL": batch.mean(kl_estimate(log_ratio)), "Policy/Clip Fraction": batch.mean(is_clipped.float())}
