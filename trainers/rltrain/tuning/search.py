"""A whole search: opens or continues its studies, runs both phases, and writes the winner's config."""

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
from rltrain.tuning.ledger import Entry, Ledger, explaining_storage_errors, open_storage
from rltrain.tuning.phases import Confirmation, Finalist, Trials
from rltrain.tuning.runner import Runner
from rltrain.tuning.subject import Subject

log = logging.getLogger(__name__)

LOCK = ".search.lock"


@attrs.frozen
class Result:
    """A search that was stopped has only its trials so far."""

    trials: list[Entry]
    finalists: list[Finalist] = attrs.Factory(list)  # the winner first
    config: Path | None = None


def tune(subject: Subject, jobs: int = 1, storage_url: str | None = None, out: Path | None = None) -> Result:
    optuna.logging.set_verbosity(optuna.logging.ERROR)
    warnings.filterwarnings("ignore", category=optuna.exceptions.ExperimentalWarning)
    if jobs > 1 and subject.is_started_by_hand:
        log.warning("You start this environment yourself, so trials run one after another. A build allows --jobs.")
        jobs = 1
    stop = threading.Event()
    with explaining_storage_errors(), stop_on_signals(stop):
        with _locked(subject.folder):
            storage = open_storage(storage_url or f"sqlite:///{(subject.folder / 'study.db').as_posix()}")
            ledger, seed = _join(storage, subject)
            subject.keep_copy()
        trials = Trials(ledger, subject, seed)
        _announce(subject, trials)
        Runner(trials, subject, jobs, stop).run()
        if not stop.is_set() and not trials.best(1):
            problem = [entry.problem for entry in ledger.entries() if entry.outcome == "failed"][-1]
            raise RltrainError(f"Every trial failed. Their logs are in {subject.folder}. The last: {problem}")
        confirmation = Confirmation(Ledger(storage, f"{subject.name}-confirmation"), subject, seed, trials)
        Runner(confirmation, subject, jobs, stop).run()
        if stop.is_set():
            log.info("Stopped. The same command goes on from here.")
            return Result(ledger.entries())
        finalists = _ranked(confirmation.finalists(), subject)
        out = out or subject.folder / "tuned.yaml"
        with _locked(subject.folder):
            write_for_user(out, _ready_config(subject, finalists[0]))
        return Result(ledger.entries(), finalists, out)


def _locked(folder: Path) -> filelock.AcquireReturnProxy:
    """Against other processes of the search, for a moment."""
    try:
        folder.mkdir(parents=True, exist_ok=True)
        return filelock.FileLock(folder / LOCK).acquire()
    except OSError as error:
        raise RltrainError(f"Cannot write to {folder}: {error.strerror}. {cure_for(error)}") from error


def _join(storage: optuna.storages.BaseStorage, subject: Subject) -> tuple[Ledger, int]:
    """With the search's seed. Until a trial has counted, the config is free to change."""
    ledger = Ledger(storage, subject.name)
    ledger.give_up_lost_runs()
    identity = subject.identity()
    if search := ledger.study.user_attrs.get("search"):
        if not (changed := changes.listed(changes.between(search["config"], identity))):
            return ledger, search["seed"]
        if any(entry.is_settled or entry.outcome == "running" for entry in ledger.entries()):
            raise UserError(
                f"The search '{subject.name}' began with another config, so its trials would not compare. "
                f"Undo the change, or choose another --run-id.{changed}"
            )
        optuna.delete_study(study_name=subject.name, storage=storage)
        ledger = Ledger(storage, subject.name)
    seed = subject.config.env_settings.seed
    seed = secrets.randbelow(10_000) if seed < 0 else seed
    ledger.study.set_user_attr("search", {"config": identity, "seed": seed})
    return ledger, seed


def _announce(subject: Subject, trials: Trials) -> None:
    settled, total = trials.progress()
    steps = subject.tuning.steps or subject.behavior.max_steps
    ranges = "".join(f"\n  {path}: {span}" for path, span in subject.space.described().items())
    log.info("%d trials of %s steps in %s, %d of them done.%s", total, f"{steps:,}", subject.folder, settled, ranges)
    if subject.is_started_by_hand:
        log.info("Each run needs the game started anew. A line will say when.")


def _ranked(finalists: list[Finalist], subject: Subject) -> list[Finalist]:
    if not subject.tuning.seeds:
        return finalists
    sound = sorted((each for each in finalists if each.mean is not None), key=lambda each: -(each.mean or 0))
    if not sound:
        raise RltrainError(
            f"Every finalist failed on a fresh seed. Their logs are in {subject.folder}. "
            "Go on with more --trials or --finalists."
        )
    return sound + [each for each in finalists if each.mean is None]


def _ready_config(subject: Subject, winner: Finalist) -> str:
    changed = "".join(f"#   {path}: {value}\n" for path, value in winner.values.items())
    heading = f"chose:\n{changed}" if changed else "found nothing better than the config as given.\n"
    return f"# rltrain tune {heading}{to_yaml(subject.with_values(winner.values))}"
