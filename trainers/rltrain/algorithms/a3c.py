"""A3C (Mnih et al., 2016): A2C's loss, applied by worker processes to shared weights without waiting."""

from rltrain.algorithms.a2c import A2C
from rltrain.algorithms.hyperparameters import A3CSettings


class A3C(A2C):
    """A2C, with each worker process taking its own gradient steps."""

    Settings = A3CSettings  # type: ignore[assignment]
    asynchronous = True
