"""`rltrain runs`: finds the runs in a folder, and reports their progress and the settings in which they differ."""

import contextlib
import itertools
import json
import logging
import math
import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any
from urllib.parse import unquote

import attrs
import filelock

from rltrain.config import reader, scalars
from rltrain.config.loading import CONFIGURATION
from rltrain.errors import UserError
from rltrain.report import page, stats
from rltrain.report.tensorboard import events_in
from rltrain.store import checkpoint
from rltrain.store.folder import RunFolder, own_files
from rltrain.store.run_store import LOCK
from rltrain.tools.inspection import inspect
from rltrain.tools.terminal import progress_bar

log = logging.getLogger(__name__)


_EVENT_FILE = r"events\.out\.tfevents\.(\d+(\.\d{6}(?=\.\d+$))?)"


def runs_in(path: Path) -> list[Path]:
    """Return `path` if it is a run, or else all runs below it."""
    if not path.is_dir():
        raise UserError(f"{path} is no folder. Give a run's folder, or one that holds runs, such as results.")
    if not (found := list(_runs_below(path))):
        raise UserError(f"{path} holds no run: nothing in it has a {CONFIGURATION}, checkpoints or curves.")
    return found[:1] if found[0] == path else found


def behavior_folders(run: Path) -> list[Path]:
    return [each for each in RunFolder(run).behavior_folders() if own_files(each)]


def settings_of(run: Path) -> dict[str, Any]:
    """Read a run's settings as plain data. They may be empty, as `mlagents-learn` writes them only at its end."""
    file = run / CONFIGURATION
    try:
        settings = scalars.untyped(reader.read_file(file)) if file.is_file() else {}
    except UserError as error:
        log.warning("%s", error)
        return {}
    sections = [settings.get(key) for key in ("behaviors", "default_settings", "env_settings", "checkpoint_settings")]
    return settings if all(isinstance(each, dict | None) for each in sections) else {}


def recipe_of(settings: dict[str, Any]) -> dict[str, Any]:
    """Return only the settings that affect learning. Seeds, ports and the run's location are left out."""
    start = (settings.get("checkpoint_settings") or {}).get("initialize_from")
    recipe = _without({"seed", "base_port", "dashboard_port", "debug"}, settings | {"checkpoint_settings": None})
    # Kept whole, as a `seed` there may choose the level.
    if kwargs := (settings.get("env_settings") or {}).get("env_kwargs"):
        recipe["env_settings"]["env_kwargs"] = kwargs
    return recipe | {"checkpoint_settings": {"initialize_from": start}}


def seed_of(settings: dict[str, Any]) -> int | None:
    """Return the run's seed, or None if `mlagents-learn` chose one, which it does not save."""
    seed = (settings.get("env_settings") or {}).get("seed")
    return seed if isinstance(seed, int) and seed >= 0 else None


def starts_in(*folders: Path) -> list[float]:
    """Return the times at which training started, from the names of the event files in these behavior folders."""
    names = (file.name for folder in folders for file in folder.glob("events.out.*"))
    return sorted(float(match[1]) for name in names if (match := re.match(_EVENT_FILE, name)))


def _runs_below(path: Path) -> Iterator[Path]:
    try:
        behaviors = behavior_folders(path)
        inside = [each for each in sorted(path.iterdir()) if each.is_dir() and not each.name.startswith(".")]
    except PermissionError:
        return
    if behaviors or (path / CONFIGURATION).is_file():
        yield path
    for each in inside:
        if each not in behaviors and (not each.is_symlink() or (each / CONFIGURATION).is_file()):
            yield from _runs_below(each)


def _without(keys: set[str], tree: Any) -> Any:
    if isinstance(tree, dict):
        return {key: _without(keys, item) for key, item in tree.items() if key not in keys}
    return [_without(keys, item) for item in tree] if isinstance(tree, list) else tree


Settings = dict[tuple[str, ...], Any]  # values by the path of their key
SECTION = "set"  # stands in for the value of a key that holds a section
CLOCK_SLACK_SECONDS = 2  # some file systems store times in steps of 2 seconds


@attrs.frozen
class Row:
    """One behavior of one run."""

    run: str
    behavior: str | None  # None if the run has no behavior yet
    state: str
    steps: int = 0
    max_steps: int | str | None = None
    best_score: float | None = None
    elo: float | None = None
    seconds: float | None = None
    model_step: int | None = None  # the step of the run's exported model
    model_score: float | None = None
    settings: dict[str, Any] = attrs.Factory(dict)  # only the settings in which the rows differ


