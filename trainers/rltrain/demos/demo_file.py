"""Reads and writes Unity's `.demo` files.

A record holds an observation with the *previous* action, as Unity writes it before deciding. So
the action taken on record t is in record t + 1.
"""

import logging
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
from google.protobuf.message import DecodeError
from google.protobuf.unknown_fields import UnknownFieldSet
from mlagents_envs.communicator_objects.agent_info_action_pair_pb2 import AgentInfoActionPairProto
from mlagents_envs.communicator_objects.brain_parameters_pb2 import BrainParametersProto
from mlagents_envs.communicator_objects.demonstration_meta_pb2 import DemonstrationMetaProto

from rltrain.demos.recording import Recording
from rltrain.envs.unity import png
from rltrain.envs.unity.decoding import COLORS, ENTITY_LIST, MAX_ACTIONS, Decoder, is_one_tag_grid, split_name
from rltrain.errors import EnvError, UserError
from rltrain.specs import Actions, ActionSpec, ObservationSpec, Status

log = logging.getLogger(__name__)

BODY_START = 33
MAX_FILE_BYTES = 1 << 31
MAX_DECODED_BYTES = 1 << 33


def read(path: Path, image_order: str = "auto") -> Recording:
    try:
        if path.stat().st_size > MAX_FILE_BYTES:
            raise UserError(f"{path} is above {MAX_FILE_BYTES >> 30} GiB, the limit for one demo. Record shorter ones.")
        return _parse(path.read_bytes(), path, image_order)
    except OSError as error:
        raise UserError(f"Cannot read the demo {path}: {error.strerror}.") from error
    except (EnvError, DecodeError) as error:
        raise UserError(f"{path} is not a usable demo: {error}. Record it again.") from error


def _parse(data: bytes, path: Path, image_order: str) -> Recording:
    if data.startswith(b"version https://git-lfs"):
        raise UserError(f"{path} is a Git LFS pointer, not the demo itself. Run 'git lfs pull'.")
    header, messages = next(_messages(data[:BODY_START], 0), None), _messages(data, BODY_START)
    if header is None or (brain_bytes := next(messages, None)) is None:
        raise EnvError("it is too short, or is another kind of file")
    meta, brain = DemonstrationMetaProto.FromString(header), BrainParametersProto.FromString(brain_bytes)
    if meta.api_version not in (0, 1):
        raise EnvError(f"its format is version {meta.api_version}, and only 0 and 1 are known")
    is_from_2019_or_before = any(field.field_number in (1, 2) for field in UnknownFieldSet(brain))

    pairs = _whole_pairs(messages, meta.number_steps)
    if not pairs and is_from_2019_or_before:
        raise UserError(
            f"{path} has the layout of ML-Agents 0.11 and before (2018), whose records are not pairs of an "
            "observation and an action. Record it again with a current package."
        )
    if not pairs:
        raise EnvError("it holds no whole record")
    if len(pairs) != meta.number_steps:
        cause = "is cut off" if meta.number_steps else "was never closed"
        log.warning("%s %s. Its %d whole records are used.", path, cause, len(pairs))

    # Unity converted its own old examples, and those keep each action beside its observation.
    taken = [each.action_info for each in (pairs if is_from_2019_or_before else [*pairs[1:], pairs[-1]])]
    if _adopt_recorded_sizes(brain, pairs):
        log.warning(
            "%s does not store the sizes of its actuators' branches. They are at least %s.",
            path,
            brain.action_spec.discrete_branch_sizes[:20],
        )
    decoder = Decoder(brain, pairs[0].agent_info, None, image_order)
    row_bytes = sum(np.prod(each.shape) * np.dtype(each.dtype).itemsize for each in decoder.spec.observations)
    if len(pairs) * (int(row_bytes) + sum(decoder.spec.actions.branches)) > MAX_DECODED_BYTES:
        raise EnvError(f"it would unpack to more than {MAX_DECODED_BYTES >> 30} GiB, the limit")
    steps = decoder.steps([each.agent_info for each in pairs])
    actions = _actions(taken, decoder.spec.actions)
    if not all(np.isfinite(values).all() for values in [*steps.observations, steps.reward, actions.continuous]):
        raise EnvError("it holds NaN or inf")
    return Recording(split_name(brain.brain_name)[0], decoder.spec, steps, actions)


def _messages(data: bytes, offset: int) -> Iterator[bytes]:
    """Length-prefixed messages, up to the first that is not whole."""
    while True:
        length = 0
        for used, byte in enumerate(data[offset : offset + 5], start=1):
            length |= (byte & 0x7F) << 7 * (used - 1)
            if byte < 0x80:
                break
        else:
            return
        offset += used + length
        if offset > len(data):
            return
        yield data[offset - length : offset]


def _whole_pairs(messages: Iterator[bytes], announced: int) -> list[Any]:
    """What follows the announced number is a trailer or garbage. An unclosed file announces none."""
    pairs: list[Any] = []
    for message in messages:
        try:
            pair = AgentInfoActionPairProto.FromString(message)
        except DecodeError:
            break
        if not pair.agent_info.observations:
            break
        pairs.append(pair)
        if len(pairs) == announced:
            break
    return pairs


