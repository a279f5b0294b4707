"""Implements `fixed_models`: behaviors that a stored model plays, and that do not learn."""

import difflib
import functools
import logging
from collections.abc import Mapping
from pathlib import Path

from rltrain.config.settings import Config
from rltrain.errors import UserError, did_you_mean
from rltrain.play.messages import ActingPolicy, MakeFixed, Policies
from rltrain.play.playback import is_deterministic_in_game
from rltrain.play.sampler import require_fit
from rltrain.specs import BehaviorSpec
from rltrain.store.folder import RunFolder
from rltrain.tools.models import Model

log = logging.getLogger(__name__)

PATIENCE = 1000  # the env steps after which a behavior that has not appeared is reported as missing


def read_fixed_models(config: Config) -> MakeFixed | None:
    """Read the config's fixed models. Returns a picklable builder of their policies, or None if there are none."""
    models = {name: _model_at(Path(path).expanduser(), name) for name, path in config.fixed_models.items()}
    return functools.partial(_FixedPolicies, config, models) if models else None


def _model_at(path: Path, behavior: str) -> Model:
    if path.is_file():
        return Model.read(path)
    run = RunFolder(path)
    if not (names := run.behaviors()):
        raise UserError(f"fixed_models.{behavior}: {path} is no model. Give a run's folder, a .pt or an .onnx file.")
    if behavior not in names and len(names) > 1:
        raise UserError(f"fixed_models.{behavior}: {path} has no model of that name. {did_you_mean(behavior, names)}")
    return Model.in_folder(run.of(behavior if behavior in names else names[0]))


class _FixedPolicies:
    """Builds each fixed behavior's policy when the behavior appears, and reports names that match nothing."""

    def __init__(self, config: Config, models: Mapping[str, Model]) -> None:
        self._config = config
        self._models = models
        self._policies: dict[str, ActingPolicy] = {}
        self._seen: set[str] = set()
        self._ticks = 0

    def __call__(self, specs: Mapping[str, BehaviorSpec]) -> Policies:
        if len(specs) > len(self._seen):
            self._admit(specs)
        self._ticks += bool(specs)
        if self._ticks == PATIENCE:
            if self._seen <= self._models.keys():
                raise UserError(
                    f"fixed_models names every behavior of the environment, {sorted(specs)}, so none is left to train "
                    "or score. To fix only one team, give it a Behavior Name of its own."
                )
            if absent := sorted(self._models.keys() - self._seen):
                log.warning("fixed_models names %s, but the environment has only %s so far.", absent, sorted(specs))
        return self._policies

    def _admit(self, specs: Mapping[str, BehaviorSpec]) -> None:
        absent = {name.lower(): name for name in self._models if name not in specs}
        for name in sorted(specs.keys() - self._seen):
            if name in self._models:
                self._policies[name] = self._policy_of(name, specs[name])
            elif name not in self._config.behaviors and (similar := difflib.get_close_matches(name.lower(), absent)):
                raise UserError(
                    f"fixed_models names '{absent[similar[0]]}', but the environment has '{name}'. Correct the name. "
                    f"If these are two behaviors, list '{name}' under behaviors."
                )
        self._seen = set(specs)

    def _policy_of(self, name: str, spec: BehaviorSpec) -> ActingPolicy:
        model = self._models[name]
        path = self._config.fixed_models[name]
        try:
            policy = model.exported_policy(spec) if path.lower().endswith(".onnx") else model.policy(spec)
            require_fit(name, policy.spec, spec)
        except UserError as error:
            raise UserError(f"fixed_models.{name}: {path} cannot play. {error}") from error
        return ActingPolicy(policy, deterministic=is_deterministic_in_game(spec, self._config.evaluation))
