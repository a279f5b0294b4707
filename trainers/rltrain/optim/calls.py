"""Lists the operators that a function calls, with the tensors that each reads and writes."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.utils._python_dispatch import TorchDispatchMode

Kernel = Callable[[], Any]  # repeats a recorded call, and writes the result to the same memory
_BLANKS = {"empty", "empty_like", "new_empty"}
_CONSTANTS = {"ones", "ones_like", "zeros", "zeros_like", "new_zeros", "new_ones", "scalar_tensor", "arange"}

# The operators that are safe to record and replay. Their results depend only on their arguments and torch's random
# state, and they have no side effects, unlike batch normalization. Each name also covers the operator's in-place form
# and its backward pass.
_NAMES = """
    empty empty_like new_empty ones ones_like new_ones zeros zeros_like new_zeros full full_like new_full
    scalar_tensor arange linspace eye fill zero copy _to_copy clone detach lift_fresh
    _unsafe_view unsafe_split squeeze unsqueeze t transpose slice select cat stack repeat flip roll
    constant_pad_nd tril triu masked_fill gather scatter scatter_add index index_put index_select index_add embedding
    embedding_dense sum mean var std var_mean std_mean amax amin max min argmax argmin all any cumsum logsumexp
    linalg_vector_norm sort topk searchsorted bucketize
    mm bmm addmm baddbmm mv dot convolution max_pool2d_with_indices avg_pool2d mkldnn_rnn_layer
    native_layer_norm _softmax _log_softmax _scaled_dot_product_flash_attention_for_cpu
    relu threshold leaky_relu elu gelu mish silu softplus hardtanh log_sigmoid floor_divide
    mse_loss huber_loss smooth_l1_loss nll_loss binary_cross_entropy_with_logits
    rand rand_like randn randn_like randint randint_like randperm normal uniform bernoulli exponential multinomial
    _cudnn_rnn _thnn_fused_lstm_cell _thnn_fused_gru_cell _scaled_dot_product_efficient_attention
"""
_SUFFIXES = ("", "_", "_forward", "_backward", "_backward_data")
_REPLAYABLE = frozenset(name + suffix for name in _NAMES.split() for suffix in _SUFFIXES)


class Call(NamedTuple):
    """One recorded call of a torch operator."""

    operator: Any
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    result: Any

    @property
    def name(self) -> str:
        return self.operator.overloadpacket.__name__

    @property
    def is_in_place(self) -> bool:
        return self.operator._schema.is_mutable


class Recorder(TorchDispatchMode):
    """A context manager that records each operator call, and the memory address of each parameter."""

    def __init__(self) -> None:
        super().__init__()
        self.calls: list[Call] = []
        self.weights: dict[Tensor, int] = {}

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # returning True would make torch import Dynamo, which takes seconds

    def __torch_dispatch__(self, operator: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        self.weights |= {each: each.data_ptr() for each in args if isinstance(each, nn.Parameter)}
        # Keep separate views of the arguments, because an operator may change a tensor's shape in place.
        frozen_args, frozen_kwargs = map_tensors(Tensor.detach, (args, kwargs))
        result = operator(*args, **kwargs)
        self.calls.append(Call(operator, frozen_args, frozen_kwargs, map_tensors(Tensor.detach, result)))
        return result


def overwritten_by(calls: list[Call]) -> set[int]:
    """Returns the addresses of the storages that the calls change in place."""
    return memories_in([(call.args[:1], call.kwargs, call.result) for call in calls if call.is_in_place])


def leaves_in(tree: Any) -> list[Any]:
    """List the values in nested lists, tuples and dicts."""
    if not isinstance(tree, list | tuple | dict):
        return [tree]
    return [leaf for item in (tree.values() if isinstance(tree, dict) else tree) for leaf in leaves_in(item)]


def tensors_in(tree: Any) -> list[Tensor]:
    return [each for each in leaves_in(tree) if isinstance(each, Tensor)]


def map_tensors(change: Callable[[Tensor], Any], tree: Any) -> Any:
    """Returns an operator's arguments or results, with `change(tensor)` in place of each tensor."""
    if isinstance(tree, dict):
        return {key: map_tensors(change, item) for key, item in tree.items()}
    if isinstance(tree, list | tuple):
        return type(tree)([map_tensors(change, item) for item in tree])
    return change(tree) if isinstance(tree, Tensor) else tree


def memories_in(tree: Any) -> set[int]:
    return {memory_of(each) for each in tensors_in(tree)}


def memory_of(tensor: Tensor) -> int:
    """Returns the address of the tensor's storage, which all its views share."""
    return tensor.untyped_storage().data_ptr()


def work_in(calls: list[Call], result: Any) -> Iterator[Call]:
    """Yields the calls that must run again in a replay. Views, allocations and constants are needed only once."""
    # The result counts as overwritten, because the caller may write to it, as gradient clipping does.
    overwritten = overwritten_by(calls) | memories_in(result)
    fixed: set[int] = set()
    for call in calls:
        read = memories_in((call.args, call.kwargs))
        written = {memory_of(each) for each in tensors_in(call.result) if each.numel()} - read
        is_constant = call.name in _CONSTANTS or (read <= fixed and _is_arithmetic(call))
        if call.is_in_place:
            if torch.Tag.inplace_view not in call.operator.tags:
                yield call
        elif is_constant and written.isdisjoint(overwritten):
            fixed |= written
        elif written and call.name not in _BLANKS:
            yield call


def _is_arithmetic(call: Call) -> bool:
    return torch.Tag.pointwise in call.operator.tags and torch.Tag.nondeterministic_seeded not in call.operator.tags


def is_replayable(operator: Any) -> bool:
    """Whether the operator is one of torch's views or elementwise functions, or is in `_NAMES`."""
    if operator.namespace != "aten":
        return False
    return operator.is_view or torch.Tag.pointwise in operator.tags or operator.overloadpacket.__name__ in _REPLAYABLE
