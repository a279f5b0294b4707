"""A run folder, opened to use its models: for eval, export and record."""

from __future__ import annotations

import contextlib
import threading
from collections.abc import Iterable, Iterator
from pathlib import Path

import attrs

from rltrain.algorithms.base import hardware
from rltrain.config.loading import Override, load_config
from rltrain.config.settings import Config
from rltrain.envs.opening import EnvSource
from rltrain.envs.unity.decoding import version_numbers
from rltrain.errors import UserError, did_you_mean
from rltrain.export.onnx import to_onnx
from rltrain.export.runtime import OnnxPolicy
from rltrain.play.playback import Playback, seeded, separate_sampler
from rltrain.play.task import Task
from rltrain.run.hooks.curriculum import Curriculum
from rltrain.store import checkpoint
from rltrain.store.checkpoint import Checkpoint
from rltrain.store.files import write_for_user
from rltrain.store.folder import RunFolder


class TrainedRun:
    """One checkpoint of each behavior, and the model that belongs to it."""

    def __init__(self, path: Path, which: str = "latest") -> None:
        """`path` is a run's folder, or one checkpoint or model inside it."""
        if path.is_file():
            if which != "latest":
                raise UserError(f"{path} is one file, so the checkpoint '{which}' cannot apply. Give the run's folder.")
            file = _checkpoint_of(path) if path.suffix.lower() == ".onnx" else path
            saved = Checkpoint.read(file)
            self.folder = RunFolder(file.absolute().parents[1])
            self.checkpoints = {saved.behavior: saved}
            self._models = {saved.behavior: path.with_suffix(".onnx")}
            if path.name == checkpoint.LATEST:
                self._models[saved.behavior] = self.folder.model_of(saved.behavior)
            return
        self.folder = RunFolder(path)
        if not (names := self.folder.behaviors()):
            guess = RunFolder(Path("results") / path)
            hint = (
                f"Did you mean {guess.path}?" if guess.behaviors() else "Give a run's folder, such as results/my-run."
            )
            raise UserError(f"{path} holds no checkpoint. {hint}")
        self.checkpoints = {}
        self._models = {}
        for name in names:
            data, file = checkpoint.find(self.folder.of(name), which)
            self.checkpoints[name] = Checkpoint.from_data(data, file)
            self._models[name] = self.folder.model_of(name) if which == "latest" else file.with_suffix(".onnx")

    def export(self, out: Path | None, unity_version: str | None) -> Iterator[Path]:
        """Writes each behavior's model, by default where training puts it, and yields its path."""
        if out and out.suffix == ".onnx" and len(self.checkpoints) > 1:
            raise UserError(f"The run has {len(self.checkpoints)} behaviors, so --out must be a folder.")
        if unity_version and not version_numbers(unity_version):
            raise UserError(f"--unity-version must be the ML-Agents package's, such as 2.0.1, not '{unity_version}'.")
        for name, saved in self.checkpoints.items():
            policy = saved.policy()
            path = self._models[name]
            policy.spec = attrs.evolve(policy.spec, unity_version=unity_version or policy.spec.unity_version)
            if out:
                path = out if out.suffix == ".onnx" else out / self.folder.model_of(name).name
            write_for_user(path, to_onnx(policy))
            yield path

    def config(self, overrides: Iterable[Override] = (), has_env: bool = False) -> Config:
        file = self.folder.configuration
        config = load_config(file, overrides)
        if not config.behavior_configs and not config.env_settings.env_path and not has_env:
            raise UserError(f"{file} is empty, so the run's environment is not known. Restore it, or pass --env.")
        return config

    @contextlib.contextmanager
    def playback(
        self, config: Config, env: EnvSource, deterministic: bool, render: bool = False, onnx: bool = False
    ) -> Iterator[Playback]:
        """With the parameters of the lesson that the run had reached."""
        policies = {name: saved.policy() for name, saved in self.checkpoints.items()}
        if onnx:
            policies = {name: OnnxPolicy(self._models[name], policy) for name, policy in policies.items()}
        with contextlib.suppress(UserError):  # a run from a GPU still plays on a machine without one
            device = None if onnx else hardware.requested_device(config.torch_settings)
            policies = {name: policy.to(device or "cpu") for name, policy in policies.items()}
        task = Task(Curriculum(config, self.checkpoints.values()).values)
        opened = separate_sampler(config, env, threading.Event(), render=render)
        with hardware.tuned_for_small_networks(), seeded(config.env_settings.seed), opened as sampler:
            yield Playback(sampler, policies, task, deterministic)

    def only_behavior(self, wanted: str | None) -> str:
        names = list(self.checkpoints)
        if wanted in names or (wanted is None and len(names) == 1):
            return wanted or names[0]
        raise UserError(f"Name one of the run's behaviors with --behavior. {did_you_mean(wanted or '', names)}")


def _checkpoint_of(model: Path) -> Path:
    for file in (model.with_suffix(".pt"), model.with_suffix("") / checkpoint.LATEST):
        if file.exists():
            return file
    raise UserError(f"{model} has no checkpoint beside it to say what it plays. Give a model inside its run's folder.")
