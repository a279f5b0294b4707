"""Measures what one agent's decision costs with an ONNX model."""

import math
import timeit
from typing import Any

import numpy as np
import onnx

from rltrain.export.runtime import one_thread_session

TIMED_DECISIONS = 30


def cost_of(data: bytes) -> dict[str, Any]:
    """Return a model's size in bytes, and the multiplications and microseconds that one decision takes.

    A figure that cannot be measured is None.
    """
    model = onnx.load_from_string(data)
    weights = {each.name for each in model.graph.initializer}
    inputs = {each.name: each.type.tensor_type for each in model.graph.input if each.name not in weights}
    for axis in (axis for each in inputs.values() for axis in each.shape.dim):
        axis.dim_value = axis.dim_value or 1  # a batch of one agent
    return {
        "bytes": len(data),
        "multiplications": _multiplications(model),
        "microseconds_per_decision": _microseconds(data, inputs),
    }


def _multiplications(model: onnx.ModelProto) -> int | None:
    """Count the multiplications in matrix products, convolutions and LSTMs. Returns None if a size is unknown."""
    graph = onnx.shape_inference.infer_shapes(model).graph
    values = [*graph.input, *graph.value_info, *graph.output]
    shapes = {each.name: [axis.dim_value for axis in each.type.tensor_type.shape.dim] for each in values}
    shapes |= {each.name: list(each.dims) for each in graph.initializer}
    counts = []
    for node in graph.node:
        if node.op_type not in ("Gemm", "MatMul", "Conv", "LSTM"):
            continue
        first, second, *rest = (shapes.get(name) or [0] for name in node.input)  # an unknown size is 0
        outputs = math.prod(shapes.get(node.output[0]) or [0])
        if node.op_type == "LSTM":
            counts.append(math.prod(second) + math.prod(rest[0]))
        elif node.op_type == "Gemm":
            counts.append(max(first[0], 1) * math.prod(second))
        else:
            counts.append(outputs * (first[-1] if node.op_type == "MatMul" else math.prod(second[1:])))
    return sum(counts) if all(counts) else None


def _microseconds(data: bytes, inputs: dict[str, Any]) -> float | None:
    """Return the microseconds that one decision takes in onnxruntime on one thread, or None if it cannot run.

    The result is the shortest of `TIMED_DECISIONS` timings.
    """
    try:
        session = one_thread_session(data, log_severity=4)
        feed = {
            name: np.ones(
                [axis.dim_value for axis in each.shape.dim], onnx.helper.tensor_dtype_to_np_dtype(each.elem_type)
            )
            for name, each in inputs.items()
        }
        return round(1e6 * min(timeit.repeat(lambda: session.run(None, feed), number=1, repeat=TIMED_DECISIONS)), 1)
    except Exception:  # onnxruntime is optional, and its errors have no common class
        return None
