"""Finishes a behavior before `max_steps`, as its `stop:` section says."""

import logging
from collections.abc import Mapping

from rltrain.play.sampler import Rollout
from rltrain.run.behavior import Behavior
from rltrain.run.hook import Hook
from rltrain.run.hooks.curriculum import Curriculum

log = logging.getLogger(__name__)


class StopRules(Hook):
    """A score counts only in the last lesson."""

    def __init__(self, behaviors: Mapping[str, Behavior], curriculum: Curriculum) -> None:
        self._behaviors = behaviors
        self._curriculum = curriculum

    def after_rollout(self, rollout: Rollout) -> None:
        for behavior in self._behaviors.values():
            reason = behavior.scores.reason_to_stop(behavior.steps, self._curriculum.is_complete)
            if reason and not behavior.is_finished:
                behavior.is_stopped = True
                behavior.scores.stopped_for = reason
                log.info("'%s' stops at step %s, as %s.", behavior.name, f"{behavior.steps:,}", reason)
