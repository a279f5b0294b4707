"""Opens a run's folder to use its models, for `eval`, `export`, `record` and `tournament`."""

from __future__ import annotations

import contextlib
import logging
from collections.abc import Collection, Iterable, Iterator, Mapping
from pathlib import Path

import attrs

from rltrain.algorithms.base import hardware
from rltrain.config import trust
from rltrain.config.loading import CONFIGURATION, Override, load_config, override
from rltrain.config.settings import Config
from rltrain.envs.opening import EnvSource
from rltrain.envs.unity.decoding import version_numbers
from rltrain.errors import UserError, did_you_mean
from rltrain.export.onnx import to_onnx
from rltrain.export.runtime import OnnxPolicy
from rltrain.networks.policy import Policy
from rltrain.play.messages import Task
from rltrain.play.playback import Playback, no_model_of, playing, seeded
from rltrain.play.sampler import LocalSampler
from rltrain.specs import BehaviorSpec
from rltrain.store import checkpoint
from rltrain.store.files import SPARE, write_for_user
from rltrain.store.folder import RunFolder, folder_name
from rltrain.tools.fixed_models import read_fixed_models
from rltrain.tools.models import Model

log = logging.getLogger(__name__)

ALL = "all"  # the value of --checkpoint that selects every checkpoint


@attrs.frozen(eq=False)
class TrainedRun:
    """One model for each behavior of a run. With `plays_onnx`, the exported files play instead of the checkpoints."""

    name: str
    folder: RunFolder | None  # None for a model outside any run
    models: Mapping[str, Model]
    plays_onnx: bool = False

    @staticmethod
    def open(path: Path, which: str | None = None, onnx: bool = False) -> TrainedRun:
        """Open a run's folder, a checkpoint or an ONNX file. For a folder, the default is the exported models."""
        if path.is_file():
            if which not in (None, "latest"):
                raise UserError(f"{path} is one file, so the checkpoint '{which}' cannot apply. Give the run's folder.")
            model = Model.read(path)
            around = (each for each in path.absolute().parents[:3] if (each / CONFIGURATION).is_file())
            folder = next(map(RunFolder, around), None)
            return TrainedRun(str(path), folder, {model.behavior: model}, onnx or path.suffix.lower() == ".onnx")
        folder = _run_at(path)
        models = {name: Model.in_folder(folder.of(name), which) for name in folder.behaviors()}
        return TrainedRun(str(path), folder, models, onnx)

    @staticmethod
    def history(path: Path, onnx: bool = False) -> list[TrainedRun]:
        """Open every checkpoint of a run, newest first. A behavior with fewer checkpoints repeats its oldest."""
        if path.is_file():
            raise UserError(f"{path} is one file, so the checkpoint '{ALL}' cannot apply. Give the run's folder.")
        folder = _run_at(path)
        kept = {name: _checkpoints_in(folder.of(name)) for name in folder.behaviors()}
        longest = max(kept.values(), key=len)
        return [
            TrainedRun(str(lead.file), folder, {name: own[: age + 1][-1] for name, own in kept.items()}, onnx)
            for age, lead in enumerate(longest)
        ]

    @property
    def is_from_mlagents(self) -> bool:
        return any(model.is_from_mlagents for model in self.models.values())

    def export(self, out: Path | None, unity_version: str | None, env_values: bool = False) -> Iterator[Path]:
        """Write each behavior's ONNX file, by default where training puts it, and yield its path."""
        if out and out.suffix == ".onnx" and len(self.models) > 1:
            raise UserError(f"The run has {len(self.models)} behaviors, so --out must be a folder.")
        if unity_version and not version_numbers(unity_version):
            raise UserError(f"--unity-version must be the ML-Agents package's, such as 2.0.1, not '{unity_version}'.")
        if unity_version and env_values:
            raise UserError("A model with --env-values is not for Unity. Leave out that, or --unity-version.")
        for name, model in self.models.items():
            if not model.has_checkpoint:
                raise UserError(f"{model.file} has no checkpoint beside it to export. Give a run's folder or a .pt.")
            policy = model.policy()
            policy.spec = attrs.evolve(policy.spec, unity_version=unity_version or policy.spec.unity_version)
            path = model.onnx
            if model.is_from_mlagents:
                path = path.with_suffix(".rltrain.onnx") if path.exists() else path  # never replace ML-Agents' file
                if not unity_version and any(each.kind == "entities" for each in policy.spec.observations):
                    log.warning("If Unity package 2.x is to run '%s', its buffer sensor needs --unity-version.", name)
            if out:
                path = out if out.suffix == ".onnx" else RunFolder(out).model_of(name)
            if not env_values:
                write_for_user(path, to_onnx(policy))
                yield path
                continue
            for agent, data in _with_env_values(policy, model).items():
                # Add `.env` to the name, so that it does not replace Unity's model, unless --out names the file.
                own = path.with_suffix(f"{agent}{'' if path == out else '.env'}.onnx")
                write_for_user(own, data)
                yield own

    def config(self, overrides: Iterable[Override] = (), has_env: bool = False) -> Config:
        """Load the run's config, after checking that it is trusted.

        A model outside any run gets the defaults, which play in the Editor. So does an unfinished run of
        `mlagents-learn`, which saves its config only at the end. `has_env` says that the caller supplies the env.
        """
        if not self.folder or (self.is_from_mlagents and not self.folder.configuration.exists()):
            config = load_config({}, overrides)
            if not (config.env_settings.env_path or has_env):
                log.warning("%s has no %s to name its environment, and there is no --env.", self.name, CONFIGURATION)
            return config
        file = self.folder.configuration
        overrides = list(overrides)
        config = load_config(file, overrides)
        given = [*dict(overrides), *[trust.ENV_PATH] * has_env]
        is_only_a_model = trust.ENV_PATH in given and Path(self.name).is_file()
        if is_only_a_model and (left_out := trust.unapproved(file, given, playing=True)):
            log.warning(
                "These settings of %s are left out, until you run rltrain trust on its folder:%s",
                file,
                trust.listed(left_out),
            )
            config = load_config(file, [*(override(key, None, str(file)) for key in left_out), *overrides])
        else:
            trust.require(file, given, playing=True)
        if not config.behavior_configs and not config.env_settings.env_path and not has_env:
            raise UserError(f"{file} is empty, so the run's environment is not known. Restore it, or pass --env.")
        return config

    def task(self, config: Config) -> Task:
        """Return a `Task` with the environment parameters of the curriculum lessons that the run had reached."""
        values = {}
        for name, parameter in config.environment_parameters.items():
            reached = max(model.lessons.get(name, 0) for model in self.models.values())
            values[name] = parameter.curriculum[: reached + 1][-1].value.sampler_parameters
        return Task(values)

    def model_for(self, behavior: str, specs: Mapping[str, BehaviorSpec]) -> Model | None:
        """Return a behavior's model. A single model with an unknown name plays every behavior that it fits."""
        if behavior in self.models:
            return self.models[behavior]
        model, *others = self.models.values()
        if others or model.behavior in specs:
            return None
        # If the env has one behavior, return the model even if it does not fit, so that the error shows why.
        return model if len(specs) == 1 or model.spec.fits(specs[behavior]) else None

    def policy_of(self, model: Model, live: BehaviorSpec | None, config: Config) -> Policy:
        policy = model.exported_policy(live) if self.plays_onnx else model.policy(live)
        with contextlib.suppress(UserError):  # a run from a GPU still plays on a machine without one
            device = None if isinstance(policy, OnnxPolicy) else hardware.requested_device(config.torch_settings)
            policy.to(device or "cpu")
        return policy

    @contextlib.contextmanager
    def playback(
        self, config: Config, env: EnvSource, deterministic: bool | None, render: bool = False
    ) -> Iterator[Playback]:
        with playing(config, env, render=render) as sampler:
            yield self.playback_on(sampler, config, self.task(config), deterministic)

    def playback_on(self, sampler: LocalSampler, config: Config, task: Task, deterministic: bool | None) -> Playback:
        """Return a `Playback` of the models. If `deterministic` is None, each acts as it will in the game.

        The environments are reset first, because a model of `mlagents-learn` can be built only from their specs.
        """
        specs = sampler.envs.specs

        def make_policy(name: str, spec: BehaviorSpec) -> Policy:
            if not (model := self.model_for(name, specs)):
                raise no_model_of(name, self.models)
            return self.policy_of(model, spec, config)

        fixed = config.fixed_models
        sampler.hold_fixed(read_fixed_models(config))
        # Reset the envs to learn their behaviors. With no policies given, the sampler keeps that first step for later.
        sampler.collect({}, task)
        sampler.start_step()
        with seeded(config.env_settings.seed):
            policies = {name: make_policy(name, spec) for name, spec in specs.items() if name not in fixed}
            awaited = {name: model for name, model in self.models.items() if name not in {*specs, *fixed}}
            if policies.keys() <= self.models.keys():
                policies |= {name: self.policy_of(model, None, config) for name, model in awaited.items()}
        how = config.evaluation if deterministic is None else deterministic
        return Playback(sampler, policies, task, how, make_policy)


