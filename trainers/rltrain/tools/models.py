"""One behavior's stored policy: a checkpoint of rltrain or of `mlagents-learn`, or an ONNX file."""

from __future__ import annotations

import itertools
import json
import logging
import re
from abc import ABC, abstractmethod
from collections.abc import Mapping
from pathlib import Path
from typing import Any
from urllib.parse import unquote

import attrs
import torch
from torch import Tensor

from rltrain import registry
from rltrain.config.settings import BehaviorConfig, MemorySettings, NetworkSettings
from rltrain.errors import UserError
from rltrain.export.model_file import ModelFile
from rltrain.export.runtime import OnnxPolicy
from rltrain.networks.policy import Policy
from rltrain.play.sampler import require_fit
from rltrain.specs import BehaviorSpec
from rltrain.store import checkpoint, mlagents
from rltrain.store.checkpoint import Checkpoint
from rltrain.store.folder import RunFolder
from rltrain.transfer.growing import Misfit

log = logging.getLogger(__name__)


class Model(ABC):
    """`file` is what was read, and `onnx` is where its exported form belongs."""

    def __init__(self, file: Path, onnx: Path, behavior: str, step: int | None, lessons: Mapping[str, int]) -> None:
        self.file = file
        self.onnx = onnx
        self.behavior = behavior
        self.step = step
        self.lessons = lessons

    @property
    @abstractmethod
    def spec(self) -> BehaviorSpec:
        """As far as the files tell it."""

    @abstractmethod
    def policy(self, live: BehaviorSpec | None = None) -> Policy:
        """`live` is the environment's spec, if there is one."""

    def exported_policy(self, live: BehaviorSpec | None = None) -> Policy:
        """Plays the ONNX file."""
        file = ModelFile(self.onnx)
        if file.differs_from(self._weights()):
            log.warning(
                "%s is stale: it does not hold the weights of %s. It is played as it is. "
                "'rltrain export' brings it up to date.",
                *(self.onnx, self.file),
            )
        if live:
            require_fit(self.behavior, file.spec, live)
        memory = MemorySettings(memory_size=file.memory_size, cell="gru") if file.memory_size else None
        blank = NetworkSettings(hidden_units=1, vis_encode_type="fully_connected", memory=memory)
        return OnnxPolicy(self.onnx, Policy(live or self.spec, blank))

    def _weights(self) -> Mapping[str, Tensor]:
        return {}


class OwnCheckpoint(Model):
    """It holds its spec and its settings."""

    def __init__(self, file: Path, onnx: Path, data: dict[str, Any]) -> None:
        saved = Checkpoint.from_data(data, file)
        super().__init__(file, onnx, saved.behavior, saved.step, saved.run["lessons"])
        policy_alone = {name: part for name, part in saved.trainer.items() if name == "policy"}
        self._saved = attrs.evolve(saved, trainer=policy_alone, run={})  # a tournament holds many

    @property
    def spec(self) -> BehaviorSpec:
        return self._saved.spec

    def policy(self, live: BehaviorSpec | None = None) -> Policy:
        saved = self._saved
        if live and saved.format == 1 and not saved.spec.spaces:  # it holds no spaces to show its actions' scale
            spaces = live.with_action_scale_of(saved.spec).spaces
            saved = attrs.evolve(saved, spec=attrs.evolve(saved.spec, spaces=spaces))
        return saved.policy()

    def _weights(self) -> Mapping[str, Tensor]:
        return self._saved.trainer.get("policy", {})


