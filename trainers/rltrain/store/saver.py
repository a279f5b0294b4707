"""Writes one behavior's checkpoints and models, and rotates them."""

import itertools
import logging
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
import torch

from rltrain.algorithms.base.state import is_collection
from rltrain.algorithms.base.trainer import Trainer
from rltrain.config.settings import BehaviorConfig
from rltrain.errors import RltrainError
from rltrain.export.onnx import ExportError, to_onnx
from rltrain.networks.policy import Policy
from rltrain.store import checkpoint
from rltrain.store.checkpoint import Checkpoint
from rltrain.store.files import cure_for, replacing, write_whole
from rltrain.store.folder import RunFolder

log = logging.getLogger(__name__)


class SaveError(RltrainError):
    """The disk refused. Training can go on."""


class Saver:
    """One behavior's files. `prepare` makes its folder before each write."""

    def __init__(self, behavior: str, run: RunFolder, config: BehaviorConfig, prepare: Callable[[str], Path]) -> None:
        self._behavior = behavior
        self._run = run
        self._config = config
        self._prepare = prepare
        self.folder = run.of(behavior)
        self.model = run.model_of(behavior)
        self.latest = self.folder / checkpoint.LATEST
        self.best = self.folder / checkpoint.BEST
        self.has_model = False  # of the latest checkpoint
        self._rewards: dict[int, float | None] = {}

    def save(self, saved: Checkpoint, trainer: Trainer, reward: float | None) -> None:
        numbered = self._numbered(saved.step)
        self._write(saved, self.latest, numbered)  # in this order, the first is never behind
        self._rewards[saved.step] = reward
        self.has_model = self.export(saved.policy(), numbered.with_suffix(".onnx"), self.model)
        try:
            if getattr(trainer.settings, "save_replay_buffer", False):
                with replacing(self._run.replay_of(self._behavior)) as file:
                    trainer.buffer.save(file)
            self._rotate(saved.step)
        except OSError as error:
            log.warning("The checkpoint is saved, but not the replay buffer or the clean-up after it: %s.", error)

    def save_best(self, saved: Checkpoint) -> None:
        self._write(saved, self.best)
        self.export(saved.policy(), self.best.with_suffix(".onnx"))

    def resume(self, saved: Checkpoint, is_rollback: bool) -> Checkpoint | None:
        """Makes the folder agree with `saved`, as a crash may have come before an export. Returns the best one."""
        try:
            best = Checkpoint.read(self.best) if self.best.exists() else None
        except checkpoint.DamagedCheckpoint as error:
            log.warning("%s The next score takes its place.", error)
            best = None
        if is_rollback:
            later = [path for step, path in checkpoint.numbered(self.folder).items() if step > saved.step]
            if best and best.step > saved.step:
                later.append(self.best)
                best = None
            self._set_aside(later, saved)
        numbered = self._numbered(saved.step)
        self.has_model = self.export(saved.policy(), self.model, *[numbered.with_suffix(".onnx")] * numbered.exists())
        if best:
            self.export(best.policy(), self.best.with_suffix(".onnx"))
        return best

    def export(self, policy: Policy, *paths: Path) -> bool:
        """Whether it worked. A failure never ends training. With no paths, this is a trial."""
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
            return False
        return True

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
        for step in by_worth[keep - 1 :] if keep > 0 else ():
            self._numbered(step).unlink()
            self._numbered(step).with_suffix(".onnx").unlink(missing_ok=True)

    def _set_aside(self, later: list[Path], saved: Checkpoint) -> None:
        if later:
            places = (self.folder / f"abandoned-{number}" for number in itertools.count(1))
            aside = next(place for place in places if not place.exists())
            aside.mkdir()
            for file in (*later, *(path.with_suffix(".onnx") for path in later)):
                if file.exists():
                    file.replace(aside / file.name)
            log.info("The checkpoints after step %s are set aside in %s.", f"{saved.step:,}", aside)
        self._write(saved, self.latest)

    def _write(self, saved: Checkpoint, *paths: Path) -> None:
        data = saved.to_bytes()
        try:
            self._prepare(self._behavior)
            for path in paths:
                write_whole(path, data)
        except OSError as error:
            earlier = "Earlier checkpoints are whole. " * (self._behavior in self._run.behaviors())
            raise SaveError(
                f"Cannot save '{self._behavior}' at step {saved.step} in {self.folder}: {error.strerror}. "
                f"{earlier}{cure_for(error)}"
            ) from error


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
