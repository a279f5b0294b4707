"""Trains and scores one trial in a separate process, so that a crash cannot end the search."""

import contextlib
import math
import multiprocessing
import os
import statistics
import sys
import traceback
from collections.abc import Callable, Sequence
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any, Literal

import attrs

from rltrain.config.settings import Config
from rltrain.envs import watchdog
from rltrain.envs.base import Stopped
from rltrain.errors import EnvError, RltrainError, UserError, first_line
from rltrain.launch import launch
from rltrain.play.episodes import EpisodeWindow, FinishedEpisodes
from rltrain.play.messages import Block, Rollout
from rltrain.run.behavior import Behavior
from rltrain.run.hook import Hook
from rltrain.run.plan import resolve
from rltrain.run.scores import FEWEST_EPISODES

STAGES = 10
QUIT_SECONDS = 30

Outcome = Literal["complete", "pruned", "failed", "invalid", "interrupted"]


class Scoring(Hook):
    """Scores a trial by the behavior `name`, or by all behaviors if that is None.

    After each tenth of the run, it passes the score so far to `should_continue`, and stops the run if that returns
    false.
    """

    def __init__(self, name: str | None, should_continue: Callable[[int, float | None], bool]) -> None:
        self.has_begun = False
        self._name = name
        self._should_continue = should_continue
        self._episodes: dict[Behavior, EpisodeWindow] = {}
        self._stage = 0

    def on_new_behaviors(self, behaviors: Sequence[Behavior]) -> None:
        self.has_begun = True
        self._episodes |= {each: EpisodeWindow() for each in behaviors if self._name in (None, each.name)}

    def on_steps(self, behavior: Behavior, block: Block, episodes: FinishedEpisodes | None) -> None:
        if episodes and behavior in self._episodes:
            self._episodes[behavior].add(episodes.total.tolist(), behavior.steps)

    def after_rollout(self, rollout: Rollout) -> None:
        stage = min((STAGES * each.steps // max(each.config.planned_steps, 1) for each in self._episodes), default=0)
        if self._stage < stage < STAGES:
            self._stage = stage
            if not self._should_continue(stage, self.score()):
                raise Stopped

    @property
    def was_cut_short(self) -> bool:
        return not self.has_begun or not all(behavior.is_finished for behavior in self._episodes)

    @property
    def plays(self) -> bool:
        """Whether the score comes from episodes. Otherwise it comes from held-out demo steps."""
        return all(behavior.trainer.needs_env for behavior in self._episodes)

    def score(self) -> float | None:
        scores = [score for behavior in self._episodes if (score := self._score_of(behavior)) is not None]
        return statistics.fmean(scores) if scores else None

    def _score_of(self, behavior: Behavior) -> float | None:
        """Return the mean reward in the last tenth of the run.

        For `bc`, return how well it fits held-out demo steps.
        """
        if not behavior.trainer.needs_env:
            fit = behavior.trainer.assess()
            return fit.get("Held-out/Accuracy", 0) - fit.get("Held-out/Squared Error", 0) if fit else None
        since = behavior.steps - behavior.config.planned_steps / STAGES
        return self._episodes[behavior].mean(since, at_least=FEWEST_EPISODES)


@attrs.frozen
class InterimScore:
    """A trial's score so far. The trial then waits to be told whether to continue."""

    stage: int
    score: float | None


@attrs.frozen
class TrialResult:
    """How a trial ended. It is the last message from the trial's process."""

    outcome: Outcome
    score: float | None = None
    problem: str | None = None
    start_error: RltrainError | None = None  # set if the run failed before its first step
    is_unscorable: bool = False  # the run finished, but had no episode or held-out step to score


class TrainingProcess:
    """The process of one trial. Its output goes to `log_file`, or to stderr if that is None."""

    def __init__(self, config: Config, behavior: str | None, log_file: Path | None) -> None:
        can_fork = "forkserver" in multiprocessing.get_all_start_methods()
        processes: Any = multiprocessing.get_context("forkserver" if can_fork else "spawn")
        # The fork server imports these modules once, for all trials.
        processes.set_forkserver_preload([__name__, "gymnasium", "rltrain.export.tracing"])
        self.log_file = log_file
        self.connection, theirs = processes.Pipe()
        self._process = processes.Process(target=_train, args=(config, behavior, log_file, theirs))
        watchdog.start()
        self._process.start()
        watchdog.guard(self._process.pid)
        theirs.close()

    def receive(self) -> InterimScore | TrialResult:
        try:
            return self.connection.recv()
        except (EOFError, OSError):
            self._process.join(QUIT_SECONDS)
            return TrialResult("failed", problem=f"Its process died with exit code {self._process.exitcode}.")

    def answer(self, should_continue: bool) -> None:
        with contextlib.suppress(OSError):  # if the process has died, the next `receive` reports that
            self.connection.send(should_continue)

    def interrupt(self) -> None:
        self._process.terminate()

    def close(self) -> None:
        self.connection.close()
        self._process.join(QUIT_SECONDS)
        if self._process.is_alive():
            watchdog.kill_tree(self._process.pid)


def _train(config: Config, behavior: str | None, log_file: Path | None, search: Connection) -> None:
    _print_to(log_file)
    was_pruned = False

    def should_continue(stage: int, score: float | None) -> bool:
        nonlocal was_pruned
        search.send(InterimScore(stage, score))
        was_pruned = not search.recv()
        return not was_pruned

    scoring = Scoring(behavior, should_continue)
    saving = attrs.evolve(config.checkpoint_settings, force=True)  # overwrite the runs of a deleted search
    evaluation = attrs.evolve(config.evaluation, automatic=False)  # trials need no final evaluation
    try:
        launch(resolve(attrs.evolve(config, checkpoint_settings=saving, evaluation=evaluation)), [scoring])
        ending = TrialResult("pruned", scoring.score()) if was_pruned else _result_of(scoring)
    except Exception as error:
        traceback.print_exc()
        problem = str(error) if isinstance(error, RltrainError) else f"{type(error).__name__}: {first_line(error)}"
        kind = next((each for each in (UserError, EnvError) if isinstance(error, each)), RltrainError)
        ending = TrialResult("failed", problem=problem, start_error=None if scoring.has_begun else kind(problem))
    with contextlib.suppress(OSError):
        search.send(ending)


def _print_to(log_file: Path | None) -> None:
    if log_file:
        with log_file.open("wb") as file:
            os.dup2(file.fileno(), 2)
        # Replace the stream, as one that was opened for a Windows console cannot write to a file.
        sys.stderr = os.fdopen(2, "w", buffering=1, encoding="utf-8", errors="backslashreplace", closefd=False)
    os.dup2(2, 1)  # the trial's stdout goes to stderr, as `rltrain tune` prints its result to stdout
    sys.stdout = sys.stderr


def _result_of(scoring: Scoring) -> TrialResult:
    if scoring.was_cut_short:
        return TrialResult("interrupted")
    if (score := scoring.score()) is None:
        problem = (
            "It has no score, as no episode ended. Give the agent a Max Step in Unity, set the environment parameter "
            "max_episode_steps, or raise the trials' steps."
            if scoring.plays
            else "It has no score, as no step was held out. Raise held_out, or give a demo with more episodes."
        )
        return TrialResult("failed", problem=problem, is_unscorable=True)
    return (
        TrialResult("complete", score)
        if math.isfinite(score)
        else TrialResult("failed", problem=f"Its score is {score}.")
    )
