"""`threaded: true`: a collector that keeps playing on a thread of its own while the run learns."""

from __future__ import annotations

import copy
import threading
from collections import Counter

import attrs

from rltrain.run import hardware
from rltrain.run.collector import Assignment, Collector, Orders, Report

HANDOVER_SECONDS = 0.02  # each handover copies the policies that have changed, so ticks are bundled


def snapshot(orders: Orders, previous: Orders) -> Orders:
    """A copy that learning will not change. Policies that are as they were in `previous` are reused."""

    def copied(name: str, assignment: Assignment) -> Assignment:
        old = previous.assignments.get(name)
        policy = old.policy if old and old.revision == assignment.revision else copy.deepcopy(assignment.policy)
        return attrs.evolve(assignment, policy=policy)

    return attrs.evolve(orders, assignments={name: copied(name, each) for name, each in orders.assignments.items()})


class BackgroundCollector:
    """It waits once a behavior is `backlog` steps ahead, which bounds how stale its policy can get."""

    def __init__(self, collector: Collector, stop: threading.Event) -> None:
        self._collector, self._stop = collector, stop
        collector.envs.lockstep = False  # one slow player must not hold up the rest
        self._changed = threading.Condition()
        self._orders, self._outbox = Orders(), Report()
        self._waiting_steps: Counter[str] = Counter()
        self._error: BaseException | None = None
        self._is_closing = False
        self._thread = threading.Thread(target=self._play, daemon=True)

    def collect(self, orders: Orders) -> Report:
        fresh = snapshot(orders, self._orders)
        with self._changed:
            self._orders = fresh
            if self._thread.ident is None:
                self._thread.start()
            self._changed.notify_all()
            self._changed.wait_for(lambda: self._error or self._is_full(), HANDOVER_SECONDS)
            if self._error and not self._outbox.blocks:
                raise self._error
            report, self._outbox = self._outbox, Report()
            self._waiting_steps.clear()
            self._changed.notify_all()
        return report

    def close(self) -> None:
        with self._changed:
            self._is_closing = True
            self._changed.notify_all()
        self._stop.set()  # ends a wait for a player
        if self._thread.ident is not None:
            self._thread.join(timeout=10)
        self._collector.close()

    def _is_full(self) -> bool:
        assignments = self._orders.assignments
        return any(count >= assignments[name].backlog for name, count in self._waiting_steps.items())

    def _play(self) -> None:
        hardware.tune_this_thread()
        try:
            while not self._is_closing:
                self._hand_in(self._collector.collect(self._orders))
        except (Exception, SystemExit) as error:
            with self._changed:
                self._error = error
                self._changed.notify_all()

    def _hand_in(self, report: Report) -> None:
        with self._changed:
            self._outbox.absorb(report)
            self._waiting_steps.update({block.behavior: len(block.steps) for block in report.blocks if block.steps})

            def may_go_on() -> bool:
                is_assigned = report.newcomers.keys() <= self._orders.assignments.keys()
                return self._is_closing or (is_assigned and not self._is_full())

            if not may_go_on():
                self._changed.notify_all()
                self._changed.wait_for(may_go_on)
