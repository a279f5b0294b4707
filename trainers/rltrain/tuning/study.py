"""Stores a search's trials in an Optuna study that several processes share. Detects trials whose process died."""

import contextlib
import socket
import time
from collections.abc import Iterator
from typing import Any

import attrs
import optuna
import psutil
import sqlalchemy
from optuna.exceptions import StorageInternalError, UpdateFinishedTrialError
from optuna.trial import TrialState

from rltrain.errors import RltrainError, UserError, first_line
from rltrain.tuning.search_space import Values
from rltrain.tuning.trial_process import TrialResult

HEARTBEAT_SECONDS = 30
SILENT_SECONDS = 300  # a trial on another machine counts as dead after this long without a heartbeat

# Failed trials are stored as pruned, because Optuna's sampler learns from pruned trials but ignores failed ones.
_STATES = {"complete": TrialState.COMPLETE, "interrupted": TrialState.FAIL}


@attrs.frozen
class TrialRecord:
    """One run, as the study stores it. `outcome` is "running" until the run ends."""

    number: int
    outcome: str
    values: Values
    seed: int | None
    score: float | None
    problem: str | None
    candidate: int | None  # for a confirmation run, the number of the trial that it repeats

    @property
    def is_counted(self) -> bool:
        """Whether the run counts toward `tuning.trials`. Invalid and interrupted runs are replaced."""
        return self.outcome in ("complete", "pruned", "failed")


class SharedStudy:
    """An Optuna study in which each running trial stores its process id and a heartbeat.

    Optuna's own heartbeat would detect a killed search only after a timeout. The process id detects it at once.
    """

    def __init__(self, storage: optuna.storages.BaseStorage, name: str) -> None:
        self.study = optuna.create_study(storage=storage, study_name=name, direction="maximize", load_if_exists=True)

    def entries(self) -> list[TrialRecord]:
        return [_entry(trial) for trial in self.study.get_trials(deepcopy=False) if "owner" in trial.user_attrs]

    def begin(self) -> optuna.Trial:
        trial = self.study.ask()
        self.heartbeat(trial)
        return trial

    def heartbeat(self, trial: optuna.Trial) -> None:
        process = psutil.Process()
        owner = {"host": socket.gethostname(), "pid": process.pid, "born": process.create_time(), "seen": time.time()}
        with contextlib.suppress(UpdateFinishedTrialError):
            trial.set_user_attr("owner", owner)

    def end(self, trial: optuna.Trial, ending: TrialResult) -> None:
        """Store a trial's result, unless another process has already marked the trial as dead."""
        with contextlib.suppress(UpdateFinishedTrialError):
            trial.set_user_attr("ending", {"outcome": ending.outcome, "score": ending.score, "problem": ending.problem})
            state = _STATES.get(ending.outcome, TrialState.PRUNED)
            self.study.tell(trial, ending.score if state == TrialState.COMPLETE else None, state, skip_if_finished=True)

    def fail_lost_trials(self) -> None:
        for trial in self.study.get_trials(deepcopy=False, states=[TrialState.RUNNING]):
            if "owner" in trial.user_attrs and _is_lost(trial.user_attrs["owner"]):
                with contextlib.suppress(UpdateFinishedTrialError):
                    self.study.tell(trial.number, state=TrialState.FAIL, skip_if_finished=True)


def open_storage(url: str) -> optuna.storages.RDBStorage:
    try:
        return optuna.storages.RDBStorage(url)
    except (ImportError, RuntimeError, ValueError, sqlalchemy.exc.SQLAlchemyError) as error:
        raise UserError(
            f"Cannot open the search's database: {first_line(error.__cause__ or error)}. --storage takes a URL such "
            "as postgresql://user@host/name, whose driver must be installed. "
            "Without --storage, check that study.db is not damaged."
        ) from error


@contextlib.contextmanager
def explaining_storage_errors() -> Iterator[None]:
    try:
        yield
    except (StorageInternalError, sqlalchemy.exc.SQLAlchemyError) as error:
        raise RltrainError(
            f"The search's database failed: {first_line(error.__cause__ or error)}. "
            "Once it works again, run the same command to continue."
        ) from error


def _entry(trial: optuna.trial.FrozenTrial) -> TrialRecord:
    notes = trial.user_attrs
    unended = {TrialState.RUNNING: "running", TrialState.FAIL: "interrupted"}.get(trial.state)
    ending = {"outcome": unended, "score": None, "problem": None} if unended else notes["ending"]
    run = notes.get("run", {})
    return TrialRecord(
        trial.number, values=run.get("values", {}), seed=run.get("seed"), candidate=run.get("candidate"), **ending
    )


def _is_lost(owner: dict[str, Any]) -> bool:
    if owner["host"] != socket.gethostname():
        return time.time() - owner["seen"] > SILENT_SECONDS
    try:
        process = psutil.Process(owner["pid"])
        return process.status() == psutil.STATUS_ZOMBIE or abs(process.create_time() - owner["born"]) > 2
    except psutil.NoSuchProcess:
        return True
