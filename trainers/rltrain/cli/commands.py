"""The commands. Each imports what it needs when it runs, so that `--help` is instant."""

import contextlib
import gc
import json
import logging
import sys
from argparse import ArgumentParser, ArgumentTypeError, Namespace
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import attrs

from rltrain import registry
from rltrain.cli import flags
from rltrain.config import loading
from rltrain.config.settings import Config
from rltrain.errors import UserError, did_you_mean

log = logging.getLogger(__name__)


class Command:
    @staticmethod
    def add_arguments(parser: ArgumentParser) -> None:
        pass

    @staticmethod
    def run(arguments: Namespace) -> None:
        raise NotImplementedError


class Train(Command):
    """Train the behaviors of a Unity, Gymnasium or PettingZoo environment."""

    @staticmethod
    def add_arguments(parser: ArgumentParser) -> None:
        parser.add_argument("config", nargs="?", help="an ML-Agents YAML file; without one, the defaults")
        flags.add_config_flags(parser)

    @staticmethod
    def run(arguments: Namespace) -> None:
        config = _load(arguments)
        with _quick_imports():
            from rltrain.api import run_training

        run_training(config, overrides=flags.overrides_from(arguments))


class Check(Command):
    """Check a config, and print it with every default filled in."""

    @staticmethod
    def add_arguments(parser: ArgumentParser) -> None:
        parser.add_argument("config")
        flags.add_config_flags(parser)

    @staticmethod
    def run(arguments: Namespace) -> None:
        config = _load(arguments)
        for path in loading.missing_files(config):
            log.warning("%s does not exist. Training will need it.", path)
        print(loading.to_yaml(config), end="")


class Eval(Command):
    """Score a run's models."""

    @staticmethod
    def add_arguments(parser: ArgumentParser) -> None:
        _add_playing_arguments(parser, episodes=100)
        parser.add_argument("--json", action="store_true", help="print JSON")
        parser.add_argument("--onnx", action="store_true", help="play the exported file, which is what will ship")

    @staticmethod
    def run(arguments: Namespace) -> None:
        from rltrain.api import run_evaluation
        from rltrain.run.trained import TrainedRun

        run = TrainedRun(arguments.run_dir, arguments.checkpoint)
        config = run.config(flags.overrides_from(arguments))
        onnx = arguments.onnx or arguments.run_dir.suffix.lower() == ".onnx"
        scores = run_evaluation(run, config, None, arguments.episodes, not arguments.sample, onnx)
        if arguments.json:
            print(json.dumps({name: attrs.asdict(score) for name, score in scores.items()}))
        else:
            print(*(f"{name}: {score}" for name, score in scores.items()), sep="\n")


class Export(Command):
    """Write a checkpoint as ONNX for Unity. No environment is needed."""

    @staticmethod
    def add_arguments(parser: ArgumentParser) -> None:
        _add_run_arguments(parser)
        parser.add_argument("--out", type=Path, help="a folder, or for one behavior an .onnx file")
        parser.add_argument("--unity-version", help="of the ML-Agents package that will run it (the one trained with)")

    @staticmethod
    def run(arguments: Namespace) -> None:
        from rltrain.run.trained import TrainedRun

        run = TrainedRun(arguments.run_dir, arguments.checkpoint)
        for path in run.export(arguments.out, arguments.unity_version):
            print(path)


class Record(Command):
    """Record a run's model at play, as a .demo or a .gif."""

    @staticmethod
    def add_arguments(parser: ArgumentParser) -> None:
        _add_playing_arguments(parser, episodes=None)
        parser.add_argument("--out", type=Path, required=True, help="FILE.demo or FILE.gif")
        parser.add_argument("--behavior", help="if the run has several")

    @staticmethod
    def run(arguments: Namespace) -> None:
        from rltrain.demos import demo_file
        from rltrain.run import recording
        from rltrain.run.files import write_for_user
        from rltrain.run.trained import TrainedRun

        if (kind := arguments.out.suffix.lower()) not in (".demo", ".gif"):
            raise UserError(f"--out must end in .demo or .gif, and {arguments.out} does not.")
        run = TrainedRun(arguments.run_dir, arguments.checkpoint)
        config, behavior = run.config(flags.overrides_from(arguments)), run.only_behavior(arguments.behavior)
        with run.playing(config, None, not arguments.sample, render=kind == ".gif") as (collector, orders):
            if kind == ".gif":
                data = recording.record_gif(collector, orders, behavior, arguments.episodes or 1)
            else:
                data = demo_file.to_bytes(
                    recording.record_episodes(collector, orders, behavior, arguments.episodes or 20)
                )
        write_for_user(arguments.out, data)
        print(arguments.out)


