"""Gives a new trainer what an earlier run has learned: by copying, by growing, or through a teacher."""

import contextlib
import itertools
import logging
from collections.abc import Callable, Mapping
from typing import Any

import attrs
import torch
from torch import nn

from rltrain import registry
from rltrain.algorithms.base.off_policy import OffPolicyTrainer
from rltrain.algorithms.base.trainer import Trainer
from rltrain.config.settings import BehaviorConfig, NetworkSettings
from rltrain.networks.critics import Critic
from rltrain.networks.goals import GoalConditionedMLP
from rltrain.networks.policy import Policy
from rltrain.networks.sensors import as_read
from rltrain.networks.shared_trunk import Trunk
from rltrain.specs import BehaviorSpec
from rltrain.transfer import growing
from rltrain.transfer.growing import Grower, Misfit
from rltrain.transfer.handover import Teacher
from rltrain.transfer.layouts import entity_lists, whitening_of
from rltrain.transfer.matching import NEW, Match, Sources, match, width_of

log = logging.getLogger(__name__)


Build = Callable[[BehaviorSpec], Trainer]


@attrs.frozen(eq=False)
class Ancestor:
    """The agent of an earlier run."""

    config: Callable[[], BehaviorConfig]  # a plain copy does without, and so without the plugins that it names
    spec: BehaviorSpec
    parts: Mapping[str, Any]  # as in `Trainer.state_dict()`
    signals: list[str]  # those that its critics have outputs for
    network: NetworkSettings = NetworkSettings()  # only its activations and its sensors are read


@attrs.frozen(eq=False)
class WarmStart:
    """A trainer at step 0, and what is left to do as it plays."""

    trainer: Trainer
    teacher: Teacher | None = None
    new_values: dict[int, list[int]] = attrs.Factory(dict)  # in each kept sensor


def inherit(ancestor: Ancestor, build: Build, spec: BehaviorSpec, config: BehaviorConfig) -> WarmStart:
    """Raises `Misfit` if the policy can be neither grown nor taught."""
    network = config.network_settings
    spec = spec.with_action_scale_of(ancestor.spec) if ancestor.spec.spaces else spec
    read = as_read(spec, network)
    matched = match(as_read(ancestor.spec, ancestor.network), read, config.init_map)
    trainer = build(_on_known_scales(spec, read, matched.new))
    has_same_activation = trainer.policy.activation_under(ancestor.network) == trainer.policy.activation_under(network)
    if matched.is_identity and has_same_activation and _fits(trainer.policy, ancestor.parts.get("policy")):
        trainer.policy.load_state_dict(ancestor.parts["policy"])
        if any(old.name != new.name for old, new in zip(ancestor.spec.observations, spec.observations, strict=True)):
            _say(changes(matched, trainer.policy, trainer.policy))
        _take_other_networks(trainer, ancestor, None, matched)
        return WarmStart(trainer)

    old_config = ancestor.config()
    old = _policy(old_config, ancestor.spec)
    if not _fits(old, ancestor.parts.get("policy")):
        raise Misfit("its policy is not whole")
    old.load_state_dict(ancestor.parts["policy"])
    try:
        grower = _grow(matched, old, trainer.policy, len(ancestor.signals))
    except Misfit:
        if not isinstance(trainer, OffPolicyTrainer) or config.trainer_type == old_config.trainer_type:
            raise
        return WarmStart(trainer, _teacher(old_config, matched, old, trainer.policy))
    _take_other_networks(trainer, ancestor, grower, matched)
    new_values = {
        index: [place for place, source in enumerate(kept.values) if source == NEW]
        for index, kept in matched.sensors.items()
        if NEW in kept.values and spec.observations[index].kind == read.observations[index].kind
    }
    return WarmStart(trainer, None, new_values)


def _on_known_scales(spec: BehaviorSpec, read: BehaviorSpec, known: BehaviorSpec) -> BehaviorSpec:
    """`spec`, scaled so that the layers get `known` where they would get `read`."""
    sensors = zip(spec.observations, read.observations, known.observations, strict=True)
    scaled = (attrs.evolve(own, scale=own.scale / now.scale * before.scale) for own, now, before in sensors)
    return attrs.evolve(spec, observations=tuple(scaled))


