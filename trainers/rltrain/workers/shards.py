"""Several workers feed one run. This keeps their agents apart."""

from collections.abc import Iterable

import numpy as np

from rltrain.play.sampler import Block, Rollout
from rltrain.workers.joining import JoinedBlock


class Shard:
    """Worker `index` of `count`. Its slot s is the run's slot s * count + index."""

    def __init__(self, index: int, count: int) -> None:
        self._index = index
        self._count = count
        self._used: dict[str, int] = {}  # how many slots, by behavior

    def adopt(self, rollout: Rollout, joined: Iterable[JoinedBlock] = ()) -> Rollout:
        """Renumbers the rollout's slots in place. Its seconds become its share of those of all workers."""
        for each in joined:
            self._note_slots(each.behavior, each.slots)
        for block in rollout.blocks:
            if block.steps:
                self._note_slots(block.behavior, int(block.steps.agent.max()) + 1)
                block.steps.agent = self._renumbered(block.steps.agent)
            block.dropped = None if block.dropped is None else self._renumbered(block.dropped)
            block.skipped = None if block.skipped is None else self._renumbered(block.skipped)
        rollout.env_seconds /= self._count
        rollout.acting_seconds /= self._count
        return rollout

    def abandon(self) -> list[Block]:
        """Tells the run that none of this worker's agents will report again."""
        return [Block(name, dropped=self._renumbered(np.arange(used))) for name, used in self._used.items()]

    def _note_slots(self, behavior: str, slots: int) -> None:
        self._used[behavior] = max(self._used.get(behavior, 0), slots)

    def _renumbered(self, slots: np.ndarray) -> np.ndarray:
        return slots * self._count + self._index
