"""The optimizer of all trainers: it computes a loss's gradients, and applies them."""

from __future__ import annotations

import functools
from collections.abc import Callable, Hashable, Iterable, Set
from typing import Any

import torch
from torch import Tensor

from rltrain.experience.batch import Batch, Path
from rltrain.optim.compiler import Compiler
from rltrain.optim.sharing import Averager, Gradients

Stats = dict[str, Any]  # maps a TensorBoard tag to a number, or to a tensor that holds one
Loss = tuple[Tensor, Stats]  # the total to minimize, and the stats to report
LossFunction = Callable[..., Loss]

MAX_LAYOUTS = 1000
BETA1 = 0.9
BETA2 = 0.999
EPSILON = 1e-8
_FUSED_OPTIONS = {
    "beta1": BETA1,
    "beta2": BETA2,
    "eps": EPSILON,
    "weight_decay": 0.0,
    "amsgrad": False,
    "maximize": False,
}


class Adam:
    """Torch's fused Adam, plus clipping. A step whose gradient is not finite is skipped.

    It calls the kernel directly: for small networks, `torch.optim`'s bookkeeping costs more than the step.
    """

    def __init__(self, parameters: Iterable[Tensor], learning_rate: float, max_grad_norm: float | None = None) -> None:
        self.parameters = [each for each in dict.fromkeys(parameters) if each.requires_grad]
        self.learning_rate = learning_rate
        self.max_grad_norm = max_grad_norm
        self.compiler: Compiler | None = None
        self.averager: Averager | None = None  # set under torchrun, where the ranks average their gradients
        self._has_fused_kernel = True
        self._reads: dict[Hashable, list[list[Path]]] = {}
        device = self.parameters[0].device if self.parameters else None
        self.state = {
            "means": [torch.zeros_like(each) for each in self.parameters],
            "squares": [torch.zeros_like(each) for each in self.parameters],
            "counts": [torch.zeros((), device=device) for _ in ("steps taken", "steps skipped")],
        }

    @property
    def skipped(self) -> int:
        return int(self.state["counts"][1])

    def minimize(self, loss: LossFunction, *batches: Batch) -> Stats:
        """Takes one gradient step on `loss(*batches)`, and returns the stats that `loss` gave."""
        is_compiled = self.compiler and self.compiler.serves(self)
        gradients_of = functools.partial(self._compiled_gradients if is_compiled else self.gradients, loss)
        if self.averager and self.averager.is_open:
            stats = self.averager.step(self, gradients_of, *batches)
        else:
            gradients, norm, is_bad, stats = gradients_of(*batches)
            self.apply(gradients, norm, is_bad, self.learning_rate)
        return {tag: value.clone() if isinstance(value, Tensor) else value for tag, value in stats.items()}

    def gradients(self, loss: LossFunction, *batches: Batch) -> Gradients:
        """Returns the gradients, their norm, a flag that is 1 if they are not finite, and the stats."""
        total, stats = loss(*batches)
        gradients = [each.contiguous() for each in torch.autograd.grad(total, self.parameters, materialize_grads=True)]
        if self.max_grad_norm is not None and len({each.data_ptr() for each in gradients}) < len(gradients):
            # Some gradients share memory. Clipping works in place, so it would scale those twice.
            gradients = [each.clone() for each in gradients]
        flat = torch.cat([each.view(-1) for each in gradients])
        norm = flat.dot(flat).sqrt().float()
        # `is_bad` is 1 if the norm or the loss is NaN or inf. This form takes fewer kernels than `isfinite`.
        is_bad = ((norm + total.detach().float()) * 0).nan_to_num(1.0).abs()
        return gradients, norm, is_bad, {tag: v.detach() if isinstance(v, Tensor) else v for tag, v in stats.items()}

    def _compiled_gradients(self, loss: LossFunction, *batches: Batch) -> Gradients:
        """A compiled `gradients`.

        The first call notes which tensors of the batches the loss reads, to use as inputs.
        """
        assert self.compiler
        key = (loss, *(batch.layout for batch in batches))
        if key not in self._reads:
            results = self.gradients(loss, *batches)
            if len(self._reads) < MAX_LAYOUTS:
                self._reads[key] = [list(batch.paths()) for batch in batches]
            return results
        reads = list(zip(batches, self._reads[key], strict=True))
        try:
            inputs = [batch.at(path) for batch, paths in reads for path in paths]
        except KeyError as error:
            self.compiler.give_up(f"only some of its batches have {error}, or the loss itself sets that", self)
            return self.gradients(loss, *batches)

        def of_tensors(*tensors: Tensor) -> Gradients:
            given = iter(tensors)
            return self.gradients(loss, *(batch.holding(paths, given) for batch, paths in reads))

        return self.compiler.run(key, of_tensors, inputs, self)

    def apply(self, gradients: list[Tensor], norm: Tensor, is_bad: Tensor, learning_rate: float) -> None:
        """Applies the gradients, unless `is_bad`. On a GPU this reads no value, so it never waits for the device."""
        taken = self.state["counts"][0]
        self._count_step(is_bad)
        scale = self._clipping_scale(norm)
        means = self.state["means"]
        # The fused kernel assumes contiguous tensors, and gives wrong results for others.
        is_dense = all(map(Tensor.is_contiguous, self.parameters + means))
        # Only the CPU and CUDA kernels are known to respect `grad_scale` and `found_inf`.
        if self._has_fused_kernel and is_dense and (norm.is_cpu or norm.is_cuda):
            try:
                with torch.set_grad_enabled(False):
                    torch._fused_adam_(  # type: ignore[call-overload]
                        *(self.parameters, gradients, means, self.state["squares"], [], [taken] * len(gradients)),
                        lr=learning_rate,
                        grad_scale=scale,
                        found_inf=is_bad,
                        **_FUSED_OPTIONS,
                    )
                return
            # The fused kernel is private, so any torch release may change it.
            except (AttributeError, TypeError, NotImplementedError):
                self._has_fused_kernel = False
        if not is_bad:
            self._apply_unfused(gradients if scale is None else [each / scale for each in gradients], learning_rate)

    def _count_step(self, is_bad: Tensor) -> None:
        taken, skipped = self.state["counts"]
        if is_bad.is_cpu:  # on the CPU, NumPy increments the count much faster than torch
            (skipped if is_bad.item() else taken).numpy()[()] += 1
        else:
            taken.add_(is_bad.logical_not())
            skipped.add_(is_bad)

    def _clipping_scale(self, norm: Tensor) -> Tensor | None:
        """Returns the divisor that clips the gradients, or None if they need no clipping."""
        if self.max_grad_norm is None or (norm.is_cpu and norm.item() <= self.max_grad_norm):
            return None
        return (norm / self.max_grad_norm).clamp(min=1)

    @torch.no_grad()
    def _apply_unfused(self, gradients: list[Tensor], learning_rate: float) -> None:
        taken = int(self.state["counts"][0])
        moments = zip(self.state["means"], self.state["squares"], strict=True)
        for parameter, gradient, (mean, square) in zip(self.parameters, gradients, moments, strict=True):
            mean.lerp_(gradient, 1 - BETA1)
            square.lerp_(gradient.square(), 1 - BETA2)
            deviation = (square / (1 - BETA2**taken)).sqrt() + EPSILON
            parameter.addcdiv_(mean, deviation, value=-learning_rate / (1 - BETA1**taken))

    def remove(self, parameters: Set[Tensor]) -> None:
        """Stops training these parameters, and drops their optimizer state."""
        kept = [index for index, each in enumerate(self.parameters) if each not in parameters]
        self.parameters = [self.parameters[index] for index in kept]
        for name in ("means", "squares"):
            self.state[name] = [self.state[name][index] for index in kept]

    def to(self, device: torch.device) -> None:
        self.state = {name: [each.to(device) for each in tensors] for name, tensors in self.state.items()}

    def state_dict(self) -> dict[str, list[Tensor]]:
        return self.state

    def load_state_dict(self, saved: dict[str, list[Tensor]]) -> None:
        for name, tensors in self.state.items():
            for tensor, value in zip(tensors, saved[name], strict=True):
                tensor.copy_(value)
