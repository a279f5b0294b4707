"""Runs the checks of `rltrain doctor` on a behavior's first steps, and watches its summaries afterwards."""

import logging
import time
from collections.abc import Collection, Iterable, Sequence

from rltrain.config.settings import Config
from rltrain.diagnosis import scene
from rltrain.diagnosis.finding import Finding
from rltrain.diagnosis.survey import Survey
from rltrain.diagnosis.training import Course
from rltrain.play.episodes import FinishedEpisodes
from rltrain.play.rollout import Block
from rltrain.report.stats import EVALUATION_REWARD, Summary
from rltrain.run.behavior import Behavior
from rltrain.run.hook import Hook
from rltrain.run.hooks.curriculum import Curriculum
from rltrain.run.hooks.self_play import SelfPlay

log = logging.getLogger(__name__)

# A survey ends once it has these steps, and either these episodes or these ticks.
SURVEY_STEPS = 5000
SURVEY_EPISODES = 100
SURVEY_TICKS = 2500


class Diagnostics(Hook):
    """Each finding is logged once, and stays in `findings`. `heirs` are the behaviors that start from another run."""

    def __init__(self, config: Config, heirs: Collection[str], curriculum: Curriculum, self_play: SelfPlay) -> None:
        self.findings: list[Finding] = []
        self._config = config
        self._curriculum = curriculum
        self._self_play = self_play
        self._behaviors: dict[str, Behavior] = {}
        self._surveys: dict[str, Survey] = {}
        self._surveying: set[str] = set()
        self._heirs = heirs
        self._trained: set[str] = set()  # the behaviors that had learned before this start
        self._courses: dict[str, Course] = {}
        self._lessons = curriculum.values
        self._started = 0.0

    def on_new_behaviors(self, behaviors: Sequence[Behavior]) -> None:
        self._started = self._started or time.perf_counter()
        for behavior in (each for each in behaviors if each.trainer.needs_env):
            self._behaviors[behavior.name] = behavior
            self._surveys[behavior.name] = Survey(behavior.trainer.spec)
            self._surveying.add(behavior.name)
            if behavior.trainer.updates or behavior.name in self._heirs:
                self._trained.add(behavior.name)
            self._start_course(behavior)

    def on_steps(self, behavior: Behavior, block: Block, episodes: FinishedEpisodes | None) -> None:
        if self._lessons is not self._curriculum.values:
            self._lessons = self._curriculum.values
            for each in self._behaviors.values():
                self._start_course(each)
        elif episodes:
            self._courses[behavior.name].add(episodes)
        if block.steps and behavior.name in self._surveying and not behavior.is_finished:
            survey = self._surveys[behavior.name]
            survey.add(block.steps, episodes, 0 if block.opponent_teams is None else len(block.opponent_teams))
            if survey.steps >= SURVEY_STEPS and (
                survey.episode_count >= SURVEY_EPISODES or survey.ticks >= SURVEY_TICKS
            ):
                self._end_survey(behavior, survey)

    def on_summary(self, name: str, summary: Summary) -> None:
        if name in self._courses and EVALUATION_REWARD not in summary.scalars:
            teams = len({team for pool in self._self_play.pools.values() for team in pool.teams})
            faults = self._courses[name].faults(
                summary.step, summary.scalars, self._curriculum.waiting_for(name), teams
            )
            self._report(Finding(code, name, None, None, message) for code, message in faults)

    def _start_course(self, behavior: Behavior) -> None:
        spec = behavior.trainer.spec
        self._courses[behavior.name] = Course(
            behavior.config, spec.actions, behavior.steps, behavior.name in self._trained, bool(spec.unity_version)
        )

    def _end_survey(self, behavior: Behavior, survey: Survey) -> None:
        self._surveying.remove(behavior.name)
        findings = scene.scene_findings(behavior.name, survey, behavior.config)
        self._report(
            each for each in findings if behavior.name not in self._trained or each.code in scene.FOR_ANY_POLICY
        )
        if not self._surveying:
            seconds_per_tick = (time.perf_counter() - self._started) / survey.ticks
            self._report(scene.speed_findings(self._surveys, self._config, seconds_per_tick))

    def _report(self, findings: Iterable[Finding]) -> None:
        known = {(each.code, each.behavior, each.sensor) for each in self.findings}
        for finding in findings:
            if (finding.code, finding.behavior, finding.sensor) not in known:
                self.findings.append(finding)
                if finding.code != "blank_camera":  # the pool of environments has said so sooner
                    log.warning("%s", finding)
