"""Asks a checkpoint's critic what it expects at each decision of an episode, for `rltrain explain`."""

import functools
import logging
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch

from rltrain.algorithms.base.factory import TrainerFactory
from rltrain.algorithms.base.trainer import Trainer
from rltrain.config.settings import Config
from rltrain.errors import UserError
from rltrain.experience.batch import Batch
from rltrain.experience.buffer import AgentBuffer
from rltrain.networks.critics import GroupCritic, QNetwork, ValueNetwork
from rltrain.networks.distributions import flat_actions
from rltrain.networks.shared_trunk import TwinCritic
from rltrain.store import loader
from rltrain.store.checkpoint import Checkpoint
from rltrain.tools.models import Model

log = logging.getLogger(__name__)


def trainer_with_critic(model: Model | None, config: Config) -> Trainer | None:
    """Rebuild the trainer of an rltrain checkpoint. Returns None unless it has a critic that `values_of` can read."""
    if not model or not model.has_checkpoint or model.is_from_mlagents:
        return None
    saved = Checkpoint.read(model.file)
    try:
        build = functools.partial(TrainerFactory(config, seed=0).build, saved.behavior, saved.spec)
        loader.resume(trainer := build(saved.config), saved, build)
    except UserError as error:  # such as for a demo file that is gone
        log.warning("The plots have no value, as the critic cannot be loaded: %s", error)
        return None
    is_known = isinstance(getattr(trainer, "critic", None), ValueNetwork | GroupCritic | QNetwork | TwinCritic)
    return trainer if is_known and "extrinsic" in trainer.signals.names else None


@torch.no_grad()
def values_of(trainer: Any, columns: Mapping[str, np.ndarray]) -> np.ndarray:
    """Return the [steps] values of the extrinsic reward. `columns` has one whole episode, named as in a buffer.

    A Q function gives the value of the action that was taken. A member of a group is valued without its mates.
    """
    critic = trainer.critic.eval()
    spec = trainer.spec
    steps = len(columns["discrete"])
    buffer = AgentBuffer(spec, steps, trainer.policy.body.memory_size)
    buffer.device = trainer.device
    buffer.add_column("critic_memory", (getattr(critic, "memory_size", 0),))
    buffer.add_column("mates", (0,), np.int64)
    buffer.columns |= columns
    batch = Batch(buffer, np.arange(steps), length=steps)
    action = batch.action
    choices = flat_actions(action, spec.actions)[:, spec.actions.continuous :]  # [steps, choices], one-hot
    if isinstance(critic, TwinCritic):
        q = critic.q_of(critic(trainer.policy.body(batch), action.continuous), choices)
        values = q.amin(dim=0) * trainer.reward_mean_square.sqrt()
    elif isinstance(critic, QNetwork):
        outputs = critic(batch, action.continuous)  # [copies, steps, signals, outputs]
        if hasattr(trainer, "expected"):
            values = trainer.expected(outputs).amin(dim=0)
        else:
            weights = choices[:, None] / len(spec.actions.branches) if spec.actions.branches else 1
            values = (outputs * weights).sum(dim=3).amin(dim=0)
    else:
        values = critic(batch)[:, 0] if isinstance(critic, GroupCritic) else critic(batch)
    return values[:, trainer.signals.names.index("extrinsic")].cpu().numpy()
