"""Decorrelates standardized inputs that are strongly correlated."""

import torch
from torch import Tensor, nn

RIDGE = 0.02  # added to each variance, so that no direction is stretched more than sevenfold
SLOWEST_RATE = 0.05
LOOSE = 0.8  # a weaker correlation is left in, as taking it out slows learning
CLOSE = 0.9


class Whitening(nn.Module):
    """ZCA whitening among the inputs that nearly repeat each other. The others stay as they are.

    Where training areas lie side by side, an agent and its target have almost the same world coordinates.
    Standardizing shrinks their difference, which is all that matters, and this stretches it again.
    """

    count: Tensor
    correlation: Tensor
    matrix: Tensor

    def __init__(self, size: int) -> None:
        super().__init__()
        self.register_buffer("count", torch.tensor(0))
        self.register_buffer("correlation", torch.eye(size))
        self.register_buffer("matrix", torch.eye(size))

    def forward(self, values: Tensor) -> Tensor:
        return (values @ self.matrix).clamp(-5, 5)

    @torch.no_grad()
    def update(self, values: Tensor) -> None:
        """`values` is [n, size]. The matrix is the mean of all estimates so far, so it changes ever more slowly."""
        self.count += 1
        centered = values - values.mean(dim=0)
        scaled = centered / (centered.square().mean(dim=0).sqrt() + 1e-6)
        measured = (scaled.T @ scaled / len(values)).fill_diagonal_(1)  # a constant input correlates with no other
        self.correlation.lerp_(measured, max(1 / int(self.count), SLOWEST_RATE))
        correlation = self.correlation.cpu().double()  # MPS has no float64
        closeness = ((correlation.abs() - LOOSE) / (CLOSE - LOOSE)).clamp(0, 1)
        variances, directions = torch.linalg.eigh(correlation * closeness)
        variances = variances.abs()  # leaving correlations out can make one negative
        estimate = directions * (variances + RIDGE).rsqrt() @ directions.T
        self.matrix.lerp_(estimate.to(self.matrix), 1 / int(self.count))
