"""Compiles any loss, forward and backward together, once a run is long enough to repay the wait.

The function is traced into one graph. On a CPU, Inductor turns that into C++; on a GPU, it is
captured as a CUDA graph. Whatever goes wrong, the eager function takes over.
"""

from __future__ import annotations

import logging
import os
import shutil
import sys
import warnings
from collections import Counter
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from rltrain.experience.batch import Batch

log = logging.getLogger(__name__)

DECIDE_AFTER = 100  # calls. Counts decide, never the clock, so that a seed still repeats a run.
MAX_GRAPHS = 8
CHECK_EVERY = 2000

Path = tuple[str, ...]  # through a batch's relatives, to one of its tensors


def has_cpp_compiler() -> bool:
    return bool(shutil.which(os.environ.get("CXX") or {"win32": "cl", "darwin": "clang++"}.get(sys.platform, "g++")))


class Compiler:
    """`times_to_go` says how many times as much of the run is left as has passed.

    A loss is compiled if it has `calls_to_repay` calls ahead of it. With 0, every loss is.
    """

    def __init__(self, times_to_go: Callable[[], float], calls_to_repay: int) -> None:
        self._times_to_go, self._calls_to_repay = times_to_go, calls_to_repay
        self._calls: Counter[Hashable] = Counter()
        self._graphs: dict[Hashable, _Graph] = {}
        self._has_given_up = False

    def run(self, name: Hashable, function: Callable[..., Any], batches: Sequence[Batch]) -> Any:
        if self._has_given_up:
            return function(*batches)
        key = (name, *(batch.layout for batch in batches))
        self._calls[key] += 1
        graph = self._graphs.get(key)
        if graph and graph.calls > 1 and self._calls[key] % CHECK_EVERY:  # so its first new batch is checked too
            return graph(batches)
        if not (graph or self._is_worth_it(self._calls[key])):
            if len(self._calls) > 1000:  # batches of ever new sizes
                self._calls = Counter({each: self._calls[each] for each in self._graphs})
            return function(*batches)

        device = batches[0].buffer.device
        with _same_random_numbers(device):
            expected = function(*batches)
        try:
            if not graph:
                log.info("Compiling the update. That takes about half a minute, or less once it is cached.")
                with _same_random_numbers(device), warnings.catch_warnings():
                    warnings.simplefilter("ignore")
                    self._graphs[key] = graph = _Graph(function, batches)
            _require_close(graph(batches), expected)
        except Exception as error:
            cause = str(error).strip().partition("\n")[0][:200]
            log.warning(
                "The update runs uncompiled, which is slower but as good. (%s: %s)", type(error).__name__, cause
            )
            self._has_given_up, self._graphs = True, {}
        return expected

    def _is_worth_it(self, calls: int) -> bool:
        if len(self._graphs) >= MAX_GRAPHS:
            return False
        if not self._calls_to_repay:
            return calls == 2  # a size that comes only once is not worth it even then
        return calls % DECIDE_AFTER == 0 and calls * self._times_to_go() >= self._calls_to_repay


class _Graph:
    def __init__(self, function: Callable[..., Any], batches: Sequence[Batch]) -> None:
        """`function` is `Adam.gradients`. It has run on these batches, so they hold every tensor that it reads."""
        from torch.fx.experimental.proxy_tensor import make_fx

        self.calls = 0
        self._paths = [list(_paths(batch)) for batch in batches]

        def tensors_only(*_: Tensor) -> list[Tensor]:
            gradients, norm, is_bad, self._stats = function(*batches)
            self._tags = [tag for tag, value in self._stats.items() if isinstance(value, Tensor)]
            return [*(self._stats[tag] for tag in self._tags), norm, is_bad, *gradients]

        inputs = self._inputs(batches)
        traced = make_fx(tensors_only)(*inputs)
        self._state = _lift_constants(traced)
        with torch.no_grad():
            self._run = (_captured if inputs[0].is_cuda else _compiled)(traced, inputs, self._state)

    @torch.no_grad()
    def __call__(self, batches: Sequence[Batch]) -> Any:
        self.calls += 1
        outputs = self._run(self._inputs(batches))
        norm, is_bad, *gradients = outputs[len(self._tags) :]
        return gradients, norm, is_bad, self._stats | dict(zip(self._tags, outputs, strict=False))

    def _inputs(self, batches: Sequence[Batch]) -> list[Tensor]:
        inputs = []
        for root, paths in zip(batches, self._paths, strict=True):
            for *relatives, name in paths:
                batch = root
                for relative in relatives:
                    batch = batch.relative(relative)
                inputs.append(batch[name])
        return inputs


