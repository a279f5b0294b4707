"""The ML-Agents protocol: the handshake, resets, steps and actions."""

import functools
import logging
import queue
import time
from abc import abstractmethod
from collections import defaultdict
from collections.abc import Mapping
from typing import Any

import attrs
import numpy as np
from google.protobuf.message import DecodeError
from mlagents_envs.communicator_objects.capabilities_pb2 import UnityRLCapabilitiesProto
from mlagents_envs.communicator_objects.command_pb2 import RESET, STEP
from mlagents_envs.communicator_objects.unity_message_pb2 import UnityMessageProto

from rltrain.config.parameters import Distribution
from rltrain.envs.base import ActionsByBehavior, Env, EnvContext, Rejoined, RemoteEnv, Stopped, Tick, take_actions
from rltrain.envs.unity.channels import Channels
from rltrain.envs.unity.decoding import Decoder, split_name, version_numbers
from rltrain.envs.unity.grpc_server import GOODBYE, Server
from rltrain.errors import EnvError, RltrainError, UserError
from rltrain.specs import BehaviorSpec, Steps

log = logging.getLogger(__name__)

API_VERSION = "1.5.0"
TRAINER_VERSION = "1.1.0"  # the ML-Agents release that rltrain reports to Unity, and behaves like
MAX_STEP_BYTES = 1 << 29
POLL_SECONDS = 0.1
CAPABILITIES = {field.name: field.name != "trainingAnalytics" for field in UnityRLCapabilitiesProto.DESCRIPTOR.fields}
DECISION_ADVICE = (
    "An agent needs a Decision Requester or a call to RequestDecision, and its Behavior Type must be Default."
)


@attrs.frozen(eq=False)
class _Waiting:
    """One team's agents that wait for an action. `wire_name` is Unity's name for the team: `Name?team=N`."""

    wire_name: str
    behavior: str
    mask: np.ndarray  # [n, sum(branches)]
    live: np.ndarray | None  # [n] bool, false where the agent's episode ended after it asked for an action


class Exchange:
    """Decodes Unity's agent records in `read`, and encodes the actions in `write`, in the order that Unity expects."""

    def __init__(self, specs: dict[str, BehaviorSpec], package_version: str, image_order: str) -> None:
        self._specs = specs
        self._package_version = package_version
        self._image_order = image_order
        self._brains: dict[str, Any] = {}
        self._decoders: dict[str, tuple[str, int, Decoder]] = {}
        self._waiting: list[_Waiting] = []

    def read(self, output: Any) -> dict[str, Steps]:
        for brain in output.rl_initialization_output.brain_parameters:
            self._brains[brain.brain_name] = brain
        parts: dict[str, list[Steps]] = defaultdict(list)
        self._waiting = []
        by_name = output.rl_output.agentInfos
        for wire_name in sorted(by_name):  # sorted, as a protobuf map's order differs from run to run
            if not (records := list(by_name[wire_name].value)):
                continue
            try:
                behavior, team, decoder = self._decoders.get(wire_name) or self._add_decoder(wire_name, records[0])
                steps = decoder.steps(records, team)
            except EnvError as error:
                raise EnvError(f"Behavior '{wire_name}' cannot be read: {error}.") from error
            mask = steps.mask
            live = None
            if steps.endings:
                mask = mask[steps.status == 0]
                steps, live = _endings_first(steps)
            if len(mask):
                self._waiting.append(_Waiting(wire_name, behavior, mask, live))
            parts[behavior].append(steps)
        return {behavior: Steps.join(teams) for behavior, teams in parts.items()}

    def write(self, actions: ActionsByBehavior, rl_input: Any) -> None:
        taken: dict[str, int] = defaultdict(int)
        for waiting in self._waiting:
            spec = self._specs[waiting.behavior].actions
            chosen, taken[waiting.behavior] = take_actions(
                actions.get(waiting.behavior), taken[waiting.behavior], spec, waiting.mask, waiting.live
            )
            add = rl_input.agent_actions[waiting.wire_name].value.add
            for continuous, discrete in zip(chosen.continuous.tolist(), chosen.discrete.tolist(), strict=True):
                add(continuous_actions=continuous, discrete_actions=discrete)

    def _add_decoder(self, wire_name: str, first_record: Any) -> tuple[str, int, Decoder]:
        if wire_name not in self._brains:
            raise EnvError("its records came without its brain parameters")
        behavior, team = split_name(wire_name)
        decoder = Decoder(self._brains[wire_name], first_record, self._package_version, self._image_order)
        known = self._specs.setdefault(behavior, decoder.spec)
        if not known.can_share_arrays_with(decoder.spec):
            table = known.beside(decoder.spec, ("other teams", f"team {team}"))
            raise UserError(
                f"The teams of '{behavior}' differ in sensors, compression or actions. "
                f"Give each its own behavior name.\n{table}"
            )
        self._decoders[wire_name] = behavior, team, decoder
        return self._decoders[wire_name]


