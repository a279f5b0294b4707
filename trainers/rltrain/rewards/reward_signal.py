"""The base class of reward signals, and the container that combines a trainer's signals."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, ClassVar

import attrs
import numpy as np
import torch
from torch import Tensor, nn

from rltrain import registry
from rltrain.config.settings import RewardSignalSettings
from rltrain.demos.demonstrations import Demonstrations
from rltrain.experience.batch import Batch
from rltrain.networks.body import Body
from rltrain.networks.normalizer import Normalizer
from rltrain.networks.sensors import SensorReader
from rltrain.optim.optimizer import Stats
from rltrain.specs import BehaviorSpec

REWARD_TAG = "Policy/{} Reward"


class RewardSignal(nn.Module):
    """A source of rewards. A subclass implements `reward` and, if it learns, `build` and `update`.

    Its modules, buffers and optimizers are checkpointed automatically. If its settings have a `demo_path`,
    the demonstrations are in `self.demonstrations`.
    """

    Settings: ClassVar[type[RewardSignalSettings]] = RewardSignalSettings

    def __init__(self, spec: BehaviorSpec, settings: Any, rng: np.random.Generator, demonstrations: Any = None) -> None:
        super().__init__()
        self.spec = spec
        self.settings = settings
        self.rng = rng
        self.demonstrations = demonstrations
        self.build()

    def build(self) -> None:
        """Creates the signal's networks and optimizers as attributes."""

    def reward(self, batch: Batch) -> Tensor:
        """Returns the [n] rewards of a batch, before `strength` is applied. It is called without gradients."""
        raise NotImplementedError

    def update(self, batch: Batch) -> Stats:
        """Trains the signal on one minibatch, and returns stats."""
        return {}

    def make_body(self, extra_inputs: int = 0, normalizer: Normalizer | None = None) -> Body:
        """Returns a `Body` that follows the signal's `network_settings`, but has no memory."""
        network = attrs.evolve(self.settings.network_settings, memory=None)
        # `is_gated` is off, so constant inputs are not hidden. Curiosity and GAIL should notice their first change.
        return Body(self.spec, network, normalizer or SensorReader(self.spec, network, is_gated=False), extra_inputs)


class RewardSignals(nn.Module):
    """All reward signals of a trainer, sorted by name. The `signals` axis of rewards and values has this order."""

    mean_squares: Tensor
    count: Tensor

    def __init__(
        self,
        spec: BehaviorSpec,
        settings: Mapping[str, Any],
        rng: np.random.Generator,
        demonstrations: Mapping[str, Demonstrations],
    ) -> None:
        super().__init__()
        settings = dict(sorted(settings.items()))  # so that reordering the YAML cannot swap value heads
        self.names = list(settings)
        self.members = [
            registry.load("reward_signals", name)(spec, each, rng, demonstrations.get(getattr(each, "demo_path", "")))
            for name, each in settings.items()
        ]
        for name, signal in zip(self.names, self.members, strict=True):
            self.add_module(f"signal_{name}", signal)
        self.learn = any(type(signal).update is not RewardSignal.update for signal in self.members)
        self.gammas = np.array([each.gamma for each in settings.values()], np.float32)
        self._stop_at_ends = np.array([each.use_terminal_states for each in settings.values()])
        self.register_buffer("mean_squares", torch.ones(len(settings)))
        self.register_buffer("count", torch.zeros(len(settings), dtype=torch.int64))

    def __len__(self) -> int:
        return len(self.members)

    def tags(self, pattern: str) -> list[str]:
        """Returns a TensorBoard tag for each signal, from a pattern such as `Policy/{} Reward`."""
        return [pattern.format(name.capitalize()) for name in self.names]

    def per_step_stats(self, rewards: np.ndarray | Tensor) -> Stats:
        """Returns each signal's mean reward per step, as stats. The run later scales them to a reward per episode."""
        return dict(zip(self.tags(REWARD_TAG), rewards.mean(0), strict=True))

    @torch.no_grad()
    def rewards(self, batch: Batch) -> Tensor:
        """Returns the [n, signals] rewards, with `strength` applied."""
        columns = []
        for index, signal in enumerate(self.members):
            reward = signal.reward(batch)
            if signal.settings.normalize:
                reward = self._normalized(index, reward)
            columns.append(reward * signal.settings.strength)
        return torch.stack(columns, dim=1)

    def discounts(self, is_true_end: np.ndarray) -> np.ndarray:
        """Returns [n, signals] discounts: gamma, or 0 at a termination for signals with `use_terminal_states`."""
        return self.gammas * ~(is_true_end[:, None] & self._stop_at_ends)

    def update(self, batch: Batch) -> Stats:
        return {tag: value for signal in self.members for tag, value in signal.update(batch).items()}

    def _normalized(self, index: int, reward: Tensor) -> Tensor:
        """Divides rewards by their running root mean square. Centering them would change the task."""
        self.count[index] += len(reward)
        self.mean_squares[index] += (reward.square() - self.mean_squares[index]).sum() / self.count[index]
        return (reward / (self.mean_squares[index].clamp(min=0).sqrt() + 1e-8)).clamp(-10, 10)
