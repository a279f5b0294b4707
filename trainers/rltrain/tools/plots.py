"""Learning curves, as a picture and as CSV."""

import contextlib
import csv
import io
import logging
import math
import re
from collections import defaultdict
from collections.abc import Mapping, Sequence
from pathlib import Path

import attrs
import numpy as np

from rltrain.errors import UserError, did_you_mean, how_to_install
from rltrain.report.history import read_scalars
from rltrain.store.files import write_for_user
from rltrain.tools import run_records
from rltrain.tools.progress import progress_bar

log = logging.getLogger(__name__)

COLUMNS = ["group", "behavior", "step", "mean", "min", "max", "runs"]
AUTHOR = "rltrain plot"  # in the metadata of a PNG
LONGEST_LABEL = 40
LABELS_INSIDE = 4  # more would hide the curves, so the picture grows by a legend below them
LABEL_INCHES = 0.21


@attrs.frozen(eq=False)
class Curve:
    """The mean of some runs, and their range."""

    group: str
    behavior: str
    steps: np.ndarray
    values: np.ndarray  # [runs, steps], NaN where a run has not got that far

    @staticmethod
    def through(lines: list[np.ndarray], group: str, behavior: str) -> "Curve":
        """Each line is [2, n]: a run's steps, and its values."""
        steps = np.unique(np.concatenate([line[0] for line in lines]))
        values = np.array([np.interp(steps, line[0], line[1], left=np.nan, right=np.nan) for line in lines])
        return Curve(group, behavior, steps.astype(np.int64), values)

    @property
    def columns(self) -> list[np.ndarray]:
        count = np.isfinite(self.values).sum(axis=0)
        return [self.steps, *(how(self.values, axis=0) for how in (np.nanmean, np.nanmin, np.nanmax)), count]


def plot(groups: Mapping[str, Sequence[Path]], tag: str, out: Path | None) -> list[Path]:
    """Write `out`, and the same data beside it. Only a file that the user named, or that a plot wrote, is replaced."""
    out = out or _sparing_others(Path("curves.png"))
    if (kind := out.suffix.lower()) not in (".png", ".svg", ".csv"):
        raise UserError(f"--out must end in .png, .svg or .csv, and {out} does not.")
    found = curves(groups, tag)
    files = {out: _table(found)}
    if kind != ".csv":
        files = {out: _picture(found, tag, kind[1:]), _sparing_others(out.with_suffix(".csv")): files[out]}
    for path, data in files.items():
        write_for_user(path, data)
    return list(files)


def curves(groups: Mapping[str, Sequence[Path]], tag: str) -> list[Curve]:
    found = []
    tags = set[str]()
    with progress_bar("Reading runs") as show:
        for number, (label, members) in enumerate(groups.items()):
            show(number / len(groups))
            by_behavior = defaultdict(list)
            for folder in (each for run in members for each in run_records.behavior_folders(run)):
                tags.update(scalars := read_scalars(folder))
                if points := scalars.get(tag):
                    by_behavior[folder.name].append(np.array(list(points.items())).T)
            found += [Curve.through(lines, label, behavior) for behavior, lines in by_behavior.items()]
    if not found:
        hint = did_you_mean(tag, tags) if tags else "A first point comes after summary_freq steps."
        raise UserError(f"No run has a curve of '{tag}'. {hint}")
    if blank := [label for label in groups if all(curve.group != label for curve in found)]:
        log.warning("These have no curve of '%s': %s.", tag, ", ".join(blank))
    return found


def _sparing_others(path: Path) -> Path:
    """Return `path`, or a name such as `scores.rltrain.csv` if a file that no plot wrote is there."""
    if not path.exists():
        return path
    with contextlib.suppress(OSError), path.open("rb") as file:
        start = file.read(256)
        if start.startswith(f"{','.join(COLUMNS)}\r\n".encode()) or f"Software\0{AUTHOR}".encode() in start:
            return path
    return _sparing_others(path.with_suffix(f".rltrain{path.suffix}"))


def _table(found: list[Curve]) -> bytes:
    file = io.StringIO()
    writer = csv.writer(file)
    writer.writerow(COLUMNS)
    for curve in found:  # a leading quote keeps a spreadsheet from running a name as a formula
        names = [re.sub(r"^(?=[=+\-@\t\r])", "'", name) for name in (curve.group, curve.behavior)]
        writer.writerows([*names, *row] for row in zip(*(column.tolist() for column in curve.columns), strict=True))
    return file.getvalue().encode()


def _labels(found: list[Curve]) -> list[str]:
    """A long name loses its middle, as runs' names tend to differ at either end."""
    has_several = len({curve.behavior for curve in found}) > 1
    half = LONGEST_LABEL // 2
    labels = []
    for curve in found:
        name = curve.group + f": {curve.behavior}" * has_several
        short = name if len(name) <= LONGEST_LABEL else f"{name[: half - 1]}\N{HORIZONTAL ELLIPSIS}{name[-half:]}"
        labels.append(short + f" ({len(curve.values)} runs)" * (len(curve.values) > 1))
    return labels


def _picture(found: list[Curve], tag: str, kind: str) -> bytes:
    try:
        import matplotlib
        from cycler import cycler  # matplotlib's
        from matplotlib.figure import Figure
        from matplotlib.ticker import EngFormatter
    except ImportError as error:
        raise UserError(f"Pictures need Matplotlib; --out curves.csv does not. {how_to_install('plot')}") from error
    with matplotlib.rc_context({"text.parse_math": False, "axes.spines.top": False, "axes.spines.right": False}):
        labels = _labels(found)
        columns = 3 if max(map(len, labels)) <= 28 else 2
        rows_below = math.ceil(len(labels) / columns) * (len(labels) > LABELS_INSIDE)
        figure = Figure(figsize=(8, 4.5 + LABEL_INCHES * rows_below), dpi=150, layout="constrained")
        axes = figure.subplots()
        dashes = cycler(linestyle=["-", "--", ":", "-."])  # for when the colors run out
        axes.set_prop_cycle(dashes * matplotlib.rcParams["axes.prop_cycle"])
        lines = []
        for curve in found:
            steps, mean, low, high, _ = curve.columns
            lines += axes.plot(steps, mean, marker="o" if len(steps) == 1 else None)
            axes.fill_between(steps, low, high, color=lines[-1].get_color(), alpha=0.2, linewidth=0)
        axes.set(xlabel="Steps", ylabel=tag)
        axes.xaxis.set_major_formatter(EngFormatter(sep=""))
        axes.grid(alpha=0.25)
        if rows_below:
            figure.legend(lines, labels, loc="outside lower center", ncols=columns, frameon=False, fontsize="small")
        else:
            axes.legend(lines, labels, frameon=False).set_in_layout(False)
        figure.savefig(file := io.BytesIO(), format=kind, metadata={"Software": AUTHOR} if kind == "png" else None)
    return file.getvalue()
