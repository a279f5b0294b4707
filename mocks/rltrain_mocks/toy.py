"""A task that any trainer should learn in seconds, for any kind of action and sensor."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from rltrain import Actions, Env, EnvContext, Status, Steps, Tick, UserError
from rltrain_mocks.brains import ACTIONS, check_actions, mock_spec

BEHAVIOR = "Toy"
CUES = 4
TARGETS = np.array([[-0.5, -0.5], [-0.5, 0.5], [0.5, -0.5], [0.5, 0.5]], np.float32)


class ToyTask(Env):
    """Each agent is shown one of four cues, and answers after `delay` blank steps.

    The best return is 1. An answer that ignores the cue gets at most 0.5 on average. As an `--env`, it
    is `toy:continuous`, `toy:discrete` or `toy:hybrid`, with the other arguments in `env_kwargs`.
    """

    takes_config_name = True

    def __init__(self, target: str = "discrete", context: EnvContext | None = None, **options: Any) -> None:
        super().__init__(target, context or EnvContext())
        if target not in ACTIONS:
            raise UserError(f"The toy tasks are {', '.join(f'toy:{kind}' for kind in ACTIONS)}, not 'toy:{target}'.")
        self._set_up(target, **self.context.settings.env_kwargs, **options)

    def _set_up(self, actions: str, sensor: str = "vector", delay: int = 0, agents: int = 16) -> None:
        self._sensor = sensor
        self._delay = delay
        self._spec = self.specs[BEHAVIOR] = mock_spec(actions, [sensor, (1,)])
        self._rng = np.random.default_rng(self.context.seed)
        self._cues = np.zeros(agents, int)
        self._waited = np.zeros(agents, int)

    def reset(self) -> Tick:
        self._cues = self._rng.integers(CUES, size=len(self._cues))
        self._waited = 0 * self._waited
        return Tick({BEHAVIOR: self._deciding()})

    def step(self, actions: Mapping[str, Actions[np.ndarray]]) -> Tick:
        check_actions(actions[BEHAVIOR], self._mask, self._spec.actions)
        self._waited += 1
        if self._waited[0] <= self._delay:
            return Tick({BEHAVIOR: self._deciding()})
        continuous, discrete = actions[BEHAVIOR]
        scores = []
        if continuous.size:
            scores.append(1 - np.abs(continuous - self.best_actions().continuous).mean(axis=1))
        if discrete.size:
            scores.append((discrete == self.best_actions().discrete).mean(axis=1))
        endings = self._deciding()
        endings.reward[:] = np.mean(scores, axis=0)
        endings.status[:] = Status.TERMINATED
        return Tick({BEHAVIOR: Steps.join([endings, self.reset().steps[BEHAVIOR]])})

    def best_actions(self) -> Actions[np.ndarray]:
        actions = self._spec.actions
        discrete = np.stack([self._cues, self._cues % 2], axis=1)
        return Actions(TARGETS[self._cues][:, : actions.continuous], discrete[:, : len(actions.branches)])

    def _deciding(self) -> Steps:
        count = len(self._cues)
        self._mask = np.ones((count, sum(self._spec.actions.branches)), bool)
        if self._mask.size and not self._delay:  # one wrong choice, and never a hint
            self._mask[np.arange(count), (self._cues + self._rng.integers(1, CUES, count)) % CUES] = False
        shown = np.eye(CUES, dtype=np.float32)[self._cues] * (self._waited[:, None] == 0)  # [n, CUES]
        clock = (self._waited[:, None] / max(self._delay, 1)).astype(np.float32)
        zeros = np.zeros(count, np.float32)
        return Steps(np.arange(count), [self._through_sensor(shown), clock], self._mask, zeros, zeros.astype(np.int8))

    def _through_sensor(self, shown: np.ndarray) -> np.ndarray:
        count = len(shown)
        if self._sensor == "entities":  # the one with a flag of 1 bears the cue; up to five others are decoys
            rows = np.zeros((count, 6, 1 + CUES), np.float32)
            rows[..., 0] = -1
            rows[..., 1:] = np.eye(CUES)[self._rng.integers(CUES, size=(count, 6))]
            rows *= self._rng.random((count, 6, 1)) < 0.6
            rows[np.arange(count), self._rng.integers(6, size=count)] = np.pad(
                shown, [(0, 0), (1, 0)], constant_values=1
            )
            return rows
        if self._sensor.endswith("image"):  # the cue's quarter is lit
            images = shown.reshape(count, 1, 2, 2).repeat(3, axis=1).repeat(10, axis=2).repeat(10, axis=3)
            return (images * 255).astype(np.uint8) if self._sensor == "image" else images
        return shown


class DelayedRewardTask(Env):
    """The first action either ends the episode for `QUICK_REWARD`, or waits one more step for a reward of 1.

    A cue says which action waits. Q-learning prefers to wait only if it bootstraps, with the right sign. An ending
    shows the first observation again, so a bootstrap across it makes the short episodes worth more.

    A continuous action sets the chance of each choice, which gives a critic a slope. If `is_sharp`, its sign decides.
    """

    QUICK_REWARD = 0.6

    def __init__(self, target: str = "discrete", context: EnvContext | None = None, is_sharp: bool = False) -> None:
        super().__init__(target, context or EnvContext())
        self._spec = self.specs[BEHAVIOR] = mock_spec(target, [(3,)])
        self._spread = 0 if is_sharp else 1
        self._rng = np.random.default_rng(self.context.seed)
        self._cues = np.arange(16) % 2
        self._is_waiting = np.zeros(16, bool)

    def reset(self) -> Tick:
        self._is_waiting[:] = False
        return Tick({BEHAVIOR: self._deciding()})

    def step(self, actions: Mapping[str, Actions[np.ndarray]]) -> Tick:
        continuous, discrete = actions[BEHAVIOR]
        thresholds = self._rng.uniform(-self._spread, self._spread, len(self._cues))
        choices = discrete[:, -1] if discrete.size else continuous[:, 0] > thresholds
        rewards = np.where(self._is_waiting, 1, self.QUICK_REWARD)
        self._is_waiting = ~self._is_waiting & (choices == self._cues)
        endings = self._deciding()[~self._is_waiting]
        endings.reward[:] = rewards[~self._is_waiting]
        endings.status[:] = Status.TERMINATED
        return Tick({BEHAVIOR: Steps.join([endings, self._deciding()])})

    def _deciding(self) -> Steps:
        count = len(self._cues)
        shown = np.eye(3, dtype=np.float32)[np.where(self._is_waiting, 2, self._cues)]
        mask = np.ones((count, sum(self._spec.actions.branches)), bool)
        return Steps(np.arange(count), [shown], mask, np.zeros(count, np.float32), np.zeros(count, np.int8))
