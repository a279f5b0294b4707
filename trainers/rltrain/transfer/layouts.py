"""Maps each layer's inputs and outputs in a grown network to their positions in the old network."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Iterator, Mapping
from itertools import pairwise

import attrs
import torch
from torch import Tensor, nn

from rltrain.networks.attention import ENTITY_SIZE, EntityEncoder
from rltrain.networks.body import Body, ObservationEncoder
from rltrain.networks.critics import GroupCritic, QNetwork, ValueNetwork
from rltrain.networks.layers import GoalConditionedMLP, Hypernetwork
from rltrain.networks.memory import GRU, LSTM
from rltrain.networks.normalizer import Normalizer
from rltrain.networks.policy import Policy, StochasticPolicy
from rltrain.networks.shared_trunk import RIDGE, Trunk, TwinCritic, Whitening
from rltrain.specs import BehaviorSpec, ObservationSpec
from rltrain.transfer.matching import NEW, Match, Sources, width_of

MARGIN = 0.01  # a new discrete choice's logit starts this far below the mean of the old ones, to lose ties


@attrs.frozen(eq=False)
class Axis:
    """One axis of a grown tensor. `sources` gives each position's old index, or NEW.

    The weights of a new input are zero. A new output keeps its random weights, unless it is in `blends` or `idle`.
    """

    sources: Sources
    old_size: int
    blends: dict[int, list[int]] = attrs.Factory(dict)  # maps a new output to the old outputs whose mean it gets
    idle: list[int] = attrs.Factory(list)  # new outputs whose weights are all zero
    mix: Tensor | None = None  # for an input axis: a removed whitening matrix, to fold into the old weights

    @staticmethod
    def units(old_size: int, size: int) -> Axis:
        return Axis([index if index < old_size else NEW for index in range(size)], old_size)

    @staticmethod
    def repeated_units(old_size: int, size: int) -> Axis:
        """An axis that repeats the old units. Whole copies keep the mean and variance that a LayerNorm sees."""
        return Axis([index % old_size for index in range(size)], old_size)

    @staticmethod
    def actions(sources: Sources, old_size: int) -> Axis:
        return Axis(sources, old_size, idle=[index for index, source in enumerate(sources) if source == NEW])

    @staticmethod
    def joined(parts: list[Axis], starts: list[int], old_size: int) -> Axis:
        """Concatenate axes. `starts` gives each part's start in the old axis, where the order may have differed."""
        whole = Axis([], old_size)
        for part, start in zip(parts, starts, strict=True):
            here = len(whole)
            whole.sources.extend(NEW if source == NEW else start + source for source in part.sources)
            whole.blends.update({here + index: [start + each for each in olds] for index, olds in part.blends.items()})
            whole.idle.extend(here + index for index in part.idle)
        return whole

    def __len__(self) -> int:
        return len(self.sources)

    def __add__(self, other: Axis) -> Axis:
        both = Axis.joined([self, other], [0, self.old_size], self.old_size + other.old_size)
        return attrs.evolve(both, mix=self.mix)

    def __mul__(self, count: int) -> Axis:
        return self.within(Axis.units(count, count))

    def within(self, outer: Axis) -> Axis:
        """Return the axis of a flattened [outer, self] tensor.

        The outputs of a new `outer` position get zero weights.
        """
        absent = Axis.actions([NEW] * len(self), 0)
        parts = [absent if source == NEW else self for source in outer.sources]
        return Axis.joined(parts, [source * self.old_size for source in outer.sources], outer.old_size * self.old_size)


def grown_weight(old: Tensor, fresh: Tensor, outputs: Axis, inputs: Axis) -> Tensor:
    """Copy `old` into a clone of the larger `fresh`. Both are [outputs, inputs, ...]."""
    sources = torch.tensor(inputs.sources, dtype=torch.int64)
    if inputs.mix is not None:
        mixed, rest = old.movedim(1, -1).tensor_split([len(inputs.mix)], dim=-1)
        old = torch.cat([(mixed.double() @ inputs.mix).to(old.dtype), rest], dim=-1).movedim(-1, 1)
    widened = old.new_zeros((len(old), *fresh.shape[1:]))
    widened[:, sources != NEW] = old[:, sources[sources != NEW]]
    grown = grown_values(widened, fresh, outputs, margin=0)
    grown[outputs.idle] = 0
    return grown


