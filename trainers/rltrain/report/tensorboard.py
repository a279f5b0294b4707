"""Writes event files. Each summary is on disk when `write` returns, so `kill -9` loses none."""

import errno
import os
import time
from pathlib import Path
from typing import Any

import numpy as np
from tensorboard.compat.proto.event_pb2 import Event, SessionLog
from tensorboard.summary.writer.record_writer import RecordWriter

from rltrain import StatsWriter, Summary

FRAMING_BYTES = 16  # of each record: its length and two checksums


class TensorBoardWriter(StatsWriter):
    """Writes each summary at once, where the libraries' writers would queue it for a thread."""

    def __init__(self, behavior: str, folder: Path, first_step: int) -> None:
        super().__init__(behavior, folder, first_step)
        self._open(first_step)

    def _open(self, first_step: int) -> None:
        self._path = self.folder / f"events.out.tfevents.{time.time():.6f}.{os.getpid()}"
        self._file = self._path.open("wb", buffering=0)
        self._records = RecordWriter(self._file)
        self._event(file_version="brain.Event:2")
        # This has TensorBoard hide what an earlier process wrote after its last checkpoint.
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
        if self._file.tell() < start + len(data) + FRAMING_BYTES:  # TensorBoard reads nothing after a torn record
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
