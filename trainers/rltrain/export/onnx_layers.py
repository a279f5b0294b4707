"""Translates torch's layers to ONNX nodes, for the table in `onnx_operators.py`."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from rltrain.export.graph import Graph, Value


def linear(graph: Graph, out: Value, x: Value, weight: Value | Tensor, bias: Value | Tensor | None = None) -> Value:
    """Use Gemm for constant weights, and MatMul otherwise, as Barracuda's Gemm takes only constants."""
    if isinstance(weight, Tensor) and isinstance(bias, Tensor) and (len(x.shape), weight.ndim) == (2, 2):
        return graph.add("Gemm", x, weight, bias, alpha=1.0, beta=1.0, transB=1)
    if isinstance(weight, Tensor):
        weight = weight.t()
    elif len(weight.shape) == 2:
        weight = graph.add("Transpose", weight, perm=[1, 0])
    product = graph.add("MatMul", x, weight)
    return product if bias is None else graph.add("Add", bias, product)


def convolution(
    graph: Graph,
    out: Value,
    x: Value,
    weight: Value | Tensor,
    bias: Value | Tensor | None,
    stride: list[int],
    padding: list[int],
    dilation: list[int],
    transposed: bool,
    output_padding: list[int],
    groups: int,
) -> Value:
    if transposed:
        raise NotImplementedError("that is transposed")
    return graph.add(
        "Conv",
        *([x, weight] if bias is None else [x, weight, bias]),
        kernel_shape=weight.shape[2:],
        strides=_per_axis(x, stride),
        pads=_per_axis(x, padding) * 2,
        dilations=_per_axis(x, dilation),
        group=groups,
    )


def batch_norm(
    graph: Graph,
    out: Value,
    x: Value,
    weight: Tensor | None,
    bias: Tensor | None,
    mean: Tensor,
    variance: Tensor,
    training: bool,
    momentum: float,
    eps: float,
    *_: Any,
) -> Value:
    if training:
        raise NotImplementedError("without running statistics")
    weight = torch.ones_like(mean) if weight is None else weight
    bias = torch.zeros_like(mean) if bias is None else bias
    return graph.add("BatchNormalization", x, weight, bias, mean, variance, epsilon=eps)


def lstm(graph: Graph, out: Value, x: Value, state: list[Value], weights: list[Tensor], *options: Any) -> list[Value]:
    """Translate a one-layer, forward LSTM. `rewrites.py` splits other LSTMs into such layers."""
    has_biases, *_, batch_first = options
    if len(weights) != (4 if has_biases else 2):
        raise NotImplementedError("with a projection")
    # From torch's order of the gates (input, forget, cell, output) to ONNX's, with an axis for the direction.
    ordered = [each.unflatten(0, (4, -1))[[0, 3, 1, 2]].flatten(0, 1)[None] for each in weights]
    size = weights[1].shape[1]
    bias = torch.cat(ordered[2:], dim=1) if has_biases else torch.zeros(1, 8 * size)
    if batch_first:
        x = graph.add("Transpose", x, perm=[1, 0, 2])
    names = graph.add_with_outputs(3, "LSTM", x, *ordered[:2], bias, None, *state, hidden_size=size)
    steps, *last = (Value(name, x.dtype) for name in names)
    steps = graph.add("Squeeze", steps, axes=[1])
    return [graph.add("Transpose", steps, perm=[1, 0, 2]) if batch_first else steps, *last]


def pad(
    graph: Graph, out: Value, x: Value, sizes: list[int], mode: str = "constant", value: float | None = None
) -> Value:
    """Translate padding. `sizes` holds (before, after) pairs, starting with the last axis."""
    pairs = [*sizes, *[0] * (2 * len(x.shape) - len(sizes))]
    pads = [*pairs[-2::-2], *pairs[::-2]]
    if mode == "constant":
        return graph.add("Pad", graph.cast(x, torch.float32), mode=mode, pads=pads, value=float(value or 0))
    return graph.add("Pad", x, mode={"reflect": "reflect", "replicate": "edge"}[mode], pads=pads)


def max_pool(
    graph: Graph,
    out: Value,
    x: Value,
    kernel: Sequence[int],
    stride: Sequence[int] = (),
    padding: Sequence[int] = (0,),
    dilation: Sequence[int] = (1,),
    ceil_mode: bool = False,
) -> Value:
    if set(dilation) != {1}:
        raise NotImplementedError("with dilation")
    return graph.add("MaxPool", x, **_window(out, x, kernel, stride, padding))


def avg_pool(
    graph: Graph,
    out: Value,
    x: Value,
    kernel: Sequence[int],
    stride: Sequence[int] = (),
    padding: Sequence[int] = (0,),
    ceil_mode: bool = False,
    counts_padding: bool = True,
) -> Value:
    window = _window(out, x, kernel, stride, padding)
    # Unity's pooling leaves padding out of the average, so pad with zeros in a separate node.
    if counts_padding and any(padding):
        zeros = _per_axis(x, padding)
        window["pads"] = [total - each for total, each in zip(window["pads"], zeros * 2, strict=True)]
        x = graph.add("Pad", x, mode="constant", pads=[0, 0, *zeros] * 2, value=0.0)
    return graph.add("AveragePool", x, **window)


def _window(out: Value, x: Value, *settings: Sequence[int]) -> dict[str, Any]:
    """Return a pooling node's attributes. Opset 9 has no `ceil_mode`, so padding at the end gives the same size."""
    kernel, stride, before = (_per_axis(x, each or settings[0]) for each in settings)
    axes: Any = zip(out.shape[2:], x.shape[2:], kernel, stride, before, strict=True)
    after = [max(start, (count - 1) * step + width - size - start) for count, size, width, step, start in axes]
    return {"kernel_shape": kernel, "strides": stride, "pads": before + after}


def _per_axis(x: Value, setting: Sequence[int]) -> list[int]:
    """Expand a setting to one number for each spatial axis, as torch accepts a single number for all."""
    axes = len(x.shape) - 2
    if len(setting) not in (1, axes) or not axes:
        raise NotImplementedError("without an axis for channels")
    return list(setting) * (axes // len(setting))
