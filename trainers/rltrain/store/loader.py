"""Loads a checkpoint into a trainer: all of it for `--resume`, or its networks for `--initialize-from`."""

import contextlib
import copy
import functools
import logging
from collections.abc import Callable, Collection, Mapping
from pathlib import Path
from typing import Any

import attrs
import torch
from torch import Tensor, nn

from rltrain import registry
from rltrain.algorithms.base import state as states
from rltrain.algorithms.base.factory import build_policy
from rltrain.algorithms.base.off_policy import OffPolicyTrainer
from rltrain.algorithms.base.state import adopt_stored_layout, load_trainer_state, parts_of, trainer_state
from rltrain.algorithms.base.trainer import Trainer
from rltrain.config import changes
from rltrain.config.loading import behavior_from_dict
from rltrain.config.settings import BehaviorConfig, CheckpointSettings, Config, RewardSignalSettings
from rltrain.errors import UserError, did_you_mean, first_line
from rltrain.networks.critics import Critic
from rltrain.networks.policy import Policy
from rltrain.networks.sensors import as_read
from rltrain.specs import BehaviorSpec
from rltrain.store import checkpoint, mlagents
from rltrain.store.checkpoint import Checkpoint
from rltrain.store.folder import RunFolder
from rltrain.transfer.growing import Grower, Misfit, grow, log_changes
from rltrain.transfer.handover import Teacher
from rltrain.transfer.matching import NEW, Match, match

log = logging.getLogger(__name__)


Build = Callable[[BehaviorSpec], Trainer]
Rebuild = Callable[[BehaviorConfig], Trainer]  # builds the same behavior's trainer with other settings


@attrs.frozen(eq=False)
class WarmStart:
    """A new trainer that starts from another run's weights, with the data for the parts that happen in training."""

    trainer: Trainer
    teacher: Teacher | None = None  # the old policy, if the new one has to learn from it by distillation
    new_values: dict[int, list[int]] = attrs.Factory(dict)  # by sensor, the indices of the added inputs


def resume(trainer: Trainer, saved: Checkpoint, build: Rebuild) -> Checkpoint:
    """Load all of `saved` into `trainer`. Returns the checkpoint, adapted to any added or removed reward signals."""
    try:
        if saved.settings["trainer_type"] != trainer.config.trainer_type:
            raise ValueError("another trainer wrote it")
        saved = _with_current_signals(saved, trainer, build)
        load_trainer_state(trainer, _with_optional_parts(saved, trainer))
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
    """Return the saved trainer state, with behavioral cloning's state added or removed to match `trainer`.

    Format 1 did not save lists, dicts and arrays, so those keep the values of the new trainer.
    """
    fresh = trainer_state(trainer)
    state = dict(saved.trainer)
    if saved.format == 1:
        state = {name: part for name, part in fresh.items() if states.is_collection(part)} | state
    if trainer.cloner is None:
        state.pop("cloner", None)
    elif not saved.settings["behavioral_cloning"]:
        state["cloner"] = fresh["cloner"]
    return state


def _with_current_signals(saved: Checkpoint, trainer: Trainer, build: Rebuild) -> Checkpoint:
    """Adapt `saved` to the trainer's reward signals. Kept signals keep their networks and critic outputs."""
    old_names = sorted(saved.settings["reward_signals"])
    names = trainer.signals.names
    if old_names == names:
        return saved
    # Build a trainer with one more reward signal: the tensor axes that grow are those that index the signals. The
    # capitalized name loads the extrinsic signal under a key that cannot be in use.
    one_more = trainer.config.reward_signals | {"Extrinsic": RewardSignalSettings()}
    probe = build(attrs.evolve(trainer.config, reward_signals=one_more))
    for each in (trainer, probe):
        adopt_stored_layout(parts_of(each), saved.trainer)
    wider = trainer_state(probe)
    fresh = trainer_state(trainer)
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
            "--run-id, where --initialize-from can reuse the networks if the policy still fits."
        )
    return UserError(
        f"The checkpoint of '{saved.behavior}' cannot be resumed: {first_line(cause).rstrip('.')}. Choose another "
        "with --checkpoint, or reuse its networks under a new --run-id with --initialize-from."
    )


