"""What one behavior's steps have shown so far."""

import numpy as np

from rltrain.networks.gate import ROUNDING
from rltrain.play.episodes import FinishedEpisodes
from rltrain.specs import BehaviorSpec, ObservationSpec, Steps

TICKS_PER_CHUNK = 64  # they are looked at together, so that a survey costs training next to nothing


class SensorRange:
    """The lowest and highest value of each input. For a buffer sensor, that is each feature of its entities."""

    def __init__(self, spec: ObservationSpec) -> None:
        self.spec = spec
        shape = spec.shape[1:] if spec.kind == "entities" else spec.shape
        self.low = np.full(shape, np.inf, np.float32)
        self.high = np.full(shape, -np.inf, np.float32)
        self.is_binary = np.ones(shape, bool)
        self.sums: set[float] = set()  # of rows, while all are binary

    def add(self, values: np.ndarray) -> None:
        """`values` is [n, *shape]."""
        if self.spec.kind == "entities":
            values = values[values.any(axis=2)]  # without the padding
        if not values.size:
            return
        self.low = np.minimum(self.low, values.min(axis=0))
        self.high = np.maximum(self.high, values.max(axis=0))
        if self.spec.kind == "vector":
            self.is_binary &= ((values == 0) | (values == 1)).all(axis=0)
            self.sums.update(np.unique(values.sum(axis=1)).tolist() if self.is_binary.all() else ())

    @property
    def is_constant(self) -> np.ndarray:
        """Up to rounding, as the networks judge it."""
        return self.high - self.low <= ROUNDING * np.maximum(1, np.abs(self.high))

    @property
    def is_one_hot(self) -> bool:
        return bool(self.is_binary.all()) and len(self.sums - {0}) == 1 and not self.is_constant.all()

    @property
    def is_rays(self) -> bool:
        """By its name, or its layout: each ray has a flag for each tag, one for a miss, and a share of its length."""
        if "ray" in self.spec.name.lower().replace("array", ""):
            return True
        size = len(self.low)
        for width in (each for each in range(3, min(size // 3, 64) + 1) if size % each == 0):
            shares = slice(width - 1, None, width)
            are_shares = (self.low[shares] >= 0) & (self.high[shares] > 0) & (self.high[shares] <= 1)
            if are_shares.all() and self.is_binary.reshape(-1, width)[:, :-1].all():
                return True
        return False


class Survey:
    """Call `flush` before reading it."""

    def __init__(self, spec: BehaviorSpec) -> None:
        self.spec = spec
        self.sensors = [SensorRange(sensor) for sensor in spec.observations]
        self.steps = self.ticks = self.most_agents = self.episode_count = 0
        self._episodes: list[FinishedEpisodes] = []
        self._rewards: list[np.ndarray] = [np.zeros(0)]
        self._chunk: list[Steps] = []
        self._is_under_way: set[int] = set()  # slots

    def add(self, steps: Steps, episodes: FinishedEpisodes | None, other_agents: int = 0) -> None:
        self.ticks += 1
        self.steps += len(steps) - steps.endings
        self.most_agents = max(self.most_agents, len(steps) - steps.endings + other_agents)
        self._chunk.append(steps)
        if episodes:
            self._episodes.append(episodes)
            self.episode_count += len(episodes.length)
        if len(self._chunk) >= TICKS_PER_CHUNK:
            self.flush()

    def flush(self) -> None:
        if not self._chunk:
            return
        rows = Steps.concatenate(self._chunk)
        self._chunk = []
        for sensor, values in zip(self.sensors, rows.observations, strict=False):  # workers that learn send none
            if sensor.spec.kind != "image" or sensor.is_constant.all():
                sensor.add(values)
        goes_on = []
        for slot, status in zip(rows.agent.tolist(), rows.status.tolist(), strict=True):
            goes_on.append(not status and slot in self._is_under_way)
            (self._is_under_way.discard if status else self._is_under_way.add)(slot)
        self._rewards.append((rows.reward + rows.group_reward)[goes_on])

    @property
    def living_rewards(self) -> np.ndarray:
        """Those of the actions that did not end an episode."""
        return np.concatenate(self._rewards)

    @property
    def rewards(self) -> np.ndarray:
        return np.append(self.living_rewards, self.of_episodes("last_reward"))

    def of_episodes(self, field: str) -> np.ndarray:
        """[episodes] one field of `FinishedEpisodes`."""
        return np.concatenate([np.zeros(0), *(getattr(each, field) for each in self._episodes)])
