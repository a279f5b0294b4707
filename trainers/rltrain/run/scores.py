"""How well a behavior is doing: its recent mean reward, its best, and whether that is a reason to stop."""

import math
import time
from collections import deque
from typing import Any

import numpy as np

from rltrain.config.settings import BehaviorConfig


class Scores:
    def __init__(self, config: BehaviorConfig) -> None:
        self._rules = config.stop
        self._recent: deque[float] = deque(maxlen=config.score_episodes)
        self.started = time.monotonic()
        self.best, self.best_step = -math.inf, 0
        self.latest: float | None = None

    def add(self, rewards: np.ndarray) -> None:
        self._recent.extend(rewards.tolist())

    @property
    def recent_mean(self) -> float | None:
        return sum(self._recent) / len(self._recent) if self._recent else None

    @property
    def training_score(self) -> float | None:
        """None until there are enough episodes, so that a lucky few cannot be the best."""
        return self.recent_mean if len(self._recent) == self._recent.maxlen else None

    def judge(self, score: float, step: int) -> bool:
        """Whether this is the best score so far."""
        self.latest = score
        if score <= self.best:
            return False
        self.best, self.best_step = score, step
        return True

    def start_over(self, step: int) -> None:
        """Scores from an easier lesson are no measure for a harder one."""
        self._recent.clear()
        self.best, self.best_step, self.latest = -math.inf, step, None

    def reason_to_stop(self, step: int, is_last_lesson: bool) -> str | None:
        rules = self._rules
        if rules.minutes is not None and time.monotonic() - self.started >= 60 * rules.minutes:
            return f"it has trained for {rules.minutes:g} minutes"
        if self.latest is None:
            return None
        if rules.reward is not None and is_last_lesson and self.latest >= rules.reward:
            return f"its score of {self.latest:.4g} has reached {rules.reward:g}"
        if rules.steps_without_improvement and step - self.best_step >= rules.steps_without_improvement:
            return f"its score has not improved since step {self.best_step:,}"
        return None

    def state_dict(self) -> dict[str, Any]:
        return {"best": self.best, "best_step": self.best_step, "recent": list(self._recent)}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.best, self.best_step = state["best"], state["best_step"]
        self._recent.extend(state["recent"])
