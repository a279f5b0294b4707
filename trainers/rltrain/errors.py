"""What the user is told: errors without a traceback, which name a cause and a cure, and the log."""

import contextlib
import difflib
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
