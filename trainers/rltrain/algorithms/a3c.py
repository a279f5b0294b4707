"""A3C (Mnih et al., 2016): A2C's loss, applied by worker processes to shared weights without waiting."""

from typing import ClassVar

import attrs

from rltrain import SearchRanges, positive
from rltrain.algorithms.a2c import A2C, A2CSettings


@attrs.frozen
class A3CSettings(A2CSettings):
    """The hyperparameters of `trainer_type: a3c`."""

    batch_size: int = positive(32)
    buffer_size: int = positive(attrs.Factory(lambda self: self.batch_size, takes_self=True))
    max_grad_norm: float | None = positive(5.0)

    search_ranges: ClassVar[SearchRanges] = {"batch_size": [16, 32, 64, 128]}


class A3C(A2C):
    """A2C, with each worker process taking its own gradient steps."""

    Settings = A3CSettings  # type: ignore[assignment]
    asynchronous = True
