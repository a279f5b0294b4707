"""The one policy that a sampler sees while an agent passes from a teacher to a student."""

from collections.abc import Sequence
from enum import IntEnum
from types import SimpleNamespace

import torch
from torch import Tensor, nn

from rltrain.networks.distributions import ActionDistribution
from rltrain.networks.policy import Policy
from rltrain.specs import Actions


class Stage(IntEnum):
    """Of a handover."""

    TEACHER_PLAYS = 0
    STUDENT_IS_GUIDED = 1
    DONE = 2


class Relay(Policy):
    """Plays as the teacher, and then as the student. Its memory is the student's, and after it the teacher's."""

    stage: Tensor  # a buffer, so that it reaches workers with the weights

    def __init__(self, teacher: Policy, student: Policy) -> None:
        nn.Module.__init__(self)  # it has no body of its own
        self.teacher = teacher
        self.student = student
        self.spec = student.spec
        self.exploration_size = student.exploration_size
        self.body = SimpleNamespace(memory_size=student.body.memory_size + teacher.body.memory_size)  # type: ignore[assignment]
        self.register_buffer("stage", torch.tensor(Stage.TEACHER_PLAYS.value))
        self.register_buffer("progress", student.progress)

    def step(
        self, observations: Sequence[Tensor], mask: Tensor, memory: Tensor | None
    ) -> tuple[ActionDistribution, Tensor | None]:
        own, teachers = self.split(memory)
        answer, own = self.student.step(observations, mask, own)
        if self.stage != Stage.DONE:
            taught, teachers = self.teacher.step(observations, mask, teachers)
            if self.stage == Stage.TEACHER_PLAYS:
                answer = _Translated(taught, self.teacher, self.student)
        memories = [each for each in (own, teachers) if each is not None]
        return answer, torch.cat(memories, dim=2) if memories else None

    def split(self, memory: Tensor | None) -> tuple[Tensor | None, Tensor | None]:
        """[n, 1, size] memory as the student's and the teacher's. One that has none gets None."""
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


class _Translated(ActionDistribution):
    """The teacher's actions on the student's scale, which is how the student's replay holds them."""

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
