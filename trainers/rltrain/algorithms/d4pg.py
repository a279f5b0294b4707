"""D4PG (Barth-Maron et al., 2018): DDPG's actor, with a critic that predicts the distribution of the return."""

import numpy as np
import torch
from torch import Tensor

from rltrain import Batch, Loss
from rltrain.algorithms.ddpg import DDPG
from rltrain.algorithms.hyperparameters import D4PGSettings


class D4PG(DDPG):
    """The critic has a logit for each atom, and learns by cross-entropy with the projected target."""

    Settings = D4PGSettings  # type: ignore[assignment]
    compilable = True

    def build(self, outputs: int = 1) -> None:
        super().build(self.settings.num_atoms)
        self.support = torch.linspace(self.settings.v_min, self.settings.v_max, self.settings.num_atoms)

    def critic_loss(self, batch: Batch) -> Loss:
        first, *twin = self.next_outputs(batch)  # each [n, signals, atoms]
        for other in twin:
            first = torch.where((self.expected(other) < self.expected(first))[..., None], other, first)
        returns = batch.rewards[..., None] + batch.discount[..., None] * self.support
        target = project(returns, first.softmax(dim=-1), self.support)
        log_probs = self.critic(batch, batch.action.continuous).log_softmax(dim=-1)
        cross_entropy = -(target * log_probs).sum(dim=(0, 3)).mean(dim=1)  # [n]
        loss = batch.mean(cross_entropy)
        return loss, {"Losses/Value Loss": loss, "priority": cross_entropy}

    def expected(self, outputs: Tensor) -> Tensor:
        return (outputs.softmax(dim=-1) * self.support).sum(dim=-1)

    @torch.no_grad()
    def value_distribution(self, batch: Batch) -> tuple[np.ndarray, np.ndarray]:
        """Returns the possible returns and their predicted probabilities for a batch of one, for the dashboard."""
        self.critic.eval()  # a plugin's batch normalization cannot train on a batch of one
        probabilities = self.critic(batch, batch.action.continuous)[0, 0, 0].softmax(dim=-1)
        self.critic.train()
        return self.support.cpu().numpy(), probabilities.cpu().numpy()


def project(returns: Tensor, probabilities: Tensor, support: Tensor) -> Tensor:
    """Splits each return's probability between the two nearest atoms. The last axis of each tensor is the atoms."""
    last = len(support) - 1
    place = ((returns - support[0]) / (support[1] - support[0])).clamp(0, last)
    below = place.floor().clamp(max=last - 1)
    upper_share = probabilities * (place - below)
    projected = torch.zeros_like(probabilities).scatter_add(-1, below.long(), probabilities - upper_share)
    return projected.scatter_add(-1, below.long() + 1, upper_share)
