"""What rltrain puts around each copy of a Gymnasium env."""

import contextlib
from collections.abc import Mapping
from typing import Any

import gymnasium
import numpy as np

from rltrain.config.parameters import STEP_LIMIT, Distribution
from rltrain.envs import returns
from rltrain.envs.frames import Frames
from rltrain.envs.measures import packed
from rltrain.envs.parameters import ParameterDraws
from rltrain.envs.returns import MASK_KEY, MASK_METHOD, call_step
from rltrain.envs.running_statistics import wrappers_of
from rltrain.envs.spaces import ObservationCodec, branches_of


def effective_action_space(env: Any) -> gymnasium.Space:
    """One copy's action space. ClipAction declares no bounds, so those that it clips to are taken."""

    def declared(layer: Any) -> gymnasium.Space:
        return layer.single_action_space if isinstance(layer, gymnasium.vector.VectorEnv) else layer.action_space

    for wrapper in wrappers_of(env):
        if declared(wrapper) != declared(env):
            break
        if isinstance(wrapper, gymnasium.wrappers.ClipAction | gymnasium.wrappers.vector.ClipAction):
            return effective_action_space(wrapper.env)
    return declared(env)


class Checked(gymnasium.Wrapper):
    """Makes a copy's results safe for a vector env to batch.

    Each observation is checked and copied, as an env may reuse its array. Of `info`, only the mask and
    the last step's measures are kept, as Gymnasium cannot batch a value whose type changes.
    """

    def __init__(self, env: gymnasium.Env) -> None:
        super().__init__(env)
        codec = ObservationCodec(env.observation_space)
        self.observation_space = codec.space
        self.effective_action_space = effective_action_space(env)
        self._checked_copy = codec.checked_copy
        self._branches = () if codec.holds_mask else branches_of(env.action_space)  # that need a mask in `info`
        method = env.get_wrapper_attr(MASK_METHOD) if env.has_wrapper_attr(MASK_METHOD) else None
        self._mask_method = method if callable(method) and self._branches else None
        self._steps_left = np.inf  # counted here, as a wrapper of its own would slow a cheap env down

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> Any:
        observation, info = returns.observation_and_info(returns.call_reset(self.env, seed=seed, options=options))
        return self._checked_copy(observation), self._info(info, is_final=False)

    def step(self, action: Any) -> Any:
        observation, reward, terminated, truncated, info = call_step(self.env, action)
        if not (isinstance(reward, float) and type(terminated) is type(truncated) is bool):
            reward = returns.one_number(reward, "reward")
            terminated = returns.flag(terminated, "terminated")
            truncated = returns.flag(truncated, "truncated")
        self._steps_left -= 1
        truncated = truncated or self._steps_left <= 0
        info = self._info(info, terminated or truncated) if info or self._mask_method else {}
        return self._checked_copy(observation), reward, terminated, truncated, info

    def _info(self, info: Any, is_final: bool) -> dict[str, Any]:
        mask = info.get(MASK_KEY) if info and self._branches else None
        if mask is None and self._mask_method:
            # sb3-contrib never asks for a mask after the last step, so an env need not have one there.
            with contextlib.suppress(Exception) if is_final else contextlib.nullcontext():
                mask = self._mask_method()
        kept = {} if mask is None else {MASK_KEY: returns.flat_mask(mask, self._branches)}
        return kept | packed(info) if is_final else kept


class CheckedUnderWrappers(Checked):
    """For a copy under the user's own vector wrappers, which may read its `info` and its attributes."""

    def __getattr__(self, name: str) -> Any:
        return getattr(self.env, name)

    def _info(self, info: Any, is_final: bool) -> dict[str, Any]:
        mask = {key: value for key, value in super()._info(info, is_final).items() if key == MASK_KEY}
        return mask | dict(info or {})


class WithParameters(Checked):
    """Also draws the environment parameters at each reset, and passes them on as its options."""

    def __init__(self, env: gymnasium.Env) -> None:
        super().__init__(env)
        self._draws = ParameterDraws()
        self._frames = Frames()

    def render(self) -> Any:
        return self._frames.draw(self.env)

    def set_environment_parameters(self, parameters: Mapping[str, Distribution]) -> None:
        self._draws.distributions = parameters

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> Any:
        values = self._draws.draw(seed)
        self._steps_left = values.pop(STEP_LIMIT, np.inf)
        return super().reset(seed=seed, options={**values, **(options or {})} or None)


class KeptOpen(gymnasium.Wrapper):
    """The caller's own env. Some releases of Gymnasium close a vector env's copies when it is collected."""

    def close(self) -> None:
        pass