def _endings_first(steps: Steps) -> tuple[Steps, np.ndarray | None]:
    """Sort the rows so that episode endings come first. Also returns a mask of the valid decisions, or None for all.

    Game code can end an episode after its agent has asked for a decision. That decision is dropped, and its reward is
    added to the ending.
    """
    decisions: dict[int, int] = {}
    endings: dict[int, int] = {}
    for row, (agent, status) in enumerate(zip(steps.agent.tolist(), steps.status.tolist(), strict=True)):
        if not status:
            decisions[agent] = row
            continue
        if (void := decisions.pop(agent, None)) is not None:
            steps.reward[row] += steps.reward[void]
            steps.group_reward[row] += steps.group_reward[void]
        endings.setdefault(agent, row)  # ignore a second ending, whose episode had no action
    deciding = sorted(decisions.values())
    asked = np.flatnonzero(steps.status == 0)
    live = None if len(deciding) == len(asked) else np.isin(asked, deciding)
    return steps[np.array([*endings.values(), *deciding])], live


class Connection(RemoteEnv):
    """Talks to one Unity game at a time. Subclasses decide what to do when the game stops answering or quits."""

    closes_slowly = True
    _rejoining_counts_as_restart = True

    def __init__(self, name: str, port: int | None, context: EnvContext) -> None:
        super().__init__(None, context)
        self._name = name
        self._start_over(context, hello=None)
        self._server = Server(context.settings.bind_address, port, context.wake.set)

    def set_parameters(self, parameters: Mapping[str, Distribution]) -> None:
        self._channels.set_parameters(parameters)

    def reset(self) -> Tick:
        self._start_clock()
        self._needs_reset = True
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
        """Called every `POLL_SECONDS` while no message comes. Return None to go on waiting."""

    @abstractmethod
    def _on_goodbye(self) -> Tick:
        """Called when the game quits normally."""

    def _start_over(self, context: EnvContext, hello: Any) -> None:
        """Reset the connection's state for a new game, which needs all settings sent again."""
        self.context = context
        self.specs = {}
        self._channels = Channels(context)
        self._hello = hello  # the handshake message, until it is answered
        self._exchange: Exchange | None = None  # None until the handshake
        self._is_playing = False  # true from the handshake until the game quits
        self._has_stepped = False
        self._awaits_actions = False
        self._needs_reset = True
        self._start_clock()

    def _accept(self, hello: Any, context: EnvContext) -> Env:
        if self._is_playing:
            self._server.dismiss_previous_caller()
        self._start_over(context, hello)
        return self

    def _next_message(self) -> Any:
        """Return the next message, or None after `POLL_SECONDS`."""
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
            self._tell_to_quit()
        elif message.header.status != 200:
            self._tell_to_quit()
            return self._on_goodbye()
        elif not output.HasField("rl_output"):
            # After the handshake, Unity sends one message without observations, to ask for its first command.
            self._send_reset()
        else:
            return self._on_step(output)
        return None

    def _shake_hands(self, message: Any) -> None:
        if self._exchange:
            accept = functools.partial(self._accept, message)
            raise Rejoined(f"{self._name} has connected again.", accept, self._rejoining_counts_as_restart)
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
        # Decode the step even if it will be discarded for a reset. Unity describes each new behavior only once.
        tick = self._read(output)
        self._has_stepped = True
        if self._needs_reset:
            self._send_reset()
            return None
        self._awaits_actions = True
        return tick

    def _read(self, output: Any) -> Tick:
        assert self._exchange
        side_channel = output.rl_output.side_channel
        return Tick(self._exchange.read(output), self._channels.incoming(side_channel) if side_channel else [])

    def _send_reset(self) -> None:
        self._needs_reset = False
        self._reply(self._command(RESET))

    def _tell_to_quit(self) -> None:
        """Answer the pending call so that a build quits, or the Editor leaves Play mode."""
        self._is_playing = False
        self._server.reply(GOODBYE)

    def _command(self, command: int) -> Any:
        message = UnityMessageProto()
        message.header.status = 200
        rl_input = message.unity_input.rl_input
        # Unity loses track of its agents if `rl_input` is absent, so send it even when it is empty.
        rl_input.SetInParent()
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
        """The timeout, worded for messages."""
        return f"in {self.context.settings.timeout_wait:g} s (--timeout-wait)"

    def _failure(self, problem: str) -> EnvError:
        return EnvError(f"{self._name} {problem}")
