"""The adapter for PettingZoo environments, parallel or turn-based."""

from __future__ import annotations

import copy
import inspect
import re
from collections import defaultdict
from collections.abc import Callable, Mapping
from fnmatch import fnmatchcase
from typing import Any, NamedTuple

import attrs
import numpy as np

from rltrain.config.parameters import STEP_LIMIT, ParameterDraws
from rltrain.config.settings import AgentRole
from rltrain.envs import results
from rltrain.envs.base import ActionsByBehavior, Env, EnvContext, Tick
from rltrain.envs.codec import ActionCodec, ObservationCodec, behavior_spec
from rltrain.envs.makers import make_pettingzoo
from rltrain.envs.measures import Measures, as_column, measures_in
from rltrain.envs.results import Frames
from rltrain.envs.spaces import to_json, with_usable_bounds
from rltrain.errors import UserError
from rltrain.specs import Actions, BehaviorSpec, Status, Steps


class _Agent(NamedTuple):
    """The facts about one of the env's agents that never change."""

    id: int
    behavior: str
    role: AgentRole
    observations: ObservationCodec
    actions: ActionCodec


class _Record(NamedTuple):
    """One agent's row of a tick, with its observation and mask as the env gave them."""

    name: Any
    observation: Any
    reward: float
    status: Status
    mask: Any
    measures: Measures | None


