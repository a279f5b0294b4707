"""The stand-in's duel as a Gymnasium env for one, and as a PettingZoo env for two. Importing registers `Quiz-v0`."""

import gymnasium
import numpy as np
from gymnasium import spaces
from pettingzoo import ParallelEnv

CUES = spaces.Box(0, 1, (5,))


class Quiz(gymnasium.Env):
    """One cue to name, for a reward of the parameter `size`."""

    observation_space = CUES
    action_space = spaces.Discrete(4)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.size = (options or {}).get("size", 1.0)
        self.cue = self.np_random.integers(4)
        return np.eye(5, dtype=np.float32)[self.cue], {}

    def step(self, action):
        return np.zeros(5, np.float32), self.size * (action == self.cue), True, False, {}


gymnasium.register("Quiz-v0", Quiz, disable_env_checker=True)


class Duel(ParallelEnv):
    """Whoever alone names the cue wins. With `head_start`, the first player wins the ties too.

    It draws from numpy's global generator if `is_global`, as many hand-written envs do.
    """

    metadata = {}  # noqa: RUF012

    def __init__(self, names=("player_0", "player_1"), head_start=False, times_out=False, loss=-1.0, is_global=False):
        self.possible_agents = list(names)
        self.head_start = head_start
        self.times_out = times_out
        self.loss = loss
        self.rng = np.random if is_global else np.random.default_rng(0)

    def observation_space(self, agent):
        return CUES

    def action_space(self, agent):
        return spaces.Discrete(4)

    def reset(self, seed=None, options=None):
        self.agents = list(self.possible_agents)
        self.cues = {name: self.rng.choice(4) for name in self.agents}
        return {name: np.eye(5, dtype=np.float32)[cue] for name, cue in self.cues.items()}, {}

    def step(self, actions):
        names = self.agents
        self.agents = []
        right = [int(actions[name] == self.cues[name]) for name in names]
        lead = sum(right[::2]) - sum(right[1::2]) + 0.5 * self.head_start
        pay = {1: 1.0, 0: 0.0, -1: self.loss}
        rewards = {name: pay[np.sign(lead) * (-1) ** place] for place, name in enumerate(names)}
        seen = {name: np.zeros(5, np.float32) for name in names}
        return seen, rewards, dict.fromkeys(names, not self.times_out), dict.fromkeys(names, self.times_out), {}


parallel_env = Duel
