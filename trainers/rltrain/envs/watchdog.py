"""Starts and ends child processes, and makes sure that none outlives the run, even after `kill -9`.

This file also runs as the watchdog process. The watchdog reads process ids from a pipe, and kills those processes when
the pipe closes. The operating system closes it however the trainer ends.
"""

import contextlib
import functools
import signal
import subprocess
import sys
from typing import Any

import psutil

# _OWN_GROUP keeps a terminal's Ctrl-C away from a child, so that the trainer can save first.
if sys.platform == "win32":
    _OWN_GROUP: dict[str, Any] = {"creationflags": subprocess.CREATE_NEW_PROCESS_GROUP}
    # Closing a console ends all its processes, so the watchdog gets a hidden console of its own.
    _OWN_TERMINAL: dict[str, Any] = {"creationflags": subprocess.CREATE_NEW_PROCESS_GROUP | subprocess.CREATE_NO_WINDOW}
else:
    _OWN_GROUP: dict[str, Any] = {"start_new_session": True}
    _OWN_TERMINAL = _OWN_GROUP


@functools.cache
def start() -> subprocess.Popen[str]:
    quiet = subprocess.DEVNULL
    command = [sys.executable, "-P", __file__]
    return subprocess.Popen(command, stdin=subprocess.PIPE, stdout=quiet, stderr=quiet, text=True, **_OWN_TERMINAL)


def guard(pid: int | None) -> None:
    """Have the watchdog kill the process `pid` when this process ends. Call `start` before creating that process."""
    with contextlib.suppress(OSError):
        print(pid, file=start().stdin, flush=True)


def popen(command: list[str], **streams: Any) -> subprocess.Popen[bytes]:
    """Start a program in its own process group, and have the watchdog kill it when this process ends."""
    start()
    process = subprocess.Popen(command, **streams, **_OWN_GROUP)
    guard(process.pid)
    return process


def end(process: subprocess.Popen[bytes], grace_seconds: float) -> None:
    """Wait for a program to quit, and kill it with its descendants after `grace_seconds`."""
    try:
        process.wait(grace_seconds)
    except subprocess.TimeoutExpired:
        kill_tree(process.pid)
        process.wait()


def leave_interrupts_to_the_trainer() -> None:
    """Ignore Ctrl-C and Ctrl-Break in a worker. The trainer closes its workers once it has saved."""
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    if sys.platform == "win32":
        signal.signal(signal.SIGBREAK, signal.SIG_IGN)


def kill_tree(process: psutil.Process | int) -> None:
    """Kill a process and its descendants, since a build is often started by a script."""
    with contextlib.suppress(psutil.Error):
        root = psutil.Process(process) if isinstance(process, int) else process
        for member in [root, *root.children(recursive=True)]:
            with contextlib.suppress(psutil.Error):
                member.kill()


if __name__ == "__main__":
    # A `psutil.Process` remembers its start time, so a later process that reuses the id is not killed.
    guarded = []
    for line in sys.stdin:
        with contextlib.suppress(psutil.Error):
            guarded.append(psutil.Process(int(line)))
    for each in guarded:
        kill_tree(each)
