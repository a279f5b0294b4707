"""The two phases of a search, each of which says what to run next: the trials, and the confirmation of the best."""

import abc
import statistics

import attrs
import optuna

from rltrain.errors import UserError
from rltrain.tuning.ledger import Entry, Ledger
from rltrain.tuning.process import Ending
from rltrain.tuning.space import Values
from rltrain.tuning.subject import Subject

MOST_INVALID_DRAWS = 50  # in a row
FRESH_SEEDS = 1_000_000_000  # above the search's seed, and so beyond those of its trials and their environments
SEED_SPACING = 1000  # as a run's environments count up from its seed


@attrs.frozen
class Job:
    """A run to start. With no `values`, it is the config as given."""

    trial: optuna.Trial
    name: str
    values: Values
    seed: int
    steps: int | None = None
    is_draw: bool = False  # only those are pruned, or blamed for a start that fails


class Phase(abc.ABC):
    """All its state is in the ledger, so any process can take it up at any point."""

    title: str

    def __init__(self, ledger: Ledger, subject: Subject, seed: int) -> None:
        self.ledger = ledger
        self._subject = subject
        self._seed = seed

    @abc.abstractmethod
    def progress(self) -> tuple[int, int]:
        """How many runs are settled, and of how many."""

    @abc.abstractmethod
    def next_job(self) -> Job | None:
        """None if all are settled or running."""


class Trials(Phase):
    """The config as given, then random draws, then draws by TPE. An interrupted trial is run again."""

    title = "Trials"

    def progress(self) -> tuple[int, int]:
        entries = self.ledger.entries()
        settled = sum(entry.is_settled for entry in entries)
        running = sum(entry.outcome == "running" for entry in entries)
        return settled, max(self._subject.tuning.trials, settled + running)

    def next_job(self) -> Job | None:
        tuning = self._subject.tuning
        entries = self.ledger.entries()
        taken = [entry for entry in entries if entry.is_settled or entry.outcome == "running"]
        if len(taken) >= tuning.trials:
            return None
        if all(entry.values for entry in taken):
            return self._job(self.ledger.begin(), {}, self._seed)
        seeds = {entry.seed for entry in entries if entry.outcome != "interrupted"}
        lost = next((each for each in entries if each.values and each.seed not in seeds | {None}), None)
        if lost:
            self.ledger.study.enqueue_trial(self.ledger.study.trials[lost.number].params)
        trial, values = self._valid_draw()
        if lost and lost.seed is not None and lost.values == values:  # unless another process got there first
            return self._job(trial, values, lost.seed)
        return self._job(trial, values, self._seed + SEED_SPACING * trial.number)

    def best(self, count: int) -> list[Entry]:
        complete = [entry for entry in self.ledger.entries() if entry.outcome == "complete"]
        return sorted(complete, key=lambda entry: -(entry.score or 0))[:count]

    def _job(self, trial: optuna.Trial, values: Values, seed: int) -> Job:
        trial.set_user_attr("run", {"values": values, "seed": seed})
        return Job(trial, f"trial-{trial.number}", values, seed, self._subject.tuning.steps, is_draw=bool(values))

    def _valid_draw(self) -> tuple[optuna.Trial, Values]:
        study = self.ledger.study
        study.pruner = optuna.pruners.MedianPruner(n_startup_trials=3, n_warmup_steps=3)
        random_trials = min(max(self._subject.tuning.trials // 3, 4), 10)
        for _ in range(MOST_INVALID_DRAWS):
            trial = self.ledger.begin()
            # Seeded by the trial, so that neither a resume nor another machine repeats a draw.
            study.sampler = optuna.samplers.TPESampler(
                seed=self._seed + trial.number,
                n_startup_trials=random_trials,
                multivariate=True,
                group=True,
            )
            values = self._subject.space.draw(trial)
            try:
                self._subject.with_values(values)
                return trial, values
            except UserError as error:
                problem = str(error)
                trial.set_user_attr("run", {"values": values})
                self.ledger.end(trial, Ending("invalid", problem=problem))
        raise UserError(f"{MOST_INVALID_DRAWS} draws in a row were invalid. Change tuning.ranges. The last: {problem}")


@attrs.frozen
class Finalist:
    """A trial's settings, trained to `max_steps` on each fresh seed. A run that failed has the score None."""

    trial: int
    values: Values
    trial_score: float | None
    scores: list[float | None]

    @property
    def mean(self) -> float | None:
        """None if a run failed, as such settings are not to be relied on."""
        scores = [score for score in self.scores if score is not None]
        return statistics.fmean(scores) if scores and scores == self.scores else None


class Confirmation(Phase):
    """The best trials owe part of their score to luck. So they and the config as given train again, on new seeds."""

    title = "Confirmation"

    def __init__(self, ledger: Ledger, subject: Subject, seed: int, trials: Trials) -> None:
        super().__init__(ledger, subject, seed)
        best = trials.best(subject.tuning.finalists)
        given = [entry for entry in trials.ledger.entries() if entry.is_settled and not entry.values][:1]
        self._candidates = best + [entry for entry in given if entry not in best]
        self._seeds = [seed + FRESH_SEEDS + SEED_SPACING * index for index in range(subject.tuning.seeds)]

    def progress(self) -> tuple[int, int]:
        return sum(len(each.scores) for each in self.finalists()), len(self._candidates) * len(self._seeds)

    def next_job(self) -> Job | None:
        taken = {(entry.candidate, entry.seed) for entry in self.ledger.entries() if entry.outcome != "interrupted"}
        for seed in self._seeds:
            for candidate in self._candidates:
                if (candidate.number, seed) not in taken:
                    trial = self.ledger.begin()
                    trial.set_user_attr(
                        "run", {"values": candidate.values, "seed": seed, "candidate": candidate.number}
                    )
                    return Job(trial, f"confirm-{trial.number}-of-trial-{candidate.number}", candidate.values, seed)
        return None

    def finalists(self) -> list[Finalist]:
        """In the order of their trials' scores."""
        scores = {(entry.candidate, entry.seed): entry.score for entry in self.ledger.entries() if entry.is_settled}
        found = []
        for each in self._candidates:
            own = [scores[each.number, seed] for seed in self._seeds if (each.number, seed) in scores]
            found.append(Finalist(each.number, each.values, each.score, own))
        return found
