"""Translates torch operators, by their ATen names, to ONNX opset 9. `rewrites.py` reduces other operators to these.

A translation takes the graph, the result's shape and dtype as `out`, and the operator's own arguments. If it returns
another dtype, the result is cast. For unsupported arguments it raises NotImplementedError, with a phrase that describes
them.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from onnx import numpy_helper
from torch import Tensor

from rltrain.export import onnx_layers
from rltrain.export.graph import Graph, Rows, Value, has_rows, onnx_type

Translation = Callable[..., Any]


def _float_type(out: Value) -> torch.dtype:
    """Return the float dtype to compute `out` in, as most operators of opset 9 take only floats."""
    return out.dtype if out.dtype.is_floating_point else torch.float32


def _number_type(out: Value) -> torch.dtype:
    return out.dtype if out.dtype.is_floating_point else torch.int64


def _elementwise(operator: str, working_type: Callable[[Value], torch.dtype] = _float_type) -> Translation:
    return lambda graph, out, *operands: graph.add(
        operator, *(graph.cast(each, working_type(out)) for each in operands)
    )


def _logical(operator: str) -> Translation:
    def translate(graph: Graph, out: Value, *operands: Any) -> Value:
        if out.dtype != torch.bool:
            raise NotImplementedError("of integers")
        return graph.add(operator, *(graph.cast(each, torch.bool) for each in operands))

    return translate


def _comparison(operator: str) -> Translation:
    def translate(graph: Graph, out: Value, *operands: Any) -> Value:
        dtypes = [
            getattr(each, "dtype", torch.float32 if isinstance(each, float) else torch.int64) for each in operands
        ]
        dtype = torch.float32 if any(each.is_floating_point for each in dtypes) else torch.int64
        return graph.add(operator, *(graph.cast(each, dtype) for each in operands), dtype=torch.bool)

    return translate


def _where(graph: Graph, out: Value, condition: Value, chosen: Any, other: Any) -> Value:
    choices = (graph.cast(each, _number_type(out)) for each in (chosen, other))
    return graph.add("Where", graph.cast(condition, torch.bool), *choices, dtype=_number_type(out))


def _clamp(graph: Graph, out: Value, x: Value, low: Any = None, high: Any = None) -> Value | Tensor:
    clamped = graph.cast(x, _float_type(out))
    if isinstance(low, int | float) and isinstance(high, int | float):
        return graph.add("Clip", clamped, min=float(low), max=float(high))
    for operator, bound in (("Max", low), ("Min", high)):
        if bound is not None:
            clamped = graph.add(operator, clamped, graph.cast(bound, clamped.dtype))
    return clamped


def _softmax(operator: str) -> Translation:
    def translate(graph: Graph, out: Value, x: Value, dim: int, dtype: Any = None) -> Value:
        """Swap `dim` with the last axis, apply the operator, and swap back. Opset 9 is right only on the last axis."""
        last = len(x.shape) - 1
        swap = list(range(last + 1))
        swap[dim] = last
        swap[last] = dim % (last + 1)
        swapped = _permute(graph, out, graph.cast(x, out.dtype), swap)
        return _permute(graph, out, graph.add(operator, swapped, axis=last), swap)

    return translate


def _reduction(operator: str) -> Translation:
    def translate(
        graph: Graph, out: Value, x: Value, dim: Any = None, keepdim: bool = False, dtype: Any = None
    ) -> Value:
        if not x.shape:
            return x
        dims = [dim] if isinstance(dim, int) else dim or range(len(x.shape))
        axes = sorted(each % len(x.shape) for each in dims)
        return graph.add(operator, graph.cast(x, _float_type(out)), axes=axes, keepdims=int(keepdim))

    return translate


def _arg_extreme(operator: str) -> Translation:
    def translate(graph: Graph, out: Value, x: Value, dim: int | None = None, keepdim: bool = False) -> Value:
        scores = graph.cast(x, torch.float32)
        if dim is not None:
            return graph.add(operator, scores, dtype=torch.int64, axis=dim % len(x.shape), keepdims=int(keepdim))
        flat = graph.add("Reshape", scores, graph.sizes([-1]))
        return _reshape(graph, out, graph.add(operator, flat, dtype=torch.int64, axis=0, keepdims=0))

    return translate


def _reshape(graph: Graph, out: Value, x: Value, *_: Any) -> Value:
    if x.dtype != out.dtype:
        raise NotImplementedError("as another type")
    if x.shape == out.shape:
        return x
    sizes = [-1 if isinstance(size, Rows) else size for size in out.shape]
    return graph.add("Reshape", x, graph.sizes(sizes if sizes.count(-1) < 2 else out.shape))


def _permute(graph: Graph, out: Value, x: Any, dims: Sequence[int]) -> Value:
    order = [dim % len(dims) for dim in dims]
    return x if order == sorted(order) else graph.add("Transpose", x, perm=order)


def _slice(
    graph: Graph, out: Value, x: Value, dim: int = 0, start: Any = None, end: Any = None, step: int = 1
) -> Value:
    if x.shape == out.shape:
        return x
    axis = dim % len(x.shape)
    size = x.shape[axis]
    if isinstance(size, Rows):  # a slice along the batch axis, such as x[:1]
        if step != 1 or has_rows([start, end]):
            raise NotImplementedError("along the batch")
        return graph.add("Slice", x, axes=[axis], starts=[start or 0], ends=[2**31 - 1 if end is None else end])
    kept = range(size)[start:end:step]
    if step != 1:
        return graph.add("Gather", x, torch.tensor(kept), axis=axis)
    return graph.add("Slice", x, axes=[axis], starts=[kept.start], ends=[kept.stop])


def _select(graph: Graph, out: Value, x: Value, dim: int, index: int) -> Value:
    size = x.shape[dim]
    return graph.add(
        "Gather", x, torch.tensor(index if isinstance(size, Rows) else index % size), axis=dim % len(x.shape)
    )


def _cat(graph: Graph, out: Value, tensors: list[Value], dim: int = 0) -> Value | Tensor:
    parts = [graph.cast(each, out.dtype) for each in tensors if 0 not in each.shape]
    if len(parts) < 2:
        return parts[0] if parts else _full(graph, out, 0)
    return graph.add("Concat", *parts, axis=dim % len(out.shape))


def _expand(graph: Graph, out: Value, x: Value, *_: Any, **__: Any) -> Value:
    if x.shape == out.shape:
        return x
    before = [1] * (len(out.shape) - len(x.shape)) + list(x.shape)
    return graph.add("Expand", x, graph.sizes([1 if a == b else b for a, b in zip(before, out.shape, strict=True)]))


def _repeat(graph: Graph, out: Value, x: Any, repeats: list[int | Rows]) -> Value:
    if new_axes := list(range(len(repeats) - len(x.shape))):
        x = graph.add("Unsqueeze", x, axes=new_axes)
    return graph.add("Tile", x, graph.sizes(repeats))


def _full(graph: Graph, out: Value, value: float) -> Value | Tensor:
    if not has_rows(out.shape):
        return torch.full(out.shape, value, dtype=out.dtype)  # type: ignore[arg-type]
    filling = torch.full((1,), value, dtype=_number_type(out))
    attribute = numpy_helper.from_array(filling.numpy())
    return graph.add("ConstantOfShape", graph.sizes(out.shape), dtype=filling.dtype, value=attribute)


def _random(operator: str) -> Translation:
    def translate(graph: Graph, out: Value, like: Any, **_: Any) -> Value:
        if not has_rows(out.shape):
            noise = graph.add(operator, dtype=torch.float32, shape=out.shape or [1])
            return noise if out.shape else graph.add("Squeeze", noise, axes=[0])
        like = like if isinstance(like, Value) else _full(graph, out, 0)
        return graph.add(f"{operator}Like", graph.cast(like, torch.float32))

    return translate


def _multinomial(graph: Graph, out: Value, x: Value, count: int, replacement: bool = False, **_: Any) -> Value:
    if len(x.shape) != 2 or (count > 1 and not replacement):
        raise NotImplementedError("without replacement, or without a batch")
    (name,) = graph.add_with_outputs(
        1, "Multinomial", graph.add("Log", x), dtype=onnx_type(out.dtype), sample_size=count
    )
    return Value(name, out.dtype)


def _each(names: str, translation: Translation) -> dict[str, Translation]:
    return dict.fromkeys(names.split(), translation)


_SAME_NAME = "Abs Cos Erf Exp Floor Log Neg Pow Reciprocal Relu Selu Sigmoid Sin Softplus Sqrt Tanh Div"

OPERATORS: dict[str, Translation] = {
    # Element by element
    **{operator.lower(): _elementwise(operator) for operator in _SAME_NAME.split()},
    **{operator.lower(): _elementwise(operator, _number_type) for operator in ("Add", "Sub", "Mul")},
    "maximum": _elementwise("Max"),
    "minimum": _elementwise("Min"),
    "clamp": _clamp,
    "elu": lambda graph, out, x, alpha=1: graph.add("Elu", x, alpha=float(alpha)),
    "leaky_relu": lambda graph, out, x, slope=0.01: graph.add("LeakyRelu", x, alpha=float(slope)),
    "gt": _comparison("Greater"),
    "lt": _comparison("Less"),
    "eq": _comparison("Equal"),
    **_each("logical_and bitwise_and", _logical("And")),
    **_each("logical_or bitwise_or", _logical("Or")),
    **_each("logical_not bitwise_not", _logical("Not")),
    "where": _where,
    # Softmax and reductions
    "softmax": _softmax("Softmax"),
    "log_softmax": _softmax("LogSoftmax"),
    "sum": _reduction("ReduceSum"),
    "mean": _reduction("ReduceMean"),
    "prod": _reduction("ReduceProd"),
    "amax": _reduction("ReduceMax"),
    "amin": _reduction("ReduceMin"),
    "argmax": _arg_extreme("ArgMax"),
    "argmin": _arg_extreme("ArgMin"),
    # Reshaping and indexing
    **_each("alias clone contiguous detach lift_fresh _to_copy", lambda graph, out, x, *_, **__: x),
    **_each("view reshape flatten squeeze unsqueeze _unsafe_view _reshape_alias", _reshape),
    "permute": _permute,
    "slice": _slice,
    "select": _select,
    "index_select": lambda graph, out, x, dim, index: graph.add("Gather", x, index, axis=dim % len(x.shape)),
    "cat": _cat,
    "expand": _expand,
    "repeat": _repeat,
    # New tensors
    **_each("zeros zeros_like new_zeros zero", lambda graph, out, *_, **__: _full(graph, out, 0)),
    **_each("empty empty_like new_empty", lambda graph, out, *_, **__: _full(graph, out, 0)),
    **_each("ones ones_like new_ones", lambda graph, out, *_, **__: _full(graph, out, 1)),
    **_each("full full_like new_full", lambda graph, out, *args, **_: _full(graph, out, args[-1])),
    **_each("randn randn_like", _random("RandomNormal")),
    **_each("rand rand_like", _random("RandomUniform")),
    "multinomial": _multinomial,
    # Layers
    **_each("matmul mm bmm mv dot", _elementwise("MatMul")),
    "linear": onnx_layers.linear,
    "convolution": onnx_layers.convolution,
    "batch_norm": onnx_layers.batch_norm,
    "lstm": onnx_layers.lstm,
    "pad": onnx_layers.pad,
    **{f"max_pool{axes}d": onnx_layers.max_pool for axes in (1, 2, 3)},
    **{f"avg_pool{axes}d": onnx_layers.avg_pool for axes in (1, 2, 3)},
}
