"""Keeps the curves and figures that the page shows, and ends a run with `report.html` and the next steps."""

import math
from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import Any, Self

import attrs

from rltrain.envs.base import Stopped
from rltrain.errors import RltrainError, first_line
from rltrain.report import page
from rltrain.report.curves import LOSSES, Curves
from rltrain.report.display import say
from rltrain.run.behavior import Behavior
from rltrain.run.hook import Hook
from rltrain.run.hooks.curriculum import Curriculum
from rltrain.run.hooks.diagnostics import Diagnostics
from rltrain.run.hooks.evaluations import Evaluations
from rltrain.run.hooks.saving import Saving
from rltrain.run.hooks.self_play import SelfPlay
from rltrain.run.hooks.summaries import Summaries
from rltrain.store import checkpoint
from rltrain.store.folder import RunFolder
from rltrain.store.run_store import RunStore


@attrs.define
class Outcome:
    """The messages that report the result of a job, or of the whole run."""

    successes: list[str] = attrs.Factory(list)
    errors: list[str] = attrs.Factory(list)


@attrs.define(eq=False)
class Report(Hook):
    """Describes the other hooks' state for the page. Leaving its `with` block writes the report."""

    _store: RunStore
    _curriculum: Curriculum
    _self_play: SelfPlay
    _summaries: Summaries
    _saving: Saving
    _diagnostics: Diagnostics
    _evaluations: Evaluations

    behaviors: list[Behavior] = attrs.Factory(list)
    _curves: dict[str, Curves] = attrs.Factory(lambda: defaultdict(Curves))

    def __enter__(self) -> Self:
        self._summaries.listeners.append(lambda name, summary: self.add_points(name))
        self._evaluations.score_listeners.append(
            lambda name, step, score: self._curves[name].add("Evaluation", step, score.mean)
        )
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        if not self.behaviors:  # the start has failed, so an earlier run's report stays
            return
        outcome = self.outcome(error)
        steps = "" if outcome.errors else self._next_steps()
        ending = {"run": self._store.run_id, "status": "ended", "next_steps": steps, **attrs.asdict(outcome)}
        if self._store.write_report(page.render(self.snapshot() | ending)):
            say(f"The verdict, the curves and the findings are in {self._store.folder.report}.")
        if steps:
            say(steps)

    def on_new_behaviors(self, behaviors: Sequence[Behavior]) -> None:
        for each in behaviors:
            if each.resumed and "curves" in each.resumed.run:
                self._curves[each.name].points |= each.resumed.run["curves"]
            elif each.resumed:
                self._curves[each.name].add_history(self._store.folder.of(each.name), each.steps)
        self.behaviors += behaviors

    def finish(self) -> None:
        for behavior in self.behaviors:
            self.add_points(behavior.name)

    def state_dict(self, behavior: Behavior) -> dict[str, Any]:
        return {"curves": dict(self._curves[behavior.name].points)}

    def add_points(self, name: str) -> None:
        """Add the behavior's current values to its curves."""
        (behavior,) = (each for each in self.behaviors if each.name == name)
        values: dict[str, float | None] = {
            tag: value for tag, value in behavior.latest_stats.items() if tag.startswith(LOSSES)
        }
        values["Reward"] = self._summaries.standing(behavior).reward
        if pool := self._self_play.pools.get(name):
            values["ELO"] = pool.elo
        for curve, value in values.items():
            self._curves[name].add(curve, behavior.steps, value)

    def snapshot(self) -> dict[str, Any]:
        return {
            "is_finished": bool(self.behaviors) and all(each.is_finished for each in self.behaviors),
            "lessons": self._curriculum.overview(),
            "findings": [attrs.asdict(finding) for finding in self._diagnostics.findings],
            "behaviors": [self._describe(behavior) for behavior in self.behaviors],
        }

    def outcome(self, error: BaseException | None) -> Outcome:
        return final_outcome(error, self.behaviors, self._store.folder, self._saving)

    def _describe(self, behavior: Behavior) -> dict[str, Any]:
        scores = behavior.scores
        standing = self._summaries.standing(behavior)
        model = self._saving.saver_of(behavior).shipped
        return {
            "name": behavior.name,
            "trainer": behavior.config.trainer_type,
            "steps": behavior.steps,
            "max_steps": None if behavior.config.stops_by_itself else behavior.config.max_steps,
            "pace": standing.pace,
            "turn": standing.turn,
            "seconds_left": standing.seconds_left,
            "may_end_sooner": standing.may_end_sooner,
            "end": self._end_of(behavior),
            "best": scores.best if math.isfinite(scores.best) else None,
            "model": model and {"step": model.step, "score": model.result and model.result.score},
            "curves": dict(self._curves[behavior.name].points),
            "lesson_starts": list(self._curriculum.starts[behavior.name]),
        }

    def _end_of(self, behavior: Behavior) -> str:
        if behavior.is_finished:
            return f"Finished, as {behavior.scores.stopped_for or 'it has reached max_steps'}."
        rules = behavior.scores.describe_rules(self._curriculum.is_complete)
        if behavior.config.stops_by_itself:
            return f"Ends {', or '.join(['when it has stopped improving', *rules])}."
        return f"Ends {', or '.join([f'at step {behavior.config.max_steps:,}', *rules])}." if rules else ""

    def _next_steps(self) -> str:
        """Say how to use the model, and how to train more."""
        behavior = self.behaviors[0]
        use = behavior.trainer.spec.advice(
            "Next, copy the model into your Unity project, and drag it onto the Model field of Behavior Parameters.",
            "Next, score the model with rltrain eval, or play it from Python with rltrain.load.",
        )
        change = ""
        if any(each.steps >= each.config.step_limit for each in self.behaviors):
            change = " and a higher max_steps"
        elif any(each.scores.stopped_for not in (None, each.scores.plateau.reason) for each in self.behaviors):
            change = " and another stop rule"
        return f"{use}\nTo train more, start the run again with --resume{change}."


def final_outcome(
    error: BaseException | None, behaviors: Iterable[Behavior], run: RunFolder, saving: Saving
) -> Outcome:
    """Describe why the run ended and what was saved. It checks the files, as the last save may have failed."""
    outcome = Outcome()
    if error and not isinstance(error, Stopped):
        outcome.errors.append(_explain(error))
    for behavior in behaviors:
        subject = f"{behavior.name} at step {behavior.steps:,}"
        saved = {step: path for step, path in checkpoint.numbered(run.of(behavior.name)).items() if path.is_file()}
        if behavior.steps not in saved:
            rest = f" There is a checkpoint from step {max(saved):,}." if saved else ""
            outcome.errors.append(f"{subject} was not saved.{rest}")
        elif model := saving.saver_of(behavior).describe():
            outcome.successes.append(f"Saved {subject}. {model}")
        else:
            outcome.successes.append(f"Saved {subject} as {saved[behavior.steps]}.")
            outcome.errors.append(f"The model of {subject} was not exported. Try: rltrain export {run.path}")
    if not (outcome.successes or outcome.errors):
        outcome.successes.append("Stopped before the first step, with nothing to save.")
    return outcome


def _explain(error: BaseException) -> str:
    if isinstance(error, RltrainError):
        return str(error)
    if isinstance(error, KeyboardInterrupt):
        return "The run was interrupted in the terminal."
    return f"{type(error).__name__}: {first_line(error)}\nThe terminal may say more."