def only_behavior(wanted: str | None, names: Collection[str]) -> str:
    if wanted in names or (wanted is None and len(names) == 1):
        return wanted or next(iter(names))
    raise UserError(f"Name one of the run's behaviors with --behavior. {did_you_mean(wanted or '', names)}")


def _with_env_values(policy: Policy, model: Model) -> dict[str, bytes]:
    """Return the `--env-values` models by file suffix: `.AGENT` for each agent if their spaces differ, or else ""."""
    from rltrain.export.env_values import with_env_values  # here, as it imports Gymnasium

    if not policy.spec.spaces:
        raise UserError(
            f"--env-values needs the spaces of a Gymnasium or PettingZoo env, and {model.file} holds none. "
            "If it was trained on one, resume its run for one more step, which stores them."
        )
    by_suffix = {f".{folder_name(agent)}": own for agent, own in policy.spec.spaces.by_agent().items()}
    plain = to_onnx(policy)
    return {suffix: with_env_values(plain, own) for suffix, own in (by_suffix or {"": policy.spec.spaces}).items()}


def _run_at(path: Path) -> RunFolder:
    if (folder := RunFolder(path)).behaviors():
        return folder
    guess = RunFolder(Path("results") / path)
    hint = f"Did you mean {guess.path}?" if guess.behaviors() else "Give a run's folder, such as results/my-run."
    raise UserError(f"{path} holds no checkpoint. {hint}")


def _checkpoints_in(folder: Path) -> list[Model]:
    """Read one checkpoint for each step, newest first. If several files have a step, the numbered one is used."""
    by_step: dict[int, Model] = {}
    unnumbered = [folder / name for name in (checkpoint.BEST, checkpoint.LATEST, SPARE)]
    for file in [*checkpoint.numbered(folder).values(), *unnumbered]:
        try:
            if file.exists():
                model = Model.read(file)
                by_step.setdefault(model.step or 0, model)
        except checkpoint.DamagedCheckpoint as error:
            log.warning("%s It is left out.", error)
    if not by_step:
        raise UserError(f"{folder} holds no intact checkpoint. Restore one.")
    return [by_step[step] for step in sorted(by_step, reverse=True)]
