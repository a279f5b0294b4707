"""One behavior's stored policy: a checkpoint of rltrain or of `mlagents-learn`, or an ONNX file."""

from __future__ import annotations

import json
import logging
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any
from urllib.parse import unquote

import attrs
from torch import Tensor

from rltrain.errors import UserError
from rltrain.export.model_file import ModelFile
from rltrain.export.runtime import OnnxPolicy
from rltrain.networks.policy import Policy, smallest_network
from rltrain.play.sampler import require_fit
from rltrain.specs import BehaviorSpec
from rltrain.store import checkpoint, mlagents
from rltrain.store.checkpoint import SHIPPED, Checkpoint
from rltrain.store.folder import RunFolder, folder_name

log = logging.getLogger(__name__)


@attrs.frozen(eq=False)
class Model:
    """A stored policy, without the rest of its trainer. `policy` and `exported_policy` rebuild it."""

    file: Path  # the checkpoint or ONNX file that was read
    onnx: Path  # the path of the model's ONNX export, which may not exist
    behavior: str  # guessed from the file's name if there is only an ONNX file
    step: int | None = None
    lessons: Mapping[str, int] = attrs.Factory(dict)
    _weights: Mapping[str, Tensor] = attrs.Factory(dict)
    _saved: Checkpoint | None = None  # None unless rltrain wrote the checkpoint

    @staticmethod
    def in_folder(folder: Path, which: str | None = None) -> Model:
        """Read `latest`, `best` or a step from a behavior's folder. The default is the run's exported model."""
        data, file = checkpoint.find(folder, which or SHIPPED)
        ships = which is None or (which == "latest" and file == checkpoint.find(folder, SHIPPED)[1])
        return Model._of(data, file, folder.parent / f"{folder.name}.onnx" if ships else None)

    @staticmethod
    def read(path: Path) -> Model:
        """Read a checkpoint or an ONNX file. For an ONNX file in a run, read the checkpoint that it came from."""
        if path.suffix.lower() != ".onnx":
            return Model._of(checkpoint.read_data(path), path)
        if (file := path.with_suffix(".pt")).is_file():
            return Model._of(checkpoint.read_data(file), file, path)
        if (path.with_suffix("") / checkpoint.LATEST).is_file():
            return Model.in_folder(path.with_suffix(""))
        ModelFile(path)  # refuses a file that cannot be played
        return Model(path, path, re.sub(r"(-\d+)?(\.rltrain|\.env)?$", "", path.stem))

    @staticmethod
    def _of(data: dict[str, Any], file: Path, onnx: Path | None = None) -> Model:
        onnx = onnx or _onnx_of(file, data)
        if checkpoint.is_from_mlagents(data):
            folder = file.absolute().parent
            lessons = _lessons_of(RunFolder(folder.parent))
            return Model(file, onnx, unquote(folder.name), mlagents.step_of(data), lessons, data["Policy"])
        saved = Checkpoint.from_data(data, file)
        weights = saved.trainer.get("policy", {})
        # Keep only the policy, to save memory when a tournament loads many models.
        policy_alone = attrs.evolve(saved, trainer={"policy": weights}, run={})
        return Model(file, onnx, saved.behavior, saved.step, saved.run["lessons"], weights, policy_alone)

    @property
    def has_checkpoint(self) -> bool:
        return self.file != self.onnx

    @property
    def is_from_mlagents(self) -> bool:
        return self.has_checkpoint and not self._saved

    @property
    def spec(self) -> BehaviorSpec:
        """The sensors and actions. Without a checkpoint of rltrain, they are read from an ONNX file."""
        if self._saved:
            return self._saved.spec
        if not (export := self._any_export()):
            raise UserError(
                f"{self.file} does not store its agent's sensors, and its run has no .onnx file that does. "
                "Load it with --initialize-from and max_steps: 0, which exports it."
            )
        return ModelFile(export).spec

    def policy(self, live: BehaviorSpec | None = None) -> Policy:
        """Rebuild the policy from its checkpoint, if it has one. `live` is the environment's spec, if known."""
        if saved := self._saved:
            if live and saved.format == 1 and not saved.spec.spaces:  # format 1 did not store the action bounds
                spaces = live.with_action_scale_of(saved.spec).spaces
                saved = attrs.evolve(saved, spec=attrs.evolve(saved.spec, spaces=spaces))
            return saved.policy()
        if not self.has_checkpoint:
            return self.exported_policy(live)
        if live and self._any_export():
            require_fit(self.behavior, self.spec, live)
        data = {"Policy": self._weights}
        spec = checkpoint.as_formerly_decoded(live) if live else mlagents.with_goals(data, self.file, self.spec)
        return mlagents.convert(data, self.file, spec).policy()

    def exported_policy(self, live: BehaviorSpec | None = None) -> Policy:
        """Return a policy that runs the ONNX file."""
        file = ModelFile(self.onnx)
        if file.differs_from(self._weights):
            log.warning(
                "%s is stale: it does not hold the weights of %s. It is played as it is. "
                "'rltrain export' brings it up to date.",
                *(self.onnx, self.file),
            )
        if live:
            require_fit(self.behavior, file.spec, live)
        return OnnxPolicy(self.onnx, Policy(live or self.spec, smallest_network(file.memory_size)))

    def _any_export(self) -> Path | None:
        """Return an ONNX file of this behavior, from any step."""
        folder = self.file.absolute().parent
        places = [self.onnx, *sorted(folder.glob("*.onnx")), RunFolder(folder.parent).model_of(self.behavior)]
        return next(filter(Path.is_file, places), None)


def _onnx_of(file: Path, data: dict[str, Any]) -> Path:
    """Return the path at which training exports a checkpoint. For checkpoint.pt, that is usually `<Behavior>.onnx`."""
    folder = file.absolute().parent
    run = RunFolder(folder.parent)
    is_in_run = run.configuration.exists() or run.logs.is_dir() or folder.name == folder_name(data.get("behavior", ""))
    if file.name != checkpoint.LATEST or not is_in_run:
        return file.with_suffix(".onnx")
    if data.get("run", {}).get(checkpoint.SHIPS_BEST):
        return file.with_name(f"{folder.name}-{data['step']}.onnx")
    return folder.parent / f"{folder.name}.onnx"


def _lessons_of(run: RunFolder) -> dict[str, int]:
    """Read the lessons that a run of `mlagents-learn` had reached."""
    file = run.logs / "training_status.json"
    try:
        status = json.loads(file.read_bytes())
        return {name: int(entry["lesson_num"]) for name, entry in status.items() if "lesson_num" in entry}
    except FileNotFoundError:
        return {}
    except (OSError, ValueError, TypeError, AttributeError):
        log.warning("%s is damaged, so a curriculum stays in its first lesson.", file)
        return {}
