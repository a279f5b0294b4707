"""The player's side of the side channels."""

import random
import struct
import uuid
from collections.abc import Callable

ENGINE = uuid.UUID("e951342c-4f7e-11ea-b238-784f4387d1f7")
PARAMETERS = uuid.UUID("534c891e-810f-11ea-a9d0-822485860400")
STATS = uuid.UUID("a1d8f7b7-cec8-50f9-b78b-d3e165a78520")
ECHO = uuid.UUID("0ec40000-0000-4000-8000-000000000001")  # a game's own channel: it sends back what it gets

_ENGINE_SETTINGS = [
    ("resolution", "<ii"),
    ("quality", "<i"),
    ("time scale", "<f"),
    ("target rate", "<i"),
    ("capture rate", "<i"),
]


class Channels:
    """Reads what the trainer sends, and queues what the game sends back."""

    def __init__(self, log: Callable[[str], None]) -> None:
        self._log = log
        self._samplers: dict[str, Callable[[], float]] = {}
        self._outgoing = bytearray()

    def parameter(self, name: str, default: float) -> float:
        """A sampler draws anew at every read."""
        return self._samplers[name]() if name in self._samplers else default

    def stat(self, key: str, value: float, aggregation: int = 0) -> None:
        self._send(STATS, struct.pack(f"<i{len(key)}sfi", len(key), key.encode("ascii"), value, aggregation))

    def take_outgoing(self) -> bytes:
        data = bytes(self._outgoing)
        self._outgoing = bytearray()
        return data

    def deliver(self, data: bytes) -> None:
        while data:
            channel = uuid.UUID(bytes_le=data[:16])
            (length,) = struct.unpack_from("<i", data, 16)
            payload = data[20 : 20 + length]
            data = data[20 + length :]
            if channel == ENGINE:
                name, layout = _ENGINE_SETTINGS[struct.unpack_from("<i", payload)[0]]
                self._log(f"engine {name}: {' '.join(f'{each:g}' for each in struct.unpack_from(layout, payload, 4))}")
            elif channel == PARAMETERS:
                self._set_parameter(payload)
            elif channel == ECHO:
                self._send(ECHO, payload)
            else:
                self._log(f"unknown side channel {channel}")

    def _send(self, channel: uuid.UUID, payload: bytes) -> None:
        self._outgoing += channel.bytes_le + struct.pack("<i", len(payload)) + payload

    def _set_parameter(self, payload: bytes) -> None:
        (length,) = struct.unpack_from("<i", payload)
        name = payload[4 : 4 + length].decode("ascii")
        rest = payload[4 + length :]
        if struct.unpack_from("<i", rest)[0] == 0:
            (value,) = struct.unpack_from("<f", rest, 4)
            self._samplers[name] = lambda: value
            self._log(f"parameter {name}: constant {value:g}")
            return
        seed, kind = struct.unpack_from("<ii", rest, 4)
        rng = random.Random(seed)
        floats = rest[16:] if kind == 2 else rest[12:]
        numbers = struct.unpack(f"<{len(floats) // 4}f", floats)
        ranges = list(zip(numbers[::2], numbers[1::2], strict=True))
        widths = [high - low + 1e-9 for low, high in ranges]
        self._samplers[name] = lambda: (
            rng.gauss(*numbers) if kind == 1 else rng.uniform(*rng.choices(ranges, widths)[0])
        )
        self._log(
            f"parameter {name}: {('uniform', 'gaussian', 'multirange')[kind]} {' '.join(f'{n:g}' for n in numbers)}"
        )
