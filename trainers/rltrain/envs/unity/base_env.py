"""The adapter for any `mlagents_envs.BaseEnv` that the user has built."""

from collections import defaultdict
from typing import Any

import numpy as np
from mlagents_envs.base_env import ActionTuple
from mlagents_envs.exception import UnityException

from rltrain.envs.base import ActionsByBehavior, Env, EnvContext, Tick, take_actions
from rltrain.envs.unity.decoding import CHANNELS_FIRST, COLORS, has_one_hot_frames, observation_spec, split_name
from rltrain.errors import EnvError, UserError
from rltrain.specs import ActionSpec, BehaviorSpec, Status, Steps


class BaseEnvAdapter(Env):
    """Runs a `BaseEnv`. Its behaviors `Name?team=N` are joined into one behavior, `Name`."""

    def __init__(self, target: Any, context: EnvContext) -> None:
        super().__init__(target, context)
        self._env = target
        # The action masks of the agents that wait for actions, by Unity's name for their team (`Name?team=N`).
        self._masks: dict[str, np.ndarray] = {}

    def set_parameters(self, parameters: Any) -> None:
        raise UserError("environment_parameters cannot reach a ready-made BaseEnv. Pass the build's path as env.")

    def reset(self) -> Tick:
        return self._after(self._env.reset)

    def step(self, actions: ActionsByBehavior) -> Tick:
        taken: dict[str, int] = defaultdict(int)
        for wire_name, mask in self._masks.items():
            name = split_name(wire_name)[0]
            chosen, taken[name] = take_actions(actions.get(name), taken[name], self.specs[name].actions, mask, None)
            self._env.set_actions(wire_name, ActionTuple(*chosen))
        return self._after(self._env.step)

    def close(self) -> None:
        self._env.close()

    def _after(self, advance: Any) -> Tick:
        try:
            advance()
        except UnityException as error:
            raise EnvError(f"Env {self.context.index} failed: {error}") from error
        parts: dict[str, list[Steps]] = defaultdict(list)
        self._masks = {}
        for wire_name, theirs in self._env.behavior_specs.items():
            name, team = split_name(wire_name)
            if name not in self.specs:
                self.specs[name] = _spec(theirs)
            decisions, endings = self._env.get_steps(wire_name)
            for rows in (endings, decisions):
                if len(rows):
                    parts[name].append(_steps(rows, theirs, self.specs[name], team))
            if len(decisions):
                self._masks[wire_name] = parts[name][-1].mask
        return Tick({name: Steps.join(teams) for name, teams in parts.items()})


def _properties(sensor: Any) -> tuple[int, ...]:
    return tuple(map(int, sensor.dimension_property))


def _spec(theirs: Any) -> BehaviorSpec:
    sensors = tuple(
        observation_spec(each.shape, _properties(each), each.name, False, each.observation_type.value == 1)
        for each in theirs.observation_specs
    )
    actions = ActionSpec(int(theirs.action_spec.continuous_size), tuple(map(int, theirs.action_spec.discrete_branches)))
    return BehaviorSpec(sensors, actions, from_base_env=True)


def _steps(rows: Any, theirs: Any, spec: BehaviorSpec, team: int) -> Steps:
    observations = []
    for values, sensor, own in zip(rows.obs, theirs.observation_specs, spec.observations, strict=True):
        # mlagents_envs averages a PNG's three colors, so a one-hot grid's 1 arrives as 1/3. Restore the 1.
        if has_one_hot_frames(own):
            values = np.where(np.isclose(values, 1 / COLORS), 1, values)
        channels_last = values.ndim == 4 and _properties(sensor) != CHANNELS_FIRST
        observations.append(np.array(np.moveaxis(values, -1, 1) if channels_last else values, np.float32, order="C"))
    status = np.zeros(len(rows), np.int8)
    mask = np.ones((len(rows), sum(theirs.action_spec.discrete_branches)), bool)
    if hasattr(rows, "interrupted"):
        status[:] = np.where(rows.interrupted, Status.TRUNCATED, Status.TERMINATED)
    elif rows.action_mask:
        mask = ~np.concatenate(rows.action_mask, axis=1).astype(bool)
    return Steps(
        np.array(rows.agent_id, np.int64),
        observations,
        mask,
        np.array(rows.reward, np.float32),
        status,
        np.full(len(rows), team),
        np.array(rows.group_id, np.int64),
        np.array(rows.group_reward, np.float32),
    )
