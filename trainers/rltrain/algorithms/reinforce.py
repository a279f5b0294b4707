"""REINFORCE (Williams, 1992): the policy gradient of whole episodes, with no critic."""

import numpy as np

from rltrain import Batch, Loss, OnPolicyTrainer
from rltrain.algorithms.hyperparameters import ReinforceSettings


class Reinforce(OnPolicyTrainer):
    """Weights each action's log-probability by the return that followed it."""

    Settings = ReinforceSettings
    compilable = True
    learns_from = "episodes"

    def make_critic(self) -> None:
        return None

    def is_ready(self) -> bool:
        return super().is_ready() and self.buffer.finished_episodes >= self.settings.min_episodes

    def values_and_baselines(self) -> tuple[np.ndarray, np.ndarray]:
        """Returns zeros. The advantages are standardized afterward, so the mean return acts as the baseline."""
        zeros = np.zeros((self.buffer.size, len(self.signals)), np.float32)
        return zeros, zeros

    def loss(self, batch: Batch) -> Loss:
        actions = self.policy(batch)
        policy_loss = -batch.mean(actions.log_prob(batch.action) * batch.advantage)
        entropy = batch.mean(actions.entropy())
        return policy_loss - self.settings.beta * entropy, {
            "Losses/Policy Loss": policy_loss,
            "Policy/Entropy": entropy,
        }
