"""Soft Actor-Critic (Haarnoja et al., 2018), with discrete branches after Christodoulou (2019)."""

import math
from typing import Any

import torch
from torch import Tensor, nn

from rltrain import (
    ActionDistribution,
    Batch,
    BehaviorConfig,
    BehaviorSpec,
    Loss,
    OffPolicyTrainer,
    Policy,
    QNetwork,
    StochasticPolicy,
    flat_actions,
)
from rltrain.algorithms.hyperparameters import SACSettings

# The target entropy of a discrete branch, as a share of a uniform choice's entropy. ML-Agents uses the same.
DISCRETE_ENTROPY_SHARE = 0.2
# The weight of smoothing for each action, as a multiple of the entropy coefficient, which follows the scale of Q.
SMOOTHING_WEIGHT = 5


class SAC(OffPolicyTrainer):
    """SAC with one entropy coefficient for the continuous actions, and one for each discrete branch.

    Q takes the continuous action as an input, and has an output for each discrete choice.
    """

    Settings = SACSettings
    compilable = True
    smooths_actions = True

    @classmethod
    def make_policy(cls, spec: BehaviorSpec, config: BehaviorConfig) -> Policy:
        return StochasticPolicy(spec, config.network_settings, squash=True, std="network")

    def build(self) -> None:
        actions = self.spec.actions
        self.critic = QNetwork(self.policy, len(self.signals), max(sum(actions.branches), 1), copies=2)
        self.target_critic = self.target_of(self.critic)
        targets = [-float(actions.continuous)] if actions.continuous else []
        targets += [DISCRETE_ENTROPY_SHARE * math.log(size) for size in actions.branches]
        self.target_entropy = torch.tensor(targets)  # [parts]: the continuous actions, then each discrete branch
        self.log_alpha = nn.Parameter(torch.full((len(targets),), math.log(self.settings.init_entcoef)))

    def loss(self, batch: Batch) -> Loss:
        alpha = self.log_alpha.detach().exp()

        with torch.no_grad():
            next_actions = self.policy(batch.bootstrap)
            next_continuous, next_entropy = self._sample(next_actions, batch)
            next_q = self._smaller_twin(self.target_critic(batch.bootstrap, next_continuous), next_actions)
            target = batch.rewards + batch.discount * self._soft_value(next_q, next_actions, next_entropy, alpha)

        features = self.critic.features(batch)
        q = self._chosen(self.critic.evaluate(features, batch.action.continuous), batch)  # [2, n, signals]
        errors = q - target
        q1_loss, q2_loss = (0.5 * batch.mean(each) for each in errors.square())

        actions = self.policy(batch)
        continuous, entropy = self._sample(actions, batch)
        value = self._soft_value(self.critic.judge(features, continuous), actions, entropy, alpha)
        policy_loss = -batch.mean(value)
        if self.policy.is_smooth:
            weight = SMOOTHING_WEIGHT * self.spec.actions.continuous * alpha[0]
            policy_loss = policy_loss + weight * self.policy.smoothing_loss(batch, actions)
        alpha_loss = batch.mean((self.log_alpha * (entropy.detach() - self.target_entropy)).sum(dim=1))

        stats: dict[str, Any] = {
            "Losses/Policy Loss": policy_loss,
            "Losses/Q1 Loss": q1_loss,
            "Losses/Q2 Loss": q2_loss,
            "Policy/Entropy": batch.mean(entropy.sum(dim=1)),
            "priority": errors.abs().mean(dim=(0, 2)),
        }
        stats |= zip(self.signals.tags("Policy/{} Value"), value.mean(dim=0), strict=True)
        if actions.continuous:
            stats["Policy/Continuous Entropy Coeff"] = alpha[0]
        if actions.branches:
            stats["Policy/Discrete Entropy Coeff"] = alpha[-len(actions.branches) :].mean()
        return q1_loss + q2_loss + policy_loss + alpha_loss, stats

    def _sample(self, actions: Any, batch: Batch) -> tuple[Tensor, Tensor]:
        """Returns a sampled continuous action, and the [n, parts] entropies.

        The entropy of the continuous actions is estimated from the sample. Each branch's entropy is exact.
        """
        continuous = batch.action.continuous  # this has width 0 if all actions are discrete
        entropies = []
        if actions.continuous:
            continuous, log_prob = actions.continuous.sample_with_log_prob()
            entropies.append(-log_prob.sum(dim=1))
        return continuous, torch.stack(entropies + [branch.entropy() for branch in actions.branches], dim=1)

    def _smaller_twin(self, q: Tensor, actions: ActionDistribution) -> Tensor:
        """Returns [n, signals, choices]: for each choice, the lower of the twins' values of a whole action with it.

        The other branches' choices are sampled. Only the mean over branches is trained, so single outputs
        drift apart between the twins, and the minimum of each would lie far below both.
        """
        if len(actions.branches) < 2:
            return q.amin(dim=0)
        branches = [q[..., columns] for columns in self.spec.actions.branch_slices]
        sampled = [
            outputs.gather(3, branch.sample()[:, None].expand(*q.shape[:3], 1))
            for outputs, branch in zip(branches, actions.branches, strict=True)
        ]
        total = sum(sampled[1:], sampled[0])  # [2, n, signals, 1]
        whole = [outputs + (total - own) for outputs, own in zip(branches, sampled, strict=True)]
        return torch.cat(whole, dim=3).amin(dim=0) / len(branches)

    def _soft_value(self, q: Tensor, actions: ActionDistribution, entropy: Tensor, alpha: Tensor) -> Tensor:
        """Returns [n, signals]: the expectation of [n, signals, choices] `q` plus entropy, averaged over branches."""
        bonus = entropy * alpha
        branches = len(actions.branches)
        if not branches:
            return q.squeeze(2) + bonus
        expected = (q * actions.probabilities()[:, None]).sum(dim=2) + bonus[:, -branches:].sum(dim=1, keepdim=True)
        return expected / branches + bonus[:, :-branches].sum(dim=1, keepdim=True)

    def _chosen(self, q: Tensor, batch: Batch) -> Tensor:
        """Returns the Q of the stored choices, averaged over branches."""
        actions = self.spec.actions
        if not actions.branches:
            return q.squeeze(3)
        one_hot = flat_actions(batch.action, actions)[:, actions.continuous :]  # [n, choices]
        return (q * one_hot[:, None]).sum(dim=3) / len(actions.branches)
