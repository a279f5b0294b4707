"""Shows progress in the terminal or a notebook: a bar for each behavior, and a line for each summary."""

import contextlib
import datetime
import math
import time
from collections.abc import Mapping
from typing import Any

import attrs
from rich.console import Console
from rich.progress import BarColumn, Progress, Task, TextColumn

from rltrain.errors import score_text
from rltrain.report import stats

REFRESH_SECONDS = 0.5


def say(line: str) -> None:
    with contextlib.suppress(OSError, ValueError):  # Ctrl-C may close the output pipe before the run has saved
        print(line, flush=True)


@attrs.frozen
class Standing:
    """A behavior's training progress. A value that is not known yet is None."""

    steps: int
    reward: float | None  # the mean of recent episodes
    pace: float  # steps per second
    seconds_left: float | None
    may_end_sooner: bool  # whether a stop rule may end training before `seconds_left`
    turn: str = ""  # in self-play, a note that says which team is learning
    until: str = ""  # without a step limit, a note that says what will end training


class Display:
    """Prints summaries. On a terminal or in a notebook, it also draws a progress bar for each behavior."""

    def __init__(self) -> None:
        name, details = (TextColumn(f"{{task.{field}}}", markup=False) for field in ("description", "fields[details]"))
        self._bars = Progress(name, BarColumn(20), details, console=Console(), auto_refresh=False)
        self._is_terminal = self._bars.console.is_terminal
        self._cell = _notebook_output() if self._bars.console.is_jupyter else None
        self._is_drawn = self._is_terminal or self._cell is not None
        self._tasks: dict[str, Task] = {}
        self._refreshed = 0.0

    def add(self, behavior: str, max_steps: float, plays: bool) -> None:
        if self._is_terminal:
            self._bars.start()
        elif self._cell and not self._tasks:
            self._cell.display(self._bars)
        self._bars.add_task(behavior, total=max_steps if max_steps < math.inf else None, details="", plays=plays)
        self._tasks[behavior] = self._bars.tasks[-1]

    def is_stale(self) -> bool:
        return self._is_drawn and time.monotonic() - self._refreshed >= REFRESH_SECONDS

    def refresh(self, standings: Mapping[str, Standing]) -> None:
        self._refreshed = time.monotonic()
        for name, task in self._tasks.items() if self._is_drawn else ():
            standing = standings[name]
            reward = [] if standing.reward is None else [f"reward {score_text(standing.reward)}"]
            details = "  ".join([f"{standing.steps:,}", *reward, *_progress_notes(standing)])
            with contextlib.suppress(OSError):
                self._bars.update(task.id, completed=standing.steps, details=details, refresh=self._is_terminal)
        if self._cell and self._tasks:
            self._cell.update(self._bars)

    def summary(self, behavior: str, standing: Standing, summary: stats.Summary, notes: list[str]) -> None:
        parts = [f"{behavior}: step {summary.step:,}"]
        if (rewards := summary.histograms.get(stats.REWARD)) is not None:
            parts.append(f"reward {score_text(rewards.mean())} (std {score_text(rewards.std(), rewards.mean())})")
        elif self._tasks[behavior].fields["plays"]:
            parts.append("no episode has ended")
        shown = {"group reward": stats.GROUP_REWARD, "ELO": stats.ELO, **stats.HELD_OUT}
        parts += [
            f"{label} {score_text(summary.scalars[tag])}" for label, tag in shown.items() if tag in summary.scalars
        ]
        if skipped := summary.scalars.get(stats.SKIPPED):
            parts.append(f"{skipped:,.0f} skipped for NaN or inf")
        say(", ".join([*parts, *_progress_notes(standing), *notes]))

    def close(self) -> None:
        if self._is_terminal:
            with contextlib.suppress(OSError):
                self._bars.stop()


def _notebook_output() -> Any:
    """Return a notebook output that can be redrawn. Rich's own would need ipywidgets, and notebooks do not save it."""
    from IPython.display import DisplayHandle

    return DisplayHandle()


def _progress_notes(standing: Standing) -> list[str]:
    parts = [standing.turn] if standing.turn else []
    if standing.pace:
        parts.append(f"{standing.pace:,.0f} steps/s")
    if standing.seconds_left is not None:
        left = datetime.timedelta(seconds=round(min(standing.seconds_left, 1e10)))
        parts.append(f"{'at most ' * standing.may_end_sooner}{left} left")
    elif standing.until:
        parts.append(standing.until)
    return parts
