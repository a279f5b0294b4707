"""Records the kernels that a function calls, and calls them again without the function.

For a small network, Python, autograd, views and allocation cost more than the arithmetic. A replay
has none of them: each kernel writes into the tensor that it filled when it was recorded.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

from rltrain.optim.operators import is_replayable

Kernel = Callable[[], Any]

# On a few thousand numbers, NumPy takes a fraction of torch's time.
NUMPY_LIMIT = 4096
_UFUNCS: dict[str, np.ufunc] = {"add": np.add, "sub": np.subtract, "mul": np.multiply, "div": np.divide}
_UFUNCS |= {"neg": np.negative, "abs": np.abs, "sqrt": np.sqrt, "exp": np.exp, "tanh": np.tanh}
_BLANKS = {"empty", "empty_like", "new_empty"}
_CONSTANTS = {"ones", "ones_like", "zeros", "zeros_like", "new_zeros", "new_ones", "scalar_tensor", "arange"}


class NotRepeatable(Exception):
    """What the function does depends on more than its tensors' shapes."""


class _Call(NamedTuple):
    """One operator as it was called, with the tensors that it read and wrote."""

    operator: Any
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    result: Any

    @property
    def name(self) -> str:
        return self.operator.overloadpacket.__name__


class Tape:
    """Making one runs the function once. `result` is what it returned, and each replay overwrites its tensors."""

    def __init__(self, function: Callable[..., Any], inputs: Sequence[Tensor]) -> None:
        self._inputs = [each.clone() for each in inputs]
        with _Recorder() as recorder:
            self.result = function(*self._inputs)
        self._calls = recorder.calls
        self._weights = list(recorder.weights)
        self._addresses = list(recorder.weights.values())
        self._kernels: list[Kernel] | None = None

    def require_same_as(self, other: Tape) -> None:
        """Two runs on different inputs must have made the same calls, with the same Python numbers."""
        if culprit := next(filter(_depends_on_values, self._calls), None):
            raise NotRepeatable(f"it depends on a tensor's values, through {culprit.name}")
        if any(call.name == "lift_fresh" and _memory(call.result) in self._overwritten for call in self._calls):
            raise NotRepeatable("it writes to a tensor that it made from Python numbers")
        if self._signature != other._signature:
            raise NotRepeatable("it reads a Python number or an array that changes")

    def require_known_operators(self) -> None:
        if unknown := sorted({call.name for call in self._calls if not is_replayable(call.operator)}):
            raise NotRepeatable(f"it uses {', '.join(unknown)}, which is not known to be safe to replay")

    def replay(self, inputs: Sequence[Tensor]) -> Any:
        if list(map(Tensor.data_ptr, self._weights)) != self._addresses:
            raise NotRepeatable("its weights are replaced, and not changed in place")
        with torch._C._AutoDispatchBelowADInplaceOrView(), np.errstate(all="ignore"):
            torch._foreach_copy_(self._inputs, list(inputs))
            if self._kernels is None:
                kernels = [_run_and_bind(call) for call in self._work()]
                self._kernels = [_as_cuda_graph(kernels, inputs[0].device)] if inputs[0].is_cuda else kernels
            else:
                for kernel in self._kernels:
                    kernel()
        return self.result

    def _work(self) -> Iterator[_Call]:
        """Views, allocations and constants are left out, as they still hold from the recording."""
        for call in self._calls:
            written = {_memory(each) for each in _tensors(call.result) if each.numel()}
            if call.operator._schema.is_mutable:
                is_work = torch.Tag.inplace_view not in call.operator.tags
            elif call.name in _BLANKS:
                is_work = False
            elif call.name in _CONSTANTS:
                is_work = bool(written & self._overwritten)
            else:
                is_work = bool(written - set(map(_memory, _tensors(call.args))))
            if is_work:
                yield call

    @functools.cached_property
    def nbytes(self) -> int:
        """What it keeps in memory, give or take the weights that it has views of."""
        results = _tensors([call.result for call in self._calls])
        return sum({_memory(each): each.untyped_storage().nbytes() for each in results}.values())

    @functools.cached_property
    def _overwritten(self) -> set[int]:
        mutations = [call for call in self._calls if call.operator._schema.is_mutable]
        return {_memory(each) for call in mutations for each in _tensors((call.args[:1], call.kwargs, call.result))}

    @functools.cached_property
    def _signature(self) -> list[Any]:
        """Tensors that the function made are known by their order, and those it found, by their address."""
        places = {_memory(each): f"input {index}" for index, each in enumerate(self._inputs)}

        def described(value: Any) -> Any:
            if not isinstance(value, Tensor):
                return value
            return value.shape, value.storage_offset(), places.get(_memory(value), _memory(value))

        entries: list[Any] = []
        for index, call in enumerate(self._calls):
            is_literal = call.name == "lift_fresh"  # as in torch.tensor(0.5)
            arguments = call.args[0].tolist() if is_literal else map(described, tree_leaves((call.args, call.kwargs)))
            entries.append((call.operator, arguments if is_literal else list(arguments)))
            found = set() if is_literal else set(map(_memory, _tensors((call.args, call.kwargs))))
            places |= {_memory(each): f"result {index}" for each in _tensors(call.result) if _memory(each) not in found}
        return [entries, list(map(described, tree_leaves(self.result)))]


