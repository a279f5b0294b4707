"""Write the smallest model that plays nearly as well as a run's model."""

import contextlib
import json
import sys
from argparse import ArgumentParser, Namespace
from pathlib import Path

from rltrain.cli import flags
from rltrain.errors import UserError


def add_arguments(parser: ArgumentParser) -> None:
    flags.add_run_flags(parser)
    parser.add_argument("--out", type=Path, required=True, help="FILE.onnx")
    parser.add_argument("--keep", type=flags.share, default=0.95, help="the share of the score to keep (0.95)")
    parser.add_argument("--json", action="store_true", help="print JSON")
    flags.add_grading_flags(parser)


def run(arguments: Namespace) -> None:
    from rltrain.export.cost import cost_of
    from rltrain.export.onnx import to_onnx
    from rltrain.store.files import write_for_user
    from rltrain.tools.grading import grading
    from rltrain.tools.shrinking import shrink
    from rltrain.tools.trained import TrainedRun

    out = arguments.out
    if out.suffix.lower() != ".onnx":
        raise UserError(f"--out must end in .onnx, and {out} does not.")
    if out.with_suffix(".pt").exists() or any(out.with_suffix("").glob("*.pt")):
        raise UserError(f"{out} is the name of a run's own model. Choose another --out.")
    trained = TrainedRun.open(arguments.run_dir, arguments.checkpoint)
    config = trained.config(flags.overrides_from(arguments))
    with (
        contextlib.redirect_stdout(sys.stderr),
        grading(trained, config, arguments.behavior, arguments.episodes) as grader,
    ):
        student = shrink(grader, arguments.keep)
        write_for_user(out, data := to_onnx(student))
        # Score the chosen network again. Its first score is biased, as a lucky score made it more likely to be chosen.
        grade = grader.grade(student, arguments.episodes)
    before = cost_of(to_onnx(grader.trained)) | {"mean": grader.best.mean}
    after = cost_of(data) | {"mean": grade.score.mean, "share": grade.share, "share_ci95": grade.ci95}
    if arguments.json:
        found = {"file": str(out), "layer_sizes": student.settings.widths, "random_mean": grader.random.mean}
        print(json.dumps(found | {"before": before, "after": after}))
        return
    print(f"{out} has the hidden layers {student.settings.widths}.")
    for key in ("bytes", "multiplications"):
        if before[key] and after[key]:
            print(f"  {key.capitalize()}: {after[key]:,}, in place of {before[key]:,}.")
    print(f"  On new episodes it {grader.describe(grade)}")
