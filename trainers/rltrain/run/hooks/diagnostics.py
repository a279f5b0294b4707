"""Runs the checks of `rltrain doctor` on a behavior's first steps, and watches its summaries afterwards."""

import logging
import time
from collections.abc import Collection, Iterable, Sequence

import attrs

from rltrain.config.settings import Config
from rltrain.diagnosis import scene
from rltrain.diagnosis.scene import Finding, Survey
from rltrain.diagnosis.training import Course
from rltrain.errors import RltrainError
from rltrain.play.episodes import FinishedEpisodes
from rltrain.play.sampler import Block
from rltrain.report import stats
from rltrain.report.stats import EVALUATION_REWARD, Summary
from rltrain.run.behavior import Behavior
from rltrain.run.hook import Every, Hook
from rltrain.run.hooks.curriculum import Curriculum
from rltrain.run.hooks.self_play import SelfPlay

log = logging.getLogger(__name__)


# A survey ends once it has these steps, and either these episodes or these ticks.
SURVEY_STEPS = 5000
SURVEY_EPISODES = 100
SURVEY_TICKS = 2500


class Diagnostics(Hook):
    """Logs each finding once, and keeps it in `findings`."""

    def __init__(
        self, config: Config, warm_starts: Collection[str], curriculum: Curriculum, self_play: SelfPlay
    ) -> None:
        self.findings: list[Finding] = []
        self._config = config
        self._curriculum = curriculum
        self._self_play = self_play
        self._behaviors: dict[str, Behavior] = {}
        self._surveys: dict[str, Survey] = {}
        self._surveying: set[str] = set()
        self._warm_starts = warm_starts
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
            if behavior.trainer.updates or behavior.name in self._warm_starts:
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


MAX_SKIPPED_STEPS = 1000  # gradient steps, without one good summary period between them
MAX_FRUITLESS_TICKS = 500  # with NaN, and no step learned from in between
MAX_CARRIED_UPDATES = 8


@attrs.define(eq=False)
class _Vitals:
    """One behavior's counts, as they were at its start or at the last check."""

    summaries: Every
    first_step: int
    first_update: int
    updates: int
    skipped: int
    skipped_in_a_row: int = 0
    steps_at_last_nan: int = -1
    fruitless_ticks: int = 0
    has_warned_of_carry: bool = False


class HealthChecks(Hook):
    """`listed` are the behaviors that the config names."""

    def __init__(self, listed: Sequence[str]) -> None:
        self._listed = listed
        self._vitals: dict[Behavior, _Vitals] = {}

    def on_new_behaviors(self, behaviors: Sequence[Behavior]) -> None:
        for behavior in behaviors:
            trainer = behavior.trainer
            summaries = Every(behavior.config.summary_freq, behavior)
            self._vitals[behavior] = _Vitals(
                summaries, trainer.steps, trainer.updates, trainer.updates, _skipped(behavior)
            )
            buffer_size = trainer.settings.buffer_size
            needed = min(getattr(trainer.settings, "buffer_init_steps", buffer_size), buffer_size)
            if trainer.needs_env and not trainer.updates and needed > behavior.config.max_steps > 0:
                log.warning(
                    "'%s' will learn nothing: its first update needs %s steps, and max_steps is %s. "
                    "Raise that, or lower buffer_size or buffer_init_steps.",
                    *(behavior.name, f"{needed:,}", f"{behavior.config.max_steps:,}"),
                )
            if not trainer.needs_env and any(sensor.kind == "entities" for sensor in trainer.spec.observations):
                log.warning(
                    "For Unity package 2.x, export '%s' again with: rltrain export RUN --unity-version 2.0.1",
                    behavior.name,
                )

    def on_steps(self, behavior: Behavior, block: Block, episodes: FinishedEpisodes | None) -> None:
        if block.skipped is None or behavior.is_finished:
            return
        vitals = self._vitals[behavior]
        behavior.tally.add(stats.SKIPPED, [len(block.skipped)], "sum")
        vitals.fruitless_ticks = vitals.fruitless_ticks + 1 if behavior.steps == vitals.steps_at_last_nan else 0
        vitals.steps_at_last_nan = behavior.steps
        if vitals.fruitless_ticks >= MAX_FRUITLESS_TICKS:
            raise RltrainError(
                f"'{behavior.name}' gets NaN or inf so often that no step is whole. The first warnings name the "
                "sensor. Look for a division by zero or runaway physics in the environment, then --resume."
            )

    def after_learning(self, behavior: Behavior) -> None:
        vitals = self._vitals[behavior]
        if behavior.trainer.updates > vitals.updates and not vitals.has_warned_of_carry:
            vitals.updates = behavior.trainer.updates
            self._check_carried_steps(behavior, vitals)
        if vitals.summaries.is_due():
            self._check_skipped_steps(behavior, vitals)

    def finish(self) -> None:
        for behavior, vitals in self._vitals.items():
            if behavior.trainer.updates == vitals.first_update and behavior.steps > vitals.first_step:
                log.warning(
                    "'%s' ended before its first update, so it has learned nothing from these %s steps.",
                    *(behavior.name, f"{behavior.steps - vitals.first_step:,}"),
                )
        seen = [behavior.name for behavior in self._vitals]
        if seen and (absent := [name for name in self._listed if name not in seen]):
            log.warning("The config's %s never appeared. The environment had %s.", absent, seen)

    def _check_carried_steps(self, behavior: Behavior, vitals: _Vitals) -> None:
        """Unfinished trajectories wait for later updates. With very many agents, they wait for many."""
        buffers = behavior.trainer.buffer.size // behavior.trainer.settings.buffer_size
        if buffers >= MAX_CARRIED_UPDATES:
            vitals.has_warned_of_carry = True
            log.warning(
                "'%s': unfinished trajectories hold %d buffers' worth of steps, which will be stale by their update. "
                "With this many agents, lower time_horizon or raise buffer_size.",
                *(behavior.name, buffers),
            )

    def _check_skipped_steps(self, behavior: Behavior, vitals: _Vitals) -> None:
        new = _skipped(behavior) - vitals.skipped
        vitals.skipped += new
        vitals.skipped_in_a_row = vitals.skipped_in_a_row + new if new else 0
        problem = (
            f"'{behavior.name}': the loss was NaN or inf, so {new} gradient steps were skipped. Look for huge "
            "rewards or observations; try normalize: true, or a lower learning_rate."
        )
        if vitals.skipped_in_a_row >= MAX_SKIPPED_STEPS:
            raise RltrainError(problem)
        if new:
            log.warning("%s", problem)


def _skipped(behavior: Behavior) -> int:
    return sum(optimizer.skipped for optimizer in behavior.trainer.optimizers())
