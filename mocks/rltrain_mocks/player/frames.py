"""Rendered frames. Unity runs all the ticks that are due back to back, and then renders one frame."""

import random
import time
from collections.abc import Callable

FRAME = "frame"  # begins the log line of a frame: the decisions so far, and the milliseconds since the last frame


class Frames:
    """Sleeps for a frame after every `ticks_per_frame` ticks, and logs it. With `None`, after each tick, unlogged."""

    def __init__(
        self, frame_ms: float, ticks_per_frame: float | None, log: Callable[[str], None], is_uneven: bool = False
    ) -> None:
        self._is_uneven = is_uneven
        self._seconds = frame_ms / 1000
        self._ticks_per_frame = ticks_per_frame
        self._log = log
        self._ticks = self._frames = 0
        self._last_frame: float | None = None

    def after_tick(self, decisions: int) -> None:
        self._ticks += 1
        while self._frames < int(self._ticks / (self._ticks_per_frame or 1)):
            self._frames += 1
            if self._seconds:
                time.sleep(self._seconds * (random.expovariate(1) if self._is_uneven else 1))
            now = time.perf_counter()
            if self._ticks_per_frame and self._last_frame is not None:
                self._log(f"{FRAME} {decisions} {1000 * (now - self._last_frame):.3f}")
            self._last_frame = now


def frame_times(log: str) -> list[tuple[int, float]]:
    """Return the decisions so far and the milliseconds since the last frame, for each frame in a player's log."""
    lines = [line.split() for line in log.split("\n")[:-1] if line.startswith(f"{FRAME} ")]
    return [(int(decisions), float(milliseconds)) for _, decisions, milliseconds in lines]
