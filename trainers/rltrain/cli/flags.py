"""The flags that several commands share. Most come from `mlagents-learn`, and each of those sets a config key."""

import argparse
import contextlib
import gc
import logging
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from rltrain.config.loading import Override, auto_override, load_config, made_deterministic, override, parse_override
from rltrain.config.settings import LOCAL_RAY, Config

log = logging.getLogger(__name__)

SWITCH = None
# Maps each config section to its flags, and each flag to its metavar and help text. A flag sets the key of the same
# name in that section, unless `_KEYS` names another key.
FLAGS: dict[str, dict[str, tuple[str | None, str]]] = {
    "checkpoint_settings": {
        "--run-id": ("ID", "the name of the run and of its folder (ppo)"),
        "--results-dir": ("DIR", "the folder that holds all runs (results)"),
        "--resume": (SWITCH, "continue the run"),
        "--checkpoint": ("WHICH", "the checkpoint to resume: latest, best or a step"),
        "--force": (SWITCH, "overwrite an earlier run with this id"),
        "--initialize-from": ("ID", "start from the networks of another run, or of an mlagents-learn run"),
        "--inference": (SWITCH, "play the run's models until stopped, without training"),
        "--export-to": ("DIR", "also copy each behavior's model to this folder, such as Assets/Models"),
        "--save-every-minutes": ("N", "also save every N minutes; 0 turns this off (5)"),
        "--load": (SWITCH, "the old name of --resume"),
        "--train": (SWITCH, "has no effect; training is the default"),
    },
    "env_settings": {
        "--env": ("ENV", "a Unity build's path, gym:ID, gym:FILE.py:NAME or pettingzoo:MODULE (the Unity Editor)"),
        "--num-envs": ("N", "how many copies of the environment run at once (1)"),
        "--num-areas": ("N", "how many training areas each Unity player replicates (1)"),
        "--seed": ("N", "the random seed for the networks and environments (random)"),
        "--base-port": ("PORT", "the first build's port (free ports)"),
        "--timeout-wait": ("SECONDS", "how long to wait for an environment to answer (60)"),
        "--max-lifetime-restarts": ("N", "how often an environment may be restarted, or -1 for no limit (10)"),
        "--restarts-rate-limit-n": ("N", "how often it may be restarted in one period, or -1 for no limit (1)"),
        "--restarts-rate-limit-period-s": ("SECONDS", "the length of that period (60)"),
        "--keep-alive": (SWITCH, "on Stop in the Editor, save and wait for the next Play"),
        "--attach": (SWITCH, "wait for --num-envs players that you start, from --base-port up"),
        "--bind-address": ("ADDRESS", "where to listen for players; there is no authentication (loopback)"),
    },
    "engine_settings": {
        "--no-graphics": (SWITCH, "run builds without a window; cameras then see nothing"),
        "--no-graphics-monitor": (SWITCH, "run all builds but the first without a window"),
        "--width": ("PIXELS", "the width of a build's window (84)"),
        "--height": ("PIXELS", "the height of a build's window (84)"),
        "--quality-level": ("N", "Unity's quality level (5)"),
        "--time-scale": ("X", "Unity's time scale (20)"),
        "--target-frame-rate": ("N", "Unity's target frame rate (-1)"),
        "--capture-frame-rate": ("N", "Unity's capture frame rate (60)"),
    },
    "torch_settings": {
        "--torch-device": ("DEVICE", "cpu, cuda, cuda:N or mps (cuda for images and large networks, else cpu)"),
        "--compile": ("WHEN", "compile the update: auto, true or false (auto)"),
    },
    "cluster_settings": {
        "--ray": ("ADDRESS", "run the workers on this Ray cluster; without an address, start Ray locally"),
        "--workers": ("N", "how many processes collect experience, each with --num-envs environments (2 on Ray)"),
    },
}
_KEYS = {"--env": "env_path", "--load": "load_model", "--train": "train_model", "--torch-device": "device"}
FOR_PLAYING = ("env_settings", "engine_settings", "torch_settings")


