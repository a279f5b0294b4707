"""Where a behavior stands: its reward and its pace of late, and when it will end."""

from collections import deque
from typing import NamedTuple

from rltrain.report.display import Standing
from rltrain.run.behavior import Behavior

# The pace is taken since the last mark but one. Marks lie as far apart as the run is old, within these seconds.
SHORTEST_SPAN = 1
LONGEST_SPAN = 600


class _Mark(NamedTuple):
    """The step count at a moment of training time."""

    seconds: float
    steps: int


class Gauge:
    """The terminal and the dashboard both read it, so they agree."""

    def __init__(self, behavior: Behavior) -> None:
        self._behavior = behavior
        self._clock = behavior.scores.clock
        self._marks = deque([_Mark(self._clock.seconds, behavior.steps)], maxlen=2)
        self._episode_ends = deque[int](maxlen=behavior.config.score_episodes)  # in steps

    def note_episodes(self, count: int) -> None:
        self._episode_ends.extend([self._behavior.steps] * count)

    def tick(self) -> None:
        last = self._marks[-1].seconds
        if self._clock.seconds - last >= min(max(last, SHORTEST_SPAN), LONGEST_SPAN):
            self._marks.append(_Mark(self._clock.seconds, self._behavior.steps))

    def read(self) -> Standing:
        behavior = self._behavior
        mark = self._marks[0]
        pace = (behavior.steps - mark.steps) / max(self._clock.seconds - mark.seconds, 1e-3)
        rules = behavior.config.stop
        may_end_sooner = not behavior.is_finished and (rules.reward is not None or rules.steps_without_improvement)
        return Standing(behavior.steps, self._reward(), pace, self._seconds_left(pace), bool(may_end_sooner))

    def _reward(self) -> float | None:
        """Of the last `summary_freq` steps, as in a summary. A fixed number of long episodes would span the run."""
        ends = self._episode_ends
        count = sum(ends[-1] - end < self._behavior.config.summary_freq for end in ends)
        return self._behavior.scores.mean_of_last(count)

    def _seconds_left(self, pace: float) -> float | None:
        if self._behavior.is_finished:
            return 0
        config = self._behavior.config
        limits = []
        if pace:
            limits.append((config.max_steps - self._behavior.steps) / pace)
        if config.stop.minutes is not None:
            limits.append(max(60 * config.stop.minutes - self._clock.seconds, 0))
        return min(limits, default=None)
