"""A collector that keeps playing on a thread of its own, while its process learns or answers a learner."""

from __future__ import annotations

import threading
from collections import Counter, deque

from rltrain.run import hardware
from rltrain.run.collector import Collector, Orders, Report
from rltrain.run.parcels import Parcel, Receiver, Sender

HANDOVER_SECONDS = 0.05  # each handover copies the weights that have changed, so ticks are bundled


class BackgroundCollector:
    """It waits once a behavior is `backlog` steps ahead, which bounds how stale its policy can get."""

    def __init__(self, collector: Collector) -> None:
        self._collector = collector
        collector.envs.lockstep = False  # one slow player must not hold up the rest
        self._sender, self._receiver = Sender(), Receiver()
        self._changed = threading.Condition()
        self._inbox: deque[Parcel] = deque()
        self._orders, self._outbox = Orders(), Report()
        self._waiting_steps: Counter[str] = Counter()
        self._error: BaseException | None = None
        self._is_closing = False
        self._thread = threading.Thread(target=self._play, daemon=True)

    def collect(self, orders: Orders) -> Report:
        return self.exchange(self._sender.pack(orders), HANDOVER_SECONDS)

    def exchange(self, parcel: Parcel, patience: float) -> Report:
        """All that was played since the last exchange, after `patience` seconds or once the backlog is full."""
        with self._changed:
            self._inbox.append(parcel)
            if self._thread.ident is None:
                self._thread.start()
            self._changed.notify_all()
            self._changed.wait_for(lambda: self._error or self._is_full(), patience)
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
        self._collector.envs.stop.set()  # ends a wait for a player
        if self._thread.ident is not None:
            self._thread.join(timeout=10)
        self._collector.close()

    def _is_full(self) -> bool:
        assignments = self._orders.assignments
        return any(count >= assignments[name].backlog for name, count in self._waiting_steps.items())

    def _play(self) -> None:
        hardware.tune_this_thread()
        report = Report()
        try:
            while self._hand_in(report):
                report = self._collector.collect(self._orders)
        except (Exception, SystemExit) as error:
            with self._changed:
                self._error = error
                self._changed.notify_all()

    def _hand_in(self, report: Report) -> bool:
        """Also takes new orders, and waits until it may play on. False if it is to end instead."""
        with self._changed:
            self._outbox.absorb(report)
            self._waiting_steps.update({block.behavior: len(block.steps) for block in report.blocks if block.steps})
            while not self._is_closing:
                while self._inbox:
                    self._orders = self._receiver.unpack(self._inbox.popleft())
                if report.newcomers.keys() <= self._orders.assignments.keys() and not self._is_full():
                    return True
                self._changed.notify_all()
                self._changed.wait()
            return False
