"""Reads and writes Unity's `.demo` files.

A file has a padded header, the brain parameters, and then records. All are length-prefixed protobuf messages. A record
holds an observation with the *previous* action, so the action taken on record t is in record t + 1.
"""

import io
import itertools
import logging
import math
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

import attrs
import numpy as np
from google.protobuf.message import DecodeError
from google.protobuf.proto import parse_length_prefixed, serialize_length_prefixed
from google.protobuf.unknown_fields import UnknownFieldSet
from mlagents_envs.communicator_objects.agent_info_action_pair_pb2 import AgentInfoActionPairProto
from mlagents_envs.communicator_objects.brain_parameters_pb2 import BrainParametersProto
from mlagents_envs.communicator_objects.demonstration_meta_pb2 import DemonstrationMetaProto

from rltrain.demos.demonstrations import Recording
from rltrain.envs.unity import png
from rltrain.envs.unity.decoding import COLORS, ENTITY_LIST, MAX_ACTIONS, Decoder, is_one_tag_grid, split_name
from rltrain.errors import EnvError, UserError
from rltrain.specs import Actions, ActionSpec, BehaviorSpec, ObservationSpec, Status, Steps

log = logging.getLogger(__name__)

BODY_START = 33  # the header is padded to this many bytes
MAX_FILE_BYTES = 1 << 31
MAX_DECODED_BYTES = 1 << 33
CHUNK_BYTES = 1 << 15  # how many bytes of records are decoded at a time
MIN_CHUNK_ROWS = 8  # the fewest records in a chunk, so that large images are still decoded in parallel
OTHER_COLUMNS_BYTES = 33  # the size of the ids, rewards and status in one row of `Steps`


class Messages:
    """The protobuf messages of one file. Records are parsed on each pass, as parsed ones take 30 times the memory."""

    def __init__(self, data: bytes) -> None:
        self._data = data
        body = self._from(BODY_START)
        self.meta = _read_message(DemonstrationMetaProto, io.BytesIO(data[:BODY_START]))
        self.brain = _read_message(BrainParametersProto, body)
        if self.meta is None or self.brain is None:
            raise EnvError("it is too short, or is another kind of file")
        self._records_start = body.tell()

    def records(self) -> Iterator[Any]:
        """Yield the complete records, up to the count in the header. That count is 0 if the file was never closed."""
        body = self._from(self._records_start)
        for count in itertools.count(1):
            record = _read_message(AgentInfoActionPairProto, body)
            if record is None or not record.agent_info.observations:
                return
            yield record
            if count == self.meta.number_steps:
                return

    def _from(self, offset: int) -> io.BytesIO:
        stream = io.BytesIO(self._data)
        stream.seek(offset)
        return stream


def _read_message(kind: Any, stream: io.BytesIO) -> Any:
    """Return the next message, or None if the stream has ended or the message is damaged."""
    try:
        return parse_length_prefixed(kind, stream)
    except (DecodeError, ValueError, OverflowError):
        return None


def pack(meta: Any, brain: Any, records: Iterable[Any]) -> bytes:
    """Return a file's bytes. Like Unity's recorder, this repeats the header at the end."""
    file = io.BytesIO()
    serialize_length_prefixed(meta, file)
    file.seek(BODY_START)  # the gap is filled with zeros
    for message in itertools.chain([brain], records):
        serialize_length_prefixed(message, file)
    file.write(meta.SerializeToString())
    return file.getvalue()


def read(path: Path, image_order: str = "auto") -> Recording:
    try:
        if path.stat().st_size > MAX_FILE_BYTES:
            raise UserError(f"{path} is above {MAX_FILE_BYTES >> 30} GiB, the limit for one demo. Record shorter ones.")
        return _parse(path.read_bytes(), path, image_order)
    except OSError as error:
        raise UserError(f"Cannot read the demo {path}: {error.strerror}.") from error
    except EnvError as error:
        raise UserError(f"{path} is not a usable demo: {error}. Record it again.") from error


