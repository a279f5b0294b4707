"""Starts a trainer from the networks of another run: `--initialize-from` and `init_path`."""

import logging
from collections.abc import Collection
from pathlib import Path
from typing import Any

import attrs

from rltrain.config import changes
from rltrain.config.settings import BehaviorConfig, CheckpointSettings, Config
from rltrain.errors import UserError, did_you_mean
from rltrain.specs import BehaviorSpec
from rltrain.store import checkpoint, mlagents_import, mlagents_layout
from rltrain.store.checkpoint import Checkpoint
from rltrain.store.folder import RunFolder
from rltrain.transfer.growing import Misfit
from rltrain.transfer.inheriting import Ancestor, Build, Heir, inherit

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
    """The file or behavior's folder that `init_path` or `--initialize-from` names. None for a new behavior."""
    run = run_to_start_from(settings) if settings.initialize_from else None
    is_bare_name = "/" not in (init_path or "")
    if run and behavior not in run.behaviors() and is_bare_name:
        return None
    if init_path:
        path = run.of(behavior) / init_path if run and is_bare_name else Path(init_path).expanduser()
        if not path.exists():
            raise UserError(f"init_path of '{behavior}': there is no checkpoint at {path}.")
        return path
    return run.of(behavior) if run else None


def announce_new_behavior(behavior: str, known: Collection[str], settings: CheckpointSettings) -> None:
    """For one that `--initialize-from` lacks. If it lacks all `known` ones, that is a renaming or the wrong run."""
    run = run_to_start_from(settings)
    problem = f"--initialize-from: {run.path} has no checkpoint of '{behavior}'"
    unused = [name for name in run.behaviors() if name not in known]
    cure = "If it was renamed, name its old checkpoint in its init_path."
    if unused == run.behaviors():
        raise UserError(
            f"{problem}, or of any other behavior here. {did_you_mean(behavior, unused)} {cure} "
            "If that run's behaviors appear later, list them in the config."
        )
    log.warning("%s, so that behavior starts untrained.%s", problem, f" {cure}" * bool(unused))


def initialized(build: Build, spec: BehaviorSpec, config: BehaviorConfig, path: Path, which: str) -> Heir:
    """The policy is copied, grown or taught. Critics and signal networks come along if they can. Steps start at 0."""
    data, path = _read(path, which)
    log.info("Starting from the networks in %s.", path)
    if checkpoint.is_from_mlagents(data):
        heir = _from_mlagents(data, path, build, checkpoint.as_formerly_decoded(spec), config)
    else:
        heir = _from_own(Checkpoint.from_data(data, path), build, spec, config)
    heir.trainer.advance(0)
    return heir


def network_of(path: Path, which: str) -> dict[str, Any]:
    """The `network_settings` that a checkpoint was trained with."""
    data, path = _read(path, which)
    if not checkpoint.is_from_mlagents(data):
        return dict(Checkpoint.from_data(data, path).settings["network_settings"])
    mlagents_import.require_readable(data, path)
    try:
        return attrs.asdict(mlagents_layout.config_of(data["Policy"]).network_settings)
    except Misfit as error:
        raise mlagents_import.refusal(path, error) from error


def _read(path: Path, which: str) -> tuple[dict[str, Any], Path]:
    return checkpoint.find(path, which) if path.is_dir() else (checkpoint.read_data(path), path)


def _from_own(saved: Checkpoint, build: Build, spec: BehaviorSpec, config: BehaviorConfig) -> Heir:
    if (old := saved.spec.spaces) and spec.spaces and old.observation == spec.spaces.observation:
        spec = spec.with_statistics(old.statistics)
    signals = sorted(saved.settings["reward_signals"])
    ancestor = Ancestor(lambda: saved.config, saved.spec, saved.trainer, signals, network=saved.network)
    try:
        return inherit(ancestor, build, spec, config)
    except Misfit as error:
        changed = changes.between(saved.settings, attrs.asdict(config))
        settings = [each for each in changed if each[0][0] != "init_map"]
        telling = [each for each in settings if each[0][0] in ("trainer_type", "network_settings")]
        raise UserError(
            f"The policy in the checkpoint of '{saved.behavior}' does not fit this config: {error}. Change back what "
            f"alters it, or train from scratch. What differs:{changes.listed(telling or settings) or ' its weights'}"
        ) from error


def _from_mlagents(data: dict[str, Any], path: Path, build: Build, spec: BehaviorSpec, config: BehaviorConfig) -> Heir:
    mlagents_import.require_readable(data, path)
    theirs = data["Policy"]
    shapes = mlagents_layout.exported_shapes(path) or mlagents_layout.guessed_shapes(theirs, spec)
    has_same_sensors = shapes == [sensor.shape for sensor in spec.observations]
    has_same_actions = mlagents_layout.actions_of(theirs) == spec.actions
    network = config.network_settings
    activations = {network.activation, network.for_critic.activation}
    is_read_as_before = activations <= {None, "swish"} and not network.sensors
    misfits = []
    if has_same_sensors and has_same_actions and is_read_as_before and not config.init_map:
        trainer = build(spec)
        try:
            mlagents_import.load_unchanged(trainer, data)
            return Heir(trainer)
        except Misfit as error:
            misfits.append(error)
    try:
        old_spec = mlagents_layout.spec_of(theirs, shapes, spec, config)
        return inherit(mlagents_import.ancestor(data, old_spec, sorted(config.reward_signals)), build, spec, config)
    except Misfit as error:
        raise mlagents_import.refusal(path, [*misfits, error][0]) from error
