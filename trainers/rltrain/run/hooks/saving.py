"""Decides when to save: at intervals of steps and time, when the Editor stops, after evaluations, and at the end."""

import contextlib
import copy
import logging
import time
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import attrs
import numpy as np
import torch

from rltrain.algorithms.base.state import is_collection, trainer_state
from rltrain.errors import RltrainError
from rltrain.play.episodes import FinishedEpisodes
from rltrain.play.messages import Block, Rollout
from rltrain.report.display import say
from rltrain.run.behavior import Behavior
from rltrain.run.hook import Every, Hook
from rltrain.run.scores import NO_SCORE
from rltrain.store import loader
from rltrain.store.checkpoint import RESULT, SHIPS_BEST, Checkpoint, Result
from rltrain.store.run_store import RunStore
from rltrain.store.saver import SaveError, Saver

log = logging.getLogger(__name__)


@attrs.define(eq=False)
class _State:
    """The saving state of one behavior."""

    saver: Saver
    checkpoints: Every
    latest_step: int  # the step of the last save that included the replay buffer, or the step that the run began at
    latest_time: float  # the time of the last attempt to save with the replay buffer
    numbered_step: int | None = None
    # Recent observations, used to check that the policy gives finite actions.
    observations: list[np.ndarray] | None = None
    result: Result | None = None  # the result of the latest evaluation
    evaluated: Any = None  # the step and the revision of the weights that `result` belongs to


