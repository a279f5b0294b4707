"""What a run shows: a progress bar for each behavior on a terminal, and a plain line for each summary."""

import contextlib
import datetime
import time

from rich.console import Console
from rich.progress import BarColumn, Progress, TaskID, TextColumn

from rltrain.run import stats
from rltrain.run.behavior import Behavior

REFRESH_SECONDS = 0.5


def say(line: str) -> None:
    with contextlib.suppress(OSError, ValueError):  # Ctrl-C also ends a `tee` that reads us, and the save comes after
        print(line, flush=True)


class Display:
    def __init__(self) -> None:
        console = Console()
        self._bars: Progress | None = None
        if console.is_terminal:
            name, details = (
                TextColumn(f"{{task.{field}}}", markup=False) for field in ("description", "fields[details]")
            )
            self._bars = Progress(name, BarColumn(20), details, console=console, auto_refresh=False)
        self._tasks: dict[str, TaskID] = {}
        self._started: dict[str, float] = {}
        self._refreshed = 0.0

    def add(self, behavior: Behavior) -> None:
        self._started[behavior.name] = time.monotonic()
        if self._bars is not None:
            self._bars.start()
            self._tasks[behavior.name] = self._bars.add_task(behavior.name, total=behavior.config.max_steps, details="")

    def refresh(self, behaviors: dict[str, Behavior], now: bool = False) -> None:
        if self._bars is None or (time.monotonic() - self._refreshed < REFRESH_SECONDS and not now):
            return
        self._refreshed = time.monotonic()
        for name, task in self._tasks.items():
            behavior, reward = behaviors[name], behaviors[name].scores.recent_mean
            details = [
                f"{behavior.steps:,}",
                f"reward {reward:.3f}" if reward is not None else "",
                *self._pace(behavior),
            ]
            self._bars.update(task, completed=behavior.steps, details="  ".join(filter(None, details)))
        with contextlib.suppress(OSError):
            self._bars.refresh()

    def summary(self, behavior: Behavior, summary: stats.Summary, notes: list[str]) -> None:
        parts = [f"{behavior.name}: step {summary.step:,}"]
        if (rewards := summary.histograms.get(stats.REWARD)) is not None:
            parts.append(f"reward {rewards.mean():.3f} (std {rewards.std():.3f})")
        elif behavior.trainer.needs_env:
            parts.append("no episode has ended")
        shown = {"group reward": stats.GROUP_REWARD, "ELO": stats.ELO, **stats.HELD_OUT}
        parts += [f"{label} {summary.scalars[tag]:.3f}" for label, tag in shown.items() if tag in summary.scalars]
        if skipped := summary.scalars.get(stats.SKIPPED):
            parts.append(f"{skipped:,.0f} skipped for NaN or inf")
        say(", ".join([*parts, *self._pace(behavior), *notes]))

    def close(self) -> None:
        if self._bars is not None:
            with contextlib.suppress(OSError):
                self._bars.stop()

    def _pace(self, behavior: Behavior) -> list[str]:
        rate = (behavior.steps - behavior.first_step) / max(time.monotonic() - self._started[behavior.name], 1e-3)
        if not rate:
            return []
        left = min(max(behavior.config.max_steps - behavior.steps, 0) / rate, 1e10)
        return [f"{rate:,.0f} steps/s", f"{datetime.timedelta(seconds=round(left))} left"]
