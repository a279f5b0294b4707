"""Write a checkpoint as ONNX, for Unity or for a Python env, or write easier versions of it."""

import contextlib
import json
import sys
from argparse import ArgumentParser, Namespace
from pathlib import Path

from rltrain.cli import flags
from rltrain.errors import UserError


def add_arguments(parser: ArgumentParser) -> None:
    flags.add_run_flags(parser)
    parser.add_argument("--out", type=Path, help="a folder, or for one behavior an .onnx file")
    parser.add_argument("--unity-version", help="the ML-Agents package that will run it (as in training)")
    parser.add_argument("--env-values", action="store_true", help="use a Python env's own observations and actions")
    parser.add_argument("--json", action="store_true", help="print JSON")
    parser.add_argument(
        "--levels",
        type=lambda text: sorted({flags.share(each) for each in text.split(",")}, reverse=True),
        metavar="0.4,0.7,1",
        help="write a model for each share of the score, or win rate in self-play. The flags below are for this alone",
    )
    flags.add_grading_flags(parser)


def run(arguments: Namespace) -> None:
    from rltrain.tools.trained import TrainedRun

    if arguments.levels:
        _write_levels(arguments)
        return
    if arguments.behavior or flags.overrides_from(arguments):
        raise UserError("--behavior, --set and the environment's flags are for --levels. Add that, or leave them out.")
    trained = TrainedRun.open(arguments.run_dir, arguments.checkpoint)
    paths = map(str, trained.export(arguments.out, arguments.unity_version, arguments.env_values))
    if arguments.json:
        print(json.dumps({"files": list(paths)}))
        return
    for path in paths:
        print(path)


def _write_levels(arguments: Namespace) -> None:
    from rltrain.export.onnx import to_onnx
    from rltrain.store.files import write_for_user
    from rltrain.store.folder import folder_name
    from rltrain.tools.grading import grading
    from rltrain.tools.levels import at_levels
    from rltrain.tools.trained import TrainedRun

    if arguments.unity_version or arguments.env_values:
        raise UserError("--levels cannot be combined with --unity-version or --env-values. Leave that out.")
    if arguments.out and arguments.out.suffix.lower() == ".onnx":
        raise UserError("--levels writes a file for each level, so --out must be a folder.")
    trained = TrainedRun.open(arguments.run_dir, arguments.checkpoint)
    config = trained.config(flags.overrides_from(arguments))
    entries = []
    terminal = sys.stderr if arguments.json else sys.stdout
    with (
        contextlib.redirect_stdout(terminal),
        grading(trained, config, arguments.behavior, arguments.episodes) as grader,
    ):
        folder = arguments.out or trained.models[grader.behavior].onnx.parent
        for level, policy in zip(arguments.levels, at_levels(grader, arguments.levels), strict=True):
            path = folder / f"{folder_name(grader.behavior)}-level-{100 * level:g}.onnx"
            write_for_user(path, to_onnx(policy))
            grade = grader.grade(policy, arguments.episodes)  # scored on new episodes, for an unbiased result
            print(f"{path} {grader.describe(grade)}")
            entries.append(
                {
                    "file": str(path),
                    "level": level,
                    "mean": grade.score.mean,
                    "share": grade.share,
                    "share_ci95": grade.ci95,
                }
            )
    if arguments.json:
        files = [each["file"] for each in entries]
        print(json.dumps({"files": files, "random_mean": grader.random.mean, "levels": entries}))
