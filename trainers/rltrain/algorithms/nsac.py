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
    masked_branches,
    positive,
)
from rltrain.algorithms.base.averaging import AveragingTrainer
from rltrain.networks.shared_trunk import TrunkPolicy, TwinCritic

DISCRETE_ENTROPY_SHARE = 0.05  # of the entropy of a uniform choice among what is allowed
LOG_ALPHA_RANGE = (-12, 2)
BRANCH_WEIGHT = 0.1  # of a branch's loss, beside that of the continuous actions
PESSIMISM = 0.5  # how far a target lies from the twins' mean toward their minimum
WEIGHT_DECAY = 0.5
DECAYING_UPDATES = 15_000  # decay keeps the first few episodes from being learned by heart, and later only blurs
BOLD_UPDATES = 5000
LOWEST_RATE_SHARE = 0.15
SHORTEST_HORIZON = 10  # steps
REWARD_SCALE_RATE = 0.002
UPDATES_PER_POLICY_UPDATE = 2
EPISODES_BEFORE_POLICY = 5  # counted in steps, so that as many agents side by side never wait
MOST_STEPS_BEFORE_POLICY = 5000
AVERAGED_SHARE = 0.05  # of the updates so far, over which the shipped policy is averaged
MOST_AVERAGED_UPDATES = 1000
UPDATES_PER_AVERAGING = 8
UPDATES_PER_WHITENING = 64
WHITENING_ROWS = 1024


@attrs.frozen
class NSACSettings(OffPolicySettings):
    """The hyperparameters of `trainer_type: nsac`."""

    buffer_size: int = positive(200_000)
    buffer_init_steps: int = positive(256)
    learning_rate: float = positive(2e-3)
    tau: float = between(0, 1, 0.03)
    n_step: int = between(1, 1000, 4)
    init_entcoef: float = positive(0.02)
    critic_units: int = positive(128)
    demo_path: FilePath | None = None

    def __attrs_post_init__(self) -> None:
        super().__attrs_post_init__()
        if self.prioritized_replay:
            raise SettingError("prioritized_replay", "nsac samples evenly. Remove it, or use trainer_type: sac.")