class Saving(Hook):
    """Saves checkpoints, which include the state of `hooks`, and keeps track of the best one."""

    def __init__(self, store: RunStore, hooks: Sequence[Hook]) -> None:
        self.judged_by_games: set[Behavior] = set()  # in self-play, games choose the best model instead of the score
        self.listeners: list[Callable[[str, int, Path], None]] = []  # called with each save's behavior, step and file
        self._store = store
        self._hooks = hooks
        self._states: dict[Behavior, _State] = {}
        self._editor_wait: contextlib.ExitStack | None = None  # pauses the clocks while the Editor is not playing

    def on_new_behaviors(self, behaviors: Sequence[Behavior]) -> None:
        for behavior in behaviors:
            self._store.record_choice(behavior.name, behavior.config)
            saver = self._store.saver_for(behavior.name, behavior.config)
            best = saver.resume(behavior.resumed, self._store.is_rollback) if behavior.resumed else None
            checkpoints = Every(behavior.config.steps_between_checkpoints, behavior)
            # Register the behavior only after `saver.resume` has succeeded. Otherwise `finish` would save over
            # checkpoints that a failed rollback left in place.
            self._states[behavior] = _State(saver, checkpoints, behavior.steps, time.monotonic())
            if behavior.resumed:
                self._resume_scores(behavior, behavior.resumed, best)
            else:
                saver.convert(self._checkpoint(behavior))  # warns at the start if the model cannot be exported

    def on_steps(self, behavior: Behavior, block: Block, episodes: FinishedEpisodes | None) -> None:
        if block.steps:
            self._states[behavior].observations = block.steps.observations

    def after_learning(self, behavior: Behavior) -> None:
        if self._states[behavior].checkpoints.is_due():
            with _warning_on_failure():
                self.save(behavior)

    def after_rollout(self, rollout: Rollout) -> None:
        if self._editor_wait and rollout.blocks:
            self._editor_wait.close()
            self._editor_wait = None
        elif rollout.is_waiting and not self._editor_wait:  # save now, as the Editor may never come back
            self._editor_wait = contextlib.ExitStack()
            for behavior in self._states:
                self._editor_wait.enter_context(behavior.scores.clock.paused())
                if self._save_new_steps(behavior):
                    say(f"Saved '{behavior.name}' at step {behavior.steps:,}.")
        for behavior, state in self._states.items():
            if time.monotonic() - state.latest_time >= self._store.seconds_between_saves:
                self._save_new_steps(behavior)

    def finish(self) -> None:
        """Save every behavior, even if one of them fails."""
        failures = []
        for behavior, state in self._states.items():
            try:
                if state.numbered_step != behavior.steps or not state.saver.latest.exists():
                    self.save(behavior)
                else:
                    state.saver.ship()
                say(f"Saved '{behavior.name}' at step {behavior.steps:,}.")
            except RltrainError as error:
                failures.append(error)
        if failures:
            raise failures[0]

    def save(self, behavior: Behavior, numbered: bool = True) -> None:
        """Save a checkpoint and the replay buffer. Without `numbered`, only checkpoint.pt is replaced."""
        state = self._states[behavior]
        saved = self.finite_checkpoint(behavior)
        path = state.saver.save(saved, numbered)
        self._store.record_choice(behavior.name, behavior.config)  # self-play may have been turned on
        state.saver.save_replay(behavior.trainer)
        state.latest_step = saved.step
        state.latest_time = time.monotonic()
        if numbered:
            state.numbered_step = saved.step
            state.saver.rewards[saved.step] = behavior.scores.returns.mean()
            self._store.write_status(saved)
        self._announce(saved, path)

    def keep_evaluated(self, behavior: Behavior, saved: Checkpoint, result: Result) -> None:
        """Store `saved` with its score as the latest checkpoint, and as best.pt if it has the best score."""
        state = self._states[behavior]
        scores = behavior.scores
        scores.score = result.score
        state.result = result
        state.evaluated = None if behavior.trainer.asynchronous else (behavior.steps, behavior.revision)
        saved.run[RESULT] = attrs.asdict(result)
        if behavior not in self.judged_by_games:
            if not state.saver.best.exists() or scores.beats(result.score, scores.best):
                saved.run["scores"] |= {"score": result.score, "best": result.score}
                with _warning_on_failure():
                    self._save_best(behavior, saved, f"new best {scores.name} {result.score:.4g},")
                    scores.set_best(result, is_current=True)
            scores.is_behind_best = bool(scores.best_result and scores.clearly_beats(scores.best_result, result))
        self._save_ship_choice(behavior, saved)

    def rescore_best(self, behavior: Behavior, best: Checkpoint, result: Result | None) -> None:
        """Replace the score of best.pt with that of a new evaluation."""
        behavior.scores.set_best(result)
        if result:
            best.run[RESULT] = attrs.asdict(result)
            best.run["scores"] |= {"score": result.score, "best": result.score}
            with _warning_on_failure():
                self.saver_of(behavior).save_best(best)

    def keep_matched(self, behavior: Behavior, saved: Checkpoint, reason: str | None, is_behind: bool) -> None:
        """Store the result of a match against best.pt.

        If there is a `reason`, `saved` replaces best.pt. If `is_behind`, best.pt becomes the exported model.
        """
        scores = behavior.scores
        if reason:
            scores.best = saved.run["scores"]["best"] = NO_SCORE
            with _warning_on_failure():
                self._save_best(behavior, saved, f"step {saved.step:,} {reason}, and is")
        if is_behind != scores.is_behind_best:
            scores.is_behind_best = is_behind
            self._save_ship_choice(behavior, saved)

    def is_evaluated(self, behavior: Behavior) -> bool:
        """Whether the behavior's current weights have a score."""
        return self._states[behavior].evaluated == (behavior.steps, behavior.revision)

    def saver_of(self, behavior: Behavior) -> Saver:
        return self._states[behavior].saver

    def finite_checkpoint(self, behavior: Behavior) -> Checkpoint:
        """Return a checkpoint of the current state. Raises if its weights hold or produce NaN or inf."""
        return require_finite(self._checkpoint(behavior), self._states[behavior].observations)

    def _resume_scores(self, behavior: Behavior, resumed: Checkpoint, best: Checkpoint | None) -> None:
        """After a resume, drop the stored scores that new ones cannot be compared with, as after a change of lesson."""
        scores = behavior.scores
        current = self._checkpoint(behavior)
        if self._store.has_new_game:  # stop rules must not compare with the scores of the old game
            scores.forget_training(behavior.steps)
        scores.best = NO_SCORE
        is_comparable = best and best.run["lessons"] == current.run["lessons"] and best.is_as_smooth_as(current)
        if best and is_comparable and scores.is_alike(best.run["scores"]):
            scores.best = best.run["scores"]["best"]
            scores.is_behind_best = resumed.run.get(SHIPS_BEST, False)
        # The ONNX graph depends on the Unity package's version, so best.pt is exported again.
        if best and (version := current.spec.unity_version) != best.spec.unity_version:
            with _warning_on_failure():
                spec = attrs.evolve(best.spec, unity_version=version)
                self.saver_of(behavior).save_best(attrs.evolve(best, spec=spec))

    def _save_new_steps(self, behavior: Behavior) -> bool:
        """Replace checkpoint.pt if there were steps since the last save. Returns whether it was written."""
        state = self._states[behavior]
        state.latest_time = time.monotonic()
        if state.latest_step == behavior.steps:
            return False
        with _warning_on_failure():
            self.save(behavior, numbered=False)
        return state.latest_step == behavior.steps

    def _announce(self, saved: Checkpoint, path: Path) -> None:
        for listener in self.listeners:
            listener(saved.behavior, saved.step, path)

    def _save_best(self, behavior: Behavior, saved: Checkpoint, reason: str) -> None:
        saver = self.saver_of(behavior)
        saved.run[SHIPS_BEST] = False
        saver.save_best(saved)
        say(f"{behavior.name}: {reason} kept as {saver.best}")
        self._announce(saved, saver.best)

    def _save_ship_choice(self, behavior: Behavior, saved: Checkpoint) -> None:
        """Write the latest checkpoint, with a flag that says whether it or best.pt is exported as the model."""
        saved.run.update({SHIPS_BEST: behavior.scores.is_behind_best, "scores": behavior.scores.state_dict()})
        with _warning_on_failure():
            self.saver_of(behavior).save(saved)

    def _checkpoint(self, behavior: Behavior) -> Checkpoint:
        trainer = behavior.trainer
        run: dict[str, Any] = {"random": loader.random_state(trainer), "scores": behavior.scores.state_dict()}
        result = self._states[behavior].result if self.is_evaluated(behavior) else None
        run |= {RESULT: result and attrs.asdict(result), SHIPS_BEST: behavior.scores.ships_best(result is not None)}
        for hook in self._hooks:
            run |= hook.state_dict(behavior)
        settings = attrs.asdict(trainer.config)
        saved = Checkpoint(behavior.name, trainer.steps, trainer.spec, settings, trainer_state(trainer), run)
        return copy.deepcopy(saved) if trainer.asynchronous else saved  # its workers keep changing the weights


