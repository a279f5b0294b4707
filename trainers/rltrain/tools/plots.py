"""`rltrain plot`: draws learning curves, and writes them as CSV."""

import contextlib
import csv
import io
import logging
import math
import os
import re
from collections import defaultdict
from collections.abc import Hashable, Mapping, Sequence
from pathlib import Path
from typing import Any

import attrs
import numpy as np

from rltrain.envs.opening import FROM_FACTORY, split_prefix
from rltrain.errors import UserError, did_you_mean, how_to_install
from rltrain.report import page
from rltrain.report.tensorboard import read_scalars
from rltrain.store.files import write_for_user
from rltrain.tools import overview
from rltrain.tools.terminal import progress_bar

log = logging.getLogger(__name__)


COLUMNS = ["group", "behavior", "step", "mean", "min", "max", "runs"]
AUTHOR = "rltrain plot"  # written into a PNG's metadata, so that `unused_name` recognizes rltrain's plots
LONGEST_LABEL = 40
LABELS_INSIDE = 4  # a legend with more labels would hide the curves, so it goes below them
LABEL_INCHES = 0.21


@attrs.frozen(eq=False)
class Curve:
    """One behavior's curve, over a group of runs."""

    group: str
    behavior: str
    steps: np.ndarray
    values: np.ndarray  # [runs, steps], NaN where a run has not got that far

    @staticmethod
    def through(lines: list[np.ndarray], group: str, behavior: str) -> "Curve":
        """Interpolate the runs' curves to shared steps. Each line is [2, n]: one run's steps and values."""
        steps = np.unique(np.concatenate([line[0] for line in lines]))
        values = np.array([np.interp(steps, line[0], line[1], left=np.nan, right=np.nan) for line in lines])
        return Curve(group, behavior, steps.astype(np.int64), values)

    @property
    def columns(self) -> list[np.ndarray]:
        count = np.isfinite(self.values).sum(axis=0)
        return [self.steps, *(how(self.values, axis=0) for how in (np.nanmean, np.nanmin, np.nanmax)), count]


def plot(groups: Mapping[str, Sequence[Path]], tag: str, out: Path | None) -> list[Path]:
    """Write `out`, and a CSV file beside it. A file is replaced only if the user named it or a plot wrote it."""
    out = out or unused_name(Path("curves.png"))
    if (kind := out.suffix.lower()) not in (".png", ".svg", ".csv"):
        raise UserError(f"--out must end in .png, .svg or .csv, and {out} does not.")
    found = curves(groups, tag)
    files = {out: _table(found)}
    if kind != ".csv":
        files = {out: _picture(found, tag, kind[1:]), unused_name(out.with_suffix(".csv")): files[out]}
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
            for folder in (each for run in members for each in overview.behavior_folders(run)):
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


def unused_name(path: Path) -> Path:
    """Return `path`, or a name such as `scores.rltrain.csv` if `path` holds a file that rltrain did not write."""
    if not path.exists():
        return path
    with contextlib.suppress(OSError), path.open("rb") as file:
        start = file.read(256)
        is_table = start.startswith(f"{','.join(COLUMNS)}\r\n".encode())
        if is_table or f"Software\0{AUTHOR}".encode() in start or page.MARK in start:
            return path
    return unused_name(path.with_suffix(f".rltrain{path.suffix}"))


def _table(found: list[Curve]) -> bytes:
    file = io.StringIO()
    writer = csv.writer(file)
    writer.writerow(COLUMNS)
    for curve in found:  # a leading quote keeps a spreadsheet from running a name as a formula
        names = [re.sub(r"^(?=[=+\-@\t\r])", "'", name) for name in (curve.group, curve.behavior)]
        writer.writerows([*names, *row] for row in zip(*(column.tolist() for column in curve.columns), strict=True))
    return file.getvalue().encode()


def _labels(found: list[Curve]) -> list[str]:
    """Return the legend's labels. A long name is shortened in the middle, as run names differ at their ends."""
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
        from cycler import cycler  # installed with Matplotlib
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


_NUMBER_AT_THE_END = r"[-_. ]*(seed|\bs|(?<=_)s)?[-_. ]*\d*$"


def grouped(runs: Sequence[Path], by: str) -> dict[str, list[Path]]:
    """Group the runs whose curves are averaged, and return the groups by legend label. `by` is the `--group` flag."""
    settings = {run: overview.settings_of(run) for run in runs}
    alike: dict[Hashable, list[Path]] = defaultdict(list)
    for run, own in settings.items():
        recipe = repr(overview.recipe_of(own)) if own else run
        alike[{"none": run, "name": _stem(run.resolve().name)}.get(by, recipe)].append(run)
    groups = list(alike.values())
    if by == "auto":
        groups = [part for members in groups for part in _seed_groups(members, settings)]
        if len(groups) > len(alike):
            log.info("Some runs share a config, but may be of different scenes. --group averages them all the same.")
    labels = [_label(members) for members in groups]
    return {
        label if labels.count(label) == 1 else _longer_label(members, runs): members
        for label, members in zip(labels, groups, strict=True)
    }


def _seed_groups(runs: list[Path], settings: dict[Path, dict[str, Any]]) -> list[list[Path]]:
    """Split runs with equal configs into groups that certainly differ only in their seed."""
    parts: dict[Hashable, list[Path]] = defaultdict(list)
    seeds = {run: overview.seed_of(settings[run]) for run in runs}
    if _are_distinct([seeds[run] for run in runs]) and _share_their_env(runs, settings[runs[0]]):
        return [runs]
    # Group the runs whose names differ only in their seed, such as wide-s1 and wide-s2 with the seeds 1 and 2.
    for run, seed in seeds.items():
        name = run.resolve().name
        parts[(run.resolve().parent, re.sub(rf"(?<!\d)0*{seed}(?=\D*$)", "/", name))].append(run)
    return list(parts.values())


def _are_distinct(seeds: list[int | None]) -> bool:
    known = [seed for seed in seeds if seed is not None]
    return len(set(known)) == len(known)


def _share_their_env(runs: list[Path], settings: dict[str, Any]) -> bool:
    """Whether the runs certainly used the same env. A Unity build must not have changed since the first run began."""
    env_path = (settings.get("env_settings") or {}).get("env_path")
    if len(runs) == 1 or not isinstance(env_path, str) or env_path == FROM_FACTORY:
        return False
    if split_prefix(env_path)[0] != "unity":
        return True
    build = Path(env_path)
    try:
        files = [build, *build.rglob("*"), *build.with_name(f"{build.stem}_Data").rglob("*")]
        changed = max(each.stat().st_mtime for each in files if each.is_file() and "Timers" not in each.parts)
        return changed < min(start for run in runs for start in overview.starts_in(*run.iterdir()))
    except (OSError, ValueError):  # the build is gone, or no run has curves
        return False


def _stem(name: str) -> str:
    return re.sub(_NUMBER_AT_THE_END, "", name) or name


def _label(runs: list[Path]) -> str:
    names = [run.resolve().name for run in runs]
    if len(names) == 1:
        return names[0]
    shared = re.sub(_NUMBER_AT_THE_END, "", os.path.commonprefix(names))  # noqa: RUF071 - these are names
    return shared or _first_and_rest(names)


def _longer_label(members: list[Path], runs: Sequence[Path]) -> str:
    root = os.path.commonpath([run.resolve() for run in runs])
    return _first_and_rest([run.resolve().relative_to(root).as_posix() for run in members])


def _first_and_rest(names: list[str]) -> str:
    return ", ".join(names) if len(names) <= 2 else f"{names[0]} and {len(names) - 1} more"
