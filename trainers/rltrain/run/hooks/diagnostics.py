"""Warns of problems during training: in the scene, as `rltrain doctor` does, in the learning curves, and NaN."""

import logging
import math
import time
from collections.abc import Collection, Iterable, Sequence

import attrs

from rltrain.algorithms.base.state import optimizers_of
from rltrain.config.settings import Config
from rltrain.diagnosis import scene
from rltrain.diagnosis.scene import Finding, Survey
from rltrain.diagnosis.training import TrainingChecks
from rltrain.errors import RltrainError
from rltrain.play.episodes import FinishedEpisodes
from rltrain.play.messages import Block
from rltrain.report.stats import EVALUATION_REWARD, Summary
from rltrain.run.behavior import Behavior
from rltrain.run.hook import Every, Hook
from rltrain.run.hooks.curriculum import Curriculum
from rltrain.run.hooks.self_play import SelfPlay

log = logging.getLogger(__name__)


# The scene is checked once a behavior has taken SURVEY_STEPS steps, and also either SURVEY_EPISODES episodes or
# SURVEY_TICKS env steps.
SURVEY_STEPS = 5000
SURVEY_EPISODES = 100
SURVEY_TICKS = 2500

# The run fails once consecutive summary periods have skipped this many gradient steps for NaN or inf.
MAX_SKIPPED_GRADIENT_STEPS = 1000
MAX_NAN_TICKS = 500  # the run fails after this many ticks with NaN and no usable step between them
MAX_UNFINISHED_BUFFERS = 8  # warn if the steps of unfinished trajectories exceed this many times `buffer_size`


@attrs.define(eq=False)
class _State:
    """What the checks have seen of one behavior since the run was started or resumed."""

    summaries: Every
    survey: Survey
    checks: TrainingChecks
    was_trained: bool  # whether the behavior was resumed after an update, or started from another run
    first_step: int
    first_update: int
    skipped: int  # the count of skipped gradient steps at the last summary
    is_surveying: bool
    skipped_in_a_row: int = 0
    step_of_last_nan: int = -1
    nan_ticks: int = 0
    checked_update: float = 0  # the update count at the last check of the buffer; infinite after a warning


class Diagnostics(Hook):
    """Warns of whatever keeps a behavior from learning, and ends a run that cannot learn.

    Each finding is logged once, and kept in `findings`. `warm_starts` names the behaviors that start from another run.
    """

    def __init__(
        self, config: Config, warm_starts: Collection[str], curriculum: Curriculum, self_play: SelfPlay
    ) -> None:
        self.findings: list[Finding] = []
        self._config = config
        self._warm_starts = warm_starts
        self._curriculum = curriculum
        self._self_play = self_play
        self._states: dict[Behavior, _State] = {}
        self._parameters = curriculum.values
        self._started = 0.0

    def on_new_behaviors(self, behaviors: Sequence[Behavior]) -> None:
        self._started = self._started or time.perf_counter()
        for behavior in behaviors:
            trainer = behavior.trainer
            was_trained = bool(trainer.updates) or behavior.name in self._warm_starts
            self._states[behavior] = _State(
                Every(behavior.config.summary_freq, behavior),
                Survey(trainer.spec),
                TrainingChecks(behavior.config, trainer.spec, trainer.steps, was_trained),
                was_trained,
                first_step=trainer.steps,
                first_update=trainer.updates,
                skipped=_skipped_gradient_steps(behavior),
                is_surveying=trainer.needs_env,
                checked_update=trainer.updates,
            )
            _check_settings(behavior)

    def on_steps(self, behavior: Behavior, block: Block, episodes: FinishedEpisodes | None) -> None:
        state = self._states[behavior]
        if self._parameters is not self._curriculum.values:  # a new lesson has begun
            self._parameters = self._curriculum.values
            for each, own in self._states.items():
                own.checks = TrainingChecks(each.config, each.trainer.spec, each.steps, own.was_trained)
        elif episodes:
            state.checks.add(episodes)
        if block.skipped is not None and not behavior.is_finished:
            _count_nan_tick(behavior, state)
        if block.steps and state.is_surveying and not behavior.is_finished:
            survey = state.survey
            survey.add(block.steps, episodes, 0 if block.opponent_teams is None else len(block.opponent_teams))
            has_enough_episodes = survey.episode_count >= SURVEY_EPISODES or survey.ticks >= SURVEY_TICKS
            if survey.steps >= SURVEY_STEPS and has_enough_episodes:
                self._end_survey(behavior, state)

    def after_learning(self, behavior: Behavior) -> None:
        state = self._states[behavior]
        if behavior.trainer.updates > state.checked_update:
            _check_unfinished_steps(behavior, state)
        if state.summaries.is_due():
            _check_skipped_steps(behavior, state)

    def on_summary(self, name: str, summary: Summary) -> None:
        pools = self._self_play.pools
        teams = len({team for pool in pools.values() for team in pool.teams}) if name in pools else 0
        for behavior, state in self._states.items():
            if behavior.name == name and behavior.trainer.needs_env and EVALUATION_REWARD not in summary.scalars:
                faults = state.checks.faults(summary.step, summary.scalars, self._curriculum.waiting_for(name), teams)
                self._report(Finding(code, name, None, None, message) for code, message in faults)

    def finish(self) -> None:
        for behavior, state in self._states.items():
            if behavior.trainer.updates == state.first_update and behavior.steps > state.first_step:
                log.warning(
                    "'%s' ended before its first update, so it has learned nothing from these %s steps.",
                    *(behavior.name, f"{behavior.steps - state.first_step:,}"),
                )
        seen = [behavior.name for behavior in self._states]
        if seen and (absent := [name for name in self._config.behaviors if name not in seen]):
            log.warning("The config's %s never appeared. The environment had %s.", absent, seen)

    def _end_survey(self, behavior: Behavior, state: _State) -> None:
        state.is_surveying = False
        findings = scene.scene_findings(behavior.name, state.survey, behavior.config)
        self._report(each for each in findings if not state.was_trained or each.code in scene.FOR_ANY_POLICY)
        if not any(own.is_surveying for own in self._states.values()):
            surveys = {each.name: own.survey for each, own in self._states.items()}
            seconds_per_tick = (time.perf_counter() - self._started) / state.survey.ticks
            self._report(scene.speed_findings(surveys, self._config, seconds_per_tick))

    def _report(self, findings: Iterable[Finding]) -> None:
        known = {(each.code, each.behavior, each.sensor) for each in self.findings}
        for finding in findings:
            if (finding.code, finding.behavior, finding.sensor) not in known:
                self.findings.append(finding)
                if finding.code != "blank_camera":  # the env pool has already warned of that
                    log.warning("%s", finding)


