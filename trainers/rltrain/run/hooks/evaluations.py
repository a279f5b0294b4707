"""Evaluations and GIFs during training. An evaluation freezes the weights that a checkpoint holds, and scores them.

On environments of its own it leaves training exactly as it was. Where none can be started, it borrows training's.
"""

import contextlib
import logging
import math
import threading
import time
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import attrs

from rltrain import registry
from rltrain.envs.base import Stopped
from rltrain.envs.measures import SUCCESS
from rltrain.envs.opening import is_env_object, split_prefix
from rltrain.errors import RltrainError, UserError, first_line
from rltrain.networks.policy import Policy
from rltrain.play.capture import record_gif
from rltrain.play.episodes import FinishedEpisodes, warn_of_absent
from rltrain.play.evaluation import Score, evaluate
from rltrain.play.playback import Playback, can_start_envs, seeded, separate_sampler
from rltrain.play.sampler import (
    Block,
    LocalSampler,
    NewBehavior,
    Rollout,
    Sampler,
    SharedSampler,
    Task,
    evaluation_task,
)
from rltrain.report.display import say
from rltrain.report.stats import EVALUATION_REWARD, Summary
from rltrain.run.behavior import Behavior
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


class Cancelled(RltrainError):
    """The user has given up on an evaluation or a recording. Training goes on."""


@attrs.define(eq=False)
class Activity:
    """An evaluation of so many `episodes` or, without them, a recording of one `behavior`."""

    episodes: int | None = None
    behavior: str | None = None
    ticks: int = 0
    episodes_done: int = 0  # by the behavior that has fewest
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


