"""An Optuna study that several processes share, any of which may be killed."""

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
from rltrain.tuning.process import Ending
from rltrain.tuning.space import Values

HEARTBEAT_SECONDS = 30
SILENT_SECONDS = 300  # after which another machine's run counts as lost

# Optuna's sampler steers away from pruned trials, but learns nothing from those that it is told have failed.
_STATES = {"complete": TrialState.COMPLETE, "interrupted": TrialState.FAIL}


@attrs.frozen
class Entry:
    """A run as the study has it. `outcome` is "running" until it has one."""

    number: int
    outcome: str
    values: Values
    seed: int | None
    score: float | None
    problem: str | None
    candidate: int | None  # the trial that it confirms

    @property
    def is_settled(self) -> bool:
        return self.outcome in ("complete", "pruned", "failed")


class Ledger:
    """Each running trial names its process and has a heartbeat, so that a lost one can be told from a slow one."""

    def __init__(self, storage: optuna.storages.BaseStorage, name: str) -> None:
        self.study = optuna.create_study(storage=storage, study_name=name, direction="maximize", load_if_exists=True)

    def entries(self) -> list[Entry]:
        return [_entry(trial) for trial in self.study.get_trials(deepcopy=False) if "owner" in trial.user_attrs]

    def begin(self) -> optuna.Trial:
        trial = self.study.ask()
        self.beat(trial)
        return trial

    def beat(self, trial: optuna.Trial) -> None:
        process = psutil.Process()
        owner = {"host": socket.gethostname(), "pid": process.pid, "born": process.create_time(), "seen": time.time()}
        with contextlib.suppress(UpdateFinishedTrialError):
            trial.set_user_attr("owner", owner)

    def end(self, trial: optuna.Trial, ending: Ending) -> None:
        """Does nothing if another process has given the trial up for lost."""
        with contextlib.suppress(UpdateFinishedTrialError):
            trial.set_user_attr("ending", {"outcome": ending.outcome, "score": ending.score, "problem": ending.problem})
            state = _STATES.get(ending.outcome, TrialState.PRUNED)
            self.study.tell(trial, ending.score if state == TrialState.COMPLETE else None, state, skip_if_finished=True)

    def give_up_lost_runs(self) -> None:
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
            "as postgresql://user@host/name, whose driver must be installed. Without it, study.db must be whole."
        ) from error


@contextlib.contextmanager
def explaining_storage_errors() -> Iterator[None]:
    try:
        yield
    except (StorageInternalError, sqlalchemy.exc.SQLAlchemyError) as error:
        raise RltrainError(
            f"The search's database failed: {first_line(error.__cause__ or error)}. "
            "Once it works again, the same command goes on from there."
        ) from error


def _entry(trial: optuna.trial.FrozenTrial) -> Entry:
    notes = trial.user_attrs
    unended = {TrialState.RUNNING: "running", TrialState.FAIL: "interrupted"}.get(trial.state)
    ending = {"outcome": unended, "score": None, "problem": None} if unended else notes["ending"]
    run = notes.get("run", {})
    return Entry(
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
