"""The state that the training thread and the web server share. Values are replaced, so reads need no lock."""

import logging
import math
import threading
import time
from typing import Any

import attrs

from rltrain.diagnosis.scene import Finding
from rltrain.run.hooks.evaluations import Evaluations
from rltrain.run.hooks.report import Outcome

JOBS = ("save", "evaluate", "gif")
COMMANDS = (*JOBS, "pause", "continue", "cancel", "stop")
MAX_WARNINGS = 3
STALLED_SECONDS = 10  # after this long without a step, the page shows the run as stalled


class Board:
    """Holds the run's status for the page, and the page's commands for the run."""

    def __init__(self, run_id: str, evaluations: Evaluations, stop: threading.Event) -> None:
        self._run_id = run_id
        self._evaluations = evaluations
        self._stop = stop
        self._submitting = threading.Lock()
        # Written by the training thread:
        self.status = "waiting"
        self.last_step_time = math.inf
        self.snapshot: dict[str, Any] = {"lessons": [], "findings": [], "behaviors": []}
        self.outcome = Outcome()
        self.frames: dict[int, bytes] = {}  # each behavior's latest frame as PNG, by its index in the snapshot
        self.gifs = evaluations.gifs
        self.warnings = Warnings()
        self.has_ended = threading.Event()
        # Written by the server's threads:
        self.last_visit = -math.inf
        self.wants_pause = False
        self.jobs: list[str] = []  # a job stays in the list until it is done

    def submit(self, command: str) -> None:
        """Accept a command from the page. A job that is already queued or running is ignored."""
        if command == "stop":
            self._stop.set()
        elif command == "cancel":
            if activity := self._evaluations.activity:
                activity.is_cancelled = True
        elif command in JOBS:
            with self._submitting:
                if command not in self.jobs:
                    self.jobs.append(command)
        else:
            self.wants_pause = command == "pause"

    def state(self) -> dict[str, Any]:
        activity = self._evaluations.activity
        status = activity.status if activity else self.status
        silence = time.monotonic() - self.last_step_time
        if status == "training" and silence > STALLED_SECONDS:
            status = "stalled"
        if self._stop.is_set():
            status = "stopping"
        if self.has_ended.is_set():
            status = "ended"
        outcome = self.outcome  # read after the status, because the training thread writes it first
        gifs = list(self.gifs)
        return {
            "run": self._run_id,
            "status": status,
            "seconds_stalled": round(silence) if status == "stalled" else None,
            "activity": activity and {"text": str(activity), "done": activity.episodes_done, "of": activity.episodes},
            "jobs": list(self.jobs),
            "wants_pause": self.wants_pause,
            "notice": " ".join(outcome.successes + outcome.errors),
            **attrs.asdict(outcome),
            "warnings": self.warnings.latest,
            "gifs": len(gifs),
            "latest_gifs": list({gif.behavior: (number, str(gif)) for number, gif in enumerate(gifs)}.values()),
            **self.snapshot,
        }


class Warnings(logging.Handler):
    """Keeps the latest logged warnings, such as a player's crash. The page shows the doctor's findings separately."""

    def __init__(self) -> None:
        super().__init__(logging.WARNING)
        self.latest: list[str] = []

    def emit(self, record: logging.LogRecord) -> None:
        if not any(isinstance(each, Finding) for each in record.args or ()):
            first, *rest = record.getMessage().split("\n")  # keep the first and last line, without a quoted Unity log
            line = " ".join([time.strftime("%H:%M:%S"), first, *rest[-1:]])
            self.latest = [*self.latest, line][-MAX_WARNINGS:]