class Plot(Command):
    """Draw learning curves, and write the same data as CSV."""

    @staticmethod
    def add_arguments(parser: ArgumentParser) -> None:
        parser.add_argument(
            "runs", type=Path, nargs="+", metavar="run_dir", help="those that differ only in seed are grouped"
        )
        parser.add_argument("--out", type=Path, default=Path("curves.png"), help="FILE.png, .svg or .csv (curves.png)")
        parser.add_argument("--tag", default="Environment/Cumulative Reward", help="a TensorBoard tag (the reward)")

    @staticmethod
    def run(arguments: Namespace) -> None:
        from rltrain.run.plots import plot

        print(*plot(arguments.runs, arguments.tag, arguments.out), sep="\n")


class Inspect(Command):
    """Describe a demo, a checkpoint or a model."""

    @staticmethod
    def add_arguments(parser: ArgumentParser) -> None:
        parser.add_argument("file", help="a run's folder, a .pt, an .onnx, a .demo, a folder of them, or minari:ID")
        parser.add_argument("--json", action="store_true", help="print JSON")

    @staticmethod
    def run(arguments: Namespace) -> None:
        from rltrain.run.inspection import inspect

        facts = inspect(arguments.file)
        print(json.dumps(facts) if arguments.json else _indented(facts))


class Plugins(Command):
    """List what is registered, by which package, and what failed to load."""

    @staticmethod
    def run(arguments: Namespace) -> None:
        found = registry.survey()
        for kind in registry.KINDS:
            print(f"rltrain.{kind}")
            for plugin in (each for each in found if each.kind == kind):
                print(f"  {plugin.name:<18} {plugin.package}{f'  FAILED: {plugin.problem}' if plugin.problem else ''}")


COMMANDS: dict[str, type[Command]] = {
    each.__name__.lower(): each for each in (Check, Eval, Export, Record, Plot, Inspect, Plugins)
}


def _load(arguments: Namespace) -> Config:
    if arguments.config and not Path(arguments.config).suffix and not Path(arguments.config).exists():
        raise UserError(
            f"'{arguments.config}' is no config file, and no command. {did_you_mean(arguments.config, COMMANDS)}"
        )
    config = loading.load_config(arguments.config, flags.overrides_from(arguments))
    return loading.made_deterministic(config) if arguments.deterministic else config


def _add_run_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("run_dir", type=Path, help="a run's folder, or one checkpoint in it")
    parser.add_argument("--checkpoint", default="latest", metavar="WHICH", help="latest (the default), best or a step")


def _add_playing_arguments(parser: ArgumentParser, episodes: int | None) -> None:
    _add_run_arguments(parser)
    parser.add_argument(
        "--episodes",
        type=_count,
        default=episodes,
        metavar="N",
        help=f"how many ({episodes or '20 for a demo, 1 for a GIF'})",
    )
    parser.add_argument("--sample", action="store_true", help="sample actions, instead of taking the likeliest")
    flags.add_config_flags(parser, flags.FOR_PLAYING)


def _indented(facts: dict[str, Any], indent: str = "") -> str:
    lines = []
    for name, value in facts.items():
        is_section = isinstance(value, dict) and (name == "behaviors" or "kind" in value)
        lines.append(f"{indent}{name}:" + (f"\n{_indented(value, indent + '  ')}" if is_section else f" {value}"))
    return "\n".join(lines)


def _count(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise ArgumentTypeError(f"must be a whole number of 1 or more, not '{text}'")
    return int(text)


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
