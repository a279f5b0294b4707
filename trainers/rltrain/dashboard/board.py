"""What the training thread and the server's threads share. Each side replaces a value whole, so neither waits."""

import logging
import math
import threading
import time
from typing import Any

import attrs

from rltrain.diagnosis.scene import Finding
from rltrain.run.hooks.evaluations import Evaluations

JOBS = ("save", "evaluate", "gif")
COMMANDS = (*JOBS, "pause", "continue", "cancel", "stop")
MAX_WARNINGS = 3
STALLED_SECONDS = 10  # without a step, after which the run no longer shows as training


@attrs.define
class Outcome:
    """What came of a job, or of the whole run."""

    successes: list[str] = attrs.Factory(list)
    errors: list[str] = attrs.Factory(list)


class Board:
    """The run writes on it how things stand, and the page what it wants done."""

    def __init__(self, run_id: str, evaluations: Evaluations, stop: threading.Event) -> None:
        self._run_id = run_id
        self._evaluations = evaluations
        self._stop = stop
        self._submitting = threading.Lock()
        # From the run:
        self.status = "waiting"
        self.last_step_time = math.inf
        self.is_finished = False  # whether every behavior has trained to its end
        self.snapshot: dict[str, Any] = {"lessons": [], "findings": [], "behaviors": []}
        self.outcome = Outcome()
        self.frames: dict[int, bytes] = {}  # PNG, by the behavior's place in the snapshot
        self.gifs = evaluations.gifs
        self.warnings = Warnings()
        self.has_ended = threading.Event()
        # From the page:
        self.last_visit = -math.inf
        self.wants_pause = False
        self.jobs: list[str] = []  # each stays until it is done

    def submit(self, command: str) -> None:
        """A job that is waiting or under way is not taken again."""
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
        outcome = self.outcome  # read after the status, as it is written before
        gifs = list(self.gifs)
        return {
            "run": self._run_id,
            "status": status,
            "is_finished": self.is_finished,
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
    """Keeps the log's last warnings, such as that of a crashed player. Findings have a place of their own."""

    def __init__(self) -> None:
        super().__init__(logging.WARNING)
        self.latest: list[str] = []

    def emit(self, record: logging.LogRecord) -> None:
        if not any(isinstance(each, Finding) for each in record.args or ()):
            first, *rest = record.getMessage().split("\n")  # a player's log may stand between the first and the last
            line = " ".join([time.strftime("%H:%M:%S"), first, *rest[-1:]])
            self.latest = [*self.latest, line][-MAX_WARNINGS:]
