"""Rewrites torch operators that ONNX opset 9 or Unity lacks, using only those in `onnx_operators.py`.

A key is an ATen name, with or without an overload. A rewrite that returns NotImplemented leaves the call unchanged.
Operators that torch decomposes itself, such as `chunk` or `gru_cell`, need no entry.
"""

import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional


def _divide(x: Tensor, y: Any, rounding_mode: str | None = None) -> Tensor:
    quotient = x / y
    if rounding_mode == "trunc":
        return torch.where(quotient < 0, quotient.ceil(), quotient.floor())
    return quotient.floor() if rounding_mode else quotient


def _equal(x: Tensor, y: Any) -> Any:
    """Compare floats with < and >, as Equal in opset 9 takes only integers."""
    return ~((x < y) | (x > y)) if torch.result_type(x, y).is_floating_point else NotImplemented


def _logit(x: Tensor, eps: float | None = None) -> Tensor:
    x = x if eps is None else x.clamp(eps, 1 - eps)
    return (x / (1 - x)).log()


def _gelu(x: Tensor, approximate: str = "none") -> Tensor:
    if approximate == "tanh":
        return 0.5 * x * (1 + (math.sqrt(2 / math.pi) * (x + 0.044715 * x * x * x)).tanh())
    return 0.5 * x * (1 + (x / math.sqrt(2)).erf())


def _softplus(x: Tensor, beta: float = 1, threshold: float | None = None) -> Any:
    if beta == 1 and threshold is None:
        return NotImplemented
    return functional.softplus(x * beta) / beta


def _extreme(values: Callable[..., Tensor], places: Callable[..., Tensor]) -> Callable[..., tuple[Tensor, Tensor]]:
    return lambda x, dim, keepdim=False: (values(x, dim, keepdim), places(x, dim, keepdim))


def _variance(x: Tensor, dim: Any = None, correction: float | None = None, keepdim: bool = False) -> Tensor:
    squares = (x - x.mean(dim, keepdim=True)).square().sum(dim, keepdim=keepdim)
    # A tensor, so that export can make it depend on the batch size.
    count = torch.ones(()) * (x.numel() // squares.numel())
    return squares / (count - (1 if correction is None else correction))


def _norm(x: Tensor, order: float = 2, dim: Any = None, keepdim: bool = False, dtype: Any = None) -> Tensor:
    if math.isinf(order):
        return (torch.amax if order > 0 else torch.amin)(x.abs(), dim or [], keepdim)
    return (x.abs() ** order).sum(dim, keepdim) ** (1 / order) if order else (x != 0).sum(dim, keepdim)


def _transpose(x: Tensor, first: int = 0, second: int = -1) -> Tensor:
    swap = {first % x.ndim: second, second % x.ndim: first} if x.ndim else {}
    return x.permute([swap.get(axis, axis) for axis in range(x.ndim)])


def _split(x: Tensor, sizes: int | list[int], dim: int = 0) -> list[Tensor]:
    length = x.shape[dim]
    ends = [*range(sizes, length, sizes), length] if isinstance(sizes, int) else itertools.accumulate(sizes)
    return [x.narrow(dim, start, end - start) for start, end in itertools.pairwise([0, *ends])]


def _roll(x: Tensor, shifts: list[int], dims: Sequence[int] = ()) -> Tensor:
    if not dims:
        return x.flatten().roll(shifts, 0).reshape(x.shape)
    for shift, dim in zip(shifts, dims, strict=True):
        x = x.index_select(dim, (torch.arange(x.shape[dim]) - shift) % x.shape[dim])
    return x


def _flip(x: Tensor, dims: list[int]) -> Tensor:
    for dim in dims:
        x = x.index_select(dim, torch.arange(x.shape[dim] - 1, -1, -1))
    return x


def _unfold(x: Tensor, dim: int, size: int, step: int) -> Tensor:
    windows = [x.narrow(dim, start, size).movedim(dim, -1) for start in range(0, x.shape[dim] - size + 1, step)]
    return torch.stack(windows, dim % x.ndim)


def _index(x: Tensor, indices: list[Tensor | None]) -> Any:
    """Flatten the indexed axes into one, and select from it. As in NumPy, non-adjacent axes move to the front."""
    given = {axis: index for axis, index in enumerate(indices) if index is not None}
    if any(index.dtype in (torch.bool, torch.uint8) for index in given.values()):
        return NotImplemented
    places = torch.zeros((), dtype=torch.int64)
    for axis, index in given.items():
        places = places * x.shape[axis] + torch.where(index < 0, index + x.shape[axis], index)
    first = min(given) if max(given) - min(given) < len(given) else 0
    together = list(range(first, first + len(given)))
    joined = x.movedim(list(given), together).flatten(first, together[-1])
    picked = joined.index_select(first, places.flatten())
    return picked.reshape(*joined.shape[:first], *places.shape, *joined.shape[first + 1 :])


def _gather(x: Tensor, dim: int, index: Tensor, **_: Any) -> Tensor:
    index = index.transpose(dim, -1)
    choices = x.transpose(dim, -1)[tuple(slice(size) for size in index.shape[:-1])]
    is_chosen = index[..., None] == torch.arange(x.shape[dim])
    return torch.where(is_chosen, choices[..., None, :], 0).sum(dim=-1).transpose(dim, -1)


def _one_hot(x: Tensor, classes: int = -1) -> Any:
    return x[..., None] == torch.arange(classes) if classes > 0 else NotImplemented


def _randint(noise: Tensor, *bounds: int) -> Tensor:
    low, high = (0, *bounds)[-2:]
    return (noise * (high - low)).floor() + low


def _layer_norm(
    x: Tensor, shape: list[int], weight: Any = None, bias: Any = None, eps: float = 1e-5, *_: Any
) -> Tensor:
    dims = list(range(-len(shape), 0))
    centered = x - x.mean(dims, keepdim=True)
    x = centered / ((centered * centered).mean(dims, keepdim=True) + eps).sqrt()
    x = x if weight is None else x * weight
    return x if bias is None else x + bias


def _attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mask: Any = None,
    dropout: float = 0,
    causal: bool = False,
    **options: Any,
) -> Any:
    if dropout or options.get("enable_gqa"):
        return NotImplemented
    # Scale the key before transposing it. Two transposes in a row would be merged into one that Barracuda, Unity's
    # older inference engine, gets wrong.
    scores = query @ (key * (options.get("scale") or query.shape[-1] ** -0.5)).mT
    if causal:
        mask = torch.ones(scores.shape[-2:], dtype=torch.bool).tril()
    if mask is not None:
        scores = scores.where(mask, -math.inf) if mask.dtype == torch.bool else scores + mask
    return scores.softmax(dim=-1) @ value


