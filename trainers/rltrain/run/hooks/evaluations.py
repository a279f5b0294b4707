"""Evaluates checkpoints and records GIFs during training.

Evaluations play in extra environments, and so do not affect training. If no more environments can be started, as in the
Editor, they borrow training's.
"""

import contextlib
import logging
import math
import time
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path

import attrs

from rltrain.algorithms.base.factory import build_policy
from rltrain.envs.base import Stopped
from rltrain.envs.measures import SUCCESS
from rltrain.errors import RltrainError, first_line
from rltrain.networks.policy import Policy
from rltrain.play.capture import record_gif
from rltrain.play.episodes import FinishedEpisodes, warn_of_absent
from rltrain.play.evaluation import Score, evaluate
from rltrain.play.messages import Block, NewBehavior, Rollout, Task
from rltrain.play.playback import Playback, seeded
from rltrain.play.sampler import SharedSampler, evaluation_task
from rltrain.report.display import say
from rltrain.report.stats import EVALUATION_REWARD, Summary
from rltrain.run.behavior import Behavior
from rltrain.run.extra_envs import ExtraEnvs
from rltrain.run.hook import Every, Hook
from rltrain.run.hooks.saving import Saving
from rltrain.run.hooks.summaries import Summaries
from rltrain.run.interrupts import HUNG_SECONDS
from rltrain.run.plan import RunPlan
from rltrain.run.scores import FEWEST_EPISODES, NO_SCORE
from rltrain.run.trainers import Trainers
from rltrain.specs import BehaviorSpec
from rltrain.store.checkpoint import Checkpoint, Result
from rltrain.store.run_store import RunStore

log = logging.getLogger(__name__)


# An automatic evaluation runs at a summary only if all evaluations so far have cost at most this fraction of training.
SHARE = 0.05
FREE_TICKS = 1000  # Python envs may spend this many more env steps on evaluations, so that short runs get some
FREE_SECONDS = 0.25  # replaces `FREE_TICKS` for a run with `max_updates_per_step`, whose costs are in seconds
FEWEST_STEPS_APART = 2000
MOST_EPISODES = 100
LEAST_PATIENCE = 2000  # an evaluation waits at least this many env steps for an episode to end


class Cancelled(RltrainError):
    """The user has cancelled an evaluation or a recording. Training goes on."""


@attrs.define(eq=False)
class Activity:
    """The progress of an evaluation of `episodes` episodes, or of a recording of `behavior`."""

    episodes: int | None = None
    behavior: str | None = None
    ticks: int = 0
    episodes_done: int = 0  # the number of finished episodes, for the behavior that has the fewest
    is_cancelled: bool = False

    @property
    def status(self) -> str:
        return "evaluating" if self.episodes else "recording"

    def __str__(self) -> str:
        subject = "Evaluating" if self.episodes else f"Recording {self.behavior}"
        if not self.ticks:
            return f"{subject}: starting its environment."
        episodes = f"{self.episodes_done} of {self.episodes} episodes, " if self.episodes else ""
        return f"{subject}: {episodes}{self.ticks:,} steps played."

    def note_tick(self, ticks: int = 1) -> None:
        if self.is_cancelled:
            raise Cancelled(f"The {'evaluation' if self.episodes else 'recording'} was cancelled.")
        self.ticks += ticks

    def note_progress(self, share: float) -> None:
        self.episodes_done = round(share * (self.episodes or 0))


@attrs.frozen
class Gif:
    """A GIF that was recorded since the run was started or resumed."""

    behavior: str
    step: int
    path: Path

    def __str__(self) -> str:
        return f"{self.behavior} at step {self.step:,}"


@attrs.define(eq=False)
class _Schedule:
    """When one behavior is evaluated and recorded."""

    summaries: Every
    periodic: Every
    automatic: Every
    gifs: Every
    # Whether to evaluate immediately after a resume. That is needed if best.pt is the exported model, because its score
    # may be from before a change to the game.
    is_urgent: bool
    episodes: int  # the number of episodes that training has finished
    longest_episode: float = 0


