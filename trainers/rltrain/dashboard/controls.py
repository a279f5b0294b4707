"""Carries out the page's buttons, on the training thread."""

import contextlib
import threading
from collections.abc import Sequence

import attrs

from rltrain.dashboard.board import Board, Outcome
from rltrain.errors import RltrainError
from rltrain.run.behavior import Behavior
from rltrain.run.hooks.evaluations import Cancelled, Evaluations
from rltrain.run.hooks.saving import Saving

PAUSED_POLL_SECONDS = 0.1


@attrs.define(eq=False)
class Controls:
    """Neither a pause nor a job counts as training time."""

    _board: Board
    _saving: Saving
    _evaluations: Evaluations
    _stop: threading.Event

    def obey(self, behaviors: Sequence[Behavior]) -> None:
        """While paused, the run waits in here. Each player waits for its reply, so none looks hung."""
        board = self._board
        with contextlib.ExitStack() as clocks:
            for behavior in behaviors:
                clocks.enter_context(behavior.scores.clock.paused())
            while (board.jobs or board.wants_pause) and not self._stop.is_set():
                if board.jobs:
                    board.outcome = Outcome()
                    outcome = self._carry_out(board.jobs[0], behaviors)
                    del board.jobs[0]  # first, so that whoever sees the outcome can ask again
                    board.outcome = outcome
                else:
                    board.status = "paused"
                    self._stop.wait(PAUSED_POLL_SECONDS)
        board.status = "training"

    def _carry_out(self, job: str, behaviors: Sequence[Behavior]) -> Outcome:
        """One behavior's failure does not keep the next from being saved or recorded."""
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
