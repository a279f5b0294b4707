"""Puts the weights of a network into a larger one, so that it computes what it did."""

import copy
import itertools
import re
from collections.abc import Mapping

import torch
from torch import Tensor, nn
from torch.nn import functional

from rltrain.networks.critics import Critic
from rltrain.networks.distributions import ActionDistribution
from rltrain.networks.goals import GoalConditionedMLP, Hypernetwork
from rltrain.networks.group_critic import GroupCritic
from rltrain.networks.layers import MLP, standardized
from rltrain.networks.policy import Policy
from rltrain.networks.sensors import SensorReader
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
)
from rltrain.transfer.matching import NEW, Match, Sources

State = dict[str, Tensor]

_OF_ONE_SENSOR = re.compile(r"(?:(?<=\.images\.)|(?<=\.moments\.)|(?<=\.gates\.)|(?<=\.entities\.entities\.))\d+")
_OF_SENSES = re.compile(r"\.(images|moments|gates|entities|whitening)\.|(^|\.)hypernetworks\.|\.(goal|to_weights)\.")
_HEAD = re.compile(r"(^|\.)(mean|std_head|logits)\.(weight|bias)$|(^|\.)log_std$")


class Misfit(Exception):
    """Says why these weights have no place in that network."""


class Grower:
    """For the networks of one trainer, whose policy was `old` and is `new`."""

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
        """Raises `Misfit`, and has then changed nothing."""
        if isinstance(network, GroupCritic) and not self._has_same_attention:
            raise Misfit("its attention cannot be widened")
        own = network.state_dict(keep_vars=True)
        old = _with_conditioning_of(network, self._renumbered(state))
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
        """Each sensor's own layers under its new number, and none of those that are dropped."""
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
    """A first goal makes a plain last layer the bias of a hypernetwork. The loss of the last goal undoes that."""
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
    """With the weights that a goal of zeros gave."""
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


AGENTS = 8
DECISIONS = 2  # so that memory counts
TOLERANCE = 1e-4  # far above float32's rounding, and far below a misplaced weight


@torch.no_grad()
def largest_difference(match: Match, old: Policy, new: Policy) -> float:
    """Between their means and logits on random observations, relative to the largest of those if that is above 1.

    Dropped inputs are at rest, and new lists of entities are empty.
    """
    generator = torch.Generator().manual_seed(0)
    policies = [copy.deepcopy(each).cpu().eval() for each in (old, new)]
    for module in itertools.chain(*(each.modules() for each in policies)):
        if isinstance(module, SensorReader):
            module.views.clear()  # a match is of the sensors as they are read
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
    """One situation, as the old policy sees it and as the new one does."""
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
    """[n, outputs] of each, for the actions and choices that both have."""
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
    """Of what is kept: where it is, and where it was."""
    here = [index for index, source in enumerate(sources) if source != NEW]
    return here, [sources[index] for index in here]
