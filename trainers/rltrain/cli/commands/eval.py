"""Score a run or an ONNX file, or rank several runs or checkpoints."""

import contextlib
import json
import logging
import math
import sys
from argparse import ArgumentParser, ArgumentTypeError, Namespace
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import attrs

from rltrain.cli import flags
from rltrain.config.loading import parse_override
from rltrain.config.settings import Config
from rltrain.errors import RltrainError, UserError, did_you_mean, score_text
from rltrain.tools.terminal import aligned

log = logging.getLogger(__name__)

# Pairs of a label for messages and a `Score`.
Results = list[tuple[str, Any]]


def add_arguments(parser: ArgumentParser) -> None:
    flags.add_playing_flags(parser, episodes=100, takes_all=True)
    add_scoring_flags(parser)
    add = parser.add_argument
    add("others", type=Path, nargs="*", metavar="other_run", help="more runs or files, to rank with the first")
    add("--at-least", type=_floor, action="append", metavar="[MEASURE=]SCORE", help="exit with code 1 below this")
    add("--sweep", metavar="A.B.C=1,2,4", help="score the model with each of these values of a config key")


def run(arguments: Namespace) -> None:
    is_ranking = arguments.checkpoint == "all" or arguments.others
    if is_ranking and arguments.sweep:
        raise UserError("--sweep takes one model. Give one run, without --checkpoint all.")
    command = _rank if is_ranking else _sweep if arguments.sweep else _score
    _require(arguments.at_least or (), command(arguments, deterministic_from(arguments)))


def add_scoring_flags(parser: ArgumentParser) -> None:
    parser.add_argument("--deterministic", action="store_true", help="take the likeliest actions, also in Unity")
    parser.add_argument("--json", action="store_true", help="print JSON")
    parser.add_argument("--onnx", action="store_true", help="play the exported file, which is what will ship")


def deterministic_from(arguments: Namespace) -> bool | None:
    """Return True for --deterministic, False for --sample, or None if neither flag is given."""
    if arguments.sample and arguments.deterministic:
        raise UserError("--sample and --deterministic exclude each other. Keep one.")
    return arguments.deterministic if arguments.deterministic or arguments.sample else None


def stdout_for_json(arguments: Namespace) -> contextlib.AbstractContextManager[Any]:
    """With --json, redirect stdout to stderr, so that the env's own prints do not mix with the JSON."""
    return contextlib.redirect_stdout(sys.stderr if arguments.json else sys.stdout)


def _floor(text: str) -> tuple[str, float]:
    """Parse `[MEASURE=]SCORE` into the measure's name and the lowest allowed score. An empty name means the reward."""
    measure, _, number = text.rpartition("=")
    with contextlib.suppress(ValueError):
        if math.isfinite(float(number)):
            return measure, float(number)
    raise ArgumentTypeError(f"must be a number, or a measure and a number such as Success=0.9, not '{text}'")


def _require(floors: Sequence[tuple[str, float]], results: Results) -> None:
    failures = []
    for measure, floor in floors:
        for name, score in results:
            if measure and measure not in score.measures:
                hint = did_you_mean(measure, score.measures)
                raise UserError(f"--at-least: the game reported no '{measure}' for {name}. {hint}")
            if (value := score.measures[measure] if measure else score.mean) < floor:
                failures.append(f"The mean {measure or 'reward'} of {name} is {value:g}, which is below {floor:g}.")
    if failures:
        raise RltrainError(" ".join(failures))


def _as_json(score: Any) -> dict[str, Any]:
    """Convert a score to a dict. `measures` and `jitter` are included only if it has them."""
    return attrs.asdict(score, filter=lambda field, value: value not in ({}, None) and field.name != "measure_ci95")


def _score(arguments: Namespace, deterministic: bool | None) -> Results:
    from rltrain.tools.ranking import score_run
    from rltrain.tools.trained import TrainedRun

    trained = TrainedRun.open(arguments.run_dir, arguments.checkpoint, arguments.onnx)
    config = trained.config(flags.overrides_from(arguments))
    with stdout_for_json(arguments):
        scores, likeliest = score_run(trained, config, arguments.episodes, deterministic)
    if arguments.json:
        extra = {name: {"deterministic": _as_json(score)} for name, score in likeliest.items()}
        print(json.dumps({name: _as_json(score) | extra.get(name, {}) for name, score in scores.items()}))
    for name, score in () if arguments.json else scores.items():
        print(f"{name}: {score}", *(f"  {key}: {mean:.4g}" for key, mean in score.measures.items()), sep="\n")
        if score.jitter is not None:
            print(f"  Jitter: {score.jitter:.3f}, the mean change of a continuous action between two decisions")
        if (other := likeliest.get(name)) and other.mean - score.mean > math.hypot(other.ci95, score.ci95):
            print(
                f"  Unity samples its actions, and so did this evaluation. With Deterministic Inference ticked in "
                f"Behavior Parameters, it scores {other}."
            )
    return list(scores.items())


