"""Makes and steps the copies of a Gymnasium env, through Gymnasium's own vector envs."""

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

from rltrain.config.parameters import Distribution
from rltrain.envs import watchdog
from rltrain.envs.base import EnvContext, Stopped
from rltrain.envs.frames import Frames
from rltrain.envs.parameters import STEP_LIMIT, ParameterDraws
from rltrain.errors import EnvError, UserError

Factory = Callable[[], gymnasium.Env]
Target = str | Factory | gymnasium.Env | VectorEnv


class Copies:
    """In this process, where a failure keeps its traceback."""

    def __init__(self, vector: VectorEnv) -> None:
        self.vector: Any = vector

    def set_parameters(self, parameters: Mapping[str, Distribution]) -> None:
        self.vector.call("set_environment_parameters", parameters)

    def reset(self, seed: int | None) -> Any:
        return self.vector.reset(seed=seed)

    def send(self, actions: Any) -> None:
        self._actions = actions

    def receive(self) -> Any:
        return self.vector.step(self._actions)

    def render(self) -> np.ndarray:
        frame: Any = self.vector.envs[0].render() if isinstance(self.vector, SyncVectorEnv) else self.vector.render()[0]
        return frame

    def close(self) -> None:
        with contextlib.suppress(EOFError, OSError):
            self.vector.close()


class _WorkerCopy(Copies):
    """One copy in a process of its own, where any failure is a reason to restart it."""

    def __init__(self, factory: Factory, context: EnvContext) -> None:
        watchdog.start()
        in_worker = functools.partial(_make_in_worker, factory, multiprocessing.current_process().pid)
        super().__init__(AsyncVectorEnv([in_worker], context="spawn", autoreset_mode=AutoresetMode.SAME_STEP))
        self._context, self._process = context, self.vector.processes[0]
        watchdog.guard(self._process.pid)

    def set_parameters(self, parameters: Mapping[str, Distribution]) -> None:
        with self._watching():
            super().set_parameters(parameters)

    def reset(self, seed: int | None) -> Any:
        with self._watching():
            self.vector.reset_async(seed=seed)
            self._wait_for_answer()
            return self.vector.reset_wait()

    def send(self, actions: Any) -> None:
        with self._watching():
            self.vector.step_async(actions)

    def receive(self) -> Any:
        with self._watching():
            self._wait_for_answer()
            return self.vector.step_wait()

    def render(self) -> np.ndarray:
        with self._watching():
            return super().render()

    def close(self) -> None:
        if self.vector._state.value != "default":  # it may never answer
            self._kill()
        super().close()

    def _wait_for_answer(self) -> None:
        limit = self._context.settings.timeout_wait
        deadline = time.monotonic() + limit
        while not self.vector.parent_pipes[0].poll(0.1):
            if self._context.stop.is_set():
                raise Stopped
            if time.monotonic() > deadline:
                raise TimeoutError(f"no answer in {limit:g} s; raise --timeout-wait if it is just slow")

    @contextlib.contextmanager
    def _watching(self) -> Iterator[None]:
        try:
            yield
        except Stopped:
            raise
        except Exception as error:
            self._process.join(0.5)
            code = self._process.exitcode
            self._kill()
            cause = f"exit code {code}" if code else f"{type(error).__name__}: {error}"
            raise EnvError(f"Env worker {self._context.index} failed ({cause}).") from error

    def _kill(self) -> None:
        watchdog.kill_tree(self._process.pid)
        self.vector.closed = True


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


class _KeptOpen(gymnasium.Wrapper):
    """The caller's own env. Some releases of Gymnasium close a vector env's copies when it is collected."""

    def close(self) -> None:
        pass


def open_copies(target: Target, context: EnvContext) -> Copies:
    if isinstance(target, VectorEnv):
        return Copies(target)
    if isinstance(target, gymnasium.Env):
        target = functools.partial(_KeptOpen, target)
    settings = context.settings
    factory = (
        functools.partial(_make, target, settings.env_kwargs, context.render) if isinstance(target, str) else target
    )
    if settings.subprocesses:
        return _WorkerCopy(factory, context)
    makers = [lambda: _WithParameters(factory())] * settings.num_envs
    return Copies(SyncVectorEnv(makers, copy=False, autoreset_mode=AutoresetMode.SAME_STEP))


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
