"""The one place where a loss becomes a change of weights."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor
from torch.optim.adam import adam

from rltrain.experience.batch import Batch

Stats = dict[str, Any]  # TensorBoard tag to a number, or a tensor of one
Loss = tuple[Tensor, Stats]
LossFunction = Callable[..., Loss]


class Adam:
    """Torch's fused Adam with default betas, plus clipping. A step that is not finite is skipped."""

    def __init__(self, parameters: Iterable[Tensor], learning_rate: float, max_grad_norm: float | None = None) -> None:
        self.parameters = [each for each in dict.fromkeys(parameters) if each.requires_grad]
        self.learning_rate, self.max_grad_norm = learning_rate, max_grad_norm
        self.state = {
            "means": [torch.zeros_like(each) for each in self.parameters],
            "squares": [torch.zeros_like(each) for each in self.parameters],
            "steps": [torch.zeros(()) for _ in self.parameters],
        }
        self.skipped = torch.zeros(())

    def minimize(self, loss: LossFunction, *batches: Batch) -> Stats:
        """One step down `loss(*batches)`. Returns that function's stats."""
        gradients, stats = self.gradients(loss, *batches)
        self.apply(gradients)
        return stats

    def gradients(self, loss: LossFunction, *batches: Batch) -> tuple[list[Tensor], Stats]:
        total, stats = loss(*batches)
        gradients = torch.autograd.grad(total, self.parameters, materialize_grads=True)
        detached = {tag: value.detach() if isinstance(value, Tensor) else value for tag, value in stats.items()}
        return [each.contiguous() for each in gradients], detached

    @torch.no_grad()
    def apply(self, gradients: list[Tensor]) -> None:
        norm = torch.nn.utils.get_total_norm(gradients, foreach=True)
        is_bad = (~norm.isfinite()).float()  # a tensor, so that a GPU is never waited for
        self.skipped += is_bad
        adam(
            *(
                self.parameters,
                gradients,
                self.state["means"],
                self.state["squares"],
                [],
                self.state["steps"],
            ),
            fused=True,
            grad_scale=None if self.max_grad_norm is None else (norm / self.max_grad_norm).clamp(min=1),
            found_inf=is_bad,
            lr=self.learning_rate,
            amsgrad=False,
            beta1=0.9,
            beta2=0.999,
            eps=1e-8,
            weight_decay=0.0,
            maximize=False,
        )

    def to(self, device: torch.device) -> None:
        self.state = {name: [each.to(device) for each in tensors] for name, tensors in self.state.items()}
        self.skipped = self.skipped.to(device)

    def state_dict(self) -> dict[str, list[Tensor]]:
        return self.state

    def load_state_dict(self, saved: dict[str, list[Tensor]]) -> None:
        for name, tensors in self.state.items():
            for tensor, value in zip(tensors, saved[name], strict=True):
                tensor.copy_(value)
