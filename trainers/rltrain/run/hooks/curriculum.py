"""Applies the config's goals during training: a curriculum's lessons, and the stop rules."""

import logging
from collections import deque
from collections.abc import Collection, Mapping, Sequence
from typing import Any

import attrs

from rltrain.config.parameters import CompletionCriteria, Distribution
from rltrain.config.settings import Config
from rltrain.errors import UserError, did_you_mean
from rltrain.play.episodes import FinishedEpisodes
from rltrain.play.messages import Block, Rollout, Task
from rltrain.run.behavior import Behavior
from rltrain.run.hook import Hook
from rltrain.store.checkpoint import Checkpoint

log = logging.getLogger(__name__)


class Curriculum(Hook):
    """Moves each environment parameter through its lessons, starting from those that `checkpoints` had reached.

    `values` holds the current parameters. It is replaced by a new dict at each new lesson.
    """

    def __init__(self, config: Config, checkpoints: Collection[Checkpoint] = ()) -> None:
        self._parameters = config.environment_parameters
        self._listed = list(config.behaviors)
        self._behaviors: list[Behavior] = []
        self.lessons: dict[str, int] = {}
        for name, parameter in self._parameters.items():
            # Lessons only advance, so the highest number in any behavior's checkpoint is the newest.
            reached = max((saved.run["lessons"].get(name, 0) for saved in checkpoints), default=0)
            self.lessons[name] = min(reached, len(parameter.curriculum) - 1)
        self.starts: dict[str, list[list[int]]] = {}  # by behavior: [step, lesson number] for each new lesson
        self.values = self._current_values()
        self._needs_reset = False
        self._measures: dict[str, float] = {}
        # As in ML-Agents, a behavior's rewards are averaged over the longest min_lesson_length that names it.
        windows: dict[str, int] = {}
        for parameter in self._parameters.values():
            for criteria in filter(None, (lesson.completion_criteria for lesson in parameter.curriculum[:-1])):
                windows[criteria.behavior] = max(windows.get(criteria.behavior, 1), criteria.min_lesson_length)
        self._rewards = {
            behavior: {measure: deque[float](maxlen=size) for measure in ("reward", "group_reward")}
            for behavior, size in windows.items()
        }

    @property
    def is_complete(self) -> bool:
        return not any(map(self._criteria, self.lessons))

    def on_new_behaviors(self, behaviors: Sequence[Behavior]) -> None:
        for name in () if self._behaviors else self.lessons:
            self._announce(name)
        self._behaviors += behaviors
        for each in behaviors:
            self.starts[each.name] = list(each.resumed.run.get("lesson_starts", [])) if each.resumed else []
        # Check the behavior names in the lessons. With default_settings, any name was possible until the env connected.
        known = [*self._listed, *(behavior.name for behavior in self._behaviors)]
        for name in self._rewards.keys() - known:
            raise UserError(
                f"A lesson names the unknown behavior '{name}'. {did_you_mean(name, known)} "
                "If it only appears later on, give it an entry under 'behaviors'."
            )

    def on_steps(self, behavior: Behavior, block: Block, episodes: FinishedEpisodes | None) -> None:
        if behavior.name not in self._rewards:
            return
        before = dict(self.lessons)
        if self.advance(behavior.name, behavior.trainer.progress, episodes):
            begun = sorted({number for name, number in self.lessons.items() if number != before[name]})
            for each in self._behaviors:
                self.starts[each.name] += [[each.steps, number] for number in begun]
                each.scores.start_over(each.steps)
                each.trainer.on_new_lesson()

    def next_task(self, task: Task) -> Task:
        if task.parameters is self.values:
            return task
        resets = task.resets + self._needs_reset
        return attrs.evolve(task, parameters=self.values, version=task.version + 1, resets=resets)

    def state_dict(self, behavior: Behavior) -> dict[str, Any]:
        return {"lessons": dict(self.lessons), "lesson_starts": list(self.starts[behavior.name])}

    def advance(self, behavior: str, progress: float, episodes: FinishedEpisodes | None) -> bool:
        """Add a behavior's finished episodes, and begin the next lessons if due. Returns whether any began."""
        if episodes:
            self._rewards[behavior]["reward"].extend(episodes.reward.tolist())
            self._rewards[behavior]["group_reward"].extend(episodes.group_reward.tolist())
        met = {name: each for name, each in self.waiting_for(behavior).items() if self._is_met(name, each, progress)}
        if not met:
            return False
        for name in met:
            self.lessons[name] += 1
            del self._measures[name]
            self._announce(name)
        for by_measure in self._rewards.values():
            for rewards in by_measure.values():
                rewards.clear()
        self.values = self._current_values()
        self._needs_reset = any(criteria.require_reset for criteria in met.values())
        return True

    def waiting_for(self, behavior: str) -> dict[str, CompletionCriteria]:
        """Return the criteria that this behavior must meet to end the current lessons, by parameter."""
        return {name: each for name in self.lessons if (each := self._criteria(name)) and each.behavior == behavior}

    def describe(self) -> list[str]:
        """Return a line for each unfinished parameter, with its measure and its threshold."""
        waiting = {name: criteria for name in self.lessons if (criteria := self._criteria(name))}
        return [f"{name} lesson {self.lessons[name]}: {self._measured(name, each)}" for name, each in waiting.items()]

    def overview(self) -> list[str]:
        """Return a line for every parameter: its value, its lesson (from 1), and what the next lesson needs."""
        lines = []
        for name, number in self.lessons.items():
            lessons = self._parameters[name].curriculum
            parts = [f"{name} is {self.values[name]}"]
            if len(lessons) > 1:
                parts.append(f"lesson {number + 1} of {len(lessons)}: {lessons[number].name}".removesuffix(": "))
            if criteria := self._criteria(name):
                parts.append(self._measured(name, criteria))
                if (episodes := len(self._rewards[criteria.behavior]["reward"])) < criteria.min_lesson_length:
                    parts.append(f"{episodes} of {criteria.min_lesson_length} episodes")
            lines.append(" · ".join(parts))
        return lines

    def _measured(self, name: str, criteria: CompletionCriteria) -> str:
        measure = f"{self._measures[name]:.3g}" if name in self._measures else "?"
        return f"{criteria.measure} {measure} of {criteria.threshold:g}"

    def _current_values(self) -> dict[str, Distribution]:
        lessons = {name: self._parameters[name].curriculum[number] for name, number in self.lessons.items()}
        return {name: lesson.value.sampler_parameters for name, lesson in lessons.items()}

    def _announce(self, name: str) -> None:
        lesson = self._parameters[name].curriculum[self.lessons[name]]
        title = f" in lesson {self.lessons[name]} {lesson.name}".rstrip() * (len(self._parameters[name].curriculum) > 1)
        log.info("Parameter '%s' is %s%s.", name, lesson.value.sampler_parameters, title)

    def _criteria(self, name: str) -> CompletionCriteria | None:
        lessons = self._parameters[name].curriculum
        return lessons[self.lessons[name]].completion_criteria if self.lessons[name] + 1 < len(lessons) else None

    def _is_met(self, name: str, criteria: CompletionCriteria, progress: float) -> bool:
        rewards = self._rewards[criteria.behavior]["group_reward" if criteria.measure == "group_reward" else "reward"]
        if criteria.measure == "progress":
            measure = progress
        elif not rewards:
            return False
        else:
            measure = sum(rewards) / len(rewards)
            if criteria.signal_smoothing:
                measure = 0.25 * self._measures.get(name, measure) + 0.75 * measure
        self._measures[name] = measure
        return len(rewards) >= criteria.min_lesson_length and measure > criteria.threshold


class StopRules(Hook):
    """Finishes a behavior as its `stop:` section says, or with `max_steps: auto`, when it has stopped improving."""

    def __init__(self, behaviors: Mapping[str, Behavior], curriculum: Curriculum) -> None:
        self._behaviors = behaviors
        self._curriculum = curriculum

    def after_rollout(self, rollout: Rollout) -> None:
        is_last_lesson = self._curriculum.is_complete
        training = [each for each in self._behaviors.values() if not each.is_finished]
        # One behavior's progress can end another's plateau, so they stop together.
        are_flat = all(each.is_flat() for each in training)
        for behavior in training:
            scores = behavior.scores
            flat = scores.plateau.reason if are_flat and is_last_lesson else None
            if reason := flat or scores.reason_to_stop(behavior.steps, is_last_lesson):
                behavior.is_stopped = True
                scores.stopped_for = reason
                log.info("'%s' stops at step %s, as %s.", behavior.name, f"{behavior.steps:,}", reason)
