"""Chooses the next run in each phase of a search: first the trials, then the confirmation of the best ones."""

import abc
import statistics

import attrs
import optuna

from rltrain.errors import UserError
from rltrain.tuning.search_config import SearchConfig
from rltrain.tuning.search_space import Values
from rltrain.tuning.study import SharedStudy, TrialRecord
from rltrain.tuning.trial_process import TrialResult

MAX_INVALID_DRAWS = 50  # the search fails after this many consecutive invalid samples of hyperparameters
FRESH_SEEDS = 1_000_000_000  # added to the search's seed, so that confirmation runs share no seed with trials
SEED_SPACING = 1000  # the gap between two runs' seeds, as the envs of one run use consecutive seeds


@attrs.frozen
class Job:
    """A run to start. If `values` is empty, it trains the config as given."""

    trial: optuna.Trial
    name: str
    values: Values
    seed: int
    steps: int | None = None
    is_draw: bool = False  # whether Optuna chose the values; only such a run can be pruned or be invalid


class Phase(abc.ABC):
    """One phase of a search. All its state is in the Optuna study, so any process can continue it."""

    title: str

    def __init__(self, shared: SharedStudy, setup: SearchConfig, seed: int) -> None:
        self.shared = shared
        self._setup = setup
        self._seed = seed

    @abc.abstractmethod
    def progress(self) -> tuple[int, int]:
        """Return the number of finished runs, and the total number."""

    @abc.abstractmethod
    def next_job(self) -> Job | None:
        """Return the next run to start, or None if all runs have finished or are running."""


class Trials(Phase):
    """The first phase: tries the user's config unchanged, then random values, then values from Optuna's TPE.

    An interrupted trial is run again.
    """

    title = "Trials"

    def progress(self) -> tuple[int, int]:
        entries = self.shared.entries()
        finished = sum(entry.is_counted for entry in entries)
        running = sum(entry.outcome == "running" for entry in entries)
        return finished, max(self._setup.tuning.trials, finished + running)

    def next_job(self) -> Job | None:
        tuning = self._setup.tuning
        entries = self.shared.entries()
        taken = [entry for entry in entries if entry.is_counted or entry.outcome == "running"]
        if len(taken) >= tuning.trials:
            return None
        if all(entry.values for entry in taken):
            return self._job(self.shared.begin(), {}, self._seed)
        seeds = {entry.seed for entry in entries if entry.outcome != "interrupted"}
        lost = next((each for each in entries if each.values and each.seed not in seeds | {None}), None)
        if lost:
            self.shared.study.enqueue_trial(self.shared.study.trials[lost.number].params)
        trial, values = self._valid_draw()
        # Repeat the interrupted trial with its old seed, unless another process has taken it from the queue first.
        if lost and lost.seed is not None and lost.values == values:
            return self._job(trial, values, lost.seed)
        return self._job(trial, values, self._seed + SEED_SPACING * trial.number)

    def best(self, count: int) -> list[TrialRecord]:
        complete = [entry for entry in self.shared.entries() if entry.outcome == "complete"]
        return sorted(complete, key=lambda entry: -(entry.score or 0))[:count]

    def _job(self, trial: optuna.Trial, values: Values, seed: int) -> Job:
        trial.set_user_attr("run", {"values": values, "seed": seed})
        return Job(trial, f"trial-{trial.number}", values, seed, self._setup.tuning.steps, is_draw=bool(values))

    def _valid_draw(self) -> tuple[optuna.Trial, Values]:
        study = self.shared.study
        study.pruner = optuna.pruners.MedianPruner(n_startup_trials=3, n_warmup_steps=3)
        random_trials = min(max(self._setup.tuning.trials // 3, 4), 10)
        for _ in range(MAX_INVALID_DRAWS):
            trial = self.shared.begin()
            # The seed depends on the trial's number, so that a resume or another machine does not repeat a draw.
            study.sampler = optuna.samplers.TPESampler(
                seed=self._seed + trial.number,
                n_startup_trials=random_trials,
                multivariate=True,
                group=True,
            )
            values = self._setup.space.draw(trial)
            try:
                self._setup.with_values(values)
                return trial, values
            except UserError as error:
                problem = str(error)
                trial.set_user_attr("run", {"values": values})
                self.shared.end(trial, TrialResult("invalid", problem=problem))
        raise UserError(f"{MAX_INVALID_DRAWS} draws in a row were invalid. Change tuning.ranges. The last: {problem}")


@attrs.frozen
class Finalist:
    """One of the best trials, with its score on each fresh seed. A failed run has the score None."""

    trial: int
    values: Values
    trial_score: float | None
    scores: list[float | None]

    @property
    def mean(self) -> float | None:
        """The mean score on fresh seeds, or None if any run failed."""
        scores = [score for score in self.scores if score is not None]
        return statistics.fmean(scores) if scores and scores == self.scores else None


class Confirmation(Phase):
    """The second phase: trains the best trials and the user's config again on new seeds, to rule out luck."""

    title = "Confirmation"

    def __init__(self, shared: SharedStudy, setup: SearchConfig, seed: int, trials: Trials) -> None:
        super().__init__(shared, setup, seed)
        best = trials.best(setup.tuning.finalists)
        given = [entry for entry in trials.shared.entries() if entry.is_counted and not entry.values][:1]
        self._candidates = best + [entry for entry in given if entry not in best]
        self._seeds = [seed + FRESH_SEEDS + SEED_SPACING * index for index in range(setup.tuning.seeds)]

    def progress(self) -> tuple[int, int]:
        return sum(len(each.scores) for each in self.finalists()), len(self._candidates) * len(self._seeds)

    def next_job(self) -> Job | None:
        taken = {(entry.candidate, entry.seed) for entry in self.shared.entries() if entry.outcome != "interrupted"}
        for seed in self._seeds:
            for candidate in self._candidates:
                if (candidate.number, seed) not in taken:
                    trial = self.shared.begin()
                    trial.set_user_attr(
                        "run", {"values": candidate.values, "seed": seed, "candidate": candidate.number}
                    )
                    return Job(trial, f"confirm-{trial.number}-of-trial-{candidate.number}", candidate.values, seed)
        return None

    def finalists(self) -> list[Finalist]:
        """Return the finalists, best trial score first."""
        scores = {(entry.candidate, entry.seed): entry.score for entry in self.shared.entries() if entry.is_counted}
        found = []
        for each in self._candidates:
            own = [scores[each.number, seed] for seed in self._seeds if (each.number, seed) in scores]
            found.append(Finalist(each.number, each.values, each.score, own))
        return found
