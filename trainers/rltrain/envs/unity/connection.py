"""The trainer's side of the protocol: the handshake, resets and steps."""

import functools
import logging
import queue
import time
from abc import abstractmethod
from collections.abc import Mapping
from typing import Any

from google.protobuf.message import DecodeError
from mlagents_envs.communicator_objects.capabilities_pb2 import UnityRLCapabilitiesProto
from mlagents_envs.communicator_objects.command_pb2 import RESET, STEP
from mlagents_envs.communicator_objects.unity_message_pb2 import UnityMessageProto

from rltrain.config.parameters import Distribution
from rltrain.envs.base import ActionsByBehavior, Env, EnvContext, Rejoined, RemoteEnv, Stopped, Tick
from rltrain.envs.unity.channels import Channels
from rltrain.envs.unity.decoding import version_numbers
from rltrain.envs.unity.exchange import Exchange
from rltrain.envs.unity.server import GOODBYE, Server
from rltrain.errors import EnvError, RltrainError, UserError

log = logging.getLogger(__name__)

API_VERSION = "1.5.0"
TRAINER_VERSION = "1.1.0"  # the ML-Agents release whose behavior this side follows
MAX_STEP_BYTES = 1 << 29
POLL_SECONDS = 0.1
CAPABILITIES = {field.name: field.name != "trainingAnalytics" for field in UnityRLCapabilitiesProto.DESCRIPTOR.fields}
DECISION_CURE = (
    "An agent needs a Decision Requester or a call to RequestDecision, and its Behavior Type must be Default."
)


