"""Moves each environment parameter through its lessons."""

import logging
from collections import deque
from collections.abc import Collection, Mapping
from typing import Any

from rltrain.config.parameters import CompletionCriteria, Distribution, Parameter
from rltrain.errors import UserError, did_you_mean
from rltrain.run.checkpoint import Checkpoint
from rltrain.run.episodes import Finished

log = logging.getLogger(__name__)


class Curriculum:
    def __init__(self, parameters: Mapping[str, Parameter], checkpoints: Collection[Checkpoint] = ()) -> None:
        self._parameters = parameters
        # Each behavior's checkpoint has its say. Lessons only advance, so the highest is the newest.
        self.lessons: dict[str, int] = {}
        for name, parameter in parameters.items():
            reached = max((saved.run["lessons"].get(name, 0) for saved in checkpoints), default=0)
            self.lessons[name] = min(reached, len(parameter.curriculum) - 1)
        self._measures: dict[str, float] = {}
        # As in ML-Agents, a behavior's rewards are averaged over the longest min_lesson_length that names it.
        windows: dict[str, int] = {}
        for parameter in parameters.values():
            for criteria in filter(None, (lesson.completion_criteria for lesson in parameter.curriculum[:-1])):
                windows[criteria.behavior] = max(windows.get(criteria.behavior, 1), criteria.min_lesson_length)
        self._rewards = {
            behavior: {measure: deque[float](maxlen=size) for measure in ("reward", "group_reward")}
            for behavior, size in windows.items()
        }

    @property
    def values(self) -> dict[str, Distribution]:
        lessons = {name: self._parameters[name].curriculum[number] for name, number in self.lessons.items()}
        return {name: lesson.value.sampler_parameters for name, lesson in lessons.items()}

    @property
    def is_complete(self) -> bool:
        return not any(map(self._criteria, self.lessons))

    def check_names(self, behaviors: list[str]) -> None:
        """Under default_settings the config alone cannot tell, so this waits for the environment's names."""
        for name in self._rewards:
            if name not in behaviors:
                raise UserError(
                    f"A lesson names the unknown behavior '{name}'. {did_you_mean(name, behaviors)} "
                    "If it only appears later on, give it an entry under 'behaviors'."
                )

    def advance(self, behavior: str, progress: float, finished: Finished | None) -> list[CompletionCriteria]:
        """Take in a behavior's news. Returns the criteria that it has now met."""
        if behavior not in self._rewards:
            return []
        if finished:
            self._rewards[behavior]["reward"].extend(finished.reward.tolist())
            self._rewards[behavior]["group_reward"].extend(finished.group_reward.tolist())
        met = {}
        for name in self.lessons:
            criteria = self._criteria(name)
            if criteria and criteria.behavior == behavior and self._is_met(name, criteria, progress):
                met[name] = criteria
        for name in met:
            self.lessons[name] += 1
            del self._measures[name]
            self.announce(name)
        if met:
            for by_measure in self._rewards.values():
                for rewards in by_measure.values():
                    rewards.clear()
        return list(met.values())

    def announce(self, name: str) -> None:
        lesson = self._parameters[name].curriculum[self.lessons[name]]
        title = f" in lesson {self.lessons[name]} {lesson.name}".rstrip() * (len(self._parameters[name].curriculum) > 1)
        log.info("Parameter '%s' is %s%s.", name, lesson.value.sampler_parameters, title)

    def describe(self, all_parameters: bool = False) -> list[str]:
        """Each unfinished parameter's measure against its threshold."""
        lines = []
        for name, number in self.lessons.items():
            if criteria := self._criteria(name):
                measure = f"{self._measures[name]:.3g}" if name in self._measures else "?"
                lines.append(f"{name} lesson {number}: {criteria.measure} {measure} of {criteria.threshold:g}")
            elif all_parameters:
                lines.append(f"{name} lesson {number}: {self.values[name]}")
        return lines

    def state_dict(self) -> dict[str, Any]:
        return dict(self.lessons)

    def _criteria(self, name: str) -> CompletionCriteria | None:
        lessons, number = self._parameters[name].curriculum, self.lessons[name]
        return lessons[number].completion_criteria if number + 1 < len(lessons) else None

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
