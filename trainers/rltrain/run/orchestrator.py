"""The training loop: collect, record, update, report, checkpoint."""

from __future__ import annotations

import contextlib
import logging
import threading
import time
from collections.abc import Callable

from rltrain.config.settings import Config
from rltrain.envs.base import Stopped
from rltrain.errors import RltrainError
from rltrain.networks.sharing import Peers
from rltrain.run import hardware
from rltrain.run.behavior import Behavior
from rltrain.run.collector import Block, Orders, Report, Source
from rltrain.run.curriculum import Curriculum
from rltrain.run.folder import RunFolder
from rltrain.run.records import NoRecords, Records
from rltrain.run.roster import Roster
from rltrain.run.self_play import League
from rltrain.run.timing import Timing

log = logging.getLogger(__name__)

Watcher = Callable[["Orchestrator", Report], None]


class Orchestrator:
    """Steps many behaviors, each with its own trainer. Watchers are called after each pass of the loop."""

    def __init__(self, config: Config, folder: RunFolder, stop: threading.Event, peers: Peers | None = None) -> None:
        self.config, self.stop, self._peers = config, stop, peers
        self.leads = not (peers and peers.index)  # of several learners, the first writes and decides when to stop
        self.roster = Roster(config, folder)
        self.curriculum = Curriculum(config.environment_parameters, self.roster.saved.values())
        self.orders = Orders(parameters=self.curriculum.values)
        self.league = League(self.orders)
        self.records = (Records if self.leads else NoRecords)(config, folder, self.curriculum, self.league)
        self.behaviors: dict[str, Behavior] = {}
        self.watchers: list[Watcher] = []
        self.timing = Timing()
        self.plays_on_a_thread = False
        self._waiting_since: float | None = None
        self._threads: dict[str, int] = {}

    def run(self, source: Source) -> None:
        """Whatever ends it but a second Ctrl-C, what has been learned is saved."""
        for name in self.curriculum.lessons:
            self.curriculum.announce(name)
        with contextlib.closing(self.records):
            try:
                while not (self.stop.is_set() or self._is_done()):
                    self.step(source.collect(self.orders))
            except Stopped:
                pass
            except (Exception, SystemExit):  # a game may call sys.exit when its window is closed
                try:
                    self._finish()
                except RltrainError as error:
                    log.warning("%s", error)
                raise
            self._finish()

    def step(self, report: Report) -> None:
        if report.newcomers:
            self._welcome(report)
        self.timing.seconds["env"] += report.env_seconds
        self.timing.seconds["inference"] += report.acting_seconds
        for behavior in self.behaviors.values():
            for tag, value, how in () if behavior.is_finished else report.stats:
                behavior.tally.add(tag, [value], how)
            if not behavior.trainer.needs_env:
                self._advance(behavior)
        for block in report.blocks:
            self._record(block)
            self._advance(self.behaviors[block.behavior])
        for watcher in self.watchers:
            watcher(self, report)
        for behavior in self.behaviors.values() if self.leads else ():
            self._apply_stop_rules(behavior)
        self.records.display.refresh(self.behaviors)

    def _advance(self, behavior: Behavior) -> None:
        if behavior.is_ready():
            self._update(behavior)
        if self.records.is_summary_due(behavior):
            self.records.summarize(behavior)
            self._judge(behavior)
        if self.records.is_checkpoint_due(behavior):
            self.records.save(behavior)

    def _welcome(self, report: Report) -> None:
        """All are built before any is opened, so that a misfit leaves the run's folder as it was."""
        new = {name: each for name, each in report.newcomers.items() if name not in self.behaviors}
        self.roster.check_names(list(new), list(self.behaviors))
        self.curriculum.check_names([*self.config.behaviors, *new, *self.behaviors])
        for name in new:
            self.records.folder.check_room_for(name, self.roster.config_of(name).max_steps)
        originals = dict(self.roster.saved)
        trainers = {name: self.roster.trainer_for(name, spec) for name, (spec, _) in new.items()}
        for name, trainer in trainers.items():
            behavior, saved = Behavior(name, trainer), self.roster.saved.pop(name, None)
            if saved:
                behavior.scores.load_state_dict(saved.run["scores"])
            if trainer.config.self_play:
                standing = saved.run["self_play"] if saved else None
                self.league.join(behavior, new[name][1], self.roster.seed_of(name), standing)
            self._fit_to_hardware(behavior)
            log.info(
                "Training '%s' with %s on %s. %s",
                name,
                trainer.config.trainer_type,
                trainer.device,
                trainer.describe(),
            )
            self.records.open(behavior, saved and originals[name])
            self._waiting_since = None
            if not self.behaviors:
                self.timing.start()
            self.behaviors[name], self.orders.assignments[name] = behavior, behavior.assignment

    def _fit_to_hardware(self, behavior: Behavior) -> None:
        trainer, settings = behavior.trainer, self.config.torch_settings
        compiler = hardware.update_compiler(trainer, settings, self.plays_on_a_thread)
        for optimizer in trainer.optimizers():
            optimizer.compiler, optimizer.peers = compiler, self._peers
        behavior.assignment.compiled = hardware.compiles_acting(trainer, settings)
        behavior.assignment.backlog = max(1, trainer.backlog // (self._peers.count if self._peers else 1))
        self._threads[behavior.name] = hardware.update_threads(trainer, settings)

    def _record(self, block: Block) -> None:
        behavior = self.behaviors[block.behavior]
        finished = behavior.observe(block)
        if block.era != self.orders.era:  # played in an earlier lesson, or for another team
            finished = None
        if finished:
            behavior.scores.add(finished.total)
        if behavior.config.self_play:
            self.league.observe(block, finished)
        if met := self.curriculum.advance(behavior.name, behavior.trainer.progress, finished):
            self.orders.parameters = self.curriculum.values
            self.orders.era += 1
            self.orders.resets += any(criteria.require_reset for criteria in met)
            for each in self.behaviors.values():
                each.scores.start_over(each.steps)
                each.trainer.on_new_lesson()

    def _update(self, behavior: Behavior) -> None:
        started = time.perf_counter()
        with hardware.torch_threads(self._threads[behavior.name]):
            behavior.update()
        self.timing.seconds["update"] += time.perf_counter() - started

    def _judge(self, behavior: Behavior) -> None:
        """By its training episodes, unless evaluations do the judging."""
        if self.config.evaluation.every_steps:
            return
        if (score := behavior.scores.score_by_training(behavior.steps)) is not None:
            self.records.judge(behavior, score)

    def _apply_stop_rules(self, behavior: Behavior) -> None:
        if not behavior.is_finished:
            behavior.stop_reason = behavior.scores.reason_to_stop(behavior.steps, self.curriculum.is_complete)
            if behavior.stop_reason:
                log.info(
                    "'%s' stops at step %s, as %s.",
                    behavior.name,
                    f"{behavior.steps:,}",
                    behavior.stop_reason,
                )

    def _is_done(self) -> bool:
        """A resumed behavior that has not appeared again yet is waited for, as long as a silent player would be."""
        if not self.behaviors or not all(behavior.is_finished for behavior in self.behaviors.values()):
            return False
        listed = self.config.behaviors
        awaited = [
            name for name, saved in self.roster.saved.items() if name in listed and saved.step < listed[name].max_steps
        ]
        if awaited and self._waiting_since is None:
            log.info("The other behaviors are done. Waiting for %s to appear.", awaited)
            self._waiting_since = time.monotonic()
        return not awaited or time.monotonic() - (self._waiting_since or 0) > self.config.env_settings.timeout_wait

    def _finish(self) -> None:
        if self.stop.is_set() and self.behaviors:
            log.info("Stopping. Press Ctrl-C again to leave without saving.")
        for behavior in self.behaviors.values():
            with contextlib.suppress(RltrainError):  # the save below says why
                self._judge(behavior)
        self.records.finish(self.behaviors, self.timing)
        if self.behaviors and (absent := [name for name in self.config.behaviors if name not in self.behaviors]):
            log.warning("The config's %s never appeared. The environment had %s.", absent, list(self.behaviors))
