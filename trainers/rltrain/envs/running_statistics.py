"""Saves and restores the statistics of Gymnasium's NormalizeObservation and NormalizeReward, anywhere in a stack."""

import functools
import json
from collections.abc import Callable
from typing import Any, NamedTuple

import gymnasium
import numpy as np
from gymnasium.vector import AsyncVectorEnv, SyncVectorEnv, VectorWrapper
from gymnasium.wrappers.utils import RunningMeanStd

from rltrain.envs.measures import OWN_RETURN
from rltrain.errors import UserError

OBSERVATIONS = "obs_rms"  # the attributes in which the two wrappers keep their statistics
REWARDS = "return_rms"


class _Frozen(RunningMeanStd):
    """Statistics that ignore new data."""

    def update_from_moments(self, *_: Any, **__: Any) -> None:
        pass


class _Layer(NamedTuple):
    """Access to one wrapper's statistics in a vector env: `get` reads the first env's, and `set` writes all envs'."""

    get: Callable[[], Any]
    set: Callable[[Any], None]


class RunningStatistics:
    """The statistics of all normalizing wrappers in an env or a vector env. It is falsy if there are none."""

    def __init__(self, env: Any) -> None:
        self._layers = {name: layers for name in (OBSERVATIONS, REWARDS) if (layers := _layers_of(env, name))}

    def __bool__(self) -> bool:
        return bool(self._layers)

    def to_json(self) -> str:
        def moments(own: RunningMeanStd) -> dict[str, Any]:
            return {key: np.asarray(getattr(own, key)).tolist() for key in ("mean", "var", "count")}

        return json.dumps({name: [moments(each.get()) for each in layers] for name, layers in self._layers.items()})

    def load(self, text: str, frozen: bool) -> None:
        """Set the statistics from `to_json`. Unless they are `frozen`, the wrappers go on updating them."""
        saved = json.loads(text)
        needed = [np.shape(each["mean"]) for each in saved.get(OBSERVATIONS, ())]
        if needed and needed != [each.get().mean.shape for each in self._layers.get(OBSERVATIONS, ())]:
            raise UserError(
                f"The model was trained under NormalizeObservation, on observations of the shape {list(needed[0])}, "
                "and this env lacks that wrapper or has another shape. Wrap the env as in training."
            )
        for name, layers in self._layers.items():
            for layer, moments in zip(layers, saved.get(name, ()), strict=False):
                restored = _Frozen() if frozen else RunningMeanStd()
                dtype = np.asarray(layer.get().mean).dtype
                restored.mean, restored.var = (np.array(moments[key], dtype) for key in ("mean", "var"))
                restored.count = moments["count"]
                layer.set(restored)


def normalizes_observations(text: str | None) -> bool:
    """Whether a policy with these saved statistics needs them for its inputs."""
    return OBSERVATIONS in json.loads(text or "{}")


def wrappers_of(env: Any) -> list[Any]:
    """List an env's wrappers, outermost first. For a vector env, the wrappers of its inner envs are left out."""
    return [env, *wrappers_of(env.env)] if isinstance(env, gymnasium.Wrapper | VectorWrapper) else []


def _holders(env: Any, name: str) -> list[Any]:
    return [each for each in wrappers_of(env) if isinstance(vars(each).get(name), RunningMeanStd)]


def _layers_of(env: Any, name: str) -> list[_Layer]:
    def in_process(holders: tuple[Any, ...]) -> _Layer:
        def set_all(value: RunningMeanStd) -> None:
            for holder in holders:
                setattr(holder, name, value)

        return _Layer(functools.partial(getattr, holders[0], name), set_all)

    inner = getattr(env, "unwrapped", None)
    copies = inner.envs if isinstance(inner, SyncVectorEnv) else []
    of_copies = zip(*(_holders(each, name) for each in copies), strict=False)
    layers = list(map(in_process, [*zip(_holders(env, name)), *of_copies]))
    if isinstance(inner, AsyncVectorEnv) and all(inner.call("has_wrapper_attr", name)):
        remote = _Layer(lambda: inner.get_attr(name)[0], functools.partial(inner.set_attr, name))
        layers += [remote] * isinstance(remote.get(), RunningMeanStd)
    return layers


def report_own_returns(env: Any) -> Any:
    """Make `info` carry the episode's return from before any NormalizeReward. Returns `env`."""
    inner = env.unwrapped
    copies = [each for each in inner.envs if _holders(each, REWARDS)] if isinstance(inner, SyncVectorEnv) else []
    for stack in copies or [env]:
        for holder in _holders(stack, REWARDS)[-1:]:
            kind = _OwnReturns if isinstance(holder, VectorWrapper) else _OwnReturn
            if not isinstance(holder.env, kind):
                holder.env = kind(holder.env)
    return env


class _OwnReturn(gymnasium.Wrapper):
    """Adds the episode's return to `info` at every step, as an outer wrapper may end the episode."""

    _total = 0.0

    def reset(self, **arguments: Any) -> Any:
        self._total = 0.0
        return self.env.reset(**arguments)

    def step(self, action: Any) -> Any:
        observation, reward, terminated, truncated, info = self.env.step(action)
        self._total += np.asarray(reward).item()
        return observation, reward, terminated, truncated, {OWN_RETURN: self._total, **(info or {})}


class _OwnReturns(VectorWrapper):
    """The same as `_OwnReturn`, for a vector env in any autoreset mode."""

    _totals: Any = 0.0

    def reset(self, **arguments: Any) -> Any:
        if "reset_mask" not in (arguments.get("options") or ()):
            self._totals = 0.0
        return self.env.reset(**arguments)

    def step(self, actions: Any) -> Any:
        observation, reward, terminated, truncated, info = self.env.step(actions)
        totals = self._totals + np.asarray(reward, np.float64)
        self._totals = np.where(np.logical_or(terminated, truncated), 0, totals)
        if isinstance(info, dict):
            final = {"final_info": {OWN_RETURN: totals, **info.get("final_info", {})}} if "final_obs" in info else {}
            info = {OWN_RETURN: totals, **info, **final}
        return observation, reward, terminated, truncated, info
