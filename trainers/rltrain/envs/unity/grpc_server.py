"""The gRPC server that a Unity player connects to. It passes raw messages to the training thread and back."""

import contextlib
import os
import queue
import socket
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor

# gRPC reads these variables when it is imported. Its own log would only repeat the errors raised here.
os.environ.setdefault("GRPC_VERBOSITY", "NONE")
os.environ.setdefault("GRPC_ENABLE_FORK_SUPPORT", "0")

import grpc
import psutil
from mlagents_envs.communicator_objects.unity_message_pb2 import UnityMessageProto

from rltrain.errors import RltrainError

SERVICE = "communicator_objects.UnityToExternalProto"
GOODBYE = UnityMessageProto(header={"status": 400}).SerializeToString()
_OPTIONS = [
    ("grpc.so_reuseport", 0),
    ("grpc.max_receive_message_length", -1),
    ("grpc.http2.bdp_probe", 0),
    ("grpc.keepalive_time_ms", 2**31 - 1),  # never ping, as a game at a breakpoint cannot answer
]


class Server:
    """The server for one player. Unity is the client and waits in each call, so every command is sent by `reply`."""

    def __init__(self, address: str | None, port: int | None, on_request: Callable[[], None]) -> None:
        self.requests: queue.SimpleQueue[bytes] = queue.SimpleQueue()
        # A None in this queue means that the server is closing.
        self._replies: queue.SimpleQueue[bytes | None] = queue.SimpleQueue()
        self._taken: queue.SimpleQueue[None] = queue.SimpleQueue()
        self.game_seconds = 0.0  # the time from the last reply to the player's next request
        self._replied_at = time.perf_counter()
        self._on_request = on_request
        # The network addresses of the current player, the one before it, and the one that was told to quit.
        self._caller = self._previous_caller = self._dismissed = ""
        self._hosts = [address] if address else _loopback_hosts()
        for _ in range(1 if port else 20):  # retry, as a free IPv4 port may be taken for IPv6
            if self._listen(port or 0):
                return
        raise RltrainError(
            f"Cannot listen on port {port or 'any'} of {' and '.join(self._hosts)}. Another program, such as "
            "another training run, may be using it. End that program, or choose another port; "
            "without --base-port, builds get free ports."
        )

    def reply(self, message: bytes) -> None:
        """Send a reply to Unity, and wait until gRPC's thread has taken it. Waiting releases the GIL to that thread."""
        self._replies.put(message)
        with contextlib.suppress(queue.Empty):
            self._taken.get(timeout=1)

    def say_goodbye(self) -> None:
        """Answer the pending call and every later one with the message that makes a player quit."""
        self._replies.put(None)

    def is_caller_connected(self) -> bool:
        """Ask the operating system whether the client is still connected. gRPC cannot tell between calls."""
        return any(
            each.laddr.port == self.port and self._caller.endswith(f":{each.raddr.port}")
            for each in psutil.Process().net_connections("tcp")
            if each.status == psutil.CONN_ESTABLISHED and each.raddr
        )

    def dismiss_previous_caller(self) -> None:
        """Tell the previous player to quit if it calls again, now that another has connected."""
        if self._previous_caller != self._caller:
            self._dismissed = self._previous_caller

    def stop(self) -> None:
        self.say_goodbye()
        self._grpc.stop(grace=1).wait()

    def _listen(self, port: int) -> bool:
        handler = grpc.unary_unary_rpc_method_handler(self._exchange)
        service = grpc.method_handlers_generic_handler(SERVICE, {"Exchange": handler})
        self._grpc = grpc.server(ThreadPoolExecutor(1), [service], options=_OPTIONS)
        try:
            for host in self._hosts:
                port = self._grpc.add_insecure_port(f"[{host}]:{port}" if ":" in host else f"{host}:{port}")
        except RuntimeError:
            self._grpc.start()  # gRPC frees the ports that it has bound only if it is started and stopped
            self._grpc.stop(None).wait()
            return False
        self.port = port
        self._grpc.start()
        return True

    def _exchange(self, request: bytes, call: grpc.ServicerContext) -> bytes:
        if (caller := call.peer()) == self._dismissed:
            return GOODBYE
        self._previous_caller = self._caller
        self._caller = caller
        self.game_seconds = time.perf_counter() - self._replied_at
        self.requests.put(request)
        self._on_request()
        reply = self._replies.get()
        if reply is None:
            self.say_goodbye()
            return GOODBYE
        self._replied_at = time.perf_counter()
        self._taken.put(None)
        return reply


def _loopback_hosts() -> list[str]:
    """List the IPv4 and IPv6 loopback addresses, as Unity's `localhost` may mean either."""
    try:
        with socket.socket(socket.AF_INET6) as probe:
            probe.bind(("::1", 0))
    except OSError:
        return ["127.0.0.1"]
    return ["127.0.0.1", "::1"]