@attrs.define(eq=False)
class Evaluations(Hook):
    """Runs the automatic and the periodic evaluations, and those that the dashboard asks for."""

    _plan: RunPlan
    _envs: ExtraEnvs
    _trainers: Trainers
    _store: RunStore
    _summaries: Summaries
    _saving: Saving

    training: SharedSampler = attrs.field(init=False)  # set before the loop starts
    activity: Activity | None = None  # the current evaluation or recording
    listeners: list[Callable[[], None]] = attrs.Factory(list)  # called before each activity
    # Each is called with the behavior's name, the step and the score of an evaluation.
    score_listeners: list[Callable[[str, int, Score], None]] = attrs.Factory(list)
    gifs: list[Gif] = attrs.Factory(list)
    _schedules: dict[Behavior, _Schedule] = attrs.Factory(dict)
    _training_task: Task = Task()
    _count: int = 0
    # The behaviors that were already warned that their `score_by` measure is missing.
    _unmeasured: set[Behavior] = attrs.Factory(set)
    _has_own_envs: bool = attrs.Factory(lambda self: self._plan.can_start_more_envs, takes_self=True)
    _ticks: dict[Behavior, float] = attrs.Factory(lambda: defaultdict(float))  # training ticks, over all samplers
    _spent_ticks: int = 0
    _spent_seconds: float = 0.0
    _ended_at: float | None = None

    def __attrs_post_init__(self) -> None:
        if self._plan.config.evaluation.gif_every_steps:
            self._envs.require()

    def on_new_behaviors(self, behaviors: Sequence[Behavior]) -> None:
        settings = self._plan.config.evaluation
        for each in behaviors:
            freq = each.config.summary_freq
            apart = freq * math.ceil(FEWEST_STEPS_APART / freq)
            intervals = (freq, settings.every_steps, apart, settings.gif_every_steps)
            summaries, periodic, automatic, gifs = (Every(interval, each) for interval in intervals)
            episodes = len(each.resumed.run["scores"]["recent"]) if each.resumed else 0
            self._schedules[each] = _Schedule(
                summaries, periodic, automatic, gifs, each.scores.is_behind_best, episodes
            )

    def on_steps(self, behavior: Behavior, block: Block, episodes: FinishedEpisodes | None) -> None:
        self._ticks[behavior] += block.ticks
        if episodes:
            schedule = self._schedules[behavior]
            schedule.episodes += len(episodes.length)
            schedule.longest_episode = max(schedule.longest_episode, episodes.length.max())

    def next_task(self, task: Task) -> Task:
        self._training_task = task
        return task

    def after_rollout(self, rollout: Rollout) -> None:
        if not rollout.blocks or self.training.is_waiting:
            return
        settings = self._plan.config.evaluation
        is_periodic = settings.every_steps
        automatic = []
        for behavior, schedule in self._schedules.items():
            if schedule.summaries.is_due() and not is_periodic:
                behavior.scores.track_training(behavior.steps)
            if not (is_periodic or settings.automatic or behavior in self._saving.judged_by_games):
                # Use the latest model, as no evaluation will compare the two again.
                behavior.scores.is_behind_best = False
            if schedule.is_urgent or (schedule.automatic.is_due() and not is_periodic and self._can_afford_one()):
                # A finished behavior is evaluated at the end of the run instead.
                automatic += [behavior] * (not behavior.is_finished)
                schedule.is_urgent = False
        try:
            self._evaluate_automatically(automatic)
            if due := [behavior for behavior, schedule in self._schedules.items() if schedule.periodic.is_due()]:
                self.evaluate(due)
            for behavior, schedule in self._schedules.items():
                if schedule.gifs.is_due():
                    say(f"Recorded {self.record(behavior)}.")
        except RltrainError as error:
            if self.training.is_broken:
                raise
            log.warning("%s\nTraining goes on without that evaluation or GIF.", error)

    def finish(self) -> None:
        """Evaluate the final weights, and print which checkpoint was exported as the run's model."""
        self._ended_at = time.monotonic()
        try:
            if not (self.training.is_broken or self.training.is_waiting):
                self._evaluate_automatically([each for each in self._schedules if not self._saving.is_evaluated(each)])
        except Stopped:
            pass
        except (Exception, SystemExit) as error:  # the run is already saved, so it should not fail now
            log.warning("The last weights could not be evaluated: %s", first_line(error))
        for behavior in self._schedules:
            if text := self._saving.saver_of(behavior).describe():
                say(text)

    def evaluate(self, behaviors: Sequence[Behavior], is_automatic: bool = False) -> dict[str, Score]:
        """Score the behaviors' current weights, and save those weights with their scores."""
        settings = self._plan.config.evaluation
        frozen = {each: self._saving.finite_checkpoint(each) for each in behaviors}
        scores = self._play(frozen, is_automatic)
        for behavior, score in scores.items():
            for listener in self.score_listeners:
                listener(behavior.name, behavior.steps, score)
            if not is_automatic:  # callbacks and stats writers get only the evaluations that the user asked for
                scalars = {f"Evaluation/{name}": mean for name, mean in score.measures.items()}
                scalars |= {EVALUATION_REWARD: score.mean, "Evaluation/Interval 95": score.ci95}
                self._summaries.write(behavior.name, Summary(behavior.steps, scalars))
            shown = [name for name in score.measures if name in (SUCCESS, behavior.config.score_by)]
            measures = "".join(f", {name} {score.measures[name]:.4g}" for name in shown)
            say(f"{behavior.name}: step {behavior.steps:,}, evaluation {score}{measures}")
            if result := behavior.scores.result_of(score):
                if settings.every_steps:
                    behavior.scores.track(result.score, behavior.steps)
                self._check_best(behavior, result, is_automatic)
                self._saving.keep_evaluated(behavior, frozen[behavior], result)
            elif behavior not in self._unmeasured and not is_automatic:
                self._unmeasured.add(behavior)
                consequence = "An evaluation without it gives no score."
                warn_of_absent(behavior.name, behavior.scores.name, score.measures, consequence)
        return {behavior.name: score for behavior, score in scores.items()}

    def record(self, behavior: Behavior) -> Path:
        with self._playback(Activity(behavior=behavior.name), {}, borrows=False) as playback:
            path = self._store.write_gif(behavior.name, behavior.steps, record_gif(playback, behavior.name, 1))
        self.gifs.append(Gif(behavior.name, behavior.steps, path))
        return path

    def _evaluate_automatically(self, behaviors: Sequence[Behavior]) -> None:
        """Evaluate the behaviors, except those in self-play and those that have finished too few episodes."""
        can_play = self._has_own_envs or self._plan.sampling != "asynchronous"
        ready = [
            each
            for each in behaviors
            if each not in self._saving.judged_by_games
            and self._schedules[each].episodes >= min(FEWEST_EPISODES, each.config.score_episodes)
        ]
        if not (ready and can_play and self._plan.config.evaluation.automatic):
            return
        borrows = self._borrows(is_automatic=True)
        try:
            self.evaluate(ready, is_automatic=True)
        except (Stopped, Cancelled):
            raise
        except Exception as error:  # the user did not ask for these environments, so their failure is not fatal
            if borrows:
                raise
            log.warning("An evaluation failed: %s\nFrom now on, they use training's environments.", first_line(error))
            self._has_own_envs = False

    def _can_afford_one(self) -> bool:
        """Whether the budget allows another automatic evaluation.

        The cost is counted in env steps and updates, so that a seeded run repeats exactly. A run with
        `max_updates_per_step` depends on timing anyway, so there the cost is counted in seconds.
        """
        is_cheap = self._has_own_envs and not self._envs.is_unity
        if any(each.is_paced for each in self._schedules):
            seconds = max(each.scores.clock.seconds for each in self._schedules) - self._spent_seconds
            return self._spent_seconds <= SHARE * seconds + FREE_SECONDS * is_cheap
        ticks = self._envs.training_ticks(self._ticks)
        updates = sum(each.trainer.updates for each in self._schedules)
        return self._spent_ticks <= SHARE * (ticks + updates) + FREE_TICKS * is_cheap

    def _check_best(self, behavior: Behavior, current: Result, is_automatic: bool) -> None:
        """Evaluate best.pt again, if its score is from before a resume, or clearly beats the current weights' score.

        That score may have been luck, and the game may have changed in ways that no setting shows.
        """
        scores = behavior.scores
        if scores.best == NO_SCORE or (scores.best_result and not scores.clearly_beats(scores.best_result, current)):
            return
        if not (best := self._saving.saver_of(behavior).read_best()):
            scores.set_best(None)
            return
        again = self._play({behavior: best}, is_automatic).get(behavior)
        self._saving.rescore_best(behavior, best, scores.result_of(again) if again else None)

    def _play(self, frozen: Mapping[Behavior, Checkpoint], is_automatic: bool) -> dict[Behavior, Score]:
        episodes = self._plan.config.evaluation.episodes
        patience = math.inf
        if is_automatic:
            schedules = [self._schedules[each] for each in frozen]
            episodes = max(episodes, min(int(SHARE * min(each.episodes for each in schedules)), MOST_EPISODES))
            patience = max(LEAST_PATIENCE, *(10 * each.longest_episode for each in schedules))
        policies = {each.name: saved.policy().to(each.trainer.device) for each, saved in frozen.items()}
        activity = Activity(episodes)
        with self._playback(activity, policies, self._borrows(is_automatic)) as playback:
            scores = evaluate(playback, episodes, activity.note_progress, policies, patience)
        return {each: scores[each.name] for each in frozen if each.name in scores}

    def _borrows(self, is_automatic: bool) -> bool:
        """Whether an evaluation uses training's environments. The final one does, to avoid starting new ones."""
        if self._plan.sampling in ("asynchronous", "offline"):  # A3C's workers would learn from it, and bc has no envs
            return False
        return (self._ended_at is not None or not self._has_own_envs) if is_automatic else not self._envs.can_start

    def _watch(self, rollout: Rollout) -> None:
        """Count a step of the evaluation or recording, and end it at Ctrl-C. The final one gets a few more seconds."""
        is_in_grace = self._ended_at is not None and time.monotonic() <= self._ended_at + HUNG_SECONDS
        if self._envs.stop.is_set() and not is_in_grace:
            raise Stopped
        assert self.activity
        self.activity.note_tick(max(len(rollout.blocks) // len(self._schedules), 1))

    @contextlib.contextmanager
    def _playback(self, activity: Activity, policies: Mapping[str, Policy], borrows: bool) -> Iterator[Playback]:
        """Yield a `Playback` for one evaluation or recording. Behaviors not in `policies` use their current weights."""
        config = self._plan.config
        for listener in self.listeners:
            listener()
        self._count += 1
        self.activity = activity
        started = time.monotonic()
        envs = contextlib.nullcontext(self.training) if borrows else self._envs.sampler(render=not activity.episodes)
        try:
            with seeded(config.env_settings.seed + self._count), envs as sampler:
                acting = {
                    each.name: policies.get(each.name) or each.trainer.policy.with_averaged_weights()
                    for each in self._schedules
                }
                task = evaluation_task(self._training_task, self._count)
                compiled = {each.name for each in self._schedules if each.acting["compiled"]}
                yield Playback(sampler, acting, task, config.evaluation, self._untrained, self._watch, compiled)
        finally:
            self.activity = None
            self._spent_ticks += activity.ticks
            self._spent_seconds += time.monotonic() - started

    def _untrained(self, name: str, spec: BehaviorSpec) -> Policy:
        """Return a new policy for a behavior that appears in an evaluation before it has appeared in training."""
        self._trainers.factory.check_names([name], [behavior.name for behavior in self._schedules])
        config, _ = self._trainers.config_for(name, NewBehavior(spec))
        return build_policy(spec, config)
