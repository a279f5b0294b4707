"""Evaluations and GIFs during training, on environments of their own.

They leave the buffer, the normalizer, the step count and the random state as they were.
"""

import contextlib
import logging
import threading
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

import attrs

from rltrain import registry
from rltrain.envs.measures import SUCCESS
from rltrain.envs.opening import is_env_object, split_prefix
from rltrain.errors import RltrainError, UserError
from rltrain.networks.policy import Policy
from rltrain.play.evaluation import Score, evaluate
from rltrain.play.measures import warn_of_absent
from rltrain.play.playback import Playback, seeded, separate_sampler
from rltrain.play.recording import record_gif
from rltrain.play.rollout import NewBehavior, Rollout
from rltrain.play.sampler import LocalSampler
from rltrain.play.task import Task
from rltrain.report.display import say
from rltrain.report.stats import EVALUATION_REWARD, Summary
from rltrain.run.activity import Activity, WatchedPlayback
from rltrain.run.behavior import Behavior
from rltrain.run.hook import Every, Hook
from rltrain.run.hooks.saving import Saving
from rltrain.run.hooks.summaries import Summaries
from rltrain.run.plan import RunPlan
from rltrain.run.trainers import Trainers
from rltrain.specs import BehaviorSpec
from rltrain.store.run_store import RunStore

log = logging.getLogger(__name__)


@attrs.frozen
class Gif:
    """A recording that this start has made."""

    behavior: str
    step: int
    path: Path

    def __str__(self) -> str:
        return f"{self.behavior} at step {self.step:,}"


@attrs.define(eq=False)
class Evaluations(Hook):
    """Its environments start on first use, and stay until the run ends."""

    _plan: RunPlan
    _trainers: Trainers
    _store: RunStore
    _summaries: Summaries
    _saving: Saving
    _stop: threading.Event
    _players: int  # that training uses, and whose side channels are taken

    activity: Activity | None = None  # the one under way
    listeners: list[Callable[[], None]] = attrs.Factory(list)  # called before each
    gifs: list[Gif] = attrs.Factory(list)
    _schedules: dict[Behavior, tuple[Every, Every]] = attrs.Factory(dict)  # of scores, and of GIFs
    _samplers: dict[bool, tuple[LocalSampler, contextlib.ExitStack]] = attrs.Factory(dict)  # by whether it renders
    _training_task: Task = Task()
    _count: int = 0
    _unmeasured: set[Behavior] = attrs.Factory(set)  # that have had their warning

    def __attrs_post_init__(self) -> None:
        settings = self._plan.config.evaluation
        if settings.every_steps or settings.gif_every_steps:
            self._require_own_envs()

    def on_new_behaviors(self, behaviors: Sequence[Behavior]) -> None:
        settings = self._plan.config.evaluation
        for each in behaviors:
            self._schedules[each] = Every(settings.every_steps, each), Every(settings.gif_every_steps, each)

    def next_task(self, task: Task) -> Task:
        self._training_task = task
        return task

    def after_rollout(self, rollout: Rollout) -> None:
        try:
            if due := [behavior for behavior, (scores, _) in self._schedules.items() if scores.is_due()]:
                self.evaluate(due)
            for behavior, (_, gifs) in self._schedules.items():
                if gifs.is_due():
                    say(f"Recorded {self.record(behavior)}.")
        except RltrainError as error:
            log.warning("%s\nTraining goes on without that evaluation or GIF.", error)

    def evaluate(self, behaviors: Sequence[Behavior]) -> dict[str, Score]:
        settings = self._plan.config.evaluation
        with self._announced(Activity(settings.episodes)) as activity, self._playback(activity) as playback:
            scores = evaluate(playback, settings.episodes, activity.note_progress)
        scored = {behavior: scores[behavior.name] for behavior in behaviors if behavior.name in scores}
        for behavior, score in scored.items():
            scalars = {f"Evaluation/{name}": mean for name, mean in score.measures.items()}
            scalars |= {EVALUATION_REWARD: score.mean, "Evaluation/Interval 95": score.ci95}
            self._summaries.write(behavior.name, Summary(behavior.steps, scalars))
            shown = [name for name in score.measures if name in (SUCCESS, behavior.config.score_by)]
            measures = "".join(f", {name} {score.measures[name]:.4g}" for name in shown)
            say(f"{behavior.name}: step {behavior.steps:,}, evaluation {score}{measures}")
            if settings.every_steps:
                self._judge(behavior, score)
        return {behavior.name: score for behavior, score in scored.items()}

    def record(self, behavior: Behavior) -> Path:
        with self._announced(Activity(behavior=behavior.name)) as activity, self._playback(activity) as playback:
            path = self._store.write_gif(behavior.name, behavior.steps, record_gif(playback, behavior.name, 1))
        self.gifs.append(Gif(behavior.name, behavior.steps, path))
        return path

    def close(self) -> None:
        while self._samplers:
            self._samplers.popitem()[1][1].close()

    def _judge(self, behavior: Behavior, evaluation: Score) -> None:
        if (score := behavior.scores.score_of(evaluation)) is not None:
            behavior.scores.track(score, behavior.steps)
            self._saving.keep_if_best(behavior, score)
        elif behavior not in self._unmeasured:
            self._unmeasured.add(behavior)
            consequence = "An evaluation without it gives no score."
            warn_of_absent(behavior.name, behavior.scores.name, evaluation.measures, consequence)

    @contextlib.contextmanager
    def _announced(self, activity: Activity) -> Iterator[Activity]:
        for listener in self.listeners:
            listener()
        self.activity = activity
        try:
            yield activity
        finally:
            self.activity = None

    @contextlib.contextmanager
    def _playback(self, activity: Activity) -> Iterator[Playback]:
        config = self._plan.config
        render = activity.behavior is not None
        if render not in self._samplers:
            self._open(render)
        self._count += 1
        policies = {behavior.name: behavior.trainer.shipped_policy() for behavior in self._schedules}
        task = Task(self._training_task.parameters, resets=self._count)
        try:
            with seeded(config.env_settings.seed + self._count):
                sampler, _ = self._samplers[render]
                deterministic = config.evaluation.deterministic
                yield WatchedPlayback(activity, sampler, policies, task, deterministic, self._untrained)
        except RltrainError:
            self._samplers.pop(render)[1].close()
            raise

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

    def _require_own_envs(self) -> None:
        settings = self._plan.config.env_settings
        if not settings.env_path or settings.attach or is_env_object(self._plan.env):
            raise UserError(
                "Evaluations and GIFs start environments of their own, so they need --env, and no --attach."
            )
