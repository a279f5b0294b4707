"""Limits how long updates keep a game waiting, and how far the game may run ahead of them."""

from collections import deque

import numpy as np

from rltrain.algorithms.base.trainer import Trainer
from rltrain.algorithms.hyperparameters import OffPolicySettings

WAIT_PER_FRAME = 0.04  # updates may keep the game waiting for this many seconds in each rendered frame
# When updates exceed the wait budget, at most this many seconds are made up by skipping later updates.
LARGEST_OVERRUN = 0.5
TICKS_PER_ESTIMATE = 256
# The most ticks per rendered frame that can be detected. At Unity's default time scale, a frame has at most 17.
LONGEST_BURST = 25
# A tick must take this many seconds longer than the quick ticks to count as one that rendered a frame.
SHORTEST_RENDER = 0.002


def backlog_of(trainer: Trainer) -> int:
    """Returns how many steps may be collected ahead of the learning, where the two run in parallel."""
    settings = trainer.settings
    return settings.backlog if isinstance(settings, OffPolicySettings) else settings.buffer_size


class WaitBudget:
    """How many more seconds updates may keep the game waiting. Each env step adds its part of `WAIT_PER_FRAME`.

    Unity runs several physics steps back to back, and then renders one frame. An update that overruns the budget is
    paid for by skipping updates in the next ticks.
    """

    def __init__(self) -> None:
        self.seconds = 0.0
        self._ticks_per_frame = 1
        self._durations: deque[float] = deque()

    def add_tick(self, game_seconds: float) -> None:
        """Adds the waiting time allowed for one env step. `game_seconds` is the game's time for it, or 0 if unknown."""
        self._durations.append(game_seconds)
        if len(self._durations) == TICKS_PER_ESTIMATE:
            self._ticks_per_frame = ticks_per_frame(np.array(self._durations))
            self._durations.clear()
        # Limit the overrun, so that one slow update does not cause many later ones to be skipped.
        balance = max(self.seconds, -LARGEST_OVERRUN) + WAIT_PER_FRAME / self._ticks_per_frame
        self.seconds = min(balance, WAIT_PER_FRAME)


def ticks_per_frame(durations: np.ndarray) -> int:
    """Returns the ticks per rendered frame: the period of the slow ticks, found by autocorrelation.

    The result is 1 if slow ticks do not recur, or hardly differ from the others.
    """
    low, high = np.quantile(durations, [0.25, 0.96])
    if high - low < SHORTEST_RENDER:
        return 1
    centered = durations.clip(low, high) - durations.clip(low, high).mean()
    correlations = np.correlate(centered, centered, "full")[len(centered) :][:LONGEST_BURST] / centered.dot(centered)
    is_period = correlations > 0.3 + max(correlations[0], 0)  # the threshold rises with lag 1, to ignore slow drift
    return int(is_period.argmax()) + 1
