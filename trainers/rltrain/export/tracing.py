"""Converts a torch module to an ONNX model with a dynamic batch axis.

The module is traced at two batch sizes. A number that differs between the traces is a multiple of the batch size.

torch.export and make_fx trace the same way, but importing them takes longer than all the exports of a run.
"""

import collections
import contextlib
import contextvars
import copy
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import attrs
import numpy as np
import onnx
import torch
from torch import Tensor, nn
from torch.utils._python_dispatch import TorchDispatchMode

from rltrain.errors import ExportError, first_line
from rltrain.export.graph import Graph, Rows, Shape, Value, layout
from rltrain.export.onnx_operators import OPERATORS
from rltrain.export.rewrites import REWRITES
from rltrain.networks.distributions import IS_EXPORTING
from rltrain.optim.calls import memory_of

FEW_ROWS = 2  # the batch size of the first trace; not 1, as an axis of size 1 would broadcast
MORE_ROWS = 3


class Variable:
    """One version of a tensor. Each in-place write to the tensor starts a new version."""

    def __init__(self, tensor: Tensor) -> None:
        self.memory = tensor.detach()  # kept alive, so that no later tensor gets its address
        self.data = self.memory


class Call(NamedTuple):
    """One operator call, with a `Variable` in place of each tensor."""

    name: str
    args: Sequence[Any]
    kwargs: dict[str, Any]
    results: list[Variable]
    is_random: bool = False
    within: str = ""  # if this call is part of a larger operator, that operator's name, for error messages


class Trace(NamedTuple):
    """The calls of one forward pass. Variables other than inputs and results are constants, such as weights."""

    inputs: list[Variable]
    calls: list[Call]
    outputs: list[Variable]


def trace(module: nn.Module, inputs: Sequence[Tensor]) -> Trace:
    """Run `module`, and list its operator calls, rewritten to those in `OPERATORS` where possible."""
    recorder = _Recorder()
    variables = recorder.variables(inputs)
    # In inference mode, torch does not split operators such as `lstm` into smaller ones. Inside `torch.device`,
    # attention layers do not use their fused kernel, which cannot be exported.
    with torch.inference_mode(), torch.device("cpu"), recorder:
        context = contextvars.copy_context()
        context.run(IS_EXPORTING.set, True)
        outputs = context.run(module, *inputs)
    return Trace(variables, recorder.calls, recorder.variables(outputs))


