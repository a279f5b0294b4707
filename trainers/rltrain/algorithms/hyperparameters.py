"""The `hyperparameters:` section of each built-in trainer.

These classes are apart from their trainers so that a config can be checked without importing torch.
"""

from typing import Any, ClassVar, Literal

import attrs

from rltrain.config.fields import FilePath, Range, Schedule, SearchRanges, SettingError, at_least, between, positive
from rltrain.config.settings import Hyperparameters, StdKind


@attrs.frozen
class OnPolicySettings(Hyperparameters):
    """The hyperparameters that all on-policy trainers have."""

    learning_rate_schedule: Literal["constant", "linear", "adaptive"] = "linear"  # type: ignore[assignment]
    num_epoch: int = positive(3)
    lambd: float = between(0, 1, 0.95)
    shared_critic: bool = False
    desired_kl: float = positive(0.01)
    action_std: StdKind = "learned"
    initial_std: float = positive(1.0)
    final_std: float = positive(0.1)

    search_ranges: ClassVar[SearchRanges] = {"lambd": Range(0.9, 0.99)}


def _like_learning_rate() -> Any:
    return attrs.Factory(lambda self: "linear" if self.learning_rate_schedule == "linear" else "constant", True)


@attrs.frozen
class PPOSettings(OnPolicySettings):
    """The hyperparameters of `trainer_type: ppo`."""

    beta: float = at_least(0, 5e-3)
    epsilon: float = positive(0.2)
    beta_schedule: Schedule = _like_learning_rate()
    epsilon_schedule: Schedule = _like_learning_rate()
    objective: Literal["clip", "kl_penalty"] = "clip"

    search_ranges: ClassVar[SearchRanges] = {
        "batch_size": [128, 256, 512, 1024],
        "buffer_size": [2048, 4096, 8192, 16384],
        "num_epoch": Range(3, 10),
        "beta": Range(1e-4, 3e-2, log=True),
        "epsilon": Range(0.1, 0.3),
    }


@attrs.frozen
class POCASettings(PPOSettings):
    """PPO's hyperparameters, without `shared_critic`."""

    def __attrs_post_init__(self) -> None:
        super().__attrs_post_init__()
        if self.shared_critic:
            raise SettingError("shared_critic", "is for PPO only, as POCA's critic sees the whole group.")


@attrs.frozen
class A2CSettings(OnPolicySettings):
    """The hyperparameters of `trainer_type: a2c`."""

    beta: float = at_least(0, 5e-3)
    num_epoch: int = positive(1)

    search_ranges: ClassVar[SearchRanges] = {"beta": Range(1e-4, 3e-2, log=True)}


@attrs.frozen
class A3CSettings(A2CSettings):
    """The hyperparameters of `trainer_type: a3c`."""

    batch_size: int = positive(32)
    buffer_size: int = positive(attrs.Factory(lambda self: self.batch_size, takes_self=True))
    max_grad_norm: float | None = positive(5.0)

    search_ranges: ClassVar[SearchRanges] = {"batch_size": [16, 32, 64, 128]}


@attrs.frozen
class A2SSettings(OnPolicySettings):
    """The hyperparameters of `trainer_type: a2s`."""

    number_of_suggestions: int = between(1, 100, 5)
    suggestion_weight: float = at_least(0, 0.1)  # the weight of the loss that imitates the action that Q picks
    # The share of training actions that are random. It falls to 0 over `max_steps`.
    random_share: float = between(0, 1, 0.2)
    epsilon: float = positive(0.2)  # clips the probability ratio as in PPO, so that an update can run several epochs
    beta: float = at_least(0, 5e-3)
    restore_episodes: int = positive(20)  # the fewest episodes in a score that is compared with the best score
    # The best networks are restored when the score falls this many standard errors below the best score.
    restore_threshold: float = at_least(0, 4.0)
    restore_rate_factor: float = between(0, 1, 0.7)

    search_ranges: ClassVar[SearchRanges] = {
        "num_epoch": Range(3, 10),
        "beta": Range(1e-4, 3e-2, log=True),
        "number_of_suggestions": Range(2, 10),
        "suggestion_weight": Range(0.01, 1.0, log=True),
    }


@attrs.frozen
class ReinforceSettings(OnPolicySettings):
    """The hyperparameters of `trainer_type: reinforce`."""

    # An update waits for at least this many steps of finished episodes.
    buffer_size: int = positive(attrs.Factory(lambda self: self.batch_size, takes_self=True))
    min_episodes: int = positive(1)
    beta: float = at_least(0, 0.0)
    num_epoch: int = positive(1)
    lambd: float = between(1, 1, 1.0)  # `lambd` must be 1, because there is no critic to bootstrap from

    search_ranges: ClassVar[SearchRanges] = {
        "learning_rate": Range(1e-4, 1e-2, log=True),
        "beta": Range(1e-4, 3e-2, log=True),
        "lambd": None,
    }


