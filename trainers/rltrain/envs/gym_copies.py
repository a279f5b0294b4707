"""Wraps, checks and steps the copies of a Gymnasium env, through Gymnasium's own vector envs."""

import contextlib
import functools
import multiprocessing
import time
import warnings
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import gymnasium
import numpy as np
from gymnasium.vector import AsyncVectorEnv, AutoresetMode, SyncVectorEnv, VectorEnv

from rltrain.config.parameters import STEP_LIMIT, Distribution, ParameterDraws
from rltrain.config.settings import EnvSettings
from rltrain.envs import results, watchdog
from rltrain.envs.base import EnvContext, Stopped, seed_global_generators
from rltrain.envs.codec import ObservationCodec
from rltrain.envs.makers import make_gym, with_gym_wrappers
from rltrain.envs.measures import packed
from rltrain.envs.results import MASK_KEY, MASK_METHOD, Frames, call_step
from rltrain.envs.running_statistics import RunningStatistics, report_own_returns, wrappers_of
from rltrain.envs.spaces import branches_of
from rltrain.errors import EnvError, UserError

Factory = Callable[[], gymnasium.Env]
Target = str | Factory | gymnasium.Env | VectorEnv

_BATCHING_NOTE = (
    "If the vector env failed to batch what its copies returned, give rltrain a function that makes one env, "
    "and num_envs. It then checks each copy, and leaves out the info that it does not use."
)


def effective_action_space(env: Any) -> gymnasium.Space:
    """Return a single env's action space. Under ClipAction, which declares no bounds, return the inner bounds."""

    def declared(layer: Any) -> gymnasium.Space:
        return layer.single_action_space if isinstance(layer, gymnasium.vector.VectorEnv) else layer.action_space

    for wrapper in wrappers_of(env):
        if declared(wrapper) != declared(env):
            break
        if isinstance(wrapper, gymnasium.wrappers.ClipAction | gymnasium.wrappers.vector.ClipAction):
            return effective_action_space(wrapper.env)
    return declared(env)


class Checked(gymnasium.Wrapper):
    """A wrapper that checks what one env returns, and cleans it up so that a vector env can batch it.

    Each observation is copied, as an env may reuse its array. `info` keeps only the action mask and, at an episode's
    end, its numbers. Gymnasium cannot batch an `info` value whose type changes.
    """

    def __init__(self, env: gymnasium.Env) -> None:
        super().__init__(env)
        codec = ObservationCodec(env.observation_space)
        self.observation_space = codec.space
        self.effective_action_space = effective_action_space(env)
        self._checked_copy = codec.checked_copy
        # The sizes of the discrete action branches. Empty if the action mask is part of the observation.
        self._branches = () if codec.holds_mask else branches_of(env.action_space)
        method = env.get_wrapper_attr(MASK_METHOD) if env.has_wrapper_attr(MASK_METHOD) else None
        self._mask_method = method if callable(method) and self._branches else None
        # The step limit is counted here, as a TimeLimit wrapper would slow a cheap env down.
        self._steps_left = np.inf

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> Any:
        observation, info = results.observation_and_info(results.call_reset(self.env, seed=seed, options=options))
        return self._checked_copy(observation), self._info(info, is_final=False)

    def step(self, action: Any) -> Any:
        observation, reward, terminated, truncated, info = call_step(self.env, action)
        if not (isinstance(reward, float) and type(terminated) is type(truncated) is bool):
            reward = results.one_number(reward, "reward")
            terminated = results.flag(terminated, "terminated")
            truncated = results.flag(truncated, "truncated")
        self._steps_left -= 1
        truncated = truncated or self._steps_left <= 0
        info = self._info(info, terminated or truncated) if info or self._mask_method else {}
        return self._checked_copy(observation), reward, terminated, truncated, info

    def _info(self, info: Any, is_final: bool) -> dict[str, Any]:
        mask = info.get(MASK_KEY) if info and self._branches else None
        if mask is None and self._mask_method:
            # Ignore errors after the last step. An env written for sb3-contrib is never asked for a mask there.
            with contextlib.suppress(Exception) if is_final else contextlib.nullcontext():
                mask = self._mask_method()
        kept = {} if mask is None else {MASK_KEY: results.flat_mask(mask, self._branches)}
        return kept | packed(info) if is_final else kept


