"""Score a run's models, rank its checkpoints, or score an ONNX file."""

import contextlib
import json
import math
import sys
from argparse import ArgumentParser, Namespace
from typing import Any

import attrs

from rltrain.cli import flags
from rltrain.errors import UserError, score_text


def add_arguments(parser: ArgumentParser) -> None:
    flags.add_playing_flags(parser, episodes=100, takes_all=True)
    parser.add_argument("--deterministic", action="store_true", help="take the likeliest actions, also in Unity")
    parser.add_argument("--json", action="store_true", help="print JSON")
    parser.add_argument("--onnx", action="store_true", help="play the exported file, which is what will ship")


def run(arguments: Namespace) -> None:
    if arguments.sample and arguments.deterministic:
        raise UserError("--sample and --deterministic exclude each other. Keep one.")
    (_rank if arguments.checkpoint == "all" else _score)(arguments)


def _deterministic(arguments: Namespace) -> bool | None:
    """Return the flags' choice, or None to act as the game does."""
    return arguments.deterministic if arguments.deterministic or arguments.sample else None


def _stdout_for_json(arguments: Namespace) -> contextlib.AbstractContextManager[Any]:
    """With --json, send whatever the env's own code prints to stderr."""
    return contextlib.redirect_stdout(sys.stderr if arguments.json else sys.stdout)


def _as_json(score: Any) -> dict[str, Any]:
    """Convert a score to a dict. `measures` is included only if the env has any."""
    return attrs.asdict(score, filter=lambda field, value: value != {} and field.name != "measure_ci95")


def _score(arguments: Namespace) -> None:
    from rltrain.tools.ranking import score_run
    from rltrain.tools.trained import TrainedRun

    trained = TrainedRun.open(arguments.run_dir, arguments.checkpoint, arguments.onnx)
    config = trained.config(flags.overrides_from(arguments))
    with _stdout_for_json(arguments):
        scores, deterministic = score_run(trained, config, arguments.episodes, _deterministic(arguments))
    if arguments.json:
        extra = {name: {"deterministic": _as_json(score)} for name, score in deterministic.items()}
        print(json.dumps({name: _as_json(score) | extra.get(name, {}) for name, score in scores.items()}))
        return
    for name, score in scores.items():
        print(f"{name}: {score}", *(f"  {key}: {mean:.4g}" for key, mean in score.measures.items()), sep="\n")
        if (other := deterministic.get(name)) and other.mean - score.mean > math.hypot(other.ci95, score.ci95):
            print(
                f"  Unity samples its actions, and so did this evaluation. With Deterministic Inference ticked in "
                f"Behavior Parameters, it scores {other}."
            )


def _rank(arguments: Namespace) -> None:
    from rltrain.envs.measures import SUCCESS
    from rltrain.tools.ranking import rank
    from rltrain.tools.terminal import aligned
    from rltrain.tools.trained import TrainedRun

    history = TrainedRun.history(arguments.run_dir, arguments.onnx)
    config = history[0].config(flags.overrides_from(arguments))
    with _stdout_for_json(arguments):
        ranking = rank(history, config, arguments.episodes, _deterministic(arguments))
    entries = {
        name: [{"checkpoint": str(each.checkpoint), "step": each.step, **_as_json(each.score)} for each in own]
        for name, own in ranking.items()
    }
    if arguments.json:
        print(json.dumps(entries))
        return
    for name, own in ranking.items():
        settings = config.behaviors.get(name) or config.default_settings
        favored = (SUCCESS, settings and settings.score_by)
        measures = list(dict.fromkeys(key for each in own for key in each.score.measures if key in favored))
        rows = [
            [str(each.checkpoint), f"{each.step or 0:,}"]
            + [score_text(value, each.score.mean) for value in (each.score.mean, each.score.ci95)]
            + [f"{each.score.measures[key]:.4g}" if key in each.score.measures else "-" for key in measures]
            for each in own
        ]
        print(f"{name}, over {arguments.episodes} episodes each:")
        print(aligned([["Checkpoint", "Step", "Reward", "+/- (95%)", *measures], *rows]))
