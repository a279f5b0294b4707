"""Turns Ctrl-C, a request to terminate and a closing terminal into a flag, so that the run can save first."""

import contextlib
import ctypes
import signal
import sys
import threading
import traceback
from collections.abc import Callable, Iterator
from types import FrameType

from rltrain.envs.base import Stopped
from rltrain.envs.pool import EnvPool

HUNG_SECONDS = 3  # how long after a signal an environment in this process may take to finish its step

_CTRL_C_EVENT = 0
_CTRL_BREAK_EVENT = 1  # console events above this number mean that the console is closing
_SIGNALS = [getattr(signal, name) for name in ("SIGINT", "SIGTERM", "SIGHUP") if hasattr(signal, name)]
_ENV_CALLS = {method.__code__ for method in (EnvPool.reset, EnvPool.send, EnvPool.receive)}


@contextlib.contextmanager
def stop_on_signals(stop: threading.Event) -> Iterator[None]:
    """Set `stop` at the first signal. A second Ctrl-C raises `KeyboardInterrupt` at once.

    If an environment's call is still blocking `HUNG_SECONDS` after the first signal, `Stopped` is raised inside it.
    """
    has_ended = threading.Event()
    is_own_signal = threading.Event()
    watchdog = threading.Thread(target=_interrupt_hung_env, args=(is_own_signal, has_ended), daemon=True)
    is_first = threading.Lock()

    def ask_to_stop() -> bool:
        """Returns whether this is the first request."""
        if is_new := is_first.acquire(blocking=False):  # a second signal may come before this returns
            stop.set()
            watchdog.start()
        return is_new

    def handle(number: int, frame: FrameType | None) -> None:
        if ask_to_stop():
            return
        if number == signal.SIGINT and not is_own_signal.is_set():
            raise KeyboardInterrupt
        is_own_signal.clear()
        if _is_in_an_env(frame):
            raise Stopped

    with contextlib.ExitStack() as stack:
        if threading.current_thread() is threading.main_thread():
            for each in _SIGNALS:
                if each.name != "SIGHUP" or signal.getsignal(each) != signal.SIG_IGN:  # nohup ignores SIGHUP
                    stack.callback(signal.signal, each, signal.signal(each, handle))
            stack.enter_context(_handling_console_events(ask_to_stop, has_ended))
        try:
            yield
        finally:
            has_ended.set()
            if watchdog.is_alive():
                watchdog.join()


@contextlib.contextmanager
def _handling_console_events(ask_to_stop: Callable[[], object], has_ended: threading.Event) -> Iterator[None]:
    """Handle Windows' console events.

    When the console closes, Windows ends the process as soon as the handler returns, or after five seconds. So the
    handler waits until the run has saved.
    """
    if sys.platform == "win32":

        @ctypes.WINFUNCTYPE(ctypes.c_int, ctypes.c_uint)
        def handle(event: int) -> bool:
            if event == _CTRL_C_EVENT:  # Python receives Ctrl-C as SIGINT
                return False
            ask_to_stop()  # handled here, as Python's SIGBREAK handler would wait for any blocking call
            return event == _CTRL_BREAK_EVENT or has_ended.wait()

        ctypes.windll.kernel32.SetConsoleCtrlHandler(handle, True)
        try:
            yield
        finally:
            ctypes.windll.kernel32.SetConsoleCtrlHandler(handle, False)
    else:
        yield


def _is_in_an_env(frame: FrameType | None) -> bool:
    return any(each.f_code in _ENV_CALLS for each, _ in traceback.walk_stack(frame))


def _interrupt_hung_env(is_own_signal: threading.Event, has_ended: threading.Event) -> None:
    """Signal the main thread again while it is blocked in an environment's call.

    A blocking call wakes only for a signal that is sent to the main thread, and on Windows only for SIGINT.
    """
    main = threading.main_thread().ident or 0
    while not has_ended.wait(HUNG_SECONDS):
        if not _is_in_an_env(sys._current_frames().get(main)):
            continue  # the main thread is elsewhere, such as in Ray's shutdown, where a signal could kill it
        if sys.platform == "win32":
            is_own_signal.set()
            signal.raise_signal(signal.SIGINT)
        else:
            signal.pthread_kill(main, signal.SIGTERM)
