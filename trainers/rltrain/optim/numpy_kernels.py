"""Replays a recorded torch call in NumPy, on the same memory. For small tensors, that is quicker than torch.

Each function in `_FORMS` takes the output array, and then the operator's arguments. It returns the NumPy calls that
fill the array, or an empty list if it does not support those arguments.
"""

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from rltrain.optim.calls import Call, Kernel, map_tensors, tensors_in

# The largest matrix product, in multiplications, that runs in NumPy. For larger ones, OpenBLAS starts its own threads.
MAX_MULTIPLICATIONS = 1 << 18
MAX_STACKED_PRODUCTS = 4

_OTHER_DTYPES = {"where": [torch.bool, torch.float32, torch.float32], "logical_and_": [torch.bool, torch.bool]}
_UFUNCS: dict[str, np.ufunc] = {"add": np.add, "sub": np.subtract, "mul": np.multiply, "div": np.divide}
_UFUNCS |= {"neg": np.negative, "abs": np.abs, "sqrt": np.sqrt, "exp": np.exp, "tanh": np.tanh}
_UFUNCS |= {"gt": np.greater, "ge": np.greater_equal, "lt": np.less, "le": np.less_equal}


def in_numpy(call: Call, limit: int) -> list[Kernel]:
    """Returns NumPy calls that replace a torch call, or [] to keep torch, as for more than `limit` elements."""
    form = _FORMS.get(call.name)
    if not form or call.kwargs or limit < 0 or not isinstance(call.result, Tensor):
        return []
    tensors = tensors_in(call.args)
    dtypes = _OTHER_DTYPES.get(call.name, [torch.float32] * len(tensors))
    if [each.dtype for each in tensors] != dtypes or not all(each.is_cpu and each.numel() for each in tensors):
        return []
    if not call.result.is_contiguous() or (call.result.numel() > limit and form is not _product):
        return []
    return form(call.result.numpy(), *map_tensors(Tensor.numpy, call.args))


def _elementwise(ufunc: np.ufunc, out: np.ndarray, *operands: Any) -> list[Kernel]:
    if ufunc.nin != len(operands):
        return []
    return [partial(ufunc, *(np.asarray(each, np.float32) for each in operands), out)]


def _power(out: np.ndarray, base: Any, exponent: Any) -> list[Kernel]:
    if isinstance(exponent, np.ndarray) or exponent not in (1, 2):
        return []
    return _elementwise(np.square if exponent == 2 else np.positive, out, base)


def _clamp(out: np.ndarray, values: np.ndarray, low: Any = None, high: Any = None) -> list[Kernel]:
    low = np.asarray(-np.inf if low is None else low, np.float32)
    high = np.asarray(np.inf if high is None else high, np.float32)
    return [partial(np.maximum, values, low, out=out), partial(np.minimum, out, high, out=out)]


def _swish(out: np.ndarray, values: np.ndarray) -> list[Kernel]:
    """Returns the calls that compute x / (1 + exp(-x))."""
    return [
        partial(np.negative, values, out),
        partial(np.exp, out, out),
        partial(np.add, out, np.ones((), np.float32), out),
        partial(np.divide, values, out, out),
    ]


def _product(out: np.ndarray, left: np.ndarray, right: np.ndarray) -> list[Kernel]:
    """Returns NumPy calls for a matrix product. For a thin matrix, NumPy is up to ten times faster than torch."""
    if out.ndim == 3:
        if len(out) > MAX_STACKED_PRODUCTS:
            return []
        return [step for matrices in zip(out, left, right, strict=True) for step in _product(*matrices)]
    return [partial(left.dot, right, out)] if out.size * len(right) <= MAX_MULTIPLICATIONS else []


def _biased_product(out: np.ndarray, bias: np.ndarray, left: np.ndarray, right: np.ndarray) -> list[Kernel]:
    product = _product(out, left, right)
    return product and [*product, partial(np.add, out, bias, out)]


def _total(
    is_mean: bool, out: np.ndarray, values: np.ndarray, dims: Sequence[int] | None = None, *_: bool
) -> list[Kernel]:
    """Returns the calls for a sum or mean over the first or last axes.

    They multiply by a constant vector, which is faster than a reduction.
    """
    if not values.ndim or values.size > MAX_MULTIPLICATIONS // 4:
        return []
    axes = sorted(dim % values.ndim for dim in dims or range(values.ndim))
    count = math.prod(values.shape[axis] for axis in axes)
    if axes == list(range(values.ndim - len(axes), values.ndim)):
        matrix = values.reshape(-1, count)
    elif axes == list(range(len(axes))):
        matrix = values.reshape(count, -1).T
    else:
        return []
    # `reshape` made a copy, which would not see the values of later replays.
    if not np.may_share_memory(matrix, values):
        return []
    return [partial(matrix.dot, np.full(count, 1 / count if is_mean else 1, np.float32), out.reshape(-1))]


def _argmax(out: np.ndarray, values: np.ndarray, dim: int | None = None, keepdim: bool = False) -> list[Kernel]:
    return [partial(values.argmax, dim, out, keepdims=keepdim)] if values.ndim else []


def _where(out: np.ndarray, condition: np.ndarray, chosen: np.ndarray, other: np.ndarray) -> list[Kernel]:
    return [partial(out.__setitem__, ..., other), partial(np.copyto, out, chosen, where=condition)]


def _both(out: np.ndarray, left: np.ndarray, right: np.ndarray) -> list[Kernel]:
    return [partial(np.logical_and, left, right, out)]


def _cat(out: np.ndarray, parts: list[np.ndarray], dim: int = 0) -> list[Kernel]:
    return [partial(np.concatenate, parts, dim, out)]


def _stack(out: np.ndarray, parts: list[np.ndarray], dim: int = 0) -> list[Kernel]:
    return _cat(out, [np.expand_dims(each, dim) for each in parts], dim)


_FORMS: dict[str, Callable[..., list[Kernel]]] = {name: partial(_elementwise, each) for name, each in _UFUNCS.items()}
_FORMS |= {"pow": _power, "clamp": _clamp, "silu": _swish, "argmax": _argmax}
_FORMS |= {"mm": _product, "bmm": _product, "addmm": _biased_product, "baddbmm": _biased_product}
_FORMS |= {"sum": partial(_total, False), "mean": partial(_total, True)}
_FORMS |= {"where": _where, "logical_and_": _both, "cat": _cat, "stack": _stack}
