"""Writes one behavior's checkpoints and models, and rotates them."""

import logging
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch

from rltrain.algorithms.trainer import Trainer
from rltrain.errors import RltrainError
from rltrain.export.onnx import ExportError, to_onnx
from rltrain.networks.policy import Policy
from rltrain.run import checkpoint
from rltrain.run.checkpoint import Checkpoint
from rltrain.run.files import replacing, write_whole
from rltrain.run.folder import RunFolder

log = logging.getLogger(__name__)

REPLAY = "last_replay_buffer.npz"


class SaveError(RltrainError):
    pass


class Saver:
    def __init__(self, behavior: str, run: RunFolder, keep: int) -> None:
        self._behavior, self._keep = behavior, keep
        self.folder, self.model = run.of(behavior), run.model_of(behavior)
        self._rewards: dict[int, float | None] = {}

    def save(self, saved: Checkpoint, trainer: Trainer, reward: float | None) -> None:
        numbered = self.folder / f"{self.folder.name}-{saved.step}.pt"
        self._write(saved, self.folder / checkpoint.LATEST, numbered)  # in this order, the first is never behind
        self._rewards[saved.step] = reward
        self.export(saved.policy(), numbered.with_suffix(".onnx"), self.model)
        try:
            if getattr(trainer.settings, "save_replay_buffer", False):
                with replacing(self.folder / REPLAY) as file:
                    trainer.buffer.save(file)
            # Later steps exist only after a resume from an earlier one. They are left alone.
            earlier = [path for step, path in checkpoint.numbered(self.folder).items() if step <= saved.step]
            for path in earlier[: -self._keep] if self._keep > 0 else ():
                path.unlink()
                path.with_suffix(".onnx").unlink(missing_ok=True)
        except OSError as error:
            log.warning("The checkpoint is saved, but not the replay buffer or the clean-up after it: %s.", error)

    def save_best(self, saved: Checkpoint) -> None:
        path = self.folder / checkpoint.BEST
        self._write(saved, path)
        self.export(saved.policy(), path.with_suffix(".onnx"))

    def export(self, policy: Policy, *paths: Path) -> None:
        """A failure never ends training. With no paths, this is a trial."""
        try:
            model = to_onnx(policy)
            for path in paths:
                write_whole(path, model)
        except (ExportError, OSError) as error:
            log.warning(
                "'%s' cannot be exported: %s Training and checkpoints are not affected; "
                "'rltrain export' can try again later.",
                *(self._behavior, f"{error.strerror}." if isinstance(error, OSError) else error),
            )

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

    def _write(self, saved: Checkpoint, *paths: Path) -> None:
        if not all(tensor.isfinite().all() for tensor in _tensors(saved.trainer)):
            raise RltrainError(
                f"The weights of '{self._behavior}' hold NaN or inf, so they are not saved. "
                "Resume from the last checkpoint with a lower learning_rate, or smaller rewards."
            )
        data = saved.to_bytes()
        try:
            self.folder.mkdir(exist_ok=True)
            for path in paths:
                write_whole(path, data)
        except OSError as error:
            raise SaveError(
                f"Cannot save '{self._behavior}' at step {saved.step} in {self.folder}: {error.strerror}. "
                "Earlier checkpoints are whole. Free some space, or check the folder's permissions."
            ) from error


def _tensors(state: Any) -> Iterator[torch.Tensor]:
    if isinstance(state, torch.Tensor):
        yield state
    elif isinstance(state, dict | list | tuple):
        for item in state.values() if isinstance(state, dict) else state:
            yield from _tensors(item)
