"""A task of many steps, where a value that is biased down makes dying look best."""

import functools

import numpy as np

import rltrain
from rltrain import Actions, Env, EnvContext, Status, Steps, Tick, registry
from rltrain_mocks import mock_spec
from rltrain_mocks.brains import check_actions

LIFETIME = 20
WAGE = 0.01


class Survival(Env):
    """Each step alive pays a little, until a time-out. Each step shows one of three cues.

    The cue's choice in the first branch is fatal, and so is a continuous action far to the cue's side.
    In each branch, a mask forbids one choice at random.
    """

    def __init__(self, actions, agents=16):
        super().__init__(None, EnvContext())
        self.spec = self.specs["Toy"] = mock_spec(actions, [(3,)])
        self.rng = np.random.default_rng(0)
        self.ages = np.zeros(agents, int)

    def reset(self):
        self.ages[:] = 0
        return Tick({"Toy": self.deciding()})

    def step(self, actions):
        check_actions(actions["Toy"], self.mask, self.spec.actions)
        continuous, discrete = actions["Toy"]
        cues = self.cues[:, None]
        dies = (discrete[:, :1] == cues).any(axis=1) | (continuous * (cues - 1) > 0.3).any(axis=1)
        self.ages += 1
        ends = dies | (self.ages == LIFETIME)
        self.ages[ends] = 0
        deciding = self.deciding()
        endings = deciding[ends]
        endings.reward[:] = WAGE * ~dies[ends]
        endings.status[:] = np.where(dies[ends], Status.TERMINATED, Status.TRUNCATED)
        deciding.reward[:] = WAGE * ~ends
        return Tick({"Toy": Steps.join([endings, deciding])})

    def deciding(self):
        count = len(self.ages)
        self.cues = self.rng.integers(3, size=count)
        forbidden = self.rng.integers(3, size=(count, len(self.spec.actions.branches), 1))
        self.mask = (np.arange(3) != forbidden).reshape(count, -1)
        shown = np.eye(3, dtype=np.float32)[self.cues]
        return Steps(np.arange(count), [shown], self.mask, np.zeros(count, np.float32), np.zeros(count, np.int8))

    def safe_actions(self):
        allowed = self.mask.reshape(len(self.cues), -1, 3) & (np.arange(3) != self.cues[:, None, None])
        return Actions(np.float32(0.5 * (1 - self.cues[:, None])), allowed.argmax(axis=2))


def share_of_best_return(kind, actions, steps, seed=0, **settings):
    defaults = {"batch_size": 64, "buffer_size": 128, "learning_rate": 5e-3}
    if issubclass(registry.load("trainers", kind), rltrain.OffPolicyTrainer):
        defaults |= {"buffer_size": 5000, "buffer_init_steps": 200, "steps_per_update": 8, "tau": 0.05}
    behavior = {
        "trainer_type": kind,
        "hyperparameters": defaults | settings,
        "network_settings": {"hidden_units": 32},
        "reward_signals": {"extrinsic": {"gamma": 0.9}},
        "max_steps": steps,
        "time_horizon": 8,
    }
    task = functools.partial(Survival, actions)
    run = rltrain.train({"behaviors": {"Toy": behavior}, "env_settings": {"seed": seed}}, task)
    return rltrain.evaluate(run, task, episodes=64)["Toy"].mean / (LIFETIME * WAGE)
