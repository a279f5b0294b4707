"""The training loop."""

import logging
import threading
from collections.abc import Sequence

from rltrain.envs.base import Stopped
from rltrain.errors import RltrainError
from rltrain.play.messages import Rollout, Task
from rltrain.play.sampler import Sampler
from rltrain.run.hook import Hook
from rltrain.run.learner import Learner

log = logging.getLogger(__name__)


class Orchestrator:
    """Samples, learns and calls the hooks, for any number of behaviors."""

    def __init__(self, learner: Learner, hooks: Sequence[Hook], stop: threading.Event) -> None:
        self._learner = learner
        self._hooks = hooks
        self._stop = stop
        self.task = Task()
        self._update_task()

    def run(self, sampler: Sampler) -> None:
        """Trains, and then lets the hooks finish, also after an error. Only a second Ctrl-C skips that."""
        try:
            self._loop(sampler)
        except Stopped:
            pass
        except (Exception, SystemExit):  # a game may call sys.exit when its window is closed
            try:
                self._finish()
            except RltrainError as error:
                log.warning("%s", error)
            raise
        self._finish()

    def _loop(self, sampler: Sampler) -> None:
        while not (self._stop.is_set() or self._learner.is_done()):
            rollout = sampler.collect(self._learner.policies(), self.task)
            sampler.start_step()
            self.learn_from(rollout)  # while the game computes its frame
            self._learner.fill_frame(sampler.is_stepping, rollout)

    def learn_from(self, rollout: Rollout) -> None:
        if new := self._learner.admit(rollout):
            for hook in self._hooks:
                hook.on_new_behaviors(new)
        self._learner.note_stats(rollout)
        for block in rollout.blocks:
            behavior = self._learner.behaviors[block.behavior]
            episodes = behavior.observe(block, self.task)
            for hook in self._hooks:
                hook.on_steps(behavior, block, episodes)
            self._update_task()
            behavior.update()
            for hook in self._hooks:
                hook.after_learning(behavior)
        for hook in self._hooks:
            hook.after_rollout(rollout)
        self._update_task()

    def _update_task(self) -> None:
        for hook in self._hooks:
            self.task = hook.next_task(self.task)

    def _finish(self) -> None:
        if self._stop.is_set() and self._learner.behaviors:
            log.info("Stopping. Press Ctrl-C again to leave without saving.")
        for hook in self._hooks:
            hook.finish()