class Connection(RemoteEnv):
    """Serves one game at a time. A subclass says what its silence and its goodbye mean."""

    closes_slowly = True
    _rejoined = Rejoined  # raised when another game takes its place

    def __init__(self, name: str, port: int | None, context: EnvContext) -> None:
        super().__init__(None, context)
        self._name = name
        self._start_over(context, hello=None)
        self._server = Server(context.settings.bind_address, port, context.wake.set)

    def set_parameters(self, parameters: Mapping[str, Distribution]) -> None:
        self._channels.set_parameters(parameters)

    def reset(self) -> Tick:
        self._start_clock()
        self._owes_reset = True
        if self._awaits_actions:
            self._send_reset()
        return self.receive()

    def send(self, actions: ActionsByBehavior) -> None:
        if self._exchange and self._awaits_actions:
            message = self._command(STEP)
            self._exchange.write(actions, message.unity_input.rl_input)
            self._reply(message)

    def is_ready(self) -> bool:
        return not self._server.requests.empty()

    def receive(self) -> Tick:
        tick = None
        while tick is None:
            message = self._next_message()
            tick = self._on_silence() if message is None else self._on_message(message)
        return tick

    def close(self) -> None:
        self._server.stop()

    @abstractmethod
    def _on_silence(self) -> Tick | None:
        """Called each `POLL_SECONDS` while nothing comes. None goes on waiting."""

    @abstractmethod
    def _on_goodbye(self) -> Tick:
        """The game has quit in good order."""

    def _start_over(self, context: EnvContext, hello: Any) -> None:
        """A new game has none of the settings that the last one got."""
        self.context = context
        self.specs = {}
        self._channels = Channels(context)
        self._hello = hello  # until it is answered
        self._exchange: Exchange | None = None  # from the handshake on
        self._is_playing = False  # from the handshake to the goodbye
        self._has_stepped = False
        self._awaits_actions = False
        self._owes_reset = True
        self._start_clock()

    def _welcome(self, hello: Any, context: EnvContext) -> Env:
        if self._is_playing:
            self._server.dismiss_previous_caller()
        self._start_over(context, hello)
        return self

    def _next_message(self) -> Any:
        """None after `POLL_SECONDS`."""
        if self._hello is not None:
            return self._hello
        try:
            data = self._server.requests.get(timeout=POLL_SECONDS)
        except queue.Empty:
            if self.context.stop.is_set():
                raise Stopped from None
            return None
        self.game_seconds = self._server.game_seconds
        if len(data) > MAX_STEP_BYTES:
            raise RltrainError(
                f"{self._name} sent a step of {len(data) >> 20} MiB, and the limit is {MAX_STEP_BYTES >> 20} MiB. "
                "Use PNG compression, smaller sensors, or fewer agents in each player."
            )
        try:
            return UnityMessageProto.FromString(data)
        except DecodeError:
            raise self._failure("sent a message that is not ML-Agents'.") from None

    def _on_message(self, message: Any) -> Tick | None:
        output = message.unity_output
        if output.HasField("rl_initialization_output") and not output.HasField("rl_output"):
            self._shake_hands(message)
        elif not self._is_playing:
            log.info("%s was still playing for an earlier run, and is told to quit. Start it again.", self._name)
            self._send_away()
        elif message.header.status != 200:
            self._send_away()
            return self._on_goodbye()
        elif not output.HasField("rl_output"):  # the handshake's second call, which takes the first command
            self._send_reset()
        else:
            return self._on_step(output)
        return None

    def _shake_hands(self, message: Any) -> None:
        if self._exchange:
            raise self._rejoined(f"{self._name} has connected anew.", functools.partial(self._welcome, message))
        self._hello = None
        hello = message.unity_output.rl_initialization_output
        if version_numbers(hello.communication_version)[:1] != (1,):
            raise UserError(
                f"{self._name} speaks version '{hello.communication_version}' of the protocol, and rltrain "
                f"speaks {API_VERSION}. Use version 2.0 or later of the ML-Agents package in Unity."
            )
        settings = self.context.settings
        self._exchange = Exchange(self.specs, hello.package_version, settings.float_image_order)
        self._is_playing = True
        answer = {
            "seed": self.context.seed,
            "communication_version": API_VERSION,
            "package_version": TRAINER_VERSION,
            "capabilities": CAPABILITIES,
            "num_areas": settings.num_areas,
        }
        self._reply(UnityMessageProto(header={"status": 200}, unity_input={"rl_initialization_input": answer}))
        log.info("%s connected, with ML-Agents package %s.", self._name, hello.package_version)

    def _on_step(self, output: Any) -> Tick | None:
        tick = self._read(output)  # even one that a reset voids, as it may describe a behavior
        self._has_stepped = True
        if self._owes_reset:
            self._send_reset()
            return None
        self._awaits_actions = True
        return tick

    def _read(self, output: Any) -> Tick:
        assert self._exchange
        side_channel = output.rl_output.side_channel
        return Tick(self._exchange.read(output), self._channels.incoming(side_channel) if side_channel else [])

    def _send_reset(self) -> None:
        self._owes_reset = False
        self._reply(self._command(RESET))

    def _send_away(self) -> None:
        """Answers the pending call so that a build quits, and the Editor leaves Play mode."""
        self._is_playing = False
        self._server.reply(GOODBYE)

    def _command(self, command: int) -> Any:
        message = UnityMessageProto()
        message.header.status = 200
        rl_input = message.unity_input.rl_input
        rl_input.SetInParent()  # Unity loses track of its agents if this is absent, even when empty
        rl_input.command = command
        rl_input.side_channel = self._channels.outgoing()
        return message

    def _reply(self, message: Any) -> None:
        self._awaits_actions = False
        self._server.reply(message.SerializeToString())
        self._start_clock()

    def _start_clock(self) -> None:
        self._silent_since = time.monotonic()

    @property
    def _silent_seconds(self) -> float:
        return time.monotonic() - self._silent_since

    @property
    def _is_late(self) -> bool:
        return self._silent_seconds >= self.context.settings.timeout_wait

    @property
    def _in_time(self) -> str:
        """For messages."""
        return f"in {self.context.settings.timeout_wait:g} s (--timeout-wait)"

    def _failure(self, problem: str) -> EnvError:
        return EnvError(f"{self._name} {problem}")
