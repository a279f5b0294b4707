"""Gymnasium and PettingZoo envs for tests. Importing this registers `Script-v0`."""

import os
import time
from pathlib import Path

import gymnasium
import numpy as np
from gymnasium import spaces
from pettingzoo import ParallelEnv


class Script(gymnasium.Env):
    """Observes its own step count. `fault` strikes at step 30, once in all if `marker` is a path."""

    observation_space = spaces.Box(-np.inf, np.inf, (1,))
    action_space = spaces.Discrete(2)

    def __init__(self, length=5, terminates=True, fault=None, marker=None, reward=lambda env: 1.0):
        self.length = length
        self.terminates = terminates
        self.fault = fault
        self.marker = marker
        self.reward = reward
        self.total = 0
        self.options = []

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.count = 0
        self.options.append(options)
        return np.float32([0]), {}

    def step(self, action):
        self.count += 1
        self.total += 1
        self.action = action
        observation = np.float32([self.count])
        reward = self.reward(self)
        is_over = self.count == self.length
        if self.fault and self.total >= 30 and not (self.marker and Path(self.marker).exists()):
            if self.marker:
                Path(self.marker).touch()
            if self.fault == "crash":
                os._exit(9)
            if self.fault == "raise":
                raise ZeroDivisionError("a bug in the env")
            time.sleep(600 * (self.fault == "hang"))
            observation[0] = np.nan if self.fault == "nan" else observation[0]
            reward = np.inf if self.fault == "inf" else reward
        return observation, reward, is_over and self.terminates, is_over and not self.terminates, {}


gymnasium.register("Script-v0", Script, disable_env_checker=True)


class Anything(gymnasium.Env):
    """Checks each action against any pair of spaces."""

    def __init__(self, observation_space, action_space, mask=None):
        self.observation_space = observation_space
        self.action_space = action_space
        self.info = {} if mask is None else {"action_mask": mask}
        self.actions = []

    def reset(self, *, seed=None, options=None):
        return self.observation_space.sample(), self.info

    def step(self, action):
        assert self.action_space.contains(action), action
        self.actions.append(action)
        return self.observation_space.sample(), 0.0, len(self.actions) % 7 == 0, False, self.info


class Squad(ParallelEnv):
    """`scout_0` leaves after one step, and the guards after three. Each step pays an agent its number plus 1."""

    metadata = {}  # noqa: RUF012

    def __init__(self):
        self.possible_agents = ["scout_0", "guard_0", "guard_1"]
        self.options = []

    def observation_space(self, agent):
        return spaces.Box(0, 9, (1,) if agent == "scout_0" else (2,))

    def action_space(self, agent):
        return spaces.Discrete(3)

    def reset(self, seed=None, options=None):
        self.agents = list(self.possible_agents)
        self.count = 0
        self.options.append(options)
        return self._observe(), {name: {"action_mask": np.int8([0, 1, 1])} for name in self.agents}

    def step(self, actions):
        assert sorted(actions) == sorted(self.agents)
        assert all(action in (1, 2) for action in actions.values())
        self.count += 1
        seen = self._observe()
        ends = {name: self.count == 3 or name == "scout_0" for name in self.agents}
        rewards = {name: int(name[-1]) + 1.0 for name in ends}
        infos = {name: {"action_mask": np.int8([0, 1, 1])} for name in ends}
        self.agents = [name for name in self.agents if not ends[name]]
        return seen, rewards, ends, dict.fromkeys(ends, False), infos

    def _observe(self):
        return {name: np.full(self.observation_space(name).shape, self.count, np.float32) for name in self.agents}


class Given(gymnasium.Env):
    """Always returns what it was given. `outcome` is what stands between the observation and the info."""

    action_space = spaces.Discrete(2)

    def __init__(self, observation_space, observation, outcome=(1.0, False, False), info=None):
        self.observation_space = observation_space
        self.observation = observation
        self.outcome = outcome
        self.info = info or {}

    def reset(self, *, seed=None, options=None):
        return self.observation, self.info

    def step(self, action):
        return self.observation, *self.outcome, self.info


class Thrifty(gymnasium.Env):
    """Observes its step count, and allows only the action of that number. It reuses the arrays for both."""

    observation_space = spaces.Box(0, 9, (1,))
    action_space = spaces.Discrete(3)

    def __init__(self, length=2, has_method=False):
        self.length = length
        self.count = np.zeros(1, np.float32)
        self.mask = np.zeros(3, np.int8)
        self.info = {} if has_method else {"action_mask": self.mask}
        if has_method:
            self.action_masks = lambda: self.mask

    def reset(self, *, seed=None, options=None):
        self._move_to(0)
        return self.count, self.info

    def step(self, action):
        self._move_to(self.count[0] + 1)
        return self.count, 1.0, False, self.count[0] == self.length, self.info

    def _move_to(self, count):
        self.count[0] = count
        self.mask[:] = np.arange(3) == count
