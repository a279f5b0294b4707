"""Replays a recorded torch call with the least overhead: in place, or writing into the recorded result."""

import contextlib
import functools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from rltrain.optim.calls import Call, Kernel

# These in-place methods draw the same random numbers without allocating a tensor.
_DRAWS = {"randn_like": Tensor.normal_, "rand_like": Tensor.uniform_}


def run_in_torch(call: Call) -> Kernel:
    """Runs the call once, and returns a function that repeats it."""
    operator, args, kwargs, result = call
    # Prefer functions such as `Tensor.add_` to `torch.ops`, as they parse their arguments faster.
    if call.is_in_place:
        with contextlib.suppress(AttributeError, TypeError):
            return _run(getattr(Tensor, call.name), *args, **kwargs)
        return _run(operator, *args, **kwargs)
    if call.name in _DRAWS and not kwargs.get("generator"):
        return _run(_DRAWS[call.name], result)
    if call.name == "relu":  # the `out` form of relu allocates a new tensor and copies it
        return _run(torch.clamp_min, *args, 0, out=result)
    # Losses such as `mse_loss` cannot use `out`, because they would resize it. Call them normally, and copy the result.
    if call.name.endswith("_loss") or not isinstance(result, Tensor) or not (variant := _out_variant(operator)):
        return _run(_copy_results, call)
    with contextlib.suppress(AttributeError, TypeError):
        function = getattr(torch._C._VariableFunctions, call.name, None) or getattr(torch._C._nn, call.name)
        return _run(function, *args, **kwargs, out=result)
    return _run(variant, *args, **kwargs, **{variant._schema.arguments[-1].name: result})


def as_cuda_graph(kernels: list[Kernel], device: torch.device) -> Kernel:
    """Returns a function that replays the kernels as one CUDA graph. Capturing does not run them."""
    graph = torch.cuda.CUDAGraph()
    with (
        torch.cuda.device(device),
        torch.cuda.stream(torch.cuda.current_stream()),  # restores the stream, which a failed capture does not do
        torch.cuda.graph(graph, stream=torch.cuda.Stream(), capture_error_mode="thread_local"),
    ):
        for kernel in kernels:
            kernel()
    return graph.replay


def _run(function: Any, /, *args: Any, **kwargs: Any) -> Kernel:
    kernel = functools.partial(function, *args, **kwargs)
    kernel()
    return kernel


@functools.cache
def _out_variant(operator: Any) -> Any:
    """Returns the operator's overload with an `out` argument, or None."""

    def parameters(arguments: Sequence[Any]) -> list[tuple[str, str]]:
        return [(each.name, str(each.type)) for each in arguments]

    for name in operator.overloadpacket.overloads():
        variant = getattr(operator.overloadpacket, name)
        *others, last = variant._schema.arguments or [None]
        if last and last.is_out and parameters(others) == parameters(operator._schema.arguments):
            return variant
    return None


def _copy_results(call: Call) -> None:
    fresh = call.operator(*call.args, **call.kwargs)
    if isinstance(fresh, Tensor):
        call.result.copy_(fresh)
    else:
        _copy_each(call.result, fresh)


def _copy_each(targets: Sequence[Any], sources: Sequence[Any]) -> None:
    for target, source in zip(targets, sources, strict=True):
        if isinstance(target, Tensor):
            target.copy_(source)
        elif isinstance(target, list | tuple):  # as in the result of cuDNN's recurrent backward pass
            _copy_each(target, source)
