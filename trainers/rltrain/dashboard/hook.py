"""The training thread's side of the dashboard: it takes snapshots, and carries out the page's commands.

The server's threads only read `state` and `frames`, which are replaced whole, and `submit` commands.
"""

from __future__ import annotations

import io
import math
import queue
import threading
import time
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import attrs
import numpy as np

from rltrain.errors import RltrainError
from rltrain.experience.batch import Batch
from rltrain.experience.buffer import AgentBuffer
from rltrain.play import recording
from rltrain.play.rollout import Block, Rollout
from rltrain.play.task import Task
from rltrain.report.stats import EVALUATION_REWARD, Summary
from rltrain.run.behavior import Behavior
from rltrain.run.hook import Hook
from rltrain.run.hooks.curriculum import Curriculum
from rltrain.run.hooks.evaluations import Evaluations
from rltrain.run.hooks.saving import Saving
from rltrain.run.hooks.self_play import SelfPlay

COMMANDS = ("pause", "continue", "save", "evaluate", "gif", "stop")
SNAPSHOT_SECONDS = 0.25
POINT_SECONDS = 0.5
VIEWER_SECONDS = 3  # since its last request, after which a page counts as closed
MAX_POINTS = 600


class Dashboard(Hook):
    """It shows the state of the hooks that it is given, and calls them for the page's buttons."""

    def __init__(
        self,
        run_id: str,
        curriculum: Curriculum,
        self_play: SelfPlay,
        saving: Saving,
        evaluations: Evaluations,
        stop: threading.Event,
    ) -> None:
        self._run_id = run_id
        self._curriculum = curriculum
        self._self_play = self_play
        self._saving = saving
        self._evaluations = evaluations
        self._stop = stop
        self._behaviors: dict[str, Behavior] = {}
        self._frames_wanted = 0
        self._commands: queue.SimpleQueue[str] = queue.SimpleQueue()
        self.last_visit = -math.inf
        self.frames: dict[int, bytes] = {}  # PNG, by the behavior's place in `state`
        self.gifs: list[Path] = []
        self.state: dict[str, Any] = {}
        self._status = "waiting"
        self._notice = ""
        self._curves: dict[str, dict[str, list[tuple[int, float]]]] = defaultdict(lambda: defaultdict(list))
        self._live: dict[str, dict[str, Any]] = defaultdict(dict)
        self._paces: dict[str, tuple[float, int, float]] = {}  # time, steps, steps a second
        self._rendering: np.ndarray | None = None
        self._blocks: dict[str, Block] = {}
        self._next_snapshot = self._next_point = 0.0
        self._point_seconds = POINT_SECONDS
        self.publish()

    def on_new_behaviors(self, behaviors: Sequence[Behavior]) -> None:
        self._behaviors |= {behavior.name: behavior for behavior in behaviors}

    def next_task(self, task: Task) -> Task:
        return task if task.frames == self._frames_wanted else attrs.evolve(task, frames=self._frames_wanted)

    def after_rollout(self, rollout: Rollout) -> None:
        now = time.monotonic()
        if is_watched := now - self.last_visit < VIEWER_SECONDS:
            self._blocks |= {block.behavior: block for block in rollout.blocks if block.decisions}
            self._rendering = self._rendering if rollout.frame is None else rollout.frame
        if now < self._next_snapshot or not self._behaviors:
            return
        self._status = "training"
        self._next_snapshot = now + SNAPSHOT_SECONDS
        if now >= self._next_point:
            self._add_points(now)
        if is_watched:
            self._frames_wanted += 1
            self._look_at_agents()
            self.publish()
        self._obey()

    def submit(self, command: str) -> None:
        if command == "stop":  # at once, so that it also ends an evaluation
            self._stop.set()
            self.state = self.state | {"status": "stopping"}
        else:
            self._commands.put(command)

    def publish(self, status: str | None = None) -> None:
        self._status = status or self._status
        self.state = {
            "run": self._run_id,
            "status": self._status,
            "notice": self._notice,
            "gifs": len(self.gifs),
            "lessons": self._curriculum.describe(all_parameters=True),
            "behaviors": [self._describe(behavior) for behavior in self._behaviors.values()],
        }

    def _obey(self) -> None:
        """While paused, the run waits in here. Each player waits for its reply, so none looks hung."""
        is_paused = False
        began = time.monotonic()
        while (is_paused or not self._commands.empty()) and not self._stop.is_set():
            try:
                command = self._commands.get(timeout=0.1)
            except queue.Empty:
                continue
            is_paused = {"pause": True, "continue": False}.get(command, is_paused)
            try:
                self._notice = self._carry_out(command)
            except RltrainError as error:
                self._notice = str(error)
            self.publish("paused" if is_paused else "training")
        for behavior in self._behaviors.values():
            behavior.scores.started += time.monotonic() - began  # a pause is not training time

    def _carry_out(self, command: str) -> str:
        if command == "save":
            self.publish("saving")
            for behavior in self._behaviors.values():
                self._saving.save(behavior)
            return " ".join(f"Saved {name} at step {each.steps:,}." for name, each in self._behaviors.items())
        if command == "evaluate":
            self.publish("evaluating")
            scores = self._evaluations.evaluate(list(self._behaviors.values()))
            return " ".join(f"{name} scores {score}." for name, score in scores.items())
        if command == "gif":
            self.publish("recording")
            problems = []
            before = len(self.gifs)
            for behavior in self._behaviors.values():
                try:
                    self.gifs.append(self._evaluations.record(behavior))
                except RltrainError as error:
                    problems.append(str(error))
            return " ".join([*(f"Recorded {path}." for path in self.gifs[before:]), *problems])
        return ""

    def _add_points(self, now: float) -> None:
        for name, behavior in self._behaviors.items():
            then, steps, _ = self._paces.get(name, (now, behavior.steps, 0))
            self._paces[name] = now, behavior.steps, (behavior.steps - steps) / max(now - then, 1e-3)
            values = {tag: value for tag, value in behavior.latest_stats.items() if tag.startswith("Losses/")}
            pool = self._self_play.pools.get(name)
            for tag, value in {
                **values,
                "Reward": behavior.scores.recent_mean,
                "ELO": pool.elo if pool else None,
            }.items():
                if value is not None and math.isfinite(value) and not behavior.is_finished:
                    self._curves[name][tag].append((behavior.steps, value))
        if any(len(points) > MAX_POINTS for curves in self._curves.values() for points in curves.values()):
            self._point_seconds *= 2  # so that a run of days keeps a page of constant size
            for curves in self._curves.values():
                curves |= {tag: points[::2] for tag, points in curves.items() if len(points) > MAX_POINTS // 4}
        self._next_point = now + self._point_seconds

    def on_summary(self, name: str, summary: Summary) -> None:
        if (score := summary.scalars.get(EVALUATION_REWARD)) is not None:
            self._curves[name]["Evaluation"].append((summary.step, score))

    def _look_at_agents(self) -> None:
        for place, (name, behavior) in enumerate(self._behaviors.items()):
            if not (block := self._blocks.get(name)):
                continue
            assert block.steps and block.decisions
            row = block.steps.endings
            decisions = block.decisions
            frame = recording.frame_in(self._rendering, block, row)
            if frame is not None:
                recording.enlarged(frame).save(file := io.BytesIO(), "PNG", compress_level=1)
                self.frames[place] = file.getvalue()
            mask = block.steps.mask[row]
            slices = behavior.trainer.spec.actions.branch_slices
            choices = zip(decisions.action.discrete[0].tolist(), slices, strict=True)
            self._live[name] = {
                "has_frame": frame is not None,
                "continuous": decisions.env_continuous[0].tolist(),
                "branches": [{"chosen": chosen, "allowed": mask[columns].tolist()} for chosen, columns in choices],
                "distribution": _value_distribution(behavior, block),
            }

    def _describe(self, behavior: Behavior) -> dict[str, Any]:
        best = behavior.scores.best
        return {
            "name": behavior.name,
            "trainer": behavior.config.trainer_type,
            "steps": behavior.steps,
            "max_steps": behavior.config.max_steps,
            "pace": self._paces.get(behavior.name, (0, 0, 0))[2],
            "best": best if math.isfinite(best) else None,
            "curves": {tag: list(points) for tag, points in self._curves[behavior.name].items()},
            **self._live[behavior.name],
        }


def _value_distribution(behavior: Behavior, block: Block) -> list[list[float]] | None:
    """For the first deciding agent."""
    assert block.steps
    trainer = behavior.trainer
    tick = AgentBuffer(trainer.spec, len(block.steps), trainer.policy.body.memory_size)
    tick.device = trainer.device
    tick.add(block.steps, block.decisions)
    found = trainer.value_distribution(Batch(tick, np.array([block.steps.endings])))
    return found and [np.nan_to_num(each).tolist() for each in found]
