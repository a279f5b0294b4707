"""Loads a network's weights into a larger network, so that the outputs stay the same (as in Net2Net)."""

import copy
import itertools
import logging
import re
from collections.abc import Mapping

import torch
from torch import Tensor, nn
from torch.nn import functional

from rltrain.networks.critics import Critic, GroupCritic
from rltrain.networks.distributions import ActionDistribution
from rltrain.networks.layers import MLP, GoalConditionedMLP, Hypernetwork, standardized
from rltrain.networks.policy import Policy, StochasticPolicy
from rltrain.networks.sensors import SensorReader
from rltrain.networks.shared_trunk import Trunk
from rltrain.transfer.layouts import (
    Axis,
    Layout,
    Layouts,
    entity_lists,
    even_out,
    grown_values,
    grown_weight,
    grown_whitening,
    normalized_layers,
    whitening_of,
)
from rltrain.transfer.matching import NEW, Match, Sources, width_of

log = logging.getLogger(__name__)

State = dict[str, Tensor]

# To check a widened policy, it and the old one act for AGENTS random agents, for DECISIONS steps in a row.
AGENTS = 8
DECISIONS = 2
# The largest allowed difference between the outputs of the old and the widened policy. It is far above float32
# rounding, and far below the effect of a misplaced weight.
TOLERANCE = 1e-4
MOST_RANGES = 8  # the most ranges of positions that one line of the log lists

_OF_ONE_SENSOR = re.compile(r"(?:(?<=\.images\.)|(?<=\.moments\.)|(?<=\.gates\.)|(?<=\.entities\.entities\.))\d+")
_OF_SENSES = re.compile(r"\.(images|moments|gates|entities|whitening)\.|(^|\.)hypernetworks\.|\.(goal|to_weights)\.")
_HEAD = re.compile(r"(^|\.)(mean|std_head|logits)\.(weight|bias)$|(^|\.)log_std$")


class Misfit(Exception):
    """The stored weights cannot be loaded into a network. The message says why."""


def grow(match: Match, old: Policy, new: Policy, signals: int) -> "Grower":
    """Load the weights of `old` into `new`, check that both act alike, and log what has changed.

    Returns a `Grower` for the trainer's other networks. Raises `Misfit` and leaves `new` unchanged if that fails.
    """
    grower = Grower(match, old, new, signals)
    fresh = {name: each.clone() for name, each in new.state_dict().items()}
    try:
        grower.load(new, old.state_dict())
    except Misfit as error:
        was, now = list(old.settings.widths), list(new.settings.widths)
        if len(was) == len(now) and all(map(int.__le__, was, now)):
            raise
        raise Misfit(f"its hidden layers are {was}, and the config asks for {now}. Layers can only widen") from error
    reasons = _approximations(match, old, new)
    difference = _largest_difference(match, old, new)
    if difference > TOLERANCE and not reasons:
        new.load_state_dict(fresh)
        raise Misfit("with its weights in their new places, it would not act as it did")
    log_changes(match, old, new)
    if reasons:
        reasons.append(f"On random observations, its outputs differ by up to {difference:.2g}.")
    if reasons := _caveats(match) + reasons:
        log.warning("The agent does not act exactly as before. %s", " ".join(reasons))
    return grower


class Grower:
    """Copies one trainer's old weights into its larger networks. `old` and `new` are its policy before and after."""

    def __init__(self, match: Match, old: Policy, new: Policy, signals: int) -> None:
        self._match = match
        self._layouts = Layouts(match, old, new, signals)
        self._critic_layouts = Layouts(match, old, new, signals, for_critics=True)
        self._has_same_attention = old.settings.for_critic.widths[0] == new.settings.for_critic.widths[0]
        self._has_same_heads = match.old.actions.kind == match.new.actions.kind
        has_moments = old.body.normalizer.moments or new.body.normalizer.moments
        if old.settings.normalize != new.settings.normalize and has_moments:
            raise Misfit(f"it was trained with normalize: {str(old.settings.normalize).lower()}")
        if (activation := old.activation_under(old.settings)) != new.activation_under(new.settings):
            raise Misfit(f"it was trained with activation: {activation}")

    @torch.no_grad()
    def load(self, network: nn.Module, state: Mapping[str, Tensor]) -> None:
        """Load the old `state` into the larger `network`. Raises `Misfit` before changing anything."""
        if isinstance(network, GroupCritic) and not self._has_same_attention:
            raise Misfit("its attention cannot be widened")
        own = network.state_dict(keep_vars=True)
        old = _with_conditioning_of(network, self._renumbered(state))
        if isinstance(network, StochasticPolicy) and "log_std" not in own:  # the new policy does not learn its std
            old.pop("log_std", None)
        for name in sorted(own.keys() ^ old.keys()):
            if not (_OF_SENSES.search(f".{name}") or (_HEAD.search(name) and not self._has_same_heads)):
                raise Misfit(f"it has no {name}" if name in own else f"its {name} has no place here")
        layouts = (self._critic_layouts if isinstance(network, Critic) else self._layouts).of(network)
        grown = {name: each.detach().cpu().clone() for name, each in own.items()}
        for name, fresh in grown.items():
            if name in old and ".whitening." in name and fresh.ndim == 2:
                owner, _, buffer = name.rpartition(".")
                grown[name] = grown_whitening(old[f"{owner}.matrix"], self._layouts.senses)[buffer]
            elif name in old:
                grown[name] = _grown(name, old[name], fresh, layouts.get(own[name], Layout()))
            elif name.endswith("weight") and (_HEAD.search(name) or _generates_weights(network, name)):
                fresh.zero_()
        for layer, norm in normalized_layers(network):
            if f"{norm}.weight" in old:
                even_out(grown, layer, norm, len(old[f"{norm}.weight"]))
        network.load_state_dict(grown)

    def _renumbered(self, state: Mapping[str, Tensor]) -> State:
        """Rename each sensor's layers to the sensor's new index, and leave out those of dropped sensors."""
        sensors = {kept.old: index for index, kept in self._match.sensors.items()}
        new_lists = entity_lists(self._match.new)
        old_lists = enumerate(entity_lists(self._match.old))
        lists = {place: new_lists.index(sensors[old]) for place, old in old_lists if sensors.get(old) in new_lists}
        renumbered = {}
        for name, tensor in state.items():
            if not (number := _OF_ONE_SENSOR.search(name)):
                renumbered[name] = tensor
            elif (new := (lists if ".entities.entities." in name else sensors).get(int(number[0]))) is not None:
                renumbered[_OF_ONE_SENSOR.sub(str(new), name, count=1)] = tensor
        return renumbered


