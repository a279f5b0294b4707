"""Which runs are seeds of one experiment. An equal config does not show it: the scene may have changed."""

import logging
import os
import re
from collections import defaultdict
from collections.abc import Hashable, Sequence
from pathlib import Path
from typing import Any

from rltrain.envs.opening import FROM_FACTORY, split_prefix
from rltrain.tools import run_records

log = logging.getLogger(__name__)

_NUMBER_AT_THE_END = r"[-_. ]*(seed|\bs|(?<=_)s)?[-_. ]*\d*$"


def grouped(runs: Sequence[Path], by: str) -> dict[str, list[Path]]:
    """Under their labels. `by` is auto, config, name or none."""
    settings = {run: run_records.settings_of(run) for run in runs}
    alike: dict[Hashable, list[Path]] = defaultdict(list)
    for run, own in settings.items():
        recipe = repr(run_records.recipe_of(own)) if own else run
        alike[{"none": run, "name": _stem(run.resolve().name)}.get(by, recipe)].append(run)
    groups = list(alike.values())
    if by == "auto":
        groups = [part for members in groups for part in _surely_seeds(members, settings)]
        if len(groups) > len(alike):
            log.info("Some runs share a config, but may be of different scenes. --group averages them all the same.")
    labels = [_label(members) for members in groups]
    return {
        label if labels.count(label) == 1 else _longer_label(members, runs): members
        for label, members in zip(labels, groups, strict=True)
    }


def _surely_seeds(runs: list[Path], settings: dict[Path, dict[str, Any]]) -> list[list[Path]]:
    """Of runs with one config. A seed is used again only to try something else."""
    parts: dict[Hashable, list[Path]] = defaultdict(list)
    seeds = {run: run_records.seed_of(settings[run]) for run in runs}
    if _are_distinct([seeds[run] for run in runs]) and _share_their_env(runs, settings[runs[0]]):
        return [runs]
    for run, seed in seeds.items():  # such as wide-s1 and wide-s2, with the seeds 1 and 2
        name = run.resolve().name
        parts[(run.resolve().parent, re.sub(rf"(?<!\d)0*{seed}(?=\D*$)", "/", name))].append(run)
    return list(parts.values())


def _are_distinct(seeds: list[int | None]) -> bool:
    known = [seed for seed in seeds if seed is not None]
    return len(set(known)) == len(known)


def _share_their_env(runs: list[Path], settings: dict[str, Any]) -> bool:
    """A Python env is known by its name, and a build if none of its files has changed since the first run began."""
    env_path = (settings.get("env_settings") or {}).get("env_path")
    if len(runs) == 1 or not isinstance(env_path, str) or env_path == FROM_FACTORY:
        return False
    if split_prefix(env_path)[0] != "unity":
        return True
    build = Path(env_path)
    try:
        files = [build, *build.rglob("*"), *build.with_name(f"{build.stem}_Data").rglob("*")]
        changed = max(each.stat().st_mtime for each in files if each.is_file() and "Timers" not in each.parts)
        return changed < min(start for run in runs for start in run_records.starts_in(*run.iterdir()))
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
