"""A sampler that keeps playing on a thread of its own, while its process learns or answers a learner."""

import threading
from collections import Counter, deque

from rltrain.algorithms.base import hardware
from rltrain.play.sampler import LocalSampler, Policies, Rollout, Sampler, Task
from rltrain.workers.broadcast import Broadcast, WeightReceiver, WeightSender

HANDOVER_SECONDS = 0.05  # each handover copies the weights that have changed, so ticks are bundled


class BackgroundSampler(Sampler):
    """It waits once a behavior is its backlog ahead, which bounds how stale its policy can get."""

    def __init__(self, sampler: LocalSampler, shares: int = 1) -> None:
        self._sampler = sampler
        sampler.envs.lockstep = False  # one slow player must not hold up the rest
        self._sender = WeightSender(shares)
        self._receiver = WeightReceiver()
        self._changed = threading.Condition()
        self._inbox: deque[Broadcast] = deque()
        self._outbox = Rollout()
        self._policies: Policies = {}
        self._task = Task()
        self._waiting_steps: Counter[str] = Counter()
        self._error: BaseException | None = None
        self._is_closing = False
        self._thread = threading.Thread(target=self._play, daemon=True)

    def collect(self, policies: Policies, task: Task) -> Rollout:
        since = self._sender.edition
        self._sender.note(policies, task)
        return self.exchange(self._sender.pack(since), HANDOVER_SECONDS)

    def exchange(self, broadcast: Broadcast, patience: float) -> Rollout:
        """All that was played since the last exchange, after `patience` seconds or once the backlog is full."""
        with self._changed:
            self._inbox.append(broadcast)
            if self._thread.ident is None:
                self._thread.start()
            self._changed.notify_all()
            self._changed.wait_for(lambda: self._error or self._is_full(), patience)
            if self._error and not self._outbox.blocks:
                raise self._error
            rollout = self._outbox
            self._outbox = Rollout()
            self._waiting_steps.clear()
            self._changed.notify_all()
        return rollout

    def close(self) -> None:
        with self._changed:
            self._is_closing = True
            self._changed.notify_all()
        self._sampler.envs.stop.set()  # ends a wait for a player
        if self._thread.ident is not None:
            self._thread.join(timeout=10)
        self._sampler.close()

    def _is_full(self) -> bool:
        return any(count >= self._policies[name].backlog for name, count in self._waiting_steps.items())

    def _play(self) -> None:
        hardware.tune_this_thread()
        rollout = Rollout()
        try:
            while self._hand_in(rollout):
                rollout = self._play_tick()
                self._sampler.start_step()
        except (Exception, SystemExit) as error:
            with self._changed:
                self._error = error
                self._changed.notify_all()

    def _play_tick(self) -> Rollout:
        """A player that starts or restarts takes seconds over its tick, so weights are taken again after it."""
        task = self._task
        policies = self._policies  # those that this task has opponents for
        self._sampler.wait_for_tick(task)
        with self._changed:
            self._take_broadcasts()
        if self._task.resets == task.resets:  # or else the new policies may be an evaluation's
            policies = {name: self._policies[name] for name in policies}
        return self._sampler.collect(policies, task)

    def _take_broadcasts(self) -> None:
        while self._inbox:
            self._policies, self._task = self._receiver.unpack(self._inbox.popleft())

    def _hand_in(self, rollout: Rollout) -> bool:
        """Also takes new weights, and waits until it may play on. False if it is to end instead."""
        with self._changed:
            self._outbox.extend(rollout)
            self._waiting_steps.update({block.behavior: len(block.steps) for block in rollout.blocks if block.steps})
            while not self._is_closing:
                self._take_broadcasts()
                if rollout.new_behaviors.keys() <= self._policies.keys() and not self._is_full():
                    return True
                self._changed.notify_all()
                self._changed.wait()
            return False