def _blocking_changes(trainer: Trainer, saved: Checkpoint, build: Rebuild) -> list[changes.Change]:
    """Return the changed settings that alter the networks' shapes, found by building a trainer with each one undone."""
    settings = attrs.asdict(trainer.config)
    found = list(changes.between(saved.settings, settings))
    if other_trainer := [change for change in found if change[0] == ("trainer_type",)]:
        return other_trainer
    own_shapes = dict(states.shapes(trainer_state(trainer)))
    blocking = []
    for path, old, new in found:
        if path[0] == "behavioral_cloning" or (path[0] == "reward_signals" and len(path) == 2):
            continue
        reverted = copy.deepcopy(settings)
        functools.reduce(dict.__getitem__, path[:-1], reverted)[path[-1]] = old
        with contextlib.suppress(UserError):  # skip a key that gives an invalid config when it alone is reverted
            if dict(states.shapes(trainer_state(build(behavior_from_dict(reverted, ""))))) != own_shapes:
                blocking.append((path, old, new))
    return blocking


def run_to_start_from(settings: CheckpointSettings) -> RunFolder:
    """Return the run that `--initialize-from` names, by id or else by folder."""
    assert settings.initialize_from
    places = [Path(settings.results_dir) / settings.initialize_from, Path(settings.initialize_from)]
    if found := next((run for run in map(RunFolder, places) if run.behaviors()), None):
        return found
    raise UserError(f"--initialize-from: {places[0]} holds no checkpoint. Check the id and --results-dir.")


def without_outranked_init_paths(config: Config) -> Config:
    """Clear each `init_path` that points outside the `--initialize-from` run, as the flag takes priority."""
    source = run_to_start_from(config.checkpoint_settings)

    def cleared(behavior: BehaviorConfig, name: str | None) -> BehaviorConfig:
        path = behavior.init_path
        if not path or "/" not in path or Path(path).expanduser().resolve().is_relative_to(source.path.resolve()):
            return behavior
        if name is not None and name not in source.behaviors():
            return behavior
        log.warning("--initialize-from %s overrides the config's init_path, %s.", source.path, path)
        return attrs.evolve(behavior, init_path=None)

    behaviors = {name: cleared(behavior, name) for name, behavior in config.behaviors.items()}
    defaults = config.default_settings and cleared(config.default_settings, None)
    return attrs.evolve(config, behaviors=behaviors, default_settings=defaults)


def starting_point(behavior: str, init_path: str | None, settings: CheckpointSettings) -> Path | None:
    """Return the file or folder that `init_path` or `--initialize-from` names, or None if there is none."""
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
    """Warn that the `--initialize-from` run lacks `behavior`. Raise if it has none of the `known` behaviors."""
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
    """Build a trainer at step 0 from the checkpoint at `path`, which rltrain or `mlagents-learn` wrote."""
    data, path = _read(path, which)
    log.info("Starting from the networks in %s.", path)
    if is_theirs := checkpoint.is_from_mlagents(data):
        mlagents.config_of(data, path)  # refuses an unreadable file before its sensors are matched
        spec = checkpoint.as_formerly_decoded(spec)
        saved = mlagents.convert(data, path, mlagents.trained_spec(data, path, spec, config), config)
    else:
        saved = Checkpoint.from_data(data, path)
    try:
        start = warm_start(saved, build, spec, config)
    except Misfit as error:
        raise mlagents.refusal(path, error) if is_theirs else _misfit(saved, config, error) from error
    start.trainer.advance(0)
    return start


def warm_start(saved: Checkpoint, build: Build, spec: BehaviorSpec, config: BehaviorConfig) -> WarmStart:
    """Build a trainer with the saved policy, which is copied, widened or distilled. Raises `Misfit` otherwise."""
    if old_spaces := saved.spec.spaces:
        spec = spec.with_action_scale_of(saved.spec)
        if spec.spaces and old_spaces.observation == spec.spaces.observation:
            spec = spec.with_statistics(old_spaces.statistics)
    read = as_read(spec, config.network_settings)
    matched = match(as_read(saved.spec, saved.network), read, config.init_map)
    trainer = build(_on_known_scales(spec, read, matched.new))
    policy = trainer.policy
    has_same_activation = policy.activation_under(saved.network) == policy.activation_under(config.network_settings)
    if matched.is_identity and has_same_activation and _fits(policy, saved.trainer.get("policy")):
        policy.load_state_dict(saved.trainer["policy"])  # works even if the old run's plugins are missing
        pairs = zip(saved.spec.observations, spec.observations, strict=True)
        if any(old.name not in ("", new.name) for old, new in pairs):
            log_changes(matched, policy, policy)
        _take_other_networks(trainer, saved, None, matched)
        return WarmStart(trainer)

    old = saved.policy()
    try:
        grower = grow(matched, old, policy, len(saved.settings["reward_signals"]))
    except Misfit:
        if not isinstance(trainer, OffPolicyTrainer) or config.trainer_type == saved.config.trainer_type:
            raise
        return WarmStart(trainer, _teacher(saved.config, matched, old, policy))
    _take_other_networks(trainer, saved, grower, matched)
    new_values = {
        index: [place for place, source in enumerate(kept.values) if source == NEW]
        for index, kept in matched.sensors.items()
        if NEW in kept.values and spec.observations[index].kind == read.observations[index].kind
    }
    return WarmStart(trainer, None, new_values)


