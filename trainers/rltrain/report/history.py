"""Reads back the summaries that a run has written for TensorBoard."""

from pathlib import Path

from tensorboard.backend.event_processing.event_accumulator import EventAccumulator


def read_scalars(folder: Path) -> dict[str, dict[int, float]]:
    """One behavior's values by tag and step, without those that a resume has gone back on."""
    events = EventAccumulator(str(folder), {"scalars": 0}).Reload()  # 0 keeps all
    return {
        tag: dict(sorted({each.step: each.value for each in events.Scalars(tag)}.items()))
        for tag in events.Tags()["scalars"]
    }