def _parse(data: bytes, path: Path, image_order: str) -> Recording:
    if data.startswith(b"version https://git-lfs"):
        raise UserError(f"{path} is a Git LFS pointer, not the demo itself. Run 'git lfs pull'.")
    messages = Messages(data)
    meta = messages.meta
    brain = messages.brain
    if meta.api_version not in (0, 1):
        raise EnvError(f"its format is version {meta.api_version}, and only 0 and 1 are known")
    is_from_2019_or_before = any(field.field_number in (1, 2) for field in UnknownFieldSet(brain))

    count, last = max(enumerate(messages.records(), start=1), default=(0, None))
    if last is None and is_from_2019_or_before:
        raise UserError(
            f"{path} has the layout of ML-Agents 0.11 and before (2018), whose records are not pairs of an "
            "observation and an action. Record it again with a current package."
        )
    if last is None:
        raise EnvError("it holds no whole record")
    if count != meta.number_steps:
        cause = "is cut off" if meta.number_steps else "was never closed"
        log.warning("%s %s. Its %d whole records are used.", path, cause, count)

    records = messages.records()
    if _infer_action_sizes(messages, last.action_info):
        log.warning(
            "%s does not store the sizes of its actuators' branches. They are at least %s.",
            path,
            brain.action_spec.discrete_branch_sizes[:20],
        )
        records = map(_without_mask, records)
    # In the old example demos that Unity converted, a record holds the action for its own observation.
    decisions = (
        (record.agent_info, (record if is_from_2019_or_before else following).action_info)
        for record, following in itertools.pairwise(itertools.chain(records, [last]))
    )
    decoder = Decoder(brain, next(messages.records()).agent_info, None, image_order)
    return Recording(split_name(brain.brain_name)[0], decoder.spec, *_decode(decisions, count, decoder))


