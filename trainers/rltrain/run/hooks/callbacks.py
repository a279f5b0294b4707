"""Calls the callbacks that a Python program has passed to `rltrain.train`."""

import copy
import logging
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from rltrain.envs.base import Stopped
from rltrain.play.episodes import FinishedEpisodes
from rltrain.play.messages import Block, Rollout
from rltrain.report.stats import Callback, Summary
from rltrain.run.behavior import Behavior
from rltrain.run.hook import Hook
from rltrain.store import checkpoint

log = logging.getLogger(__name__)


class Callbacks(Hook):
    """Calls the user's callbacks. An exception in one is raised when the run ends, so it never interrupts a save."""

    def __init__(self, callbacks: Sequence[Callback]) -> None:
        self._callbacks = list(callbacks)
        self._is_asked_to_stop = False
        self._failure: BaseException | None = None

    def on_steps(self, behavior: Behavior, block: Block, episodes: FinishedEpisodes | None) -> None:
        if episodes:
            for reward, length in zip(episodes.total.tolist(), episodes.length.tolist(), strict=True):
                self._call("on_episode", behavior.name, behavior.steps, reward, int(length))

    def on_summary(self, behavior: str, summary: Summary) -> None:
        self._call("on_summary", behavior, copy.deepcopy(summary))  # a copy, as other listeners use it too

    def on_saved(self, behavior: str, step: int, path: Path) -> None:
        self._call("on_best" if path.name == checkpoint.BEST else "on_checkpoint", behavior, step, path)

    def after_rollout(self, rollout: Rollout) -> None:
        if self._is_asked_to_stop or self._failure:
            raise Stopped

    def finish(self) -> None:
        if self._failure:
            self._failure.add_note("A callback raised this. The run is saved, and resume=True continues it.")
            raise self._failure

    def _call(self, event: str, *arguments: Any) -> None:
        for callback in tuple(self._callbacks):
            try:
                getattr(callback, event)(*arguments)
            except Stopped:
                self._is_asked_to_stop = True
            except (Exception, SystemExit) as error:
                log.warning("%s.%s raised %r. The run saves and ends.", type(callback).__name__, event, error)
                self._callbacks = [each for each in self._callbacks if each is not callback]
                self._failure = self._failure or error
