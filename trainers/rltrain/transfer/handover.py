"""Distills an old policy (the teacher) into an off-policy trainer's policy (the student) of another architecture.

The teacher plays first, and fills the replay buffer. Then the student plays, and distillation goes on beside the
trainer's own updates, as in kickstarting (Schmitt et al., 2018). Distillation fades while the student scores no worse.
"""

from __future__ import annotations

import logging
import math
import statistics
from collections import deque
from collections.abc import Sequence
from enum import IntEnum
from typing import Any

import attrs
import cattrs
import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from rltrain.algorithms.base.factory import build_policy
from rltrain.algorithms.base.trainer import Trainer
from rltrain.config.loading import behavior_from_dict
from rltrain.config.settings import BehaviorConfig
from rltrain.experience.batch import Batch
from rltrain.experience.replay import ReplayBuffer
from rltrain.networks.distributions import ActionDistribution, Deterministic
from rltrain.networks.policy import Policy, WrapperPolicy
from rltrain.optim.optimizer import Adam, Loss, Stats
from rltrain.play.messages import Block
from rltrain.specs import Actions, BehaviorSpec

log = logging.getLogger(__name__)


# The teacher plays until the trainer has done TEACHER_UPDATES updates and taken TEACHER_STEPS steps.
TEACHER_UPDATES = 400
TEACHER_STEPS = 1000
# Distillation steps for each update while the teacher plays. Several are needed, as the trainer's own updates follow an
# untrained critic and pull the policy away.
FIRST_REPEATS = 3
# Distillation ends after this many updates, if the student never scores worse than the teacher.
FADING_UPDATES = 1000
MOST_UPDATES = 20_000  # distillation ends after this many updates, whatever the student scores

LEARNING_RATE = 2e-3
# The learning rate decays to this fraction of LEARNING_RATE, so that the trainer's own updates can take over.
LAST_RATE_SHARE = 0.01
RECENT_STEPS = 10_000  # the size of the buffer that distillation samples from
COMPARED_EPISODES = 20
# The weight of the loss that pulls the student's standard deviation toward the teacher's.
STD_WEIGHT = 0.05
STD_RANGE = (0.05, 0.5)  # the teacher's standard deviation is clamped to this range, on the environment's scale


class Stage(IntEnum):
    """The stages of distilling the teacher into the student, in order."""

    TEACHER_PLAYS = 0
    STUDENT_IS_GUIDED = 1
    DONE = 2


