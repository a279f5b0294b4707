"""The off-policy cycle: store steps in a replay buffer, and take gradient steps at a fixed ratio to them."""

from __future__ import annotations

from typing import Any, ClassVar

import numpy as np
import torch
from torch import Tensor

from rltrain.algorithms.base.trainer import Trainer, averaged
from rltrain.algorithms.hyperparameters import OffPolicySettings
from rltrain.experience.batch import Batch
from rltrain.experience.priorities import PRIORITY
from rltrain.experience.replay import ReplayBuffer
from rltrain.networks.critics import Network, frozen_copy
from rltrain.optim.optimizer import Stats

# A run that resumes with an empty replay buffer waits until the buffer holds this fraction of all its steps so far, or
# `LONGEST_REFILL` steps. Trained on only a few steps, the critic would forget the rest, and the policy would collapse.
REFILL_SHARE = 1 / 3
LONGEST_REFILL = 25_000
UPDATE_COUNTERS = ("_learned_until", "_signal_updates_due")  # copied between the ranks under torchrun


class OffPolicyTrainer(Trainer):
    """The base class of algorithms that learn from replay, with a gradient step for every `steps_per_update` steps.

    The Q-learning target of a batch is `batch.rewards + batch.discount * value(batch.bootstrap)`.
    """

    Settings: ClassVar[Any] = OffPolicySettings
    Buffer: ClassVar[type[ReplayBuffer]] = ReplayBuffer
    # If true, the scene checks do not warn about very large or very small rewards.
    scales_rewards: ClassVar[bool] = False
    smooths_actions: ClassVar[bool] = False  # if true, its loss includes `policy.smoothing_loss`
    # If true, replay also gets the opponents' steps in self-play, where one behavior plays on both teams.
    learns_from_opponents: ClassVar[bool] = False
    goes_with_critic: ClassVar[tuple[str, ...]] = ()  # the attributes that `--initialize-from` copies with the critics
    buffer: ReplayBuffer

    def _prepare(self) -> None:
        self._sources: list[Tensor] = []
        self._targets: list[Tensor] = []
        self._learned_until: float | None = None  # the step count up to which all required updates are done
        self._extra_until = 0.0  # the step count up to which all optional extra updates are done
        self._is_paced = self._has_spare_time = False
        self._signal_updates_due = 0.0
        self._reward_stats: Stats = {}  # the mean rewards of the last sampled batch
        settings = self.settings
        sizes = settings.buffer_size, self.policy.body.memory_size, self.config.network_settings.sequence_length
        self.buffer = self.Buffer(self.spec, *sizes, settings.priority_alpha if settings.prioritized_replay else 0)

    def target_of(self, network: Network) -> Network:
        """Returns a target network: a copy that moves `tau` of the way toward `network` after each gradient step."""
        target = frozen_copy(network)
        self._sources += network.parameters()
        self._targets += target.parameters()
        return target

    def pace(self, has_spare_time: bool) -> None:
        """Makes each later `update` take only one gradient step, so that the caller can fit updates between frames.

        With `has_spare_time`, extra updates are due, up to `max_updates_per_step`.
        """
        self._is_paced = True
        self._has_spare_time = has_spare_time

    def is_ready(self) -> bool:
        settings = self.settings
        if not self.buffer.starts:
            return False
        if self._learned_until is None:
            return self._has_enough_replay()
        has_extra = self._has_spare_time and (self.steps - self._extra_until) * settings.max_updates_per_step >= 1
        return has_extra or self.steps - self._learned_until >= self._ratio

    def update(self) -> dict[str, float]:
        """Takes the gradient steps that are due, and returns their mean stats."""
        stats = []
        self.optimizer.learning_rate = self.scheduled_learning_rate(self.settings.learning_rate)
        for _ in range(self._count_off_gradient_steps()):
            stats += self._gradient_step()
            self.updates += 1
        return averaged([*stats, {"Policy/Learning Rate": self.optimizer.learning_rate}])

    def sample(self) -> Batch:
        """Samples a batch from replay, with n-step `rewards`, `discount` and `bootstrap`. Rewards are computed anew."""
        settings, n_step = self.settings, self.steps_per_target()
        correction = settings.priority_beta + (1 - settings.priority_beta) * self.progress
        batch = self.buffer.sample(settings.batch_size, self.rng, correction, with_demos=True)
        transitions, batch.related["bootstrap"] = self.buffer.following(batch, n_step)
        exists = np.stack(transitions)[..., None] >= 0  # [n_step, n, 1]
        rows = np.where(exists[..., 0], transitions, batch.rows).ravel()
        steps = Batch(self.buffer, rows) if n_step > 1 else batch
        rewards = self.rewards_of(steps).view(n_step, len(batch), -1)
        if self.signals.learn:
            self._reward_stats = self.signals.per_step_stats(rewards[0])
        discounts = np.where(exists, self.discounts(rows).reshape(rewards.shape), 1).cumprod(axis=0)
        weights = torch.as_tensor(discounts[:-1] * exists[1:], device=self.device)
        batch["rewards"] = rewards[0] + (weights * rewards[1:]).sum(dim=0) if len(weights) else rewards[0]
        batch["discount"] = discounts[-1]
        return batch

    def rewards_of(self, steps: Batch) -> Tensor:
        """Returns the [n, signals] rewards that the targets count for single steps."""
        return self.signals.rewards(steps)

    def steps_per_target(self) -> int:
        """Returns how many steps of reward the next batch's targets sum. With memory, it must not change."""
        return self.settings.n_step

    def discounts(self, rows: np.ndarray) -> np.ndarray:
        """Returns the [n, signals] discount after the step in each of the buffer's `rows`."""
        return self.signals.discounts(self.buffer.ends_for_good(rows))

    def paced_steps_per_update(self) -> float:
        """Returns the steps for each update that a game waits for, with `max_updates_per_step`."""
        return self.settings.steps_per_update

    @property
    def _ratio(self) -> float:
        return self.paced_steps_per_update() if self._is_paced else self.settings.steps_per_update

    def _has_enough_replay(self) -> bool:
        settings, buffer = self.settings, self.buffer
        refill = min(REFILL_SHARE * self.steps, LONGEST_REFILL) if self.updates else 0
        warm_up = min(max(settings.buffer_init_steps, settings.batch_size, refill), settings.buffer_size)
        is_warm = buffer.share.whole(buffer.size) >= warm_up or buffer.size == buffer.capacity
        # Check the step count too. The buffer has more rows than steps, as it also stores final observations.
        return is_warm and self.steps >= min(settings.buffer_init_steps, settings.buffer_size)

    def _count_off_gradient_steps(self) -> int:
        """Returns how many gradient steps to take now, and notes them as taken."""
        ratio = self._ratio
        if self._learned_until is None:
            self._learned_until = self._extra_until = self.steps - ratio
        if self._is_paced:  # take one step; updates that are more than `backlog` steps overdue are dropped
            oldest = self.steps - self.settings.backlog
            self._learned_until = min(max(self._learned_until, oldest) + ratio, self.steps)
            self._extra_until = max(self._extra_until, oldest) + 1 / self.settings.max_updates_per_step
            return 1
        count = 0
        while self.steps - self._learned_until >= ratio:
            self._learned_until += ratio
            count += 1
        return count

    def _gradient_step(self) -> list[Stats]:
        settings = self.settings
        batch = self.sample()
        stats: list[Any] = [self.learn(batch)]
        errors = stats[0].pop(PRIORITY, None)
        if settings.prioritized_replay and errors is not None:
            self.buffer.set_priorities(batch, errors.cpu().numpy())
        self._move_target_networks()
        if self.signals.learn:
            stats.append(self._reward_stats)
            self._signal_updates_due += settings.steps_per_update / settings.reward_signal_steps_per_update
            while self._signal_updates_due >= 1:
                self._signal_updates_due -= 1
                stats.append(self.signals.update(self.buffer.sample(settings.batch_size, self.rng)))
        return stats + (self.cloner.update(self.steps) if self.cloner else [])

    @torch.no_grad()
    def _move_target_networks(self) -> None:
        if self._targets and hasattr(torch, "_foreach_lerp_"):  # this private torch function is quicker than the loop
            torch._foreach_lerp_(self._targets, self._sources, self.settings.tau)
        else:
            for target, source in zip(self._targets, self._sources, strict=True):
                target.lerp_(source, self.settings.tau)
