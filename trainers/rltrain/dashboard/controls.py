"""Runs the page's commands on the training thread, and reports their results."""

import contextlib
import threading
from collections.abc import Sequence

import attrs

from rltrain.dashboard.board import Board
from rltrain.errors import RltrainError
from rltrain.run.behavior import Behavior
from rltrain.run.hooks.evaluations import Cancelled, Evaluations
from rltrain.run.hooks.report import Outcome
from rltrain.run.hooks.saving import Saving

PAUSED_POLL_SECONDS = 0.1


@attrs.define(eq=False)
class Controls:
    """Carries out the page's Pause, Save, Evaluate and GIF buttons. Their time does not count as training time."""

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
