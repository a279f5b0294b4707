"""An env that draws from `random` and `np.random` trains alike with evaluations and without."""

import random

import gymnasium
import numpy as np
import torch

import rltrain
from helpers import saved, small


class Dice(gymnasium.Env):
    observation_space = gymnasium.spaces.Box(0, 1, (2,))
    action_space = gymnasium.spaces.Discrete(2)

    def __init__(self):
        self.stake = random.random() + np.random.rand()

    def reset(self, seed=None, options=None):
        return np.float32([random.random(), np.random.rand()]), {}

    def step(self, action):
        return self.reset()[0], self.stake * action, True, False, {}


class Evaluating(rltrain.Callback):
    def on_summary(self, *_):
        rltrain.evaluate("results/plain", Dice, episodes=2)


def weights(run_id, evaluation, **options):
    config = {"behaviors": {"Toy": small(max_steps=200)}, "evaluation": evaluation}
    return saved(run=rltrain.train(config, Dice, run_id=run_id, seed=1, **options)).trainer["policy"]


def test_evaluations_change_nothing():
    plain = weights("plain", {})
    torch.testing.assert_close(weights("periodic", {"every_steps": 50}), plain, rtol=0, atol=0)
    torch.testing.assert_close(weights("by-callback", {}, callbacks=[Evaluating()]), plain, rtol=0, atol=0)


def test_the_callers_generators_go_on_where_they_were():
    def next_draws(train):
        random.seed(3)
        np.random.seed(3)
        if train:
            weights("plain", {})
        return random.random(), np.random.rand()

    assert next_draws(train=True) == next_draws(train=False)
