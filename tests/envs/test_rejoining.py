"""A player that the user starts again takes the place of the lost one."""

import contextlib
import socket
from concurrent.futures import ThreadPoolExecutor

import grpc
import pytest
from mlagents_envs.communicator_objects.unity_message_pb2 import UnityMessageProto
from mlagents_envs.communicator_objects.unity_rl_output_pb2 import UnityRLOutputProto

from rltrain import EnvContext, EnvError, UserError
from rltrain.config.loading import load_config
from rltrain.config.parameters import Constant
from rltrain.envs.opening import open_envs
from rltrain.envs.unity.grpc_server import SERVICE

pytestmark = pytest.mark.slow

HELLO = {"rl_initialization_output": {"communication_version": "1.5.0", "package_version": "3.0.0"}}


def step(values):
    record = {"observations": [{"shape": [len(values)], "float_data": {"data": values}}]}
    brain = {"brain_name": "A?team=0", "action_spec": {"discrete_branch_sizes": [2]}}
    return {
        "rl_output": {"agentInfos": {"A?team=0": UnityRLOutputProto.ListAgentInfoProto(value=[record])}},
        "rl_initialization_output": {"brain_parameters": [brain]},
    }


class Caller:
    """Sends a player's messages one after the other, on a connection of its own."""

    def __init__(self, port):
        self.channel = grpc.insecure_channel(f"127.0.0.1:{port}", [("grpc.use_local_subchannel_pool", 1)])
        self._call = self.channel.unary_unary(f"/{SERVICE}/Exchange")
        self._thread = ThreadPoolExecutor(1)

    def send(self, output):
        data = UnityMessageProto(header={"status": 200}, unity_output=output).SerializeToString()
        return self._thread.submit(lambda: UnityMessageProto.FromString(self._call(data, timeout=10)))

    def join(self, values):
        """The futures of the trainer's three replies."""
        return [self.send(HELLO), self.send({}), self.send(step(values))]


@contextlib.contextmanager
def playing(attach=True, **settings):
    """A pool whose first player has joined, that player and a second one, and the replies to the first."""
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    ports = {"attach": attach, "base_port": port, "editor_port": port, "bind_address": "127.0.0.1"}
    config = load_config({"env_settings": ports | {"timeout_wait": 5} | settings})
    with open_envs(config, None, EnvContext(config.env_settings)) as envs:
        first = Caller(port)
        second = Caller(port)
        with first.channel, second.channel:
            replies = first.join([1])
            envs.set_parameters({"gravity": Constant(3)})
            envs.reset()
            yield envs, first, second, replies


@pytest.mark.parametrize("attach", [True, False], ids=["player", "editor"])
def test_a_restarted_player_rejoins_with_its_settings_and_a_new_seed(attach):
    with playing(attach) as (envs, first, second, first_replies):
        first.channel.close()
        replies = second.join([2])
        tick = envs.step({})
        assert tick.dropped["A"].tolist() == [0]
        assert tick.steps["A"].observations[0].tolist() == [[2]]
        seeds = {each[0].result().unity_input.rl_initialization_input.seed for each in (first_replies, replies)}
        assert len(seeds) == 2
        settings = replies[1].result().unity_input.rl_input.side_channel
        assert b"gravity" in settings
        assert settings == first_replies[1].result().unity_input.rl_input.side_channel
        second.send(step([3]))
        assert envs.step({}).steps["A"].observations[0].tolist() == [[3]]


def test_the_earlier_player_is_told_to_quit_if_it_was_only_slow():
    with playing() as (envs, first, second, _):
        second.join([2])
        envs.step({})
        envs.send({})
        assert first.send(step([1])).result().header.status == 400
        second.send(step([3]))
        assert envs.receive().steps["A"].observations[0].tolist() == [[3]]


def test_another_build_cannot_rejoin():
    with playing() as (envs, _, second, _):
        second.join([2, 2])
        with pytest.raises(UserError, match="Agents of 'A' differ"):
            envs.step({})


def test_rejoining_counts_as_a_restart():
    with playing(max_lifetime_restarts=0) as (envs, _, second, _):
        second.join([2])
        with pytest.raises(EnvError, match=r"(?s)connected again.*--max-lifetime-restarts is 0"):
            envs.step({})


def test_a_script_reload_in_the_editor_does_not_count_as_a_restart():
    with playing(attach=False, max_lifetime_restarts=0) as (envs, _, second, _):
        second.join([2])
        assert envs.step({}).steps["A"].observations[0].tolist() == [[2]]
