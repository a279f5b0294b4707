"""The page's last words: why the run ended, and what of it is on disk."""

from collections.abc import Iterable

from rltrain.dashboard.board import Outcome
from rltrain.envs.base import Stopped
from rltrain.errors import RltrainError, first_line
from rltrain.run.behavior import Behavior
from rltrain.run.hooks.saving import Saving
from rltrain.store import checkpoint
from rltrain.store.folder import RunFolder


def last_words(error: BaseException | None, behaviors: Iterable[Behavior], run: RunFolder, saving: Saving) -> Outcome:
    """They go by the files, as the last save may have failed, or never begun."""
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