def overview(path: Path) -> list[Row]:
    runs = runs_in(path)
    found: list[tuple[Row, Settings]] = []
    with progress_bar("Reading runs") as show:
        for number, run in enumerate(runs):
            show(number / len(runs))
            found += _rows_of(run, run.resolve().name if run == path else run.relative_to(path).as_posix())
    names = _short_names(_differing([settings for _, settings in found if settings]))
    return [attrs.evolve(row, settings={names[key]: own[key] for key in names if key in own}) for row, own in found]


def _rows_of(run: Path, name: str) -> Iterator[tuple[Row, Settings]]:
    saved = settings_of(run)
    shared = recipe_of(saved)
    listed = shared.pop("behaviors", None) or {}
    defaults = shared.pop("default_settings", None) or {}
    seed = {("env_settings", "seed"): seed_of(saved)} if saved else {}
    if not (folders := behavior_folders(run)):
        yield Row(name, None, "running" if _is_running(run) else "empty"), {}
    for folder in folders:
        own = listed.get(unquote(folder.name)) or defaults
        yield _row(run, name, folder, own.get("max_steps")), (_flat(own | shared) | seed if saved else {})


def _row(run: Path, name: str, folder: Path, max_steps: int | str | None) -> Row:
    events = events_in(folder)
    curves = {tag: events.Scalars(tag) for tag in events.Tags()["scalars"]}
    points = [point for curve in curves.values() for point in curve]
    steps = max([*checkpoint.numbered(folder), *(point.step for point in points)], default=0)
    if not checkpoint.numbered(folder):
        steps = max(steps, _facts(folder / checkpoint.LATEST).get("step") or 0)
    timers = RunFolder(run).logs / "timers.json"
    last_summary = max((point.wall_time for point in points), default=0)
    if _is_running(run):
        state = "running"
    elif isinstance(max_steps, int | float) and steps >= max_steps:
        state = "finished"
    elif timers.is_file() and timers.stat().st_mtime + CLOCK_SLACK_SECONDS >= last_summary:
        state = "finished" if max_steps == "auto" and _has_finished(run) else "stopped"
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


def _has_finished(run: Path) -> bool:
    """Whether the run's last start ended by itself, and not by Ctrl-C or an error."""
    return bool((page.state_in(RunFolder(run).report) or {}).get("is_finished"))


def _shipped(folder: Path) -> tuple[int | None, float | None]:
    """Return the step and the evaluation score of the run's exported model."""
    try:
        data, _ = checkpoint.find(folder, checkpoint.SHIPPED)
    except UserError:
        return None, None
    result = checkpoint.Result.stored_in(data.get("run", {}))
    return data.get("step"), result.score if result else None


def _facts(file: Path) -> dict[str, Any]:
    try:
        return inspect(str(file)) if file.exists() else {}
    except UserError as error:
        log.warning("%s", error)
        return {}


def _seconds(folder: Path, times: list[float], timers: Path) -> float | None:
    """Return the training time in seconds, summed over all starts of the run.

    timers.json has the duration of the last start. Each earlier start counts until its last summary.
    """
    starts = starts_in(folder)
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
        if (run / LOCK).exists() and not (run / LOCK).is_symlink():  # locking would empty a link's target
            with filelock.FileLock(run / LOCK, timeout=0):
                pass
    except filelock.Timeout:
        return True
    except OSError:  # such as in a read-only folder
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
    """Return the keys whose values differ between rows.

    A missing key is ignored, as it belongs to another trainer. Keys that the user names, such as reward signals, always
    count.
    """
    keys = dict.fromkeys(key for row in rows for key in row)
    for key in keys:
        if key[:-1] in (("reward_signals",), ("environment_parameters",), ("env_settings", "env_kwargs")):
            for row in rows:
                row.setdefault(key, None)
    values = {key: [row[key] for row in rows if key in row] for key in keys}
    differing = [key for key, own in values.items() if any(value != own[0] for value in own)]
    return [key for key in differing if len(key) > 1 or key[0] != "environment_parameters"]


def _short_names(keys: Sequence[tuple[str, ...]]) -> dict[tuple[str, ...], str]:
    """Name each key by its last part, or by its whole path if that would be ambiguous."""
    last_words = [key[-1] for key in keys]
    return {key: key[-1] if len(key) <= 2 and last_words.count(key[-1]) == 1 else ".".join(key) for key in keys}
