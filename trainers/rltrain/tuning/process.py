"""One training run in a process of its own, so that no crash of it can end the search."""

import contextlib
import math
import multiprocessing
import os
import sys
import traceback
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any, Literal

import attrs

from rltrain.config.settings import Config
from rltrain.envs import watchdog
from rltrain.errors import EnvError, RltrainError, UserError, first_line
from rltrain.launch import launch
from rltrain.run.plan import resolve
from rltrain.tuning.scoring import Scoring

QUIT_SECONDS = 30

Outcome = Literal["complete", "pruned", "failed", "invalid", "interrupted"]


@attrs.frozen
class Report:
    """The score so far. The run waits to hear whether it should go on."""

    stage: int
    score: float | None


@attrs.frozen
class Ending:
    """A run's last message."""

    outcome: Outcome
    score: float | None = None
    problem: str | None = None
    start_error: RltrainError | None = None  # if it failed before its first step
    is_unscorable: bool = False  # it trained to its end, and there was nothing to score


class TrainingProcess:
    """What the run prints goes to `log_file`, or else to stderr."""

    def __init__(self, config: Config, behavior: str | None, log_file: Path | None) -> None:
        can_fork = "forkserver" in multiprocessing.get_all_start_methods()
        processes: Any = multiprocessing.get_context("forkserver" if can_fork else "spawn")
        processes.set_forkserver_preload([__name__, "gymnasium", "rltrain.export.tracing"])  # imported once for all
        self.log_file = log_file
        self.connection, theirs = processes.Pipe()
        self._process = processes.Process(target=_train, args=(config, behavior, log_file, theirs))
        watchdog.start()
        self._process.start()
        watchdog.guard(self._process.pid)
        theirs.close()

    def receive(self) -> Report | Ending:
        try:
            return self.connection.recv()
        except (EOFError, OSError):
            self._process.join(QUIT_SECONDS)
            return Ending("failed", problem=f"Its process died with exit code {self._process.exitcode}.")

    def answer(self, goes_on: bool) -> None:
        with contextlib.suppress(OSError):  # the next `receive` tells of its death
            self.connection.send(goes_on)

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

    def goes_on(stage: int, score: float | None) -> bool:
        nonlocal was_pruned
        search.send(Report(stage, score))
        was_pruned = not search.recv()
        return not was_pruned

    scoring = Scoring(behavior, goes_on)
    saving = attrs.evolve(config.checkpoint_settings, force=True)  # over what a deleted search has left
    evaluation = attrs.evolve(config.evaluation, automatic=False)  # a trial ships no model
    try:
        launch(resolve(attrs.evolve(config, checkpoint_settings=saving, evaluation=evaluation)), [scoring])
        ending = Ending("pruned", scoring.score()) if was_pruned else _ending_of(scoring)
    except Exception as error:
        traceback.print_exc()
        problem = str(error) if isinstance(error, RltrainError) else f"{type(error).__name__}: {first_line(error)}"
        kind = next((each for each in (UserError, EnvError) if isinstance(error, each)), RltrainError)
        ending = Ending("failed", problem=problem, start_error=None if scoring.has_begun else kind(problem))
    with contextlib.suppress(OSError):
        search.send(ending)


def _print_to(log_file: Path | None) -> None:
    if log_file:
        with log_file.open("wb") as file:
            os.dup2(file.fileno(), 2)
        # The stream for a Windows console cannot write to a file.
        sys.stderr = os.fdopen(2, "w", buffering=1, encoding="utf-8", errors="backslashreplace", closefd=False)
    os.dup2(2, 1)  # stdout is for the search's result
    sys.stdout = sys.stderr


def _ending_of(scoring: Scoring) -> Ending:
    if scoring.was_cut_short:
        return Ending("interrupted")
    if (score := scoring.score()) is None:
        problem = (
            "It has no score, as no episode ended. Give the agent a Max Step in Unity, set the environment parameter "
            "max_episode_steps, or raise the trials' steps."
            if scoring.plays
            else "It has no score, as no step was held out. Raise held_out, or give a demo with more episodes."
        )
        return Ending("failed", problem=problem, is_unscorable=True)
    return Ending("complete", score) if math.isfinite(score) else Ending("failed", problem=f"Its score is {score}.")
