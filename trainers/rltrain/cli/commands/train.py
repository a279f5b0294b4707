"""Train the behaviors of a Unity, Gymnasium or PettingZoo environment."""

from argparse import ArgumentParser, Namespace

from rltrain.cli import flags
from rltrain.config import trust


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("config", nargs="?", help="an ML-Agents YAML file; without one, the defaults")
    flags.add_config_flags(parser)


def run(arguments: Namespace) -> None:
    with flags.quick_imports():
        config, overrides = flags.config_from(arguments)
        trust.require_if_stored(arguments.config, dict(overrides))
        from rltrain.launch import launch
        from rltrain.run.plan import resolve

    launch(resolve(config, overrides))
