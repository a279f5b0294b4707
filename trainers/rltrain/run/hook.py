"""How a feature attaches to the training loop."""

from collections.abc import Sequence
from typing import Any

from rltrain.play.episodes import FinishedEpisodes
from rltrain.play.sampler import Block, Rollout, Task
from rltrain.run.behavior import Behavior


class Hook:
    """The events stand in the order in which the loop calls them."""

    def on_new_behaviors(self, behaviors: Sequence[Behavior]) -> None:
        """They are built, and have not acted yet. A resumed one has its checkpoint in `resumed`."""

    def on_steps(self, behavior: Behavior, block: Block, episodes: FinishedEpisodes | None) -> None:
        """Its trainer has seen the block. `episodes` are those of the current task that ended in it."""

    def next_task(self, task: Task) -> Task:
        """`task`, or a changed copy."""
        return task

    def after_learning(self, behavior: Behavior) -> None:
        """It has taken the updates that its last block made due, if any."""

    def after_rollout(self, rollout: Rollout) -> None:
        """Once in each pass of the loop."""

    def finish(self) -> None:
        """The loop has ended, be it by an error."""

    def state_dict(self, behavior: Behavior) -> dict[str, Any]:
        """Its entries in the `run` part of that behavior's checkpoints."""
        return {}


class Every:
    """Tells when a behavior has passed another multiple of `interval` steps."""

    def __init__(self, interval: int | None, behavior: Behavior) -> None:
        self._interval = interval
        self._behavior = behavior
        self.step = behavior.steps // interval * interval if interval else 0  # the last such multiple

    def is_due(self) -> bool:
        if not self._interval or self._behavior.steps < self.step + self._interval:
            return False
        self.step = self._behavior.steps // self._interval * self._interval
        return True
