"""Puts all of a checkpoint into a trainer, or says which part or setting is in the way."""

import contextlib
import copy
import functools
import logging
from collections.abc import Callable, Collection, Mapping
from pathlib import Path
from typing import Any

import attrs
import torch
from torch import Tensor

from rltrain.algorithms.base import state as states
from rltrain.algorithms.base.stored_layout import adopt_stored_layout
from rltrain.algorithms.base.trainer import Trainer
from rltrain.config import changes
from rltrain.config.loading import behavior_from_dict
from rltrain.config.settings import BehaviorConfig, CheckpointSettings, Config, RewardSignalSettings
from rltrain.errors import UserError, did_you_mean, first_line
from rltrain.specs import BehaviorSpec
from rltrain.store import checkpoint, mlagents
from rltrain.store.checkpoint import Checkpoint
from rltrain.store.folder import RunFolder
from rltrain.transfer.growing import Misfit
from rltrain.transfer.warm_start import Ancestor, Build, WarmStart, inherit

log = logging.getLogger(__name__)


Rebuild = Callable[[BehaviorConfig], Trainer]  # the same behavior's trainer, under other settings


def resume(trainer: Trainer, saved: Checkpoint, build: Rebuild) -> Checkpoint:
    """Returns the checkpoint as it applies now, which differs if reward signals were added or removed."""
    try:
        if saved.settings["trainer_type"] != trainer.config.trainer_type:
            raise ValueError("it is of another trainer")
        saved = _with_current_signals(saved, trainer, build)
        trainer.load_state_dict(_with_optional_parts(saved, trainer))
    except (RuntimeError, ValueError, KeyError, TypeError) as error:
        raise _refusal(trainer, saved, build, error) from error
    trainer.rng.bit_generator.state = saved.run["random"]["numpy"]
    return saved


def random_state(trainer: Trainer) -> dict[str, Any]:
    device = trainer.device
    state = {"numpy": trainer.rng.bit_generator.state, "torch": torch.get_rng_state()}
    if device.type != "cpu":
        state[device.type] = torch.get_device_module(device).get_rng_state(device)
    return state


def restore_torch_random_state(saved: Checkpoint, device: torch.device) -> None:
    states = saved.run["random"]
    torch.set_rng_state(states["torch"])
    if device.type in states:
        torch.get_device_module(device).set_rng_state(states[device.type], device)


def _with_optional_parts(saved: Checkpoint, trainer: Trainer) -> dict[str, Any]:
    """A `behavioral_cloning` block may come and go, and format 1 holds no lists, dicts or arrays."""
    fresh = trainer.state_dict()
    state = dict(saved.trainer)
    if saved.format == 1:
        state = {name: part for name, part in fresh.items() if states.is_collection(part)} | state
    if trainer.cloner is None:
        state.pop("cloner", None)
    elif not saved.settings["behavioral_cloning"]:
        state["cloner"] = fresh["cloner"]
    return state


def _with_current_signals(saved: Checkpoint, trainer: Trainer, build: Rebuild) -> Checkpoint:
    """Signals that stay keep their networks and their outputs in each critic. New ones start fresh."""
    old_names = sorted(saved.settings["reward_signals"])
    names = trainer.signals.names
    if old_names == names:
        return saved
    # With one signal more, a trainer shows which of its axes run over signals. The registry ignores letter case.
    one_more = trainer.config.reward_signals | {"Extrinsic": RewardSignalSettings()}
    probe = build(attrs.evolve(trainer.config, reward_signals=one_more))
    for each in (trainer, probe):
        adopt_stored_layout(each.parts(), saved.trainer)
    wider = probe.state_dict()
    fresh = trainer.state_dict()
    added = tuple(f"signal_{name}." for name in names if name not in old_names)
    removed = tuple(f"signal_{name}." for name in old_names if name not in names)

    def moved(old: Any, fresh: Any, wider: Any) -> Any:
        if isinstance(old, Mapping) and isinstance(fresh, Mapping) and not states.is_collection(old):
            kept = {key: item for key, item in old.items() if not str(key).startswith(removed)}
            kept = {key: moved(item, fresh.get(key), wider.get(key)) for key, item in kept.items()}
            return kept | {key: item for key, item in fresh.items() if str(key).startswith(added)}
        if isinstance(old, list) and isinstance(fresh, list):
            return [moved(*each) for each in zip(old, fresh, wider, strict=True)]
        if not isinstance(fresh, Tensor) or fresh.shape == wider.shape:
            return old
        axis = next(axis for axis in range(fresh.ndim) if fresh.shape[axis] != wider.shape[axis])
        by_signal = dict(zip(names, fresh.detach().cpu().chunk(len(names), axis), strict=True))
        by_signal |= zip(old_names, old.chunk(len(old_names), axis), strict=True)
        return torch.cat([by_signal[name] for name in names], axis)

    run = dict(saved.run)
    if league := run["self_play"]:
        as_now = functools.partial(moved, fresh=fresh["policy"], wider=wider["policy"])
        run["self_play"] = league | {"pool": list(map(as_now, league["pool"])), "opponent": as_now(league["opponent"])}
    signals = attrs.asdict(trainer.config)["reward_signals"] | saved.settings["reward_signals"]
    settings = saved.settings | {"reward_signals": {name: signals[name] for name in names}}
    adapted = attrs.evolve(saved, settings=settings, trainer=moved(saved.trainer, fresh, wider), run=run)
    log.info("The reward signals of '%s' were %s, and are now %s. All else is kept.", saved.behavior, old_names, names)
    return adapted


