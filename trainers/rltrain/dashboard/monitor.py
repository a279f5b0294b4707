"""The hook that publishes snapshots of the run to the dashboard's `Board`."""

from __future__ import annotations

import logging
import math
import threading
import time
from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import attrs
import numpy as np

from rltrain.config.settings import Config
from rltrain.dashboard.board import Board
from rltrain.dashboard.charts import LOSSES, Curves, decision, picture
from rltrain.dashboard.controls import Controls, final_outcome
from rltrain.play.evaluation import Score
from rltrain.play.messages import Block, Rollout, Task
from rltrain.run.behavior import Behavior
from rltrain.run.hook import Hook
from rltrain.run.hooks.curriculum import Curriculum
from rltrain.run.hooks.diagnostics import Diagnostics
from rltrain.run.hooks.evaluations import Evaluations
from rltrain.run.hooks.saving import Saving
from rltrain.run.hooks.self_play import SelfPlay
from rltrain.run.hooks.summaries import Summaries
from rltrain.store.folder import RunFolder

SNAPSHOT_SECONDS = 0.5
POLL_SECONDS = 0.25  # how often the agent panel is updated and the buttons are checked
VIEWER_SECONDS = 3  # a page that has sent no request for this long counts as closed


class Dashboard(Hook):
    """A hook that shows the other hooks' state on the page. Leaving its `with` block shows how the run ended."""

    def __init__(
        self,
        config: Config,
        curriculum: Curriculum,
        self_play: SelfPlay,
        summaries: Summaries,
        saving: Saving,
        diagnostics: Diagnostics,
        evaluations: Evaluations,
        stop: threading.Event,
    ) -> None:
        self.board = Board(config.checkpoint_settings.run_id, evaluations, stop)
        self._controls = Controls(self.board, saving, evaluations, stop)
        self._folder = RunFolder(config.checkpoint_settings.run_dir)
        self._saving = saving
        self._curriculum = curriculum
        self._self_play = self_play
        self._standing_of = summaries.standing
        self._diagnostics = diagnostics
        self._behaviors: list[Behavior] = []
        self._curves: dict[str, Curves] = defaultdict(Curves)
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
        self.board.outcome = final_outcome(error, self._behaviors, self._folder, self._saving)
        self.board.is_finished = bool(self._behaviors) and all(each.is_finished for each in self._behaviors)
        self.board.has_ended.set()

    def on_new_behaviors(self, behaviors: Sequence[Behavior]) -> None:
        self._behaviors += behaviors
        for behavior in behaviors:
            if behavior.resumed:
                stored = behavior.resumed.run.get("curves", {})
                self._curves[behavior.name].add_history(self._folder.of(behavior.name), behavior.steps, stored)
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

    def state_dict(self, behavior: Behavior) -> dict[str, Any]:
        return {"curves": dict(self._curves[behavior.name].points)}

    def _on_score(self, name: str, step: int, score: Score) -> None:
        self._curves[name].add("Evaluation", step, score.mean)
        self.board.last_step_time = time.monotonic()
        self._publish()

    def _take_snapshot(self) -> None:
        """Add a point to each curve, and publish the result."""
        self._next_snapshot = time.monotonic() + SNAPSHOT_SECONDS
        for behavior in self._behaviors:
            values: dict[str, float | None] = {
                tag: value for tag, value in behavior.latest_stats.items() if tag.startswith(LOSSES)
            }
            values["Reward"] = self._standing_of(behavior).reward
            if pool := self._self_play.pools.get(behavior.name):
                values["ELO"] = pool.elo
            for name, value in values.items():
                self._curves[behavior.name].add(name, behavior.steps, value)
        self._publish()

    def _update_agent_panels(self) -> None:
        for place, behavior in enumerate(self._behaviors):
            if block := self._blocks.get(behavior.name):
                if png := picture(self._rendering, block):
                    self.board.frames[place] = png
                self._live[behavior.name] = {"has_frame": bool(png), **decision(behavior.trainer, block)}

    def _publish(self) -> None:
        self.board.snapshot = {
            "lessons": self._curriculum.overview(),
            "findings": [attrs.asdict(finding) for finding in self._diagnostics.findings],
            "behaviors": [self._describe(behavior) for behavior in self._behaviors],
        }

    def _describe(self, behavior: Behavior) -> dict[str, Any]:
        scores = behavior.scores
        standing = self._standing_of(behavior)
        model = self._saving.saver_of(behavior).shipped
        return {
            "name": behavior.name,
            "trainer": behavior.config.trainer_type,
            "steps": behavior.steps,
            "max_steps": behavior.config.max_steps,
            "pace": standing.pace,
            "turn": standing.turn,
            "seconds_left": standing.seconds_left,
            "may_end_sooner": standing.may_end_sooner,
            "end": self._end_of(behavior),
            "best": scores.best if math.isfinite(scores.best) else None,
            "model": model and {"step": model.step, "score": model.result and model.result.score},
            "curves": dict(self._curves[behavior.name].points),
            "lesson_starts": list(self._curriculum.starts[behavior.name]),
            **self._live[behavior.name],
        }

    def _end_of(self, behavior: Behavior) -> str:
        if behavior.is_finished:
            return f"Finished, as {behavior.scores.stopped_for or 'it has reached max_steps'}."
        rules = behavior.scores.describe_rules(self._curriculum.is_complete)
        return f"Ends {', or '.join([f'at step {behavior.config.max_steps:,}', *rules])}." if rules else ""
