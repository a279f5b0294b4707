"""What the user is told: errors without a traceback, which name a cause and a cure, and the log."""

import contextlib
import difflib
import importlib.util
import logging
import sys
from collections.abc import Iterable


class RltrainError(Exception):
    """Something went wrong outside the program. Exit code 1."""


class UserError(RltrainError):
    """A config, flag or file is wrong. Exit code 2."""


class EnvError(RltrainError):
    """An environment crashed, hung or sent something that cannot be used."""


def did_you_mean(word: str, choices: Iterable[str]) -> str:
    """A sentence that offers the nearest choice, or all of them when none is near."""
    by_lowercase = {choice.lower(): choice for choice in choices}
    if nearest := difflib.get_close_matches(word.lower(), by_lowercase, n=1, cutoff=0.65):
        return f"Did you mean '{by_lowercase[nearest[0]]}'?"
    return f"The choices are: {', '.join(sorted(by_lowercase.values())) or 'none'}."


def how_to_install(extra: str) -> str:
    """A sentence with the command that adds one of rltrain's extras to the running Python."""
    python = f'"{sys.executable}"' if " " in sys.executable else sys.executable
    has_pip = importlib.util.find_spec("pip")  # an environment that uv has made lacks it
    command = f"{python} -m pip install" if has_pip else f"uv pip install --python {python}"
    return f"Install rltrain's '{extra}' extra with: {command} \"rltrain[{extra}]\""


def score_text(value: float, beside: float | None = None) -> str:
    """Three decimals, or three significant digits below 0.01. A spread goes by the mean that it stands `beside`."""
    size = max(abs(value), abs(beside or 0))
    return f"{value:z.3g}" if 0 < size < 0.01 else f"{value:z.3f}"


def first_line(error: BaseException) -> str:
    """Of a library's error, whose text may run to pages."""
    return str(error).strip().partition("\n")[0][:300]


class _ToStderr(logging.Handler):
    """Looks `sys.stderr` up each time, as the progress bar swaps it to keep messages above itself."""

    def emit(self, record: logging.LogRecord) -> None:
        prefix = "Warning: " if record.levelno >= logging.WARNING else ""
        with contextlib.suppress(OSError):
            print(prefix + self.format(record), file=sys.stderr, flush=True)


def show_messages(debug: bool = False) -> None:
    """A program that has set up logging for itself keeps its own handlers."""
    logger = logging.getLogger("rltrain")
    logger.setLevel(logging.DEBUG if debug else logging.INFO)
    if not logger.hasHandlers():
        logger.addHandler(_ToStderr())
        logger.propagate = False  # libraries may give the root logger a handler later on