class WatchedPlayback(Playback):
    """Tells `activity` of each tick, and raises `Stopped` once `must_stop` returns true."""

    def __init__(self, activity: Activity, must_stop: Callable[[], bool], *arguments: Any) -> None:
        super().__init__(*arguments)
        self._activity = activity
        self._must_stop = must_stop

    def _is_stopped(self) -> bool:
        return self._must_stop()

    def ticks(self, with_frames: bool = False) -> Iterator[Rollout]:
        for rollout in super().ticks(with_frames):
            self._activity.note_tick(max(len(rollout.blocks) // len(self.policies), 1))
            yield rollout


# Automatic evaluations come at summaries, while they have cost no more than a share of training.
SHARE = 0.05
FREE_TICKS = 1000  # on top of that, on a Python env's own copies, so that a short run has some too
FREE_SECONDS = 0.25
FEWEST_STEPS_APART = 2000
MOST_EPISODES = 100
LEAST_PATIENCE = 2000  # ticks without an ending, after which episodes count as far as they have come


@attrs.frozen
class Gif:
    """A recording that this start has made."""

    behavior: str
    step: int
    path: Path

    def __str__(self) -> str:
        return f"{self.behavior} at step {self.step:,}"


@attrs.define(eq=False)
class _Schedule:
    """What is kept for each behavior."""

    summaries: Every
    periodic: Every
    automatic: Every
    gifs: Every
    is_urgent: bool  # an earlier model ships on the word of an earlier start, whose game may have been another
    episodes: int  # that training has finished
    longest_episode: float = 0


@attrs.define(eq=False)
class Evaluations(Hook):
    """Its own environments start on first use, and stay until the run ends."""

    _plan: RunPlan
    _trainers: Trainers
    _store: RunStore
    _summaries: Summaries
    _saving: Saving
    _stop: threading.Event
    _players: int  # that training uses, and whose side channels are taken

    training: SharedSampler = attrs.field(init=False)  # set before the loop starts
    activity: Activity | None = None  # the one under way
    listeners: list[Callable[[], None]] = attrs.Factory(list)  # called before each
    score_listeners: list[Callable[[str, int, Score], None]] = attrs.Factory(list)  # told the behavior and step too
    gifs: list[Gif] = attrs.Factory(list)
    _schedules: dict[Behavior, _Schedule] = attrs.Factory(dict)
    _samplers: dict[bool, tuple[LocalSampler, contextlib.ExitStack]] = attrs.Factory(dict)  # by whether it renders
    _training_task: Task = Task()
    _count: int = 0
    _unmeasured: set[Behavior] = attrs.Factory(set)  # that have had their warning
    _has_own_envs: bool = attrs.Factory(lambda self: self._plan.can_start_more_envs, takes_self=True)
    _ticks: Counter[Behavior] = attrs.Factory(Counter)  # of training, added up over its samplers
    _spent_ticks: int = 0
    _spent_seconds: float = 0.0
    _ended_at: float | None = None

    def __attrs_post_init__(self) -> None:
        if self._plan.config.evaluation.gif_every_steps:
            self._require_own_envs()

    def on_new_behaviors(self, behaviors: Sequence[Behavior]) -> None:
        settings = self._plan.config.evaluation
        for each in behaviors:
            freq = each.config.summary_freq
            intervals = (
                freq,
                settings.every_steps,
                freq * math.ceil(FEWEST_STEPS_APART / freq),
                settings.gif_every_steps,
            )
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
                behavior.scores.is_behind_best = False  # no later evaluation would correct it
            if schedule.is_urgent or (schedule.automatic.is_due() and not is_periodic and self._can_afford_one()):
                automatic += [behavior] * (not behavior.is_finished)  # a finished one is evaluated at the end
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
        """Evaluates the last weights, which are saved by now, and names the model to ship."""
        self._ended_at = time.monotonic()
        try:
            if not (self.training.is_broken or self.training.is_waiting):
                self._evaluate_automatically([each for each in self._schedules if not self._saving.is_evaluated(each)])
        except Stopped:
            pass
        except (Exception, SystemExit) as error:  # the run is saved, so this is no reason for it to fail
            log.warning("The last weights could not be evaluated: %s", first_line(error))
        for behavior in self._schedules:
            if text := self._saving.saver_of(behavior).describe():
                say(text)

    def evaluate(self, behaviors: Sequence[Behavior], is_automatic: bool = False) -> dict[str, Score]:
        """Scores their current weights, and keeps those with the score."""
        settings = self._plan.config.evaluation
        frozen = {each: self._saving.sound_checkpoint(each) for each in behaviors}
        scores = self._play(frozen, is_automatic)
        for behavior, score in scores.items():
            for listener in self.score_listeners:
                listener(behavior.name, behavior.steps, score)
            if not is_automatic:  # callbacks and stats writers get no summaries that they did not ask for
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

    def close(self) -> None:
        while self._samplers:
            self._samplers.popitem()[1][1].close()

    def _evaluate_automatically(self, behaviors: Sequence[Behavior]) -> None:
        """Leaves out those that games judge, and those whose episodes are not known to end."""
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
        except Exception as error:  # nobody asked for more environments, so no fault of theirs may end the run
            if borrows:
                raise
            log.warning("An evaluation failed: %s\nFrom now on, they use training's environments.", first_line(error))
            self._has_own_envs = False

    def _can_afford_one(self) -> bool:
        """Ticks and updates measure the cost, so that a seed repeats. A paced run goes by the clock anyway."""
        settings = self._plan.config.env_settings
        is_cheap = self._has_own_envs and split_prefix(settings.env_path)[0] != "unity"
        if any(each.is_paced for each in self._schedules):
            seconds = max(each.scores.clock.seconds for each in self._schedules) - self._spent_seconds
            return self._spent_seconds <= SHARE * seconds + FREE_SECONDS * is_cheap
        ticks = max(self._ticks.values(), default=0) * settings.num_envs / self._players
        updates = sum(each.trainer.updates for each in self._schedules)
        return self._spent_ticks <= SHARE * (ticks + updates) + FREE_TICKS * is_cheap

    def _check_best(self, behavior: Behavior, current: Result, is_automatic: bool) -> None:
        """Evaluates best.pt again, if its score is from an earlier start or would make it ship.

        The score may have been luck, and the game may have changed in ways that no setting shows.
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
        """Whether to play in training's environments. Once training has ended, that saves starting others."""
        if self._plan.sampling in ("asynchronous", "offline"):  # such workers would learn from it, or there are none
            return False
        return (self._ended_at is not None or not self._has_own_envs) if is_automatic else not self._can_start_envs()

    def _must_stop(self) -> bool:
        """After Ctrl-C, the last evaluation gets a few seconds."""
        return self._stop.is_set() and (self._ended_at is None or time.monotonic() > self._ended_at + HUNG_SECONDS)

    @contextlib.contextmanager
    def _playback(self, activity: Activity, policies: Mapping[str, Policy], borrows: bool) -> Iterator[Playback]:
        """The behaviors that `policies` lacks play with their current weights."""
        config = self._plan.config
        render = activity.behavior is not None
        for listener in self.listeners:
            listener()
        self._count += 1
        self.activity = activity
        started = time.monotonic()
        try:
            with seeded(config.env_settings.seed + self._count):
                if not (borrows or render in self._samplers):
                    self._open(render)
                sampler: Sampler = self.training if borrows else self._samplers[render][0]
                playing = {
                    each.name: policies.get(each.name) or each.trainer.shipped_policy() for each in self._schedules
                }
                task = evaluation_task(self._training_task, self._count)
                yield WatchedPlayback(
                    activity, self._must_stop, sampler, playing, task, config.evaluation, self._untrained
                )
        except Exception:
            if not borrows and render in self._samplers:
                self._samplers.pop(render)[1].close()
            raise
        finally:
            self.activity = None
            self._spent_ticks += activity.ticks
            self._spent_seconds += time.monotonic() - started

    def _open(self, render: bool) -> None:
        self._require_own_envs()
        plan = self._plan
        settings = plan.config.env_settings
        count = 1 if render or split_prefix(settings.env_path)[0] == "unity" else settings.num_envs
        config = attrs.evolve(plan.config, env_settings=attrs.evolve(settings, num_envs=count, base_port=None))
        context = {"render": render, "side_channels": lambda index: plan.side_channels(self._players + index)}
        stack = contextlib.ExitStack()
        self._samplers[render] = stack.enter_context(separate_sampler(config, plan.env, self._stop, **context)), stack

    def _untrained(self, name: str, spec: BehaviorSpec) -> Policy:
        """For a behavior that shows up here before it has in training."""
        self._trainers.factory.check_names([name], [behavior.name for behavior in self._schedules])
        config, _ = self._trainers.config_for(name, NewBehavior(spec))
        return registry.load("trainers", config.trainer_type).make_policy(spec, config)

    def _can_start_envs(self) -> bool:
        return can_start_envs(self._plan.config.env_settings) and not is_env_object(self._plan.env)

    def _require_own_envs(self) -> None:
        if not self._can_start_envs():
            raise UserError("GIFs are recorded in environments of their own, so they need --env, and no --attach.")
