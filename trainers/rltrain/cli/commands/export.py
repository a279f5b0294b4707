"""Write a checkpoint as ONNX for Unity. No environment is needed."""

from argparse import ArgumentParser, Namespace
from pathlib import Path

from rltrain.cli import flags


def add_arguments(parser: ArgumentParser) -> None:
    flags.add_run_flags(parser)
    parser.add_argument("--out", type=Path, help="a folder, or for one behavior an .onnx file")
    parser.add_argument("--unity-version", help="of the ML-Agents package that will run it (the one trained with)")


def run(arguments: Namespace) -> None:
    from rltrain.tools.trained import TrainedRun

    for path in TrainedRun(arguments.run_dir, arguments.checkpoint).export(arguments.out, arguments.unity_version):
        print(path)
