"""The handshake and the stepping loop, as Unity's `Academy` and `RpcCommunicator` run them."""

import contextlib
import itertools
import random
from argparse import Namespace
from collections.abc import Callable
from typing import Any

import grpc
from mlagents_envs.communicator_objects.unity_message_pb2 import UnityMessageProto

from rltrain_mocks.player import sensors
from rltrain_mocks.player.channels import Channels
from rltrain_mocks.player.frames import Frames
from rltrain_mocks.player.game import Agent, Scene

METHOD = "/communicator_objects.UnityToExternalProto/Exchange"
RESET = 1
QUIT = 2
CAPABILITIES = ["baseRLCapabilities", "concatenatedPngObservations", "compressedChannelMapping", "hybridActions"]
CAPABILITIES += ["variableLengthObservation", "multiAgentGroups"]
CHANNEL_OPTIONS = [("grpc.enable_http_proxy", 0), ("grpc.use_local_subchannel_pool", 1)]


class Quit(Exception):
    """The trainer has said goodbye, or is gone."""


class Violation(Exception):
    """A reply that would make Unity throw or misbehave. Unity lets some of these pass; this does not."""


class Academy:
    """Gathers the agents' records in each step, and hands out the trainer's actions."""

    def __init__(self, options: Namespace, log: Callable[[str], None]) -> None:
        self.options = options
        self.log = log
        self.channels = Channels(log)
        self.rng = random.Random()
        self.agents: list[Agent] = []
        self.steps = self.decisions = 0
        self._frames = Frames(options.frame_ms, options.ticks_per_frame, log, options.uneven_frames)
        self._ids = itertools.count()
        self._registered: set[str] = set()
        self._described: set[str] = set()
        self._message = UnityMessageProto()
        self._waiting: dict[str, list[tuple[Agent, list[bool]]]] = {}
        self._void: set[int] = set()  # agents that ended after asking
        self._has_records = False
        self._channel = grpc.insecure_channel(f"{options.host}:{options.mlagents_port}", CHANNEL_OPTIONS)
        self._call = self._channel.unary_unary(
            METHOD, UnityMessageProto.SerializeToString, UnityMessageProto.FromString
        )

    def connect(self) -> bool:
        """Dials once. If that fails, Unity plays on without a trainer."""
        hello = {
            "name": "AcademySingleton",
            "communication_version": self.options.api_version,
            "package_version": self.options.package_version,
            "capabilities": dict.fromkeys(CAPABILITIES, True),
        }
        try:
            first = self._call(
                UnityMessageProto(header={"status": 200}, unity_output={"rl_initialization_output": hello})
            )
            second = self._call(UnityMessageProto(header={"status": 200}))
        except grpc.RpcError:
            return False
        answer = first.unity_input.rl_initialization_input
        is_version = all(part.isdigit() for part in answer.communication_version.split("."))
        if not (is_version and answer.HasField("capabilities") and second.unity_input.HasField("rl_input")):
            return False
        self.log(f"connected: seed {answer.seed}, areas {answer.num_areas}")
        self.rng.seed(answer.seed)
        self.channels.deliver(second.unity_input.rl_input.side_channel)
        return True

    def say_goodbye(self) -> None:
        with contextlib.suppress(grpc.RpcError):
            self._call(UnityMessageProto(header={"status": 400}))
        self.hang_up()

    def hang_up(self) -> None:
        self._channel.close()

    def add(self, agent: Agent) -> None:
        agent.id = next(self._ids)
        agent.has_reported_done = False
        self.agents.append(agent)
        self._registered.add(_name(agent))

    def report_done(self, agent: Agent, timed_out: bool) -> None:
        if not agent.has_reported_done:  # a second ending with no decision between sends nothing
            record = self._record(agent)
            record.done = True
            record.max_step_reached = timed_out
            agent.has_reported_done = True
            self._void.add(id(agent))

    def step(self, scene: Scene) -> None:
        self._void.clear()
        for agent in self.agents:
            if agent.wants_decision():
                forbidden = agent.forbidden()
                self._record(agent).action_mask.extend(forbidden)
                self._waiting.setdefault(_name(agent), []).append((agent, forbidden))
                agent.has_reported_done = False
        scene.after_observations()
        for agent, continuous, discrete in self._exchange(scene) if self._has_records else ():
            if id(agent) not in self._void:
                agent.on_action(continuous, discrete)
        for agent in list(self.agents):
            agent.steps += 1
            if agent.steps == agent.max_step:
                agent.end_episode(timed_out=True)
        scene.after_actions()
        self.steps += 1
        self._frames.after_tick(self.decisions)

    def _record(self, agent: Agent) -> Any:
        name = _name(agent)
        output = self._message.unity_output
        if name not in self._described:
            self._described.add(name)
            spec = {"num_continuous_actions": agent.continuous, "discrete_branch_sizes": agent.branches}
            spec["num_discrete_actions"] = len(agent.branches)
            output.rl_initialization_output.brain_parameters.add(brain_name=name, is_training=True, action_spec=spec)
        record = output.rl_output.agentInfos[name].value.add(
            id=agent.id, reward=agent.reward, group_id=agent.group, group_reward=agent.group_reward
        )
        for sensor in agent.observe():
            sensors.write(sensor, record.observations.add(), self.options.package_version, self.options.nographics)
        agent.reward = agent.group_reward = 0.0
        self._has_records = True
        return record

    def _exchange(self, scene: Scene) -> list[tuple[Agent, list[float], list[int]]]:
        message = self._message
        waiting = self._waiting
        self._message = UnityMessageProto()
        self._waiting = {}
        self._has_records = False
        message.header.status = 200
        for name in self._registered:  # every known behavior has a key, often with an empty list
            message.unity_output.rl_output.agentInfos.get_or_create(name)
        message.unity_output.rl_output.side_channel = self.channels.take_outgoing()
        try:
            reply = self._call(message)
        except grpc.RpcError as error:
            raise Quit(f"gRPC {error.code().name}") from error
        command = reply.unity_input.rl_input
        if reply.header.status != 200 or command.command == QUIT:
            raise Quit("the trainer said goodbye")
        if not reply.unity_input.HasField("rl_input"):
            raise Violation("a reply without rl_input")
        self.channels.deliver(command.side_channel)
        if command.command == RESET:  # no terminal records, and the ids stay
            self.log("reset")
            scene.on_reset()
            for agent in self.agents:
                agent.restart()
            # The agents that had asked still act once in their new episode, with zeros, whatever their masks say.
            asked = [agent for each in waiting.values() for agent, _ in each]
            return [(agent, [0.0] * agent.continuous, [0] * len(agent.branches)) for agent in asked]
        if unknown := set(command.agent_actions) - self._described:
            raise Violation(f"actions for {unknown}, which never had a record")
        return [
            each for name in sorted(self._described) for each in self._checked(name, waiting.get(name, []), command)
        ]

    def _checked(
        self, name: str, waiting: list[tuple[Agent, list[bool]]], command: Any
    ) -> list[tuple[Agent, list[float], list[int]]]:
        actions = command.agent_actions[name].value
        if len(actions) != len(waiting):
            raise Violation(f"{len(actions)} actions for {len(waiting)} deciding agents of {name}")
        checked = []
        for (agent, forbidden), action in zip(waiting, actions, strict=True):
            continuous = action.continuous_actions[:]
            discrete = action.discrete_actions[:]
            offset = 0
            if (len(continuous), len(discrete)) != (agent.continuous, len(agent.branches)):
                raise Violation(f"an action of the wrong length for {name}")
            for choice, size in zip(discrete, agent.branches, strict=True):
                if not 0 <= choice < size or (forbidden and forbidden[offset + choice]):
                    raise Violation(f"the masked or impossible action {discrete} for {name}")
                offset += size
            checked.append((agent, continuous, discrete))
        self.decisions += len(checked)
        return checked


def _name(agent: Agent) -> str:
    return f"{agent.behavior}?team={agent.team}"
