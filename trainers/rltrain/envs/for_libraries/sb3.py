"""Presents a Gymnasium `VectorEnv` with same-step autoreset as a Stable-Baselines3 `VecEnv`."""

from typing import Any

import numpy as np
from gymnasium.vector import VectorEnv
from gymnasium.wrappers.vector import DictInfoToList

from rltrain.errors import UserError

try:
    from stable_baselines3.common.vec_env import VecEnv, VecMonitor
except ImportError as error:
    raise UserError("for_sb3 needs stable-baselines3. Install it with: pip install stable-baselines3") from error


def as_vec_env(env: VectorEnv) -> VecEnv:
    """Wrap `env` as a `VecEnv`, with the monitor that Stable-Baselines3 needs to report episode rewards."""
    return VecMonitor(_Adapter(env))


class _Adapter(VecEnv):
    """A `VecEnv` around a vector env. Its sub-environments are not separate objects, so they share attributes."""

    def __init__(self, env: VectorEnv) -> None:
        self._env = env
        self._with_listed_infos = DictInfoToList(env)
        super().__init__(env.num_envs, env.single_observation_space, env.single_action_space)

    def reset(self) -> Any:
        observations, self.reset_infos = self._with_listed_infos.reset(seed=self._seeds[0], options=self._options[0])
        self._reset_seeds()
        self._reset_options()
        return observations

    def step_async(self, actions: np.ndarray) -> None:
        self._actions = actions

    def step_wait(self) -> Any:
        observations, rewards, terminated, truncated, infos = self._with_listed_infos.step(self._actions)
        for info, is_truncated in zip(infos, truncated.tolist(), strict=True):
            info["TimeLimit.truncated"] = is_truncated
            if "final_obs" in info:
                info["terminal_observation"] = info.pop("final_obs")
        return observations, rewards.astype(np.float32), terminated | truncated, infos

    def close(self) -> None:
        self._env.close()

    def get_attr(self, attr_name: str, indices: Any = None) -> list[Any]:
        return [getattr(self._env, attr_name) for _ in self._get_indices(indices)]

    def set_attr(self, attr_name: str, value: Any, indices: Any = None) -> None:
        setattr(self._env, attr_name, value)

    def env_method(self, method_name: str, *method_args: Any, indices: Any = None, **method_kwargs: Any) -> list[Any]:
        if method_name != "action_masks":
            raise UserError(f"Unity's agents share one env, so '{method_name}' cannot be called on each.")
        masks = getattr(self._env, method_name)()
        return [masks[index] for index in self._get_indices(indices)]

    def env_is_wrapped(self, wrapper_class: type, indices: Any = None) -> list[bool]:
        return [False for _ in self._get_indices(indices)]
