"""Turns Ctrl-C and a request to terminate into a flag, so that the run can save first."""

import contextlib
import signal
import threading
from collections.abc import Iterator

_SIGNALS = [getattr(signal, name) for name in ("SIGINT", "SIGTERM", "SIGHUP", "SIGBREAK") if hasattr(signal, name)]


@contextlib.contextmanager
def stop_on_signals(stop: threading.Event) -> Iterator[None]:
    """The first signal sets `stop`. A second Ctrl-C raises `KeyboardInterrupt`."""
    interrupted = False

    def handle(number: int, _: object) -> None:
        nonlocal interrupted
        if interrupted and number == signal.SIGINT:
            raise KeyboardInterrupt
        interrupted = True
        stop.set()

    previous = {}
    if threading.current_thread() is threading.main_thread():
        # Under nohup, a hang-up is meant to be ignored.
        wanted = [each for each in _SIGNALS if each.name != "SIGHUP" or signal.getsignal(each) != signal.SIG_IGN]
        previous = {each: signal.signal(each, handle) for each in wanted}
    try:
        yield
    finally:
        for number, handler in previous.items():
            signal.signal(number, handler)
