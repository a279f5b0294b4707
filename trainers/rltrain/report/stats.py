"""Collects training statistics, and defines the `StatsWriter` and `Callback` interfaces that receive them."""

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
    """One behavior's statistics since the previous summary. `scalars` and `histograms` are keyed by TensorBoard tag."""

    step: int
    scalars: dict[str, float]
    histograms: dict[str, np.ndarray] = attrs.Factory(dict)


class StatsWriter:
    """The base class for writers of summaries. A run makes one writer for each behavior.

    `behavior` is the behavior's name, and `folder` is its folder in the run. `first_step` is the step at which training
    starts, which is 0 unless the run is resumed.
    """

    def __init__(self, behavior: str, folder: Path, first_step: int) -> None:
        self.behavior = behavior
        self.folder = folder
        self.first_step = first_step

    def write(self, summary: Summary) -> None:
        """Write one summary. Called every `summary_freq` steps and after each evaluation.

        If it raises `OSError`, rltrain logs a warning and training continues.
        """
        raise NotImplementedError

    def close(self) -> None:
        """Release all resources. Called once when the run ends, also after an error."""


class Tally:
    """Accumulates one behavior's statistics between two summaries."""

    def __init__(self) -> None:
        self._totals: dict[str, float] = defaultdict(float)
        self._counts: dict[str, int] = defaultdict(int)  # kept only for the tags that are averaged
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
        """Return the summary of all values so far, and clear them."""
        scalars = {tag: float(total / self._counts.get(tag, 1)) for tag, total in self._totals.items()}
        summary = Summary(step, scalars, {tag: np.array(values) for tag, values in self._samples.items()})
        for gathered in (self._totals, self._counts, self._samples):
            gathered.clear()
        return summary


class Callback:
    """Receives events during training. Override any of the methods, and pass an instance to `train`.

    Training waits while a method runs. Raise `Stopped` to save and end the run. Any other exception also saves and ends
    the run, and is then raised from `train`.
    """

    def on_episode(self, behavior: str, step: int, reward: float, length: int) -> None:
        """Called when an episode ends. `reward` is its total, including group reward. `length` counts decisions."""

    def on_summary(self, behavior: str, summary: Summary) -> None:
        """Called with a behavior's statistics every `summary_freq` steps, and after each evaluation."""

    def on_checkpoint(self, behavior: str, step: int, path: Path) -> None:
        """Called after a checkpoint is written to `path`, including the final one at the end of the run."""

    def on_best(self, behavior: str, step: int, path: Path) -> None:
        """Called after a policy with the best score so far is written to `path`."""
