"""Starts a trainer from the networks of another run: `--initialize-from` and `init_path`."""

import logging
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import attrs
from torch import nn

from rltrain.algorithms.base.trainer import Trainer
from rltrain.config import changes
from rltrain.config.settings import BehaviorConfig, CheckpointSettings, Config
from rltrain.errors import UserError, did_you_mean
from rltrain.specs import BehaviorSpec
from rltrain.store import checkpoint, mlagents_import
from rltrain.store.checkpoint import Checkpoint
from rltrain.store.folder import RunFolder

log = logging.getLogger(__name__)


def run_to_start_from(settings: CheckpointSettings) -> RunFolder:
    """`--initialize-from` is a run's id or, failing that, its folder."""
    assert settings.initialize_from
    places = [Path(settings.results_dir) / settings.initialize_from, Path(settings.initialize_from)]
    if found := next((run for run in map(RunFolder, places) if run.behaviors()), None):
        return found
    raise UserError(f"--initialize-from: {places[0]} holds no checkpoint. Check the id and --results-dir.")


def without_outranked_init_paths(config: Config) -> Config:
    """For a run that is given `--initialize-from`. An `init_path` into another run is then left over from a chain."""
    source = run_to_start_from(config.checkpoint_settings)

    def cleared(behavior: BehaviorConfig, name: str | None) -> BehaviorConfig:
        path = behavior.init_path
        if not path or "/" not in path or Path(path).expanduser().resolve().is_relative_to(source.path.resolve()):
            return behavior
        if name is not None and name not in source.behaviors():
            return behavior
        log.warning("--initialize-from %s outranks the config's init_path, %s.", source.path, path)
        return attrs.evolve(behavior, init_path=None)

    behaviors = {name: cleared(behavior, name) for name, behavior in config.behaviors.items()}
    defaults = config.default_settings and cleared(config.default_settings, None)
    return attrs.evolve(config, behaviors=behaviors, default_settings=defaults)


def starting_point(behavior: str, init_path: str | None, settings: CheckpointSettings) -> Path | None:
    """The file or behavior's folder that `init_path` or `--initialize-from` names."""
    run = run_to_start_from(settings) if settings.initialize_from else None
    if init_path:
        is_bare_name = "/" not in init_path
        path = run.of(behavior) / init_path if run and is_bare_name else Path(init_path).expanduser()
        if not path.exists():
            raise UserError(f"init_path of '{behavior}': there is no checkpoint at {path}.")
        return path
    if run and behavior not in run.behaviors():
        raise UserError(
            f"--initialize-from: {run.path} has no checkpoint of '{behavior}'. "
            f"{did_you_mean(behavior, run.behaviors())} init_path can name any checkpoint for one behavior."
        )
    return run.of(behavior) if run else None


def initialized(build: Callable[[BehaviorSpec], Trainer], spec: BehaviorSpec, path: Path, which: str) -> Trainer:
    """The policy must fit. Critics and signal networks come along if they do. Steps start from zero."""
    data, path = checkpoint.find(path, which) if path.is_dir() else (checkpoint.read_data(path), path)
    if checkpoint.is_from_mlagents(data):
        trainer = build(checkpoint.as_formerly_decoded(spec))
        mlagents_import.load(trainer, data, path)
    else:
        saved = Checkpoint.from_data(data, path)
        trainer = build(saved.spec_for(spec))
        _take_networks(trainer, saved)
    trainer.advance(0)
    log.info("Starting from the networks in %s.", path)
    return trainer


def _take_networks(trainer: Trainer, saved: Checkpoint) -> None:
    changed = list(changes.between(saved.settings, attrs.asdict(trainer.config)))
    if not _fits(trainer.policy, saved.trainer.get("policy")):
        telling = [each for each in changed if each[0][0] in ("trainer_type", "network_settings")]
        raise UserError(
            f"The policy in the checkpoint of '{saved.behavior}' does not fit this config. Change back what alters "
            f"it, or train from scratch. What differs:{changes.listed(telling or changed) or ' its weights'}"
        )
    has_same_signals = sorted(saved.settings["reward_signals"]) == trainer.signals.names
    anew = []
    for name, part in trainer.parts().items():
        # A shared critic must not overwrite the policy's body with that of a separate one.
        if not isinstance(part, nn.Module) or (part is not trainer.policy and trainer.policy.body in part.modules()):
            continue
        if part is trainer.policy or (has_same_signals and _fits(part, saved.trainer.get(name))):
            part.load_state_dict(saved.trainer[name])
        else:
            anew.append(name)
    if anew:
        log.info("These do not fit, and start anew: %s.", ", ".join(anew))


def _fits(module: nn.Module, state: Any) -> bool:
    own = module.state_dict()
    return (
        isinstance(state, Mapping) and own.keys() == state.keys() and all(own[k].shape == state[k].shape for k in own)
    )
