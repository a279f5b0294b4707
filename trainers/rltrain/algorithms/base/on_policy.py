"""The on-policy cycle: collect, estimate advantages, run some epochs, clear."""

from __future__ import annotations

import functools
import sys
from collections.abc import Callable, Iterator
from typing import Any, ClassVar

import numpy as np
import torch
from torch import Tensor, nn

from rltrain.algorithms.base.trainer import Trainer, averaged
from rltrain.algorithms.hyperparameters import OnPolicySettings
from rltrain.config.settings import BehaviorConfig
from rltrain.experience import links
from rltrain.experience.batch import Batch
from rltrain.experience.rollout import RolloutBuffer, Unit
from rltrain.networks.compilable import evaluation_mode, modules_with_modes
from rltrain.networks.critics import ValueNetwork
from rltrain.networks.policy import Policy, StochasticPolicy
from rltrain.optim.optimizer import Stats
from rltrain.specs import BehaviorSpec

ADAPTIVE_RATE_LIMITS = (1e-6, 1e-2)


class OnPolicyTrainer(Trainer):
    """The base class of algorithms that learn from fresh steps, such as PPO.

    It builds `self.policy` and `self.critic`. Its batches also have `log_prob`, `advantage` and `returns`.
    """

    Settings: ClassVar[Any] = OnPolicySettings
    Buffer: ClassVar[type[RolloutBuffer]] = RolloutBuffer
    # What an update learns from: finished "segments", all "steps" so far, or whole "episodes".
    learns_from: ClassVar[Unit] = "segments"
    smooths_actions: ClassVar[bool] = False  # if true, its loss includes `policy.smoothing_loss`

    buffer: RolloutBuffer
    critic: Any

    @classmethod
    def make_policy(cls, spec: BehaviorSpec, config: BehaviorConfig) -> Policy:
        settings = config.hyperparameters
        return StochasticPolicy(
            spec,
            config.network_settings,
            False,
            settings.action_std,
            settings.initial_std,
            settings.final_std,
        )

    def make_critic(self) -> Any:
        """Returns the network for `self.critic`, or None. The default is a `ValueNetwork`."""
        return ValueNetwork(self.policy, len(self.signals), self.settings.shared_critic)

    def _prepare(self) -> None:
        self.critic = self.make_critic()
        self.adaptive_rate = float(self.settings.learning_rate)
        capacity = self.settings.buffer_size * 3 // 2
        memory_size = self.policy.body.memory_size
        self.buffer = self.Buffer(self.spec, capacity, memory_size, self.config.time_horizon, self.learns_from)
        self.buffer.add_column("advantage", (1,))
        self.buffer.add_column("returns", (len(self.signals),))
        self.buffer.add_column("critic_memory", (self.critic.memory_size if self.critic else 0,))

    @property
    def steps_for_update(self) -> int:
        """The number of finished steps that start an update.

        With "segments", it is `buffer_size` + 1, as in ML-Agents.
        """
        return self.settings.buffer_size + (self.learns_from == "segments")

    def is_ready(self) -> bool:
        return self.buffer.finished_steps >= self.steps_for_update

    def update(self) -> dict[str, float]:
        rows = self.buffer.finished_rows()
        with evaluation_mode(self._modules_with_modes):
            stats = [self.estimate_targets(rows)]
        for _ in range(self.settings.num_epoch):
            self.optimizer.learning_rate = self._learning_rate()
            for batch in self._minibatches(rows):
                stats.append(self.learn(batch) | self.signals.update(batch))
            if self.settings.learning_rate_schedule == "adaptive":
                self._adapt_learning_rate(self.kl_from_actor(rows))
        stats.append(self.after_epochs(rows) | {"Policy/Learning Rate": self.optimizer.learning_rate})
        if self.cloner:
            stats += self.cloner.update(self.steps)
        self.buffer.clear()
        self.updates += 1
        return averaged(stats)

    def _minibatches(self, rows: np.ndarray) -> Iterator[Batch]:
        """Yields one epoch. If `batch_size` equals `buffer_size`, one batch holds all rows, even if there are more."""
        settings = self.settings
        is_one_batch = settings.batch_size == settings.buffer_size and self.learns_from != "segments"
        size = sys.maxsize if is_one_batch else settings.batch_size
        return self.buffer.minibatches(rows, size, self.config.network_settings.sequence_length, self.rng)

    def estimate_targets(self, rows: np.ndarray) -> Stats:
        """Writes the buffer's `advantage` and `returns` columns for `rows`, and returns stats."""
        buffer = self.buffer
        values, baselines = self.values_and_baselines()
        rewards = np.zeros_like(values)  # [buffer.size, signals]
        rewards[rows] = self._in_chunks(self.signals.rewards, rows)
        discounts = self.signals.discounts(buffer.ends_for_good(np.arange(buffer.size)))
        next_rows = buffer["next"][: buffer.size]
        gae = links.advantages(rewards, values, discounts, self.settings.lambd, next_rows, buffer.segment_links())
        buffer["returns"][rows] = (gae + values)[rows]

        advantage = (buffer["returns"][rows] - baselines[rows]).mean(axis=1)
        buffer["advantage"][rows, 0] = self._standardized(advantage)
        stats = dict(
            zip(self.signals.tags("Policy/{} Value Estimate"), values[rows].mean(axis=0).tolist(), strict=True)
        )
        if self.critic and (spread := buffer["returns"][rows].var()) > 0:
            stats["Policy/Explained Variance"] = float(1 - gae[rows].var() / spread)
        return stats | self.signals.per_step_stats(rewards[rows])

    def values_and_baselines(self) -> tuple[np.ndarray, np.ndarray]:
        """Returns the critic's values, and the baselines to subtract from the returns.

        Both are [buffer.size, signals].
        """
        values = self.run_critic()
        return values, values

    def after_epochs(self, rows: np.ndarray) -> Stats:
        """Called after the last epoch of an update, while `rows` are still in the buffer. Returns stats."""
        return {}

    @torch.no_grad()
    def _in_chunks(self, function: Callable[[Batch], Tensor], rows: np.ndarray) -> np.ndarray:
        """Applies `function` to `rows` in chunks, and joins the results."""
        size = max(self.settings.batch_size, 256)
        chunks = (Batch(self.buffer, rows[start : start + size]) for start in range(0, len(rows), size))
        return torch.cat([function(chunk) for chunk in chunks]).cpu().numpy()

    @torch.no_grad()
    def run_critic(self) -> np.ndarray:
        """Returns the critic's output for every row of the buffer.

        A recurrent critic reads each agent's rows in order, and stores its memory in the column `critic_memory`.
        """
        buffer = self.buffer
        critic = self.critic
        if not critic.memory_size:
            return self._in_chunks(critic, np.arange(buffer.size))
        memories = buffer["critic_memory"][: buffer.size]
        waves = list(buffer.waves())
        outputs = []
        memories[buffer["age"][: buffer.size] == 0] = 0
        for wave in waves:
            output, memory = (each.cpu().numpy() for each in critic.step(Batch(buffer, wave)))
            following = buffer["next"][wave]
            memories[following[following >= 0]] = memory[following >= 0]
            outputs.append(output)
        return np.concatenate(outputs)[np.argsort(np.concatenate(waves))]

    @torch.no_grad()
    def kl_from_actor(self, rows: np.ndarray) -> float:
        """Returns the KL divergence between the policy that collected `rows` and the current policy."""
        size = max(self.settings.batch_size, 256)
        batches = self.buffer.minibatches(rows, size, self.config.network_settings.sequence_length, self.rng)
        divergences = [batch.mean(kl_estimate(self._measured_log_ratio(batch))) for batch in batches]
        return self._mean_over_learners(float(torch.stack(divergences).mean()))

    def _standardized(self, values: np.ndarray) -> np.ndarray:
        centered = values - self._mean_over_learners(values.mean())
        return centered / (np.sqrt(self._mean_over_learners(np.square(centered).mean())) + 1e-10)

    def _mean_over_learners(self, own_mean: Any) -> Any:
        averager = self.optimizer.averager
        return averager.mean(float(own_mean)) if averager and averager.is_open else own_mean

    def _measured_log_ratio(self, batch: Batch) -> Tensor:
        """Returns log(current policy / policy that acted). Evaluation mode keeps batch normalization from updating."""
        with evaluation_mode(self._modules_with_modes):
            return self.policy(batch).log_prob(batch.action) - batch.log_prob

    @functools.cached_property
    def _modules_with_modes(self) -> list[nn.Module]:
        networks = [each for each in (self.policy, self.critic) if isinstance(each, nn.Module)]
        return [module for network in networks for module in modules_with_modes(network)]

    def _learning_rate(self) -> float:
        if self.settings.learning_rate_schedule == "adaptive":
            return self.adaptive_rate
        return self.scheduled_learning_rate(self.settings.learning_rate)

    def _adapt_learning_rate(self, kl: float) -> None:
        lowest, highest = ADAPTIVE_RATE_LIMITS
        if kl > 2 * self.settings.desired_kl:
            self.adaptive_rate = max(self.adaptive_rate / 1.5, lowest)
        elif kl < self.settings.desired_kl / 2:
            self.adaptive_rate = min(self.adaptive_rate * 1.5, highest)


def kl_estimate(log_ratio: Tensor) -> Tensor:
    """Returns [n] unbiased, non-negative estimates of KL(old, new), from the [n, actions] log(new / old)."""
    return (log_ratio.exp() - 1 - log_ratio).sum(dim=1)
