"""What a sampler is given: the policies that act, and the task that they play."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import attrs

from rltrain.config.parameters import Distribution
from rltrain.networks.policy import Policy


@attrs.frozen(eq=False)
class ActingPolicy:
    """A policy, and how it is to act."""

    policy: Policy
    revision: Any = None  # changes whenever its weights do, so that copies can be kept up to date
    deterministic: bool = False
    learning: bool = False  # if true, it explores, and its log-probabilities are kept
    compiled: bool = False
    steps: int = 0
    updates: int = 0
    is_finished: bool = False
    backlog: int = 1024  # how many steps may be sampled ahead of the learner
    shared_weights: Path | None = None  # of an asynchronous trainer


Policies = Mapping[str, ActingPolicy]  # by behavior


@attrs.frozen(eq=False)
class Task:
    """What the environments should be playing now. A sampler compares it with the one that it had before."""

    parameters: Mapping[str, Distribution] = attrs.Factory(dict)
    learning_team: int | None = None
    opponents: Policies = attrs.Factory(dict)  # they play every other team
    version: int = 0  # rises with each lesson and learning team, so that earlier episodes can be told apart
    resets: int = 0  # one more resets every environment
    frames: int = 0  # one more asks for a frame