def _read(path: Path, which: str) -> tuple[dict[str, Any], Path]:
    return checkpoint.find(path, which) if path.is_dir() else (checkpoint.read_data(path), path)


def _misfit(saved: Checkpoint, config: BehaviorConfig, error: Misfit) -> UserError:
    changed = [each for each in changes.between(saved.settings, attrs.asdict(config)) if each[0][0] != "init_map"]
    of_networks = [each for each in changed if each[0][0] in ("trainer_type", "network_settings")]
    return UserError(
        f"The policy in the checkpoint of '{saved.behavior}' does not fit this config: {error}. Change the settings "
        f"back, or train from scratch. What differs:{changes.listed(of_networks or changed) or ' its weights'}"
    )


def _on_known_scales(spec: BehaviorSpec, read: BehaviorSpec, known: BehaviorSpec) -> BehaviorSpec:
    """Adjust each sensor's `scale` in `spec`, so that the network gets values of the size that it was trained on.

    `read` has the scales that the network would get now, and `known` has those of its training.
    """
    sensors = zip(spec.observations, read.observations, known.observations, strict=True)
    scaled = (attrs.evolve(own, scale=own.scale / now.scale * before.scale) for own, now, before in sensors)
    return attrs.evolve(spec, observations=tuple(scaled))


def _teacher(config: BehaviorConfig, matched: Match, old: Policy, student: Policy) -> Teacher:
    """Return the old policy as a teacher, grown to the student's sensors and actions if those have changed."""
    if matched.new.actions.kind not in registry.load("trainers", config.trainer_type).action_kinds:
        raise Misfit(f"its trainer, {config.trainer_type}, has no {matched.new.actions.kind} actions")
    if matched.is_identity and old.spec.fits(student.spec):
        return Teacher(config, old)
    network = attrs.evolve(config.network_settings, sensors=student.settings.sensors)
    config = attrs.evolve(config, network_settings=network)
    grown = build_policy(student.spec, config)
    grow(matched, old, grown, len(config.reward_signals))
    return Teacher(config, grown)


def _take_other_networks(trainer: Trainer, saved: Checkpoint, grower: Grower | None, matched: Match) -> None:
    """Copy or grow the critics where possible. Reward signals' networks are copied only if the game is unchanged."""
    has_same_signals = sorted(saved.settings["reward_signals"]) == trainer.signals.names
    networks = (saved.network, trainer.config.network_settings)
    critic_activations = {trainer.policy.activation_under(each.for_critic) for each in networks}

    def takes(part: nn.Module, state: Any) -> bool:
        # Skip a critic that shares the policy's body, as loading a separate critic would overwrite that body.
        if not (has_same_signals and isinstance(state, Mapping)) or trainer.policy.body in part.modules():
            return False
        if isinstance(part, Critic) and len(critic_activations) > 1:
            return False
        if grower and part not in trainer.signals.modules():
            with contextlib.suppress(Misfit):
                grower.load(part, state)
                return True
        elif _fits(part, state) and (matched.is_identity or not list(part.parameters())):
            part.load_state_dict(state)
            return True
        return False

    untrained = []
    for name, part in parts_of(trainer).items():
        is_other = isinstance(part, nn.Module) and part is not trainer.policy
        if is_other and not takes(part, saved.trainer.get(name)) and list(part.parameters()):
            untrained.append(name)
    if untrained:
        log.info("These networks do not fit, and start untrained: %s.", ", ".join(untrained))
    for name in getattr(trainer, "goes_with_critic", ()) if "critic" not in untrained else ():
        if (own := getattr(trainer, name)).shape == getattr(saved.trainer.get(name), "shape", None):
            own.data.copy_(saved.trainer[name])


def _fits(module: nn.Module, state: Any) -> bool:
    """Whether `state` has the module's shapes. The normalizer's `gates` are ignored, as loading adds missing ones."""

    def shapes(tensors: Mapping[str, Any]) -> dict[str, Any]:
        return {name: getattr(each, "shape", None) for name, each in tensors.items() if ".gates." not in name}

    return isinstance(state, Mapping) and shapes(module.state_dict()) == shapes(state)
