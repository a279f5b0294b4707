"""The off-policy cycle: keep a ring of steps, and take gradient steps at a steady ratio to them."""

from __future__ import annotations

from typing import Any, ClassVar

import attrs
import numpy as np
import torch
from torch import Tensor

from rltrain.algorithms.base.trainer import Trainer, averaged
from rltrain.config.fields import Range, SearchRanges, at_least, between, positive
from rltrain.config.settings import Hyperparameters
from rltrain.experience.batch import Batch
from rltrain.experience.demo_replay import DemoReplayBuffer
from rltrain.experience.priorities import PRIORITY
from rltrain.experience.replay import ReplayBuffer
from rltrain.networks.critics import Network, frozen_copy
from rltrain.optim.optimizer import Stats
from rltrain.specs import Status

# A trained critic forgets what a small replay lacks, and its policy collapses. So a run that resumes without its
# replay takes no update until replay holds this share of all steps so far, or `LONGEST_REFILL` steps.
REFILL_SHARE = 1 / 3
LONGEST_REFILL = 25_000


@attrs.frozen
class OffPolicySettings(Hyperparameters):
    """The hyperparameters that all off-policy trainers have."""

    batch_size: int = positive(128)
    buffer_size: int = positive(50_000)
    buffer_init_steps: int = at_least(0, 0)
    steps_per_update: float = positive(1.0)
    reward_signal_steps_per_update: float = positive(attrs.Factory(lambda self: self.steps_per_update, True))
    tau: float = between(0, 1, 0.005)
    save_replay_buffer: bool = True
    n_step: int = between(1, 1000, 1)
    prioritized_replay: bool = False
    priority_alpha: float = between(0.01, 1, 0.6)
    priority_beta: float = between(0, 1, 0.4)  # rises to 1 over max_steps
    max_updates_per_step: float | None = positive(None)  # if set, spare time goes to more updates, up to this

    search_ranges: ClassVar[SearchRanges] = {
        "batch_size": [64, 128, 256, 512],
        "tau": Range(0.002, 0.05, log=True),
        "n_step": [1, 3, 5],
    }