def grown_values(old: Tensor, fresh: Tensor, outputs: Axis, margin: float = MARGIN) -> Tensor:
    """Copy `old` into a clone of the larger `fresh`. Both are [outputs, ...], such as a bias."""
    sources = torch.tensor(outputs.sources, dtype=torch.int64)
    grown = fresh.clone()
    grown[sources != NEW] = old[sources[sources != NEW]]
    for index, olds in outputs.blends.items():
        grown[index] = old[olds].mean(dim=0) - margin
    return grown


def whitening_of(policy: Policy) -> Whitening | None:
    return getattr(policy.body, "whitening", None)


def whitening_mix(senses: Axis, old: Policy, new: Policy) -> Tensor | None:
    """Return a matrix that, multiplied into the next layer's weights, makes up for a change in the input whitening.

    Returns None unless inputs, or the whitening itself, were removed.
    """
    if not (whitening := whitening_of(old)):
        return None
    matrix = whitening.matrix.cpu().double().T
    if not whitening_of(new):
        return matrix
    kept = [source for source in senses.sources if source != NEW]
    if len(kept) == len(matrix):
        return None
    mix = torch.zeros_like(matrix)
    mix[:, kept] = matrix[:, kept] @ matrix[kept][:, kept].inverse()
    return mix


def grown_whitening(old: Tensor, senses: Axis) -> dict[str, Tensor]:
    """Grow a whitening matrix, with the identity for new inputs. Returns it with the matching correlation matrix."""
    identity = torch.eye(len(senses))
    sources = torch.tensor(senses.sources)
    is_kept = sources != NEW
    matrix = torch.where(is_kept[:, None] & is_kept, old[sources][:, sources], identity)
    return {"matrix": matrix, "correlation": (matrix.double() @ matrix.double()).inverse().float() - RIDGE * identity}


def normalized_layers(network: nn.Module) -> list[tuple[str, str]]:
    """Return the names of each linear layer that a `LayerNorm` follows, and of that `LayerNorm`."""
    return [
        (layer, norm)
        for (layer, first), (norm, second) in pairwise(network.named_modules())
        if isinstance(first, nn.Linear) and isinstance(second, nn.LayerNorm) and second.elementwise_affine
    ]


def even_out(grown: Mapping[str, Tensor], layer: str, norm: str, old_size: int) -> None:
    """Make a widened layer give its `LayerNorm` the old mean and variance.

    Units beyond the last whole copy become the mean of the old units, and all units are rescaled.
    """
    size = len(grown[f"{norm}.weight"])
    copied = size // old_size * old_size
    scale = math.sqrt(size / copied)
    for name in {f"{layer}.weight", f"{layer}.bias"} & grown.keys():
        grown[name][copied:] = grown[name][:old_size].mean(dim=0)
        grown[name].mul_(scale)
    grown[f"{norm}.weight"].div_(scale)
    # Give the extra units different positive biases, so that they are active and learn different features.
    grown[f"{norm}.bias"][copied:] = torch.linspace(0.1, 1, size - copied)


@attrs.frozen
class Layout:
    """The possible meanings of a layer's inputs and outputs.

    The first `Axis` of the right size is used. If none fits, new units are added at the end.
    """

    inputs: list[Axis] = attrs.Factory(list)
    outputs: list[Axis] = attrs.Factory(list)
    is_normalized: bool = False  # whether a LayerNorm follows the layer


Entries = Iterator[tuple[Tensor, Layout]]


def entity_lists(spec: BehaviorSpec) -> list[int]:
    return [index for index, each in enumerate(spec.observations) if each.kind == "entities" and all(each.shape)]