class CheckedUnderWrappers(Checked):
    """A `Checked` that also passes on `info` and attributes, which the user's vector wrappers may read."""

    def __getattr__(self, name: str) -> Any:
        return getattr(self.env, name)

    def _info(self, info: Any, is_final: bool) -> dict[str, Any]:
        mask = {key: value for key, value in super()._info(info, is_final).items() if key == MASK_KEY}
        return mask | dict(info or {})


class WithParameters(Checked):
    """A `Checked` that also samples the environment parameters at each reset, and passes them as options."""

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
    """A wrapper that ignores `close`, for an env that the caller owns.

    Some Gymnasium releases close a vector env's inner envs when it is garbage collected.
    """

    def close(self) -> None:
        pass


class Copies:
    """Steps the copies of an env as a Gymnasium vector env, in this process. Errors pass through unchanged."""

    takes_parameters = True

    def __init__(self, vector: VectorEnv) -> None:
        self.vector: Any = vector
        self.declared_action_space = vector.single_action_space
        self.action_space = self._effective_action_space()
        self._statistics = RunningStatistics(vector)

    def _effective_action_space(self) -> gymnasium.Space:
        return self.vector.get_attr("effective_action_space")[0]

    def statistics(self) -> str | None:
        return self._statistics.to_json() if self._statistics else None

    def load_statistics(self, text: str, frozen: bool) -> None:
        self._statistics.load(text, frozen)

    def set_parameters(self, parameters: Mapping[str, Distribution]) -> None:
        self.vector.call("set_environment_parameters", parameters)

    def reset(self, seed: int | None) -> Any:
        return self.vector.reset(seed=seed)

    def reset_some(self, which: np.ndarray) -> Any:
        return self.vector.reset(options={"reset_mask": which})

    def send(self, actions: Any) -> None:
        self._actions = actions

    def receive(self) -> Any:
        return self.vector.step(self._actions)

    def masks(self) -> Any:
        """Return each copy's action mask from an `action_masks` method, or None if that is not where they come from."""
        return None

    def render(self) -> np.ndarray | None:
        frame: Any = self.vector.envs[0].render() if isinstance(self.vector, SyncVectorEnv) else self.vector.render()[0]
        return frame

    def close(self) -> None:
        with contextlib.suppress(EOFError, OSError):
            self.vector.close()


class _UsersVector(Copies):
    """Steps the user's own vector env. Its copies are checked before batching if it is a `SyncVectorEnv`."""

    takes_parameters = False

    def __init__(self, vector: VectorEnv) -> None:
        super().__init__(vector)
        inner: Any = vector.unwrapped
        self._frames = Frames()
        self._checked: list[Checked] = []
        self._masks: Callable[[], Any] | None = None
        has_own_spaces = all(
            getattr(vector, space) == getattr(inner, space)
            for space in ("single_observation_space", "single_action_space")
        )
        if type(inner) is SyncVectorEnv and has_own_spaces:
            self._checked = [(Checked if vector is inner else CheckedUnderWrappers)(env) for env in inner.envs]
            self.action_space = self._checked[0].effective_action_space
        if callable(method := getattr(vector, results.MASK_METHOD, getattr(inner, results.MASK_METHOD, None))):
            self._masks = method
        elif not self._checked and _copies_have(inner, results.MASK_METHOD):
            self._masks = functools.partial(inner.call, results.MASK_METHOD)

    def _effective_action_space(self) -> gymnasium.Space:
        return effective_action_space(self.vector)

    def reset(self, seed: int | None) -> Any:
        with self._checking():
            return results.observation_and_info(results.call_reset(self.vector, seed=seed))

    def reset_some(self, which: np.ndarray) -> Any:
        with self._checking():
            return super().reset_some(which)

    def receive(self) -> Any:
        with self._checking():
            observation, reward, terminated, truncated, info = results.call_step(self.vector, self._actions)
        count = self.vector.num_envs
        return (
            observation,
            results.numbers(reward, count, "reward"),
            results.numbers(terminated, count, "terminated").astype(bool),
            results.numbers(truncated, count, "truncated").astype(bool),
            info,
        )

    def masks(self) -> Any:
        return self._masks() if self._masks else None

    def render(self) -> np.ndarray | None:
        if isinstance(self.vector, SyncVectorEnv):
            return self._frames.draw(self.vector.envs[0])
        frames = self._frames.draw(self.vector)  # a frame for each copy
        return None if frames is None else frames[0]

    @contextlib.contextmanager
    def _checking(self) -> Iterator[None]:
        """Wrap the vector env's inner envs in `Checked` during the `with` block, and unwrap them afterward."""
        inner = self.vector.unwrapped
        if self._checked:
            inner.envs = self._checked
        try:
            yield
        except (TypeError, ValueError) as error:
            error.add_note(_BATCHING_NOTE)
            raise
        finally:
            if self._checked:
                inner.envs = [each.env for each in self._checked]


