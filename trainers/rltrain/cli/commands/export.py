"""Write a checkpoint as ONNX, for Unity or for a Python env. No environment is needed."""

import json
from argparse import ArgumentParser, Namespace
from pathlib import Path

from rltrain.cli import flags


def add_arguments(parser: ArgumentParser) -> None:
    flags.add_run_flags(parser)
    parser.add_argument("--out", type=Path, help="a folder, or for one behavior an .onnx file")
    parser.add_argument("--unity-version", help="the ML-Agents package that will run it (as in training)")
    parser.add_argument("--env-values", action="store_true", help="use a Python env's own observations and actions")
    parser.add_argument("--json", action="store_true", help="print JSON")


def run(arguments: Namespace) -> None:
    from rltrain.tools.trained import TrainedRun

    trained = TrainedRun.open(arguments.run_dir, arguments.checkpoint)
    paths = map(str, trained.export(arguments.out, arguments.unity_version, arguments.env_values))
    if arguments.json:
        print(json.dumps({"files": list(paths)}))
        return
    for path in paths:
        print(path)