def _refusal(trainer: Trainer, saved: Checkpoint, build: Rebuild, cause: Exception) -> UserError:
    if blocking := _blocking_changes(trainer, saved, build):
        return UserError(
            f"The checkpoint of '{saved.behavior}' cannot be resumed, as these settings alter its networks:"
            f"{changes.listed(blocking)}\nChange them back, or pass --auto to keep the run's own. Or train under a new "
            "--run-id, where --initialize-from takes over the networks if the policy's still fits."
        )
    return UserError(
        f"The checkpoint of '{saved.behavior}' cannot be resumed: {first_line(cause).rstrip('.')}. Choose another "
        "with --checkpoint, or take over its networks under a new --run-id with --initialize-from."
    )


def _blocking_changes(trainer: Trainer, saved: Checkpoint, build: Rebuild) -> list[changes.Change]:
    """Those that give the trainer's state other shapes when they alone are changed back."""
    settings = attrs.asdict(trainer.config)
    found = list(changes.between(saved.settings, settings))
    if other_trainer := [change for change in found if change[0] == ("trainer_type",)]:
        return other_trainer
    own_shapes = dict(states.shapes(trainer.state_dict()))
    blocking = []
    for path, old, new in found:
        if path[0] == "behavioral_cloning" or (path[0] == "reward_signals" and len(path) == 2):
            continue
        reverted = copy.deepcopy(settings)
        functools.reduce(dict.__getitem__, path[:-1], reverted)[path[-1]] = old
        with contextlib.suppress(UserError):  # it makes no valid config on its own
            if dict(states.shapes(build(behavior_from_dict(reverted, "")).state_dict())) != own_shapes:
                blocking.append((path, old, new))
    return blocking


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


def initialized(build: Build, spec: BehaviorSpec, config: BehaviorConfig, path: Path, which: str) -> WarmStart:
    """The policy is copied, grown or taught. Critics and signal networks come along if they can. Steps start at 0."""
    data, path = _read(path, which)
    log.info("Starting from the networks in %s.", path)
    if checkpoint.is_from_mlagents(data):
        start = _from_mlagents(data, path, build, checkpoint.as_formerly_decoded(spec), config)
    else:
        start = _from_own(Checkpoint.from_data(data, path), build, spec, config)
    start.trainer.advance(0)
    return start


def network_of(path: Path, which: str) -> dict[str, Any]:
    """The `network_settings` that a checkpoint was trained with."""
    data, path = _read(path, which)
    if not checkpoint.is_from_mlagents(data):
        return dict(Checkpoint.from_data(data, path).settings["network_settings"])
    mlagents.require_readable(data, path)
    try:
        return attrs.asdict(mlagents.config_of(data["Policy"]).network_settings)
    except Misfit as error:
        raise mlagents.refusal(path, error) from error


def _read(path: Path, which: str) -> tuple[dict[str, Any], Path]:
    return checkpoint.find(path, which) if path.is_dir() else (checkpoint.read_data(path), path)


def _from_own(saved: Checkpoint, build: Build, spec: BehaviorSpec, config: BehaviorConfig) -> WarmStart:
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


def _from_mlagents(
    data: dict[str, Any], path: Path, build: Build, spec: BehaviorSpec, config: BehaviorConfig
) -> WarmStart:
    mlagents.require_readable(data, path)
    theirs = data["Policy"]
    shapes = mlagents.exported_shapes(path) or mlagents.guessed_shapes(theirs, spec)
    has_same_sensors = shapes == [sensor.shape for sensor in spec.observations]
    has_same_actions = mlagents.actions_of(theirs) == spec.actions
    network = config.network_settings
    activations = {network.activation, network.for_critic.activation}
    is_read_as_before = activations <= {None, "swish"} and not network.sensors
    misfits = []
    if has_same_sensors and has_same_actions and is_read_as_before and not config.init_map:
        trainer = build(spec)
        try:
            mlagents.load_unchanged(trainer, data)
            return WarmStart(trainer)
        except Misfit as error:
            misfits.append(error)
    try:
        old_spec = mlagents.spec_of(theirs, shapes, spec, config)
        return inherit(mlagents.ancestor(data, old_spec, sorted(config.reward_signals)), build, spec, config)
    except Misfit as error:
        raise mlagents.refusal(path, [*misfits, error][0]) from error
