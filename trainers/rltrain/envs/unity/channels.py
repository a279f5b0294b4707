"""The side channels of one player: engine settings, parameters, stats and the user's own."""

import importlib
import struct
from collections.abc import Mapping
from typing import Any

import attrs
from mlagents_envs.exception import UnityException
from mlagents_envs.side_channel.engine_configuration_channel import EngineConfigurationChannel
from mlagents_envs.side_channel.environment_parameters_channel import EnvironmentParametersChannel
from mlagents_envs.side_channel.side_channel_manager import SideChannelManager
from mlagents_envs.side_channel.stats_side_channel import StatsSideChannel

from rltrain.config.parameters import Constant, Distribution, Gaussian, Uniform
from rltrain.envs.base import Aggregation, EnvContext
from rltrain.errors import EnvError, UserError

_AGGREGATIONS: tuple[Aggregation, ...] = ("mean", "latest", "sum", "histogram")


class Channels:
    """Packs the side-channel messages for each reply, and unpacks those that come with each step."""

    def __init__(self, context: EnvContext) -> None:
        self._seed = context.seed
        self._sent: Mapping[str, Distribution] = {}
        self._parameters = EnvironmentParametersChannel()
        self._stats = StatsSideChannel()
        engine = EngineConfigurationChannel()
        settings = attrs.asdict(context.engine, filter=lambda field, _: not field.name.startswith("no_"))
        engine.set_configuration_parameters(**settings)
        own = [*map(_construct, context.settings.side_channels), *context.side_channels(context.index)]
        try:
            self._manager = SideChannelManager([engine, self._parameters, self._stats, *own])
        except UnityException as error:
            raise UserError(f"{error} Engine settings, parameters and stats are built in.") from error

    def set_parameters(self, parameters: Mapping[str, Distribution]) -> None:
        for number, (name, value) in enumerate(parameters.items()):
            if self._sent.get(name) == value:  # sending a sampler again would restart its random stream
                continue
            if not name.isascii():
                raise UserError(f"Unity reads only ASCII parameter names. Rename '{name}'.")
            seed = (value.seed if value.seed >= 0 else self._seed + 1009 * number) % 2**31
            if isinstance(value, Constant):
                self._parameters.set_float_parameter(name, value.value)
            elif isinstance(value, Uniform):
                self._parameters.set_uniform_sampler_parameters(name, value.min_value, value.max_value, seed)
            elif isinstance(value, Gaussian):
                self._parameters.set_gaussian_sampler_parameters(name, value.mean, value.st_dev, seed)
            else:
                self._parameters.set_multirangeuniform_sampler_parameters(name, value.intervals, seed)
        self._sent = parameters

    def outgoing(self) -> bytes:
        return bytes(self._manager.generate_side_channel_messages())

    def incoming(self, data: bytes) -> list[tuple[str, float, Aggregation]]:
        """Deliver the messages to their channels, and return the stats among them."""
        offset = 0
        # Check each message's length first, as `SideChannelManager` would loop forever on a negative one.
        while offset + 20 <= len(data):
            (length,) = struct.unpack_from("<i", data, offset + 16)
            if length < 0:
                raise EnvError("A side-channel message has a negative length. Check the code that sends it.")
            offset += 20 + length
        try:
            self._manager.process_side_channel_message(data)
        except (UnityException, struct.error, ValueError) as error:
            raise EnvError(f"A side-channel message cannot be read: {error}") from error
        return [
            (key, value, _AGGREGATIONS[method.value])
            for key, values in self._stats.get_and_reset_stats().items()
            for value, method in values
        ]


def _construct(reference: str) -> Any:
    module, _, name = reference.partition(":")
    try:
        return getattr(importlib.import_module(module), name)()
    except (ImportError, AttributeError, TypeError, ValueError) as error:
        raise UserError(
            f"env_settings.side_channels: cannot make '{reference}': {error}. "
            "Name an importable class that takes no arguments, as module:Class."
        ) from error
