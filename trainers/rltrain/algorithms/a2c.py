"""Advantage Actor-Critic: the synchronous form of Mnih et al. (2016)."""

from typing import ClassVar

import attrs

from rltrain import Batch, Loss, OnPolicySettings, OnPolicyTrainer, Range, SearchRanges, at_least, positive


@attrs.frozen
class A2CSettings(OnPolicySettings):
    """The hyperparameters of `trainer_type: a2c`."""

    beta: float = at_least(0, 5e-3)
    num_epoch: int = positive(1)

    search_ranges: ClassVar[SearchRanges] = {"beta": Range(1e-4, 3e-2, log=True)}


class A2C(OnPolicyTrainer):
    """The plain policy gradient, with a learned baseline and an entropy bonus."""

    Settings = A2CSettings
    compilable = True
    learns_from = "steps"

    def loss(self, batch: Batch) -> Loss:
        actions = self.policy(batch)
        values = self.critic(batch)
        policy_loss = -batch.mean(actions.log_prob(batch.action) * batch.advantage)
        value_loss = batch.mean((values - batch.returns) ** 2)
        entropy = batch.mean(actions.entropy())
        total = policy_loss + 0.5 * value_loss - self.settings.beta * entropy
        return total, {"Losses/Policy Loss": policy_loss, "Losses/Value Loss": value_loss, "Policy/Entropy": entropy}
