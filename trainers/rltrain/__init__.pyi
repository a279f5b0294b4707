# The public API. `lazy_loader` reads this file at run time.
from .algorithms.base.cloning import cloning_loss as cloning_loss
from .algorithms.base.off_policy import OffPolicyTrainer as OffPolicyTrainer
from .algorithms.base.on_policy import OnPolicyTrainer as OnPolicyTrainer, kl_estimate as kl_estimate
from .algorithms.base.trainer import Trainer as Trainer
from .algorithms.hyperparameters import OffPolicySettings as OffPolicySettings, OnPolicySettings as OnPolicySettings
from .api import evaluate as evaluate, train as train
from .config.fields import (
    FilePath as FilePath,
    Range as Range,
    Schedule as Schedule,
    SearchRanges as SearchRanges,
    SettingError as SettingError,
    at_least as at_least,
    between as between,
    positive as positive,
)
from .config.settings import (
    BehaviorConfig as BehaviorConfig,
    Hyperparameters as Hyperparameters,
    NetworkSettings as NetworkSettings,
    RewardSignalSettings as RewardSignalSettings,
)
from .envs.base import Env as Env, EnvContext as EnvContext, Stopped as Stopped, Tick as Tick
from .envs.for_libraries.factories import (
    unity_env as unity_env,
    unity_parallel_env as unity_parallel_env,
    unity_vector_env as unity_vector_env,
)
from .errors import EnvError as EnvError, RltrainError as RltrainError, UserError as UserError
from .experience.batch import Batch as Batch
from .experience.groups import GroupBuffer as GroupBuffer, GroupReplayBuffer as GroupReplayBuffer
from .networks.body import Body as Body
from .networks.critics import GroupCritic as GroupCritic, QNetwork as QNetwork, ValueNetwork as ValueNetwork
from .networks.distributions import (
    ActionDistribution as ActionDistribution,
    Deterministic as Deterministic,
    flat_actions as flat_actions,
    masked_branches as masked_branches,
)
from .networks.layers import MLP as MLP, linear as linear
from .networks.policy import Policy as Policy, StochasticPolicy as StochasticPolicy
from .networks.shared_trunk import TrunkPolicy as TrunkPolicy, TwinCritic as TwinCritic
from .optim.optimizer import Adam as Adam, Loss as Loss, Stats as Stats
from .play.evaluation import Score as Score
from .report.stats import Callback as Callback, StatsWriter as StatsWriter, Summary as Summary
from .rewards.reward_signal import RewardSignal as RewardSignal
from .specs import (
    Actions as Actions,
    ActionSpec as ActionSpec,
    BehaviorSpec as BehaviorSpec,
    ObservationSpec as ObservationSpec,
    Status as Status,
    Steps as Steps,
)
from .tools.predictor import load as load