class _Recorder(TorchDispatchMode):
    """While it is entered, notes each operator that runs, and where each parameter has its memory."""

    def __init__(self) -> None:
        super().__init__()
        self.calls: list[_Call] = []
        self.weights: dict[Tensor, int] = {}

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # or torch would take seconds to import it

    def __torch_dispatch__(self, operator: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        self.weights |= {each: each.data_ptr() for each in args if isinstance(each, nn.Parameter)}
        frozen_args, frozen_kwargs = _detached((args, kwargs))  # an operator may change a tensor's shape in place
        result = operator(*args, **kwargs)
        self.calls.append(_Call(operator, frozen_args, frozen_kwargs, _detached(result)))
        return result


def _run_and_bind(call: _Call) -> Kernel:
    """Makes the call in the quickest form that it has, and returns that form."""
    operator, args, kwargs, result = call
    if operator._schema.is_mutable:
        kernel: Kernel = functools.partial(operator, *args, **kwargs)
    elif in_numpy := _in_numpy(call):
        kernel = in_numpy
    elif call.name.endswith("_loss") or not isinstance(result, Tensor) or not (variant := _out_variant(operator)):
        # Given `out`, a loss such as `mse_loss` resizes it to hold the terms before it reduces them.
        kernel = functools.partial(_copy_results, call)
    else:
        try:  # torch's Python function parses its arguments faster than the operator does
            function = getattr(torch._C._VariableFunctions, call.name, None) or getattr(torch._C._nn, call.name)
            kernel = functools.partial(function, *args, **kwargs, out=result)
            kernel()
            return kernel
        except (AttributeError, TypeError):
            kernel = functools.partial(variant, *args, **kwargs, **{variant._schema.arguments[-1].name: result})
    kernel()
    return kernel


def _in_numpy(call: _Call) -> Kernel | None:
    tensors = _tensors((call.args, call.result))
    name = call.name
    if call.kwargs or not all(each.is_cpu and each.dtype == torch.float32 for each in tensors):
        return None
    if max(each.numel() for each in tensors) > NUMPY_LIMIT:
        return None
    arrays = tree_map_only(Tensor, Tensor.numpy, call.args)
    out = _tensors(call.result)[0].numpy()
    if name in _UFUNCS and _UFUNCS[name].nin == len(arrays):
        return functools.partial(_UFUNCS[name], *(np.asarray(each, np.float32) for each in arrays), out)
    if call.operator == torch.ops.aten.pow.Tensor_Scalar and arrays[1] in (1, 2):
        return functools.partial(np.square if arrays[1] == 2 else np.positive, arrays[0], out)
    if call.operator == torch.ops.aten.mean.default:
        return lambda: out.fill(np.add.reduce(arrays[0], None) / arrays[0].size)
    return None


@functools.cache
def _out_variant(operator: Any) -> Any:
    """The overload that takes the same arguments, and then a tensor to write to."""

    def parameters(arguments: Sequence[Any]) -> list[tuple[str, str]]:
        return [(each.name, str(each.type)) for each in arguments]

    for name in operator.overloadpacket.overloads():
        variant = getattr(operator.overloadpacket, name)
        *others, last = variant._schema.arguments or [None]
        if last and last.is_out and parameters(others) == parameters(operator._schema.arguments):
            return variant
    return None


def _copy_results(call: _Call) -> None:
    fresh = call.operator(*call.args, **call.kwargs)
    if isinstance(fresh, Tensor):
        call.result.copy_(fresh)
    else:
        for target, source in zip(tree_leaves(call.result), tree_leaves(fresh), strict=True):
            if isinstance(target, Tensor):
                target.copy_(source)


def _as_cuda_graph(kernels: list[Kernel], device: torch.device) -> Kernel:
    """Capturing runs nothing, so this comes after the kernels' first run."""
    graph = torch.cuda.CUDAGraph()
    with (
        torch.cuda.device(device),
        torch.cuda.stream(torch.cuda.current_stream()),  # a capture that fails does not switch back by itself
        torch.cuda.graph(graph, stream=torch.cuda.Stream(), capture_error_mode="thread_local"),
    ):
        for kernel in kernels:
            kernel()
    return graph.replay


def _depends_on_values(call: _Call) -> bool:
    if call.name == "_to_copy":  # a CUDA graph cannot copy to or from the CPU
        return call.args[0].device != call.result.device
    if call.name in ("index", "index_put", "index_put_"):  # these have a fixed shape, unless a mask picks the rows
        return any(each.dtype == torch.bool for each in _tensors(call.args[1]))
    return not {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape}.isdisjoint(call.operator.tags)


def _detached(tree: Any) -> Any:
    return tree_map_only(Tensor, Tensor.detach, tree)


def _tensors(tree: Any) -> list[Tensor]:
    return [each for each in tree_leaves(tree) if isinstance(each, Tensor)]


def _memory(tensor: Tensor) -> int:
    return tensor.untyped_storage().data_ptr()