def _generates_weights(network: nn.Module, name: str) -> bool:
    owner, found, _ = name.rpartition(".to_weights.")
    return bool(found) and isinstance(network.get_submodule(owner), GoalConditionedMLP | Hypernetwork)


def _with_conditioning_of(network: nn.Module, state: State) -> State:
    """Convert the last hidden layer of `state` to or from a hypernetwork, if goal sensors were added or removed."""
    for path, module in network.named_modules():
        inside = {name.removeprefix(f"{path}."): each for name, each in state.items() if name.startswith(f"{path}.")}
        if isinstance(module, GoalConditionedMLP) and "layers.0.weight" in inside:
            converted = _conditioned(inside)
        elif isinstance(module, MLP) and "to_weights.weight" in inside:
            converted = _unconditioned(inside)
        else:
            continue
        state = {name: each for name, each in state.items() if not name.startswith(f"{path}.")}
        state |= {f"{path}.{name}": each for name, each in converted.items()}
    return state


def _conditioned(plain: State) -> State:
    last = f"layers.{len(plain) // 2 - 1}."
    first = {f"first.{name}": each for name, each in plain.items() if not name.startswith(last)}
    return first | {"to_weights.bias": plain[f"{last}weight"].T.flatten(), "bias": plain[f"{last}bias"]}


def _unconditioned(state: State) -> State:
    """Replace the hypernetwork by a plain layer, with the weights that it generates for a goal of zeros."""
    hidden = functional.silu(state["goal.layers.0.bias"])
    hidden = functional.silu(functional.linear(hidden, state["goal.layers.1.weight"], state["goal.layers.1.bias"]))
    weights = functional.linear(standardized(hidden), state["to_weights.weight"], state["to_weights.bias"])
    first = {name.removeprefix("first."): each for name, each in state.items() if name.startswith("first.")}
    last = f"layers.{len(first) // 2}."
    return first | {f"{last}weight": weights.view(-1, len(state["bias"])).T, f"{last}bias": state["bias"]}


def _grown(name: str, old: Tensor, fresh: Tensor, layout: Layout) -> Tensor:
    misfit = Misfit(f"{name} must be {list(fresh.shape)}, and it has {list(old.shape)}")

    def axis(candidates: list[Axis], place: int, is_normalized: bool = False) -> Axis:
        sizes = old.shape[place], fresh.shape[place]
        if fitting := [each for each in candidates if (each.old_size, len(each)) == sizes]:
            return fitting[0]
        if sizes[0] > sizes[1]:
            raise misfit
        return Axis.repeated_units(*sizes) if is_normalized else Axis.units(*sizes)

    if old.ndim != fresh.ndim:
        raise misfit
    if old.ndim == 0:
        return old
    is_weight = old.ndim > 1 and "weight" in name
    order = (0, 1) if is_weight and old.ndim != 3 else (-1, 1) if is_weight else (-1,)  # outputs, then inputs
    front = tuple(range(len(order)))
    moved = [each.movedim(order, front) for each in (old, fresh)]
    if moved[0].shape[len(order) :] != moved[1].shape[len(order) :]:
        raise misfit
    outputs = axis(layout.outputs, order[0], layout.is_normalized)
    if is_weight:
        return grown_weight(moved[0], moved[1], outputs, axis(layout.inputs, 1)).movedim(front, order)
    return grown_values(moved[0], moved[1], outputs).movedim(front, order)


