"""Normalized soft actor-critic: SAC that needs few steps, and one set of hyperparameters for every task.

Observations, values, features and weights are all kept at a fixed scale, after SimbaV2 (Lee et al., 2025) and
Normalize-and-Project (Lyle et al., 2024). The discount follows the episodes' length, after TD-MPC2 (Hansen et al.,
2024).
"""

import math
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from rltrain import (
    ActionDistribution,
    Adam,
    Batch,
    BehaviorConfig,
    BehaviorSpec,
    GroupReplayBuffer,
    Loss,
    OffPolicyTrainer,
    Policy,
    Stats,
    Status,
    TrunkPolicy,
    TwinCritic,
    flat_actions,
    masked_branches,
)
from rltrain.algorithms.hyperparameters import NSACSettings

# The target entropy of each continuous action: the entropy of a Gaussian with a standard deviation of 0.15.
CONTINUOUS_ENTROPY = math.log(0.15 * math.sqrt(2 * math.pi * math.e))
# The target entropy of a discrete branch, as a share of the entropy of a uniform choice among the allowed actions.
DISCRETE_ENTROPY_SHARE = 0.05
# With only discrete actions and sparse rewards, the target lies this far from the twins' mean to their minimum.
SPARSE_PESSIMISM = 0.4
LOG_ALPHA_RANGE = (-14, 2)
# The weight of smoothing for each action, as a multiple of the entropy coefficient, which follows the scale of Q.
SMOOTHING_WEIGHT = 5
BRANCH_WEIGHT = 0.1  # The weight of each discrete branch's policy loss. The continuous actions' loss has weight 1.
# The critics' unit is the reward that an output of 1 stands for. It is adjusted so that the largest target is about
# this many units.
LARGEST_VALUE = 4
SLOWEST_RESCALING = 0.03  # each rescaling moves the critics' unit at least this share of the way to its measured value
DECAY_UPDATES = 5000  # the learning rate is divided by sqrt(1 + updates / this)
LOWEST_RATE_SHARE = 0.1
SHORTEST_HORIZON = 10  # the lower limit of the discount's horizon, 1 / (1 - gamma), in steps
SHORT_TIME_LIMIT = 100  # in steps
# Policy updates start once the run has taken this many times the steps of the longest episode.
EPISODES_BEFORE_POLICY = 5
MOST_STEPS_BEFORE_POLICY = 5000
STEPS_BEFORE_NOVELTY = 5000  # after so many steps with the same reward, agents seek rare observations
AVERAGED_SHARE = 0.05  # the saved policy is a moving average of the weights over this share of the updates so far
MOST_AVERAGED_UPDATES = 1000
UPDATES_PER_POLICY_UPDATE = 2
UPDATES_PER_RESCALING = 8
UPDATES_PER_WHITENING = 64
WHITENING_ROWS = 1024
FEWEST_SELF_PLAY_ROWS = 20_000
UPDATES_PER_SURVEY = 64  # of the results in self-play
# In self-play, the weight of a lost game is 1 less this many times the share of games that run out of time.
LENIENCY = 4
LOWEST_LOSS_WEIGHT = 0.1
RETURN_SHARE = 0.1  # where results are rare, a target sums this share of the horizon on average
RARE_STEPS_PER_UPDATE = 32


