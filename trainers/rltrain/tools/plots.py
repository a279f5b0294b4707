"""Learning curves, as a picture and as CSV. Runs that differ only in their seed form one group."""

import csv
import io
import os
import re
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path

import attrs
import numpy as np
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from rltrain.config import reader, scalars
from rltrain.config.loading import CONFIGURATION
from rltrain.errors import UserError, did_you_mean
from rltrain.store.files import write_for_user


@attrs.frozen(eq=False)
class Curve:
    """The mean of some runs, and their range."""

    group: str
    behavior: str
    steps: np.ndarray
    values: np.ndarray  # [runs, steps], NaN where a run has not got that far

    @property
    def columns(self) -> list[np.ndarray]:
        count = np.isfinite(self.values).sum(axis=0)
        return [self.steps, *(how(self.values, axis=0) for how in (np.nanmean, np.nanmin, np.nanmax)), count]


def plot(runs: Sequence[Path], tag: str, out: Path) -> list[Path]:
    """Writes `out`, and the same data beside it."""
    if (kind := out.suffix.lower()) not in (".png", ".svg", ".csv"):
        raise UserError(f"--out must end in .png, .svg or .csv, and {out} does not.")
    found = curves(runs, tag)
    files = {} if kind == ".csv" else {out: _picture(found, tag, kind[1:])}
    files[out.with_suffix(".csv")] = _table(found)
    for path, data in files.items():
        write_for_user(path, data)
    return list(files)


def curves(runs: Sequence[Path], tag: str) -> list[Curve]:
    groups: dict[str, list[Path]] = defaultdict(list)
    for run in dict.fromkeys(runs):
        groups[_recipe(run)].append(run)
    labels = [_label(members) for members in groups.values()]
    found = []
    tags = set[str]()
    for label, members in zip(labels, groups.values(), strict=True):
        by_behavior = defaultdict(list)
        for folder in (each for run in members for each in sorted(run.iterdir()) if any(each.glob("events.out.*"))):
            events = EventAccumulator(str(folder), {"scalars": 0}).Reload()
            tags.update(events.Tags()["scalars"])
            if tag in events.Tags()["scalars"] and (points := {each.step: each.value for each in events.Scalars(tag)}):
                by_behavior[folder.name].append(np.array(sorted(points.items())).T)
        for behavior, lines in by_behavior.items():
            steps = np.unique(np.concatenate([line[0] for line in lines]))
            values = np.array([np.interp(steps, line[0], line[1], left=np.nan, right=np.nan) for line in lines])
            name = label if labels.count(label) == 1 else ", ".join(map(str, members))
            found.append(Curve(name, behavior, steps.astype(np.int64), values))
    if not found:
        hint = did_you_mean(tag, tags) if tags else "A first point comes after summary_freq steps."
        raise UserError(f"No run has a curve of '{tag}'. {hint}")
    return found


def _recipe(run: Path) -> str:
    if not (run / CONFIGURATION).is_file():
        raise UserError(f"{run} is not a run's folder: it has no {CONFIGURATION}.")
    settings = scalars.untyped(reader.read_file(run / CONFIGURATION))
    settings.pop("checkpoint_settings", None)
    for key in ("seed", "base_port"):
        settings.get("env_settings", {}).pop(key, None)
    return repr(settings)


def _label(runs: list[Path]) -> str:
    names = [run.resolve().name for run in runs]
    shared = re.sub(r"[-_. ]*(seed|\bs|(?<=_)s)?[-_. ]*\d*$", "", os.path.commonprefix(names))  # noqa: RUF071 - these are names
    return shared if shared and len(names) > 1 else ", ".join(names)


def _table(found: list[Curve]) -> bytes:
    file = io.StringIO()
    writer = csv.writer(file)
    writer.writerow(["group", "behavior", "step", "mean", "min", "max", "runs"])
    for curve in found:  # a leading quote keeps a spreadsheet from running a name as a formula
        names = [re.sub(r"^(?=[=+\-@\t\r])", "'", name) for name in (curve.group, curve.behavior)]
        writer.writerows([*names, *row] for row in zip(*(column.tolist() for column in curve.columns), strict=True))
    return file.getvalue().encode()


def _picture(found: list[Curve], tag: str, kind: str) -> bytes:
    try:
        import matplotlib
        from matplotlib.figure import Figure
        from matplotlib.ticker import EngFormatter
    except ImportError as error:
        raise UserError("Pictures need rltrain's 'plot' extra. Install it, or pass --out curves.csv.") from error
    with matplotlib.rc_context({"text.parse_math": False, "axes.spines.top": False, "axes.spines.right": False}):
        figure = Figure(figsize=(8, 4.5), dpi=150, layout="constrained")
        axes = figure.subplots()
        lines = []
        labels = []
        has_several = len({curve.behavior for curve in found}) > 1
        for curve in found:
            steps, mean, low, high, _ = curve.columns
            lines += axes.plot(steps, mean, marker="o" if len(steps) == 1 else None)
            axes.fill_between(steps, low, high, color=lines[-1].get_color(), alpha=0.2, linewidth=0)
            count = f" ({len(curve.values)} runs)" * (len(curve.values) > 1)
            labels.append(f"{curve.group}{f': {curve.behavior}' * has_several}{count}")
        axes.set(xlabel="Steps", ylabel=tag)
        axes.xaxis.set_major_formatter(EngFormatter(sep=""))
        axes.grid(alpha=0.25)
        axes.legend(lines, labels, frameon=False)
        figure.savefig(file := io.BytesIO(), format=kind)
    return file.getvalue()
