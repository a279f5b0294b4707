"""What a search runs next, with the endings of its runs given by the test."""

import time
from pathlib import Path

import optuna
import pytest

from helpers import write_config
from rltrain import UserError
from rltrain.tuning.phases import Confirmation, Trials
from rltrain.tuning.search_config import SearchConfig
from rltrain.tuning.study import SILENT_SECONDS, SharedStudy
from rltrain.tuning.trial_process import TrialResult

pytestmark = pytest.mark.filterwarnings("ignore::optuna.exceptions.ExperimentalWarning")

RATES = {"hyperparameters.learning_rate": {"low": 1e-4, "high": 1e-2}}


def phases_of(ranges=RATES, **tuning):
    setup = SearchConfig(Path(write_config(top={"tuning": {"default_ranges": False, "ranges": ranges, **tuning}})), [])
    storage = optuna.storages.InMemoryStorage()
    trials = Trials(SharedStudy(storage, "trials"), setup, seed=1)
    return trials, lambda: Confirmation(SharedStudy(storage, "confirmation"), setup, 1, trials)


def carry_out(phase, score_of):
    jobs = []
    while job := phase.next_job():
        score = score_of(job)
        phase.shared.end(job.trial, TrialResult("failed" if score is None else "complete", score))
        jobs.append(job)
    return jobs


def test_invalid_draws_do_not_count():
    trials, _ = phases_of({"hyperparameters.batch_size": [16, 1000, 2000]}, trials=8)
    jobs = carry_out(trials, lambda job: 0)
    assert [job.values for job in jobs] == [{}] + [{"hyperparameters.batch_size": 16}] * 7
    assert "invalid" in {entry.outcome for entry in trials.shared.entries()}


def test_ranges_with_no_valid_draw_are_refused():
    trials, _ = phases_of({"hyperparameters.batch_size": [1000]})
    with pytest.raises(UserError, match=r"draws in a row were invalid.*above buffer_size"):
        carry_out(trials, lambda job: 0)


def test_later_draws_gather_near_the_best_value():
    def distance(job):
        return abs(job.values.get("hyperparameters.learning_rate", 0) - 0.008)

    trials, _ = phases_of(trials=30)
    distances = [distance(job) for job in carry_out(trials, lambda job: -distance(job))]
    assert sum(distances[-10:]) / 10 < 0.0017  # half of what random draws give


@pytest.mark.parametrize(("silence", "outcome"), [(0, "running"), (SILENT_SECONDS + 1, "interrupted")])
def test_another_machines_trial_is_taken_over_only_after_its_silence(silence, outcome):
    trials, _ = phases_of()
    trials.next_job()
    theirs = trials.next_job()
    theirs.trial.set_user_attr("owner", {"host": "elsewhere", "seen": time.time() - silence})
    trials.shared.fail_lost_trials()
    assert [entry.outcome for entry in trials.shared.entries()] == ["running", outcome]
    ours = trials.next_job()
    assert (ours.values == theirs.values) == bool(silence)
    assert (ours.seed == theirs.seed) == bool(silence)
    assert trials.next_job().values != theirs.values


def test_the_ending_of_a_trial_that_was_given_up_is_ignored():
    trials, _ = phases_of()
    job = trials.next_job()
    job.trial.set_user_attr("owner", {"host": "elsewhere", "seen": 0})
    trials.shared.fail_lost_trials()
    trials.shared.end(job.trial, TrialResult("complete", 1.0))
    assert trials.progress() == (0, 30)


def test_the_best_and_the_given_config_train_again_on_fresh_seeds_to_max_steps():
    trials, confirmation_of = phases_of(trials=5, steps=100, finalists=2, seeds=2)
    searched = carry_out(trials, lambda job: job.trial.number)
    confirmation = confirmation_of()
    confirmed = carry_out(confirmation, lambda job: None if job.trial.number == 0 else 2.0)
    assert {job.seed for job in searched}.isdisjoint(job.seed for job in confirmed)
    assert {job.steps for job in searched} == {100}
    assert {job.steps for job in confirmed} == {None}
    assert {each.trial: each.mean for each in confirmation.finalists()} == {4: None, 3: 2.0, 0: 2.0}
