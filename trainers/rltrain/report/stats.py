"""Gathers numbers between two summaries, and says what a writer of summaries looks like."""

import math
from collections import defaultdict
from collections.abc import Iterable
from pathlib import Path

import attrs
import numpy as np

from rltrain.envs.base import Aggregation

REWARD = "Environment/Cumulative Reward"
GROUP_REWARD = "Environment/Group Cumulative Reward"
EPISODE_LENGTH = "Environment/Episode Length"
EVALUATION_REWARD = "Evaluation/Cumulative Reward"
SKIPPED = "Environment/Skipped Steps"
LAG = "Policy/Lag"
ELO = "Self-play/ELO"
HELD_OUT = {
    "held-out error": "Held-out/Squared Error",
    "(constant action)": "Held-out/Constant Squared Error",
    "held-out accuracy": "Held-out/Accuracy",
    "(commonest action)": "Held-out/Constant Accuracy",
}


@attrs.frozen(eq=False)
class Summary:
    """What one behavior's stats came to, by TensorBoard tag."""

    step: int
    scalars: dict[str, float]
    histograms: dict[str, np.ndarray] = attrs.Factory(dict)


class StatsWriter:
    """One is made for each behavior. `folder` is that behavior's, and `first_step` is 0 unless resumed."""

    def __init__(self, behavior: str, folder: Path, first_step: int) -> None:
        self.behavior = behavior
        self.folder = folder
        self.first_step = first_step

    def write(self, summary: Summary) -> None:
        """Called every `summary_freq` steps, and after an evaluation. An `OSError` only gets a warning."""
        raise NotImplementedError

    def close(self) -> None:
        """Called once, however the run ends."""


class Tally:
    """Adds up one behavior's stats, by tag."""

    def __init__(self) -> None:
        self._totals: dict[str, float] = defaultdict(float)
        self._counts: dict[str, int] = defaultdict(int)  # only for means
        self._samples: dict[str, list[float]] = defaultdict(list)

    def add(self, tag: str, values: Iterable[float], how: Aggregation = "mean") -> None:
        for value in values:
            if not math.isfinite(value):
                continue
            self._totals[tag] = value if how == "latest" else self._totals[tag] + value
            if how in ("mean", "histogram"):
                self._counts[tag] += 1
            if how == "histogram":
                self._samples[tag].append(value)

    def summarize(self, step: int) -> Summary:
        """And start over."""
        scalars = {tag: float(total / self._counts.get(tag, 1)) for tag, total in self._totals.items()}
        summary = Summary(step, scalars, {tag: np.array(values) for tag, values in self._samples.items()})
        for gathered in (self._totals, self._counts, self._samples):
            gathered.clear()
        return summary
