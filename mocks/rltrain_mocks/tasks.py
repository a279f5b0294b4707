"""Gymnasium tasks with known best returns, for exploration and imitation."""

from typing import Any

import gymnasium
import numpy as np
from gymnasium import spaces


class Corridor(gymnasium.Env):
    """The only reward, 1, is at the far end. Of three actions, one leads on and two lead back.

    The option `start`, from 0 to 1, is how far along an episode begins, for curricula.
    """

    def __init__(self, length: int = 20, steps: int = 40) -> None:
        self._length = length
        self._steps = steps
        self.observation_space = spaces.Discrete(length + 1)
        self.action_space = spaces.Discrete(3)

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> tuple[int, dict[str, Any]]:
        super().reset(seed=seed)
        self._place = min(int((options or {}).get("start", 0) * self._length), self._length - 1)
        self._steps_left = self._steps
        return self._place, {}

    def step(self, action: Any) -> tuple[int, float, bool, bool, dict[str, Any]]:
        self._place = max(0, self._place + (1 if action == self._place % 3 else -1))
        self._steps_left -= 1
        has_arrived = self._place == self._length
        return self._place, float(has_arrived), has_arrived, self._steps_left == 0, {}


class Reach(gymnasium.Env):
    """Steer a point to a target and hold it there. Every episode has 30 steps, so staying alive earns nothing.

    Each step within 0.2 of the target pays 1. The best return averages about 26, and standing still under 2.
    """

    metadata = {"render_modes": ["rgb_array"], "render_fps": 25}  # noqa: RUF012 - as Gymnasium declares it

    def __init__(self, render_mode: str | None = None) -> None:
        self.render_mode = render_mode
        self.observation_space = spaces.Box(-2, 2, (4,))
        self.action_space = spaces.Box(-1, 1, (2,))

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> tuple[Any, dict[str, Any]]:
        super().reset(seed=seed)
        self._point, self._target = self.np_random.uniform(-0.8, 0.8, (2, 2))
        self._steps_left = 30
        return self._observe(), {}

    def step(self, action: Any) -> tuple[Any, float, bool, bool, dict[str, Any]]:
        self._point = np.clip(self._point + 0.15 * action, -1, 1)
        self._steps_left -= 1
        is_near = np.linalg.norm(self._target - self._point) < 0.2
        return self._observe(), float(is_near), False, self._steps_left == 0, {}

    def render(self) -> Any:
        frame = np.full((64, 64, 3), 24, np.uint8)
        grid = np.indices((64, 64)).transpose(1, 2, 0) / 31.5 - 1
        for place, radius, color in ((self._target, 0.2, (46, 125, 90)), (self._point, 0.08, (255, 214, 90))):
            frame[np.linalg.norm(grid - place, axis=-1) < radius] = color
        return frame

    def _observe(self) -> np.ndarray:
        return np.concatenate([self._point, self._target - self._point]).astype(np.float32)
