"""The hook that publishes snapshots of the run to the dashboard's `Board`."""

from __future__ import annotations

import logging
import threading
import time
from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import attrs
import numpy as np

from rltrain.config.settings import Config
from rltrain.dashboard.board import Board
from rltrain.dashboard.charts import decision, picture
from rltrain.dashboard.controls import Controls
from rltrain.play.evaluation import Score
from rltrain.play.messages import Block, Rollout, Task
from rltrain.run.behavior import Behavior
from rltrain.run.hook import Hook
from rltrain.run.hooks.evaluations import Evaluations
from rltrain.run.hooks.report import Report
from rltrain.run.hooks.saving import Saving

SNAPSHOT_SECONDS = 0.5
POLL_SECONDS = 0.25  # how often the agent panel is updated and the buttons are checked
VIEWER_SECONDS = 3  # a page that has sent no request for this long counts as closed


class Dashboard(Hook):
    """A hook that shows `Report`'s state on the live page. Leaving its `with` block shows how the run ended."""

    def __init__(
        self, config: Config, report: Report, saving: Saving, evaluations: Evaluations, stop: threading.Event
    ) -> None:
        self.board = Board(config.checkpoint_settings.run_id, evaluations, stop)
        self._controls = Controls(self.board, saving, evaluations, stop)
        self._report = report
        self._behaviors = report.behaviors
        self._live: dict[str, dict[str, Any]] = defaultdict(dict)
        self._blocks: dict[str, Block] = {}
        self._rendering: np.ndarray | None = None
        self._frames_wanted = 0
        self._next_poll = self._next_snapshot = 0.0
        evaluations.score_listeners.append(self._on_score)
        evaluations.listeners.append(self._take_snapshot)

    def __enter__(self) -> Dashboard:
        logging.getLogger("rltrain").addHandler(self.board.warnings)
        self._publish()
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        logging.getLogger("rltrain").removeHandler(self.board.warnings)
        self._publish()
        self.board.outcome = self._report.outcome(error)
        self.board.has_ended.set()

    def on_new_behaviors(self, behaviors: Sequence[Behavior]) -> None:
        self.board.last_step_time = time.monotonic()
        self._publish()
        self.board.status = "training"

    def next_task(self, task: Task) -> Task:
        return task if task.frames == self._frames_wanted else attrs.evolve(task, frames=self._frames_wanted)

    def after_rollout(self, rollout: Rollout) -> None:
        now = time.monotonic()
        if rollout.blocks:
            self.board.last_step_time = now
            self.board.status = "training"
        elif rollout.is_waiting:
            self.board.status = "waiting"
        if is_watched := now - self.board.last_visit < VIEWER_SECONDS:
            self._blocks |= {block.behavior: block for block in rollout.blocks if block.decisions}
            self._rendering = self._rendering if rollout.frame is None else rollout.frame
        if now < self._next_poll or not self._behaviors:
            return
        self._next_poll = now + POLL_SECONDS
        if is_watched:
            self._frames_wanted += 1
            self._update_agent_panels()
        has_commands = self.board.jobs or self.board.wants_pause
        if now >= self._next_snapshot or has_commands:
            self._take_snapshot()
        elif is_watched:
            self._publish()
        if has_commands:
            self._controls.run_commands(self._behaviors)
            self.board.last_step_time = time.monotonic()

    def finish(self) -> None:
        self._take_snapshot()
        self.board.status = "stopping"

    def _on_score(self, name: str, step: int, score: Score) -> None:
        self.board.last_step_time = time.monotonic()
        self._publish()

    def _take_snapshot(self) -> None:
        """Add a point to each curve, and publish the result."""
        self._next_snapshot = time.monotonic() + SNAPSHOT_SECONDS
        for behavior in self._behaviors:
            self._report.add_points(behavior.name)
        self._publish()

    def _update_agent_panels(self) -> None:
        for place, behavior in enumerate(self._behaviors):
            if block := self._blocks.get(behavior.name):
                if png := picture(self._rendering, block):
                    self.board.frames[place] = png
                self._live[behavior.name] = {"has_frame": bool(png), **decision(behavior.trainer, block)}

    def _publish(self) -> None:
        snapshot = self._report.snapshot()
        for behavior in snapshot["behaviors"]:
            behavior |= self._live[behavior["name"]]
        self.board.snapshot = snapshot
