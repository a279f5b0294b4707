"""The environment's own reward."""

from torch import Tensor

from rltrain import Batch, RewardSignal


class Extrinsic(RewardSignal):
    def reward(self, batch: Batch) -> Tensor:
        return batch.reward
