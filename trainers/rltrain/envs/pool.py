"""Runs many instances of an environment as one: joins their steps, numbers their agents, and restarts them."""

from __future__ import annotations

import logging
import threading
import time
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import attrs
import numpy as np

from rltrain.config.parameters import Distribution
from rltrain.config.settings import EnvSettings
from rltrain.envs.base import ActionsByBehavior, Env, EnvContext, Rejoined, Stopped, Tick, take_actions
from rltrain.envs.screening import Screen
from rltrain.errors import EnvError, UserError
from rltrain.specs import BehaviorSpec, EnvSpaces, Steps

log = logging.getLogger(__name__)

SEEDS_PER_RESTART = 100_003
GROUPS_PER_INSTANCE = 1 << 32


class RestartBudget:
    """Counts the restarts of one player or worker against the limits in the settings."""

    def __init__(self, settings: EnvSettings) -> None:
        self._settings = settings
        self._times: list[float] = []  # when each restart happened that counts toward the limits
        self._count = 0  # the number of restarts, including reconnections that the limits ignore

    def spend(self, error: EnvError, outcome: str = "Restarting it.") -> None:
        """Count and log a restart after `error`. Raises `EnvError` if there have been too many."""
        self._count += 1
        if isinstance(error, Rejoined) and not error.counts_as_restart:
            return
        settings = self._settings
        now = time.monotonic()
        recent = sum(now - then < settings.restarts_rate_limit_period_s for then in self._times)
        for count, limit, flag in (
            (len(self._times), settings.max_lifetime_restarts, "--max-lifetime-restarts"),
            (recent, settings.restarts_rate_limit_n, "--restarts-rate-limit-n"),
        ):
            if 0 <= limit <= count:
                raise EnvError(f"{error}\nIt is not restarted again, as {flag} is {limit}.") from error
        log.warning("%s\n%s Its unfinished steps are dropped.", error, outcome)
        self._times.append(now)

    def seed(self, first: int) -> int:
        """Return a new seed for each restart, so that the same crash does not repeat."""
        return (first + SEEDS_PER_RESTART * self._count) % 2**31


class Slots:
    """Gives each agent of one behavior a slot: a small array index that is unique across all instances.

    An agent's slot is freed for reuse when its episode ends.
    """

    def __init__(self) -> None:
        self._by_instance: dict[int, dict[int, int]] = {}
        self._free: list[int] = []
        self._freed_in_this_tick: list[int] = []
        self._count = 0

    def assign(self, instance: int, agents: np.ndarray, endings: int) -> np.ndarray:
        """Return the slots for a tick's rows, of which the first `endings` end an episode.

        An agent that ends an episode without ever having asked for an action gets -1.
        """
        known = self._by_instance.setdefault(instance, {})
        ids = agents.tolist()
        ended = {agent: known.pop(agent) for agent in ids[:endings] if agent in known}
        slots = [ended.get(agent, -1) for agent in ids[:endings]]
        for agent in ids[endings:]:
            if agent not in known:
                known[agent] = ended.pop(agent) if agent in ended else self._new_slot()
            slots.append(known[agent])
        self._freed_in_this_tick += ended.values()
        return np.array(slots, np.int64)

    def drop(self, instance: int) -> list[int]:
        """Forget every agent of an instance, and return their slots."""
        slots = list(self._by_instance.pop(instance, {}).values())
        self._freed_in_this_tick += slots
        return slots

    def end_tick(self) -> None:
        # Slots are reused only from the next tick on, so that in one tick a slot always means the same agent.
        self._free += reversed(self._freed_in_this_tick)
        self._freed_in_this_tick.clear()

    def _new_slot(self) -> int:
        if self._free:
            return self._free.pop()
        self._count += 1
        return self._count - 1


@attrs.define(eq=False)
class _Request:
    """The agents of one behavior in one instance that wait for actions."""

    own_name: str
    mask: np.ndarray  # [n, sum(branches)]
    usable: np.ndarray | None  # [n] bool, false for rows with NaN or inf, which get a default action


@attrs.define(eq=False)
class _Instance:
    """One running env, and what the pool keeps about it."""

    context: EnvContext
    env: Env
    restarts: RestartBudget
    requests: dict[str, _Request] | None = None  # None while the env is stepping
    failure: EnvError | None = None
    screens: dict[str, Screen] = attrs.Factory(dict)
    behaviors: set[str] = attrs.Factory(set)  # the behaviors whose sensors and actions were checked