def _teacher(config: BehaviorConfig, matched: Match, old: Policy, student: Policy) -> Teacher:
    kinds = registry.load("trainers", config.trainer_type).action_kinds
    if matched.new.actions.kind not in kinds:
        raise Misfit(f"its trainer, {config.trainer_type}, has no {matched.new.actions.kind} actions")
    if matched.is_identity and old.spec.fits(student.spec):
        return Teacher(config, old)
    network = attrs.evolve(config.network_settings, sensors=student.settings.sensors)
    config = attrs.evolve(config, network_settings=network)
    grown = _policy(config, student.spec)
    _grow(matched, old, grown, len(config.reward_signals))
    return Teacher(config, grown)


def _policy(config: BehaviorConfig, spec: BehaviorSpec) -> Policy:
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(0)
        return registry.load("trainers", config.trainer_type).make_policy(spec, config)


def _grow(matched: Match, old: Policy, new: Policy, signals: int) -> Grower:
    """If that fails, `new` is left as it was."""
    grower = Grower(matched, old, new, signals)
    fresh = {name: each.clone() for name, each in new.state_dict().items()}
    grower.load(new, old.state_dict())
    reasons = approximations(matched, old, new)
    difference = growing.largest_difference(matched, old, new)
    if difference > growing.TOLERANCE and not reasons:
        new.load_state_dict(fresh)
        raise Misfit("with its weights in their new places, it would not act as it did")
    _say(changes(matched, old, new))
    if reasons:
        reasons.append(f"On random observations, its outputs differ by up to {difference:.2g}.")
    if reasons := caveats(matched) + reasons:
        log.warning("The agent does not act exactly as before. %s", " ".join(reasons))
    return grower


def _take_other_networks(trainer: Trainer, ancestor: Ancestor, grower: Grower | None, matched: Match) -> None:
    """Critics come along if they fit or can be grown. Reward signals' networks do if the game is the same."""
    has_same_signals = ancestor.signals == trainer.signals.names
    networks = (ancestor.network, trainer.config.network_settings)
    critic_activations = {trainer.policy.activation_under(each.for_critic) for each in networks}

    def takes(part: nn.Module, state: Any) -> bool:
        # A shared critic must not overwrite the policy's body with that of a separate one.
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

    anew = []
    for name, part in trainer.parts().items():
        is_other = isinstance(part, nn.Module) and part is not trainer.policy
        if is_other and not takes(part, ancestor.parts.get(name)) and list(part.parameters()):
            anew.append(name)
    if anew:
        log.info("These do not fit, and start anew: %s.", ", ".join(anew))
    for name in getattr(trainer, "goes_with_critic", ()) if "critic" not in anew else ():
        if (own := getattr(trainer, name)).shape == getattr(ancestor.parts.get(name), "shape", None):
            own.data.copy_(ancestor.parts[name])


def _fits(module: nn.Module, state: Any) -> bool:
    """Gates are left out of the comparison, as loading adds any that an older state lacks."""

    def shapes(tensors: Mapping[str, Any]) -> dict[str, Any]:
        return {name: getattr(each, "shape", None) for name, each in tensors.items() if ".gates." not in name}

    return isinstance(state, Mapping) and shapes(module.state_dict()) == shapes(state)


def _say(lines: list[str]) -> None:
    log.info("Since that checkpoint:%s", "".join(f"\n  {line}" for line in lines))


MOST_RANGES = 8


