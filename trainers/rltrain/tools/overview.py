"""`rltrain runs`: how far each run in a folder got, and the settings in which they differ."""

import contextlib
import itertools
import json
import logging
import math
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any
from urllib.parse import unquote

import attrs
import filelock

from rltrain.errors import UserError
from rltrain.report import stats
from rltrain.report.history import events_in
from rltrain.store import checkpoint, shipping
from rltrain.store.folder import RunFolder
from rltrain.store.run_store import LOCK
from rltrain.tools import run_records
from rltrain.tools.inspection import inspect
from rltrain.tools.progress import progress_bar

log = logging.getLogger(__name__)

Settings = dict[tuple[str, ...], Any]  # by each key's path
SECTION = "set"  # the value of a key that has keys of its own
CLOCK_SLACK_SECONDS = 2  # some file systems keep times no finer


@attrs.frozen
class Row:
    """One behavior of one run."""

    run: str
    behavior: str | None  # None if none has appeared
    state: str
    steps: int = 0
    max_steps: int | None = None
    best_score: float | None = None
    elo: float | None = None
    seconds: float | None = None
    model_step: int | None = None  # of the model that ships
    model_score: float | None = None
    settings: dict[str, Any] = attrs.Factory(dict)  # those in which the rows differ


def overview(path: Path) -> list[Row]:
    runs = run_records.runs_in(path)
    found: list[tuple[Row, Settings]] = []
    with progress_bar("Reading runs") as show:
        for number, run in enumerate(runs):
            show(number / len(runs))
            found += _rows_of(run, run.resolve().name if run == path else run.relative_to(path).as_posix())
    names = _short_names(_differing([settings for _, settings in found if settings]))
    return [attrs.evolve(row, settings={names[key]: own[key] for key in names if key in own}) for row, own in found]


def _rows_of(run: Path, name: str) -> Iterator[tuple[Row, Settings]]:
    saved = run_records.settings_of(run)
    shared = run_records.recipe_of(saved)
    listed = shared.pop("behaviors", None) or {}
    defaults = shared.pop("default_settings", None) or {}
    seed = {("env_settings", "seed"): run_records.seed_of(saved)} if saved else {}
    if not (folders := run_records.behavior_folders(run)):
        yield Row(name, None, "running" if _is_running(run) else "empty"), {}
    for folder in folders:
        own = listed.get(unquote(folder.name)) or defaults
        yield _row(run, name, folder, own.get("max_steps")), (_flat(own | shared) | seed if saved else {})


def _row(run: Path, name: str, folder: Path, max_steps: int | None) -> Row:
    events = events_in(folder)
    curves = {tag: events.Scalars(tag) for tag in events.Tags()["scalars"]}
    points = [point for curve in curves.values() for point in curve]
    steps = max([*checkpoint.numbered(folder), *(point.step for point in points)], default=0)
    if not checkpoint.numbered(folder):
        steps = max(steps, _facts(folder / checkpoint.LATEST).get("step") or 0)
    timers = RunFolder(run).logs / "timers.json"
    last_heard = max((point.wall_time for point in points), default=0)
    if _is_running(run):
        state = "running"
    elif isinstance(max_steps, int | float) and steps >= max_steps:
        state = "finished"
    elif timers.is_file() and timers.stat().st_mtime + CLOCK_SLACK_SECONDS >= last_heard:
        state = "stopped"
    else:
        state = "unfinished"

    rewards = {point.step: point.value for point in curves.get(stats.REWARD, ())}
    for point in curves.get(stats.GROUP_REWARD, ()):
        rewards[point.step] = rewards.get(point.step, 0) + point.value
    if (best := _facts(folder / checkpoint.BEST).get("best_score")) is None:
        best = max(filter(math.isfinite, rewards.values()), default=None)
    elo = curves[stats.ELO][-1].value if curves.get(stats.ELO) else None
    seconds = _seconds(folder, [point.wall_time for point in points], timers)
    return Row(name, unquote(folder.name), state, steps, max_steps, best, elo, seconds, *_shipped(folder))


def _shipped(folder: Path) -> tuple[int | None, float | None]:
    """The step and the score of the model that ships."""
    try:
        data, _ = shipping.find(folder)
    except UserError:
        return None, None
    result = shipping.Result.stored_in(data.get("run", {}))
    return data.get("step"), result.score if result else None


def _facts(file: Path) -> dict[str, Any]:
    try:
        return inspect(str(file)) if file.exists() else {}
    except UserError as error:
        log.warning("%s", error)
        return {}


def _seconds(folder: Path, times: list[float], timers: Path) -> float | None:
    """From each start to its last summary. The timers are exact, but know only the last start."""
    starts = run_records.starts_in(folder)
    spans = [
        max((time - start for time in times if start <= time < end), default=0.0)
        for start, end in itertools.pairwise([*starts, math.inf])
    ]
    with contextlib.suppress(OSError, ValueError, KeyError, TypeError):
        if timers.stat().st_mtime + CLOCK_SLACK_SECONDS >= max([*starts, *times], default=0):
            spans[-1:] = [float(json.loads(timers.read_bytes())["total"])]
    return sum(spans) if spans else None


def _is_running(run: Path) -> bool:
    try:
        if (run / LOCK).exists():
            with filelock.FileLock(run / LOCK, timeout=0):
                pass
    except filelock.Timeout:
        return True
    except OSError:  # such as in a folder that may only be read
        pass
    return False


def _flat(tree: dict[str, Any], path: tuple[str, ...] = ()) -> Settings:
    found: Settings = {}
    for key, value in tree.items():
        if isinstance(value, dict):
            found |= {(*path, key): SECTION} | _flat(value, (*path, key))
        else:
            found[*path, key] = value
    return found


def _differing(rows: Sequence[Settings]) -> list[tuple[str, ...]]:
    """A key that a row lacks is one that its trainer does not have, and no difference, unless the user named it."""
    keys = dict.fromkeys(key for row in rows for key in row)
    for key in keys:
        if key[:-1] in (("reward_signals",), ("environment_parameters",), ("env_settings", "env_kwargs")):
            for row in rows:
                row.setdefault(key, None)
    values = {key: [row[key] for row in rows if key in row] for key in keys}
    differing = [key for key, own in values.items() if any(value != own[0] for value in own)]
    return [key for key in differing if len(key) > 1 or key[0] != "environment_parameters"]


def _short_names(keys: Sequence[tuple[str, ...]]) -> dict[tuple[str, ...], str]:
    """The last word of each, or its whole path where that would mislead."""
    last_words = [key[-1] for key in keys]
    return {key: key[-1] if len(key) <= 2 and last_words.count(key[-1]) == 1 else ".".join(key) for key in keys}
