"""What every algorithm is given, and what the orchestrator asks of it."""

from __future__ import annotations

import logging
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, ClassVar

import attrs
import numpy as np
import torch
from torch import Tensor, nn

from rltrain.algorithms.base import state as states
from rltrain.algorithms.base.cloning import Cloner
from rltrain.algorithms.base.stored_layout import adopt_stored_layout
from rltrain.config.fields import Schedule
from rltrain.config.settings import BehaviorConfig, Hyperparameters
from rltrain.demos.demonstrations import Demonstrations
from rltrain.errors import UserError
from rltrain.experience.batch import Batch
from rltrain.experience.buffer import AgentBuffer
from rltrain.networks.policy import Policy, StochasticPolicy
from rltrain.optim.optimizer import Adam, Loss, Stats
from rltrain.rewards.base import RewardSignals
from rltrain.specs import ActionKind, BehaviorSpec, Decisions, Steps

log = logging.getLogger(__name__)

FINAL_LEARNING_RATE = 1e-10
ROWS_PER_NORMALIZER_UPDATE = 256


class Trainer:
    """Owns a policy, a buffer and reward signals. It does no I/O.

    They are `policy`, `buffer` and `signals`. It also has the behavior's `spec` and `config`, its
    hyperparameters as `settings`, and the counts `steps` and `updates`.

    Most algorithms subclass `OnPolicyTrainer` or `OffPolicyTrainer`, and write `build` and `loss`.
    Attributes that are modules, tensors, optimizers, numbers, or lists, dicts and arrays of them are
    checkpointed, unless their name starts with an underscore.
    """

    Settings: ClassVar[Any] = Hyperparameters  # the attrs class that `hyperparameters:` is read into
    action_kinds: ClassVar[tuple[ActionKind, ...]] = ("continuous", "discrete", "hybrid")
    asynchronous: ClassVar[bool] = False  # if true, worker processes apply its updates to shared weights
    scales_rewards: ClassVar[bool] = False  # if true, no size of reward is a fault of the scene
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
        self._unseen: list[list[np.ndarray]] = []  # by the normalizer
        self._unseen_rows = self._seen_rows = 0

        self.policy = self.make_policy(spec, config)
        self.signals = RewardSignals(spec, _signals_with_sensors(config), self.rng, self.demonstrations)
        self.prepare()
        self.build()
        if not hasattr(self, "optimizer"):
            self.optimizer = Adam(self.parameters(), self.settings.learning_rate, self.settings.max_grad_norm)
        self.cloner = Cloner.beside(self.policy, config, self.demonstrations, self.rng)
        self._move_to_device()
        self._first_parts = set(self.parts())
        self._unsaved: set[str] = set()

    # What an algorithm writes.

    @classmethod
    def make_policy(cls, spec: BehaviorSpec, config: BehaviorConfig) -> Policy:
        """Must be a class method: saving, evaluation and export call it with no trainer."""
        return StochasticPolicy(spec, config.network_settings)

    def make_buffer(self) -> Any:
        return AgentBuffer(self.spec, 0, self.policy.body.memory_size)

    def prepare(self) -> None:
        """What a base class sets up for its algorithms, before `build`."""
        self.buffer = self.make_buffer()

    def build(self) -> None:
        """Create networks as attributes. `self.optimizer` then covers them all, unless it is set here."""

    def loss(self, batch: Batch) -> Loss:
        """The total to minimize, and stats by TensorBoard tag.

        Tensors in, tensors out: with no `.item()` and no branch on a value, its class can say `compilable = True`.
        """
        raise NotImplementedError

    def learn(self, batch: Batch) -> Stats:
        """One gradient step. By default, `self.optimizer` minimizes `loss`."""
        return self.optimizer.minimize(self.loss, batch)

    def is_ready(self) -> bool:
        """Whether `update` is due. It is asked after each tick."""
        raise NotImplementedError

    def update(self) -> dict[str, float]:
        """All the learning that is due."""
        raise NotImplementedError

    def on_episodes(self, returns: np.ndarray) -> None:
        """Told the environment's total reward of each episode, as they end."""

    def on_new_lesson(self) -> None:
        """Told that a curriculum has moved on, so that earlier returns are no measure for those to come."""

    def assess(self) -> dict[str, float]:
        """Stats that are worked out only once a summary, such as a held-out score."""
        return {}

    def value_distribution(self, batch: Batch) -> tuple[np.ndarray, np.ndarray] | None:
        """Possible returns and their probabilities for a batch of one, if the critic has them. For the dashboard."""
        return None

    # What an algorithm can use.

    def scheduled(self, start: float, end: float, schedule: Schedule) -> Tensor | float:
        """`start`, or a value that falls linearly to `end` over `max_steps`. It never rises."""
        return start if schedule == "constant" else start + min(end - start, 0) * self.policy.progress

    def scheduled_learning_rate(self, start: float) -> float:
        """`start`, or less if `learning_rate_schedule` is linear. For optimizers besides `self.optimizer`."""
        if self.settings.learning_rate_schedule != "linear":
            return start
        return start + min(FINAL_LEARNING_RATE - start, 0) * self.progress

    @property
    def progress(self) -> float:
        """From 0 to 1 over `max_steps`. A compilable loss reads the tensor `self.policy.progress` instead."""
        return min(self.steps / self.config.max_steps, 1.0) if self.config.max_steps else 1.0

    @property
    def sequence_length(self) -> int:
        return self.config.network_settings.sequence_length

    def parameters(self) -> Iterator[Tensor]:
        """Those of the policy and of all that `build` made. Reward signals look after their own."""
        for name, part in self.parts().items():
            if isinstance(part, nn.Parameter):
                yield part
            elif isinstance(part, nn.Module) and name != "signals":
                yield from part.parameters()

    # What the orchestrator calls.

    def observe(self, steps: Steps, decisions: Decisions | None) -> None:
        if finished := self.buffer.add(steps, decisions):
            self.advance(finished)
        if self.policy.body.normalizer.sensors:
            self._unseen.append(steps.observations)
            self._unseen_rows += len(steps)
            if self._unseen_rows >= min(ROWS_PER_NORMALIZER_UPDATE, self._seen_rows):
                self._update_normalizer()

    def forget(self, slots: np.ndarray) -> None:
        """These agents will not report on their last action. Their steps before it still count."""
        self.advance(self.buffer.cut(slots))
        self.buffer.forget(slots)

    def advance(self, steps: int) -> None:
        self.steps += steps
        self.policy.progress.fill_(self.progress)

    @property
    def backlog(self) -> int:
        """How many steps may be collected ahead of the learning, where the two run side by side."""
        return self.settings.buffer_size

    def describe(self) -> str:
        """What the user should know at the start."""
        return f"Sensors: {', '.join(map(str, self.spec.observations))}. Actions: {self.spec.actions}."

    @property
    def revision(self) -> tuple[int, int]:
        """Changes whenever the policy does."""
        return self.updates, self._seen_rows

    def shipped_policy(self) -> Policy:
        """The policy as a checkpoint of this moment would give it."""
        return self.policy

    def parts(self) -> dict[str, Any]:
        """The networks, optimizers, tensors and numbers, by name."""
        return {name: value for name, value in self._attributes().items() if states.is_part(value)}

    def optimizers(self) -> list[Adam]:
        parts = [*self.parts().values(), self.cloner and self.cloner.optimizer]
        return [part for part in parts if isinstance(part, Adam)]

    def state_dict(self) -> dict[str, Any]:
        state = {}
        for name, value in self._attributes().items():
            if states.is_part(value) or isinstance(value, states.COLLECTIONS) or name in self._first_parts:
                try:
                    state[name] = states.state_of(value)
                except TypeError as error:
                    state[name] = None
                    if name not in self._unsaved:
                        log.warning("The attribute '%s' is not checkpointed, as %s.", name, error)
                    self._unsaved.add(name)
        return state

    @torch.no_grad()
    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Raises `ValueError` for a part that is missing, surplus or of another shape."""
        adopt_stored_layout(self.parts(), state)
        own = self.state_dict()
        if missing := own.keys() - state.keys():
            raise ValueError(f"it lacks the part '{min(missing)}'")
        for name, saved in state.items():
            prefix, _, attribute = name.rpartition(".")
            owner = getattr(self.signals, prefix, None) if prefix else self
            # A plugin may first set an attribute as it learns.
            if name not in own and (owner is None or type(owner).__module__.startswith("rltrain.")):
                raise ValueError(f"it has a part '{name}', which this trainer lacks")
            live = getattr(owner, attribute, None)
            if saved is None and name in own and not isinstance(live, nn.Module | Adam):
                continue
            try:
                if isinstance(live, Tensor | Adam):
                    states.require_same_shapes(saved, own[name])
                setattr(owner, attribute, states.restored(live, saved))
            except (RuntimeError, ValueError, KeyError, TypeError) as error:
                raise ValueError(f"its part '{name}' does not fit ({' '.join(str(error).split())})") from error
        self.advance(0)

    def _attributes(self) -> dict[str, Any]:
        """Its own and those of its reward signals, but for the private ones."""
        owners = {"": self} | {f"{name}.": signal for name, signal in self.signals.named_children()}
        return {
            prefix + name: value
            for prefix, owner in owners.items()
            for name, value in vars(owner).items()
            if not name.startswith("_") and name not in ("training", "demonstrations")
        }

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
        for part in self.parts().values():
            if isinstance(part, Tensor):
                part.data = part.data.to(self.device)
            elif isinstance(part, nn.Module):
                part.to(self.device)
        for optimizer in self.optimizers():
            optimizer.to(self.device)


def _signals_with_sensors(config: BehaviorConfig) -> dict[str, Any]:
    """A reward signal's network reads the sensors as the policy does, unless it has `sensors` of its own."""
    signals = dict(config.reward_signals)
    sensors = config.network_settings.sensors
    for name, signal in signals.items():
        if sensors and signal.network_settings.sensors is None:
            network = attrs.evolve(signal.network_settings, sensors=sensors)
            signals[name] = attrs.evolve(signal, network_settings=network)
    return signals


def averaged(steps: Iterable[Stats]) -> dict[str, float]:
    """Each tag's mean over some gradient steps. This is the only time that a GPU is waited for."""
    by_tag = defaultdict(list)
    for stats in steps:
        for tag, value in stats.items():
            by_tag[tag].append(value)
    return {tag: _mean(values) for tag, values in by_tag.items()}


def _mean(values: list[Any]) -> float:
    if isinstance(values[0], Tensor) and not values[0].is_cpu:
        return float(torch.stack(values).mean())
    return sum(map(float, values)) / len(values)
