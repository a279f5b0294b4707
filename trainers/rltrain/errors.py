"""The errors that are shown without a traceback, helpers for their messages, and the setup of logging."""

import contextlib
import difflib
import importlib.util
import logging
import sys
from collections.abc import Iterable


class RltrainError(Exception):
    """A failure that is not a bug in rltrain, such as a full disk. The command exits with code 1."""


class UserError(RltrainError):
    """A config, flag or file is wrong. The command exits with code 2."""


class EnvError(RltrainError):
    """An environment crashed, hung or sent something that cannot be used."""


class ExportError(RltrainError):
    """The policy cannot be written as an ONNX model that Unity can import."""


def did_you_mean(word: str, choices: Iterable[str]) -> str:
    """Return a sentence that suggests the closest choice, or lists all choices if none is close."""
    by_lowercase = {choice.lower(): choice for choice in choices}
    if nearest := difflib.get_close_matches(word.lower(), by_lowercase, n=1, cutoff=0.65):
        return f"Did you mean '{by_lowercase[nearest[0]]}'?"
    return f"The choices are: {', '.join(sorted(by_lowercase.values())) or 'none'}."


def how_to_install(extra: str) -> str:
    """Return a sentence with the command that installs one of rltrain's extras into the running Python."""
    python = f'"{sys.executable}"' if " " in sys.executable else sys.executable
    has_pip = importlib.util.find_spec("pip")  # uv's environments have no pip
    command = f"{python} -m pip install" if has_pip else f"uv pip install --python {python}"
    return f"Install rltrain's '{extra}' extra with: {command} \"rltrain[{extra}]\""


def score_text(value: float, beside: float | None = None) -> str:
    """Format a score with three decimals, or with three significant digits if it is below 0.01.

    For a standard deviation, pass the mean as `beside`, so that both get the same format.
    """
    size = max(abs(value), abs(beside or 0))
    return f"{value:z.3g}" if 0 < size < 0.01 else f"{value:z.3f}"


def first_line(error: BaseException) -> str:
    """Return the first line of an error's text. A library's error may run to pages."""
    return str(error).strip().partition("\n")[0][:300]


class _ToStderr(logging.Handler):
    """Logs to the current `sys.stderr`, which the progress bar replaces to keep messages above itself."""

    def emit(self, record: logging.LogRecord) -> None:
        prefix = "Warning: " if record.levelno >= logging.WARNING else ""
        with contextlib.suppress(OSError):
            print(prefix + self.format(record), file=sys.stderr, flush=True)


def show_messages(debug: bool = False) -> None:
    """Send rltrain's log to stderr, unless the calling program has set up logging itself."""
    logger = logging.getLogger("rltrain")
    logger.setLevel(logging.DEBUG if debug else logging.INFO)
    if not logger.hasHandlers():
        logger.addHandler(_ToStderr())
        logger.propagate = False  # libraries may give the root logger a handler later on