@attrs.define
class _TickParts:
    """The parts of one tick, gathered from the instances."""

    parts: dict[str, list[Steps]] = attrs.Factory(lambda: defaultdict(list))
    dropped: dict[str, list[int]] = attrs.Factory(lambda: defaultdict(list))
    skipped: dict[str, list[int]] = attrs.Factory(lambda: defaultdict(list))
    stats: list[Any] = attrs.Factory(list)
    is_waiting: bool = False
    statistics: str | None = None


class EnvPool:
    """Steps all instances together or, with `lockstep` off, returns the ticks of whichever are ready.

    If `is_borrowed`, the env belongs to the caller, so the pool neither restarts nor closes it.
    """

    def __init__(
        self,
        make: Callable[[EnvContext], Env],
        contexts: Sequence[EnvContext],
        rename: Callable[[Env, str], str],
        is_borrowed: bool = False,
    ) -> None:
        self._is_borrowed = is_borrowed
        self.specs: dict[str, BehaviorSpec] = {}
        self.lockstep = True
        self.share_in_tick = 1.0  # the share of the instances that the last `receive` took a step from
        # If true, a stopped or paused Unity Editor yields empty ticks. Otherwise calls block until it plays.
        self.reports_waiting = False
        self._make = make
        self._rename = rename
        self.stop = contexts[0].stop
        self._wake = contexts[0].wake
        self._parameters: Mapping[str, Distribution] = {}
        self._trained: tuple[EnvSpaces, bool] | None = None  # the last arguments of `adapt_to_policy`
        self._statistics: str | None = None  # the latest normalizer statistics that an env reported in training
        self._slots: dict[str, Slots] = defaultdict(Slots)
        self._instances: list[_Instance] = []
        self._has_started = False
        try:
            for context in contexts:
                self._instances.append(_Instance(context, make(context), RestartBudget(context.settings), requests={}))
        except BaseException:
            self.close()
            raise

    def __enter__(self) -> EnvPool:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def set_parameters(self, parameters: Mapping[str, Distribution]) -> None:
        if parameters:
            self._parameters = parameters
            for instance in self._instances:
                self._try(instance, instance.env.set_parameters, parameters)

    def adapt_to_policy(self, trained: EnvSpaces, is_learning: bool) -> bool:
        """Call `Env.adapt_to_policy` on each instance. In training, newer statistics replace those of `trained`."""
        self._trained = trained, is_learning
        return any(list(map(self._adapt, self._instances)))

    def _adapt(self, instance: _Instance) -> bool:
        if self._trained is None:
            return False
        trained, is_learning = self._trained
        if is_learning and self._statistics:
            trained = attrs.evolve(trained, statistics=self._statistics)
        return instance.env.adapt_to_policy(trained, is_learning)

    def reset(self) -> Tick:
        gathered = _TickParts()
        for instance in self._instances:
            if instance.requests is None:
                self._try(instance, instance.env.receive)
            self._drop_agents(instance, gathered)
            self._collect(instance, instance.env.reset, gathered)
        self._has_started = True
        return self._finish(gathered)

    def step(self, actions: ActionsByBehavior) -> Tick:
        self.send(actions)
        return self.receive()

    def send(self, actions: ActionsByBehavior) -> None:
        """Start a step. `actions` must be in the order in which agents asked for them in the last tick."""
        taken: dict[str, int] = defaultdict(int)
        for instance in self._instances:
            if instance.requests is None:
                continue
            own = {}
            for name, request in instance.requests.items():
                own[request.own_name], taken[name] = take_actions(
                    actions.get(name), taken[name], self.specs[name].actions, request.mask, request.usable
                )
            instance.requests = None
            self._try(instance, instance.env.send, own)

    def receive(self) -> Tick:
        gathered = _TickParts()
        instances = self._instances if self.lockstep else self._ready_instances()
        self.share_in_tick = len(instances) / len(self._instances)
        for instance in instances:
            self._collect(instance, instance.env.receive, gathered)
        return self._finish(gathered)

    def is_stepping(self) -> bool:
        """Whether `receive` would have to wait."""
        is_enough = all if self.lockstep else any
        return not is_enough(each.failure or each.env.is_ready() for each in self._instances)

    @property
    def game_seconds(self) -> float:
        """The duration of the game's last step. It is 0 with several games, whose steps arrive in any order."""
        return self._instances[0].env.game_seconds if len(self._instances) == 1 else 0.0

    def render(self) -> np.ndarray | None:
        return self._try(self._instances[0], self._instances[0].env.render)

    def close(self) -> None:
        instances = self._instances
        self._instances = []
        if self._is_borrowed:
            return
        # A player takes seconds to quit, so they quit in parallel.
        remote = [threading.Thread(target=each.env.close) for each in instances if each.env.closes_slowly]
        for thread in remote:
            thread.start()
        for instance in instances:
            if not instance.env.closes_slowly:
                instance.env.close()
        for thread in remote:
            thread.join()

    def _ready_instances(self) -> list[_Instance]:
        while True:
            self._wake.clear()
            if ready := [each for each in self._instances if each.failure or each.env.is_ready()]:
                return ready
            if self.stop.is_set():
                raise Stopped
            self._wake.wait(0.1)

    def _try(self, instance: _Instance, call: Callable[..., Any], *arguments: Any) -> Any:
        """Call an instance's method. An `EnvError` is stored, and `_collect` later restarts the instance."""
        try:
            return None if instance.failure else call(*arguments)
        except EnvError as error:
            instance.failure = error

    def _collect(self, instance: _Instance, fetch: Callable[[], Tick], gathered: _TickParts) -> None:
        tick = self._try(instance, fetch)
        while instance.failure or (tick.is_waiting and not self.reports_waiting):
            if instance.failure:
                self._drop_agents(instance, gathered)
                self._restart(instance, instance.failure)
                tick = self._try(instance, instance.env.reset)
            else:
                tick = self._try(instance, instance.env.receive)
        gathered.is_waiting |= tick.is_waiting
        gathered.stats += tick.stats
        if tick.statistics:
            gathered.statistics = self._statistics = tick.statistics
        instance.requests = {}
        for own_name, steps in tick.steps.items():
            self._admit(instance, own_name, steps, gathered)

    def _admit(self, instance: _Instance, own_name: str, steps: Steps, gathered: _TickParts) -> None:
        """Drop a behavior's rows that hold NaN, and replace the env's agent and group ids with unique ones."""
        name = self._rename(instance.env, own_name)
        index = instance.context.index
        endings = steps.endings
        if name not in instance.behaviors:
            self._learn_spec(name, instance.env.specs[own_name])
            instance.behaviors.add(name)
            instance.screens.setdefault(name, Screen(name, self.specs[name], index))
        usable = instance.screens[name].usable_rows(steps)
        if endings < len(steps):
            assert instance.requests is not None
            deciding = None if usable is None else usable[endings:]
            instance.requests[name] = _Request(own_name, steps.mask[endings:], deciding)

        slots = self._slots[name].assign(index, steps.agent, endings)
        steps.agent = slots
        if index and steps.group.any():
            steps.group = np.where(steps.group > 0, steps.group + index * GROUPS_PER_INSTANCE, 0)
        if usable is not None:
            gathered.dropped[name] += [slot for slot in slots[:endings][~usable[:endings]] if slot >= 0]
            gathered.skipped[name] += list(slots[~usable & (slots >= 0)])
            steps = steps[usable & (slots >= 0)]
        elif endings and slots.min() < 0:
            steps = steps[slots >= 0]
        if len(steps):
            gathered.parts[name].append(steps)

    def _learn_spec(self, name: str, spec: BehaviorSpec) -> None:
        known = self.specs.setdefault(name, spec)
        if not known.can_share_arrays_with(spec):
            table = known.beside(spec, ("first seen", "now"))
            raise UserError(f"Agents of '{name}' differ. Give each kind its own behavior name.\n{table}")

    def _drop_agents(self, instance: _Instance, gathered: _TickParts) -> None:
        for name, slots in self._slots.items():
            gathered.dropped[name] += slots.drop(instance.context.index)

    def _restart(self, instance: _Instance, error: EnvError) -> None:
        if isinstance(error, Rejoined):
            instance.restarts.spend(error, "It rejoins the run.")
            make = error.accept
        elif self._has_started and instance.env.restartable and not self._is_borrowed:
            instance.restarts.spend(error)
            instance.env.close()
            make = self._make
        else:
            raise error
        seed = instance.restarts.seed(instance.context.seed)
        instance.env = make(attrs.evolve(instance.context, seed=seed))
        instance.failure = None
        instance.behaviors.clear()  # the new player may be another build, so check its specs again
        self._adapt(instance)
        if self._parameters:
            self._try(instance, instance.env.set_parameters, self._parameters)

    def _finish(self, gathered: _TickParts) -> Tick:
        for slots in self._slots.values():
            slots.end_tick()
        return Tick(
            {name: Steps.join(parts) for name, parts in gathered.parts.items()},
            gathered.stats,
            {name: np.array(slots) for name, slots in gathered.dropped.items() if slots},
            {name: np.array(slots) for name, slots in gathered.skipped.items() if slots},
            is_waiting=gathered.is_waiting,
            statistics=gathered.statistics,
        )
