"""Environment parameters for Python envs. Unity draws its own, inside the player."""

from collections.abc import Mapping

import numpy as np

from rltrain.config.parameters import Distribution


class ParameterDraws:
    """A random stream for each parameter, so that adding one leaves the others' draws alone."""

    def __init__(self) -> None:
        self.distributions: Mapping[str, Distribution] = {}
        self._seed = 0
        self._streams: dict[tuple[str, int], np.random.Generator] = {}

    def draw(self, env_seed: int | None = None) -> dict[str, float]:
        """One value of each parameter. A sampler's own `seed` outranks the env's."""
        if env_seed is not None:
            self._seed = env_seed
            self._streams = {}
        values = {}
        for name, distribution in self.distributions.items():
            key = (name, distribution.seed if distribution.seed >= 0 else self._seed)
            if key not in self._streams:
                self._streams[key] = np.random.default_rng([key[1], *name.encode()])
            values[name] = float(distribution.draw(self._streams[key]))
        return values
