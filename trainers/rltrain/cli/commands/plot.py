"""Draw learning curves, and write the same data as CSV."""

import json
from argparse import ArgumentParser, Namespace
from pathlib import Path


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("runs", type=Path, nargs="+", metavar="run_dir", help="a run, or a folder of runs")
    parser.add_argument("--out", type=Path, help="FILE.png, .svg or .csv (curves.png)")
    parser.add_argument("--tag", default="Environment/Cumulative Reward", help="a TensorBoard tag (the reward)")
    parser.add_argument(
        "--group",
        nargs="?",
        choices=["auto", "config", "name", "none"],
        default="auto",
        const="config",
        help="which runs to average: with equal configs (plain --group), with names that differ only by a number, "
        "or none. The default, auto, averages only runs that differ just in their seed",
    )
    parser.add_argument("--json", action="store_true", help="print JSON")


def run(arguments: Namespace) -> None:
    from rltrain.tools import overview, plots

    runs = {run.resolve(): run for path in arguments.runs for run in overview.runs_in(path)}
    groups = plots.grouped(list(runs.values()), arguments.group)
    files = plots.plot(groups, arguments.tag, arguments.out)
    if arguments.json:
        print(json.dumps({"files": files, "groups": groups}, default=str))
    else:
        print(*files, sep="\n")
