"""What a run shows: a progress bar for each behavior on a terminal, and a plain line for each summary."""

import contextlib
import datetime
import time
from collections.abc import Mapping

from rich.console import Console
from rich.progress import BarColumn, Progress, Task, TextColumn

from rltrain.report import stats

REFRESH_SECONDS = 0.5


def say(line: str) -> None:
    with contextlib.suppress(OSError, ValueError):  # Ctrl-C also ends a `tee` that reads us, and the save comes after
        print(line, flush=True)


class Display:
    """Each behavior is a task of the progress bar, which is drawn only on a terminal."""

    def __init__(self) -> None:
        name, details = (TextColumn(f"{{task.{field}}}", markup=False) for field in ("description", "fields[details]"))
        self._bars = Progress(name, BarColumn(20), details, console=Console(), auto_refresh=False)
        self._is_drawn = self._bars.console.is_terminal
        self._tasks: dict[str, Task] = {}
        self._refreshed = 0.0

    def add(self, behavior: str, first_step: int, max_steps: int, plays: bool) -> None:
        if self._is_drawn:
            self._bars.start()
        self._bars.add_task(behavior, total=max_steps, details="", first_step=first_step, plays=plays)
        self._tasks[behavior] = self._bars.tasks[-1]

    def is_stale(self) -> bool:
        return self._is_drawn and time.monotonic() - self._refreshed >= REFRESH_SECONDS

    def refresh(self, standings: Mapping[str, tuple[int, float | None]]) -> None:
        """With each behavior's steps and recent reward."""
        self._refreshed = time.monotonic()
        for name, task in self._tasks.items() if self._is_drawn else ():
            steps, reward = standings[name]
            details = [f"{steps:,}", *([] if reward is None else [f"reward {reward:.3f}"]), *_pace(task, steps)]
            with contextlib.suppress(OSError):
                self._bars.update(task.id, completed=steps, details="  ".join(details), refresh=True)

    def summary(self, behavior: str, steps: int, summary: stats.Summary, notes: list[str]) -> None:
        parts = [f"{behavior}: step {summary.step:,}"]
        if (rewards := summary.histograms.get(stats.REWARD)) is not None:
            parts.append(f"reward {rewards.mean():.3f} (std {rewards.std():.3f})")
        elif self._tasks[behavior].fields["plays"]:
            parts.append("no episode has ended")
        shown = {"group reward": stats.GROUP_REWARD, "ELO": stats.ELO, **stats.HELD_OUT}
        parts += [f"{label} {summary.scalars[tag]:.3f}" for label, tag in shown.items() if tag in summary.scalars]
        if skipped := summary.scalars.get(stats.SKIPPED):
            parts.append(f"{skipped:,.0f} skipped for NaN or inf")
        say(", ".join([*parts, *_pace(self._tasks[behavior], steps), *notes]))

    def close(self) -> None:
        if self._is_drawn:
            with contextlib.suppress(OSError):
                self._bars.stop()


def _pace(task: Task, steps: int) -> list[str]:
    rate = (steps - task.fields["first_step"]) / max(task.elapsed or 0, 1e-3)
    if not rate:
        return []
    left = min(max((task.total or 0) - steps, 0) / rate, 1e10)
    return [f"{rate:,.0f} steps/s", f"{datetime.timedelta(seconds=round(left))} left"]
