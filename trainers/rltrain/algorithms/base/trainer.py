"""The base class of all trainers."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, ClassVar

import attrs
import numpy as np
import torch
from torch import Tensor, nn

from rltrain.algorithms.base import state as states
from rltrain.algorithms.base.cloning import Cloner
from rltrain.config.fields import Schedule
from rltrain.config.settings import BehaviorConfig, Hyperparameters
from rltrain.demos.demonstrations import Demonstrations
from rltrain.errors import UserError
from rltrain.experience.batch import Batch
from rltrain.experience.buffer import AgentBuffer
from rltrain.networks.policy import Policy, StochasticPolicy
from rltrain.optim.optimizer import Adam, Loss, Stats
from rltrain.rewards.reward_signal import RewardSignals
from rltrain.specs import ActionKind, BehaviorSpec, Decisions, Steps

FINAL_LEARNING_RATE = 1e-10
ROWS_PER_NORMALIZER_UPDATE = 256


class Trainer:
    """The base class of learning algorithms. It owns a `policy`, a `buffer` and reward `signals`, and does no I/O.

    It also has the behavior's `spec` and `config`, its hyperparameters as `settings`, and the counts `steps` and
    `updates`. Most algorithms subclass `OnPolicyTrainer` or `OffPolicyTrainer`, and implement `build` and `loss`.

    Attributes that are modules, tensors, optimizers, numbers, or lists, dicts and arrays of them are checkpointed,
    unless their name starts with an underscore.
    """

    Settings: ClassVar[Any] = Hyperparameters  # the attrs class that `hyperparameters:` is read into
    action_kinds: ClassVar[tuple[ActionKind, ...]] = ("continuous", "discrete", "hybrid")
    asynchronous: ClassVar[bool] = False  # if true, worker processes apply its updates to shared weights
    compilable: ClassVar[bool] = False  # if true, `loss` has no `.item()` and no branch on a value, and is compiled
    needs_env: ClassVar[bool] = True  # if false, `update` runs in a loop, and advances `steps` itself

    optimizer: Adam
    buffer: Any

    def __init__(
        self,
        spec: BehaviorSpec,
        config: BehaviorConfig,
        device: torch.device | str = "cpu",
        seed: int = 0,
        demonstrations: Mapping[str, Demonstrations] | None = None,
    ) -> None:
        if spec.actions.kind not in self.action_kinds or spec.actions == type(spec.actions)():
            raise UserError(
                f"trainer_type {config.trainer_type} needs {' or '.join(self.action_kinds)} actions, and "
                f"this behavior has {spec.actions}. Choose another trainer, or change the actions."
            )
        self.spec = spec
        self.config = config
        self.device = torch.device(device)
        self.settings: Any = config.hyperparameters
        self.demonstrations = demonstrations or {}
        self.rng = np.random.default_rng(seed)
        self.steps = self.updates = 0
        self._unseen: list[list[np.ndarray]] = []  # observations that the normalizer has not seen yet
        self._unseen_rows = self._seen_rows = 0

        self.policy = self.make_policy(spec, config)
        self.signals = RewardSignals(spec, _signals_with_sensors(config), self.rng, self.demonstrations)
        self._prepare()
        self.build()
        if not hasattr(self, "optimizer"):
            self.optimizer = Adam(self.parameters(), self.settings.learning_rate, self.settings.max_grad_norm)
        self.cloner = Cloner.beside(self.policy, config, self.demonstrations, self.rng)
        self._move_to_device()
        # The names of the networks, tensors and numbers that exist now. They are checkpointed even if later set to
        # None.
        self._first_parts = set(states.parts_of(self))
        self._unsaved: set[str] = set()  # the attributes for which "is not checkpointed" was already logged

    # Methods for an algorithm to override.

    @classmethod
    def make_policy(cls, spec: BehaviorSpec, config: BehaviorConfig) -> Policy:
        """Returns a new policy. It is a class method, as saving, evaluation and export call it without a trainer."""
        return StochasticPolicy(spec, config.network_settings)

    def build(self) -> None:
        """Creates networks as attributes. `self.optimizer` then trains them all, unless it is set here."""

    def loss(self, batch: Batch) -> Loss:
        """Returns the total loss of a batch, and stats by TensorBoard tag."""
        raise NotImplementedError

    def learn(self, batch: Batch) -> Stats:
        """Takes one gradient step, and returns stats. By default, `self.optimizer` minimizes `loss`."""
        return self.optimizer.minimize(self.loss, batch)

    def observe(self, steps: Steps, decisions: Decisions | None) -> None:
        """Adds one tick to the buffer: the agents' steps, and the decisions that the policy made on them."""
        if finished := self.buffer.add(steps, decisions):
            self.advance(finished)
        if self.policy.body.normalizer.sensors:
            self._unseen.append(steps.observations)
            self._unseen_rows += len(steps)
            if self._unseen_rows >= min(ROWS_PER_NORMALIZER_UPDATE, self._seen_rows):
                self._update_normalizer()

    def is_ready(self) -> bool:
        """Whether `update` is due. It is called after each tick, and must change no state."""
        raise NotImplementedError

    def update(self) -> dict[str, float]:
        """Trains the networks on the collected steps, and returns stats by TensorBoard tag."""
        raise NotImplementedError

    def on_episodes(self, returns: np.ndarray) -> None:
        """Called with the environment's total reward of each episode that has ended."""

    def on_new_lesson(self) -> None:
        """Called when a curriculum starts a lesson. Earlier returns cannot be compared with later ones."""

    def assess(self) -> dict[str, float]:
        """Returns stats that are computed only once for each summary, such as a held-out score."""
        return {}

    # Methods for an algorithm to call.

    def advance(self, steps: int) -> None:
        """Adds to `self.steps`, and updates `self.policy.progress`."""
        self.steps += steps
        self.policy.progress.fill_(self.progress)

    def scheduled(self, start: float, end: float, schedule: Schedule) -> Tensor | float:
        """Returns `start`, or a value that falls linearly to `end` over `max_steps`. It never rises."""
        return start if schedule == "constant" else start + min(end - start, 0) * self.policy.progress

    def scheduled_learning_rate(self, start: float) -> float:
        """Returns `start`, or less if `learning_rate_schedule` is linear. Use it for additional optimizers."""
        if self.settings.learning_rate_schedule != "linear":
            return start
        final = start / 10 if self.config.stops_by_itself else FINAL_LEARNING_RATE  # such a run may go on learning
        return start + min(final - start, 0) * self.progress

    @property
    def progress(self) -> float:
        """The share of `max_steps` that is done. A compilable loss reads the tensor `self.policy.progress` instead."""
        return min(self.steps / self.config.planned_steps, 1.0) if self.config.max_steps else 1.0

    def parameters(self) -> Iterator[Tensor]:
        """Yields the parameters of the policy and of all that `build` made, but not those of reward signals."""
        for name, part in states.parts_of(self).items():
            if isinstance(part, nn.Parameter):
                yield part
            elif isinstance(part, nn.Module) and name != "signals":
                yield from part.parameters()

    def _prepare(self) -> None:
        """Creates the buffer before `build` runs. The on-policy and off-policy base classes override it."""
        self.buffer = AgentBuffer(self.spec, 0, self.policy.body.memory_size)

    def _update_normalizer(self) -> None:
        normalizer = self.policy.body.normalizer
        columns = {index: np.concatenate([each[index] for each in self._unseen]) for index in normalizer.sensors}
        normalizer.update({index: torch.from_numpy(values).to(self.device) for index, values in columns.items()})
        self._seen_rows += self._unseen_rows
        self._unseen = []
        self._unseen_rows = 0

    def _move_to_device(self) -> None:
        for buffer in (self.buffer, *self.demonstrations.values()):
            buffer.device = self.device
        for part in states.parts_of(self).values():
            if isinstance(part, Tensor):
                part.data = part.data.to(self.device)
            elif isinstance(part, nn.Module):
                part.to(self.device)
        for optimizer in states.optimizers_of(self):
            optimizer.to(self.device)


def _signals_with_sensors(config: BehaviorConfig) -> dict[str, Any]:
    """Returns the reward signals' settings. A signal with no `sensors` section gets the policy's."""
    signals = dict(config.reward_signals)
    sensors = config.network_settings.sensors
    for name, signal in signals.items():
        if sensors and signal.network_settings.sensors is None:
            network = attrs.evolve(signal.network_settings, sensors=sensors)
            signals[name] = attrs.evolve(signal, network_settings=network)
    return signals


def averaged(steps: Iterable[Stats]) -> dict[str, float]:
    """Returns each stat's mean over several gradient steps. Values are read from a GPU only here, as that is slow."""
    by_tag = defaultdict(list)
    for stats in steps:
        for tag, value in stats.items():
            by_tag[tag].append(value)
    return {tag: _mean(values) for tag, values in by_tag.items()}


def _mean(values: list[Any]) -> float:
    if isinstance(values[0], Tensor) and not values[0].is_cpu:
        return float(torch.stack(values).mean())
    return sum(map(float, values)) / len(values)