def add_config_flags(parser: argparse.ArgumentParser, sections: tuple[str, ...] = tuple(FLAGS)) -> None:
    for section in sections:
        group = parser.add_argument_group(section)
        for flag, (metavar, text) in FLAGS[section].items():
            kind: dict[str, Any] = {"metavar": metavar} if metavar else {"action": "store_const", "const": True}
            if flag == "--ray":
                kind |= {"nargs": "?", "const": LOCAL_RAY}
            group.add_argument(flag, dest=flag, help=text, **kind)
    parser.add_argument("--set", action="append", default=[], metavar="A.B.C=VALUE", help="set any key of the config")
    parser.add_argument("--debug", action="store_true", help="show tracebacks, and the players' output")
    parser.add_argument("--env-args", nargs=argparse.REMAINDER, help="everything after this goes to the build")
    if "checkpoint_settings" in sections:
        parser.add_argument("--auto", action="store_true", help="choose the trainer, its settings and the networks")
        parser.add_argument(
            "--dashboard", action="store_true", help="serve a web page for watching and controlling the run"
        )
        parser.add_argument("--deterministic", action="store_true", help="always take the likeliest action")
        for removed in ("--torch", "--tensorflow"):
            parser.add_argument(removed, action="store_true", help="has no effect")


def add_run_flags(parser: argparse.ArgumentParser, takes_all: bool = False) -> None:
    parser.add_argument("run_dir", type=Path, help="a folder of rltrain or mlagents-learn, a .pt or an .onnx")
    choices = "latest, best or a step" + "; all compares every checkpoint" * takes_all
    parser.add_argument("--checkpoint", metavar="WHICH", help=f"{choices} (the model that ships)")


def add_playing_flags(parser: argparse.ArgumentParser, episodes: int | None, takes_all: bool = False) -> None:
    add_run_flags(parser, takes_all)
    default = episodes or "20 for a demo, 1 for a GIF"
    parser.add_argument(
        "--episodes", type=count, default=episodes, metavar="N", help=f"how many episodes to play ({default})"
    )
    parser.add_argument("--sample", action="store_true", help="sample actions, as Unity does")
    add_config_flags(parser, FOR_PLAYING)


def add_grading_flags(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--behavior", help="the behavior to use, if the run has several")
    parser.add_argument("--episodes", type=count, default=400, metavar="N", help="episodes for each score (400)")
    add_config_flags(parser, FOR_PLAYING)


def share(text: str) -> float:
    with contextlib.suppress(ValueError):
        if 0 < float(text) <= 1:
            return float(text)
    raise argparse.ArgumentTypeError(f"must be above 0 and at most 1, such as 0.7, not '{text}'")


def config_from(arguments: argparse.Namespace) -> tuple[Config, list[Override]]:
    """Load the config with the flags applied. Also returns those flags as overrides."""
    overrides = overrides_from(arguments)
    config = load_config(arguments.config, overrides)
    return made_deterministic(config) if arguments.deterministic else config, overrides


@contextlib.contextmanager
def quick_imports() -> Iterator[None]:
    """Pause the garbage collector to speed up importing torch, whose many objects it would scan repeatedly."""
    if "torch" in sys.modules:
        yield
        return
    gc.disable()
    try:
        yield
    finally:
        gc.freeze()
        gc.enable()


def overrides_from(arguments: argparse.Namespace) -> list[Override]:
    given = vars(arguments)
    found = []
    if given.get("--resume") or given.get("--initialize-from"):  # these two flags exclude each other, so clear both
        found.append(override("checkpoint_settings.resume", False, "--initialize-from"))
        found.append(override("checkpoint_settings.initialize_from", None, "--resume"))
    for section, flags in FLAGS.items():
        for flag in flags:
            if given.get(flag) is not None:
                key = _KEYS.get(flag) or flag[2:].replace("-", "_")
                found.append(override(f"{section}.{key}", given[flag], flag))
    if arguments.env_args is not None:
        found.append(override("env_settings.env_args", arguments.env_args, "--env-args"))
    if arguments.debug:
        found.append(override("debug", True, "--debug"))
    if given.get("auto"):
        found.append(auto_override())
    if given.get("dashboard"):
        found.append(override("dashboard_port", 0, "--dashboard"))
    if given.get("tensorflow"):
        log.warning("--tensorflow has no effect. Training uses torch.")
    return found + [parse_override(assignment) for assignment in arguments.set]


def count(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"must be a whole number of 1 or more, not '{text}'")
    return int(text)
