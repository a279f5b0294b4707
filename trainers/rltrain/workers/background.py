"""A sampler that steps the envs on its own thread, so that the main thread can train or send steps meanwhile."""

import threading
from collections import Counter, deque

from rltrain.algorithms.base import hardware
from rltrain.play.messages import Policies, Rollout, Task
from rltrain.play.sampler import LocalSampler, Sampler
from rltrain.workers.broadcast import Broadcast, WeightReceiver, WeightSender

EXCHANGE_SECONDS = 0.05  # how long steps accumulate between two exchanges, each of which copies the weights


class BackgroundSampler(Sampler):
    """Runs a `LocalSampler` on a thread.

    It pauses once `backlog` steps of a behavior wait to be collected, so that it never acts on very old weights.
    """

    def __init__(self, sampler: LocalSampler, shares: int = 1) -> None:
        self._sampler = sampler
        sampler.envs.lockstep = False  # so that one slow Unity build does not hold up the others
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
        since = self._sender.version
        self._sender.note(policies, task)
        return self.exchange(self._sender.pack(since), EXCHANGE_SECONDS)

    def exchange(self, broadcast: Broadcast, timeout: float) -> Rollout:
        """Give the thread new weights, and return its new steps after `timeout` seconds or once it has paused."""
        with self._changed:
            self._inbox.append(broadcast)
            if self._thread.ident is None:
                self._thread.start()
            self._changed.notify_all()
            self._changed.wait_for(lambda: self._error or self._is_full(), timeout)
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
        self._sampler.envs.stop.set()  # wakes the thread if it is waiting for Unity
        if self._thread.ident is not None:
            self._thread.join(timeout=10)
        self._sampler.close()

    def _is_full(self) -> bool:
        return any(count >= self._policies[name].backlog for name, count in self._waiting_steps.items())

    def _play(self) -> None:
        hardware.tune_this_thread()
        rollout = Rollout()
        try:
            while self._deliver(rollout):
                rollout = self._play_tick()
                self._sampler.start_step()
        except (Exception, SystemExit) as error:
            with self._changed:
                self._error = error
                self._changed.notify_all()

    def _play_tick(self) -> Rollout:
        """Step the envs once. New weights are loaded after waiting for the envs, as that wait can take seconds."""
        task = self._task
        policies = self._policies  # `task` has self-play opponents for these behaviors, and not for newer ones
        self._sampler.wait_for_tick(task)
        with self._changed:
            self._take_broadcasts()
        # Use the new weights, unless the new task resets the envs. It may then be an evaluation, with other policies.
        if self._task.resets == task.resets:
            policies = {name: self._policies[name] for name in policies}
        return self._sampler.collect(policies, task)

    def _take_broadcasts(self) -> None:
        while self._inbox:
            self._policies, self._task = self._receiver.unpack(self._inbox.popleft())

    def _deliver(self, rollout: Rollout) -> bool:
        """Queue `rollout` for the main thread, and wait until more steps may be taken. Returns False when closing."""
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
