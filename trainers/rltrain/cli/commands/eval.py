"""Score a run's models."""

import json
from argparse import ArgumentParser, Namespace

import attrs

from rltrain.cli import flags


def add_arguments(parser: ArgumentParser) -> None:
    flags.add_playing_flags(parser, episodes=100)
    parser.add_argument("--json", action="store_true", help="print JSON")
    parser.add_argument("--onnx", action="store_true", help="play the exported file, which is what will ship")


def run(arguments: Namespace) -> None:
    from rltrain.play.evaluation import evaluate
    from rltrain.tools.trained import TrainedRun

    trained = TrainedRun(arguments.run_dir, arguments.checkpoint)
    config = trained.config(flags.overrides_from(arguments))
    onnx = arguments.onnx or arguments.run_dir.suffix.lower() == ".onnx"
    with trained.playback(config, None, not arguments.sample, onnx=onnx) as playback:
        scores = evaluate(playback, arguments.episodes)
    if arguments.json:
        print(json.dumps({name: attrs.asdict(score) for name, score in scores.items()}))
    else:
        print(*(f"{name}: {score}" for name, score in scores.items()), sep="\n")
