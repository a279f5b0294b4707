"""Workers as processes on this machine. On a thread, playing and learning would take turns at the GIL.

This file is also their program. Unlike with `multiprocessing`, the user's script is not run again.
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
    """The `Host` of local workers."""

    device: str | None = None

    def start(self, setup: bytes) -> "_Process":
        return _Process(setup)

    def close(self) -> None:
        pass


class _Process:
    """The `Connection` to one of them, over its standard input and output."""

    place = ""

    def __init__(self, setup: bytes) -> None:
        command = [sys.executable, "-P", "-m", __name__]
        self._process = watchdog.popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE)
        self._courier = ThreadPoolExecutor(1)
        self._courier.submit(self._send, (sys.path, setup))

    def exchange(self, broadcast: bytes) -> Future[bytes]:
        self._courier.submit(self._send, broadcast)  # if that fails, so does the read
        assert self._process.stdout
        return self._courier.submit(pickle.load, self._process.stdout)

    def explain(self, error: BaseException) -> str:
        with contextlib.suppress(subprocess.TimeoutExpired):
            self._process.wait(1)
        return f"died with exit code {self._process.returncode}"

    def close(self, politely: bool) -> None:
        if self._process.poll() is None:
            self._courier.submit(self._send, None)
            watchdog.end(self._process, QUIT_SECONDS if politely else 0)
        self._courier.shutdown()
        with contextlib.suppress(OSError), self._process:  # this closes its pipes
            pass

    def _send(self, message: object) -> None:
        assert self._process.stdin
        pickle.dump(message, self._process.stdin)
        self._process.stdin.flush()


def _serve() -> None:
    gc.freeze()  # torch's objects live for ever, and need no search at each collection and at exit
    watchdog.leave_interrupts_to_the_trainer()
    requests = os.fdopen(os.dup(0), "rb")
    answers = os.fdopen(os.dup(1), "wb")
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)  # an environment must neither read nor print into the exchange
    os.dup2(2, 1)
    sys.stdout = sys.stderr  # its own has a pipe's encoding, which on Windows lacks most letters
    sys.path[:], setup = pickle.load(requests)
    with contextlib.closing(Worker(setup)) as worker, contextlib.suppress(EOFError, BrokenPipeError):
        while (broadcast := pickle.load(requests)) is not None:
            pickle.dump(worker.exchange(broadcast), answers)
            answers.flush()


if __name__ == "__main__":
    _serve()
