"""Writes one behavior's ONNX files: those in the run's folder, and the one in the folder of `--export-to`."""

import logging
import os
import zlib
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

from rltrain.errors import UserError
from rltrain.export.onnx import ExportError, to_onnx
from rltrain.networks.policy import Policy
from rltrain.store.checkpoint import Checkpoint
from rltrain.store.files import cure_for, patiently, remove, write_whole
from rltrain.store.folder import RunFolder
from rltrain.store.shipping import SHIPS_BEST, Result

log = logging.getLogger(__name__)


class Exported(NamedTuple):
    """A checkpoint as ONNX."""

    data: bytes
    step: int
    result: Result | None

    def __str__(self) -> str:
        return f"step {self.step:,} ({self.result or 'not evaluated'})"


class Exporter:
    """No failure ends training. A file that cannot be written is tried again at each later export."""

    def __init__(self, behavior: str, run: RunFolder, project: Path | None) -> None:
        self.model = run.model_of(behavior)
        self.best = run.of(behavior) / "best.onnx"
        self.shipped: Exported | None = None  # what `model` holds, unless that is out of date
        self._behavior = behavior
        self._in_project = project and project / self.model.name
        self._best: Exported | None = None
        self._latest: Exported | None = None
        self._ships_best = False
        self._delivered: bytes | None = None  # what this process last saw to be in the project

    def convert(self, policy: Policy) -> bytes | None:
        try:
            return to_onnx(policy)
        except ExportError as error:
            self._warn(str(error))
            return None

    def export_latest(self, saved: Checkpoint, numbered: Path | None) -> None:
        self._latest = self._exported(saved)
        self._ships_best = saved.run.get(SHIPS_BEST, False)
        if self._latest and numbered:
            self._attempt(numbered, write_whole, self._latest.data)
        self.catch_up()

    def export_best(self, saved: Checkpoint) -> None:
        self._best = self._exported(saved)
        self._write_best()

    def catch_up(self) -> None:
        """Writes the model to ship, to the run's folder and to the project."""
        model = self._best if self._write_best() and self._ships_best else self._latest
        self.shipped = model if model and self._attempt(self.model, _write_if_changed, model.data) else None
        if model and self._in_project:
            self._attempt(self._in_project, self._deliver, model.data)

    def describe(self) -> str:
        """Says which model ships, with its step and score. Empty if it could not be written."""
        if not (shipped := self.shipped):
            return ""
        text = f"The model to ship is {self.model}, from {shipped}."
        if shipped is not self._latest:
            text += f" It is clearly better than the last one, from {self._latest}."
        elif not shipped.result and self._best and self._best.result:
            text += f" {self.best} is from {self._best}."
        return text + f" {self._in_project} is the same model." * (self._delivered == shipped.data)

    def _exported(self, saved: Checkpoint) -> Exported | None:
        data = self.convert(saved.policy())
        return Exported(data, saved.step, Result.stored_in(saved.run)) if data else None

    def _write_best(self) -> bool:
        """Returns whether there is a best model."""
        if not (self._best and self.best.with_suffix(".pt").exists()):
            return False
        self._attempt(self.best, _write_if_changed, self._best.data)
        return True

    def _deliver(self, path: Path, model: bytes) -> None:
        """The file is never absent and its .meta file is left alone, so Unity keeps its references to the asset."""
        found = _read(path)
        if found != model:
            if found and found != self._delivered:  # it may be the only copy
                kept = self.best.with_name(f"replaced-{zlib.crc32(found):08x}.onnx")
                write_whole(kept, found)
                log.info("The model that was at %s is kept as %s.", path, kept)
            path.parent.mkdir(exist_ok=True)
            write_whole(path, model, _draft_suffix())
        if not self._delivered:
            log.info("%s is kept equal to %s from now on.", path, self.model)
        self._delivered = model

    def _attempt(self, path: Path, write: Callable[[Path, bytes], None], model: bytes) -> bool:
        try:
            write(path, model)
        except OSError as error:
            self._warn(f"{path.parent}: {error.strerror}. {cure_for(error)}")
            return False
        return True

    def _warn(self, problem: str) -> None:
        log.warning(
            "'%s' cannot be exported: %s Training and checkpoints are not affected; "
            "'rltrain export' can try again later.",
            *(self._behavior, problem),
        )


def check_project_folder(folder: Path, run: RunFolder) -> None:
    """Only its last part is ever made, so that a command typed in the wrong place does not fill a new Assets."""
    flag = f"--export-to {folder}"
    if folder.is_file() or folder.suffix.lower() == ".onnx":
        raise UserError(f"{flag} names a file. Give a folder: each model is named after its behavior.")
    if folder.resolve().is_relative_to(run.path.resolve()):
        raise UserError(f"{flag} is within the run's own folder. Give another, such as the project's Assets/Models.")
    if not folder.parent.is_dir():
        raise UserError(f"{flag} cannot be made, as there is no {folder.parent.absolute()}. Give its full path.")
    probe = (folder if folder.is_dir() else folder.parent) / f"rltrain{_draft_suffix()}"
    try:
        probe.touch()
    except OSError as error:
        raise UserError(f"{flag} cannot be written to: {error.strerror}. Give another folder.") from error
    remove([probe])


def _draft_suffix() -> str:
    """Unity imports no .tmp file, and so gives it no .meta file. Other runs may write to the same folder."""
    return f".{os.getpid()}.tmp"


def _write_if_changed(path: Path, model: bytes) -> None:
    if _read(path) != model:
        write_whole(path, model)


def _read(path: Path) -> bytes | None:
    return patiently(path.read_bytes) if path.exists() else None
