"""Runs the page's commands on the training thread, and reports their results and the run's end."""

import contextlib
import threading
from collections.abc import Iterable, Sequence

import attrs

from rltrain.dashboard.board import Board, Outcome
from rltrain.envs.base import Stopped
from rltrain.errors import RltrainError, first_line
from rltrain.run.behavior import Behavior
from rltrain.run.hooks.evaluations import Cancelled, Evaluations
from rltrain.run.hooks.saving import Saving
from rltrain.store import checkpoint
from rltrain.store.folder import RunFolder

PAUSED_POLL_SECONDS = 0.1


@attrs.define(eq=False)
class Controls:
    """Pauses the run, and runs the jobs that the page requests. Neither counts as training time."""

    _board: Board
    _saving: Saving
    _evaluations: Evaluations
    _stop: threading.Event

    def run_commands(self, behaviors: Sequence[Behavior]) -> None:
        """Run the queued jobs, and block while paused. Players wait for their actions, so they do not time out."""
        board = self._board
        with contextlib.ExitStack() as clocks:
            for behavior in behaviors:
                clocks.enter_context(behavior.scores.clock.paused())
            while (board.jobs or board.wants_pause) and not self._stop.is_set():
                if board.jobs:
                    board.outcome = Outcome()
                    outcome = self._run_job(board.jobs[0], behaviors)
                    # Remove the job before its outcome is shown, so that the user can repeat it at once.
                    del board.jobs[0]
                    board.outcome = outcome
                else:
                    board.status = "paused"
                    self._stop.wait(PAUSED_POLL_SECONDS)
        board.status = "training"

    def _run_job(self, job: str, behaviors: Sequence[Behavior]) -> Outcome:
        """Run a job for all behaviors. If it fails for one behavior, it still runs for the others."""
        outcome = Outcome()
        do = {"save": self._save, "evaluate": self._evaluate, "gif": self._record}[job]
        for group in [behaviors] if job == "evaluate" else [[each] for each in behaviors]:
            try:
                outcome.successes += do(group)
            except Cancelled as cancelled:
                outcome.successes.append(str(cancelled))
                break
            except RltrainError as error:
                if str(error) not in outcome.errors:
                    outcome.errors.append(str(error))
        return outcome

    def _save(self, behaviors: Sequence[Behavior]) -> list[str]:
        self._board.status = "saving"
        for behavior in behaviors:
            self._saving.save(behavior)
        return [f"Saved {each.name} at step {each.steps:,}." for each in behaviors]

    def _evaluate(self, behaviors: Sequence[Behavior]) -> list[str]:
        return [f"{name} scores {score}." for name, score in self._evaluations.evaluate(behaviors).items()]

    def _record(self, behaviors: Sequence[Behavior]) -> list[str]:
        return [f"Recorded {self._evaluations.record(each)}." for each in behaviors]


def final_outcome(
    error: BaseException | None, behaviors: Iterable[Behavior], run: RunFolder, saving: Saving
) -> Outcome:
    """Describe why the run ended and what was saved. It checks the files, as the last save may have failed."""
    outcome = Outcome()
    if error and not isinstance(error, Stopped):
        outcome.errors.append(_explain(error))
    for behavior in behaviors:
        subject = f"{behavior.name} at step {behavior.steps:,}"
        saved = {step: path for step, path in checkpoint.numbered(run.of(behavior.name)).items() if path.is_file()}
        if behavior.steps not in saved:
            rest = f" There is a checkpoint from step {max(saved):,}." if saved else ""
            outcome.errors.append(f"{subject} was not saved.{rest}")
        elif model := saving.saver_of(behavior).describe():
            outcome.successes.append(f"Saved {subject}. {model}")
        else:
            outcome.successes.append(f"Saved {subject} as {saved[behavior.steps]}.")
            outcome.errors.append(f"The model of {subject} was not exported. Try: rltrain export {run.path}")
    if not (outcome.successes or outcome.errors):
        outcome.successes.append("Stopped before the first step, with nothing to save.")
    return outcome


def _explain(error: BaseException) -> str:
    if isinstance(error, RltrainError):
        return str(error)
    if isinstance(error, KeyboardInterrupt):
        return "The run was interrupted in the terminal."
    return f"{type(error).__name__}: {first_line(error)}\nThe terminal may say more."
