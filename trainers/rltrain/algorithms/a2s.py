"""Advantage Actor Suggestor: the policy suggests several actions, and a Q network picks the one to take."""

import copy
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from rltrain import (
    MLP,
    ActionDistribution,
    Actions,
    Batch,
    BehaviorConfig,
    BehaviorSpec,
    Deterministic,
    Loss,
    OnPolicyTrainer,
    Policy,
    Stats,
    Steps,
    StochasticPolicy,
    flat_actions,
    linear,
)
from rltrain.algorithms.hyperparameters import A2SSettings


class Pick(ActionDistribution):
    """The distribution of the suggestions, except that `sample` and `mode` return the one with the highest Q."""

    def __init__(self, suggestions: ActionDistribution, policy: "SuggestingPolicy", features: Tensor) -> None:
        super().__init__(suggestions.continuous, suggestions.branches)
        self._suggestions = suggestions
        self._policy = policy
        self._features = features

    def sample(self) -> Actions[Tensor]:
        return self._best([self._suggestions.sample() for _ in range(self._policy.suggestions)])

    def mode(self) -> Actions[Tensor]:
        """Returns the action with the highest Q, among fixed candidates that are spread evenly around the mean."""
        likeliest = self._suggestions.mode()
        count = self._policy.suggestions
        if not self.continuous or count == 1:
            return likeliest
        std = self.continuous.log_std.exp()
        offsets = np.linspace(-1, 1, count).tolist()
        return self._best([likeliest._replace(continuous=likeliest.continuous + std * each) for each in offsets])

    def _best(self, candidates: list[Actions[Tensor]]) -> Actions[Tensor]:
        """Returns the candidate with the highest Q. It uses arithmetic, not indexing, so that Unity can run it."""
        best, *others = candidates
        continuous = best.continuous
        discrete = best.discrete.float()
        top = self._policy.q(self._features, best).mean(dim=1, keepdim=True)
        for other in others:
            score = self._policy.q(self._features, other).mean(dim=1, keepdim=True)
            is_better = (score > top).float()
            top = torch.max(top, score)
            continuous = continuous + is_better * (other.continuous - continuous)
            discrete = discrete + is_better * (other.discrete.float() - discrete)
        return Actions(continuous, discrete.long())


class SuggestingPolicy(StochasticPolicy):
    """A stochastic policy, with the Q head that picks among its samples."""

    compilable = True

    def __init__(self, spec: BehaviorSpec, config: BehaviorConfig) -> None:
        settings = config.hyperparameters
        network = config.network_settings
        super().__init__(spec, network, False, settings.action_std, settings.initial_std, settings.final_std)
        self.suggestions = settings.number_of_suggestions
        self._random_share = settings.random_share
        inputs = self.body.size + spec.actions.flat_size
        hidden = MLP(inputs, network.widths, activation=network.activation)
        self.q_network = nn.Sequential(hidden, linear(network.widths[-1], len(config.reward_signals)))

    def distribution(self, features: Tensor, mask: Tensor) -> Pick:
        return Pick(super().distribution(features, mask), self, features)

    def explore(self, action: Actions[Tensor], mask: Tensor, state: Tensor) -> Actions[Tensor]:
        """Replaces some actions by random ones, so that Q also learns about actions that it would not pick."""
        is_random = torch.rand(len(mask), 1, device=mask.device) < self._random_share * (1 - self.progress)
        random = Deterministic.at_random(mask, self.spec.actions).mode()
        random = random._replace(continuous=self.to_model_scale(random.continuous))
        return Actions(*(torch.where(is_random, *pair) for pair in zip(random, action, strict=True)))

    def q(self, features: Tensor, action: Actions[Tensor]) -> Tensor:
        """Returns the action's [n, signals] advantage, which is Q minus the state's value."""
        action = action._replace(continuous=self.to_env_scale(action.continuous))
        return self.q_network(torch.cat([features, flat_actions(action, self.spec.actions)], dim=1))


