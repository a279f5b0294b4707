"""Writes one behavior's checkpoints, and rotates them."""

import contextlib
import io
import itertools
import logging
import os
import zlib
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import attrs
import numpy as np
import torch

from rltrain.algorithms.base.state import is_collection
from rltrain.algorithms.base.trainer import Trainer
from rltrain.config.settings import BehaviorConfig
from rltrain.errors import RltrainError, UserError
from rltrain.export.onnx import ExportError, to_onnx
from rltrain.networks.policy import Policy
from rltrain.store import checkpoint
from rltrain.store.checkpoint import RESULT, SHIPS_BEST, Checkpoint, Result
from rltrain.store.files import SPARE, HeldError, cure_for, moved_together, patiently, remove, replacing, write_whole
from rltrain.store.folder import RunFolder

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


class SaveError(RltrainError):
    """The disk refused. Training can go on."""


class Saver:
    """One behavior's files. `prepare` makes its folder before each write."""

    def __init__(
        self,
        behavior: str,
        run: RunFolder,
        config: BehaviorConfig,
        exporter: Exporter,
        prepare: Callable[[str], Path],
    ) -> None:
        self._behavior = behavior
        self._run = run
        self._config = config
        self._prepare = prepare
        self.exporter = exporter
        self.folder = run.of(behavior)
        self.latest = self.folder / checkpoint.LATEST
        self.best = self.folder / checkpoint.BEST
        self._spare = self.folder / SPARE
        self._rewards: dict[int, float | None] = {}

    @property
    def model(self) -> Path:
        return self.exporter.model

    def save(self, saved: Checkpoint, trainer: Trainer, reward: float | None) -> Path:
        """As the latest checkpoint and as a numbered one, which it returns."""
        numbered = self._numbered(saved.step)
        with self._writing(saved) as data:
            self._write_latest(data)  # first, so that it is never behind
            write_whole(numbered, data)
        self._rewards[saved.step] = reward
        self.exporter.export_latest(saved, numbered.with_suffix(".onnx"))
        self._rotate(saved.step)
        self._save_replay(trainer)
        return numbered

    def save_latest(self, saved: Checkpoint, trainer: Trainer) -> Path:
        """Leaves the numbered checkpoints as they are. Returns the file."""
        with self._writing(saved) as data:
            path = self._write_latest(data)
        self.exporter.export_latest(saved, None)
        self._save_replay(trainer)
        return path

    def save_best(self, saved: Checkpoint) -> None:
        with self._writing(saved) as data:
            write_whole(self.best, data)
        self.exporter.export_best(saved)

    def save_evaluated(self, saved: Checkpoint) -> None:
        """As the latest checkpoint, and over a numbered one of its step. The replay is left as it is."""
        numbered = self._numbered(saved.step)
        with self._writing(saved) as data:
            self._write_latest(data)
            if has_number := numbered.exists():
                write_whole(numbered, data)
        self.exporter.export_latest(saved, numbered.with_suffix(".onnx") if has_number else None)

    def rescore_best(self, best: Checkpoint, result: Result) -> None:
        """Changes nothing but the score in best.pt, which may be of an earlier format."""
        with self._writing(best):
            data = checkpoint.read_data(self.best)
            data["run"][RESULT] = attrs.asdict(result)
            data["run"]["scores"] |= {"best": result.score, "score": result.score}
            torch.save(data, file := io.BytesIO())
            write_whole(self.best, file.getvalue())
        self.exporter.export_best(Checkpoint.from_data(data, self.best))

    def resume(self, saved: Checkpoint, is_rollback: bool) -> Checkpoint | None:
        """Makes the folder agree with `saved`, as a crash may have come before an export. Returns the best one."""
        if is_rollback:
            self._roll_back_to(saved)
        try:
            best = Checkpoint.read(self.best) if self.best.exists() else None
        except checkpoint.DamagedCheckpoint as error:
            log.warning("%s The next score takes its place.", error)
            best = None
        if best:
            self.exporter.export_best(best)
        numbered = self._numbered(saved.step)
        self.exporter.export_latest(saved, numbered.with_suffix(".onnx") if numbered.exists() else None)
        return best

    def status(self) -> dict[str, Any]:
        """This behavior's entry in `training_status.json`."""
        entries = [
            {
                "steps": step,
                "file_path": str(path.with_suffix(".onnx")),
                "reward": self._rewards.get(step),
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
        """Those from between two multiples of the interval, as after Ctrl-C, are the first to go."""
        keep = self._config.keep_checkpoints
        interval = self._config.steps_between_checkpoints
        older = [step for step in checkpoint.numbered(self.folder) if step < newest]
        extra = {step for before, step in itertools.pairwise([0, *older]) if before // interval == step // interval}
        by_worth = sorted(older, key=lambda step: (step not in extra, step), reverse=True)
        doomed = [self._numbered(step) for step in by_worth[keep - 1 :]] if keep > 0 else []
        try:  # a checkpoint stays while its model is held, so that the next rotation finds both
            held = remove(file.with_suffix(".onnx") for file in doomed)
            remove(file for file in doomed if file.with_suffix(".onnx") not in held)
        except OSError as error:
            log.warning("The checkpoint is saved, but older ones cannot be deleted: %s.", error)

    def _save_replay(self, trainer: Trainer) -> None:
        try:
            if getattr(trainer.settings, "save_replay_buffer", False):
                with replacing(self._run.replay_of(self._behavior)) as file:
                    trainer.buffer.save(file)
        except OSError as error:
            log.warning("The checkpoint is saved, but not the replay buffer: %s. %s", error.strerror, cure_for(error))

    def _roll_back_to(self, saved: Checkpoint) -> None:
        """A later checkpoint that stayed would be taken for one of the new course, so all move or none."""
        later = [path for step, path in checkpoint.numbered(self.folder).items() if step > saved.step]
        later += [path for path in (self.best, self.latest, self._spare) if _step_of(path) > saved.step]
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
            earlier = "Earlier checkpoints are whole. " * (self._behavior in self._run.behaviors())
            raise SaveError(
                f"Cannot save '{self._behavior}' at step {saved.step} in {self.folder}: {error.strerror}. "
                f"{earlier}{cure_for(error)}"
            ) from error


def _step_of(path: Path) -> int:
    """-1 for a file that is missing or damaged."""
    try:
        return checkpoint.read_data(path).get("step", -1) if path.exists() else -1
    except checkpoint.DamagedCheckpoint:
        return -1


@torch.no_grad()
def require_sound(saved: Checkpoint, observations: list[np.ndarray] | None) -> Checkpoint:
    """Returns `saved`. Weights can be finite and yet give actions that are not, so they are tried on `observations`."""
    spec = saved.spec
    arrays = observations or [np.ones((1, *sensor.shape), np.float32) for sensor in spec.observations]
    policy = saved.policy().eval()
    count = len(arrays[0])
    memory = torch.zeros(count, 1, policy.body.memory_size) if policy.body.memory_size else None
    with torch.random.fork_rng(devices=[]):
        actions, _ = policy.step(list(map(torch.tensor, arrays)), torch.ones(count, sum(spec.actions.branches)), memory)
        outputs = [actions.sample().continuous, *(branch.logits.softmax(dim=1) for branch in actions.branches)]
    gives_numbers = torch.cat(outputs, dim=1).isfinite().all(dim=1).float().mean() > 0.5
    if not (gives_numbers and all(tensor.isfinite().all() for tensor in _tensors(saved.trainer))):
        raise RltrainError(
            f"The weights of '{saved.behavior}' hold or give NaN or inf, so they are not saved. "
            "Resume from the last checkpoint with a lower learning_rate, or smaller rewards."
        )
    return saved


def _tensors(state: Any) -> Iterator[torch.Tensor]:
    if isinstance(state, torch.Tensor):
        yield state
    elif isinstance(state, dict | list | tuple) and not is_collection(state):
        for item in state.values() if isinstance(state, dict) else state:
            yield from _tensors(item)
