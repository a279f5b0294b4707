"""Advantage Actor-Critic: the synchronous form of Mnih et al. (2016)."""

from rltrain import Batch, Loss, OnPolicyTrainer
from rltrain.algorithms.hyperparameters import A2CSettings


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
