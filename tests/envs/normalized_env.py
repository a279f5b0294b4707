"""An env under normalizing wrappers. This file imports no torch, so that a subprocess loads it quickly."""

import gymnasium
import numpy as np
from gymnasium import wrappers

ACTED_ON = []  # the observations of the outermost wrapper


class Counter(gymnasium.Env):
    """Shows 100 to 104, and pays 50 a step, so a return is 200. Normalized, the first observation is -sqrt(2)."""

    observation_space = gymnasium.spaces.Box(0, 200, (1,))
    action_space = gymnasium.spaces.Discrete(2)

    def reset(self, seed=None, options=None):
        self.steps = 0
        return np.float32([100]), {}

    def step(self, action):
        self.steps += 1
        return np.float32([100 + self.steps]), 50.0, False, False, {}


class Spy(gymnasium.ObservationWrapper):
    def observation(self, observation):
        ACTED_ON.append(observation.item())
        return observation


def bare():
    return wrappers.TimeLimit(Counter(), 4)


def make():
    env = wrappers.NormalizeReward(wrappers.NormalizeObservation(Counter()))
    return Spy(wrappers.TimeLimit(wrappers.ClipReward(env, -10, 10), 4))