def _decode(decisions: Iterator[tuple[Any, Any]], count: int, decoder: Decoder) -> tuple[Steps, Actions[np.ndarray]]:
    """Decode `count` pairs of an agent's record and its action, in chunks, to limit memory use."""
    row_bytes = _row_bytes(decoder.spec)
    if count * row_bytes > MAX_DECODED_BYTES:
        raise EnvError(f"it would unpack to more than {MAX_DECODED_BYTES >> 30} GiB, the limit")
    chunk_rows = max(MIN_CHUNK_ROWS, CHUNK_BYTES // row_bytes)
    for start in range(0, count, chunk_rows):
        infos, taken = zip(*itertools.islice(decisions, chunk_rows), strict=True)
        steps = decoder.steps(infos)
        actions = _actions(taken, decoder.spec.actions)
        if not all(np.isfinite(values).all() for values in [*steps.observations, steps.reward, actions.continuous]):
            raise EnvError("it holds NaN or inf")
        if start == 0:  # allocate the arrays for all `count` rows, in the dtypes and shapes of the first
            first_row = np.broadcast_to(0, count)
            all_steps = steps[first_row]
            all_actions = Actions(*(column[first_row] for column in actions))
        for whole, part in zip(_columns(all_steps, all_actions), _columns(steps, actions), strict=True):
            whole[start : start + chunk_rows] = part
    return all_steps, all_actions


def _row_bytes(spec: BehaviorSpec) -> int:
    sensors = sum(math.prod(each.shape) * np.dtype(each.dtype).itemsize for each in spec.observations)
    actions = 4 * spec.actions.continuous + 8 * len(spec.actions.branches)
    return sensors + actions + sum(spec.actions.branches) + OTHER_COLUMNS_BYTES


def _columns(steps: Steps, actions: Actions[np.ndarray]) -> list[np.ndarray]:
    others = [column for column in attrs.astuple(steps, recurse=False) if isinstance(column, np.ndarray)]
    return [*steps.observations, *others, *actions]


def _infer_action_sizes(messages: Messages, last_action: Any) -> bool:
    """Correct the file's action spec from its records, as Unity leaves actuator components out of the spec.

    Returns True if the branch sizes had to be guessed from the highest recorded choices.
    """
    spec = messages.brain.action_spec
    branches = len(last_action.discrete_actions)
    if not (last_action.continuous_actions or branches):
        return False
    spec.num_continuous_actions = len(last_action.continuous_actions)
    if branches == len(spec.discrete_branch_sizes):
        return False
    if branches == 1 and (mask_length := max(len(each.agent_info.action_mask) for each in messages.records())):
        spec.discrete_branch_sizes[:] = [mask_length]
        return False
    highest = last_action.discrete_actions[:]
    for record in messages.records():
        if choices := record.action_info.discrete_actions:
            highest = list(map(max, highest, choices))
    spec.discrete_branch_sizes[:] = [min(choice, MAX_ACTIONS) + 1 for choice in highest]
    return True


def _without_mask(record: Any) -> Any:
    record.agent_info.ClearField("action_mask")
    return record


def _actions(messages: Sequence[Any], spec: ActionSpec) -> Actions[np.ndarray]:
    width = spec.continuous + len(spec.branches)
    rows = [
        [*each.continuous_actions, *each.discrete_actions] or each.vector_actions_deprecated[:] for each in messages
    ]
    if any(len(row) not in (0, width) for row in rows):
        raise EnvError(f"a record's action does not fit {spec}")
    values = np.array([row or [0] * width for row in rows], np.float64).reshape(len(rows), width)
    discrete = values[:, spec.continuous :]
    if not ((discrete >= 0) & (discrete < spec.branches)).all():
        raise EnvError(f"a discrete action lies outside the branches {list(spec.branches)}")
    return Actions(values[:, : spec.continuous].astype(np.float32), discrete.astype(np.int64))


def to_bytes(recording: Recording) -> bytes:
    """Return the recording as the contents of a `.demo` file."""
    steps = recording.steps
    spec = recording.spec
    brain = BrainParametersProto(
        brain_name=f"{recording.behavior}?team=0",
        action_spec={
            "num_continuous_actions": spec.actions.continuous,
            "num_discrete_actions": len(spec.actions.branches),
            "discrete_branch_sizes": spec.actions.branches,
        },
    )
    episodes = max(1, steps.endings)
    meta = DemonstrationMetaProto(
        api_version=1,
        # The name is cut short, because the whole header must fit into 33 bytes.
        demonstration_name=recording.behavior.encode()[:12].decode(errors="ignore"),
        number_steps=len(steps),
        number_episodes=episodes,
        mean_reward=float(steps.reward.sum()) / episodes,
    )
    return pack(meta, brain, (_record(recording, row) for row in range(len(steps))))


def _record(recording: Recording, row: int) -> Any:
    steps = recording.steps
    follows = row > 0 and steps.status[row - 1] == Status.DECIDING
    continuous, discrete = (column[row - 1] * follows for column in recording.actions)
    sensors = zip(recording.spec.observations, steps.observations, strict=True)
    info = {
        "reward": steps.reward[row],
        "group_reward": steps.group_reward[row],
        "done": bool(steps.status[row]),
        "max_step_reached": bool(steps.status[row] == Status.TRUNCATED),
        "action_mask": [] if steps.mask[row].all() else (~steps.mask[row]).tolist(),
        "observations": [_observation(sensor, values[row]) for sensor, values in sensors],
    }
    action = {"continuous_actions": continuous.tolist(), "discrete_actions": discrete.tolist()}
    return AgentInfoActionPairProto(agent_info=info, action_info=action)


def _observation(spec: ObservationSpec, values: np.ndarray) -> dict[str, Any]:
    message: dict[str, Any] = {"name": spec.name, "observation_type": int(spec.is_goal), "shape": spec.shape}
    if spec.dtype == "uint8":
        # Write a one-tag grid sensor at a third of its value. Unity stores it in only one of three colors, so the
        # decoder multiplies the mean of the colors by 3.
        data, mapping = png.encode(values // COLORS if is_one_tag_grid(spec) else values)
        compressed = {"compression_type": 1, "compressed_data": data, "compressed_channel_mapping": mapping}
        return message | compressed | {"dimension_properties": (1, 2, 2)}
    # Write float images as (H, W, C). With a (C, H, W) shape, a reader could not tell the order of the values.
    if spec.kind == "image":
        values = values.transpose(1, 2, 0)
    properties = {"vector": (1,), "entities": ENTITY_LIST, "image": (2, 2, 1)}[spec.kind]
    floats = {"data": values.ravel().tolist()}
    return message | {"shape": values.shape, "dimension_properties": properties, "float_data": floats}
