"""How far an evaluation or a recording has come, for another thread to show or to cancel."""

from collections.abc import Callable, Iterator
from typing import Any

import attrs

from rltrain.errors import RltrainError
from rltrain.play.playback import Playback
from rltrain.play.rollout import Rollout


class Cancelled(RltrainError):
    """The user has given up on an evaluation or a recording. Training goes on."""


@attrs.define(eq=False)
class Activity:
    """An evaluation of so many `episodes` or, without them, a recording of one `behavior`."""

    episodes: int | None = None
    behavior: str | None = None
    ticks: int = 0
    episodes_done: int = 0  # by the behavior that has fewest
    is_cancelled: bool = False

    @property
    def status(self) -> str:
        return "evaluating" if self.episodes else "recording"

    def __str__(self) -> str:
        subject = "Evaluating" if self.episodes else f"Recording {self.behavior}"
        if not self.ticks:
            return f"{subject}: starting its environment."
        episodes = f"{self.episodes_done} of {self.episodes} episodes, " if self.episodes else ""
        return f"{subject}: {episodes}{self.ticks:,} steps played."

    def note_tick(self, ticks: int = 1) -> None:
        if self.is_cancelled:
            raise Cancelled(f"The {'evaluation' if self.episodes else 'recording'} was cancelled.")
        self.ticks += ticks

    def note_progress(self, share: float) -> None:
        self.episodes_done = round(share * (self.episodes or 0))


class WatchedPlayback(Playback):
    """Tells `activity` of each tick, and raises `Stopped` once `must_stop` returns true."""

    def __init__(self, activity: Activity, must_stop: Callable[[], bool], *arguments: Any) -> None:
        super().__init__(*arguments)
        self._activity = activity
        self._must_stop = must_stop

    def _is_stopped(self) -> bool:
        return self._must_stop()

    def ticks(self, with_frames: bool = False) -> Iterator[Rollout]:
        for rollout in super().ticks(with_frames):
            self._activity.note_tick(max(len(rollout.blocks) // len(self.policies), 1))
            yield rollout
