"""Replay that also holds demonstrations, as in RLPD (Ball et al., 2023)."""

from collections.abc import Iterable

import numpy as np

from rltrain.experience import links
from rltrain.experience.batch import Batch
from rltrain.experience.buffer import AgentBuffer
from rltrain.experience.replay import ReplayBuffer
from rltrain.specs import BehaviorSpec


class DemoReplayBuffer(ReplayBuffer):
    """The demonstrations' rows lie past the ring's end, where they are never overwritten, and never saved."""

    def __init__(
        self, spec: BehaviorSpec, capacity: int, memory_size: int, length: int, demonstrations: Iterable[AgentBuffer]
    ) -> None:
        super().__init__(spec, capacity, memory_size, length)
        shown = list(demonstrations)
        end = capacity + sum(each.size for each in shown)
        for name, column in self.columns.items():
            self.columns[name] = np.zeros((end, *column.shape[1:]), column.dtype)
        start = capacity
        for each in shown:
            rows = slice(start, start + each.size)
            for name in (*self.sensor_columns, "mask", "env_continuous", "discrete", "reward", "status", "age"):
                self[name][rows] = each[name][: each.size]
            self["continuous"][rows] = self["env_continuous"][rows].clip(-1, 1)
            self["next"][rows] = np.where(each["next"] >= 0, each["next"] + start, -1)[: each.size]
            start += each.size
        self._shown_starts = capacity + np.flatnonzero(self._is_start(np.arange(capacity, end)))

    def sample_with_demonstrations(self, batch_size: int, rng: np.random.Generator) -> Batch:
        """Half of it is the agent's own. `sample` gives only those, as a discriminator needs."""
        starts = self.sample(batch_size, rng).rows[:: self._length].copy()
        starts[1::2] = rng.choice(self._shown_starts, len(starts) // 2)
        if self._length == 1:
            return self.batch(starts[:, None])
        rows, real = links.unroll(starts, self["next"], self._length)
        real &= self["next"][rows] >= 0
        return self.batch(np.where(real, rows, starts[:, None]), real)
