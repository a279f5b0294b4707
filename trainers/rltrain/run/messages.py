"""Sends the package's log to stderr."""

import contextlib
import logging
import sys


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