class _Recorder(TorchDispatchMode):
    """Intercepts every torch operator inside its `with` block."""

    def __init__(self) -> None:
        super().__init__()
        self.calls: list[Call] = []
        self._within = ""
        self._current: dict[tuple[Any, ...], Variable] = {}  # each tensor's current variable, by `layout(tensor)`
        self._in_storage: dict[int, list[Variable]] = collections.defaultdict(list)

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # importing torch._dynamo would take seconds

    def __torch_dispatch__(self, operator: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        name, _, overload = operator.__name__.partition(".")
        is_in_place = name.endswith("_") and not name.endswith("__")
        name = name.removesuffix("_") if is_in_place else name
        options = {key: value for key, value in kwargs.items() if key != "out"}

        rewrite = REWRITES.get(f"{name}.{overload}") or REWRITES.get(name)
        with self._decomposing(name):
            rewritten = rewrite(*args, **options) if rewrite else NotImplemented
            is_known = rewritten is not NotImplemented or name in OPERATORS
            if not is_known and (result := operator.decompose(*args, **kwargs)) is not NotImplemented:
                return result

        if rewritten is NotImplemented:
            options = {key: self.variables(value) for key, value in options.items()}
            is_random = torch.Tag.nondeterministic_seeded in operator.tags
            call = Call(name, self.variables(args), options, [], is_random, self._within)
        else:  # the rewrite is recorded; the original still runs below, to give the right dtypes and views
            call = Call("alias", [self.variables(rewritten)], {}, [])
        if "out" in kwargs or (is_in_place and torch.Tag.inplace_view not in operator.tags):
            self._before_write(kwargs.get("out", args[0]))
        result = operator(*args, **kwargs)
        results = result if isinstance(result, list | tuple) else [result]
        call.results.extend(self._new(each) for each in results if isinstance(each, Tensor))
        self.calls.append(call)
        return result

    @contextlib.contextmanager
    def _decomposing(self, name: str) -> Iterator[None]:
        outer = self._within
        self._within = outer or name
        try:
            with self:
                yield
        finally:
            self._within = outer

    def variables(self, given: Any) -> Any:
        """Return `given` with each tensor replaced by its current variable."""
        if isinstance(given, list | tuple):
            return [self.variables(each) for each in given]
        if not isinstance(given, Tensor):
            return given
        if variable := self._current.get(layout(given)):
            return variable
        sharers = list(self._in_storage[memory_of(given)])
        variable = self._new(given)
        # The tensor was changed through another view of its memory. Export supports that only for constants.
        if sharers and given.numel():
            self.calls.append(Call("assignment to a part of a tensor", sharers, {}, [variable]))
        return variable

    def _new(self, tensor: Tensor) -> Variable:
        variable = Variable(tensor)
        self._current[layout(tensor)] = variable
        self._in_storage[memory_of(tensor)].append(variable)
        return variable

    def _before_write(self, target: Tensor) -> None:
        """Before an in-place write to `target`, save the old values of each variable that shares its memory."""
        for variable in self._in_storage[memory_of(target)] if target.numel() else []:
            if variable.data is variable.memory and np.shares_memory(variable.memory.numpy(), target.detach().numpy()):
                variable.data = variable.memory.clone()
                self._current.pop(layout(variable.memory), None)


def to_model(module: nn.Module, inputs: Mapping[str, tuple[int, ...]], outputs: Sequence[str]) -> onnx.ModelProto:
    """Convert `module`, which takes a tensor for each of `inputs` and returns one for each of `outputs`.

    The inputs are floats, and their shapes leave out the batch axis. The module is traced in evaluation mode, on inputs
    of ones. Neither the module nor the random state changes.
    """
    values = [Value(name, torch.float32, (Rows(), *shape)) for name, shape in inputs.items()]

    def ones(rows: int) -> list[torch.Tensor]:
        return [torch.ones(rows, *shape, device="cpu") for shape in inputs.values()]

    try:
        module = copy.deepcopy(module).cpu().eval()
        with torch.random.fork_rng(devices=[]), torch.no_grad():
            few, more = (trace(module, ones(rows)) for rows in (FEW_ROWS, MORE_ROWS))
            if _operators(few) != _operators(more):  # the first call may have filled a cache
                few = trace(module, ones(FEW_ROWS))
        weights = dict([*module.named_parameters(), *module.named_buffers()])
        model = _Translation(values, weights).model(few, more, outputs)
        onnx.checker.check_model(model)
    except ExportError:
        raise
    except Exception as error:
        raise ExportError(f"The policy cannot be traced to ONNX: {first_line(error)}") from error
    return model


class _Translation:
    """Builds the graph from two traces. Results that depend on no input and no random number become constants."""

    def __init__(self, inputs: list[Value], weights: Mapping[str, torch.Tensor]) -> None:
        self._inputs = inputs
        self._graph = Graph(inputs, weights)
        self._values: dict[Variable, Value] = {}

    def model(self, few: Trace, more: Trace, outputs: Sequence[str]) -> onnx.ModelProto:
        if _operators(few) != _operators(more):
            raise ExportError(
                "The policy calls different operators for a different number of agents. Do not loop over the batch."
            )
        self._values = dict(zip(few.inputs, self._inputs, strict=True))
        for call, other in zip(few.calls, more.calls, strict=True):
            try:
                results = self._translated(call, other)
            except (NotImplementedError, TypeError) as error:  # TypeError: the translation lacks an argument
                detail = str(error) if isinstance(error, NotImplementedError) else "with these arguments"
                what = f"{call.name} {detail}".strip()
                what = f"{call.within} (by way of {what})" if call.within else what
                results = [self._unsupported(what, each) for each in call.results]
            self._values.update(zip(call.results, results, strict=False))
        ends = [
            self._values.get(each) or attrs.evolve(self._graph.value(each.data), shape=each.data.shape)
            for each in few.outputs
        ]
        return self._graph.to_model(dict(zip(outputs, ends, strict=True)))

    def _translated(self, call: Call, other: Call) -> list[Value]:
        """Add a call to the graph. Returns a value for each result, or an empty list if they are constants."""
        args = self._operand(call.args, other.args)
        kwargs = {key: self._operand(each, other.kwargs[key]) for key, each in call.kwargs.items()}
        results = [
            Value("", pair[0].data.dtype, _shape(*pair)) for pair in zip(call.results, other.results, strict=True)
        ]
        if not results or not (call.is_random or _varies([args, *kwargs.values(), [each.shape for each in results]])):
            return []
        if call.name not in OPERATORS:
            raise NotImplementedError
        graph = self._graph
        written = OPERATORS[call.name](graph, results[0], *args, **kwargs)
        values = [
            attrs.evolve(graph.value(graph.cast(each, result.dtype)), shape=result.shape)
            for each, result in zip(written if isinstance(written, list) else [written], results, strict=False)
        ]
        return values + [self._unsupported("the indices of a pool", each) for each in call.results[len(values) :]]

    def _unsupported(self, what: str, result: Variable) -> Value:
        return attrs.evolve(self._graph.unsupported(what, result.data.dtype), shape=result.data.shape)

    def _operand(self, given: Any, other: Any) -> Any:
        """Convert an argument: each variable to a `Value` or a constant tensor, and each batch size to `Rows`."""
        if isinstance(given, list):
            return [self._operand(*pair) for pair in zip(given, other, strict=True)]
        if not isinstance(given, Variable):
            return _number(given, other) if isinstance(given, int | float) else given
        if given in self._values:
            return self._values[given]
        if given.data.shape != other.data.shape:
            raise NotImplementedError("of a list or an array that is as long as the batch")
        return given.data


def _operators(recording: Trace) -> list[tuple[str, int]]:
    return [(call.name, len(call.results)) for call in recording.calls]


def _number(few: float, more: float) -> Any:
    if repr(few) == repr(more):  # compared as text, because NaN != NaN
        return few
    if isinstance(few, int) and few * MORE_ROWS == more * FEW_ROWS:
        return Rows(few // FEW_ROWS)
    raise NotImplementedError("with a number or a size that changes, but is not proportional to the batch size")


def _shape(few: Variable, more: Variable) -> Shape:
    return tuple(_number(*sizes) for sizes in zip(few.data.shape, more.data.shape, strict=True))


def _varies(operand: Any) -> bool:
    return any(map(_varies, operand)) if isinstance(operand, list | tuple) else isinstance(operand, Value | Rows)
