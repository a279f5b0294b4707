"""List the runs in a folder: their state, steps, model, scores and time, and the settings in which they differ."""

import datetime
import json
from argparse import ArgumentParser, Namespace
from pathlib import Path
from typing import Any

import attrs

from rltrain.cli import flags
from rltrain.errors import score_text
from rltrain.tools.terminal import aligned

MOST_SETTINGS = 6  # the most settings that one row of the table shows; --json prints all
LONGEST_VALUE = 32
TEXT_COLUMNS = ("Run", "Behavior", "State", "Settings that differ")


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("dir", type=Path, nargs="?", default=Path("results"), help="the folder of runs (results)")
    parser.add_argument("--json", action="store_true", help="print JSON")


def run(arguments: Namespace) -> None:
    with flags.quick_imports():
        from rltrain.tools.overview import overview

    rows = overview(arguments.dir)
    if arguments.json:
        print(json.dumps({"runs": list(map(attrs.asdict, rows))}))
        return
    columns = {
        "Run": [row.run for row in rows],
        "Behavior": [row.behavior or "" for row in rows],
        "State": [row.state for row in rows],
        "Steps": [f"{row.steps:,}" for row in rows],
        "Model's step": ["" if row.model_step is None else f"{row.model_step:,}" for row in rows],
        "Model's score": ["" if row.model_score is None else score_text(row.model_score) for row in rows],
        "Best score": ["" if row.best_score is None else score_text(row.best_score) for row in rows],
        "ELO": ["" if row.elo is None else f"{row.elo:.0f}" for row in rows],
        "Time": ["" if row.seconds is None else str(datetime.timedelta(seconds=round(row.seconds))) for row in rows],
        "Settings that differ": [_listed(row.settings, [each.settings for each in rows]) for row in rows],
    }
    shown = [[title, *cells] for title, cells in columns.items() if any(cells)]
    words = [index for index, (title, *_) in enumerate(shown) if title in TEXT_COLUMNS]
    print(aligned(list(zip(*shown, strict=True)), left=words))


def _listed(own: dict[str, Any], all_rows: list[dict[str, Any]]) -> str:
    """Format one run's settings as key=value, starting with those that the fewest runs share. None is left out."""
    sharing = {key: sum(each.get(key) == value for each in all_rows) for key, value in own.items() if value is not None}
    pairs = [f"{key}={_short(str(own[key]))}" for key in sorted(sharing, key=sharing.__getitem__)]
    rest = len(pairs) - MOST_SETTINGS
    return " ".join(pairs[:MOST_SETTINGS]) + f" and {rest} more" * (rest > 0)


def _short(text: str) -> str:
    """Shorten a long value by cutting off its start. Paths usually differ at the end."""
    return text if len(text) <= LONGEST_VALUE else f"...{text[3 - LONGEST_VALUE :]}"
