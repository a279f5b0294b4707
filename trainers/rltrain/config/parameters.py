"""The `environment_parameters:` section: constants, random samplers and curricula."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Literal

import attrs
import numpy as np

from rltrain.config.fields import Lenient, SettingError, at_least

# The name of the parameter that limits an episode's length in a Python env. rltrain applies this one itself, and passes
# all other parameters to the env's `reset` as options.
STEP_LIMIT = "max_episode_steps"


@attrs.frozen
class Constant:
    """Always the same value."""

    value: float = 0.0
    seed: int = -1

    def draw(self, rng: np.random.Generator) -> float:
        return self.value

    def __str__(self) -> str:
        return f"{self.value:g}"


@attrs.frozen
class Uniform:
    """A uniform distribution over one range."""

    min_value: float = 0.0
    max_value: float = 1.0
    seed: int = -1

    def __attrs_post_init__(self) -> None:
        if self.min_value > self.max_value:
            raise SettingError("min_value", f"must not be above max_value ({self.max_value:g}).")

    def draw(self, rng: np.random.Generator) -> float:
        return rng.uniform(self.min_value, self.max_value)

    def __str__(self) -> str:
        return f"uniform from {self.min_value:g} to {self.max_value:g}"


@attrs.frozen
class Gaussian:
    """A normal distribution."""

    mean: float = 1.0
    st_dev: float = at_least(0, 1.0)
    seed: int = -1

    def draw(self, rng: np.random.Generator) -> float:
        return rng.normal(self.mean, self.st_dev)

    def __str__(self) -> str:
        return f"gaussian with mean {self.mean:g} and deviation {self.st_dev:g}"


@attrs.frozen
class MultiRangeUniform:
    """Uniform over several ranges."""

    intervals: list[list[float]] = attrs.Factory(lambda: [[0.0, 1.0]])
    seed: int = -1

    def __attrs_post_init__(self) -> None:
        if not self.intervals or any(len(pair) != 2 or pair[0] > pair[1] for pair in self.intervals):
            raise SettingError("intervals", "must be a list of [low, high] pairs, such as [[1, 2], [5, 7]].")

    def draw(self, rng: np.random.Generator) -> float:
        """Picks an interval in proportion to its width, as Unity does."""
        low, high = np.transpose(self.intervals)
        widths = high - low
        index = rng.choice(len(low), p=widths / widths.sum() if widths.any() else None)
        return rng.uniform(low[index], high[index])

    def __str__(self) -> str:
        return f"uniform over {self.intervals}"


Distribution = Constant | Uniform | Gaussian | MultiRangeUniform
DISTRIBUTIONS = {kind.__name__.lower(): kind for kind in (Constant, Uniform, Gaussian, MultiRangeUniform)}


@attrs.frozen
class Sampler:
    """A distribution, with its `sampler_type` as the config names it."""

    sampler_type: str
    sampler_parameters: Distribution


@attrs.frozen
class CompletionCriteria(Lenient):
    """The condition that ends a lesson: a behavior's `measure` must be above `threshold`."""

    behavior: str
    measure: Literal["progress", "reward", "group_reward"] = "reward"
    min_lesson_length: int = at_least(0, 0)
    signal_smoothing: bool = True
    threshold: float = 0.0
    require_reset: bool = False

    def __attrs_post_init__(self) -> None:
        if self.measure == "progress" and not 0 <= self.threshold <= 1:
            raise SettingError("threshold", "must be from 0 to 1, as progress is a share of max_steps.")


@attrs.frozen
class Lesson:
    """One stage of a curriculum: the parameter's value until the criteria are met."""

    value: Sampler
    name: str = ""
    completion_criteria: CompletionCriteria | None = None


@attrs.frozen
class Parameter:
    """One environment parameter, as a list of lessons. A plain value or sampler is a single lesson."""

    curriculum: list[Lesson]

    def __attrs_post_init__(self) -> None:
        if not self.curriculum:
            raise SettingError("curriculum", "needs at least one lesson.")
        for number, lesson in enumerate(self.curriculum[:-1]):
            if lesson.completion_criteria is None:
                raise SettingError(
                    "curriculum", f"lesson '{lesson.name or number}' never ends. Add its completion_criteria."
                )


class ParameterDraws:
    """Draws random values of the environment parameters for a Python env. A Unity game draws its own.

    Each parameter has its own random stream, so adding one does not change the others' values.
    """

    def __init__(self) -> None:
        self.distributions: Mapping[str, Distribution] = {}
        self._seed = 0
        self._streams: dict[tuple[str, int], np.random.Generator] = {}

    def draw(self, env_seed: int | None = None) -> dict[str, float]:
        """Return one value for each parameter. A sampler's own `seed` overrides `env_seed`."""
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
