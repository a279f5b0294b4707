"""A run whose reward is scripted: unless told otherwise, it peaks at step 300."""

import rltrain
from helpers import small
from toy_envs import Script


def hill(env):
    return -abs(env.total - 300.0)


def train(reward=hill, overrides=None, **settings):
    behavior = small(
        **{"max_steps": 700, "score_episodes": 4, "checkpoint_interval": 100, "keep_checkpoints": 1} | settings
    )
    rltrain.train({"behaviors": {"Toy": behavior}}, lambda: Script(reward=reward), overrides=overrides)