def _check_settings(behavior: Behavior) -> None:
    trainer = behavior.trainer
    buffer_size = trainer.settings.buffer_size
    needed = min(getattr(trainer.settings, "buffer_init_steps", buffer_size), buffer_size)
    if trainer.needs_env and not trainer.updates and needed > behavior.config.step_limit > 0:
        log.warning(
            "'%s' will learn nothing: its first update needs %s steps, and max_steps is %s. "
            "Raise max_steps, or lower buffer_size or buffer_init_steps.",
            *(behavior.name, f"{needed:,}", f"{behavior.config.max_steps:,}"),
        )
    if not trainer.needs_env and any(sensor.kind == "entities" for sensor in trainer.spec.observations):
        log.warning(
            "For Unity package 2.x, export '%s' again with: rltrain export RUN --unity-version 2.0.1", behavior.name
        )


def _count_nan_tick(behavior: Behavior, state: _State) -> None:
    state.nan_ticks = state.nan_ticks + 1 if behavior.steps == state.step_of_last_nan else 0
    state.step_of_last_nan = behavior.steps
    if state.nan_ticks >= MAX_NAN_TICKS:
        raise RltrainError(
            f"'{behavior.name}' gets NaN or inf so often that no step is usable. The first warnings name the "
            "sensor. Look for a division by zero or runaway physics in the environment, then --resume."
        )


def _check_unfinished_steps(behavior: Behavior, state: _State) -> None:
    """Warn if unfinished trajectories will wait for many updates, as happens with very many agents."""
    state.checked_update = behavior.trainer.updates
    buffers = behavior.trainer.buffer.size // behavior.trainer.settings.buffer_size
    if buffers >= MAX_UNFINISHED_BUFFERS:
        state.checked_update = math.inf
        log.warning(
            "'%s': unfinished trajectories hold %d buffers' worth of steps, which will be stale by their update. "
            "With this many agents, lower time_horizon or raise buffer_size.",
            *(behavior.name, buffers),
        )


def _check_skipped_steps(behavior: Behavior, state: _State) -> None:
    new = _skipped_gradient_steps(behavior) - state.skipped
    state.skipped += new
    state.skipped_in_a_row = state.skipped_in_a_row + new if new else 0
    problem = (
        f"'{behavior.name}': the loss was NaN or inf, so {new} gradient steps were skipped. Look for huge "
        "rewards or observations; try normalize: true, or a lower learning_rate."
    )
    if state.skipped_in_a_row >= MAX_SKIPPED_GRADIENT_STEPS:
        raise RltrainError(problem)
    if new:
        log.warning("%s", problem)


def _skipped_gradient_steps(behavior: Behavior) -> int:
    return sum(optimizer.skipped for optimizer in optimizers_of(behavior.trainer))
