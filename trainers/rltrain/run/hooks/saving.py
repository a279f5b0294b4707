"""When a behavior is saved: at its interval, by the clock, after an evaluation, and at the end."""

import contextlib
import copy
import logging
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import attrs
import numpy as np

from rltrain.errors import RltrainError, UserError
from rltrain.play.episodes import FinishedEpisodes
from rltrain.play.sampler import Block, Rollout
from rltrain.report.display import say
from rltrain.run.behavior import Behavior
from rltrain.run.hook import Every, Hook
from rltrain.run.scores import NO_SCORE
from rltrain.store import loader
from rltrain.store.checkpoint import RESULT, SHIPS_BEST, Checkpoint, Result
from rltrain.store.run_store import RunStore
from rltrain.store.saver import Exporter, SaveError, Saver, require_sound

log = logging.getLogger(__name__)


@attrs.define(eq=False)
class _Entry:
    """What is kept for each behavior."""

    saver: Saver
    checkpoints: Every
    latest_step: int  # that of checkpoint.pt, or the one that the run began at
    numbered_step: int | None = None
    latest_time: float = attrs.Factory(lambda: time.monotonic())  # of the last attempt, be it a failed one
    observations: list[np.ndarray] | None = None  # recent ones, to try the policy on
    result: Result | None = None  # of the latest evaluation
    evaluated: Any = None  # the step and the revision of the weights that it played


