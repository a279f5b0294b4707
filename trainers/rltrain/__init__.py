"""A reinforcement-learning trainer for Unity ML-Agents, Gymnasium and PettingZoo.

The names in `__all__` are the public API, and stay working from release to release. They load on
first use, so that `import rltrain` does not import torch.
"""

import importlib
from typing import TYPE_CHECKING, Any

from rltrain.envs.unity import protobuf_hook

if TYPE_CHECKING:
    from rltrain.algorithms.cloning import cloning_loss
    from rltrain.algorithms.off_policy import OffPolicySettings, OffPolicyTrainer
    from rltrain.algorithms.on_policy import OnPolicySettings, OnPolicyTrainer, kl_estimate
    from rltrain.algorithms.trainer import Trainer
    from rltrain.api import evaluate, train
    from rltrain.config.fields import FilePath, Schedule, SettingError, at_least, between, positive
    from rltrain.config.settings import BehaviorConfig, Hyperparameters, NetworkSettings, RewardSignalSettings
    from rltrain.envs.base import Env, EnvContext, Stopped, Tick
    from rltrain.errors import EnvError, RltrainError, UserError
    from rltrain.experience.batch import Batch
    from rltrain.experience.groups import GroupBuffer
    from rltrain.networks.body import Body
    from rltrain.networks.critics import QNetwork, ValueNetwork
    from rltrain.networks.distributions import ActionDistribution, Deterministic, flat_actions, masked_branches
    from rltrain.networks.group_critic import GroupCritic
    from rltrain.networks.layers import MLP, linear
    from rltrain.networks.optimizer import Adam, Loss, Stats
    from rltrain.networks.policy import Policy, StochasticPolicy
    from rltrain.rewards.base import RewardSignal
    from rltrain.run.evaluation import Score
    from rltrain.run.stats import StatsWriter, Summary
    from rltrain.specs import Actions, ActionSpec, BehaviorSpec, ObservationSpec, Status, Steps

protobuf_hook.install()

_NAMES_BY_MODULE = {
    "algorithms.cloning": ["cloning_loss"],
    "algorithms.off_policy": ["OffPolicySettings", "OffPolicyTrainer"],
    "algorithms.on_policy": ["OnPolicySettings", "OnPolicyTrainer", "kl_estimate"],
    "algorithms.trainer": ["Trainer"],
    "api": ["evaluate", "train"],
    "config.fields": ["FilePath", "Schedule", "SettingError", "at_least", "between", "positive"],
    "config.settings": ["BehaviorConfig", "Hyperparameters", "NetworkSettings", "RewardSignalSettings"],
    "envs.base": ["Env", "EnvContext", "Stopped", "Tick"],
    "run.evaluation": ["Score"],
    "errors": ["EnvError", "RltrainError", "UserError"],
    "experience.batch": ["Batch"],
    "experience.groups": ["GroupBuffer"],
    "networks.body": ["Body"],
    "networks.critics": ["QNetwork", "ValueNetwork"],
    "networks.distributions": ["ActionDistribution", "Deterministic", "flat_actions", "masked_branches"],
    "networks.group_critic": ["GroupCritic"],
    "networks.layers": ["MLP", "linear"],
    "networks.optimizer": ["Adam", "Loss", "Stats"],
    "networks.policy": ["Policy", "StochasticPolicy"],
    "rewards.base": ["RewardSignal"],
    "run.stats": ["StatsWriter", "Summary"],
    "specs": ["Actions", "ActionSpec", "BehaviorSpec", "ObservationSpec", "Status", "Steps"],
}
__all__ = [
    "MLP",
    "ActionDistribution",
    "ActionSpec",
    "Actions",
    "Adam",
    "Batch",
    "BehaviorConfig",
    "BehaviorSpec",
    "Body",
    "Deterministic",
    "Env",
    "EnvContext",
    "EnvError",
    "FilePath",
    "GroupBuffer",
    "GroupCritic",
    "Hyperparameters",
    "Loss",
    "NetworkSettings",
    "ObservationSpec",
    "OffPolicySettings",
    "OffPolicyTrainer",
    "OnPolicySettings",
    "OnPolicyTrainer",
    "Policy",
    "QNetwork",
    "RewardSignal",
    "RewardSignalSettings",
    "RltrainError",
    "Schedule",
    "Score",
    "SettingError",
    "Stats",
    "StatsWriter",
    "Status",
    "Steps",
    "StochasticPolicy",
    "Stopped",
    "Summary",
    "Tick",
    "Trainer",
    "UserError",
    "ValueNetwork",
    "at_least",
    "between",
    "cloning_loss",
    "evaluate",
    "flat_actions",
    "kl_estimate",
    "linear",
    "masked_branches",
    "positive",
    "train",
]


def __getattr__(name: str) -> Any:
    for module, names in _NAMES_BY_MODULE.items():
        if name in names:
            return getattr(importlib.import_module(f"rltrain.{module}"), name)
    raise AttributeError(f"module 'rltrain' has no attribute '{name}'")


def __dir__() -> list[str]:
    return __all__
