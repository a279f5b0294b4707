"""Where a run's time went, and what to change about it."""

import time
from typing import Any

from rltrain.config.settings import Config
from rltrain.envs.opening import split_prefix


class Timing:
    def __init__(self) -> None:
        self.seconds = {"env": 0.0, "inference": 0.0, "update": 0.0}
        self._started = time.perf_counter()

    def start(self) -> None:
        """Leaves out the wait for the first connection."""
        self._started = time.perf_counter()

    def as_timers(self) -> dict[str, Any]:
        """In the shape of ML-Agents' `timers.json`."""
        total = time.perf_counter() - self._started
        children = {name: {"total": spent, "count": 1, "self": spent} for name, spent in self.seconds.items()}
        own = max(total - sum(self.seconds.values()), 0)
        return {"name": "root", "total": total, "count": 1, "self": own, "children": children}

    def advice(self, config: Config) -> str:
        total = time.perf_counter() - self._started
        shares = ", ".join(f"{name} {spent / total:.0%}" for name, spent in self.seconds.items())
        overlap = " (they overlap)" * (sum(self.seconds.values()) > total)
        return f"Time: {total:.1f} s. {shares}{overlap}. {self._cure(config)}"

    def _cure(self, config: Config) -> str:
        adapter, target = split_prefix(config.env_settings.env_path)
        largest = max(self.seconds, key=self.seconds.__getitem__)
        if largest == "update":
            return "To go faster: a larger batch_size, fewer updates, or a GPU for images."
        if largest == "inference":
            return "To go faster: more agents or --num-envs, so that each forward pass serves more."
        if adapter != "unity":
            return "To go faster: raise --num-envs, with env_settings.subprocesses if each step is slow."
        if target is None:
            return "To go faster: train a build, with --env and --num-envs."
        return "To go faster: more agents in the scene, a higher --num-envs with threaded: true, or --no-graphics."
