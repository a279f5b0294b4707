"""Turns Ctrl-C and a request to terminate into a flag, so that the run can save first."""

import contextlib
import signal
import sys
import threading
import traceback
from collections.abc import Iterator
from types import FrameType

from rltrain.envs.base import Stopped
from rltrain.envs.pool import EnvPool

HUNG_SECONDS = 3  # how long after a signal an environment in this process may take to finish its step

_SIGNALS = [getattr(signal, name) for name in ("SIGINT", "SIGTERM", "SIGHUP", "SIGBREAK") if hasattr(signal, name)]
_ENV_CALLS = {method.__code__ for method in (EnvPool.reset, EnvPool.send, EnvPool.receive)}


@contextlib.contextmanager
def stop_on_signals(stop: threading.Event) -> Iterator[None]:
    """The first signal sets `stop`, and soon breaks into an env that hangs. A second Ctrl-C leaves at once."""
    has_ended = threading.Event()
    reminder = threading.Thread(target=_remind, args=(has_ended,), daemon=True)
    is_first = threading.Lock()

    def handle(number: int, frame: FrameType | None) -> None:
        if is_first.acquire(blocking=False):  # a second signal may come before this returns
            stop.set()
            reminder.start()
        elif number == signal.SIGINT:
            raise KeyboardInterrupt
        elif _is_in_an_env(frame):
            raise Stopped

    previous = {}
    if threading.current_thread() is threading.main_thread():
        # Under nohup, a hang-up is meant to be ignored.
        wanted = [each for each in _SIGNALS if each.name != "SIGHUP" or signal.getsignal(each) != signal.SIG_IGN]
        previous = {each: signal.signal(each, handle) for each in wanted}
    try:
        yield
    finally:
        has_ended.set()
        if reminder.ident:
            reminder.join()
        for number, handler in previous.items():
            signal.signal(number, handler)


def _is_in_an_env(frame: FrameType | None) -> bool:
    return any(each.f_code in _ENV_CALLS for each, _ in traceback.walk_stack(frame))


def _remind(has_ended: threading.Event) -> None:
    """Only a signal that is aimed at the main thread wakes it from a blocking call."""
    main = threading.main_thread().ident or 0
    while not has_ended.wait(HUNG_SECONDS):
        if not _is_in_an_env(sys._current_frames().get(main)):
            continue  # elsewhere the signal could kill, as while Ray shuts down
        if hasattr(signal, "pthread_kill"):
            signal.pthread_kill(main, signal.SIGTERM)
        else:
            signal.raise_signal(signal.SIGTERM)
