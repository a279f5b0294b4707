"""The environment's own reward."""

from torch import Tensor

from rltrain import Batch, RewardSignal


class Extrinsic(RewardSignal):
    """Passes the environment's reward on, the group's included."""

    def reward(self, batch: Batch) -> Tensor:
        return batch.reward