class MlAgentsCheckpoint(Model):
    """It holds only weights. Its run's folder has the lessons, and its models show the spec."""

    def __init__(self, file: Path, onnx: Path, data: dict[str, Any]) -> None:
        self._run = RunFolder(file.absolute().parents[1])
        self._policy_state = data["Policy"]
        step = next(map(int, data.get("global_step", {}).values()), None)
        super().__init__(file, onnx, unquote(file.absolute().parent.name), step, _lessons_of(self._run))

    @property
    def spec(self) -> BehaviorSpec:
        if not (models := self._models()):
            raise UserError(
                f"{self.file} does not say what its agent senses, and its run has no .onnx file that would. "
                "Take it over with --initialize-from and max_steps: 0, which exports it."
            )
        return ModelFile(models[0]).spec

    def policy(self, live: BehaviorSpec | None = None) -> Policy:
        config = self._config()
        if live and self._models():
            require_fit(self.behavior, self.spec, live)
        spec = checkpoint.as_formerly_decoded(live) if live else self._with_goals(self.spec, config)
        with torch.random.fork_rng(devices=[]):
            trainer = registry.load("trainers", config.trainer_type)(spec, config)
        mlagents.load(trainer, {"Policy": self._policy_state}, self.file)
        return trainer.policy

    def _weights(self) -> Mapping[str, Tensor]:
        return self._policy_state

    def _models(self) -> list[Path]:
        places = [self.onnx, *sorted(self.file.parent.glob("*.onnx")), self._run.model_of(self.behavior)]
        return [each for each in places if each.is_file()]

    def _config(self) -> BehaviorConfig:
        """From the weights, as a run that was killed has no configuration. Playing needs no large buffer."""
        mlagents.require_readable({"Policy": self._policy_state}, self.file)
        try:
            config = mlagents.config_of(self._policy_state)
        except Misfit as error:
            raise UserError(f"{self.file} holds no policy that can be read: {error}. Play its .onnx file.") from error
        sizes = attrs.evolve(config.hyperparameters, buffer_size=config.hyperparameters.batch_size)
        return attrs.evolve(config, hyperparameters=sizes)

    def _with_goals(self, spec: BehaviorSpec, config: BehaviorConfig) -> BehaviorSpec:
        """A model does not mark its goal sensors, but their sizes must add up to the hypernetwork's input."""
        weights = (each for name, each in self._policy_state.items() if "hypernet" in name and each.ndim == 2)
        if (first := next(weights, None)) is None:
            return spec
        width = config.network_settings.hidden_units
        sizes = [{"vector": each.shape[0], "image": width}.get(each.kind, 0) for each in spec.observations]
        choices = itertools.product(*([False, True] if size else [False] for size in sizes))
        fitting = [each for each in choices if sum(itertools.compress(sizes, each)) == first.shape[1]]
        if len(fitting) != 1:
            raise UserError(
                f"{self.file} does not say which sensors are goals. "
                "Take it over with --initialize-from and max_steps: 0, which exports it."
            )
        pairs = zip(spec.observations, fitting[0], strict=True)
        return attrs.evolve(spec, observations=tuple(attrs.evolve(each, is_goal=is_goal) for each, is_goal in pairs))


class BareModel(Model):
    """An ONNX file without a checkpoint. Its name is only a guess at its behavior."""

    def __init__(self, file: Path) -> None:
        super().__init__(file, file, re.sub(r"(-\d+)?(\.rltrain|\.env)?$", "", file.stem), None, {})
        self._spec = ModelFile(file).spec

    @property
    def spec(self) -> BehaviorSpec:
        return self._spec

    def policy(self, live: BehaviorSpec | None = None) -> Policy:
        return self.exported_policy(live)


def from_checkpoint(file: Path, onnx: Path, data: dict[str, Any]) -> Model:
    return (MlAgentsCheckpoint if checkpoint.is_from_mlagents(data) else OwnCheckpoint)(file, onnx, data)


def in_folder(folder: Path, which: str | None = None) -> Model:
    """From a behavior's folder: `latest`, `best` or a step, and by default the model that ships."""
    data, file = checkpoint.find(folder, which) if which else checkpoint.find_shipped(folder)
    if which is None or (which == "latest" and file == checkpoint.find_shipped(folder)[1]):
        return from_checkpoint(file, folder.parent / f"{folder.name}.onnx", data)
    return from_checkpoint(file, _onnx_of(file, data), data)


def from_file(path: Path) -> Model:
    """An ONNX file stands for the checkpoint that it was exported from, if that is beside it."""
    if path.suffix.lower() != ".onnx":
        data = checkpoint.read_data(path)
        return from_checkpoint(path, _onnx_of(path, data), data)
    if (file := path.with_suffix(".pt")).is_file():
        return from_checkpoint(file, path, checkpoint.read_data(file))
    return in_folder(path.with_suffix("")) if (path.with_suffix("") / checkpoint.LATEST).is_file() else BareModel(path)


def _onnx_of(file: Path, data: dict[str, Any]) -> Path:
    """Where a checkpoint's exported form belongs. The latest one's is `<Behavior>.onnx`, unless the best ships."""
    folder = file.absolute().parent
    if file.name != checkpoint.LATEST:
        return file.with_suffix(".onnx")
    if data.get("run", {}).get(checkpoint.SHIPS_BEST):
        return file.with_name(f"{folder.name}-{data['step']}.onnx")
    return folder.parent / f"{folder.name}.onnx"


def _lessons_of(run: RunFolder) -> dict[str, int]:
    file = run.logs / "training_status.json"
    try:
        status = json.loads(file.read_bytes())
        return {name: int(entry["lesson_num"]) for name, entry in status.items() if "lesson_num" in entry}
    except FileNotFoundError:
        return {}
    except (OSError, ValueError, TypeError, AttributeError):
        log.warning("%s is damaged, so a curriculum stays in its first lesson.", file)
        return {}