def _rank(arguments: Namespace, deterministic: bool | None) -> Results:
    from rltrain.tools.ranking import Placing, rank
    from rltrain.tools.trained import ALL, TrainedRun

    paths = [arguments.run_dir, *arguments.others]
    if takes_all := arguments.checkpoint == ALL:
        runs = [each for path in paths for each in TrainedRun.history(path, arguments.onnx)]
    else:
        runs = [TrainedRun.open(path, arguments.checkpoint, arguments.onnx) for path in paths]
    # The first run's config chooses the environment. A model file outside a run has no config, so it goes last.
    runs.sort(key=lambda each: not each.folder)
    config = runs[0].config(flags.overrides_from(arguments))
    with stdout_for_json(arguments):
        ranking = rank(runs, config, arguments.episodes, deterministic)

    def label(each: Placing) -> str:
        return str(each.checkpoint) if takes_all else each.run

    def entry(each: Placing) -> dict[str, Any]:
        facts = {"run": each.run, "checkpoint": str(each.checkpoint), "step": each.step}
        return facts | _as_json(each.score) | {"within_noise": each.within_noise}

    if arguments.json:
        print(json.dumps({name: list(map(entry, own)) for name, own in ranking.items()}))
    for name, own in () if arguments.json else ranking.items():
        rows = [([label(each), f"{each.step or 0:,}"], each.score) for each in own]
        _print_table(name, ["Checkpoint" if takes_all else "Run", "Step"], rows, config)
        if close := [label(each) for each in own if each.within_noise]:
            print(f"The lead over {', '.join(close)} is within the noise. More --episodes may tell them apart.")
        elif any(each.within_noise is None for each in own[1:]):
            log.info("It is not known whether the lead is within the noise, as these scores have no interval.")
    return [(f"{name} in {label(each)}", each.score) for name, own in ranking.items() for each in own]


def _sweep(arguments: Namespace, deterministic: bool | None) -> Results:
    from rltrain.tools.pictures import can_draw, draw_sweep
    from rltrain.tools.ranking import sweep
    from rltrain.tools.trained import TrainedRun

    key, _, listed = arguments.sweep.partition("=")
    values = [each.strip() for each in listed.split(",")]
    if not (key and all(values)):
        raise UserError(f"--sweep {arguments.sweep}: write it as --sweep environment_parameters.speed=1,2,4.")
    trained = TrainedRun.open(arguments.run_dir, arguments.checkpoint, arguments.onnx)
    overrides = flags.overrides_from(arguments)
    configs = {value: trained.config([*overrides, parse_override(f"{key}={value}", "--sweep")]) for value in values}
    with stdout_for_json(arguments):
        scores = sweep(trained, configs, arguments.episodes, deterministic)
        for name, own in () if arguments.json else scores.items():
            _print_table(name, [key], [([value], score) for value, score in own.items()], configs[values[0]])
        if can_draw():
            print(f"The plot is {draw_sweep(key, scores, Path('sweep.png'))}.")
    if arguments.json:
        print(json.dumps({name: [{"value": x, **_as_json(own[x])} for x in own] for name, own in scores.items()}))
    return [(f"{name} at {key}={value}", own[value]) for name, own in scores.items() for value in own]


def _print_table(behavior: str, titles: list[str], rows: list[tuple[list[str], Any]], config: Config) -> None:
    """Print a table of scores. Each row is its leading cells and a `Score`.

    Besides the reward, the table shows `is_success` and the measure that `score_by` names, if the env reports them.
    """
    from rltrain.envs.measures import SUCCESS

    settings = config.behaviors.get(behavior) or config.default_settings
    favored = (SUCCESS, settings and settings.score_by)
    measures = list(dict.fromkeys(key for _, score in rows for key in score.measures if key in favored))
    lines = [
        cells
        + [score_text(value, score.mean) for value in (score.mean, score.ci95)]
        + [f"{score.measures[key]:.4g}" if key in score.measures else "-" for key in measures]
        for cells, score in rows
    ]
    print(f"{behavior}, over {rows[0][1].episodes} episodes each:")
    print(aligned([[*titles, "Reward", "+/- (95%)", *measures], *lines]))