def _paths(batch: Batch, prefix: Path = ()) -> Iterator[Path]:
    yield from ((*prefix, name) for name in batch.tensors)
    for name, relative in batch.related.items():
        yield from _paths(relative, (*prefix, name))


def _lift_constants(traced: torch.fx.GraphModule) -> list[Tensor]:
    """Weights and buffers were traced as constants. As inputs, their current values count."""
    graph, lifted = traced.graph, dict[int, tuple[Tensor, torch.fx.Node]]()
    graph.eliminate_dead_code()
    last_input = [node for node in graph.nodes if node.op == "placeholder"][-1]
    for node in [node for node in graph.nodes if node.op == "get_attr"]:
        tensor = getattr(traced, str(node.target))
        if id(tensor) not in lifted:
            with graph.inserting_after(last_input):
                last_input = graph.placeholder(f"state_{len(lifted)}")
            lifted[id(tensor)] = tensor, last_input
        node.replace_all_uses_with(lifted[id(tensor)][1])
        graph.erase_node(node)
    for node in graph.nodes:
        node.meta.clear()  # the tracer's fake tensors would clash with Inductor's
    graph.set_codegen(torch.fx.graph.CodeGen())
    traced.recompile()
    return [tensor.detach() for tensor, _ in lifted.values()]


def _compiled(traced: torch.fx.GraphModule, inputs: list[Tensor], state: list[Tensor]) -> Callable[..., Any]:
    from torch import _inductor

    if not has_cpp_compiler():
        raise RuntimeError("no C++ compiler was found")
    options = {"cpp_wrapper": True, "fallback_random": True, "compile_threads": 1}
    compiled: Any = _inductor.compile(traced, [*inputs, *state], options)
    return lambda fresh: compiled(*fresh, *state)


def _captured(traced: torch.fx.GraphModule, inputs: list[Tensor], state: list[Tensor]) -> Callable[..., Any]:
    device, fixed, graph = inputs[0].device, [each.clone() for each in inputs], torch.cuda.CUDAGraph()
    with torch.cuda.device(device):
        stream = torch.cuda.Stream()
        stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(stream):  # libraries set themselves up on first use, which cannot be captured
            traced(*fixed, *state)
        torch.cuda.current_stream().wait_stream(stream)
        with torch.cuda.graph(graph, stream=stream):
            outputs = traced(*fixed, *state)

    def replay(fresh: list[Tensor]) -> list[Tensor]:
        with torch.cuda.device(device):
            torch._foreach_copy_(fixed, fresh)
            graph.replay()
        return [each.clone() for each in outputs]  # the next replay overwrites these

    return replay


def _same_random_numbers(device: torch.device) -> Any:
    return torch.random.fork_rng(devices=[device] if device.type == "cuda" else [])


def _require_close(actual: Any, expected: Any) -> None:
    """Also catches a loss that reads a Python number which has changed since it was traced."""
    (ours, _, _, stats), (theirs, their_norm, is_bad, their_stats) = actual, expected
    error = torch.stack([(a - b).norm() for a, b in zip(ours, theirs, strict=True)]).norm()
    constants = [(stats[tag], value) for tag, value in their_stats.items() if not isinstance(value, Tensor)]
    if not is_bad and (not error <= 0.02 * their_norm + 1e-6 or any(a != b for a, b in constants)):
        raise RuntimeError("its result differs from the eager one; the loss may read a Python number that changes")
