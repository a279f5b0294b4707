"""Play a scene with random actions, and report problems that would keep an agent from learning."""

import json
from argparse import ArgumentParser, Namespace

import attrs

from rltrain.cli import flags
from rltrain.config import trust
from rltrain.config.loading import load_config


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("config", nargs="?", help="the YAML file that you will train with; without one, the defaults")
    parser.add_argument("--steps", type=flags.count, metavar="N", help="agent steps to play (about 30 seconds)")
    parser.add_argument("--auto", action="store_true", help="check the scene for a run with --auto")
    parser.add_argument("--json", action="store_true", help="print JSON")
    flags.add_config_flags(parser, flags.FOR_PLAYING)


def run(arguments: Namespace) -> None:
    overrides = flags.overrides_from(arguments)
    config = load_config(arguments.config, overrides)
    trust.require_if_stored(arguments.config, dict(overrides), playing=True)
    from rltrain.tools import doctor

    install = doctor.install_report(config)
    if not arguments.json:
        print(*(f"{name}: {value}" for name, value in install.items()), sep="\n", flush=True)
    findings, surveys = doctor.examine(config, arguments.steps)
    if arguments.json:
        print(json.dumps({"findings": list(map(attrs.asdict, findings)), "install": install}))
        return
    for name, survey in surveys.items():
        print(f"'{name}': {survey.steps:,} steps and {survey.episode_count:,} episodes of {survey.most_agents} agents.")
    print("\n".join(map(str, findings)) or "Nothing is wrong that random play can show.")
