"""Ends the processes that a run started, even after `kill -9`.

This file also runs as a process of its own. It reads process ids from a pipe, and kills those
processes when the pipe closes, which the operating system sees to however the trainer ends.
"""

import contextlib
import functools
import os
import subprocess
import sys
from typing import Any

import psutil

# Keeps a terminal's Ctrl-C away from a child, so that the trainer can save first.
OWN_GROUP: dict[str, Any] = (
    {"creationflags": getattr(subprocess, "CREATE_NEW_PROCESS_GROUP", 0)}
    if os.name == "nt"
    else {"start_new_session": True}
)


@functools.cache
def start() -> subprocess.Popen[str]:
    quiet = subprocess.DEVNULL
    command = [sys.executable, "-P", __file__]
    return subprocess.Popen(command, stdin=subprocess.PIPE, stdout=quiet, stderr=quiet, text=True, **OWN_GROUP)


def guard(pid: int | None) -> None:
    """Have a process that this one started killed when this one ends."""
    with contextlib.suppress(OSError):
        print(pid, file=start().stdin, flush=True)


def kill_tree(process: psutil.Process | int) -> None:
    """Kill a process and its descendants, since a build is often started by a script."""
    with contextlib.suppress(psutil.Error):
        root = psutil.Process(process) if isinstance(process, int) else process
        for member in [root, *root.children(recursive=True)]:
            with contextlib.suppress(psutil.Error):
                member.kill()


if __name__ == "__main__":
    guarded = []  # psutil notes each start time, so an id that is reused later is safe
    for line in sys.stdin:
        with contextlib.suppress(psutil.Error):
            guarded.append(psutil.Process(int(line)))
    for each in guarded:
        kill_tree(each)