class Layouts:
    """Works out where each old weight goes in the larger network.

    A plugin's own layers are assumed to map the features to the actions.
    """

    def __init__(self, match: Match, old: Policy, new: Policy, signals: int, for_critics: bool = False) -> None:
        self._match = match
        self._signals = signals
        self._has_trunk = isinstance(new.body, Trunk)
        self._image_units = Axis.units(old.settings.hidden_units, new.settings.hidden_units)
        widths = [(each.settings.for_critic if for_critics else each.settings).widths for each in (old, new)]
        self._last_units = Axis.units(*(each[-1] for each in widths))
        self._units_before_last = Axis.units(*(each[-2:][0] for each in widths))
        self._goal = self._sensors(lambda sensor: sensor.is_goal)
        self._own = self._sensors(lambda sensor: True)
        self.senses = self._own + Axis.units(*(ENTITY_SIZE * bool(each.body.senses.entities) for each in (old, new)))
        self.senses = attrs.evolve(self.senses, mix=whitening_mix(self.senses, old, new))
        self._memory = Axis.units(*(getattr(each.body.recurrent, "output_size", 0) for each in (old, new)))
        self._recalled = self._memory or self._last_units
        self._features = self.senses + self._memory if self._has_trunk else self._recalled
        self._continuous = Axis.actions(match.continuous, match.old.actions.continuous)
        self._choices = self._all_choices()

    def of(self, network: nn.Module) -> dict[Tensor, Layout]:
        """Return a layout for each parameter and buffer. A known module's layout overrides a guessed one."""
        layouts: dict[Tensor, Layout] = {}
        for module in network.modules():
            layouts |= self._guessed(module) if module is network or isinstance(module, Policy) else {}
            layouts |= self._known(module)
        for name in itertools.chain(*normalized_layers(network)):
            for each in network.get_submodule(name).parameters():
                layouts[each] = attrs.evolve(layouts.get(each, Layout()), is_normalized=True)
        return layouts

    def _guessed(self, network: nn.Module) -> dict[Tensor, Layout]:
        continuous = self._continuous
        choices = self._choices
        outputs = [choices * self._signals, continuous, choices, continuous + choices, continuous * 2 + choices]
        layouts: dict[Tensor, Layout] = {}
        for head in network.children():
            if not any(isinstance(each, ObservationEncoder) for each in head.modules()):
                layouts |= _chain(head, self._with_actions(self._features) + self._with_actions(self.senses), outputs)
        return layouts | {each: Layout(outputs=outputs) for each in network.parameters(recurse=False)}

    def _known(self, module: nn.Module) -> Entries:
        if isinstance(module, StochasticPolicy):
            yield from self._heads(module)
        elif isinstance(module, Body) and hasattr(module, "hidden"):
            yield from self._hidden(module.hidden)
        elif isinstance(module, ObservationEncoder):
            yield from self._images(module)
        elif isinstance(module, Normalizer):
            for index, part in [*module.moments.items(), *module.gates.items()]:
                yield from ((each, Layout(outputs=[self._values(int(index))])) for each in part.buffers())
        elif isinstance(module, EntityEncoder):
            yield from self._entities(module)
        elif isinstance(module, LSTM | GRU):
            gates = self._memory * (4 if isinstance(module, LSTM) else 3)
            yield from ((each, Layout(outputs=[gates])) for each in module.parameters())
        elif isinstance(module, ValueNetwork):
            yield from _chain(module.head)
        elif isinstance(module, QNetwork | TwinCritic):
            yield from self._q_layers(module)
        elif isinstance(module, GroupCritic):
            yield from ((each, Layout()) for each in module.parameters())
            yield from _chain(module.observer, [self.senses])
            yield from _chain(module.actor, [self.senses + self._continuous + self._choices])
            yield from _chain(module.head, [self._recalled + Axis.units(1, 1)])

    def _heads(self, policy: StochasticPolicy) -> Entries:
        for name, parameter in policy.named_parameters():
            if name.startswith(("mean.", "std_head.", "log_std", "logits.")):
                yield parameter, Layout(outputs=[self._choices if name.startswith("logits") else self._continuous])
            elif name.startswith("q_network.1."):
                yield parameter, Layout()

    def _hidden(self, hidden: nn.Module) -> Entries:
        inputs = self._with_actions(self.senses)
        if not isinstance(hidden, GoalConditionedMLP):
            yield from _chain(hidden, inputs)
            return
        yield from _chain(hidden.first, inputs)
        yield from self._hypernetwork(
            hidden, inputs if isinstance(hidden.first, nn.Identity) else [self._units_before_last]
        )

    def _hypernetwork(self, network: GoalConditionedMLP | Hypernetwork, inputs: list[Axis]) -> Entries:
        yield from _chain(network.goal, [self._goal], is_normalized=True)
        yield from _chain(network.to_weights, outputs=[self._last_units.within(each) for each in inputs])

    def _images(self, senses: ObservationEncoder) -> Entries:
        for index, encoder in senses.images.items():
            channels = self._values(int(index))
            pixels = math.prod(self._match.new.observations[int(index)].shape[1:])
            inputs = [channels, Axis.units(pixels, pixels).within(channels)]
            yield from _chain(encoder, inputs, is_normalized=self._has_trunk)

    def _entities(self, encoder: EntityEncoder) -> Entries:
        if encoder.own:
            yield from _chain(encoder.own, [self._own])
        context = Axis.units(ENTITY_SIZE * bool(self._own.old_size), ENTITY_SIZE * bool(self._own))
        for index, embedding in zip(entity_lists(self._match.new), encoder.entities, strict=True):
            yield from _chain(embedding, [context + self._values(index)])

    def _q_layers(self, critic: QNetwork | TwinCritic) -> Entries:
        is_twin = isinstance(critic, TwinCritic)
        features = self._features if is_twin or self._memory else self.senses
        inputs = [features + self._continuous]
        scores = Axis.units(1, 1) + self._choices if is_twin else self._choices
        last = len(critic.weights) - 1
        for depth, layer in enumerate(zip(critic.weights, critic.biases, strict=True)):
            outputs = [scores * self._signals] * (depth == last)
            yield from ((each, Layout(inputs * (depth == 0), outputs, is_twin and depth < last)) for each in layer)
        for network in critic.modules():
            if isinstance(network, Hypernetwork):
                yield from self._hypernetwork(network, inputs if last == 1 else [self._units_before_last])

    def _with_actions(self, features: Axis) -> list[Axis]:
        return [features, features + self._continuous, features + self._continuous + self._choices]

    def _values(self, index: int) -> Axis:
        if kept := self._match.sensors.get(index):
            return Axis(kept.values, width_of(self._match.old.observations[kept.old]))
        return Axis.units(0, width_of(self._match.new.observations[index]))

    def _sensors(self, counts: Callable[[ObservationSpec], bool]) -> Axis:
        """Return the axis of the concatenated vectors and encoded images, for the sensors that `counts` selects."""

        def size(sensor: ObservationSpec, units: int) -> int:
            return {"vector": sensor.shape[0], "image": units, "entities": 0}[sensor.kind] * counts(sensor)

        old_sizes = [size(sensor, self._image_units.old_size) for sensor in self._match.old.observations]
        old_starts = list(itertools.accumulate(old_sizes, initial=0))
        parts = []
        starts = []
        for index, sensor in enumerate(self._match.new.observations):
            kept = self._match.sensors.get(index)
            width = size(sensor, len(self._image_units))
            if kept and width and old_sizes[kept.old]:
                parts.append(self._image_units if sensor.kind == "image" else self._values(index))
            else:
                parts.append(Axis.units(0, width))
            starts.append(old_starts[kept.old] if kept else 0)
        return Axis.joined(parts, starts, sum(old_sizes))

    def _all_choices(self) -> Axis:
        """Return the axis of all discrete choices. A new choice's logit starts just below the mean of the old ones."""
        old_branches = self._match.old.actions.branch_slices
        parts = []
        for choices in self._match.choices:
            kept = [source for source in choices if source != NEW]
            blends = {index: kept for index, source in enumerate(choices) if source == NEW}
            parts.append(Axis(choices, 0, blends) if kept else Axis.actions(choices, 0))
        starts = [0 if source == NEW else old_branches[source].start for source in self._match.branches]
        return Axis.joined(parts, starts, sum(self._match.old.actions.branches))


def _chain(
    network: nn.Module, inputs: list[Axis] | None = None, outputs: list[Axis] | None = None, is_normalized: bool = False
) -> Entries:
    """Yield the layouts of a sequence of layers. `inputs` apply to the first layer, and `outputs` to the last."""
    layers = [each for each in network.modules() if isinstance(each, nn.Linear | nn.Conv2d)]
    for layer in layers:
        layout = Layout(outputs=outputs or [], is_normalized=is_normalized) if layer is layers[-1] else Layout()
        if layer is layers[0]:
            layout = attrs.evolve(layout, inputs=inputs or [])
        yield from ((each, layout) for each in layer.parameters())
