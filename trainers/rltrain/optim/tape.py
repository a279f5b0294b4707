"""Records the torch operators that a function calls, and replays them without running its Python code.

For a small network, Python, autograd, views and allocation cost more than the arithmetic. A replay has none of them:
each kernel writes into the tensor that it filled when it was recorded.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from rltrain.optim.calls import (
    Call,
    Kernel,
    Recorder,
    is_replayable,
    leaves_in,
    memories_in,
    memory_of,
    overwritten_by,
    tensors_in,
    work_in,
)
from rltrain.optim.numpy_kernels import in_numpy
from rltrain.optim.torch_kernels import as_cuda_graph, run_in_torch

# Elementwise calls on up to this many numbers are replayed in NumPy, which is quicker for them than torch. A negative
# limit turns NumPy off, which makes replays bit-exact for tests.
NUMPY_LIMIT = 4096


class NotRepeatable(Exception):
    """Raised if a function cannot be replayed, because its calls depend on more than its tensors' shapes."""


class Tape:
    """A recording of one call of a function. `result` is its return value, whose tensors each replay overwrites."""

    def __init__(self, function: Callable[..., Any], inputs: Sequence[Tensor | np.ndarray]) -> None:
        self._inputs = [torch.as_tensor(each).clone() for each in inputs]
        with Recorder() as recorder:
            self.result = function(*self._inputs)
        self._calls = recorder.calls
        self._weights = list(recorder.weights)
        self._addresses = list(recorder.weights.values())
        self._kernels: list[Kernel] | None = None

    def require_same_as(self, other: Tape) -> None:
        """Raises `NotRepeatable` unless both recordings made the same calls, with the same Python numbers."""
        if culprit := next(filter(_depends_on_values, self._calls), None):
            raise NotRepeatable(f"it depends on a tensor's values, through {culprit.name}")
        literals = memories_in([call.result for call in self._calls if call.name == "lift_fresh"])
        if literals & overwritten_by(self._calls):
            raise NotRepeatable("it writes to a tensor that it made from Python numbers")
        if self._signature != other._signature:
            raise NotRepeatable("it reads a Python number or an array that changes")

    def require_known_operators(self) -> None:
        if unknown := sorted({call.name for call in self._calls if not is_replayable(call.operator)}):
            raise NotRepeatable(f"it uses {', '.join(unknown)}, which is not known to be safe to replay")

    @np.errstate(all="ignore")
    def replay(self, inputs: Sequence[Tensor | np.ndarray]) -> Any:
        """Repeats the recorded calls on new inputs, and returns `result`. An array counts as a tensor on the CPU."""
        if list(map(Tensor.data_ptr, self._weights)) != self._addresses:
            raise NotRepeatable("its weights are replaced, and not changed in place")
        with torch._C._AutoDispatchBelowADInplaceOrView():
            for index, given in enumerate(inputs):
                if isinstance(given, np.ndarray):
                    self._input_arrays[index][...] = given
                else:
                    self._inputs[index].copy_(given)
            if self._kernels is None:
                self._kernels = self._run_and_bind()
            else:
                for kernel in self._kernels:
                    kernel()
        return self.result

    def _run_and_bind(self) -> list[Kernel]:
        """Does the first replay, choosing NumPy or torch for each call. Returns the functions for later replays."""
        device = self._inputs[0].device
        kernels = []
        for call in work_in(self._calls, self.result):
            steps = in_numpy(call, NUMPY_LIMIT)
            for step in steps:
                step()
            kernels += steps or [run_in_torch(call)]
        return [as_cuda_graph(kernels, device)] if device.type == "cuda" else kernels

    @functools.cached_property
    def _input_arrays(self) -> list[np.ndarray]:
        return [each.detach().numpy() for each in self._inputs]

    @functools.cached_property
    def nbytes(self) -> int:
        """The approximate memory that the tape keeps."""
        results = tensors_in([call.result for call in self._calls])
        return sum({memory_of(each): each.untyped_storage().nbytes() for each in results}.values())

    @functools.cached_property
    def _signature(self) -> list[Any]:
        """The calls in a form that is equal for two recordings of the same computation.

        Inputs and intermediate results are identified by their order, and other tensors by their address.
        """
        places = {memory_of(each): f"input {index}" for index, each in enumerate(self._inputs)}

        def described(value: Any) -> Any:
            if not isinstance(value, Tensor):
                return value
            return value.shape, value.storage_offset(), places.get(memory_of(value), memory_of(value))

        entries: list[Any] = []
        for index, call in enumerate(self._calls):
            is_literal = call.name == "lift_fresh"  # as in torch.tensor(0.5)
            arguments = call.args[0].tolist() if is_literal else map(described, leaves_in((call.args, call.kwargs)))
            entries.append((call.operator, arguments if is_literal else list(arguments)))
            found = set() if is_literal else memories_in((call.args, call.kwargs))
            places |= dict.fromkeys(memories_in(call.result) - found, f"result {index}")
        return [entries, list(map(described, leaves_in(self.result)))]


def _depends_on_values(call: Call) -> bool:
    if call.name == "_to_copy":  # a CUDA graph cannot copy to or from the CPU
        return call.args[0].device != call.result.device
    if call.name in ("index", "index_put", "index_put_"):  # these have a fixed shape, unless a mask picks the rows
        return any(each.dtype == torch.bool for each in tensors_in(call.args[1]))
    return not {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape}.isdisjoint(call.operator.tags)
