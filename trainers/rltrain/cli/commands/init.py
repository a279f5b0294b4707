"""Write a commented config to start from."""

import os
from argparse import ArgumentParser, Namespace
from pathlib import Path

from rltrain.errors import UserError

STARTER = """\
# Train with:  rltrain FILE --run-id first
# Add --auto to have the trainer, its hyperparameters and the network chosen for you.
# `rltrain check FILE` prints every key, with its default.

# These settings apply to every behavior.
default_settings:
  trainer_type: ppo       # use poca for groups of agents; `rltrain plugins` lists all trainers
  max_steps: 500000       # how long to train: decisions of all the behavior's agents together
                          # or auto, to train until the agent stops improving
  summary_freq: 10000     # steps between two lines of progress
  time_horizon: 64        # steps after which the critic estimates the rest of an episode
  hyperparameters:        # these keys are for ppo and poca; other trainers have their own
    batch_size: 256       # steps in one gradient step
    buffer_size: 4096     # steps collected for one update
    num_epoch: 3          # passes over those steps in each update
    learning_rate: 3.0e-4 # lower it if the reward goes up and down a lot
    beta: 5.0e-3          # the entropy bonus; raise it if the agent stops exploring too soon
  network_settings:
    normalize: true       # brings vector observations to a common scale
    hidden_units: 128
    num_layers: 2
    # memory: {memory_size: 128, sequence_length: 64}  # if the agent must remember what it saw
  reward_signals:
    extrinsic:            # the environment's own reward
      gamma: 0.99         # the agent plans about 1 / (1 - gamma) steps ahead
    # curiosity: {strength: 0.02}  # if rewards are rare
  # stop: {reward: 100}   # finishes early, once the mean reward is this high

# Settings for one behavior go under its name. In Unity, the name is in Behavior Parameters.
# behaviors: {MyBehavior: {max_steps: 2000000}}

# Without env_path, rltrain waits for you to press Play in the Unity Editor.
env_settings:
  num_envs: 1             # copies that run at once; the Editor is always one
  # env_path: gym:CartPole-v1  # or a Unity build's path, or pettingzoo:MODULE
"""


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("file", nargs="?", type=Path, default=Path("config.yaml"), help="a new file (config.yaml)")


def run(arguments: Namespace) -> None:
    from rltrain.store.files import cure_for

    path: Path = arguments.file
    if os.path.lexists(path):
        raise UserError(f"{path} exists, and init never overwrites a file. Name a new file: rltrain init other.yaml")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with path.open("x", encoding="utf-8") as file:
            file.write(STARTER)
    except OSError as error:
        raise UserError(f"Cannot write {path}: {error.strerror}. {cure_for(error)}") from error
    print(f"Wrote {path}. Edit it, then train with: rltrain {path} --run-id first")
