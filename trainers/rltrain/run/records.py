"""Everything that a run puts on disk and on the screen, and when."""

from __future__ import annotations

import copy
import json
import logging
import math
from collections.abc import Callable
from importlib import metadata
from typing import Any

import attrs

from rltrain import registry
from rltrain.config.settings import Config
from rltrain.errors import RltrainError
from rltrain.run import checkpoint, resuming
from rltrain.run.behavior import Behavior
from rltrain.run.checkpoint import Checkpoint
from rltrain.run.curriculum import Curriculum
from rltrain.run.display import Display, say
from rltrain.run.files import write_whole
from rltrain.run.folder import RunFolder
from rltrain.run.saving import SaveError, Saver, require_sound
from rltrain.run.self_play import League
from rltrain.run.stats import NoTally, StatsWriter, Summary
from rltrain.run.timing import Timing

log = logging.getLogger(__name__)


@attrs.define(eq=False)
class _Ledger:
    saver: Saver
    writers: list[StatsWriter]
    next_summary: int
    next_checkpoint: int
    saved_step: int | None = None


def _next_multiple(step: int, interval: int) -> int:
    return (step // interval + 1) * interval


class Records:
    def __init__(self, config: Config, folder: RunFolder, curriculum: Curriculum, league: League) -> None:
        self.folder, self.display = folder, Display()
        self.listeners: list[Callable[[str, Summary], None]] = []
        self._config, self._curriculum, self._league = config, curriculum, league
        self._ledgers: dict[str, _Ledger] = {}

    def open(self, behavior: Behavior, saved: Checkpoint | None) -> None:
        settings = self._config.checkpoint_settings
        if not self.folder.has_begun:
            if settings.resume and (changed := self.folder.changes_since_last_start(self._config)):
                log.info("What has changed since the last start:%s", changed)
            self.folder.begin(self._config, erase=settings.force and not settings.resume)
        name, step, config = behavior.name, behavior.steps, behavior.config
        saver = Saver(name, self.folder, config)
        saver.folder.mkdir(exist_ok=True)
        spec = behavior.trainer.spec
        if not behavior.trainer.needs_env and any(sensor.kind == "entities" for sensor in spec.observations):
            log.warning("For Unity package 2.x, export '%s' again with: rltrain export RUN --unity-version 2.0.1", name)
        if saved:
            best = saver.resume(saved, is_rollback=settings.checkpoint != "latest")
            is_comparable = best and best.run["lessons"] == self._curriculum.lessons
            behavior.scores.best = best.run["scores"]["best"] if best and is_comparable else -math.inf
        else:
            saver.export(behavior.trainer.policy)  # a model that cannot ship should say so now, not in days
        writers = [
            registry.load("stats_writers", kind)(name, saver.folder, step) for kind in self._config.stats_writers
        ]
        self._ledgers[name] = _Ledger(
            saver,
            writers,
            _next_multiple(step, config.summary_freq),
            _next_multiple(step, config.steps_between_checkpoints),
        )
        self.display.add(behavior)

    def is_summary_due(self, behavior: Behavior) -> bool:
        return behavior.steps >= self._ledgers[behavior.name].next_summary

    def is_checkpoint_due(self, behavior: Behavior) -> bool:
        return behavior.steps >= self._ledgers[behavior.name].next_checkpoint

    def summarize(self, behavior: Behavior) -> None:
        frequency = behavior.config.summary_freq
        self._ledgers[behavior.name].next_summary = _next_multiple(behavior.steps, frequency)
        for name, number in self._curriculum.lessons.items():
            behavior.tally.add(f"Environment/Lesson Number/{name}", [number], "latest")
        summary = behavior.summarize(behavior.steps // frequency * frequency)
        self.write(behavior.name, summary)
        self.display.summary(behavior, summary, self._curriculum.describe())

    def write(self, behavior: str, summary: Summary) -> None:
        for writer in self._ledgers[behavior].writers:
            try:
                self.folder.make_again(behavior)
                writer.write(summary)
            except OSError as error:
                log.warning(
                    "%s cannot write its summary: %s. Training goes on.",
                    type(writer).__name__,
                    error.strerror,
                )
        for listener in self.listeners:
            listener(behavior, summary)

    def save(self, behavior: Behavior, must_succeed: bool = False) -> None:
        """If the disk is full, training goes on, and the next checkpoint tries again."""
        try:
            self._save(behavior)
        except SaveError as error:
            if must_succeed:
                raise
            log.warning("%s Training goes on.", error)

    def judge(self, behavior: Behavior, score: float) -> None:
        """Keep the behavior as it is now, if this score is its best."""
        scores, saver = behavior.scores, self._ledgers[behavior.name].saver
        scores.score = score
        before = scores.best if (saver.folder / checkpoint.BEST).exists() else -math.inf
        if score <= before:
            return
        scores.best = score
        try:
            saver.save_best(self._checkpoint(behavior))
        except SaveError as error:
            scores.best = before
            log.warning("%s Training goes on.", error)
        else:
            say(f"{behavior.name}: new best score {score:.3f}, kept as {saver.folder / checkpoint.BEST}")

    def finish(self, behaviors: dict[str, Behavior], timing: Timing) -> None:
        """Saves every behavior, even if one of them fails."""
        self.display.refresh(behaviors, now=True)
        self.display.close()
        failures = []
        for name, ledger in self._ledgers.items():
            try:
                if ledger.saved_step != behaviors[name].steps or not (ledger.saver.folder / checkpoint.LATEST).exists():
                    self._save(behaviors[name])
                shipped = f", and its model as {ledger.saver.model}" * ledger.saver.has_model
                say(f"Saved '{name}' at step {behaviors[name].steps:,}{shipped}.")
                behaviors[name].warn_if_idle()
            except RltrainError as error:
                failures.append(error)
        if failures:
            raise failures[0]
        if self._ledgers:
            self._write_json("timers.json", timing.as_timers())
            say(timing.advice(self._config))

    def close(self) -> None:
        self.display.close()
        for ledger in self._ledgers.values():
            for writer in ledger.writers:
                writer.close()

    def _save(self, behavior: Behavior) -> None:
        ledger = self._ledgers[behavior.name]
        ledger.next_checkpoint = _next_multiple(behavior.steps, behavior.config.steps_between_checkpoints)
        ledger.saver.save(self._checkpoint(behavior), behavior.trainer, behavior.scores.recent_mean)
        ledger.saved_step = behavior.steps
        status = {name: each.saver.status() for name, each in self._ledgers.items()}
        for name, contender in self._league.contenders.items():
            status.setdefault(name, {})["elo"] = contender.elo
        for name, number in self._curriculum.lessons.items():
            status.setdefault(name, {})["lesson_num"] = number
        about = {"stats_format_version": "0.3.0", "rltrain_version": metadata.version("rltrain")}
        self._write_json("training_status.json", status | {"metadata": about})

    def _checkpoint(self, behavior: Behavior) -> Checkpoint:
        trainer = behavior.trainer
        run = {
            "random": resuming.random_state(trainer),
            "lessons": self._curriculum.state_dict(),
            "self_play": self._league.state_of(behavior.name),
            "scores": behavior.scores.state_dict(),
        }
        saved = Checkpoint(
            behavior.name, trainer.steps, trainer.spec, attrs.asdict(trainer.config), trainer.state_dict(), run
        )
        saved = copy.deepcopy(saved) if trainer.asynchronous else saved  # its workers go on writing
        require_sound(saved, behavior.recent_observations)
        return saved

    def _write_json(self, name: str, data: dict[str, Any]) -> None:
        try:
            write_whole(self.folder.logs / name, json.dumps(data, indent=4))
        except OSError as error:
            log.warning("Cannot write %s: %s.", name, error.strerror)


class NoRecords(Records):
    """For each rank but the first, which writes for all."""

    def open(self, behavior: Behavior, saved: Checkpoint | None) -> None:
        behavior.tally = NoTally()

    def is_summary_due(self, behavior: Behavior) -> bool:
        return False

    def is_checkpoint_due(self, behavior: Behavior) -> bool:
        return False

    def judge(self, behavior: Behavior, score: float) -> None:
        pass