class Saving(Hook):
    """Checkpoints hold the state of `hooks` too. Evaluations and matches say which one is the best."""

    def __init__(self, store: RunStore, hooks: Sequence[Hook]) -> None:
        self.judged_by_games: set[Behavior] = set()  # their best model is the strongest, whatever their score
        self.listeners: list[Callable[[str, int, Path], None]] = []  # told each save's behavior, step and file
        self._store = store
        self._hooks = hooks
        self._entries: dict[Behavior, _Entry] = {}

    def on_new_behaviors(self, behaviors: Sequence[Behavior]) -> None:
        for behavior in behaviors:
            self._store.record_choice(behavior.name, behavior.config)
            saver = self._store.saver_for(behavior.name, behavior.config)
            best = saver.resume(behavior.resumed, self._store.is_rollback) if behavior.resumed else None
            checkpoints = Every(behavior.config.steps_between_checkpoints, behavior)
            self._entries[behavior] = _Entry(saver, checkpoints, behavior.steps)
            if behavior.resumed:
                scores = behavior.scores
                lessons = self._checkpoint(behavior).run["lessons"]
                scores.best = NO_SCORE
                if best and best.run["lessons"] == lessons and scores.is_alike(best.run["scores"]):
                    scores.best = best.run["scores"]["best"]
                    scores.is_behind_best = behavior.resumed.run.get(SHIPS_BEST, False)
            else:
                saver.exporter.convert(behavior.trainer.policy)  # a model that cannot ship should say so now

    def on_steps(self, behavior: Behavior, block: Block, episodes: FinishedEpisodes | None) -> None:
        if block.steps:
            self._entries[behavior].observations = block.steps.observations

    def after_learning(self, behavior: Behavior) -> None:
        if self._entries[behavior].checkpoints.is_due():
            try:
                self.save(behavior)
            except SaveError as error:  # the next checkpoint tries again
                log.warning("%s Training goes on.", error)

    def after_rollout(self, rollout: Rollout) -> None:
        for behavior, entry in self._entries.items():
            if time.monotonic() - entry.latest_time >= self._store.seconds_between_saves:
                self.save_latest(behavior)

    def finish(self) -> None:
        """Saves every behavior, even if one of them fails."""
        failures = []
        for behavior, entry in self._entries.items():
            try:
                if entry.numbered_step != behavior.steps or not entry.saver.latest.exists():
                    self.save(behavior)
                else:
                    entry.saver.exporter.catch_up()
                say(f"Saved '{behavior.name}' at step {behavior.steps:,}.")
            except RltrainError as error:
                failures.append(error)
        if failures:
            raise failures[0]

    def save(self, behavior: Behavior) -> None:
        entry = self._entries[behavior]
        saved = self.sound_checkpoint(behavior)
        path = entry.saver.save(saved, behavior.trainer, behavior.scores.recent_mean)
        entry.numbered_step = entry.latest_step = saved.step
        entry.latest_time = time.monotonic()
        self._store.write_status(saved)
        self._announce(saved, path)

    def save_latest(self, behavior: Behavior) -> None:
        """Saves any steps since the last save, but adds no numbered checkpoint. If the disk refuses, it only warns."""
        entry = self._entries[behavior]
        if entry.latest_step != behavior.steps:
            saved = self.sound_checkpoint(behavior)
            try:
                path = entry.saver.save_latest(saved, behavior.trainer)
                entry.latest_step = saved.step
                self._announce(saved, path)
            except SaveError as error:
                log.warning("%s Training goes on.", error)
        entry.latest_time = time.monotonic()

    def keep_evaluated(self, behavior: Behavior, saved: Checkpoint, result: Result) -> None:
        """Stores `saved` with its score: as the latest checkpoint, and as the best one if it is that."""
        entry = self._entries[behavior]
        scores = behavior.scores
        scores.score = result.score
        entry.result = result
        entry.evaluated = None if behavior.trainer.asynchronous else (behavior.steps, behavior.trainer.revision)
        saved.run[RESULT] = attrs.asdict(result)
        if behavior not in self.judged_by_games:
            if not entry.saver.best.exists() or scores.beats(result.score, scores.best):
                saved.run["scores"] |= {"score": result.score, "best": result.score}
                if self._save_best(behavior, saved, f"new best {scores.name} {result.score:.4g},"):
                    scores.set_best(result, is_current=True)
            scores.is_behind_best = bool(scores.best_result and scores.clearly_beats(scores.best_result, result))
        self._save_verdict(behavior, saved)

    def rescore_best(self, behavior: Behavior, best: Checkpoint, result: Result | None) -> None:
        behavior.scores.set_best(result)
        if result:
            self._entries[behavior].saver.rescore_best(best, result)

    def keep_matched(self, behavior: Behavior, saved: Checkpoint, reason: str | None, is_behind: bool = False) -> None:
        """In self-play. With a `reason`, `saved` replaces the best one. If it `is_behind`, the best one ships."""
        scores = behavior.scores
        if reason:
            scores.best = saved.run["scores"]["best"] = NO_SCORE  # no reward is the one to beat
            self._save_best(behavior, saved, f"step {saved.step:,} {reason}, and is")
        if is_behind != scores.is_behind_best:
            scores.is_behind_best = is_behind
            self._save_verdict(behavior, saved)

    def is_evaluated(self, behavior: Behavior) -> bool:
        """Whether its current weights have a score."""
        return self._entries[behavior].evaluated == (behavior.steps, behavior.trainer.revision)

    def saver_of(self, behavior: Behavior) -> Exporter:
        return self._entries[behavior].saver.exporter

    def best_of(self, behavior: Behavior) -> Checkpoint | None:
        try:
            return Checkpoint.read(self._entries[behavior].saver.best)
        except UserError:  # there is none yet, or it is damaged
            return None

    def sound_checkpoint(self, behavior: Behavior) -> Checkpoint:
        return require_sound(self._checkpoint(behavior), self._entries[behavior].observations)

    def _announce(self, saved: Checkpoint, path: Path) -> None:
        for listener in self.listeners:
            listener(saved.behavior, saved.step, path)

    def _save_best(self, behavior: Behavior, saved: Checkpoint, news: str) -> bool:
        saver = self._entries[behavior].saver
        saved.run[SHIPS_BEST] = False
        try:
            saver.save_best(saved)
        except SaveError as error:
            log.warning("%s Training goes on.", error)
            return False
        say(f"{behavior.name}: {news} kept as {saver.best}")
        self._announce(saved, saver.best)
        return True

    def _save_verdict(self, behavior: Behavior, saved: Checkpoint) -> None:
        """The latest checkpoint says which model ships, so it is written whenever that is decided."""
        saved.run.update({SHIPS_BEST: behavior.scores.is_behind_best, "scores": behavior.scores.state_dict()})
        try:
            self._entries[behavior].saver.save_evaluated(saved)
        except SaveError as error:
            log.warning("%s Training goes on.", error)

    def _checkpoint(self, behavior: Behavior) -> Checkpoint:
        trainer = behavior.trainer
        run: dict[str, Any] = {"random": loader.random_state(trainer), "scores": behavior.scores.state_dict()}
        result = self._entries[behavior].result if self.is_evaluated(behavior) else None
        run |= {RESULT: result and attrs.asdict(result), SHIPS_BEST: behavior.scores.ships_best(result is not None)}
        for hook in self._hooks:
            run |= hook.state_dict(behavior)
        settings = attrs.asdict(trainer.config)
        saved = Checkpoint(behavior.name, trainer.steps, trainer.spec, settings, trainer.state_dict(), run)
        return copy.deepcopy(saved) if trainer.asynchronous else saved  # its workers go on writing


class Waiting(Hook):
    """Saves when the wait begins, as the Editor may never come back. The wait is not training time."""

    def __init__(self, saving: Saving) -> None:
        self._saving = saving
        self._behaviors: list[Behavior] = []
        self._is_waiting = False
        self._paused_clocks = contextlib.ExitStack()

    def on_new_behaviors(self, behaviors: Sequence[Behavior]) -> None:
        self._behaviors += behaviors

    def after_rollout(self, rollout: Rollout) -> None:
        if self._is_waiting and rollout.blocks:
            self._is_waiting = False
            self._paused_clocks.close()
        elif rollout.is_waiting and not self._is_waiting:
            self._is_waiting = True
            self._saving.listeners.append(_say_saved)
            for behavior in self._behaviors:
                self._paused_clocks.enter_context(behavior.scores.clock.paused())
                self._saving.save_latest(behavior)
            self._saving.listeners.remove(_say_saved)


def _say_saved(behavior: str, step: int, path: Path) -> None:
    say(f"Saved '{behavior}' at step {step:,}.")