class PettingZooEnv(Env):
    """Runs a PettingZoo env.

    `env_settings.agents` gives each agent its behavior, team and group. By default, the behavior is the agent's name
    without its number.
    """

    def __init__(self, target: Any, context: EnvContext) -> None:
        super().__init__(target, context)
        if context.settings.subprocesses:
            raise UserError("env_settings.subprocesses is for Gymnasium. PettingZoo envs run in this process.")
        self._env = make_pettingzoo(target, context.settings, context.render)
        self._takes_turns = hasattr(self._env, "agent_iter")
        self._agents: dict[Any, _Agent] = {}
        self._mixed: set[str] = set()  # the behaviors whose agents differ in their spaces
        self._deciding: dict[str, list[Any]] = {}
        self._draws = ParameterDraws()
        self._steps_left = np.inf
        self._last_seen: dict[Any, Any] = {}  # the latest observation of each agent that is in an episode
        self._unreported: dict[Any, float] = defaultdict(float)  # each agent's reward since it last reported
        self._ask_for_mask = _mask_method(self._env)
        self._frames = Frames()
        self._seed: int | None = context.seed
        names = [str(name) for name in getattr(self._env, "possible_agents", ())]
        for pattern in context.settings.agents if names else ():
            if not any(fnmatchcase(name, pattern) for name in names):
                raise UserError(f"env_settings.agents: '{pattern}' matches none of the env's agents, {names}.")
        self.takes_config_name = not any(role.behavior for role in context.settings.agents.values()) and (
            len(set(map(_default_behavior, names))) == 1
        )

    def reset(self) -> Tick:
        return self._tick(self._new_episode())

    def step(self, actions: ActionsByBehavior) -> Tick:
        chosen = {}
        for behavior, names in self._deciding.items():
            for row, name in enumerate(names):
                own = Actions(*(column[row : row + 1] for column in actions[behavior]))
                (chosen[name],) = self._agents[name].actions.to_each(own)
        self._steps_left -= 1
        if self._takes_turns:
            self._env.step(*chosen.values())
            self._add_rewards(self._env.rewards)
            records = self._until_next_turn()
        else:
            records = self._step_together(chosen)
        if all(record.status for record in records):
            records += self._end_the_rest()
            records += self._new_episode()
        return self._tick(records)

    def render(self) -> np.ndarray | None:
        return self._frames.draw(self._env)

    def close(self) -> None:
        self._env.close()

    def _new_episode(self) -> list[_Record]:
        self._draws.distributions = self.parameters
        options = self._draws.draw(self._seed)
        self._steps_left = options.pop(STEP_LIMIT, np.inf)
        result = results.call_reset(self._env, seed=self._seed, options=options or None)
        self._seed = None
        self._last_seen.clear()
        self._unreported.clear()
        if self._takes_turns:
            return self._until_next_turn()
        observations, infos = results.observation_and_info(result)
        return [
            self._record(name, observations.get(name), Status.DECIDING, (infos or {}).get(name))
            for name in self._env.agents
        ]

    def _step_together(self, actions: dict[Any, Any]) -> list[_Record]:
        """Step a parallel env. An agent with neither an observation nor an ending gets no record."""
        observations, rewards, terminated, truncated, infos = results.call_step(self._env, actions)
        self._add_rewards(rewards)
        records = []
        for name in dict.fromkeys([*observations, *self._last_seen]):
            observation = observations.get(name)
            status = self._status(terminated.get(name), truncated.get(name))
            if name in self._last_seen:
                reports = status or observation is not None
            else:  # a new agent, or one that the env still lists after its end
                reports = not status and observation is not None and name in self._env.agents
            if reports:
                records.append(self._record(name, observation, status, infos.get(name)))
        return records

    def _until_next_turn(self) -> list[_Record]:
        """Return the endings of finished agents, followed by the record of the agent whose turn it is."""
        env = self._env
        records = list[_Record]()
        while env.agents:
            name = env.agent_selection
            observation, reward, terminated, truncated, info = results.five_results("last", _last(env))
            status = self._status(terminated, truncated)
            if status and not (terminated or truncated):  # the step limit, which ends everyone's episode at once
                return records + [
                    self._record(
                        each, env.observe(each), self._status(env.terminations[each], True), env.infos.get(each)
                    )
                    for each in env.agents
                    if each in self._last_seen
                ]
            if name in self._last_seen or not status:
                self._unreported[name] = _reward(name, reward)
                records.append(self._record(name, observation, status, info))
            if not status:
                break
            env.step(None)
        return records

    def _end_the_rest(self) -> list[_Record]:
        """End the episodes that got no ending from the env: of agents that it removed, or whose turn did not come."""
        return [
            self._record(name, None, Status.TRUNCATED if name in self._env.agents else Status.TERMINATED)
            for name in list(self._last_seen)
        ]

    def _add_rewards(self, rewards: Mapping[Any, Any]) -> None:
        for name, reward in rewards.items():
            self._unreported[name] += reward if isinstance(reward, float) else _reward(name, reward)

    def _record(self, name: Any, observation: Any, status: Status, info: Any = None) -> _Record:
        """Make one agent's record. An ending without an observation repeats the agent's last one."""
        reward = self._unreported.pop(name, 0.0)
        mask = info.get(results.MASK_KEY) if info else None
        if status:
            last_seen = self._last_seen.pop(name)
            # Copy both, as the env steps again before they are read, and may reuse its arrays.
            observation, mask = copy.deepcopy((last_seen if observation is None else observation, mask))
        else:
            self._last_seen[name] = observation
            if mask is None and self._ask_for_mask:
                mask = copy.deepcopy(self._ask_for_mask(name))
        return _Record(name, observation, reward, status, mask, measures_in(info) if status else None)

    def _status(self, terminated: Any, truncated: Any) -> Status:
        if results.flag(terminated, "termination"):
            return Status.TERMINATED
        return Status.TRUNCATED if results.flag(truncated, "truncation") or self._steps_left <= 0 else Status.DECIDING

    def _tick(self, records: list[_Record]) -> Tick:
        by_behavior: dict[str, list[_Record]] = defaultdict(list)
        for record in sorted(records, key=lambda record: not record.status):
            by_behavior[(self._agents.get(record.name) or self._add_agent(record.name)).behavior].append(record)
        self._deciding = {name: [each.name for each in own if not each.status] for name, own in by_behavior.items()}
        return Tick({behavior: self._steps(own) for behavior, own in by_behavior.items()})

    def _steps(self, records: list[_Record]) -> Steps:
        agents = [self._agents[record.name] for record in records]
        pairs = list(zip(agents, records, strict=True))
        try:
            if agents[0].behavior in self._mixed:
                rows = [agent.observations.from_each([record.observation]) for agent, record in pairs]
                observations = list(map(np.concatenate, zip(*rows, strict=True)))
            else:
                observations = agents[0].observations.from_each([record.observation for record in records])
        except UserError as error:
            raise UserError(f"Behavior '{agents[0].behavior}': {error}") from error
        masks = [
            agent.observations.mask_in(record.observation) if agent.observations.holds_mask else record.mask
            for agent, record in pairs
        ]
        rewards = np.array([record.reward for record in records], np.float32)
        is_shared = np.array([agent.role.reward == "group" for agent in agents])
        return Steps(
            agent=np.array([agent.id for agent in agents]),
            observations=observations,
            mask=np.stack([agent.actions.mask(mask) for agent, mask in zip(agents, masks, strict=True)]),
            reward=np.where(is_shared, np.float32(0), rewards),
            status=np.array([record.status for record in records], np.int8),
            team=np.array([agent.role.team for agent in agents]),
            group=np.array([agent.role.group for agent in agents]),
            group_reward=np.where(is_shared, rewards, np.float32(0)),
            measures=as_column([record.measures for record in records]),
        )

    def _add_agent(self, name: Any) -> _Agent:
        behavior, role = self._role_of(name)
        observations = ObservationCodec(self._env.observation_space(name))
        actions = ActionCodec(with_usable_bounds(self._env.action_space(name)))
        spec = behavior_spec(observations, actions)
        if behavior not in self.specs:
            self.specs[behavior] = self._with_each_agents_spaces(behavior, spec)
        known = self.specs[behavior]
        assert known.spaces
        is_stored = spec.spaces == known.spaces or str(name) in known.spaces.by_agent()
        if not (is_stored and known.can_share_arrays_with(spec)):
            table = known.beside(spec, (behavior, str(name)))
            raise UserError(
                f"'{name}' is unlike the rest of '{behavior}'. Give it a behavior in env_settings.agents.\n{table}"
            )
        self._agents[name] = _Agent(len(self._agents), behavior, role, observations, actions)
        return self._agents[name]

    def _role_of(self, name: Any) -> tuple[str, AgentRole]:
        """Return the agent's behavior name and role."""
        roles = self.context.settings.agents
        role = next((role for pattern, role in roles.items() if fnmatchcase(str(name), pattern)), AgentRole())
        return role.behavior or _default_behavior(str(name)), role

    def _with_each_agents_spaces(self, behavior: str, spec: BehaviorSpec) -> BehaviorSpec:
        """Store each agent's spaces in the spec if they differ, as `rltrain.load` then needs them."""
        env = self._env
        agents = tuple(
            (
                str(name),
                to_json(ObservationCodec(env.observation_space(name)).space),
                to_json(with_usable_bounds(env.action_space(name))),
            )
            for name in dict.fromkeys([*getattr(env, "possible_agents", ()), *env.agents])
            if self._role_of(name)[0] == behavior
        )
        if len({each[1:] for each in agents}) <= 1 or not spec.spaces:
            return spec
        self._mixed.add(behavior)
        return attrs.evolve(spec, spaces=attrs.evolve(spec.spaces, agents=agents))


def _reward(name: Any, reward: Any) -> float:
    return float(results.one_number(reward, f"reward for '{name}'"))


def _last(env: Any) -> Any:
    """Call `env.last`, with None as the observation of a finished agent that has none."""
    try:
        return env.last()
    except KeyError:
        if not (env.terminations[env.agent_selection] or env.truncations[env.agent_selection]):
            raise
        return env.last(observe=False)


def _mask_method(env: Any) -> Callable[[Any], Any] | None:
    """Return a function from an agent to its mask, if the env has `action_masks(agent)` or `action_masks()`."""
    method = getattr(env, results.MASK_METHOD, None)
    if not callable(method):
        return None
    if inspect.signature(method).parameters:
        return method
    return lambda name: masks.get(name) if isinstance(masks := method(), Mapping) else masks


def _default_behavior(agent: str) -> str:
    return re.sub(r"[_-]?\d+$", "", agent) or "agent"