class Relay(WrapperPolicy):
    """A policy that acts as the teacher at first, and then as the student. It concatenates their recurrent states."""

    stage: Tensor  # a torch buffer, so that it is sent to the workers with the weights

    def __init__(self, teacher: Policy, student: Policy) -> None:
        super().__init__(student, extra_memory=teacher.body.memory_size)
        self.teacher = teacher
        self.student = student
        self.exploration_size = student.exploration_size
        self.register_buffer("stage", torch.tensor(Stage.TEACHER_PLAYS.value))

    def step(
        self, observations: Sequence[Tensor], mask: Tensor, memory: Tensor | None
    ) -> tuple[ActionDistribution, Tensor | None]:
        own, teachers = self.split(memory)
        actions, own = self.student.step(observations, mask, own)
        if self.stage != Stage.DONE:
            taught, teachers = self.teacher.step(observations, mask, teachers)
            if self.stage == Stage.TEACHER_PLAYS:
                actions = _Rescaled(taught, self.teacher, self.student)
        memories = [each for each in (own, teachers) if each is not None]
        return actions, torch.cat(memories, dim=2) if memories else None

    def split(self, memory: Tensor | None) -> tuple[Tensor | None, Tensor | None]:
        """Split [n, 1, size] memory into the student's and the teacher's. A policy without memory gets None."""
        if memory is None:
            return None, None
        own, teachers = memory.tensor_split([self.student.body.memory_size], dim=2)
        return own if own.numel() else None, teachers if teachers.numel() else None

    def training_action(self, actions: ActionDistribution, mask: Tensor, state: Tensor) -> Actions[Tensor]:
        if self.stage == Stage.TEACHER_PLAYS:
            return actions.sample()
        return self.student.training_action(actions, mask, state)

    def to_env_scale(self, continuous: Tensor) -> Tensor:
        return self.student.to_env_scale(continuous)

    def loss(self, batch: Batch) -> Loss:
        """The squared error of the continuous actions on the environment's scale, plus each branch's cross-entropy."""
        student = self.student
        teacher = self.teacher
        own_memory, teachers_memory = self.split(batch["memory"][:, None])
        actions = _distribution(student, batch, own_memory)
        with torch.no_grad():
            taught = _distribution(teacher, batch, teachers_memory)
            likeliest = taught.mode()
        terms = []
        if actions.continuous and taught.continuous:
            error = student.to_env_scale(actions.mode().continuous) - teacher.to_env_scale(likeliest.continuous)
            terms.append(batch.mean(error.square()))
            if not isinstance(actions, Deterministic):
                std = teacher.to_env_scale(taught.continuous.log_std.exp()) * (not isinstance(taught, Deterministic))
                excess = actions.continuous.log_std - student.to_model_scale(std.clamp(*STD_RANGE)).log()
                terms.append(STD_WEIGHT * batch.mean(excess.square().expand_as(error)))
        for index, (own, shown) in enumerate(zip(actions.branches, taught.branches, strict=True)):
            probabilities = shown.log_probs.exp()
            if isinstance(taught, Deterministic):  # a deterministic teacher's outputs are scores, not probabilities
                probabilities = functional.one_hot(likeliest.discrete[:, index], probabilities.shape[1])
            terms.append(-batch.mean((probabilities * own.log_probs).sum(dim=1)))
        total = sum(terms[1:], terms[0])
        return total, {"Losses/Distillation Loss": total}


class _Rescaled(ActionDistribution):
    """The teacher's distribution, with continuous actions on the student's scale, as its replay buffer needs."""

    def __init__(self, taught: ActionDistribution, teacher: Policy, student: Policy) -> None:
        super().__init__(taught.continuous, taught.branches)
        self._taught = taught
        self._teacher = teacher
        self._student = student

    def sample(self) -> Actions[Tensor]:
        return self._rescaled(self._taught.sample())

    def mode(self) -> Actions[Tensor]:
        return self._rescaled(self._taught.mode())

    def _rescaled(self, action: Actions[Tensor]) -> Actions[Tensor]:
        return action._replace(continuous=self._student.to_model_scale(self._teacher.to_env_scale(action.continuous)))


@attrs.frozen(eq=False)
class Teacher:
    """An old policy, with the config that builds it."""

    config: BehaviorConfig
    policy: Policy


