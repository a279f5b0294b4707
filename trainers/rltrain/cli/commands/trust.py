"""Allow someone else's run to start the programs and write to the folders that its config names."""

from argparse import ArgumentParser, Namespace
from pathlib import Path

from rltrain.config import trust


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("runs", type=Path, nargs="+", metavar="run_dir", help="a folder with a configuration.yaml")


def run(arguments: Namespace) -> None:
    for folder in arguments.runs:
        print(f"{folder} may now use:{trust.listed(trust.agree(folder))}")