def changes(match: Match, old: Policy, new: Policy) -> list[str]:
    """A line for each sensor, each list of actions, and each size that has grown."""
    lines = []
    for index, sensor in enumerate(match.new.observations):
        if (kept := match.sensors.get(index)) is None:
            lines += [f"added    {sensor}"] * all(sensor.shape)
            continue
        before = match.old.observations[kept.old]
        origin = f", which was {before if before.name else f'obs_{kept.old} {before}'}" * (str(before) != str(sensor))
        assumed = f" (assuming that {kept.assumption})" * bool(kept.assumption)
        lines.append(f"kept     {sensor}{origin}{_edits(kept.values, width_of(before))}{assumed}")
    lines += [f"dropped  {match.old.observations[index]}" for index in match.dropped_sensors]

    actions = match.old.actions
    if match.continuous and actions.continuous:
        lines.append(f"kept     continuous actions{_edits(match.continuous, actions.continuous)}")
    elif match.continuous or actions.continuous:
        lines.append(f"{'added' if match.continuous else 'dropped':<8} continuous actions")
    for index, (source, choices) in enumerate(zip(match.branches, match.choices, strict=True)):
        if source == NEW:
            lines.append(f"added    branch {index}")
        else:
            origin = f", which was branch {source}" * (source != index)
            lines.append(f"kept     branch {index}{origin}{_edits(choices, actions.branches[source])}")
    lines += [f"dropped  branch {index}" for index in range(len(actions.branches)) if index not in match.branches]
    sizes: dict[str, tuple[object, object]] = {
        "hidden_units": (old.settings.hidden_units, new.settings.hidden_units),
        "layer_sizes": (old.settings.widths, new.settings.widths) if new.settings.layer_sizes else (None, None),
        "memory_size": (old.body.memory_size, new.body.memory_size),
    }
    return lines + [f"widened  {key} from {was} to {size}" for key, (was, size) in sizes.items() if was != size]


def caveats(match: Match) -> list[str]:
    """Where the game itself keeps the agent from acting as before."""
    found = []
    if _has_lost_inputs(match):
        found.append("It acts as if the dropped inputs were 0 or, if normalized, at their mean.")
    lists = entity_lists(match.new)
    if 0 < sum(index in match.sensors for index in lists) < len(lists):
        found.append(
            "All buffer sensors share one attention, so it acts otherwise whenever the new one holds entities."
        )
    pairs = zip(match.branches, match.choices, strict=True)
    if any(source != NEW and _dropped(choices, match.old.actions.branches[source]) for source, choices in pairs):
        found.append("Where it took a dropped choice, it takes the next best.")
    return found


def approximations(match: Match, old: Policy, new: Policy) -> list[str]:
    """Why even the same inputs may give other outputs."""
    found = []
    kept = {each.old: (match.new.observations[index], each.values) for index, each in match.sensors.items()}
    sensors = list(enumerate(match.old.observations))
    images = [(index, sensor) for index, sensor in sensors if sensor.kind == "image"]
    if any(index not in kept or _dropped(kept[index][1], width_of(sensor)) for index, sensor in images):
        found.append("What it saw in a dropped image or channel is lost.")
    was_conditioned, is_conditioned = (
        isinstance(getattr(each.body, "hidden", None), GoalConditionedMLP) for each in (old, new)
    )
    goals = [kept[index][0] for index, sensor in sensors if sensor.is_goal and index in kept]
    if was_conditioned and not all(is_conditioned and sensor.is_goal for sensor in goals):
        found.append("A goal no longer conditions the last layer.")
    if whitening_of(old) and (_has_lost_inputs(match) or not whitening_of(new)):
        found.append("It differs where a whitened input was beyond ±5, and so was clamped.")
    width = old.settings.hidden_units
    if new.settings.hidden_units % width and images and isinstance(old.body, Trunk):
        found.append(f"Its image features are normalized, so only a multiple of {width} hidden_units is exact.")
    width = old.settings.widths[-1]
    if new.settings.widths[-1] % width and was_conditioned:
        found.append(f"Its goal features are normalized, so only a multiple of {width} hidden_units is exact.")
    return found


def _has_lost_inputs(match: Match) -> bool:
    lost = (_dropped(each.values, width_of(match.old.observations[each.old])) for each in match.sensors.values())
    return bool(match.dropped_sensors) or any(lost)


def _dropped(sources: Sources, old_size: int) -> list[int]:
    return sorted(set(range(old_size)) - set(sources))


def _edits(sources: Sources, old_size: int) -> str:
    lists = {"added": [index for index, source in enumerate(sources) if source == NEW]}
    lists["dropped"] = _dropped(sources, old_size)
    return "".join(f"; {verb} {_ranges(positions)}" for verb, positions in lists.items() if positions)


def _ranges(positions: list[int]) -> str:
    runs = [[each for _, each in run] for _, run in itertools.groupby(enumerate(positions), lambda p: p[1] - p[0])]
    shown = [f"{run[0]}-{run[-1]}" if len(run) > 1 else str(run[0]) for run in runs[:MOST_RANGES]]
    return ", ".join(shown) + ", ..." * (len(runs) > MOST_RANGES)
