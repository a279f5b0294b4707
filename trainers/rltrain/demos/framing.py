"""How a `.demo` file is laid out: a padded header, the brain parameters, and records, each after its length."""

import io
import itertools
from collections.abc import Iterable, Iterator
from typing import Any

from google.protobuf.message import DecodeError
from google.protobuf.proto import parse_length_prefixed, serialize_length_prefixed
from mlagents_envs.communicator_objects.agent_info_action_pair_pb2 import AgentInfoActionPairProto
from mlagents_envs.communicator_objects.brain_parameters_pb2 import BrainParametersProto
from mlagents_envs.communicator_objects.demonstration_meta_pb2 import DemonstrationMetaProto

from rltrain.errors import EnvError

BODY_START = 33


class Messages:
    """The messages of one file. Records are parsed anew in each pass, as a parsed one takes 30 times its bytes."""

    def __init__(self, data: bytes) -> None:
        self._data = data
        body = self._from(BODY_START)
        self.meta = _next_whole(DemonstrationMetaProto, io.BytesIO(data[:BODY_START]))
        self.brain = _next_whole(BrainParametersProto, body)
        if self.meta is None or self.brain is None:
            raise EnvError("it is too short, or is another kind of file")
        self._records_start = body.tell()

    def records(self) -> Iterator[Any]:
        """The whole ones, up to the announced number, which a trailer or garbage follows. An unclosed file has 0."""
        body = self._from(self._records_start)
        for count in itertools.count(1):
            record = _next_whole(AgentInfoActionPairProto, body)
            if record is None or not record.agent_info.observations:
                return
            yield record
            if count == self.meta.number_steps:
                return

    def _from(self, offset: int) -> io.BytesIO:
        stream = io.BytesIO(self._data)
        stream.seek(offset)
        return stream


def _next_whole(kind: Any, stream: io.BytesIO) -> Any:
    """None at the end, and for a message that is cut off or damaged."""
    try:
        return parse_length_prefixed(kind, stream)
    except (DecodeError, ValueError, OverflowError):
        return None


def pack(meta: Any, brain: Any, records: Iterable[Any]) -> bytes:
    """As Unity's recorder does it, which ends a file with its header once more."""
    file = io.BytesIO()
    serialize_length_prefixed(meta, file)
    file.seek(BODY_START)  # the gap is filled with zeros
    for message in itertools.chain([brain], records):
        serialize_length_prefixed(message, file)
    file.write(meta.SerializeToString())
    return file.getvalue()
