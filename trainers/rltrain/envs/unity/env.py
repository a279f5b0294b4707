"""A Unity build, or the Editor, as an `Env`: the handshake, the steps, and what to say when it fails."""

import functools
import logging
import queue
import time
from collections.abc import Mapping
from typing import Any

from google.protobuf.message import DecodeError
from mlagents_envs.communicator_objects.capabilities_pb2 import UnityRLCapabilitiesProto
from mlagents_envs.communicator_objects.command_pb2 import RESET, STEP
from mlagents_envs.communicator_objects.unity_message_pb2 import UnityMessageProto

from rltrain.config.parameters import Distribution
from rltrain.envs.base import ActionsByBehavior, EnvContext, Rejoined, RemoteEnv, Stopped, Tick
from rltrain.envs.unity.channels import Channels
from rltrain.envs.unity.decoding import version_numbers
from rltrain.envs.unity.exchange import Exchange
from rltrain.envs.unity.player import Player, find_build
from rltrain.envs.unity.server import Server
from rltrain.errors import EnvError, RltrainError, UserError

log = logging.getLogger(__name__)

API_VERSION = "1.5.0"
TRAINER_VERSION = "1.1.0"  # the ML-Agents release whose behavior this side follows
MAX_STEP_BYTES = 1 << 29
FIRST_ATTACH_PORT = 5005
CAPABILITIES = {field.name: field.name != "trainingAnalytics" for field in UnityRLCapabilitiesProto.DESCRIPTOR.fields}