class Handover:
    """Teaches a trainer's new policy to imitate an old one. The envs are played by `relay`, which holds both."""

    def __init__(self, name: str, trainer: Trainer, teacher: Teacher) -> None:
        self._name = name
        self._trainer = trainer
        self._config = teacher.config
        self.relay = Relay(teacher.policy.to(trainer.device).requires_grad_(False).eval(), trainer.policy)
        steps = min(trainer.settings.buffer_size, max(RECENT_STEPS, trainer.settings.buffer_size // 20))
        self._recent = ReplayBuffer(
            trainer.spec, steps, self.relay.body.memory_size, trainer.config.network_settings.sequence_length
        )
        self._recent.device = trainer.device
        self._optimizer = Adam(trainer.policy.parameters(), LEARNING_RATE)
        if trainer.optimizer.averager:
            trainer.optimizer.averager.enroll(self._optimizer)
        self._updates = trainer.updates  # the trainer's update count at the last distillation step
        self._guidance = 1.0
        self._teachers_returns: deque[float] = deque(maxlen=5 * COMPARED_EPISODES)
        self._students_returns: deque[float] = deque(maxlen=COMPARED_EPISODES)

    @property
    def stage(self) -> Stage:
        return Stage(int(self.relay.stage))

    def observe(self, block: Block) -> None:
        """Store the steps for distillation.

        Then remove the teacher's recurrent memory from `block`, for the trainer.
        """
        if self.stage != Stage.DONE:
            block.add_to(self._recent)
        if block.decisions and block.decisions.memory is not None:
            size = self._trainer.policy.body.memory_size
            block.decisions = block.decisions._replace(memory=block.decisions.memory[:, :size] if size else None)

    def on_episodes(self, returns: np.ndarray) -> None:
        is_teachers = self.stage == Stage.TEACHER_PLAYS
        (self._teachers_returns if is_teachers else self._students_returns).extend(returns.tolist())

    def teach(self) -> Stats:
        """Take a distillation step for each of the trainer's updates since the last call. Returns the last stats."""
        trainer = self._trainer
        stats: Stats = {}
        while self._updates < trainer.updates and self.stage != Stage.DONE:
            self._updates += 1
            self._optimizer.learning_rate = LEARNING_RATE * LAST_RATE_SHARE ** (1 - self._guidance)
            repeats = FIRST_REPEATS if self.stage == Stage.TEACHER_PLAYS else 1
            for _ in range(repeats if self._recent.starts else 0):
                batch = self._recent.sample(trainer.settings.batch_size, trainer.rng)
                stats = self._optimizer.minimize(self.relay.loss, batch)
            # Reset the moving average of the weights, which would lag behind the distillation.
            trainer.policy.weight_average = {}
            self._advance_stage()
        return stats

    def state_dict(self) -> dict[str, Any]:
        teacher = self.relay.teacher
        return {
            "settings": attrs.asdict(self._config),
            "spec": attrs.asdict(teacher.spec),
            "policy": teacher.state_dict(),
            "optimizer": self._optimizer.state_dict(),
            "stage": self.stage.value,
            "guidance": self._guidance,
            "teachers_returns": list(self._teachers_returns),
            "students_returns": list(self._students_returns),
        }

    @staticmethod
    def resumed(name: str, trainer: Trainer, state: dict[str, Any]) -> Handover:
        config = behavior_from_dict(state["settings"], f"the teacher of '{name}'")
        policy = build_policy(cattrs.structure(state["spec"], BehaviorSpec), config)
        policy.load_state_dict(state["policy"])
        handover = Handover(name, trainer, Teacher(config, policy))
        handover._optimizer.load_state_dict(state["optimizer"])
        handover.relay.stage.fill_(state["stage"])
        handover._guidance = state["guidance"]
        handover._teachers_returns.extend(state["teachers_returns"])
        handover._students_returns.extend(state["students_returns"])
        return handover

    def _advance_stage(self) -> None:
        step = f"{self._trainer.steps:,}"
        if self.stage == Stage.TEACHER_PLAYS:
            if self._updates >= TEACHER_UPDATES and self._trainer.steps >= TEACHER_STEPS:
                self.relay.stage.fill_(Stage.STUDENT_IS_GUIDED)
                log.info("%s: the new policy plays from step %s on, and the old one guides it.", self._name, step)
            return
        self._guidance = min(1, self._guidance + (1 if self._is_behind() else -1) / FADING_UPDATES)
        if self._guidance <= 0 or self._updates >= MOST_UPDATES:
            self.relay.stage.fill_(Stage.DONE)
            log.info("%s: the new policy is on its own from step %s on.", self._name, step)

    def _is_behind(self) -> bool:
        """Whether the student's recent episodes are worse than the teacher's by more than two standard errors."""
        both = (self._teachers_returns, self._students_returns)
        if min(map(len, both)) < 2:
            return len(self._teachers_returns) >= 2  # the student counts as behind until it has a score
        error = math.sqrt(sum(np.var(each, ddof=1) / len(each) for each in both))
        return statistics.fmean(self._students_returns) < statistics.fmean(self._teachers_returns) - 2 * error


def _distribution(policy: Policy, batch: Batch, memory: Tensor | None) -> ActionDistribution:
    features, _ = policy.body.step(batch.observations, memory, batch.length)
    return policy.distribution(features, batch.mask)
