"""Writes summaries to TensorBoard event files, and reads them back."""

import errno
import os
import time
from pathlib import Path
from typing import Any

import numpy as np
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from tensorboard.compat.proto.event_pb2 import Event, SessionLog
from tensorboard.summary.writer.record_writer import RecordWriter

from rltrain import StatsWriter, Summary

FRAMING_BYTES = 16  # what each record adds to its data: a length and two checksums


class TensorBoardWriter(StatsWriter):
    """Writes each summary to disk before `write` returns, so that a killed run loses none."""

    def __init__(self, behavior: str, folder: Path, first_step: int) -> None:
        super().__init__(behavior, folder, first_step)
        self._open(first_step)

    def _open(self, first_step: int) -> None:
        self._path = self.folder / f"events.out.tfevents.{time.time():.6f}.{os.getpid()}"
        self._file = self._path.open("wb", buffering=0)
        self._records = RecordWriter(self._file)
        self._event(file_version="brain.Event:2")
        # A START event makes TensorBoard hide what an earlier process wrote after the resumed checkpoint.
        self._event(step=first_step + 1, session_log=SessionLog(status=SessionLog.START))

    def write(self, summary: Summary) -> None:
        if not self._path.exists():  # the folder was deleted
            self._file.close()
            self._open(summary.step - 1)
        values: list[dict[str, Any]] = [{"tag": tag, "simple_value": value} for tag, value in summary.scalars.items()]
        values += [{"tag": f"{tag}_hist", "histo": _histogram(each)} for tag, each in summary.histograms.items()]
        self._event(step=summary.step, summary={"value": values})

    def close(self) -> None:
        self._file.close()

    def _event(self, **fields: Any) -> None:
        data = Event(wall_time=time.time(), **fields).SerializeToString()
        start = self._file.tell()
        self._records.write(data)
        # Remove a partly written record, as on a full disk. TensorBoard reads nothing after an incomplete record.
        if self._file.tell() < start + len(data) + FRAMING_BYTES:
            self._file.truncate(self._file.seek(start))
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))


def _histogram(values: np.ndarray) -> dict[str, Any]:
    low = values.min()
    high = values.max()
    limits = np.unique(np.linspace(low, high, 31))  # each bucket's upper end
    return {
        "min": low,
        "max": high,
        "num": len(values),
        "sum": values.sum(),
        "sum_squares": values @ values,
        "bucket_limit": limits.tolist(),
        "bucket": np.bincount(np.searchsorted(limits, values), minlength=len(limits)).tolist(),
    }


def events_in(folder: Path) -> EventAccumulator:
    """Load the events in one behavior's folder, with all scalars (the size limit 0 means no limit)."""
    return EventAccumulator(str(folder), {"scalars": 0, "histograms": 1, "compressedHistograms": 1}).Reload()


def read_scalars(folder: Path) -> dict[str, dict[int, float]]:
    """Return one behavior's scalars by tag and step, without the values that a resume has rolled back."""
    events = events_in(folder)
    return {
        tag: dict(sorted({each.step: each.value for each in events.Scalars(tag)}.items()))
        for tag in events.Tags()["scalars"]
    }
