"""Which of a behavior's checkpoints is the model to ship, and the score of a checkpoint's own weights."""

from __future__ import annotations

import contextlib
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import attrs

from rltrain.store import checkpoint

# Keys in the `run` part of a checkpoint.
RESULT = "result"
SHIPS_BEST = "ships_best"  # if true, best.pt is clearly better than this checkpoint, and ships in its place


@attrs.frozen
class Result:
    """The score of one set of weights. The true mean is within ± `ci95` at 95% confidence."""

    score: float
    ci95: float
    episodes: int
    name: str = "score"  # or the measure that `score_by` names

    @staticmethod
    def stored_in(run: Mapping[str, Any]) -> Result | None:
        """From the `run` part of a checkpoint. None if its weights were not evaluated."""
        return Result(**run[RESULT]) if run.get(RESULT) else None

    def __str__(self) -> str:
        return f"{self.name} {self.score:.4g} +/- {self.ci95:.2g} over {self.episodes} episodes"


def find(folder: Path) -> tuple[dict[str, Any], Path]:
    """The data and the file of the checkpoint that ships: the latest one, unless the best is clearly better."""
    data, path = checkpoint.find(folder)
    if data.get("run", {}).get(SHIPS_BEST) and (best := folder / checkpoint.BEST).exists():
        with contextlib.suppress(checkpoint.DamagedCheckpoint):
            return checkpoint.read_data(best), best
    return data, path
