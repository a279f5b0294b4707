"""Builds an ONNX graph node by node."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import attrs
import onnx
import torch
from onnx import helper, numpy_helper
from torch import Tensor

from rltrain.errors import ExportError

OPSET = 9  # the only opset that is known to work in Barracuda, Sentis and the Inference Engine
IR_VERSION = 6  # as in Unity's own models
_UNSUPPORTED = "unsupported "


@attrs.frozen
class Rows:
    """An axis size that is a multiple of the batch size: `times` x the batch size."""

    times: int = 1


Shape = tuple[int | Rows, ...]


@attrs.frozen
class Value:
    """A tensor in the graph. Intermediate values inside one operator's translation have no `shape`."""

    name: str
    dtype: torch.dtype
    shape: Shape = ()


class _Node(NamedTuple):
    """A node that is written to the model only if an output depends on it."""

    operator: str
    inputs: list[str]
    outputs: list[str]
    attributes: dict[str, Any]


class Graph:
    """Collects nodes and constants, without duplicates. A tensor in place of a `Value` becomes a constant."""

    def __init__(self, inputs: Sequence[Value], weights: Mapping[str, Tensor]) -> None:
        """`weights` gives constants their parameter names, so that the model can be compared with a checkpoint."""
        self._inputs = inputs
        self._weight_names = {layout(tensor): name for name, tensor in weights.items()}
        self._nodes: dict[object, _Node] = {}
        self._constants: dict[object, onnx.TensorProto] = {}

    def add(self, operator: str, *inputs: Any, dtype: torch.dtype | None = None, **attributes: Any) -> Value:
        """Add a node, and return its output. The default `dtype` is that of the first input."""
        return Value(self.add_with_outputs(1, operator, *inputs, **attributes)[0], dtype or inputs[0].dtype)

    def add_with_outputs(self, count: int, operator: str, *inputs: Any, **attributes: Any) -> list[str]:
        """Add a node, and return the names of its `count` outputs. None stands for an omitted optional input."""
        names = ["" if each is None else self._name(each) for each in inputs]
        outputs = [f"{operator}_{len(self._nodes)}" + f"_{index}" * (count > 1) for index in range(count)]
        is_random = operator.startswith(("Random", "Multinomial"))
        key = object() if is_random else (operator, *names, repr(attributes))
        return self._nodes.setdefault(key, _Node(operator, names, outputs, attributes)).outputs

    def unsupported(self, what: str, dtype: torch.dtype) -> Value:
        """Add a placeholder for an unsupported operator. Export fails only if an output depends on it."""
        return self.add(_UNSUPPORTED + what, dtype=dtype)

    def cast(self, operand: Value | Tensor | Rows | float, dtype: torch.dtype) -> Value | Tensor:
        if isinstance(operand, Rows):
            operand = self.add("Squeeze", self.sizes([operand]), axes=[0])
        if not isinstance(operand, Value):
            return torch.as_tensor(operand, dtype=dtype)
        if operand.dtype == dtype:
            return operand
        # Convert to bool as `abs(x) > 0`. Unity has no bool type, so its Cast would turn 0.5 into 0 and keep 2 as 2.
        if dtype == torch.bool:
            size = self.add("Abs", self.cast(operand, torch.float32))
            return self.add("Greater", size, self.cast(0, torch.float32), dtype=dtype)
        return self.add("Cast", operand, dtype=dtype, to=onnx_type(dtype))

    def sizes(self, shape: Sequence[int | Rows]) -> Value | Tensor:
        """Return `shape` as an int64 vector. The batch size is read from the first input at run time."""
        if not has_rows(shape):
            return torch.tensor(shape, dtype=torch.int64)
        rows = self.add("Gather", self.add("Shape", self._inputs[0], dtype=torch.int64), torch.tensor([0]), axis=0)

        def part(size: int | Rows) -> Value | Tensor:
            if not isinstance(size, Rows):
                return torch.tensor([size])
            return rows if size.times == 1 else self.add("Mul", rows, torch.tensor([size.times]))

        return self.add("Concat", *map(part, shape), axis=0)

    def to_model(self, outputs: Mapping[str, Value]) -> onnx.ModelProto:
        names = self._output_names(outputs)
        needed = set(names)
        nodes: list[onnx.NodeProto] = []
        for node in reversed(self._nodes.values()):
            if needed.isdisjoint(node.outputs):
                continue
            if node.operator.startswith(_UNSUPPORTED):
                what = node.operator.removeprefix(_UNSUPPORTED)
                raise ExportError(f"The policy uses {what}, which cannot be written in ONNX for Unity.")
            needed.update(node.inputs)
            reads, writes = ([names.get(name, name) for name in side] for side in (node.inputs, node.outputs))
            nodes.append(helper.make_node(node.operator, reads, writes, writes[0], **node.attributes))
        graph = helper.make_graph(
            nodes[::-1],
            "policy",
            [_declared(each.name, each) for each in self._inputs],
            [_declared(name, each) for name, each in outputs.items()],
            [each for each in self._constants.values() if each.name in needed],
        )
        opsets = [helper.make_opsetid("", OPSET)]
        return helper.make_model(graph, opset_imports=opsets, ir_version=IR_VERSION, producer_name="rltrain")

    def _output_names(self, outputs: Mapping[str, Value]) -> dict[str, str]:
        """Map node outputs to the model's output names. An input, constant or duplicate gets an Identity node."""
        computed = {name for node in self._nodes.values() for name in node.outputs}
        names: dict[str, str] = {}
        for name, value in outputs.items():
            while value.name in names or value.name not in computed:
                value = self.add("Identity", value)
                computed.add(value.name)
            names[value.name] = name
        return names

    def value(self, operand: Value | Tensor) -> Value:
        return Value(self._name(operand), operand.dtype)

    def _name(self, operand: Value | Tensor) -> str:
        if isinstance(operand, Value):
            return operand.name
        array = operand.numpy()
        name = self._weight_names.get(layout(operand))
        key = name or (array.dtype, array.shape, array.tobytes())
        if key not in self._constants:
            self._constants[key] = numpy_helper.from_array(array, name or f"constant_{len(self._constants)}")
        return self._constants[key].name


def layout(tensor: Tensor) -> tuple[Any, ...]:
    """Return a key that is equal for tensors that view the same memory in the same way."""
    return tensor.data_ptr(), tensor.shape, tensor.stride(), tensor.dtype


def has_rows(shape: Sequence[int | Rows]) -> bool:
    return any(isinstance(size, Rows) for size in shape)


def onnx_type(dtype: torch.dtype) -> int:
    return helper.np_dtype_to_tensor_dtype(torch.empty(0, dtype=dtype).numpy().dtype)


def _declared(name: str, value: Value) -> onnx.ValueInfoProto:
    axes = ["batch" if size == Rows() else None if isinstance(size, Rows) else size for size in value.shape]
    return helper.make_tensor_value_info(name, onnx_type(value.dtype), axes)