@attrs.frozen
class OffPolicySettings(Hyperparameters):
    """The hyperparameters that all off-policy trainers have."""

    batch_size: int = positive(128)
    buffer_size: int = positive(50_000)
    buffer_init_steps: int = at_least(0, 0)
    steps_per_update: float = positive(1.0)
    reward_signal_steps_per_update: float = positive(attrs.Factory(lambda self: self.steps_per_update, True))
    tau: float = between(0, 1, 0.005)
    save_replay_buffer: bool = True
    n_step: int = between(1, 1000, 1)
    prioritized_replay: bool = False
    priority_alpha: float = between(0.01, 1, 0.6)
    priority_beta: float = between(0, 1, 0.4)  # The exponent of the importance weights. It rises to 1 over `max_steps`.
    # If set, extra updates run while the game computes, up to this many for each step.
    max_updates_per_step: float | None = positive(None)

    search_ranges: ClassVar[SearchRanges] = {
        "batch_size": [64, 128, 256, 512],
        "tau": Range(0.002, 0.05, log=True),
        "n_step": [1, 3, 5],
    }

    @property
    def backlog(self) -> int:
        """The most steps that may be collected while their updates are still to be done."""
        return max(256, int(4 * self.steps_per_update))


@attrs.frozen
class SACSettings(OffPolicySettings):
    """The hyperparameters of `trainer_type: sac`."""

    init_entcoef: float = positive(1.0)

    search_ranges: ClassVar[SearchRanges] = {"init_entcoef": Range(0.01, 1.0, log=True)}


@attrs.frozen
class DDPGSettings(OffPolicySettings):
    """The hyperparameters of `trainer_type: ddpg`."""

    buffer_init_steps: int = at_least(0, 1000)  # the number of steps at the start in which actions are uniformly random
    critic_learning_rate: float = at_least(0, attrs.Factory(lambda self: self.learning_rate, takes_self=True))
    noise: Literal["ornstein_uhlenbeck", "gaussian"] = "ornstein_uhlenbeck"
    noise_std: float = at_least(0, 0.2)
    final_noise_std: float = at_least(0, 0.02)
    noise_theta: float = between(0, 1, 0.15)
    twin_critics: bool = False
    policy_delay: int = positive(1)
    target_noise: float = at_least(0, 0.0)
    target_noise_clip: float = at_least(0, 0.5)

    search_ranges: ClassVar[SearchRanges] = {"noise_std": Range(0.05, 0.5)}


@attrs.frozen
class D4PGSettings(DDPGSettings):
    """DDPG's hyperparameters, plus the range and the number of bins (atoms) of the predicted returns."""

    v_min: float = -10.0
    v_max: float = 10.0
    num_atoms: int = at_least(2, 51)
    n_step: int = between(1, 1000, 5)
    prioritized_replay: bool = True
    noise: Literal["ornstein_uhlenbeck", "gaussian"] = "gaussian"

    def __attrs_post_init__(self) -> None:
        super().__attrs_post_init__()
        if self.v_min >= self.v_max:
            raise SettingError("v_min", f"must be below v_max ({self.v_max:g}).")


@attrs.frozen
class BCSettings(Hyperparameters):
    """The hyperparameters of `trainer_type: bc`."""

    demo_path: FilePath = attrs.field(kw_only=True)
    batch_size: int = positive(128)
    learning_rate_schedule: Schedule = "linear"
    held_out: float = between(0, 0.9, 0.1)

    search_ranges: ClassVar[SearchRanges] = {"batch_size": [32, 64, 128, 256]}


@attrs.frozen
class NSACSettings(OffPolicySettings):
    """The hyperparameters of `trainer_type: nsac`."""

    buffer_size: int = positive(200_000)
    buffer_init_steps: int = positive(256)
    learning_rate: float = positive(1.5e-3)
    tau: float = between(0, 1, 0.02)
    n_step: int = between(1, 1000, 3)
    init_entcoef: float = positive(0.02)
    critic_units: int = positive(128)
    demo_path: FilePath | None = None

    def __attrs_post_init__(self) -> None:
        super().__attrs_post_init__()
        if self.prioritized_replay:
            raise SettingError("prioritized_replay", "nsac samples by age. Remove it, or use trainer_type: sac.")


# Each trainer's `Settings`, by `trainer_type`. The registry imports the trainer itself if it is not listed here.
BY_NAME = {
    "ppo": PPOSettings,
    "poca": POCASettings,
    "a2c": A2CSettings,
    "a3c": A3CSettings,
    "a2s": A2SSettings,
    "reinforce": ReinforceSettings,
    "sac": SACSettings,
    "nsac": NSACSettings,
    "ddpg": DDPGSettings,
    "d4pg": D4PGSettings,
    "bc": BCSettings,
}
