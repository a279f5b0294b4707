"""Lets evaluations play in training's own environments, as they must in the Editor."""

from rltrain.errors import RltrainError
from rltrain.play.rollout import Block, Rollout
from rltrain.play.sampler import Sampler
from rltrain.play.task import Policies, Task

FIRST_EVALUATION = 1 << 40  # the task versions from here on are those of evaluations


class Interrupted(RltrainError):
    """An evaluation has to hand the environments back to training."""


def evaluation_task(training: Task, number: int) -> Task:
    """Training's parameters without its opponents. The environments reset at a switch to this task, and back."""
    return Task(training.parameters, version=FIRST_EVALUATION + number, resets=-2 - number, frames=training.frames)


class SharedSampler(Sampler):
    """Wraps training's sampler. Training never gets an evaluation's steps, nor an evaluation training's."""

    def __init__(self, sampler: Sampler) -> None:
        self.is_broken = False  # a call has raised, so the environments are gone or hung
        self.is_waiting = False  # the Editor is stopped or paused
        self._sampler = sampler
        self._evaluation: Task | None = None  # the one that the environments play
        self._version = 0  # of training's task
        self._kept = Rollout()  # for training, from the ticks of an evaluation

    def collect(self, policies: Policies, task: Task) -> Rollout:
        is_evaluation = task.version >= FIRST_EVALUATION
        if is_evaluation or not self.is_waiting:  # a waiting Editor cannot be reset yet
            self._evaluation = task if is_evaluation else None
        if not is_evaluation:
            self._version = task.version
        self.is_broken = True
        rollout = self._sampler.collect(policies, self._evaluation or task)
        self.is_broken = False
        self.is_waiting = rollout.is_waiting or (self.is_waiting and not rollout.blocks)

        for block in rollout.blocks:
            if block.task_version < FIRST_EVALUATION:
                self._kept.blocks.append(block)
            elif block.dropped is not None:  # the episodes that the evaluation's reset has cut short
                self._kept.blocks.append(Block(block.behavior, dropped=block.dropped, task_version=self._version))
        self._kept.new_behaviors |= rollout.new_behaviors
        if not is_evaluation:
            rollout.blocks, rollout.new_behaviors = self._kept.blocks, self._kept.new_behaviors
            self._kept = Rollout()
        elif rollout.is_waiting or rollout.new_behaviors:
            self.start_step()
            raise Interrupted("The Editor has stopped or paused." if rollout.is_waiting else "A new behavior appeared.")
        else:
            rollout.blocks = [block for block in rollout.blocks if block.task_version == task.version]
        return rollout

    def start_step(self) -> None:
        self.is_broken = True
        self._sampler.start_step()
        self.is_broken = False

    def is_stepping(self) -> bool:
        return self._sampler.is_stepping()
