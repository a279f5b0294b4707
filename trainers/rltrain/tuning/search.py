"""Runs a search: opens or continues its studies, runs the trials and the confirmation, and writes the config."""

import logging
import secrets
import threading
import warnings
from pathlib import Path

import attrs
import filelock
import optuna

from rltrain.config import changes
from rltrain.config.loading import to_yaml
from rltrain.errors import RltrainError, UserError
from rltrain.run.interrupts import stop_on_signals
from rltrain.store.files import cure_for, write_for_user
from rltrain.tuning.phases import Confirmation, Finalist, Trials
from rltrain.tuning.runner import Runner
from rltrain.tuning.search_config import SearchConfig
from rltrain.tuning.study import SharedStudy, TrialRecord, explaining_storage_errors, open_storage

log = logging.getLogger(__name__)

LOCK = ".search.lock"


@attrs.frozen
class Result:
    """The result of a search. If the search was stopped, only `trials` is filled in."""

    trials: list[TrialRecord]
    finalists: list[Finalist] = attrs.Factory(list)  # the winner first
    config: Path | None = None


def tune(setup: SearchConfig, jobs: int = 1, storage_url: str | None = None, out: Path | None = None) -> Result:
    optuna.logging.set_verbosity(optuna.logging.ERROR)
    warnings.filterwarnings("ignore", category=optuna.exceptions.ExperimentalWarning)
    if jobs > 1 and setup.is_started_by_hand:
        log.warning("You start this environment yourself, so trials run one after another. A build allows --jobs.")
        jobs = 1
    stop = threading.Event()
    with explaining_storage_errors(), stop_on_signals(stop):
        with _locked(setup.folder):
            storage = open_storage(storage_url or f"sqlite:///{(setup.folder / 'study.db').as_posix()}")
            shared, seed = _join(storage, setup)
            setup.keep_copy()
        trials = Trials(shared, setup, seed)
        _announce(setup, trials)
        Runner(trials, setup, jobs, stop).run()
        if not stop.is_set() and not trials.best(1):
            problem = [entry.problem for entry in shared.entries() if entry.outcome == "failed"][-1]
            raise RltrainError(f"Every trial failed. Their logs are in {setup.folder}. The last: {problem}")
        confirmation = Confirmation(SharedStudy(storage, f"{setup.name}-confirmation"), setup, seed, trials)
        Runner(confirmation, setup, jobs, stop).run()
        if stop.is_set():
            log.info("Stopped. Run the same command again to continue.")
            return Result(shared.entries())
        finalists = _ranked(confirmation.finalists(), setup)
        out = out or setup.folder / "tuned.yaml"
        with _locked(setup.folder):
            write_for_user(out, _ready_config(setup, finalists[0]))
        return Result(shared.entries(), finalists, out)


def _locked(folder: Path) -> filelock.AcquireReturnProxy:
    """Lock the search's folder, as several processes may work on the same search."""
    try:
        folder.mkdir(parents=True, exist_ok=True)
        return filelock.FileLock(folder / LOCK).acquire()
    except OSError as error:
        raise RltrainError(f"Cannot write to {folder}: {error.strerror}. {cure_for(error)}") from error


def _join(storage: optuna.storages.BaseStorage, setup: SearchConfig) -> tuple[SharedStudy, int]:
    """Open or create the study, and return it with the search's seed.

    A changed config starts the study again if no trial has finished or is running. Otherwise it raises UserError.
    """
    shared = SharedStudy(storage, setup.name)
    shared.fail_lost_trials()
    settings = setup.comparable_settings()
    if search := shared.study.user_attrs.get("search"):
        if not (changed := changes.listed(changes.between(search["config"], settings))):
            return shared, search["seed"]
        if any(entry.is_counted or entry.outcome == "running" for entry in shared.entries()):
            raise UserError(
                f"The search '{setup.name}' began with another config, so its trials could not be compared. "
                f"Undo the change, or choose another --run-id.{changed}"
            )
        optuna.delete_study(study_name=setup.name, storage=storage)
        shared = SharedStudy(storage, setup.name)
    seed = setup.config.env_settings.seed
    seed = secrets.randbelow(10_000) if seed < 0 else seed
    shared.study.set_user_attr("search", {"config": settings, "seed": seed})
    return shared, seed


def _announce(setup: SearchConfig, trials: Trials) -> None:
    finished, total = trials.progress()
    steps = setup.tuning.steps or setup.behavior.planned_steps
    ranges = "".join(f"\n  {path}: {span}" for path, span in setup.space.described().items())
    log.info("%d trials of %s steps in %s, %d of them done.%s", total, f"{steps:,}", setup.folder, finished, ranges)
    if setup.is_started_by_hand:
        log.info("You must start the game again for each run. rltrain will tell you when.")


def _ranked(finalists: list[Finalist], setup: SearchConfig) -> list[Finalist]:
    if not setup.tuning.seeds:
        return finalists
    sound = sorted((each for each in finalists if each.mean is not None), key=lambda each: -(each.mean or 0))
    if not sound:
        raise RltrainError(
            f"Every finalist failed on a fresh seed. Their logs are in {setup.folder}. "
            "Run it again with more --trials or --finalists."
        )
    return sound + [each for each in finalists if each.mean is None]


def _ready_config(setup: SearchConfig, winner: Finalist) -> str:
    changed = "".join(f"#   {path}: {value}\n" for path, value in winner.values.items())
    heading = f"chose:\n{changed}" if changed else "found nothing better than the config as given.\n"
    return f"# rltrain tune {heading}{to_yaml(setup.with_values(winner.values))}"
