"""The interface through which features, such as saving and self-play, attach to the training loop."""

from collections.abc import Sequence
from typing import Any

from rltrain.play.episodes import FinishedEpisodes
from rltrain.play.messages import Block, Rollout, Task
from rltrain.run.behavior import Behavior


class Hook:
    """A feature that the training loop calls. The methods are listed in the order in which they are called."""

    def on_new_behaviors(self, behaviors: Sequence[Behavior]) -> None:
        """Called before new behaviors first act. A resumed behavior has its checkpoint in `resumed`."""

    def on_steps(self, behavior: Behavior, block: Block, episodes: FinishedEpisodes | None) -> None:
        """Called after the trainer has received `block`.

        `episodes` are those of the current lesson that ended in it.
        """

    def next_task(self, task: Task) -> Task:
        """Return the task that the environments should play: `task` itself, or a changed copy."""
        return task

    def after_learning(self, behavior: Behavior) -> None:
        """Called after the behavior has taken the updates that were due, if any."""

    def after_rollout(self, rollout: Rollout) -> None:
        """Called once in each pass of the loop."""

    def finish(self) -> None:
        """Called when the loop has ended, also after an error."""

    def state_dict(self, behavior: Behavior) -> dict[str, Any]:
        """Return this hook's entries for the `run` part of the behavior's checkpoint."""
        return {}


class Every:
    """A schedule that is due each time a behavior passes a multiple of `interval` steps."""

    def __init__(self, interval: int | None, behavior: Behavior) -> None:
        self._interval = interval
        self._behavior = behavior
        self.step = behavior.steps // interval * interval if interval else 0  # the last multiple that was passed

    def is_due(self) -> bool:
        if not self._interval or self._behavior.steps < self.step + self._interval:
            return False
        self.step = self._behavior.steps // self._interval * self._interval
        return True
