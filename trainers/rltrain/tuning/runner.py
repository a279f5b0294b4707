"""Runs the jobs of a phase in parallel, prunes weak trials, and shows progress."""

import contextlib
import logging
import threading
import time
from multiprocessing.connection import wait

import attrs
from optuna.exceptions import UpdateFinishedTrialError
from rich.console import Console
from rich.progress import Progress, TaskID

from rltrain.errors import EnvError, UserError
from rltrain.tuning.phases import Job, Phase
from rltrain.tuning.search_config import SearchConfig
from rltrain.tuning.study import HEARTBEAT_SECONDS
from rltrain.tuning.trial_process import STAGES, InterimScore, TrainingProcess, TrialResult

log = logging.getLogger(__name__)

POLL_SECONDS = 1.0
MAX_FAILED_STARTS = 10  # the search fails after this many consecutive runs that fail before their first step


@attrs.define(eq=False)
class _Run:
    """A job that this process has started."""

    job: Job
    process: TrainingProcess
    bar: TaskID


class Runner:
    """Trains up to `jobs` trials in parallel. It sets `stop` if the user ends one, as with the Editor's Stop."""

    def __init__(self, phase: Phase, setup: SearchConfig, jobs: int, stop: threading.Event) -> None:
        self._phase = phase
        self._setup = setup
        self._jobs = jobs
        self._stop = stop
        self._runs: list[_Run] = []
        self._last_beat = time.monotonic()
        self._failed_starts = 0
        console = Console(stderr=True)
        is_drawn = console.is_terminal and not setup.is_started_by_hand
        self._bars = Progress(console=console, transient=True, redirect_stdout=False, disable=not is_drawn)

    def run(self) -> None:
        with self._bars, contextlib.closing(self):
            overall = self._bars.add_task(self._phase.title)
            has_logged_wait = False
            while not self._stop.is_set():
                self._phase.shared.fail_lost_trials()
                finished, total = self._phase.progress()
                self._bars.update(overall, completed=finished, total=total)
                if finished >= total and not self._runs:
                    return
                while len(self._runs) < self._jobs and (job := self._phase.next_job()):
                    self._start(job)
                if not (self._runs or has_logged_wait):
                    has_logged_wait = True
                    log.info("Waiting for the runs of other processes that share this search.")
                self._listen()

    def close(self) -> None:
        for run in self._runs:
            run.process.interrupt()
        for run in self._runs:
            run.process.close()
        for run in self._runs:
            self._phase.shared.end(run.job.trial, TrialResult("interrupted"))

    def _start(self, job: Job) -> None:
        setup = self._setup
        config = setup.for_run(job.values, job.name, job.seed, job.steps, is_parallel=self._jobs > 1)
        shown = ", ".join(f"{_short(path)} {value}" for path, value in job.values.items())
        log.info("%s starts: %s", job.name, shown or "the config as given")
        # A run that the user starts by hand prints to the terminal, so that the user sees "Press Play".
        log_file = None if setup.is_started_by_hand else setup.folder / f"{job.name}.log"
        process = TrainingProcess(config, setup.behavior_name, log_file)
        self._runs.append(_Run(job, process, self._bars.add_task(job.name, total=STAGES)))

    def _listen(self) -> None:
        """Handle messages from the trials' processes until one ends or a heartbeat is due. With none, wait briefly."""
        if not self._runs:
            self._stop.wait(POLL_SECONDS)
        while self._runs and not self._stop.is_set():
            if time.monotonic() - self._last_beat > HEARTBEAT_SECONDS:
                self._last_beat = time.monotonic()
                for run in self._runs:
                    self._phase.shared.heartbeat(run.job.trial)
                return
            ready = wait([run.process.connection for run in self._runs], POLL_SECONDS)
            for run in [run for run in self._runs if run.process.connection in ready]:
                match run.process.receive():
                    case InterimScore() as report:
                        run.process.answer(self._should_continue(run, report))
                    case TrialResult() as ending:
                        self._end(run, ending)
                        return

    def _should_continue(self, run: _Run, report: InterimScore) -> bool:
        self._bars.update(run.bar, completed=report.stage)
        if report.score is None:
            return True
        self._bars.update(run.bar, description=f"{run.job.name}, score {report.score:.4g}")
        try:
            run.job.trial.report(report.score, report.stage)
        except UpdateFinishedTrialError:  # another process has marked the trial as lost
            return False
        return not (run.job.is_draw and self._setup.tuning.prune and run.job.trial.should_prune())

    def _end(self, run: _Run, ending: TrialResult) -> None:
        """Store a trial's result. An interrupted trial stays in `_runs`, so that `close` marks it to be run again."""
        if ending.outcome == "interrupted" or (self._stop.is_set() and ending.outcome == "failed"):
            self._stop.set()
            return
        self._failed_starts = self._failed_starts + 1 if ending.start_error else 0
        if error := ending.start_error:
            if not run.job.is_draw or isinstance(error, EnvError) or self._failed_starts >= MAX_FAILED_STARTS:
                raise error  # the sampled values are not the cause, so every run would fail
            ending = attrs.evolve(ending, outcome="invalid")
        if ending.is_unscorable and not any(each.score is not None for each in self._phase.shared.entries()):
            raise UserError(f"The search stops after {run.job.name}, as trials cannot be ranked. {ending.problem}")
        self._phase.shared.end(run.job.trial, ending)
        self._runs.remove(run)
        run.process.close()
        self._bars.remove_task(run.bar)
        if ending.problem:
            where = f" See {run.process.log_file}" if run.process.log_file else ""
            result = f"{'failed' if ending.outcome == 'failed' else 'is invalid'}. {ending.problem}{where}"
        else:
            result = f"{'is pruned at' if ending.outcome == 'pruned' else 'scores'} {ending.score:.4g}"
        log.info("[%d/%d] %s %s", *self._phase.progress(), run.job.name, result)


def _short(path: str) -> str:
    return path.removeprefix("hyperparameters.").removeprefix("network_settings.").removeprefix("reward_signals.")
