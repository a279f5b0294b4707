"""Chooses the command, runs it, and turns its errors into a message and an exit code."""

import argparse
import atexit
import contextlib
import errno
import gc
import importlib
import io
import os
import pkgutil
import sys
import traceback
from collections.abc import Sequence
from importlib import metadata
from pathlib import Path

from rltrain.cli import commands
from rltrain.envs.base import Stopped
from rltrain.errors import RltrainError, UserError, did_you_mean, show_messages

_NAMES = [module.name for module in pkgutil.iter_modules(commands.__path__)]
COMMANDS = {name: importlib.import_module(f"{commands.__name__}.{name}") for name in _NAMES}
TRAIN = COMMANDS.pop("train")  # the default command, which is run without its name


def main(argv: Sequence[str] | None = None) -> int:
    words = list(sys.argv[1:] if argv is None else argv)
    if argv is None:
        atexit.register(gc.freeze)  # skips a slow garbage collection of torch's objects at exit
    os.environ.setdefault("OMP_WAIT_POLICY", "PASSIVE")  # so that torch's idle threads leave the cores to Unity
    sys.stdout = sys.stdout or io.StringIO()  # a stream is None if the program was started without one
    sys.stderr = sys.stderr or io.StringIO()
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):  # escape characters that the console lacks, and do not crash
            stream.reconfigure(errors="backslashreplace")
    name = words.pop(0) if words[:1] and words[0] in COMMANDS else None
    command = COMMANDS[name] if name else TRAIN
    parser = argparse.ArgumentParser(
        prog=f"rltrain {name or ''}".strip(),
        description=command.__doc__,
        epilog=None if name else _other_commands(),
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.add_argument("--version", action="version", version=metadata.version("rltrain"))
    command.add_arguments(parser)
    arguments = parser.parse_args(words)
    show_messages()
    try:
        if (config := getattr(arguments, "config", None)) and not (Path(config).suffix or Path(config).exists()):
            raise UserError(f"'{config}' is neither a config file nor a command. {did_you_mean(config, COMMANDS)}")
        command.run(arguments)
    except Stopped:
        pass
    except KeyboardInterrupt:
        print("Interrupted. Earlier checkpoints are intact.", file=sys.stderr)
        return 1
    except RltrainError as error:
        if getattr(arguments, "debug", False):
            traceback.print_exc()
        print(f"Error: {error}", file=sys.stderr)
        return 2 if isinstance(error, UserError) else 1
    except OSError as error:
        if error.errno == errno.ENAMETOOLONG:
            print(f"Error: '{str(error.filename)[:60]}...' is too long for a file's name. Shorten it.", file=sys.stderr)
            return 2
        if not (name and _is_closed_pipe(error)):
            raise
    finally:
        _flush_quietly()
    return 0


def _other_commands() -> str:
    lines = (f"  rltrain {name:<10} {command.__doc__}" for name, command in COMMANDS.items())
    return "\n".join(["other commands, each with its own --help:", *lines])


def _is_closed_pipe(error: OSError) -> bool:
    """Whether the output pipe was closed, as by `head`. Windows reports that as an invalid argument."""
    is_invalid_write = sys.platform == "win32" and error.errno == errno.EINVAL and error.filename is None
    return isinstance(error, BrokenPipeError) or (is_invalid_write and not sys.stdout.isatty())


def _flush_quietly() -> None:
    """Flush the output, or discard it if its pipe is closed. Otherwise Python would report an error at exit."""
    for stream in (sys.stdout, sys.stderr):
        try:
            stream.flush()
        except OSError:
            with contextlib.suppress(OSError):
                os.dup2(os.open(os.devnull, os.O_WRONLY), stream.fileno())