@contextlib.contextmanager
def _warning_on_failure() -> Iterator[None]:
    try:
        yield
    except SaveError as error:
        log.warning("%s Training goes on.", error)


@torch.no_grad()
def require_finite(saved: Checkpoint, observations: list[np.ndarray] | None) -> Checkpoint:
    """Return `saved` if its weights are finite and give finite actions for most `observations`. Raise otherwise."""
    spec = saved.spec
    arrays = observations or [np.ones((1, *sensor.shape), np.float32) for sensor in spec.observations]
    policy = saved.policy().eval()
    count = len(arrays[0])
    memory = torch.zeros(count, 1, policy.body.memory_size) if policy.body.memory_size else None
    with torch.random.fork_rng(devices=[]):
        actions, _ = policy.step(list(map(torch.tensor, arrays)), torch.ones(count, sum(spec.actions.branches)), memory)
        outputs = [actions.sample().continuous, *(branch.logits.softmax(dim=1) for branch in actions.branches)]
    gives_numbers = torch.cat(outputs, dim=1).isfinite().all(dim=1).float().mean() > 0.5
    if not (gives_numbers and all(tensor.isfinite().all() for tensor in _tensors(saved.trainer))):
        raise RltrainError(
            f"The weights of '{saved.behavior}' hold or give NaN or inf, so they are not saved. "
            "Resume from the last checkpoint with a lower learning_rate, or smaller rewards."
        )
    return saved


def _tensors(state: Any) -> Iterator[torch.Tensor]:
    if isinstance(state, torch.Tensor):
        yield state
    elif isinstance(state, dict | list | tuple) and not is_collection(state):
        for item in state.values() if isinstance(state, dict) else state:
            yield from _tensors(item)
