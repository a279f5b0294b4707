"""Wraps one Unity build for the Gymnasium and PettingZoo APIs. A reset can reseed it, or restart it after a crash."""

import contextlib
import logging
import tempfile
import threading
import time
import weakref
from collections import defaultdict
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import attrs

from rltrain.config.loading import load_config, override
from rltrain.config.parameters import Distribution
from rltrain.envs.base import ActionsByBehavior, EnvContext, Stopped, Tick
from rltrain.envs.unity.env import UnityEnv
from rltrain.errors import EnvError, UserError
from rltrain.specs import BehaviorSpec

log = logging.getLogger(__name__)

PARAMETERS = "environment_parameters"
# Added to the seed at each start, so that a restarted player repeats neither its own seed nor another player's.
_SEED_STRIDE = 1009


class Game:
    """Starts, steps and closes one Unity build. After each `reset` or `send`, read the result from `ticks`."""

    def __init__(self, build: str | None, context: EnvContext) -> None:
        self.specs: dict[str, BehaviorSpec] = {}
        self._build = build
        self._context = context
        self._parameters: dict[str, Distribution] = {}
        self._stats: dict[str, list[float]] = defaultdict(list)
        self._env: UnityEnv | None = None
        self._cleanup = contextlib.ExitStack()
        self._unread: Tick | None = None
        self._is_stepping = False
        self._deadline = 0.0
        self._has_warned_of_seed = False
        # Close the player before Python joins its threads at exit. `atexit` runs too late: gRPC's thread would block
        # the exit while it waits for a reply to send to Unity.
        threading._register_atexit(weakref.finalize(self, self._cleanup.close))  # type: ignore[attr-defined]

    def prepare(self, seed: int | None = None, options: Mapping[str, Any] | None = None) -> None:
        """Apply a reset's seed and options, and start the player if needed, without waiting for it."""
        self._parameters = self._parameters | _distributions((options or {}).get(PARAMETERS))
        if seed is not None:
            self._reseed(int(seed))
        if self._env is None:
            self._start()

    def reset(self) -> None:
        if self._is_stepping:
            self._receive()
        with self._exchanging() as env:
            env.set_parameters(self._parameters)
            self._unread = env.reset()
        self._stats.clear()

    def send(self, actions: ActionsByBehavior) -> None:
        """Send the actions. A behavior that is left out gets idle actions."""
        with self._exchanging() as env:
            env.send(actions)
        self._is_stepping = True

    def ticks(self, awaited: str) -> Iterator[Tick]:
        """Yield the game's next step, and then keep stepping it with default actions until the caller stops.

        After `timeout_wait`, it raises an error that says what was `awaited`.
        """
        timeout = self._context.settings.timeout_wait
        self._deadline = time.monotonic() + timeout
        yield self._receive()
        while time.monotonic() < self._deadline:
            self.send({})
            yield self._receive()
        raise EnvError(
            f"The scene plays on, but {awaited} has not asked for a decision in {timeout:g} s (timeout_wait). "
            f"The behaviors so far are: {', '.join(self.specs)}."
        )

    def take_info(self) -> dict[str, Any]:
        """Return an `info` with what the game's `StatsRecorder` has sent since the last call."""
        stats = dict(self._stats)
        self._stats.clear()
        return {"stats": stats} if stats else {}

    def close(self) -> None:
        self._env = None
        self._unread = None
        self._is_stepping = False
        self._cleanup.close()

    def _start(self) -> None:
        logs = self._cleanup.enter_context(tempfile.TemporaryDirectory(prefix="rltrain-", ignore_cleanup_errors=True))
        # The player gets a log folder, so that error messages can quote its log.
        self._env = UnityEnv(self._build, attrs.evolve(self._context, log_dir=Path(logs)))
        self._cleanup.callback(self._env.close)
        self._context = attrs.evolve(self._context, seed=(self._context.seed + _SEED_STRIDE) % 2**31)

    def _reseed(self, seed: int) -> None:
        """Restart the player with a new seed, as Unity takes one only when it connects."""
        if self._build and not self._context.settings.attach:
            self.close()
            self._context = attrs.evolve(self._context, seed=(seed + self._context.index) % 2**31)
        elif not self._has_warned_of_seed:
            self._has_warned_of_seed = True
            log.warning("reset cannot reseed the Editor or an attached player. Pass seed= when you make the env.")

    def _receive(self) -> Tick:
        with self._exchanging() as env:
            tick = self._unread or env.receive()
            while tick.is_waiting:  # the Editor is paused, which does not count toward the timeout
                tick = env.receive()
                self._deadline = time.monotonic() + self._context.settings.timeout_wait
        self._unread = None
        self._is_stepping = False
        self.specs |= env.specs
        for tag, value, _ in tick.stats:
            self._stats[tag].append(value)
        return tick

    @contextlib.contextmanager
    def _exchanging(self) -> Iterator[UnityEnv]:
        """Yield the env, and close it on any error or Ctrl-C, as an interrupted exchange cannot be resumed."""
        if self._env is None:
            raise UserError("This env is closed. Call reset to start it again.")
        try:
            yield self._env
        except BaseException as error:
            self.close()
            if isinstance(error, Stopped):
                raise EnvError("The Editor has left Play mode. Call reset, and press Play again.") from None
            raise


def _distributions(values: Mapping[str, Any] | None) -> dict[str, Distribution]:
    """Parse parameters that are given as numbers or samplers, as in a config."""
    if not values:
        return {}
    parameters = load_config({"stats_writers": []}, [override(PARAMETERS, values, PARAMETERS)]).environment_parameters
    for name, parameter in parameters.items():
        if len(parameter.curriculum) > 1:
            raise UserError(f"'{name}' has lessons, which only rltrain's own training follows. Change it at a reset.")
    return {name: parameter.curriculum[0].value.sampler_parameters for name, parameter in parameters.items()}
