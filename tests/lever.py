"""A game whose score follows from the weights alone, and a way to script those weights."""

import math

import gymnasium
import numpy as np
import torch
from gymnasium import spaces

import rltrain
from helpers import answer_with, small

LENGTH = 2  # steps of an episode
NAME = "gym:lever:Lever"


class Lever(gymnasium.Env):
    """Action 1 pays `pay`, and action 0 nothing. A miss counts toward the measure `cost`."""

    observation_space = spaces.Box(-1, 1, (1,))
    action_space = spaces.Discrete(2)
    scale = 1.0  # stands for the game's own code, which no setting shows

    def __init__(self, pay=1.0):
        self.pay = pay
        self.total = 0

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.count = self.misses = 0
        return np.float32([0]), {}

    def step(self, action):
        self.count += 1
        self.total += 1
        self.misses += int(action == 0)
        return np.float32([0]), self.scale * self.pay * int(action), self.count == LENGTH, False, {"cost": self.misses}


def script_weights(monkeypatch, chance):
    """In place of PPO's update, the policy gets `chance(step)` as its probability of action 1."""

    def update(trainer):
        trainer.buffer.clear()
        trainer.updates += 1
        share = chance(trainer.steps)
        answer_with(trainer.policy.logits, 0.0, math.log(share / (1 - share)))
        with torch.no_grad():
            trainer.policy.logits.bias += trainer.steps * 1e-5  # so that no two models are equal
        return {}

    monkeypatch.setattr(rltrain.OnPolicyTrainer, "update", update)


def good_until(last_step):
    return lambda step: 0.999 if step <= last_step else 0.001


def train(env=NAME, overrides=None, callbacks=(), **settings):
    sizes = {"batch_size": 10, "buffer_size": 10}
    behavior = small(**{"max_steps": 200, "hyperparameters": sizes} | settings)
    return rltrain.train({"behaviors": {"Toy": behavior}}, env, overrides=overrides, seed=1, callbacks=callbacks)
