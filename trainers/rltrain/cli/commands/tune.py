"""Search for better hyperparameters, confirm them on fresh seeds, and write the tuned config."""

import importlib.util
import json
from argparse import ArgumentParser, Namespace
from pathlib import Path
from typing import TYPE_CHECKING

import attrs

from rltrain.cli import flags
from rltrain.config import trust
from rltrain.config.loading import override
from rltrain.errors import UserError, how_to_install

if TYPE_CHECKING:
    from rltrain.tuning.search import Result

_TUNING_FLAGS = {  # each flag sets the key of the same name under `tuning:`
    "trials": ("N", "the total number of trials, including finished ones (30)"),
    "steps": ("N", "how many steps each trial trains (max_steps)"),
    "finalists": ("N", "how many of the best trials train again on fresh seeds (3)"),
    "seeds": ("N", "how many fresh seeds each finalist gets; with 0, the best trial wins (3)"),
    "behavior": ("NAME", "the behavior to tune, if the config has several"),
}


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("config", help="the YAML file to start from")
    for key, (metavar, text) in _TUNING_FLAGS.items():
        parser.add_argument(f"--{key}", metavar=metavar, help=text)
    parser.add_argument("--jobs", type=flags.count, default=1, metavar="N", help="how many runs at once (1)")
    parser.add_argument("--storage", metavar="URL", help="a database that several machines share (a local file)")
    parser.add_argument("--out", type=Path, help="where to write the tuned config (tuned.yaml in the search's folder)")
    parser.add_argument("--json", action="store_true", help="print JSON")
    parser.add_argument("--run-id", dest="--run-id", metavar="ID", help="the search's folder is ID-tuning (ppo)")
    for flag in ("--results-dir", "--initialize-from"):
        metavar_or_switch, text = flags.FLAGS["checkpoint_settings"][flag]
        parser.add_argument(flag, dest=flag, metavar=metavar_or_switch, help=text)
    parser.add_argument("--resume", action="store_true", help="not needed: a search always continues where it stopped")
    flags.add_config_flags(parser, flags.FOR_PLAYING)


def run(arguments: Namespace) -> None:
    if not importlib.util.find_spec("optuna"):
        raise UserError(f"tune needs Optuna. {how_to_install('tune')}")
    file = Path(arguments.config)
    out = arguments.out
    if out and (out.is_dir() or out.resolve() == file.resolve()):
        raise UserError(f"--out {out} is a folder, or the config itself. Name a new file.")
    given = {key: value for key in _TUNING_FLAGS if (value := getattr(arguments, key)) is not None}
    overrides = [override(f"tuning.{key}", value, f"--{key}") for key, value in given.items()]
    overrides += flags.overrides_from(arguments)
    trust.require_if_stored(file, dict(overrides))
    from rltrain.tuning.search import tune
    from rltrain.tuning.search_config import SearchConfig

    result = tune(SearchConfig(file, overrides), arguments.jobs, arguments.storage, out)
    if arguments.json:
        print(_as_json(result))
    elif result.config:
        _print_finalists(result)


def _as_json(result: "Result") -> str:
    finalists = [attrs.asdict(each) | {"mean": each.mean} for each in result.finalists]
    trials = [attrs.asdict(each, filter=attrs.filters.exclude("candidate")) for each in result.trials]
    config = result.config and str(result.config)
    return json.dumps(
        {"config": config, "winner": next(iter(finalists), None), "finalists": finalists, "trials": trials}
    )


def _print_finalists(result: "Result") -> None:
    def shown(score: float | None) -> str:
        return "failed" if score is None else f"{score:.4g}"

    for each in result.finalists:
        fresh = f", and {shown(each.mean)} on fresh seeds ({', '.join(map(shown, each.scores))})" * bool(each.scores)
        print(f"Trial {each.trial}{' (as given)' * (not each.values)}: {shown(each.trial_score)} in the search{fresh}")
    winner = result.finalists[0]
    print(f"Trial {winner.trial} wins." if winner.values else "Nothing beat the config as given.")
    for path, value in winner.values.items():
        print(f"  {path}: {value}")
    print(f"Train with: rltrain {result.config}")
