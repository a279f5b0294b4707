"""Check a config, and print it with every default filled in."""

import logging
from argparse import ArgumentParser, Namespace

from rltrain.cli import flags
from rltrain.config import loading

log = logging.getLogger(__name__)


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("config")
    flags.add_config_flags(parser)


def run(arguments: Namespace) -> None:
    config, _ = flags.config_from(arguments)
    for path in loading.missing_files(config):
        log.warning("%s does not exist. Training will need it.", path)
    print(loading.to_yaml(config), end="")
