"""Draw learning curves, and write the same data as CSV."""

from argparse import ArgumentParser, Namespace
from pathlib import Path


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument(
        "runs", type=Path, nargs="+", metavar="run_dir", help="those that differ only in seed are grouped"
    )
    parser.add_argument("--out", type=Path, default=Path("curves.png"), help="FILE.png, .svg or .csv (curves.png)")
    parser.add_argument("--tag", default="Environment/Cumulative Reward", help="a TensorBoard tag (the reward)")


def run(arguments: Namespace) -> None:
    from rltrain.tools.plots import plot

    print(*plot(arguments.runs, arguments.tag, arguments.out), sep="\n")