def _adopt_recorded_sizes(brain: Any, pairs: list[Any]) -> bool:
    """The stored spec leaves out actuator components, though their actions are recorded. True if sizes are guessed."""
    spec, last = brain.action_spec, pairs[-1].action_info
    if not (last.continuous_actions or last.discrete_actions):
        return False
    spec.num_continuous_actions = len(last.continuous_actions)
    if len(last.discrete_actions) == len(spec.discrete_branch_sizes):
        return False
    if len(last.discrete_actions) == 1 and (mask_length := max(len(each.agent_info.action_mask) for each in pairs)):
        spec.discrete_branch_sizes[:] = [mask_length]
        return False
    by_branch = zip(
        *(each.action_info.discrete_actions for each in pairs if each.action_info.discrete_actions), strict=False
    )
    spec.discrete_branch_sizes[:] = [min(max(choices), MAX_ACTIONS) + 1 for choices in by_branch]
    for pair in pairs:
        pair.agent_info.ClearField("action_mask")
    return True


def _actions(messages: list[Any], spec: ActionSpec) -> Actions[np.ndarray]:
    width = spec.continuous + len(spec.branches)
    rows = [
        [*each.continuous_actions, *each.discrete_actions] or each.vector_actions_deprecated[:] for each in messages
    ]
    if any(len(row) not in (0, width) for row in rows) or len(rows) * width * 8 > MAX_DECODED_BYTES:
        raise EnvError(f"a record's action does not fit {spec}")
    values = np.array([row or [0] * width for row in rows], np.float64).reshape(len(rows), width)
    discrete = values[:, spec.continuous :]
    if not ((discrete >= 0) & (discrete < spec.branches)).all():
        raise EnvError(f"a discrete action lies outside the branches {list(spec.branches)}")
    return Actions(values[:, : spec.continuous].astype(np.float32), discrete.astype(np.int64))


def to_bytes(recording: Recording) -> bytes:
    """The file that Unity's recorder would have written."""
    steps, spec, actions = recording.steps, recording.spec, recording.actions
    brain = BrainParametersProto(
        brain_name=f"{recording.behavior}?team=0",
        action_spec={
            "num_continuous_actions": spec.actions.continuous,
            "num_discrete_actions": len(spec.actions.branches),
            "discrete_branch_sizes": spec.actions.branches,
        },
    )
    chunks = [_prefixed(brain)]
    for row in range(len(steps)):
        follows = row > 0 and steps.status[row - 1] == Status.DECIDING
        continuous, discrete = (column[row - 1] * follows for column in actions)
        info = {
            "reward": steps.reward[row],
            "group_reward": steps.group_reward[row],
            "done": bool(steps.status[row]),
            "max_step_reached": bool(steps.status[row] == Status.TRUNCATED),
            "action_mask": [] if steps.mask[row].all() else (~steps.mask[row]).tolist(),
            "observations": [
                _observation(each, steps.observations[i][row]) for i, each in enumerate(spec.observations)
            ],
        }
        action = {"continuous_actions": continuous.tolist(), "discrete_actions": discrete.tolist()}
        chunks.append(_prefixed(AgentInfoActionPairProto(agent_info=info, action_info=action)))
    episodes = max(1, steps.endings)
    meta = DemonstrationMetaProto(
        api_version=1,
        demonstration_name=recording.behavior.encode()[:12].decode(errors="ignore"),  # the header has 33 bytes
        number_steps=len(steps),
        number_episodes=episodes,
        mean_reward=float(steps.reward.sum()) / episodes,
    )
    return b"".join([_prefixed(meta).ljust(BODY_START, b"\0"), *chunks, meta.SerializeToString()])


def _observation(spec: ObservationSpec, values: np.ndarray) -> dict[str, Any]:
    message: dict[str, Any] = {"name": spec.name, "observation_type": int(spec.is_goal), "shape": spec.shape}
    if spec.dtype == "uint8":
        # Readers expect such a grid at a third of its value, which is what the mean of Unity's colors gives.
        data, mapping = png.encode(values // COLORS if is_one_tag_grid(spec) else values)
        compressed = {"compression_type": 1, "compressed_data": data, "compressed_channel_mapping": mapping}
        return message | compressed | {"dimension_properties": (1, 2, 2)}
    if spec.kind == "image":  # floats under a (C, H, W) shape are ambiguous in a demo; under (H, W, C) they are not
        values = values.transpose(1, 2, 0)
    properties = {"vector": (1,), "entities": ENTITY_LIST, "image": (2, 2, 1)}[spec.kind]
    floats = {"data": values.ravel().tolist()}
    return message | {"shape": values.shape, "dimension_properties": properties, "float_data": floats}


def _prefixed(message: Any) -> bytes:
    data, prefix = message.SerializeToString(), bytearray()
    length = len(data)
    while length >= 0x80:
        prefix.append(length & 0x7F | 0x80)
        length >>= 7
    return bytes([*prefix, length]) + data
