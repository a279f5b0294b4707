"""What the inputs and outputs of each layer stand for, in the old network and in the new one."""

import itertools
import math
from collections.abc import Callable, Iterator

import attrs
from torch import Tensor, nn

from rltrain.networks.attention import ENTITY_SIZE, EntityEncoder
from rltrain.networks.body import Body, ObservationEncoder
from rltrain.networks.critics import QNetwork, ValueNetwork
from rltrain.networks.goals import GoalConditionedMLP, Hypernetwork
from rltrain.networks.group_critic import GroupCritic
from rltrain.networks.memory import GRU, LSTM
from rltrain.networks.normalizer import Normalizer
from rltrain.networks.policy import Policy, StochasticPolicy
from rltrain.networks.shared_trunk import Trunk, TwinCritic
from rltrain.specs import BehaviorSpec, ObservationSpec
from rltrain.transfer.axes import Axis
from rltrain.transfer.matching import NEW, Match, width_of
from rltrain.transfer.normalized import normalized_layers, whitening_mix


@attrs.frozen
class Layout:
    """The axes that a layer may have. The first whose sizes fit is taken, and plain hidden units if none does."""

    inputs: list[Axis] = attrs.Factory(list)
    outputs: list[Axis] = attrs.Factory(list)
    is_normalized: bool = False  # across its outputs


Entries = Iterator[tuple[Tensor, Layout]]


def entity_lists(spec: BehaviorSpec) -> list[int]:
    return [index for index, each in enumerate(spec.observations) if each.kind == "entities" and all(each.shape)]


class Layouts:
    """Knows the public networks. A head of a plugin's own is taken to lead from features to actions."""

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
        """By parameter or buffer. What a module says of its layers outranks what the modules around it guess."""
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
        """The vectors and encoded images that count, side by side."""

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
        """A new choice starts as the mean of its branch's others, so it is tried but is never the likeliest."""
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
    """For layers that feed one another: only the first has `inputs`, and only the last `outputs`."""
    layers = [each for each in network.modules() if isinstance(each, nn.Linear | nn.Conv2d)]
    for layer in layers:
        layout = Layout(outputs=outputs or [], is_normalized=is_normalized) if layer is layers[-1] else Layout()
        if layer is layers[0]:
            layout = attrs.evolve(layout, inputs=inputs or [])
        yield from ((each, layout) for each in layer.parameters())