def _lstm(x: Tensor, state: list[Tensor], weights: list[Tensor], *options: Any) -> Any:
    """Split an LSTM into one-layer, forward LSTMs, the only kind that Barracuda runs."""
    has_biases, layers, _, _, bidirectional, batch_first = options
    if layers == 1 and not bidirectional:
        return NotImplemented
    each = len(weights) // len(state[0])
    ends: list[Sequence[Tensor]] = []
    for _ in range(layers):
        outputs = []
        for flipped in ([], [int(batch_first)])[: 1 + bidirectional]:
            index = len(ends)
            start = [half[index : index + 1] for half in state]
            own = weights[index * each : (index + 1) * each]
            output, *end = torch.lstm(x.flip(flipped), start, own, has_biases, 1, 0.0, False, False, batch_first)
            outputs.append(output.flip(flipped))
            ends.append(end)
        x = torch.cat(outputs, dim=2)
    return x, *(torch.cat(halves) for halves in zip(*ends, strict=True))


def _circular_pad(x: Tensor, sizes: list[int], mode: str = "constant", value: Any = None) -> Any:
    if mode != "circular":
        return NotImplemented
    for dim, before, after in zip(itertools.count(-1, -1), sizes[::2], sizes[1::2], strict=False):
        x = x.index_select(dim, torch.arange(-before, x.shape[dim] + after) % x.shape[dim])
    return x


