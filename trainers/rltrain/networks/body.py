"""The networks that turn observations into features, for policies, critics and reward signals."""

import itertools
import math
from collections.abc import Sequence

from torch import Tensor, nn

from rltrain import registry
from rltrain.config.settings import NetworkSettings
from rltrain.errors import UserError
from rltrain.experience.batch import Batch
from rltrain.networks.attention import ENTITY_SIZE, EntityEncoder
from rltrain.networks.layers import MLP, GoalConditionedMLP, side_by_side
from rltrain.networks.memory import recurrent_layer
from rltrain.networks.normalizer import Normalizer
from rltrain.networks.sensors import SensorReader, as_read, key_of, settings_of_each
from rltrain.networks.vision import encoded_images
from rltrain.specs import BehaviorSpec


class ObservationEncoder(nn.Module):
    """Joins all sensors into one vector of `size`: vectors as they are, images encoded, and entities pooled.

    Its `spec` has the sensors after `network_settings.sensors` has been applied.
    """

    def __init__(self, spec: BehaviorSpec, settings: NetworkSettings, normalizer: Normalizer | None) -> None:
        super().__init__()
        self.normalizer = normalizer or SensorReader(spec, settings)
        self.spec = as_read(spec, settings)
        sensors = {index: each for index, each in enumerate(self.spec.observations) if math.prod(each.shape)}
        if not sensors and settings.sensors:
            raise UserError("network_settings.sensors leaves out every sensor. Keep one.")
        if not sensors:
            raise UserError("The agent observes nothing. Give it a sensor, or a vector observation size above 0.")
        self.encoder_names = [each.encoder or settings.vis_encode_type for each in settings_of_each(spec, settings)]
        images = [index for index, each in sensors.items() if each.kind == "image"]
        self.images = nn.ModuleDict({str(index): self._image_encoder(index, settings.hidden_units) for index in images})
        sizes = {
            index: settings.hidden_units if each.kind == "image" else each.shape[0]
            for index, each in sensors.items()
            if each.kind != "entities"
        }
        self._plain = list(sizes)
        self._goals = [index for index in sizes if sensors[index].is_goal]
        self._lists = [index for index in sensors if index not in sizes]
        shapes = [sensors[index].shape for index in self._lists]
        self.entities = EntityEncoder(shapes, sum(sizes.values())) if shapes else None
        self.size = sum(sizes.values()) + (ENTITY_SIZE if shapes else 0)
        self.goal_size = sum(sizes[index] for index in self._goals)
        ends = dict(zip(sizes, itertools.accumulate(sizes.values()), strict=True))
        self._goal_columns = [slice(ends[index] - sizes[index], ends[index]) for index in self._goals]

    def forward(self, observations: Sequence[Tensor]) -> tuple[Tensor, Tensor | None]:
        """Returns [n, size] features, and the [n, goal_size] part of them that is the goal."""
        encoded = self.normalizer(observations)
        for index, encoder in self.images.items():
            encoded[int(index)] = encoded_images(encoder, encoded[int(index)])
        parts = [encoded[index] for index in self._plain]
        if self._lists:
            assert self.entities is not None
            own = side_by_side(parts) if parts else None
            parts.append(self.entities([encoded[index] for index in self._lists], own))
        goal = side_by_side([encoded[index] for index in self._goals]) if self._goals else None
        return side_by_side(parts), goal

    def goal_in(self, features: Tensor) -> Tensor:
        """Returns the [n, goal_size] goal columns of the features."""
        return side_by_side([features[:, columns] for columns in self._goal_columns])

    def _image_encoder(self, index: int, size: int) -> nn.Module:
        try:
            return registry.load("encoders", self.encoder_names[index])(self.spec.observations[index].shape, size)
        except UserError as error:
            key = key_of(self.spec, index)
            raise UserError(
                f"Sensor '{key}': {error} Under network_settings, `sensors: {{{key}: {{encoder: NAME}}}}` chooses "
                "for it alone, and `kind: vector` there reads it as plain numbers."
            ) from error


class Body(nn.Module):
    """An observation encoder, hidden layers and memory, as `network_settings` describe them.

    `extra_inputs` more numbers, such as an action, can be passed in beside the observations.
    Its features are `size` wide.
    """

    def __init__(
        self,
        spec: BehaviorSpec,
        settings: NetworkSettings,
        normalizer: Normalizer | None = None,
        extra_inputs: int = 0,
    ) -> None:
        super().__init__()
        self.senses = ObservationEncoder(spec, settings, normalizer)
        inputs = self.senses.size + extra_inputs
        width = settings.widths[-1]
        self._conditioned = self.senses.goal_size > 0 and settings.goal_conditioning_type == "hyper"
        self.hidden = (
            GoalConditionedMLP(inputs, self.senses.goal_size, settings.widths, settings.activation)
            if self._conditioned
            else MLP(inputs, settings.widths, activation=settings.activation)
        )
        self.recurrent = recurrent_layer(width, settings.memory)
        self.memory_size = settings.memory.memory_size if settings.memory else 0
        self.size = self.recurrent.output_size if self.recurrent else width

    @property
    def normalizer(self) -> Normalizer:
        return self.senses.normalizer

    def forward(self, batch: Batch, memory_column: str = "memory") -> Tensor:
        """Returns the [n, size] features of a batch."""
        if not self.memory_size:
            return self.encode(batch.observations)
        # A recurrent network must read a sequence from its start. `batch.bootstrap` has rows from the middle of
        # sequences, so it carries the whole sequences as "history".
        source = batch.related.get("history", batch)
        features, _ = self.step(source.observations, source[memory_column][:, None], source.length)
        if source is batch:
            return features
        sequences = features.view(-1, source.length, self.size)
        places = batch["place_in_history"].view(len(sequences), -1, 1).expand(-1, -1, self.size)
        return sequences.gather(1, places).flatten(0, 1)

    def encode(self, observations: Sequence[Tensor], extra: Tensor | None = None) -> Tensor:
        """Runs the encoder and the hidden layers, but not the recurrent layer."""
        features, goal = self.senses(observations)
        if extra is not None:
            features = side_by_side([features, extra])
        return self.hidden(features, goal) if self._conditioned else self.hidden(features)

    def step(
        self, observations: Sequence[Tensor], memory: Tensor | None, length: int = 1
    ) -> tuple[Tensor, Tensor | None]:
        """Returns [n, size] features, and the new memory. Memory is [sequences, 1, memory size]."""
        features = self.encode(observations)
        return (features, None) if self.recurrent is None else self.recurrent(features, memory, length)
