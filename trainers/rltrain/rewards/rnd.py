"""Random Network Distillation (Burda et al., 2018): rewards observations that were seldom seen."""

from torch import Tensor

from rltrain import Adam, Batch, Loss, RewardSignal, Stats
from rltrain.rewards.signal_settings import RNDSettings


class RND(RewardSignal):
    """The reward is a predictor's error in matching a fixed, random network."""

    Settings = RNDSettings
    compilable = True

    def build(self) -> None:
        self.target = self.make_body().requires_grad_(False)
        self.predictor = self.make_body(normalizer=self.target.normalizer)
        self.optimizer = Adam(self.predictor.parameters(), self.settings.learning_rate)

    def reward(self, batch: Batch) -> Tensor:
        return (self.predictor(batch) - self.target(batch)).square().sum(dim=1)

    def update(self, batch: Batch) -> Stats:
        self.target.normalizer.update(batch.observations)
        return self.optimizer.minimize(self.loss, batch)

    def loss(self, batch: Batch) -> Loss:
        error = batch.mean(self.reward(batch))
        return error, {"Losses/RND Loss": error}