def _adaptive(kind: str) -> Callable[..., Any]:
    def rewrite(x: Tensor, counts: list[int]) -> Any:
        """Use plain pooling, if the input divides evenly into the output's size."""
        kernel = [size // count for size, count in zip(x.shape[-len(counts) :], counts, strict=True)]
        if math.prod(kernel) * math.prod(counts) != x.shape[-len(counts) :].numel():
            return NotImplemented
        return getattr(functional, f"{kind}_pool{len(counts)}d")(x, kernel)

    return rewrite


REWRITES: dict[str, Callable[..., Any]] = {
    # Arithmetic
    "add": lambda x, y, alpha=1: NotImplemented if alpha == 1 else x + y * alpha,
    "sub": lambda x, y, alpha=1: NotImplemented if alpha == 1 else x - y * alpha,
    # Multiply and add, as subtracting a tensor from a constant is unreliable in Unity.
    "rsub": lambda x, y, alpha=1: x * -alpha + y,
    "addcmul": lambda x, y, z, value=1: x + y * z * value,
    "lerp": lambda start, end, weight: start + weight * (end - start),
    "div.Tensor_mode": _divide,
    "div.Scalar_mode": _divide,
    "floor_divide": lambda x, y: _divide(x, y, "floor"),
    "remainder": lambda x, y: x - _divide(x, y, "floor") * y,
    "__lshift__": lambda x, bits: x * 2**bits,
    "__rshift__": lambda x, bits: x // 2**bits,
    "ceil": lambda x: -(-x).floor(),
    "rsqrt": lambda x: x.sqrt().reciprocal(),
    "log1p": lambda x: (x + 1).log(),
    "log2": lambda x: x.log() / math.log(2),
    "log10": lambda x: x.log() / math.log(10),
    "logit": _logit,
    "xlogy": lambda x, y: torch.where(x == 0, 0, x * torch.as_tensor(y).log()),
    "clamp_min": lambda x, low: x.clamp(min=low),
    "clamp_max": lambda x, high: x.clamp(max=high),
    "addmm": lambda bias, x, y, beta=1, alpha=1: bias * beta + x @ y * alpha,
    "baddbmm": lambda bias, x, y, beta=1, alpha=1: bias * beta + x @ y * alpha,
    # Comparisons
    "eq": _equal,
    "ne": lambda x, y: ~(x == y),
    "ge": lambda x, y: ~(x < y),
    "le": lambda x, y: ~(x > y),
    "masked_fill": lambda x, mask, value: torch.where(mask, value, x),
    # Activations
    "silu": lambda x: x * x.sigmoid(),
    "mish": lambda x: x * functional.softplus(x).tanh(),
    "gelu": _gelu,
    "glu": lambda x, dim=-1: x.chunk(2, dim)[0] * x.chunk(2, dim)[1].sigmoid(),
    "softplus": _softplus,
    "log_sigmoid": lambda x: -functional.softplus(-x),
    "hardtanh": lambda x, low=-1, high=1: x.clamp(low, high),
    "hardshrink": lambda x, limit=0.5: x.where(x.abs() > limit, 0),
    "softshrink": lambda x, limit=0.5: x - x.clamp(-limit, limit),
    "threshold": lambda x, limit, value: x.where(x > limit, value),
    "rrelu": lambda x, low=1 / 8, high=1 / 3, training=False: (
        NotImplemented if training else functional.leaky_relu(x, (low + high) / 2)
    ),
    # Reductions
    "max.default": torch.amax,
    "min.default": torch.amin,
    "max.dim": _extreme(torch.amax, torch.argmax),
    "min.dim": _extreme(torch.amin, torch.argmin),
    "aminmax": lambda x, dim=(), keepdim=False: (x.amin(dim, keepdim), x.amax(dim, keepdim)),
    "any": lambda x, dim=None, keepdim=False: x.bool().sum(dim, keepdim) > 0,
    "all": lambda x, dim=None, keepdim=False: (~x.bool()).sum(dim, keepdim) < 1,
    "var.correction": _variance,
    "std.correction": lambda *args, **options: _variance(*args, **options).sqrt(),
    "var_mean.correction": lambda x, dim=None, correction=None, keepdim=False: (
        _variance(x, dim, correction, keepdim),
        x.mean(dim, keepdim),
    ),
    "std_mean.correction": lambda x, dim=None, correction=None, keepdim=False: (
        _variance(x, dim, correction, keepdim).sqrt(),
        x.mean(dim, keepdim),
    ),
    "linalg_vector_norm": _norm,
    "norm": lambda x, order=2, *args, **_: _norm(x, 2 if order is None else order, *args),
    # Reshaping and indexing
    "t": _transpose,
    "transpose": _transpose,
    "split": _split,
    "split_with_sizes": _split,
    "unsafe_split": _split,
    "unsafe_split_with_sizes": _split,
    "unbind": lambda x, dim=0: [x.select(dim, index) for index in range(x.shape[dim])],
    "stack": lambda tensors, dim=0: torch.cat([each.unsqueeze(dim) for each in tensors], dim),
    "copy": lambda x, source, *_: source.expand_as(x),
    "fill": lambda x, value: torch.as_tensor(value).expand_as(x),
    "roll": _roll,
    "flip": _flip,
    "unfold": _unfold,
    "index": _index,
    "index_select": lambda x, dim, index: NotImplemented if index.ndim else x.index_select(dim, index[None]),
    "take": lambda x, index: x.flatten()[index],
    "embedding": lambda weight, index, *_: weight[index],
    "gather": _gather,
    "one_hot": _one_hot,
    # Random numbers
    "bernoulli": lambda x, chance=None, **_: (
        torch.rand_like(x, dtype=torch.float32) < (x if chance is None else chance)
    ),
    "randint": lambda *args, **_: _randint(torch.rand(args[-1]), *args[:-1]),
    "randint_like": lambda x, *bounds, **_: _randint(torch.rand(x.shape), *bounds),
    # Layers
    "layer_norm": _layer_norm,
    "scaled_dot_product_attention": _attention,
    "lstm.input": _lstm,
    "pad": _circular_pad,
    "constant_pad_nd": lambda x, sizes, value=0: functional.pad(x, sizes, value=value),
    **{f"adaptive_{kind}_pool{axes}d": _adaptive(kind) for kind in ("avg", "max") for axes in (1, 2, 3)},
    **{f"max_pool{axes}d_with_indices": getattr(torch, f"max_pool{axes}d") for axes in (1, 2, 3)},
}
