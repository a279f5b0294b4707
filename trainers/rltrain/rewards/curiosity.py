"""The Intrinsic Curiosity Module (Pathak et al., 2017): rewards the steps whose outcome it predicts badly."""

import torch
from torch import Tensor, nn

from rltrain import MLP, Adam, Batch, Loss, RewardSignal, Stats, flat_actions, linear
from rltrain.rewards.signal_settings import CuriositySettings

WIDTH = 256
FORWARD_SHARE = 0.2
LOSS_SCALE = 10.0


class Curiosity(RewardSignal):
    """Rewards the error in predicting the next state's features.

    An inverse model, which predicts the action from two states, trains the features to hold only what the agent can
    affect. Both models read actions as the environment got them, clamped to [-1, 1]. So `strength` means the same under
    every trainer.
    """

    Settings = CuriositySettings
    compilable = True
    has_learned: Tensor

    def build(self) -> None:
        self.encoder = self.make_body()
        size = self.encoder.size
        action_size = self.spec.actions.flat_size
        self.forward_model = nn.Sequential(MLP(size + action_size, WIDTH, 1), linear(WIDTH, size))
        self.inverse_model = nn.Sequential(MLP(2 * size, WIDTH, 1), linear(WIDTH, action_size))
        self.register_buffer("has_learned", torch.tensor(0.0))
        self.optimizer = Adam(self.parameters(), self.settings.learning_rate)

    def reward(self, batch: Batch) -> Tensor:
        """Returns the [n] prediction errors: 0 before the first update, and at most 1 after `strength` is applied."""
        surprise = self._surprise(batch, self.encoder(batch), self.encoder(batch.next))
        return surprise.clamp(max=1 / max(abs(self.settings.strength), 1e-12)) * self.has_learned

    def update(self, batch: Batch) -> Stats:
        self.encoder.normalizer.update(batch.observations)
        self.has_learned.fill_(1)
        return self.optimizer.minimize(self.loss, batch)

    def loss(self, batch: Batch) -> Loss:
        state = self.encoder(batch)
        next_state = self.encoder(batch.next)
        forward_loss = batch.mean(self._surprise(batch, state, next_state))

        actions = self.spec.actions
        taken = batch.env_action
        guess = self.inverse_model(torch.cat([state, next_state], dim=1))
        error = (guess[:, : actions.continuous] - taken.continuous).square().sum(dim=1)
        for branch, columns in enumerate(actions.branch_slices):
            logits = guess[:, actions.continuous :][:, columns]
            error = error + nn.functional.cross_entropy(logits, taken.discrete[:, branch], reduction="none")
        inverse_loss = batch.mean(error)

        total = LOSS_SCALE * (FORWARD_SHARE * forward_loss + (1 - FORWARD_SHARE) * inverse_loss)
        return total, {"Losses/Curiosity Forward Loss": forward_loss, "Losses/Curiosity Inverse Loss": inverse_loss}

    def _surprise(self, batch: Batch, state: Tensor, next_state: Tensor) -> Tensor:
        action = flat_actions(batch.env_action, self.spec.actions)
        return 0.5 * (self.forward_model(torch.cat([state, action], dim=1)) - next_state).square().sum(dim=1)