@torch.no_grad()
def _largest_difference(match: Match, old: Policy, new: Policy) -> float:
    """Return the largest difference between the policies' means and logits, on random observations.

    The difference is relative if the outputs exceed 1. Dropped inputs are held at their mean, and new entity lists are
    empty. This check is needed because the layout of a plugin's own layers is only guessed.
    """
    generator = torch.Generator().manual_seed(0)
    policies = [copy.deepcopy(each).cpu().eval() for each in (old, new)]
    for module in itertools.chain(*(each.modules() for each in policies)):
        if isinstance(module, SensorReader):
            # Turn off the network's reshaping of sensors. The test inputs follow `match`, whose sensors are already
            # reshaped.
            module.views.clear()
    memories: list[Tensor | None] = [torch.zeros(AGENTS, 1, each.body.memory_size) for each in policies]
    largest = 0.0
    for _ in range(DECISIONS):
        answers = []
        for index, observations in enumerate(_observations(match, policies[0], generator)):
            mask = torch.ones(AGENTS, sum(policies[index].spec.actions.branches))
            answer, memories[index] = policies[index].step(observations, mask, memories[index])
            answers.append(answer)
        before, after = _shared_outputs(match, policies, *answers)
        largest = max(largest, float((after - before).abs().max() / before.abs().max().clamp(min=1)))
    return largest


def _observations(match: Match, old: Policy, generator: torch.Generator) -> tuple[list[Tensor], list[Tensor]]:
    """Return one batch of random observations, in the old policy's layout and in the new one's."""
    moments = dict(old.body.normalizer.moments.items())
    before = [torch.zeros(AGENTS, *sensor.shape) for sensor in match.old.observations]
    for key, each in moments.items():
        before[int(key)] += each.get_buffer("mean")
    after = []
    for index, sensor in enumerate(match.new.observations):
        values = torch.rand(AGENTS, *sensor.shape, generator=generator)
        if (kept := match.sensors.get(index)) is None:
            after.append(values * (sensor.kind != "entities"))
            continue
        seen = before[kept.old]
        here, there = _positions(kept.values)
        if sensor.kind == "entities":
            count = min(sensor.shape[0], seen.shape[1])
            values = (values + 1) * (torch.arange(sensor.shape[0]) < count)[:, None]
            seen[:, :count, there] = values[:, :count, here]
        else:
            spread = moments[str(kept.old)].get_buffer("std")[there] if str(kept.old) in moments else 1
            seen[:, there] += values[:, here] * spread
            values[:, here] = seen[:, there]
        after.append(values)
    return before, after


def _shared_outputs(
    match: Match, policies: list[Policy], old: ActionDistribution, new: ActionDistribution
) -> tuple[Tensor, Tensor]:
    """Return each policy's [n, outputs] for the actions and choices that both have."""
    parts = [
        (old.branches[source].logits, branch.logits, choices)
        for source, branch, choices in zip(match.branches, new.branches, match.choices, strict=True)
        if source != NEW
    ]
    if old.continuous and new.continuous:
        parts.append((old.continuous.mean, new.continuous.mean, match.continuous))
        sent = [
            each.to_env_scale(answer.mode())
            for each, answer in zip(policies, (old.continuous, new.continuous), strict=True)
        ]
        parts.append((sent[0], sent[1], match.continuous))
    before = torch.cat([outputs[:, _positions(sources)[1]] for outputs, _, sources in parts], dim=1)
    after = torch.cat([outputs[:, _positions(sources)[0]] for _, outputs, sources in parts], dim=1)
    return before, after


def _positions(sources: Sources) -> tuple[list[int], list[int]]:
    """Return the new positions of the kept values, and their old positions."""
    here = [index for index, source in enumerate(sources) if source != NEW]
    return here, [sources[index] for index in here]


def log_changes(match: Match, old: Policy, new: Policy) -> None:
    """Log which sensors and actions were kept, added and dropped, and which sizes have grown."""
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
    lines += [f"widened  {key} from {was} to {size}" for key, (was, size) in sizes.items() if was != size]
    log.info("Since that checkpoint:%s", "".join(f"\n  {line}" for line in lines))


def _caveats(match: Match) -> list[str]:
    """List the changes to the game that keep the agent from acting as before."""
    found = []
    if _has_lost_inputs(match):
        found.append("It acts as if the dropped inputs were 0 or, if normalized, at their mean.")
    lists = entity_lists(match.new)
    if 0 < sum(index in match.sensors for index in lists) < len(lists):
        found.append(
            "All buffer sensors share one attention, so it acts differently whenever the new one holds entities."
        )
    pairs = zip(match.branches, match.choices, strict=True)
    if any(source != NEW and _dropped(choices, match.old.actions.branches[source]) for source, choices in pairs):
        found.append("Where it took a dropped choice, it takes the next best.")
    return found


def _approximations(match: Match, old: Policy, new: Policy) -> list[str]:
    """List the reasons why the grown policy may give other outputs for the same inputs."""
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
