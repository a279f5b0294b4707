"""REINFORCE (Williams, 1992): the policy gradient of whole episodes, with no critic."""

from typing import ClassVar

import attrs
import numpy as np

from rltrain import Batch, Loss, OnPolicySettings, OnPolicyTrainer, Range, SearchRanges, at_least, between, positive


@attrs.frozen
class ReinforceSettings(OnPolicySettings):
    """The hyperparameters of `trainer_type: reinforce`."""

    # An update waits for at least this many steps of finished episodes.
    buffer_size: int = positive(attrs.Factory(lambda self: self.batch_size, takes_self=True))
    min_episodes: int = positive(1)
    beta: float = at_least(0, 0.0)
    num_epoch: int = positive(1)
    lambd: float = between(1, 1, 1.0)  # `lambd` must be 1, because there is no critic to bootstrap from

    search_ranges: ClassVar[SearchRanges] = {
        "learning_rate": Range(1e-4, 1e-2, log=True),
        "beta": Range(1e-4, 3e-2, log=True),
        "lambd": None,
    }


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