class A2S(OnPolicyTrainer):
    """Trains the policy, Q and V together, and restores the best networks if the return collapses."""

    Settings = A2SSettings
    compilable = True
    policy: SuggestingPolicy

    @classmethod
    def make_policy(cls, spec: BehaviorSpec, config: BehaviorConfig) -> Policy:
        return SuggestingPolicy(spec, config)

    def build(self) -> None:
        self.best = copy.deepcopy(self._networks()).requires_grad_(False)
        self.best_score = -np.inf
        self.best_error = 0.0
        self.rate_factor = 1.0
        self._returns: list[float] = []
        # The agents whose current episode began in the current curriculum lesson. None while in the first lesson.
        self._in_this_lesson: set[int] | None = None
        self._endings_count = True  # false if an episode that has just ended began in an earlier lesson

    def loss(self, batch: Batch) -> Loss:
        features = self.policy.body(batch)
        actions = self.policy.distribution(features, batch.mask)
        values = self.critic(batch)
        q = values.detach() + self.policy.q(features.detach(), batch.action)
        q_loss = batch.mean((q - batch.returns).square())
        value_loss = batch.mean((values - batch.returns).square())

        # The policy imitates the picked action as the env got it, clamped. Imitating the unclamped action would push
        # the policy's mean out of range permanently.
        pick = batch.action._replace(continuous=self.policy.to_model_scale(batch.env_action.continuous))
        suggestion_loss = -batch.mean(actions.log_prob(pick))
        ratio = (actions.log_prob(batch.action) - batch.log_prob).exp()
        epsilon = self.settings.epsilon
        clipped = ratio.clamp(1 - epsilon, 1 + epsilon)
        policy_loss = -batch.mean(torch.min(ratio * batch.advantage, clipped * batch.advantage))
        entropy = batch.mean(actions.entropy())
        actor_loss = policy_loss + self.settings.suggestion_weight * suggestion_loss - self.settings.beta * entropy
        return actor_loss + 0.5 * (q_loss + value_loss), {
            "Losses/Policy Loss": policy_loss,
            "Losses/Suggestion Loss": suggestion_loss,
            "Losses/Q Loss": q_loss,
            "Losses/Value Loss": value_loss,
            "Policy/Entropy": entropy,
        }

    def scheduled_learning_rate(self, start: float) -> float:
        return self.rate_factor * super().scheduled_learning_rate(start)

    def observe(self, steps: Steps, decisions: Any) -> None:
        super().observe(steps, decisions)
        if self._in_this_lesson is not None:
            ended = set(steps.agent[: steps.endings].tolist())
            self._endings_count = ended <= self._in_this_lesson
            self._in_this_lesson |= ended

    def on_episodes(self, returns: np.ndarray) -> None:
        """Collects returns, except in self-play, where a lower return may only mean a stronger opponent."""
        if self._endings_count and not self.config.self_play:
            self._returns += returns.tolist()

    def on_new_lesson(self) -> None:
        self.best_score = -np.inf
        self.best_error = 0.0
        self._returns = []
        self._in_this_lesson = set()

    def update(self) -> dict[str, float]:
        """Restores the best networks if the recent returns have collapsed. Otherwise it runs a normal update."""
        if len(self._returns) < self.settings.restore_episodes:
            return super().update()
        returns = np.array(self._returns)
        self._returns = []
        score = float(returns.mean())
        error = float(returns.std() / np.sqrt(len(returns)))
        if score >= self.best_score:
            self.best_score = score
            self.best_error = error
            self.best.load_state_dict(self._networks().state_dict())
        elif self.best_score - score > self.settings.restore_threshold * np.hypot(error, self.best_error):
            return self._restore(score)
        return super().update()

    def _restore(self, score: float) -> Stats:
        self._networks().load_state_dict(self.best.state_dict())
        self.advance(0)
        self.rate_factor *= self.settings.restore_rate_factor
        self.best_score = (self.best_score + score) / 2  # lowered, as the best score may have been luck
        self.buffer.clear()  # the buffer's steps came from the discarded policy
        self.updates += 1
        return {"Policy/Restored Rate Factor": self.rate_factor}

    def _networks(self) -> Any:
        return nn.ModuleList([self.policy, self.critic])
