"""How well a behavior is doing: its recent mean reward, its best, and whether that is a reason to stop."""

import math
import statistics
from collections import deque
from typing import Any

import numpy as np

from rltrain.config.settings import BehaviorConfig
from rltrain.run.clock import Clock

FEWEST_EPISODES = 10  # behind a checkpoint's score, so that a lucky few cannot be the best


class Scores:
    """A policy is scored by its own episodes. The stop rules go by the steadier mean of a window."""

    def __init__(self, config: BehaviorConfig) -> None:
        self._rules = config.stop
        self._recent: deque[float] = deque(maxlen=config.score_episodes)
        self._fewest = min(FEWEST_EPISODES, config.score_episodes)
        self._unscored = 0  # episodes since the last score
        self.clock = Clock()
        self.stopped_for: str | None = None  # the reason, once a stop rule has applied
        self.best = -math.inf  # that of best.pt
        self.score: float | None = None  # that of the latest policy
        self._peak = -math.inf
        self._peak_step = 0
        self._latest: float | None = None

    def add(self, rewards: np.ndarray) -> None:
        self._recent.extend(rewards.tolist())
        self._unscored += len(rewards)

    @property
    def recent_mean(self) -> float | None:
        return sum(self._recent) / len(self._recent) if self._recent else None

    def mean_of_last(self, episodes: int) -> float | None:
        rewards = list(self._recent)[-episodes:] if episodes else []
        return statistics.fmean(rewards) if rewards else None

    def score_by_training(self, step: int) -> float | None:
        """The mean of the episodes since the last score, as older ones were played by other policies.

        If they are few, it is capped by the mean of the last ten. The stop rules get the mean of a full window.
        """
        rewards = list(self._recent)
        fresh = self._unscored
        self._unscored = 0
        if len(rewards) == self._recent.maxlen:
            self.track(statistics.fmean(rewards), step)
        if not fresh or len(rewards) < self._fewest:
            return None
        return min(statistics.fmean(rewards[-fresh:]), statistics.fmean(rewards[-max(fresh, self._fewest) :]))

    def track(self, score: float, step: int) -> None:
        """For the stop rules."""
        self._latest = score
        if score > self._peak:
            self._peak = score
            self._peak_step = step

    def start_over(self, step: int) -> None:
        """Scores from an easier lesson are no measure for a harder one."""
        self._recent.clear()
        self.best = -math.inf
        self.score = None
        self._unscored = 0
        self._peak = -math.inf
        self._peak_step = step
        self._latest = None

    def reason_to_stop(self, step: int, is_last_lesson: bool) -> str | None:
        rules = self._rules
        if rules.minutes is not None and self.clock.seconds >= 60 * rules.minutes:
            return f"it has trained for {rules.minutes:g} minutes"
        if self._latest is None:
            return None
        if rules.reward is not None and is_last_lesson and self._latest >= rules.reward:
            return f"its score of {self._latest:.4g} has reached {rules.reward:g}"
        if rules.steps_without_improvement and step - self._peak_step >= rules.steps_without_improvement:
            return f"its score has not improved since step {self._peak_step:,}"
        return None

    def describe_rules(self, is_last_lesson: bool) -> list[str]:
        """When each stop rule would apply."""
        rules = self._rules
        moments = []
        if rules.minutes is not None:
            moments.append(f"after {rules.minutes:g} minutes of training")
        if rules.reward is not None:
            moments.append(f"at a score of {rules.reward:g}{'' if is_last_lesson else ' in the last lesson'}")
        if patience := rules.steps_without_improvement:
            step = f"after {patience:,} steps" if self._latest is None else f"at step {self._peak_step + patience:,}"
            moments.append(f"{step} without a better score")
        return moments

    def state_dict(self) -> dict[str, Any]:
        peak = {"peak": self._peak, "best_step": self._peak_step}
        return {"best": self.best, "score": self.score, "recent": list(self._recent), **peak}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.best = state["best"]
        self.score = state.get("score")
        self._peak = state.get("peak", state["best"])
        self._peak_step = state["best_step"]
        self._recent.extend(state["recent"])
