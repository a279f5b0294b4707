"""The environment's own reward."""

from torch import Tensor

from rltrain import Batch, RewardSignal


class Extrinsic(RewardSignal):
    """The reward that the environment gives, including the group's reward."""

    def reward(self, batch: Batch) -> Tensor:
        return batch.reward