class NSAC(OffPolicyTrainer):
    """Twin critics and a policy on one trunk, which the critics train.

    Until the rewards vary, agents act randomly, and later seek rare observations. The critics' target has no entropy
    bonus, which would reward an agent for not finishing. A group's Q is the mean of its members' Qs, after VDN (Sunehag
    et al., 2018).
    """

    Settings = NSACSettings
    Buffer = GroupReplayBuffer
    compilable = True
    smooths_actions = True
    scales_rewards = True
    learns_from_opponents = True
    goes_with_critic = ("reward_mean_square", "log_alpha")
    policy: TrunkPolicy
    buffer: GroupReplayBuffer

    @classmethod
    def make_policy(cls, spec: BehaviorSpec, config: BehaviorConfig) -> Policy:
        return TrunkPolicy(spec, config.network_settings)

    def build(self) -> None:
        settings = self.settings
        actions = self.spec.actions
        self.critic = TwinCritic(self.policy, len(self.signals), settings.critic_units, layers=2)
        self.target_critic = self.target_of(self.critic)
        # The continuous actions have one entropy coefficient, and each discrete branch has its own.
        parts = bool(actions.continuous) + len(actions.branches)
        self.log_alpha = nn.Parameter(torch.full((parts,), math.log(settings.init_entcoef)))
        self.reward_mean_square = torch.zeros(())  # the square of the critics' unit, in the game's rewards
        self.longest_episode = 0
        self.gradient_steps = 0  # the updates since the rewards first varied
        step = (settings.learning_rate, settings.max_grad_norm)
        self.optimizer = Adam([*self.critic.parameters(), *self.policy.body.parameters()], *step)
        self.policy_optimizer = Adam([*self.policy.head.parameters(), self.log_alpha], *step)
        self.buffer.recent_window = self.buffer.capacity
        self.buffer.add_demonstrations(self.demonstrations.values())
        self._has_time_limit = False
        self._has_rare_results = False  # true in self-play, if games are long, and only their last step has a reward
        self._loss_weight = 1.0
        self._largest_targets: list[Tensor] = []  # the largest Q target of each update since the last rescaling

    def scheduled_learning_rate(self, start: float) -> float:
        """Returns the learning rate, which decays with the square root of the updates, whatever `max_steps` is."""
        share = (1 + self.gradient_steps / DECAY_UPDATES) ** -0.5
        return super().scheduled_learning_rate(start) * max(share, LOWEST_RATE_SHARE)

    def sample(self) -> Batch:
        """Returns a batch with rewards in the critics' unit. All signals share it, so their strengths stay in ratio."""
        if (play := self.config.self_play) and self.updates % UPDATES_PER_SURVEY == 0:
            self._survey_games(pool_steps=play.window * play.save_steps)
        batch = super().sample()
        self.buffer.add_members(batch)
        self.buffer.add_members(batch.bootstrap)
        if not self.spec.actions.continuous:
            batch.bootstrap["pessimism"] = np.full((len(batch), 1), self._pessimism(batch), np.float32)
        largest = batch.rewards.sum(dim=1).abs().max() / LARGEST_VALUE
        # Raise the unit immediately, because one huge error would stall Adam for thousands of updates.
        if largest > self._unit:
            self._change_unit(largest)
        batch["rewards"] = batch.rewards / self._unit.clamp(min=1e-30)
        return batch

    def rewards_of(self, steps: Batch) -> Tensor:
        rewards = super().rewards_of(steps)
        if self._loss_weight < 1 and "extrinsic" in self.signals.names:
            index = self.signals.names.index("extrinsic")
            rewards[:, index] *= torch.where(steps.reward < 0, self._loss_weight, 1)
        return rewards

    def steps_per_target(self) -> int:
        """Returns `n_step`, or more in long games that pay only a result, or 1 in some games with a short time limit.

        Several steps carry a distant reward back sooner. But they include the exploration noise, which steers a
        continuous policy toward slow motions, and in a group hides one member's effect among the others'. Episodes that
        are short because the agent still falls do not count.
        """
        if self._has_rare_results and not (
            self.spec.actions.continuous or self.policy.body.recurrent or self.signals.learn
        ):
            mean = RETURN_SHARE * self._horizon
            return min(int(self.rng.geometric(1 / mean)), round(3 * mean))  # on average, this is a TD(lambda) return
        is_short = self._has_time_limit and self.longest_episode < SHORT_TIME_LIMIT and not self.policy.body.recurrent
        is_noisy = self.spec.actions.continuous or self.buffer.has_groups
        return 1 if is_short and is_noisy else super().steps_per_target()

    def paced_steps_per_update(self) -> float:
        """Where results are rare, new games teach more than further updates on the old ones."""
        return max(super().paced_steps_per_update(), RARE_STEPS_PER_UPDATE * self._has_rare_results)

    def discounts(self, rows: np.ndarray) -> np.ndarray:
        """Returns [n, signals] discounts for a horizon of half the longest episode, at most each signal's `gamma`."""
        self.longest_episode = max(self.longest_episode, int(self.buffer["age"][rows].max()))
        self._has_time_limit = self._has_time_limit or Status.TRUNCATED in self.buffer["status"][rows]
        return super().discounts(rows).clip(max=1 - 1 / max(self.longest_episode / 2, SHORTEST_HORIZON))

    def learn(self, batch: Batch) -> Stats:
        if self.policy.is_wandering:
            if self._has_something_to_learn(batch):
                self.policy.is_wandering.fill_(False)
                self.gradient_steps = 0
            elif self.steps >= STEPS_BEFORE_NOVELTY and self.policy.body.normalizer.moments:
                batch["rewards"] = (1 - batch.discount) * self._novelty(batch.bootstrap) / len(self.signals)
            else:
                return {}
        trunk = self.policy.body
        if trunk.whitening and self.gradient_steps % UPDATES_PER_WHITENING == 0:
            trunk.whitening.update(trunk.senses(self.buffer.sample(WHITENING_ROWS, self.rng).observations)[0])

        stats = self.optimizer.minimize(self.loss, batch)
        self._largest_targets.append(stats.pop("largest target"))
        members = batch.members
        # The policy update reuses the features and the first layer's output from the critics' update.
        encoded = Batch(self.buffer, members.rows, members.length, members.weights)
        encoded["features"], encoded["first layer"] = stats.pop("features"), stats.pop("first layer")
        if self.gradient_steps % UPDATES_PER_POLICY_UPDATE == 0 and self._has_seen_several_episodes():
            self.policy_optimizer.learning_rate = self.optimizer.learning_rate
            stats |= self.policy_optimizer.minimize(self.policy_loss, encoded)

        self.gradient_steps += 1
        if self.gradient_steps % UPDATES_PER_RESCALING == 0:
            self._rescale()
            window = min(AVERAGED_SHARE * self.gradient_steps, MOST_AVERAGED_UPDATES)
            self.policy.update_average(UPDATES_PER_RESCALING / max(window, UPDATES_PER_RESCALING))
        return stats

    def loss(self, batch: Batch) -> Loss:
        with torch.no_grad():
            target = batch.rewards + batch.discount * self._value(batch.bootstrap)

        action = batch.members.action
        features = self.policy.body.of_members(batch)
        first_layer = self.critic.first_layer(features, action.continuous)
        taken = flat_actions(action, self.spec.actions)[:, self.spec.actions.continuous :]
        q = batch.mean_of_members(TwinCritic.q_of(self.critic.later_layers(first_layer), taken))  # [2, n, signals]
        value_loss = batch.mean((q - target).square().transpose(0, 1))
        reused = {"features": features, "first layer": first_layer, "largest target": target.sum(dim=1).abs().max()}
        return value_loss, {"Losses/Value Loss": value_loss} | reused

    def policy_loss(self, batch: Batch) -> Loss:
        """Continuous actions follow the gradient of Q. Each branch is distilled from its advantages."""
        spec = self.spec.actions
        alpha = self.log_alpha.detach().exp()
        actions = self.policy.distribution(batch["features"], batch.mask)
        continuous, entropy = self._sample_with_entropy(actions, batch)
        first_layer = self.critic.with_action_moved(batch["first layer"], continuous - batch.action.continuous)
        outputs = self.critic.later_layers(first_layer)
        value = torch.minimum(*TwinCritic.q_of(outputs, actions.probabilities().detach()))  # [n, signals]

        stats: dict[str, Any] = {"Policy/Entropy": batch.mean(entropy.sum(dim=1))}
        losses = []  # [n] for each part
        wanted_entropies = []
        if spec.continuous:
            losses.append(-value.sum(dim=1) - alpha[0] * entropy[:, 0])
            wanted_entropies.append(torch.full_like(entropy[:, 0], spec.continuous * CONTINUOUS_ENTROPY))
            stats["Policy/Continuous Entropy Coeff"] = alpha[0]
        if spec.branches:
            # [n, choices] for each branch: the twins' mean, summed over signals
            advantages = masked_branches(outputs.detach()[..., 1:].mean(dim=0).sum(dim=1), batch.mask, spec)
            alphas = alpha[-len(spec.branches) :]
            temperature = self.policy.distillation_temperature
            for index, branch in enumerate(actions.branches):
                teacher = (advantages[index] / (alphas[index] * temperature)).softmax(dim=1)
                student = (branch.logits / temperature).log_softmax(dim=1)
                losses.append(-BRANCH_WEIGHT * (teacher * student).sum(dim=1))
                allowed = batch.mask[:, spec.branch_slices[index]].sum(dim=1).clamp(min=1)
                wanted_entropies.append(DISCRETE_ENTROPY_SHARE * allowed.log())
            stats["Policy/Discrete Entropy Coeff"] = alphas.mean()
        policy_loss = stats["Losses/Policy Loss"] = batch.mean(sum(losses[1:], losses[0]))
        if self.policy.is_smooth:
            weight = SMOOTHING_WEIGHT * spec.continuous * alpha[0]
            policy_loss = policy_loss + weight * self.policy.smoothing_loss(batch, actions)
        alpha_loss = batch.mean(self.log_alpha * (entropy.detach() - torch.stack(wanted_entropies, dim=1)))
        values = value.mean(dim=0) * self._unit
        stats |= zip(self.signals.tags("Policy/{} Value"), values, strict=True)
        return policy_loss + alpha_loss, stats

    def _value(self, batch: Batch) -> Tensor:
        """Returns [n, signals]: the target Q of a sampled continuous action, averaged over the policy's choices."""
        features = self.policy.body.of_members(batch)
        actions = self.policy.distribution(features, batch.members.mask)
        outputs = self.target_critic(features, actions.continuous.sample() if actions.continuous else features[:, :0])
        q = batch.mean_of_members(TwinCritic.q_of(outputs, actions.probabilities()))  # [2, n, signals]
        lower = torch.minimum(*q)
        return lower if actions.continuous else q.mean(dim=0).lerp(lower, batch["pessimism"])

    def _pessimism(self, batch: Batch) -> float:
        """Returns how far the target for discrete actions leans from the twins' mean to the lower twin, from 0 to 1.

        The lower twin keeps agents from putting off the end of an episode. But it erases the small values far from a
        sparse reward, so the target leans less where most steps have the same reward.
        """
        rewards = self.buffer["reward"][batch.rows]
        return SPARSE_PESSIMISM + (1 - SPARSE_PESSIMISM) * float(np.mean(rewards != np.median(rewards)))

    def _survey_games(self, pool_steps: int) -> None:
        """Adapts replay and the weight of a lost game to the recent games. The opponents' pool spans `pool_steps`.

        A beginner who touches the ball scores as often for the other team as for its own. If a loss costs more than a
        win pays, both teams then learn to wait for the time limit, and get no more results to learn from. So losses
        count less while games run out of time. That needs a behavior on both teams, which wins as often as it loses.
        For one that only defends, the time limit is the goal.
        """
        recent = max(pool_steps, FEWEST_SELF_PLAY_ROWS)
        rows = self.buffer.newest_rows(recent)
        rewards, status = self.buffer["reward"][rows], self.buffer["status"][rows]
        is_long = RETURN_SHARE * self._horizon > self.settings.n_step
        self._has_rare_results = is_long and not rewards[status != Status.TERMINATED].any()
        # Older steps were played against opponents that have left the pool. Rare results are worth keeping even so.
        self.buffer.recent_window = self.buffer.capacity if self._has_rare_results else recent
        self._loss_weight = 1.0
        wins, losses = np.count_nonzero(rewards > 0), np.count_nonzero(rewards < 0)
        if self._has_rare_results and math.isclose(wins, losses, rel_tol=0.2):
            timed_out = int(np.sum(status == Status.TRUNCATED)) / max(int(np.count_nonzero(status)), 1)
            self._loss_weight = max(1 - LENIENCY * timed_out, LOWEST_LOSS_WEIGHT)

    @property
    def _horizon(self) -> float:
        """About how many steps ahead the discounts look."""
        return 1 / max(1 - float(self.signals.gammas.max()), 2 / max(self.longest_episode, 1))

    @torch.no_grad()
    def _rescale(self) -> None:
        """Restores the scale of the weights and of the values. Neither changes what the networks compute.

        Weights before a layer normalization otherwise grow, which lowers their effective learning rate until learning
        stalls. The critics' unit follows the largest target.
        """
        for weight, bias in (*self.critic.normalized_layers(), *self.policy.normalized_layers()):
            # `length` is the root mean square, over the layer's units, of the norm of a unit's weights.
            length = weight.square().sum(dim=-2, keepdim=True).mean(dim=-1, keepdim=True).sqrt()
            weight.div_(length)
            bias.div_(length)

        measured = torch.stack(self._largest_targets).max() / LARGEST_VALUE
        self._largest_targets.clear()
        rate = max(UPDATES_PER_RESCALING / (self.gradient_steps + UPDATES_PER_RESCALING), SLOWEST_RESCALING)
        growth = (1 + rate * (measured.square() - 1)).sqrt()
        if self._unit > 0 and growth.isfinite() and not self.policy.is_wandering:
            self._change_unit(self._unit * growth)
        self.log_alpha.clamp_(*LOG_ALPHA_RANGE)

    @property
    def _unit(self) -> Tensor:
        """The reward that a critic's output of 1 stands for. It is 0 until the first reward."""
        return self.reward_mean_square.sqrt()

    @torch.no_grad()
    def _change_unit(self, unit: Tensor) -> None:
        """Sets the unit, and rescales the critics' last layers to keep their values (PopArt, van Hasselt et al., 2016).

        The entropy coefficients are rescaled too, by 10 at most. A larger jump is the first real reward after a tiny
        time penalty, and agents should go on exploring after it.
        """
        if self._unit > 0:
            growth = unit / self._unit
            for critic in (self.critic, self.target_critic):
                critic.weights[-1].div_(growth)
                critic.biases[-1].div_(growth)
            self.log_alpha.sub_(growth.clamp(max=10).log())
        self.reward_mean_square.copy_(unit.square())

    def _has_something_to_learn(self, batch: Batch) -> bool:
        """Whether the rewards differ between steps, or are constant but stop when an episode ends."""
        rewards = self.signals.rewards(batch).sum(dim=1)
        return bool(self.demonstrations or (rewards != rewards[0]).any() or (rewards * batch.terminated).any())

    @torch.no_grad()
    def _novelty(self, batch: Batch) -> Tensor:
        """Returns [n, 1]: the mean square of the standardized vector inputs. It is large for rare inputs."""
        normalizer = self.policy.body.normalizer
        inputs = normalizer(batch.observations)
        return torch.cat([inputs[int(key)] for key in normalizer.moments], dim=1).square().mean(dim=1, keepdim=True)

    def _has_seen_several_episodes(self) -> bool:
        """Whether policy updates may start. A policy that is fitted to one episode gets stuck in its first pose."""
        enough = min(EPISODES_BEFORE_POLICY * self.longest_episode, MOST_STEPS_BEFORE_POLICY)
        return bool(self.demonstrations) or self.steps >= enough

    def _sample_with_entropy(self, actions: ActionDistribution, batch: Batch) -> tuple[Tensor, Tensor]:
        """Returns a sampled continuous action, and the [n, parts] entropies."""
        continuous: Any = actions.continuous
        sample = batch.action.continuous  # this has width 0 if all actions are discrete
        entropies = [branch.entropy() for branch in actions.branches]
        if continuous:
            sample, log_prob = continuous.sample_with_log_prob()
            entropies.insert(0, -log_prob.sum(dim=1))
        return sample, torch.stack(entropies, dim=1)
