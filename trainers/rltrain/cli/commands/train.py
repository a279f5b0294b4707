"""Train the behaviors of a Unity, Gymnasium or PettingZoo environment."""

import contextlib
import gc
import sys
from argparse import ArgumentParser, Namespace
from collections.abc import Iterator

from rltrain.cli import flags
from rltrain.config import trust


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("config", nargs="?", help="an ML-Agents YAML file; without one, the defaults")
    flags.add_config_flags(parser)


def run(arguments: Namespace) -> None:
    with _quick_imports():
        config, overrides = flags.config_from(arguments)  # which loads the trainers, and so torch
        trust.require_if_stored(arguments.config, dict(overrides))
        from rltrain.launch import launch
        from rltrain.run.plan import resolve

    launch(resolve(config, overrides))


@contextlib.contextmanager
def _quick_imports() -> Iterator[None]:
    """Torch makes many objects that live forever. The garbage collector would search them again and again."""
    if "torch" in sys.modules:
        yield
        return
    gc.disable()
    try:
        yield
    finally:
        gc.freeze()
        gc.enable()