def _copies_have(vector: VectorEnv, name: str) -> bool:
    return isinstance(vector, SyncVectorEnv | AsyncVectorEnv) and all(vector.call("has_wrapper_attr", name))


class _WorkerCopy(Copies):
    """Steps one copy in a subprocess. A failure raises `EnvError`, so that the pool restarts it."""

    def __init__(self, factory: Factory, context: EnvContext) -> None:
        watchdog.start()
        in_worker = functools.partial(_make_in_worker, factory, multiprocessing.current_process().pid, context.seed)
        super().__init__(AsyncVectorEnv([in_worker], context="spawn", autoreset_mode=AutoresetMode.SAME_STEP))
        self._context = context
        self._process = self.vector.processes[0]
        self._is_busy = False  # whether a request to the subprocess is still unanswered
        watchdog.guard(self._process.pid)
        # Hide Gymnasium's warning with the subprocess's traceback. A UserError is shown without one.
        warnings.filterwarnings("ignore", rf"(?s).*{UserError.__module__}\.{UserError.__name__}: ")

    def set_parameters(self, parameters: Mapping[str, Distribution]) -> None:
        with self._watching():
            super().set_parameters(parameters)

    def statistics(self) -> str | None:
        with self._watching():
            return super().statistics()

    def load_statistics(self, text: str, frozen: bool) -> None:
        with self._watching():
            super().load_statistics(text, frozen)

    def reset(self, seed: int | None) -> Any:
        with self._watching():
            self.vector.reset_async(seed=seed)
            self._wait_for_answer()
            return self.vector.reset_wait()

    def send(self, actions: Any) -> None:
        with self._watching():
            self.vector.step_async(actions)
        self._is_busy = True

    def receive(self) -> Any:
        with self._watching():
            self._wait_for_answer()
            return self.vector.step_wait()

    def render(self) -> np.ndarray | None:
        with self._watching():
            return super().render()

    def close(self) -> None:
        if self._is_busy:  # a busy worker may never answer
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
        self._is_busy = True
        try:
            yield
        except Stopped:
            raise
        except UserError:  # the env's code is wrong, so a restart would not help
            self._kill()
            raise
        except Exception as error:
            self._process.join(0.5)
            code = self._process.exitcode
            self._kill()
            cause = f"exit code {code}" if code else f"{type(error).__name__}: {error}"
            raise EnvError(f"Env worker {self._context.index} failed ({cause}).") from error
        self._is_busy = False

    def _kill(self) -> None:
        watchdog.kill_tree(self._process.pid)
        self.vector.closed = True


def open_copies(target: Target, context: EnvContext) -> Copies:
    settings = context.settings
    if isinstance(target, str) and settings.vectorized:
        target = make_gym(target, settings, context.render, context.seed)
    if isinstance(target, VectorEnv):
        return _UsersVector(report_own_returns(with_gym_wrappers(target, settings)))
    if isinstance(target, gymnasium.Env):
        target = functools.partial(KeptOpen, target)
    bare = functools.partial(make_gym, target, settings, context.render) if isinstance(target, str) else target
    factory = functools.partial(_make_wrapped, bare, settings)
    if settings.subprocesses:
        return _WorkerCopy(factory, context)
    makers = [lambda: WithParameters(factory())] * settings.num_envs
    return Copies(SyncVectorEnv(makers, copy=False, autoreset_mode=AutoresetMode.SAME_STEP))


def _make_wrapped(factory: Factory, settings: EnvSettings) -> gymnasium.Env:
    return report_own_returns(with_gym_wrappers(factory(), settings))


def _make_in_worker(factory: Factory, parent: int | None, seed: int) -> gymnasium.Env:
    if multiprocessing.current_process().pid != parent:
        watchdog.leave_interrupts_to_the_trainer()
        seed_global_generators(seed)
    return WithParameters(factory())