class UnityEnv(RemoteEnv):
    """With no `build`, it waits for the Editor or, under `attach`, for a player that the user starts."""

    closes_slowly = True

    def __init__(self, build: str | None, context: EnvContext) -> None:
        super().__init__(build, context)
        settings = context.settings
        self._is_editor = not (build or settings.attach)
        if self._is_editor and (settings.num_envs > 1 or context.index):
            raise UserError("The Editor is one environment. For more than one, give --env a build's path.")
        self.restartable = not self._is_editor
        self._name = "The Editor" if self._is_editor else f"Player {context.index}"
        executable = find_build(build) if build and not settings.attach else None
        base_port = settings.base_port or (FIRST_ATTACH_PORT if settings.attach else None)
        port = settings.editor_port if self._is_editor else base_port and base_port + context.index

        self._channels = Channels(context)
        self._exchange: Exchange | None = None  # from the handshake on
        self._hello: Any = None  # of a player that has rejoined, until it is answered
        self._has_stepped = self._has_failed = False
        self._server = Server(settings.bind_address, port, context.wake.set)
        try:  # Unity dials once and never again, so the server comes first
            self._player = Player(executable, self._server.port, context) if executable else None
        except BaseException:
            self._server.stop()
            raise
        if self._is_editor:
            log.info("Listening on port %d. Press Play in the Unity Editor.", port)
        elif settings.attach:
            log.info("Waiting for a player started with --mlagents-port %d.", port)

    def set_parameters(self, parameters: Mapping[str, Distribution]) -> None:
        self._channels.set_parameters(parameters)

    def reset(self) -> Tick:
        if self._exchange is None:
            self._shake_hands()
        self._reply(self._command(RESET))
        return self.receive()

    def send(self, actions: ActionsByBehavior) -> None:
        assert self._exchange
        message = self._command(STEP)
        self._exchange.write(actions, message.unity_input.rl_input)
        self._reply(message)

    def is_ready(self) -> bool:
        return not self._server.requests.empty() or self._problem() is not None

    def receive(self) -> Tick:
        assert self._exchange
        output = self._next_request().unity_output
        self._has_stepped = True
        side_channel = output.rl_output.side_channel
        return Tick(self._exchange.read(output), self._channels.incoming(side_channel) if side_channel else [])

    def close(self) -> None:
        self._server.say_goodbye()
        if self._player:
            self._player.end(politely=self._has_stepped and not self._has_failed)
        self._server.stop()

    def _welcome(self, hello: Any, context: EnvContext) -> "UnityEnv":
        """Starts over with a new player, which has none of the settings that the last one got."""
        self.context = context
        self.specs = {}
        self._channels = Channels(context)
        self._exchange = None
        self._hello = hello
        self._has_stepped = False
        self._server.dismiss_previous_caller()
        return self

    def _shake_hands(self) -> None:
        self._start_clock()
        hello = self._hello or self._next_request().unity_output.rl_initialization_output
        self._hello = None
        if version_numbers(hello.communication_version)[:1] != (1,):
            raise UserError(
                f"{self._name} speaks version '{hello.communication_version}' of the protocol, and rltrain "
                f"speaks {API_VERSION}. Use version 2.0 or later of the ML-Agents package in Unity."
            )
        settings = self.context.settings
        self._exchange = Exchange(self.specs, hello.package_version, settings.float_image_order)
        answer = {
            "seed": self.context.seed,
            "communication_version": API_VERSION,
            "package_version": TRAINER_VERSION,
            "capabilities": CAPABILITIES,
            "num_areas": settings.num_areas,
        }
        self._reply(UnityMessageProto(header={"status": 200}, unity_input={"rl_initialization_input": answer}))
        self._next_request()  # an empty one, to be answered with the first command
        log.info("%s connected, with ML-Agents package %s.", self._name, hello.package_version)

    def _command(self, command: int) -> Any:
        message = UnityMessageProto()
        message.header.status = 200
        rl_input = message.unity_input.rl_input
        rl_input.SetInParent()  # Unity loses track of its agents if this is absent, even when empty
        rl_input.command = command
        rl_input.side_channel = self._channels.outgoing()
        return message

    def _reply(self, message: Any) -> None:
        self._server.reply(message.SerializeToString())
        self._start_clock()

    def _start_clock(self) -> None:
        self._deadline = time.monotonic() + self.context.settings.timeout_wait

    def _next_request(self) -> Any:
        while True:
            try:
                data = self._server.requests.get(timeout=0.1)
                break
            except queue.Empty:
                if self.context.stop.is_set():
                    raise Stopped from None
                if problem := self._problem():
                    raise self._failure(problem) from None
        if len(data) > MAX_STEP_BYTES:
            raise RltrainError(
                f"{self._name} sent a step of {len(data) >> 20} MiB, and the limit is {MAX_STEP_BYTES >> 20} MiB. "
                "Use PNG compression, smaller sensors, or fewer agents in each player."
            )
        try:
            message = UnityMessageProto.FromString(data)
        except DecodeError:
            raise self._failure("sent a message that is not ML-Agents'.") from None
        if message.header.status == 200:
            hello = message.unity_output.rl_initialization_output
            if self._exchange and hello.communication_version and not message.unity_output.HasField("rl_output"):
                raise Rejoined(f"{self._name} has connected anew.", functools.partial(self._welcome, hello))
            return message
        self._server.say_goodbye()
        if self._is_editor:
            log.info("The Editor left Play mode.")
            raise Stopped
        raise self._failure("quit. Its window was closed, or the game called Application.Quit.")

    def _problem(self) -> str | None:
        if self._player and (code := self._player.exit_code) is not None:
            if self._exchange is None:
                return (
                    f"died with exit code {code} before it connected. On a machine without a display, "
                    "pass --no-graphics; and keep the build's data folder beside it."
                )
            return f"died with exit code {code}. It crashed, or the system ran out of memory."
        if time.monotonic() < self._deadline:
            return None
        waited = f"in {self.context.settings.timeout_wait:g} s (--timeout-wait)"
        if self._exchange is None:
            cure = "Press Play once rltrain is listening. " if self._is_editor else ""
            return (
                f"did not connect to port {self._server.port} {waited}. {cure}The scene needs an Agent, "
                "and a build must not be a web or mobile one."
            )
        if not self._has_stepped:
            return (
                f"connected, but no agent asked for a decision {waited}. An agent needs a Decision "
                "Requester or a call to RequestDecision, and its Behavior Type must be Default."
            )
        return f"stopped answering: nothing came {waited}. It hangs, is paused, or has no deciding agent left."

    def _failure(self, problem: str) -> EnvError:
        self._has_failed = True
        return EnvError(f"{self._name} {problem}{self._player.log_tail() if self._player else ''}")
