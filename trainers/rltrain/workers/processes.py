"""Runs workers as local processes, so that playing and learning do not compete for the GIL.

This file is also the workers' main program. `multiprocessing` is not used, as it would run the user's script again.
"""

import contextlib
import gc
import os
import pickle
import subprocess
import sys
from concurrent.futures import Future, ThreadPoolExecutor

from rltrain.envs import watchdog
from rltrain.workers.worker import Worker

QUIT_SECONDS = 25


class ThisMachine:
    """Starts workers as processes on this machine."""

    device: str | None = None

    def start(self, setup: bytes) -> "_Process":
        return _Process(setup)

    def close(self) -> None:
        pass


class _Process:
    """The `Connection` to a local worker, over its standard input and output."""

    place = ""

    def __init__(self, setup: bytes) -> None:
        command = [sys.executable, "-P", "-m", __name__]
        self._process = watchdog.popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE)
        self._io_thread = ThreadPoolExecutor(1)
        self._io_thread.submit(self._send, (sys.path, setup))

    def exchange(self, broadcast: bytes) -> Future[bytes]:
        self._io_thread.submit(self._send, broadcast)  # if the send fails, the read below fails too
        assert self._process.stdout
        return self._io_thread.submit(pickle.load, self._process.stdout)

    def explain(self, error: BaseException) -> str:
        with contextlib.suppress(subprocess.TimeoutExpired):
            self._process.wait(1)
        return f"died with exit code {self._process.returncode}"

    def close(self, politely: bool) -> None:
        if self._process.poll() is None:
            self._io_thread.submit(self._send, None)
            watchdog.end(self._process, QUIT_SECONDS if politely else 0)
        self._io_thread.shutdown()
        with contextlib.suppress(OSError), self._process:  # this closes its pipes
            pass

    def _send(self, message: object) -> None:
        assert self._process.stdin
        pickle.dump(message, self._process.stdin)
        self._process.stdin.flush()


def _serve() -> None:
    gc.freeze()  # torch's objects are never freed, so the garbage collector can skip them
    watchdog.leave_interrupts_to_the_trainer()
    requests = os.fdopen(os.dup(0), "rb")
    answers = os.fdopen(os.dup(1), "wb")
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)  # keep the env's own input and output out of the pipes
    os.dup2(2, 1)
    sys.stdout = sys.stderr  # on Windows, the encoding of a piped stdout lacks most characters
    sys.path[:], setup = pickle.load(requests)
    with contextlib.closing(Worker(setup)) as worker, contextlib.suppress(EOFError, BrokenPipeError):
        while (broadcast := pickle.load(requests)) is not None:
            pickle.dump(worker.exchange(broadcast), answers)
            answers.flush()


if __name__ == "__main__":
    _serve()
