"""Gymnasium environments, through Gymnasium's own vector envs."""

import contextlib
import functools
import multiprocessing
import signal
import time
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import gymnasium
import numpy as np
from gymnasium.vector import AsyncVectorEnv, AutoresetMode, SyncVectorEnv, VectorEnv
from gymnasium.vector.utils import iterate

from rltrain.config.parameters import Distribution
from rltrain.config.settings import EnvSettings
from rltrain.envs import watchdog
from rltrain.envs.base import ActionsByBehavior, EnvContext, RemoteEnv, Stopped, Tick, take_actions
from rltrain.envs.frames import Frames
from rltrain.envs.parameters import STEP_LIMIT, ParameterDraws
from rltrain.envs.spaces import MASK_KEY, ActionCodec, ObservationCodec
from rltrain.errors import EnvError, UserError
from rltrain.specs import BehaviorSpec, Status, Steps

BEHAVIOR = "Agent"
Factory = Callable[[], gymnasium.Env]


class GymEnv(RemoteEnv):
    """All copies in this process, or one copy in a worker process. Each copy is one agent."""

    takes_config_name = True

    def __init__(self, target: str | Factory | VectorEnv, context: EnvContext) -> None:
        super().__init__(target, context)
        self._vector = target if isinstance(target, VectorEnv) else _vectorize(target, context)
        self._takes_parameters = not isinstance(target, VectorEnv)
        self._is_worker = self._takes_parameters and context.settings.subprocesses
        self._autoreset = AutoresetMode(self._vector.metadata.get("autoreset_mode", AutoresetMode.NEXT_STEP))
        self._observations = ObservationCodec(self._vector.single_observation_space)
        self._actions_codec = ActionCodec(self._vector.single_action_space)
        self.specs[BEHAVIOR] = BehaviorSpec(self._observations.specs, self._actions_codec.spec)
        self._agents = np.arange(self._vector.num_envs)
        self._all_allowed = np.ones((len(self._agents), sum(self._actions_codec.spec.branches)), bool)
        self._deciding: np.ndarray | None = None  # [n] bool, if some copies spend the next step resetting
        self._seed: int | None = context.seed
        self._unsent_parameters: Mapping[str, Distribution] = {}

    @classmethod
    def instance_count(cls, settings: EnvSettings) -> int:
        return settings.num_envs if settings.subprocesses else 1

    def set_parameters(self, parameters: Mapping[str, Distribution]) -> None:
        if not self._takes_parameters:
            raise UserError("environment_parameters need a factory of single envs, not of a vector env.")
        self._unsent_parameters = parameters  # a worker cannot be called in the middle of a step

    def _send_parameters(self) -> None:
        if self._unsent_parameters:
            with self._watching_worker():
                self._worker.call("set_environment_parameters", self._unsent_parameters)
            self._unsent_parameters = {}

    def reset(self) -> Tick:
        self._send_parameters()
        with self._watching_worker():
            if self._is_worker:
                self._worker.reset_async(seed=self._seed)
                observation, info = self._wait(self._worker.reset_wait)
            else:
                observation, info = self._vector.reset(seed=self._seed)
        self._seed, self._deciding = None, None
        return Tick({BEHAVIOR: self._decisions(observation, info, np.zeros(len(self._agents), np.float32))})

    def send(self, actions: ActionsByBehavior) -> None:
        self._send_parameters()
        spec = self._actions_codec.spec
        chosen, _ = take_actions(actions.get(BEHAVIOR), 0, spec, self._all_allowed, self._deciding)
        self._batch = self._actions_codec.to_batch(chosen)
        if self._is_worker:
            with self._watching_worker():
                self._worker.step_async(self._batch)

    def receive(self) -> Tick:
        if self._is_worker:
            with self._watching_worker():
                observation, reward, terminated, truncated, info = self._wait(self._worker.step_wait)
        else:
            observation, reward, terminated, truncated, info = self._vector.step(self._batch)
        steps = self._decisions(observation, info, np.array(reward, np.float32))
        ended = np.flatnonzero(terminated | truncated)
        self._deciding = None
        if not len(ended):
            return Tick({BEHAVIOR: steps})

        endings = steps[ended]
        endings.status[:] = np.where(terminated[ended], Status.TERMINATED, Status.TRUNCATED)
        steps.reward[ended] = 0
        if self._autoreset == AutoresetMode.SAME_STEP:
            endings.observations = self._observations.from_each(info["final_obs"][ended])
            if self._observations.holds_mask:
                endings.mask = np.stack([self._actions_codec.mask(each[MASK_KEY]) for each in info["final_obs"][ended]])
            else:
                endings.mask = self._masks(None, info.get("final_info", {}))[ended]
        elif self._autoreset == AutoresetMode.NEXT_STEP:
            self._deciding = ~(terminated | truncated)
            steps = steps[self._deciding]
        else:
            steps = self._decisions(*self._vector.reset(options={"reset_mask": terminated | truncated}), steps.reward)
        return Tick({BEHAVIOR: Steps.join([endings, steps])})

    def render(self) -> np.ndarray | None:
        if self._vector.render_mode != "rgb_array":
            return None
        if isinstance(self._vector, SyncVectorEnv):
            return self._vector.envs[0].render()  # type: ignore[return-value]
        with self._watching_worker():
            return self._worker.render()[0]

    def close(self) -> None:
        if self._is_worker and self._worker._state.value != "default":  # it may never answer
            watchdog.kill_tree(self._worker.processes[0].pid)
            self._worker.closed = True
        with contextlib.suppress(EOFError, OSError):
            self._vector.close()

    def _decisions(self, observation: Any, info: dict[str, Any], reward: np.ndarray) -> Steps:
        status = np.zeros(len(self._agents), np.int8)
        return Steps(
            self._agents, self._observations.from_batch(observation), self._masks(observation, info), reward, status
        )

    def _masks(self, observation: Any, info: dict[str, Any]) -> np.ndarray:
        if self._observations.holds_mask:
            each = iterate(self._vector.observation_space[MASK_KEY], observation[MASK_KEY])  # type: ignore[index]
        elif MASK_KEY in info:
            each = (
                mask if present else None for mask, present in zip(info[MASK_KEY], info[f"_{MASK_KEY}"], strict=True)
            )
        else:
            return self._all_allowed
        return np.stack([self._actions_codec.mask(mask) for mask in each])

    @property
    def _worker(self) -> Any:
        return self._vector

    def _wait(self, result: Callable[[], Any]) -> Any:
        deadline = time.monotonic() + self.context.settings.timeout_wait
        while not self._worker.parent_pipes[0].poll(0.1):
            if self.context.stop.is_set():
                raise Stopped
            if time.monotonic() > deadline:
                raise multiprocessing.TimeoutError(
                    f"no answer in {self.context.settings.timeout_wait:g} s; raise --timeout-wait if it is just slow"
                )
        return result()

    @contextlib.contextmanager
    def _watching_worker(self) -> Iterator[None]:
        """In a worker, any failure is a reason to restart it. In this process, it keeps its traceback."""
        try:
            yield
        except Exception as error:
            if not self._is_worker or isinstance(error, Stopped):
                raise
            process = self._worker.processes[0]
            process.join(0.5)
            cause = f"exit code {process.exitcode}" if process.exitcode else f"{type(error).__name__}: {error}"
            watchdog.kill_tree(process.pid)
            self._worker.closed = True
            raise EnvError(f"Env worker {self.context.index} failed ({cause}).") from error