class NSAC(AveragingTrainer, OffPolicyTrainer):
    """It wanders until it meets a reward to learn from.

    The critics train the trunk. Entropy is no part of their target, where it would pay for not finishing.
    """

    Settings = NSACSettings
    compilable = True
    replays_demos = True
    scales_rewards = True
    policy: TrunkPolicy

    @classmethod
    def make_policy(cls, spec: BehaviorSpec, config: BehaviorConfig) -> Policy:
        return TrunkPolicy(spec, config.network_settings)

    def build(self) -> None:
        settings = self.settings
        actions = self.spec.actions
        self.critic = TwinCritic(self.policy, len(self.signals), settings.critic_units, layers=2)
        self.target_critic = self.target_of(self.critic)
        parts = bool(actions.continuous) + len(actions.branches)  # each has its own entropy coefficient
        self.log_alpha = nn.Parameter(torch.full((parts,), math.log(settings.init_entcoef)))
        self.reward_mean_square = torch.zeros(())
        self.longest_episode = 0
        self.gradient_steps = 0  # the updates since it stopped wandering
        step = (settings.learning_rate, settings.max_grad_norm)
        self.optimizer = Adam([*self.critic.parameters(), *self.policy.body.parameters()], *step)
        self.policy_optimizer = Adam([*self.policy.head.parameters(), self.log_alpha], *step)
        self._decaying = [*self.critic.weights, *(each for each in self.policy.head.parameters() if each.dim() == 2)]

    def scheduled_learning_rate(self, start: float) -> float:
        """Bold while there is little to fit, and finer later, however long the run is."""
        share = (1 + self.gradient_steps / BOLD_UPDATES) ** -0.5
        return super().scheduled_learning_rate(start) * max(share, LOWEST_RATE_SHARE)

    def sample(self) -> Batch:
        """With rewards on a scale of 1. All signals share one divisor, which keeps their strengths in proportion."""
        batch = self._draw()
        self.longest_episode = max(self.longest_episode, int(self.buffer["age"][batch.rows].max()))
        rewards = self._look_ahead(batch, horizon=max(self.longest_episode / 2, SHORTEST_HORIZON))
        mean_square = batch.mean(rewards.sum(dim=1).square())
        self.reward_mean_square.lerp_(mean_square, max(1 / (self.gradient_steps + 1), REWARD_SCALE_RATE))
        batch["rewards"] = rewards / (self.reward_mean_square.sqrt() + 1e-12)
        return batch

    def learn(self, batch: Batch) -> Stats:
        if self.policy.is_wandering and not self._has_something_to_learn(batch):
            return {}
        self.policy.is_wandering.fill_(False)
        trunk = self.policy.body
        if trunk.whitening and self.gradient_steps % UPDATES_PER_WHITENING == 0:
            trunk.whitening.update(trunk.senses(self.buffer.sample(WHITENING_ROWS, self.rng).observations)[0])
        stats = self.optimizer.minimize(self.loss, batch)
        if self.gradient_steps % UPDATES_PER_POLICY_UPDATE == 0:
            rate = self.policy_optimizer.learning_rate = self.optimizer.learning_rate
            if self._has_seen_several_episodes():
                stats |= self.policy_optimizer.minimize(self.policy_loss, batch)
            self.log_alpha.data.clamp_(*LOG_ALPHA_RANGE)
            for weight in self._decaying if self.gradient_steps < DECAYING_UPDATES else ():
                weight.data.mul_(1 - UPDATES_PER_POLICY_UPDATE * rate * WEIGHT_DECAY)
        if self.gradient_steps % UPDATES_PER_AVERAGING == 0:
            window = min(AVERAGED_SHARE * self.gradient_steps, MOST_AVERAGED_UPDATES)
            self.average_policy(UPDATES_PER_AVERAGING / max(window, UPDATES_PER_AVERAGING))
        self.gradient_steps += 1
        return stats

    def loss(self, batch: Batch) -> Loss:
        with torch.no_grad():
            next_features = self.policy.body(batch.bootstrap)
            continuous, choices, _ = self._act(self.policy.distribution(next_features, batch.bootstrap.mask), batch)
            next_q = TwinCritic.q_of(self.target_critic(next_features, continuous), choices)  # [2, n, signals]
            target = batch.rewards + batch.discount * next_q.mean(dim=0).lerp(next_q.amin(dim=0), PESSIMISM)

        taken = flat_actions(batch.action, self.spec.actions)[:, self.spec.actions.continuous :]
        q = TwinCritic.q_of(self.critic(self.policy.body(batch), batch.action.continuous), taken)
        value_loss = batch.mean((q - target).square().transpose(0, 1))
        return value_loss, {"Losses/Value Loss": value_loss}

    def policy_loss(self, batch: Batch) -> Loss:
        """Continuous actions climb Q. Each branch imitates the softmax of its advantages, which never saturates."""
        spec = self.spec.actions
        alpha = self.log_alpha.detach().exp()
        with torch.no_grad():
            features = self.policy.body(batch)
        actions = self.policy.distribution(features, batch.mask)
        continuous, choices, entropy = self._act(actions, batch)
        outputs = self.critic(features, continuous)
        value = TwinCritic.q_of(outputs, choices.detach()).mean(dim=0)  # [n, signals]

        stats: dict[str, Any] = {"Policy/Entropy": batch.mean(entropy.sum(dim=1))}
        losses = []  # [n] for each part
        wanted_entropies = []
        if spec.continuous:
            losses.append(-value.sum(dim=1) - alpha[0] * entropy[:, 0])
            wanted_entropies.append(torch.full_like(entropy[:, 0], -spec.continuous))
            stats["Policy/Continuous Entropy Coeff"] = alpha[0]
        if spec.branches:
            advantages = masked_branches(outputs.detach()[..., 1:].mean(dim=0).sum(dim=1), batch.mask, spec)
            alphas = alpha[-len(spec.branches) :]
            for index, branch in enumerate(actions.branches):
                best = (advantages[index] / alphas[index]).softmax(dim=1)
                losses.append(-BRANCH_WEIGHT * (best * branch.log_probs).sum(dim=1))
                allowed = batch.mask[:, spec.branch_slices[index]].sum(dim=1).clamp(min=1)
                wanted_entropies.append(DISCRETE_ENTROPY_SHARE * allowed.log())
            stats["Policy/Discrete Entropy Coeff"] = alphas.mean()
        policy_loss = stats["Losses/Policy Loss"] = batch.mean(sum(losses[1:], losses[0]))
        alpha_loss = batch.mean(self.log_alpha * (entropy.detach() - torch.stack(wanted_entropies, dim=1)))
        values = value.mean(dim=0) * self.reward_mean_square.sqrt()
        stats |= zip(self.signals.tags("Policy/{} Value"), values, strict=True)
        return policy_loss + alpha_loss, stats

    def _has_something_to_learn(self, batch: Batch) -> bool:
        """Whether some steps pay differently from others, or an ending cuts off what they all pay."""
        rewards = self.signals.rewards(batch).sum(dim=1)
        return bool(self.demonstrations or (rewards != rewards[0]).any() or (rewards * batch.terminated).any())

    def _has_seen_several_episodes(self) -> bool:
        """A policy that is fitted to one long episode keeps the pose that it fell into, even on its back."""
        enough = min(EPISODES_BEFORE_POLICY * self.longest_episode, MOST_STEPS_BEFORE_POLICY)
        return bool(self.demonstrations) or self.steps >= enough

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

    def _look_ahead(self, batch: Batch, horizon: float) -> Tensor:
        """The [n, signals] discounted rewards of `n_step` steps. It sets the batch's `discount` and `bootstrap`."""
        steps = self.settings.n_step
        transitions, batch.related["bootstrap"] = self.buffer.following(batch, steps)
        exists = np.stack(transitions)[..., None] >= 0  # [steps, n, 1]
        rows = np.where(exists[..., 0], transitions, batch.rows).ravel()
        rewards = self.signals.rewards(Batch(self.buffer, rows)).view(steps, len(batch), -1)
        if self.signals.learn:
            self._reward_stats = self.signals.per_step_stats(rewards[0])
        factors = self._discounts(rows).clip(max=1 - 1 / horizon).reshape(rewards.shape)
        discounts = np.where(exists, factors, 1).cumprod(axis=0)
        batch["discount"] = discounts[-1]
        weights = torch.as_tensor(discounts[:-1] * exists[1:], device=self.device)
        return rewards[0] + (weights * rewards[1:]).sum(dim=0)