class OffPolicyTrainer(Trainer):
    """Learns from replay, with a gradient step for every `steps_per_update` steps.

    A target is `batch.rewards + batch.discount * value(batch.bootstrap)`.
    """

    Settings: ClassVar[Any] = OffPolicySettings
    replays_demos: ClassVar[bool] = False  # if true, half of each batch is from the demos, and none is prioritized
    goes_with_critic: ClassVar[tuple[str, ...]] = ()  # tensors that `--initialize-from` copies with the critics
    DEBTS: ClassVar = ("_paid_until", "_signal_debt")  # private, but several learners must agree on them
    buffer: ReplayBuffer

    def prepare(self) -> None:
        self._sources: list[Tensor] = []
        self._targets: list[Tensor] = []
        self._paid_until: float | None = None  # the step up to which gradient steps have been taken
        self._spent_until = 0.0  # the same, at the ratio of max_updates_per_step
        self._signal_debt = 0.0
        self._reward_stats: Stats = {}  # of the last sample
        super().prepare()

    def make_buffer(self) -> ReplayBuffer:
        settings = self.settings
        sizes = settings.buffer_size, self.policy.body.memory_size, self.sequence_length
        if self.replays_demos and self.demonstrations:
            return DemoReplayBuffer(self.spec, *sizes, self.demonstrations.values())
        return ReplayBuffer(self.spec, *sizes, settings.priority_alpha if settings.prioritized_replay else 0)

    def target_of(self, network: Network) -> Network:
        """A copy that moves `tau` of the way toward `network` after each gradient step."""
        target = frozen_copy(network)
        self._sources += network.parameters()
        self._targets += target.parameters()
        return target

    def is_ready(self) -> bool:
        settings = self.settings
        if self._paid_until is None:
            refill = min(REFILL_SHARE * self.steps, LONGEST_REFILL) if self.updates else 0
            warm_up = min(max(settings.buffer_init_steps, settings.batch_size, refill), settings.buffer_size)
            buffer = self.buffer
            is_warm = buffer.share.whole(buffer.size) >= warm_up or buffer.size == buffer.capacity
            has_waited = self.steps >= min(settings.buffer_init_steps, settings.buffer_size)  # rows outnumber steps
            if not (is_warm and has_waited and buffer.starts):
                return False
            self._paid_until = self._spent_until = self.steps - settings.steps_per_update
        return self.steps - self._paid_until >= settings.steps_per_update and self.buffer.starts > 0

    def update(self) -> dict[str, float]:
        """Steps count as they arrive, not by the trajectory, so each tick owes only a few gradient steps."""
        assert self._paid_until is not None
        settings = self.settings
        stats = []
        self.optimizer.learning_rate = self.scheduled_learning_rate(settings.learning_rate)
        while self.steps - self._paid_until >= settings.steps_per_update:
            self._paid_until += settings.steps_per_update
            stats += self._gradient_step()
            self.updates += 1
        return averaged([*stats, {"Policy/Learning Rate": self.optimizer.learning_rate}])

    def may_update(self, has_spare_time: bool) -> bool:
        """Whether `steps_per_update` calls for a gradient step or, in spare time, `max_updates_per_step` allows one."""
        if self.is_ready():
            return True
        unspent = (self.steps - self._spent_until) * self.settings.max_updates_per_step
        return has_spare_time and self._paid_until is not None and self.buffer.starts > 0 and unspent >= 1

    def update_once(self) -> dict[str, float]:
        """In place of `update`, where the clock sets the pace. Neither debt nor credit lasts beyond the backlog."""
        assert self._paid_until is not None
        settings = self.settings
        oldest = self.steps - self.backlog
        self._paid_until = min(max(self._paid_until, oldest) + settings.steps_per_update, self.steps)
        self._spent_until = max(self._spent_until, oldest) + 1 / settings.max_updates_per_step
        self.optimizer.learning_rate = self.scheduled_learning_rate(settings.learning_rate)
        stats = self._gradient_step()
        self.updates += 1
        return averaged([*stats, {"Policy/Learning Rate": self.optimizer.learning_rate}])

    def sample(self) -> Batch:
        """Returns a batch with n-step `rewards`, `discount` and `bootstrap`. Signals compute rewards anew each time."""
        settings = self.settings
        if isinstance(self.buffer, DemoReplayBuffer):
            batch = self.buffer.sample_with_demonstrations(settings.batch_size, self.rng)
        else:
            correction = settings.priority_beta + (1 - settings.priority_beta) * self.progress
            batch = self.buffer.sample(settings.batch_size, self.rng, correction)
        transitions, batch.related["bootstrap"] = self.buffer.following(batch, settings.n_step)
        exists = np.stack(transitions)[..., None] >= 0  # [n_step, n, 1]
        rows = np.where(exists[..., 0], transitions, batch.rows).ravel()
        steps = Batch(self.buffer, rows) if settings.n_step > 1 else batch
        rewards = self.signals.rewards(steps).view(settings.n_step, len(batch), -1)
        if self.signals.learn:
            self._reward_stats = self.signals.per_step_stats(rewards[0])
        discounts = np.where(exists, self.discounts(rows).reshape(rewards.shape), 1).cumprod(axis=0)
        weights = torch.as_tensor(discounts[:-1] * exists[1:], device=self.device)
        batch["rewards"] = rewards[0] + (weights * rewards[1:]).sum(dim=0) if len(weights) else rewards[0]
        batch["discount"] = discounts[-1]
        return batch

    def discounts(self, rows: np.ndarray) -> np.ndarray:
        """[n, signals] the discount after the step in each row of replay."""
        return self.signals.discounts(self.buffer["status"][rows] == Status.TERMINATED)

    @property
    def backlog(self) -> int:
        return max(256, int(4 * self.settings.steps_per_update))

    def describe(self) -> str:
        size = self.buffer.row_bytes * self.buffer.capacity
        return f"{super().describe()} The replay buffer will grow to {size / 2**20:,.0f} MiB."

    def _gradient_step(self) -> list[Stats]:
        settings = self.settings
        batch = self.sample()
        stats: list[Any] = [self.learn(batch)]
        errors = stats[0].pop(PRIORITY, None)
        if settings.prioritized_replay and errors is not None and not isinstance(self.buffer, DemoReplayBuffer):
            self.buffer.set_priorities(batch, errors.cpu().numpy())
        self._move_target_networks()
        if self.signals.learn:
            stats.append(self._reward_stats)
            self._signal_debt += settings.steps_per_update / settings.reward_signal_steps_per_update
            while self._signal_debt >= 1:
                self._signal_debt -= 1
                stats.append(self.signals.update(self.buffer.sample(settings.batch_size, self.rng)))
        return stats + (self.cloner.update(self.steps) if self.cloner else [])

    @torch.no_grad()
    def _move_target_networks(self) -> None:
        if self._targets and hasattr(torch, "_foreach_lerp_"):  # private, and quicker than the loop
            torch._foreach_lerp_(self._targets, self._sources, self.settings.tau)
        else:
            for target, source in zip(self._targets, self._sources, strict=True):
                target.lerp_(source, self.settings.tau)
