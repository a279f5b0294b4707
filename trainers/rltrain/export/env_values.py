"""Implements `--env-values`: adds nodes to a model, so that it uses a Python env's own observations and actions."""

import itertools
from typing import Any

import numpy as np
import onnx
from gymnasium import spaces
from onnx import helper, numpy_helper

from rltrain.envs.codec import ObservationCodec
from rltrain.envs.spaces import Path, bounds_of, choices_of, from_json, leaves_of, lookup, name_of
from rltrain.export import metadata
from rltrain.specs import EnvSpaces, ObservationSpec, has_channels_last

_OWN = "env/"  # the name prefix of the nodes that this module adds
_KEPT = ("action_masks", "recurrent_in", "recurrent_out")


def with_env_values(unity_model: bytes, own: EnvSpaces) -> bytes:
    """Return a model with the inputs `observation[.KEY]`, and the outputs `action` and `deterministic_action`."""
    model = onnx.load_from_string(unity_model)
    graph = model.graph
    before = _Nodes("in")
    inputs = _prepare_sensors(before, ObservationCodec(from_json(own.observation)))
    after = _Nodes("out")
    outputs = [
        output for kind in ("", "deterministic_") for output in _decode_actions(after, from_json(own.action), kind)
    ]
    del graph.value_info[:]
    for declared, replacements in ((graph.input, inputs), (graph.output, outputs)):
        # Keep the replaced inputs and outputs in `value_info`, so that `without_env_values` can restore them.
        graph.value_info.extend(each for each in declared if each.name not in _KEPT)
        _replace(declared, [*replacements, *(each for each in declared if each.name in _KEPT)])
    _replace(graph.node, [*before.nodes, *graph.node, *after.nodes])
    described = {metadata.VALUES: metadata.ENV_VALUES} | metadata.spaces_of(own)
    helper.set_model_props(model, described)
    onnx.checker.check_model(model)
    return model.SerializeToString()


def without_env_values(model: onnx.ModelProto) -> None:
    """Undo `with_env_values` in place, as rltrain can run only a model with Unity's inputs and outputs."""
    graph = model.graph
    sensors = [each for each in graph.value_info if each.name.startswith("obs_")]
    results = [each for each in graph.value_info if each not in sensors]
    _replace(graph.input, [*sensors, *(each for each in graph.input if each.name in _KEPT)])
    _replace(graph.output, [*results, *(each for each in graph.output if each.name in _KEPT)])
    _replace(graph.node, [node for node in graph.node if not node.name.startswith(_OWN)])
    del graph.value_info[:]


class _Nodes:
    """Builds a list of nodes. An input is a tensor's name, or an array, which becomes a constant."""

    def __init__(self, side: str) -> None:
        self.nodes: list[onnx.NodeProto] = []
        self._names = (f"{_OWN}{side}/{number}" for number in itertools.count())

    def add(self, operator: str, *inputs: str | np.ndarray, output: str = "", **attributes: Any) -> str:
        given = [
            each if isinstance(each, str) else self.add("Constant", value=numpy_helper.from_array(each))
            for each in inputs
        ]
        name = next(self._names)
        self.nodes.append(helper.make_node(operator, given, [output or name], name, **attributes))
        return output or name

    def cast(self, values: str, dtype: Any, output: str = "") -> str:
        return self.add("Cast", values, output=output, to=helper.np_dtype_to_tensor_dtype(np.dtype(dtype)))

    def reshape(self, values: str, shape: tuple[int, ...], output: str = "") -> str:
        """Reshape each row to `shape`. In ONNX, the size 0 keeps the batch axis as it is."""
        return self.add("Reshape", values, np.array([0, *shape], np.int64), output=output)

    def columns(self, values: str, indices: np.ndarray) -> str:
        return self.add("Gather", values, indices.astype(np.int64), axis=1)


def _prepare_sensors(nodes: _Nodes, codec: ObservationCodec) -> list[onnx.ValueInfoProto]:
    inputs = []
    for index, (path, sensor) in enumerate(zip(codec.paths, codec.specs, strict=True)):
        leaf = lookup(codec.space, path)
        inputs.append(_declared("observation", path, leaf))
        nodes.reshape(_as_sensor(nodes, inputs[-1].name, leaf, sensor), sensor.shape, output=f"obs_{index}")
    return inputs


def _as_sensor(nodes: _Nodes, values: str, leaf: Any, sensor: ObservationSpec) -> str:
    if isinstance(leaf, spaces.Discrete | spaces.MultiDiscrete):
        sizes, starts = choices_of(leaf)
        flat = nodes.reshape(nodes.cast(values, np.int64), (len(sizes),))
        repeated = nodes.columns(flat, np.repeat(np.arange(len(sizes)), sizes))  # [n, sum(sizes)]
        choices = np.concatenate([start + np.arange(int(size)) for size, start in zip(sizes, starts, strict=True)])
        return nodes.cast(nodes.add("Equal", repeated, choices.astype(np.int64)), np.float32)
    values = nodes.cast(values, np.float32)
    if sensor.dtype == "uint8":
        values = nodes.add("Div", values, np.array(255, np.float32))
    if sensor.kind == "image" and has_channels_last(leaf.shape):
        *outer, height, width, channels = range(1 + len(leaf.shape))
        values = nodes.add("Transpose", values, perm=[*outer, channels, height, width])
    return values


def _decode_actions(nodes: _Nodes, space: spaces.Space, kind: str) -> list[onnx.ValueInfoProto]:
    outputs = []
    continuous = 0
    branches = 0
    for path, leaf in leaves_of(space):
        if isinstance(leaf, spaces.Box):
            values = nodes.columns(f"{kind}continuous_actions", continuous + np.arange(leaf.low.size))
            values = _within_bounds(nodes, values, leaf)
            continuous += leaf.low.size
        else:
            starts = choices_of(leaf)[1]
            values = nodes.columns(f"{kind}discrete_actions", branches + np.arange(len(starts)))
            values = nodes.add("Add", values, starts.astype(np.int64))
            branches += len(starts)
        outputs.append(_declared(f"{kind}action", path, leaf))
        nodes.cast(nodes.reshape(values, leaf.shape), leaf.dtype, output=outputs[-1].name)
    return outputs


def _within_bounds(nodes: _Nodes, values: str, box: spaces.Box) -> str:
    """Scale [n, size] values from the range -1 to 1 to the bounds of `box`."""
    low, high = (each.ravel() for each in bounds_of(box))
    values = nodes.add("Mul", values, ((high - low) / 2).astype(np.float32))
    values = nodes.add("Add", values, ((high + low) / 2).astype(np.float32))
    if not np.issubdtype(box.dtype, np.floating):
        values = nodes.add("Floor", nodes.add("Add", values, np.array(0.5, np.float32)))
    dtype = np.result_type(box.dtype, np.float32)  # a type that holds the bounds exactly
    values = nodes.add("Max", nodes.cast(values, dtype), low.astype(dtype))
    return nodes.add("Min", values, high.astype(dtype))


def _declared(root: str, path: Path, leaf: Any) -> onnx.ValueInfoProto:
    kind = helper.np_dtype_to_tensor_dtype(leaf.dtype)
    return helper.make_tensor_value_info(name_of((root, *path)), kind, ["batch", *map(int, leaf.shape)])


def _replace(field: Any, items: list[Any]) -> None:
    """Replace the items of a repeated protobuf field, which cannot be assigned to."""
    del field[:]
    field.extend(items)