class _WithParameters(gymnasium.Wrapper):
    """Draws the environment parameters at each reset, and passes them on as its options."""

    def __init__(self, env: gymnasium.Env) -> None:
        super().__init__(env)
        self._draws, self._frames = ParameterDraws(), Frames()
        self._steps_left = np.inf

    def render(self) -> Any:
        return self._frames.draw(self.env)

    def set_environment_parameters(self, parameters: Mapping[str, Distribution]) -> None:
        self._draws.distributions = parameters

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> Any:
        values = self._draws.draw(seed)
        self._steps_left = values.pop(STEP_LIMIT, np.inf)
        return self.env.reset(seed=seed, options={**values, **(options or {})} or None)

    def step(self, action: Any) -> Any:
        observation, reward, terminated, truncated, info = self.env.step(action)
        self._steps_left -= 1
        return observation, reward, terminated, truncated or self._steps_left <= 0, info


def _vectorize(target: str | Factory, context: EnvContext) -> VectorEnv:
    factory = (
        functools.partial(_make, target, context.settings.env_kwargs, context.render)
        if isinstance(target, str)
        else target
    )
    if not context.settings.subprocesses:
        copies = [lambda: _WithParameters(factory())] * context.settings.num_envs
        return SyncVectorEnv(copies, copy=False, autoreset_mode=AutoresetMode.SAME_STEP)
    watchdog.start()
    in_worker = functools.partial(_make_in_worker, factory, multiprocessing.current_process().pid)
    vector = AsyncVectorEnv([in_worker], context="spawn", autoreset_mode=AutoresetMode.SAME_STEP)
    watchdog.guard(vector.processes[0].pid)
    return vector


def _make(env_id: str, kwargs: dict[str, Any], render: bool) -> gymnasium.Env:
    try:
        if render:
            with contextlib.closing(gymnasium.make(env_id, **kwargs)) as trial:
                if "rgb_array" in trial.metadata.get("render_modes", ()):
                    kwargs = kwargs | {"render_mode": "rgb_array"}
        return gymnasium.make(env_id, **kwargs)
    except (gymnasium.error.Error, ImportError) as error:
        raise UserError(f"Cannot make the Gymnasium env '{env_id}': {error}") from error
    except TypeError as error:
        raise UserError(f"Cannot make '{env_id}'. Check env_settings.env_kwargs: {error}") from error


def _make_in_worker(factory: Factory, parent: int | None) -> gymnasium.Env:
    if multiprocessing.current_process().pid != parent:
        signal.signal(signal.SIGINT, signal.SIG_IGN)  # the trainer saves first, then closes its workers
    return _WithParameters(factory())
