"""Writes one behavior's checkpoints, its replay buffer and its ONNX files."""

import contextlib
import hashlib
import itertools
import logging
import os
import zlib
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import attrs

from rltrain.algorithms.base.trainer import Trainer
from rltrain.config.settings import BehaviorConfig
from rltrain.errors import RltrainError, UserError
from rltrain.export.onnx import ExportError, to_onnx
from rltrain.store import checkpoint
from rltrain.store.checkpoint import SHIPS_BEST, Checkpoint, Result
from rltrain.store.files import SPARE, HeldError, cure_for, moved_together, remove, replacing, with_retries, write_whole
from rltrain.store.folder import RunFolder

log = logging.getLogger(__name__)


class SaveError(RltrainError):
    """A checkpoint could not be written. Training can go on."""


class Exported(NamedTuple):
    """A checkpoint converted to ONNX."""

    data: bytes
    step: int
    result: Result | None

    def __str__(self) -> str:
        return f"step {self.step:,} ({self.result or 'not evaluated'})"


class Saver:
    """Writes one behavior's files. A failed export only warns, and is tried again at the next save.

    `project` is the folder of `--export-to`. `prepare` makes the behavior's folder, and is called before each save.
    """

    def __init__(
        self,
        behavior: str,
        run: RunFolder,
        config: BehaviorConfig,
        project: Path | None,
        prepare: Callable[[str], Path],
    ) -> None:
        self.folder = run.of(behavior)
        self.latest = self.folder / checkpoint.LATEST
        self.best = self.folder / checkpoint.BEST
        self.model = run.model_of(behavior)
        self.shipped: Exported | None = None  # the contents of `self.model`, or None if writing it failed
        # The mean reward at each checkpoint's step, for training_status.json.
        self.rewards: dict[int, float | None] = {}
        self._behavior = behavior
        self._run = run
        self._config = config
        self._prepare = prepare
        self._spare = self.folder / SPARE
        self._in_project = project and project / self.model.name
        self._best_model: Exported | None = None
        self._latest_model: Exported | None = None
        self._converted: dict[bytes, bytes] = {}  # the last ONNX export, keyed by a hash of its policy
        self._ships_best = False
        self._delivered: bytes | None = None  # the model that this process last wrote to the --export-to folder

    def save(self, saved: Checkpoint, numbered: bool = False) -> Path:
        """Write `saved` as the latest checkpoint, export it to ONNX, and return the checkpoint's path.

        With `numbered`, also add `<Behavior>-<step>.pt`. An existing file of that name is always updated.
        """
        copy = self._numbered(saved.step)
        with self._writing(saved) as data:
            path = self._write_latest(data)  # written first, so that no numbered checkpoint is newer
            if numbered or copy.exists():
                write_whole(path := copy, data)
        self._export_latest(saved)
        if numbered:
            self._rotate(saved.step)
        return path

    def save_best(self, saved: Checkpoint) -> None:
        with self._writing(saved) as data:
            write_whole(self.best, data)
        self._best_model = self.convert(saved)
        self._write_best_model()

    def save_replay(self, trainer: Trainer) -> None:
        try:
            if getattr(trainer.settings, "save_replay_buffer", False):
                with replacing(self._run.replay_of(self._behavior)) as file:
                    trainer.buffer.save(file)
        except OSError as error:
            log.warning("The checkpoint is saved, but not the replay buffer: %s. %s", error.strerror, cure_for(error))

    def resume(self, saved: Checkpoint, is_rollback: bool) -> Checkpoint | None:
        """Export the resumed checkpoint, in case a crash prevented that. Returns the best checkpoint, or None."""
        if is_rollback:
            self._roll_back_to(saved)
        if best := self.read_best(checkpoint.DamagedCheckpoint):
            self._best_model = self.convert(best)
        self._export_latest(saved)
        return best

    def read_best(self, tolerated: type[UserError] = UserError) -> Checkpoint | None:
        """Return best.pt, or None if it is missing or reading it raises a `tolerated` error."""
        try:
            return Checkpoint.read(self.best) if self.best.exists() else None
        except tolerated as error:
            log.warning("%s The next evaluated model will replace it.", error)
            return None

    def convert(self, saved: Checkpoint) -> Exported | None:
        """Convert a checkpoint to ONNX. If that fails, warn and return None."""
        policy = _fingerprint(saved)
        try:
            if policy not in self._converted:  # the same weights are often saved as the latest and as the best
                self._converted = {policy: to_onnx(saved.policy())}
        except ExportError as error:
            self._warn(str(error))
            return None
        return Exported(self._converted[policy], saved.step, Result.stored_in(saved.run))

    def ship(self) -> None:
        """Write the run's final model (the latest, or the best if clearly better) to the run and to `--export-to`."""
        model = self._best_model if self._write_best_model() and self._ships_best else self._latest_model
        self.shipped = model if model and self._attempt(self.model, _write_if_changed, model) else None
        if model and self._in_project:
            self._attempt(self._in_project, self._deliver, model)

    def describe(self) -> str:
        """Say which model was exported, with its step and score. Returns "" if that model could not be written."""
        if not (shipped := self.shipped):
            return ""
        text = f"The model to ship is {self.model}, from {shipped}."
        if shipped is not self._latest_model:
            text += f" It is clearly better than the last one, from {self._latest_model}."
        elif not shipped.result and self._best_model and self._best_model.result:
            text += f" {self.best.with_suffix('.onnx')} is from {self._best_model}."
        return text + f" {self._in_project} is the same model." * (self._delivered == shipped.data)

    def status(self) -> dict[str, Any]:
        """Return this behavior's entry in `training_status.json`."""
        entries = [
            {
                "steps": step,
                "file_path": str(path.with_suffix(".onnx")),
                "reward": self.rewards.get(step),
                "creation_time": path.stat().st_mtime,
                "auxillary_file_paths": [str(path)],  # ML-Agents' spelling
            }
            for step, path in checkpoint.numbered(self.folder).items()
        ]
        final = {"final_checkpoint": entries[-1] | {"file_path": str(self.model)}} if entries else {}
        return {"checkpoints": entries, **final}

    def _numbered(self, step: int) -> Path:
        return self.folder / f"{self.folder.name}-{step}.pt"

    def _rotate(self, newest: int) -> None:
        """Keep only `keep_checkpoints` checkpoints. Those saved between intervals, as at Ctrl-C, are deleted first."""
        keep = self._config.keep_checkpoints
        interval = self._config.steps_between_checkpoints
        older = [step for step in checkpoint.numbered(self.folder) if step < newest]
        extra = {step for before, step in itertools.pairwise([0, *older]) if before // interval == step // interval}
        by_worth = sorted(older, key=lambda step: (step not in extra, step), reverse=True)
        doomed = [self._numbered(step) for step in by_worth[keep - 1 :]] if keep > 0 else []
        try:  # if an ONNX file is locked, keep its checkpoint too, so that both are deleted later
            held = remove(file.with_suffix(".onnx") for file in doomed)
            remove(file for file in doomed if file.with_suffix(".onnx") not in held)
        except OSError as error:
            log.warning("The checkpoint is saved, but older ones cannot be deleted: %s.", error)

    def _roll_back_to(self, saved: Checkpoint) -> None:
        """Move all checkpoints newer than `saved` into a subfolder, so that no later resume picks one of them."""
        later = [path for step, path in checkpoint.numbered(self.folder).items() if step > saved.step]
        later += [path for path in (self.best, self.latest, self._spare) if checkpoint.step_of(path) > saved.step]
        files = [file for path in later for file in (path, path.with_suffix(".onnx")) if file.exists()]
        places = (self.folder / f"abandoned-{number}" for number in itertools.count(1))
        aside = next(place for place in places if not any(place.glob("*")))
        with self._writing(saved) as data:
            if files:
                aside.mkdir(exist_ok=True)
            with moved_together({file: aside / file.name for file in files}):
                self._write_latest(data)
        if files:
            log.info("The checkpoints after step %s are set aside in %s.", f"{saved.step:,}", aside)

    def _write_latest(self, data: bytes) -> Path:
        try:
            write_whole(self.latest, data)
        except HeldError as error:
            write_whole(self._spare, data)
            log.warning("%s. The checkpoint is saved as %s, which a resume will use.", error.strerror, self._spare)
            return self._spare
        remove([self._spare])
        return self.latest

    @contextlib.contextmanager
    def _writing(self, saved: Checkpoint) -> Iterator[bytes]:
        data = saved.to_bytes()
        try:
            self._prepare(self._behavior)
            yield data
        except OSError as error:
            earlier = "Earlier checkpoints are intact. " * (self._behavior in self._run.behaviors())
            raise SaveError(
                f"Cannot save '{self._behavior}' at step {saved.step} in {self.folder}: {error.strerror}. "
                f"{earlier}{cure_for(error)}"
            ) from error

    def _export_latest(self, saved: Checkpoint) -> None:
        self._latest_model = self.convert(saved)
        self._ships_best = saved.run.get(SHIPS_BEST, False)
        if self._latest_model and (numbered := self._numbered(saved.step)).exists():
            self._attempt(numbered.with_suffix(".onnx"), _write_if_changed, self._latest_model)
        self.ship()

    def _write_best_model(self) -> bool:
        """Write best.onnx, and return whether there is a best model."""
        if not (self._best_model and self.best.exists()):
            return False
        self._attempt(self.best.with_suffix(".onnx"), _write_if_changed, self._best_model)
        return True

    def _deliver(self, path: Path, model: bytes) -> None:
        """Replace the model in the Unity project in place. Its .meta file stays, so references to it keep working."""
        found = _read(path)
        if found != model:
            # Back up a model that this run did not write, as it may be the user's only copy.
            if found and found != self._delivered:
                kept = self.best.with_name(f"replaced-{zlib.crc32(found):08x}.onnx")
                write_whole(kept, found)
                log.info("The model that was at %s is kept as %s.", path, kept)
            path.parent.mkdir(exist_ok=True)
            write_whole(path, model, _draft_suffix())
        if not self._delivered:
            log.info("From now on, %s is updated whenever %s changes.", path, self.model)
        self._delivered = model

    def _attempt(self, path: Path, write: Callable[[Path, bytes], None], model: Exported) -> bool:
        try:
            write(path, model.data)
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
    """Check the folder of `--export-to`. Its parent must exist, so that a wrong path makes no new Assets folder."""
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


def _fingerprint(saved: Checkpoint) -> bytes:
    """Hash all that a checkpoint's ONNX file depends on."""
    return hashlib.sha256(attrs.evolve(saved, trainer={"policy": saved.trainer["policy"]}, run={}).to_bytes()).digest()


def _draft_suffix() -> str:
    """Return a suffix for temporary files. Unity ignores .tmp files, and the process id keeps runs apart."""
    return f".{os.getpid()}.tmp"


def _write_if_changed(path: Path, model: bytes) -> None:
    if _read(path) != model:
        write_whole(path, model)


def _read(path: Path) -> bytes | None:
    return with_retries(path.read_bytes) if path.exists() else None
