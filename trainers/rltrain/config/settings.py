"""The config's sections, with ML-Agents' keys and defaults. Each algorithm defines its own hyperparameters."""

from __future__ import annotations

import math
import re
from pathlib import Path
from typing import Any, ClassVar, Literal

import attrs

from rltrain.config import fields
from rltrain.config.fields import (
    FilePath,
    Lenient,
    Range,
    Schedule,
    SearchRanges,
    SettingError,
    at_least,
    between,
    positive,
)
from rltrain.config.parameters import Parameter

# Matches what Windows forbids in a file name. Refusing it on every system keeps run folders portable.
FORBIDDEN_IN_NAMES = re.compile(r'[<>:"/\\|?*\x00-\x1f]|[. ]$|^(con|prn|aux|nul|com\d|lpt\d)(?=\.|$)', re.I)
LOCAL_RAY = "local"
DEFAULT_STEPS = 500_000

MaxSteps = int | Literal["auto"]  # with "auto", a behavior trains until it has stopped improving
Activation = Literal["swish", "relu", "leaky_relu", "elu", "tanh"]
StdKind = Literal["learned", "fixed", "linear", "network"]  # where continuous actions get their standard deviation


def _sizes() -> Any:
    def validate(_: object, field: attrs.Attribute, sizes: list[int] | None) -> None:
        if sizes is not None and min(sizes, default=0) < 1:
            raise SettingError(field.name, f"must be one or more sizes above 0, not {sizes}.")

    return attrs.field(default=None, validator=validate)


def _lowercase(name: str) -> str:
    return name.lower()


def _without_final_slash(name: str) -> FilePath:
    """Remove the slash that a shell's tab completion adds."""
    return FilePath(name.rstrip("/") or name)


@attrs.frozen
class MemorySettings(Lenient):
    """The recurrent layer, and the length of the sequences that it learns from."""

    sequence_length: int = positive(64)
    memory_size: int = positive(128)
    cell: Literal["lstm", "gru"] = "lstm"

    def __attrs_post_init__(self) -> None:
        if self.cell == "lstm" and self.memory_size % 2:
            raise SettingError("memory_size", "must be even, as it holds both halves of the LSTM's state.")


@attrs.frozen
class SensorSettings:
    """Overrides how networks read one sensor. By default, the sensor's name, shape and type decide."""

    kind: Literal["vector", "image", "entities", "goal", "ignore"] | None = None
    encoder: str | None = None  # the encoder for this image, which overrides `vis_encode_type`
    shape: list[int] | None = _sizes()  # reshapes a flat vector into an image or a list of entities


@attrs.frozen
class CriticSettings:
    """Overrides the critic's hidden layers. By default, they are the same as the policy's."""

    hidden_units: int | None = positive(None)
    num_layers: int | None = between(1, fields.MAX_LAYERS, None)
    layer_sizes: list[int] | None = _sizes()
    activation: Activation | None = None

    def __attrs_post_init__(self) -> None:
        if self.layer_sizes and (self.hidden_units or self.num_layers):
            raise SettingError("layer_sizes", "takes the place of hidden_units and num_layers. Use one or the other.")

    def widths(self, otherwise: list[int]) -> list[int]:
        if self.hidden_units or self.num_layers:
            return [self.hidden_units or otherwise[0]] * (self.num_layers or len(otherwise))
        return self.layer_sizes or otherwise


@attrs.frozen
class NetworkSettings(Lenient):
    """The shape of a policy's, a critic's or a reward signal's network."""

    normalize: bool = False
    hidden_units: int = positive(128)
    num_layers: int = between(0, fields.MAX_LAYERS, 2)  # 0 is treated as 1, as in ML-Agents
    vis_encode_type: str = attrs.field(default="simple", converter=_lowercase)
    memory: MemorySettings | None = None
    goal_conditioning_type: Literal["hyper", "none"] = "hyper"
    deterministic: bool = False
    layer_sizes: list[int] | None = _sizes()  # the size of each hidden layer; overrides `num_layers` of `hidden_units`
    activation: Activation | None = None  # None selects the trainer's default
    critic: CriticSettings | None = None
    sensors: dict[str, SensorSettings] | None = None  # overrides for single sensors, by the sensor's name
    action_smoothing: float = at_least(0, 0.0)  # how strongly continuous actions are smoothed: 0 is off, and 1 usual

    search_ranges: ClassVar[SearchRanges] = {"normalize": [False, True], "hidden_units": [64, 128, 256]}

    @property
    def sequence_length(self) -> int:
        return self.memory.sequence_length if self.memory else 1

    @property
    def widths(self) -> list[int]:
        """The size of each hidden layer."""
        return self.layer_sizes or [self.hidden_units] * max(self.num_layers, 1)

    @property
    def for_critic(self) -> NetworkSettings:
        """A copy of these settings with the `critic` section applied."""
        if self.critic is None:
            return self
        activation = self.critic.activation or self.activation
        return attrs.evolve(self, layer_sizes=self.critic.widths(self.widths), activation=activation, critic=None)


@attrs.frozen
class Hyperparameters:
    """The keys that every trainer's `hyperparameters:` section has."""

    batch_size: int = positive(1024)
    buffer_size: int = positive(10240)
    learning_rate: float = at_least(0, 3e-4)
    learning_rate_schedule: Schedule = "constant"
    max_grad_norm: float | None = positive(None)

    search_ranges: ClassVar[SearchRanges] = {"learning_rate": Range(1e-4, 3e-3, log=True)}

    def __attrs_post_init__(self) -> None:
        if self.batch_size > self.buffer_size:
            raise SettingError(
                "batch_size",
                f"{self.batch_size} is above buffer_size ({self.buffer_size}). Lower it, or raise buffer_size.",
            )


@attrs.frozen
class RewardSignalSettings:
    """The keys that every entry of `reward_signals:` has."""

    gamma: float = between(0, 1, 0.99)
    strength: float = 1.0
    use_terminal_states: bool = True  # if false, value estimates continue past the end of an episode
    normalize: bool = False
    network_settings: NetworkSettings = NetworkSettings()

    search_ranges: ClassVar[SearchRanges] = {"gamma": [0.95, 0.98, 0.99, 0.995, 0.999], "normalize": [False, True]}


@attrs.frozen
class BehavioralCloningSettings(Lenient):
    """The `behavioral_cloning:` section: the policy also imitates a demo, besides the trainer's own updates."""

    demo_path: FilePath
    steps: int = at_least(0, 0)
    strength: float = at_least(0, 1.0)
    samples_per_update: int = at_least(0, 0)
    num_epoch: int | None = positive(None)
    batch_size: int | None = positive(None)


@attrs.frozen
class SelfPlaySettings(Lenient):
    """The `self_play:` section: how often the policy is saved as an opponent, and opponents and teams change."""

    save_steps: int = positive(20_000)
    team_change: int = positive(attrs.Factory(lambda self: 5 * self.save_steps, takes_self=True))
    swap_steps: int = positive(2000)
    window: int = positive(10)
    play_against_latest_model_ratio: float = between(0, 1, 0.5)
    initial_elo: float = 1200.0


@attrs.frozen
class StopSettings:
    """Conditions that finish a behavior before `max_steps`."""

    reward: float | None = None
    minutes: float | None = positive(None)
    steps_without_improvement: int | None = positive(None)
    score: float | None = None  # like `reward`, but for the game statistic that `score_by` names

    def __attrs_post_init__(self) -> None:
        if self.score is not None and self.reward is not None:
            raise SettingError("score", "and 'reward' set the same limit. Keep only one.")


@attrs.frozen
class EvaluationSettings:
    """Evaluations during training. Their scores decide which model is kept as the run's result."""

    every_steps: int | None = positive(None)
    episodes: int = positive(20)
    deterministic: bool = True  # whether a Python env gets the likeliest actions
    gif_every_steps: int | None = positive(None)
    deterministic_inference: bool = False  # whether the Unity game will use Deterministic Inference
    automatic: bool = True  # evaluate when training ends and, unless every_steps is set, whenever it costs little


@attrs.frozen
class InitChange:
    """One entry of `init_map:`. It says how a sensor or the actions differ from those of the earlier run."""

    was: str | None = None  # the sensor's old name
    is_new: bool = False
    added: list[int] = attrs.Factory(list)  # the positions of added values, counted in the new layout
    removed: list[int] = attrs.Factory(list)  # the positions of removed values, counted in the old layout
    rays: int | None = positive(None)  # a ray sensor's number of rays; if set, `added` and `removed` count its tags
    old_rays: int | None = positive(None)  # the earlier number of rays, if Rays Per Direction has changed
    left_to_right: bool = False  # whether the ray sensor's Alternating Ray Order box is unticked in Unity
    old_stacks: int | None = positive(None)


@attrs.frozen
class BehaviorConfig:
    """One entry of `behaviors:`."""

    trainer_type: str
    hyperparameters: Any  # an instance of the trainer's `Settings` class
    reward_signals: dict[str, Any]  # an instance of each signal's `Settings` class, by the signal's name
    network_settings: NetworkSettings = NetworkSettings()
    init_path: FilePath | None = None
    keep_checkpoints: int = 5  # 0 or less keeps all
    checkpoint_interval: int = positive(500_000)
    even_checkpoints: bool = False
    max_steps: MaxSteps = at_least(0, DEFAULT_STEPS)
    time_horizon: int = positive(64)
    summary_freq: int = positive(50_000)
    threaded: bool = False
    self_play: SelfPlaySettings | None = None
    detect_self_play: bool = False  # if true, self-play is turned on once two teams prove to be opponents
    behavioral_cloning: BehavioralCloningSettings | None = None
    score_episodes: int = positive(100)  # the score is the mean of this many recent episodes
    stop: StopSettings = StopSettings()
    init_map: dict[str, InitChange] = attrs.Factory(dict)
    score_by: str | None = None  # the name of a number that the env reports, to score by in place of the reward
    lower_is_better: bool = False
    # `--auto` sets the next two by timing. With None, the network's size decides. `torch_settings` overrides them.
    use_gpu: bool | None = None  # without a GPU, the CPU is used anyway
    update_threads: int | None = positive(None)

    def __attrs_post_init__(self) -> None:
        if self.lower_is_better and not self.score_by:
            raise SettingError("lower_is_better", "is for a measure of the env's own. Name one in score_by.")
        if self.score_by and self.stop.reward is not None:
            raise SettingError("stop", f"the score is '{self.score_by}', not the reward. Use stop.score.")
        if not self.reward_signals:
            raise SettingError("reward_signals", "there is nothing to learn from. Add 'extrinsic:'.")
        length = self.network_settings.sequence_length
        batch_size = self.hyperparameters.batch_size
        if length > batch_size:
            raise SettingError(
                "network_settings",
                f"memory.sequence_length ({length}) is above batch_size ({batch_size}). Lower it.",
            )

    @property
    def stops_by_itself(self) -> bool:
        return self.max_steps == "auto"

    @property
    def step_limit(self) -> float:
        return math.inf if self.max_steps == "auto" else self.max_steps

    @property
    def planned_steps(self) -> int:
        """The steps over which schedules and `progress` run."""
        return DEFAULT_STEPS if self.max_steps == "auto" else self.max_steps

    @property
    def steps_between_checkpoints(self) -> int:
        if self.even_checkpoints and self.keep_checkpoints > 0:
            return max(1, self.planned_steps // self.keep_checkpoints)
        return self.checkpoint_interval

    @property
    def demo_paths(self) -> list[str]:
        """The `demo_path` of every section that has one."""
        sections = [self.hyperparameters, self.behavioral_cloning, *self.reward_signals.values()]
        return sorted({path for section in sections if (path := getattr(section, "demo_path", None))})


@attrs.frozen
class AgentRole:
    """The behavior, team and group of the PettingZoo agents whose names match a pattern."""

    behavior: str | None = None
    team: int = at_least(0, 0)
    group: int = at_least(0, 0)
    reward: Literal["own", "group"] = "own"  # whether the env's reward is individual or a group reward


@attrs.frozen
class EnvSettings:
    """Which environment to run, how many copies, and how to reach and restart them."""

    env_path: FilePath | None = None
    env_args: list[str] | None = None
    base_port: int | None = between(1, 65535, None)
    num_envs: int = positive(1)
    num_areas: int = positive(1)
    timeout_wait: float = positive(60)
    seed: int = between(-1, 2**31 - 1, -1)
    max_lifetime_restarts: int = at_least(-1, 10)
    restarts_rate_limit_n: int = at_least(-1, 1)
    restarts_rate_limit_period_s: float = at_least(0, 60)
    editor_port: int = between(1, 65535, 5004)
    bind_address: str | None = None
    float_image_order: Literal["auto", "hwc", "chw"] = "auto"
    side_channels: list[str] = attrs.Factory(list)
    attach: bool = False
    env_kwargs: dict[str, Any] = attrs.Factory(dict)
    subprocesses: bool = False
    agents: dict[str, AgentRole] = attrs.Factory(dict)
    keep_alive: bool = False
    wrappers: list[Any] = attrs.Factory(list)  # innermost first; each is a name, or {name: arguments}
    vectorized: bool = False
    import_paths: list[FilePath] = attrs.Factory(list)

    def __attrs_post_init__(self) -> None:
        if self.vectorized and self.subprocesses:
            raise SettingError("vectorized", "steps all copies as one batch, so it excludes subprocesses. Keep one.")
        for entry in self.wrappers:
            is_pair = isinstance(entry, dict) and [type(each) for each in entry.values()] in ([dict], [type(None)])
            if not (is_pair or isinstance(entry, str)):
                raise SettingError(
                    "wrappers",
                    f"{entry!r} is neither a name nor a name with its arguments, as in "
                    "'- gymnasium.wrappers.TimeLimit: {max_episode_steps: 100}'.",
                )


@attrs.frozen
class EngineSettings:
    """The window and time settings that are sent to a Unity player."""

    width: int = positive(84)
    height: int = positive(84)
    quality_level: int = between(0, 2**31 - 1, 5)
    time_scale: float = positive(20.0)
    target_frame_rate: int = between(-1, 2**31 - 1, -1)
    capture_frame_rate: int = between(-1, 2**31 - 1, 60)
    no_graphics: bool = False
    no_graphics_monitor: bool = False


@attrs.frozen
class CheckpointSettings:
    """Where a run is stored, and whether it starts fresh, resumes or only plays."""

    run_id: FilePath = attrs.field(default=FilePath("ppo"), converter=_without_final_slash)
    checkpoint: str = "latest"  # the checkpoint to resume: latest, best or a step
    initialize_from: FilePath | None = None
    load_model: bool = False  # the old name of `resume`
    resume: bool = False
    force: bool = False
    train_model: bool = False  # has no effect, as in ML-Agents
    inference: bool = False
    results_dir: FilePath = FilePath("results")
    # The time between extra saves of the latest checkpoint; 0 turns them off.
    save_every_minutes: float = at_least(0, 5.0)
    export_to: FilePath | None = None  # a folder that gets a copy of each behavior's final model

    def __attrs_post_init__(self) -> None:
        if any(not part or FORBIDDEN_IN_NAMES.search(part) for part in self.run_id.split("/")):
            raise SettingError(
                "run_id",
                f"{self.run_id!r} cannot name a folder inside {self.results_dir}. "
                "Use letters, digits, '-' and '_'; --results-dir chooses another place.",
            )
        try:
            fields.check_path(self.run_dir.as_posix())
        except ValueError as error:
            raise SettingError("run_id", f"with results_dir, {error}") from error

    @property
    def run_dir(self) -> Path:
        return Path(self.results_dir) / self.run_id


@attrs.frozen
class TorchSettings(Lenient):
    """The device, the threads, the compiler and the precision."""

    device: str | None = None
    threads: int | None = positive(None)
    compile: Literal["auto", "true", "false"] = "auto"
    image_precision: Literal["float32", "bfloat16"] = "float32"

    def __attrs_post_init__(self) -> None:
        if self.device and not re.fullmatch(r"cpu|mps|cuda(:\d+)?", self.device, re.I):
            raise SettingError("device", f"must be cpu, cuda, cuda:N or mps, not {self.device!r}.")


@attrs.frozen
class ClusterSettings:
    """The rollout workers, on this machine or on Ray."""

    ray: str | None = None  # a cluster's address, or "local" to start one
    workers: int | None = positive(None)

    @property
    def worker_count(self) -> int:
        return self.workers or (2 if self.ray else 0)


@attrs.frozen
class TuningSettings:
    """What `rltrain tune` searches, for how long, and how it confirms the result."""

    behavior: str | None = None
    trials: int = positive(30)
    steps: int | None = positive(None)  # how many steps each trial trains; None means max_steps
    prune: bool = True
    finalists: int = positive(3)
    seeds: int = between(0, 1000, 3)
    default_ranges: bool = True
    ranges: dict[str, Any] = attrs.Factory(dict)

    def __attrs_post_init__(self) -> None:
        self.own_ranges()

    def own_ranges(self) -> SearchRanges:
        """Return the parsed `ranges`, by dotted path within the behavior."""
        return dict(fields.read_ranges(self.ranges))


@attrs.frozen
class Config:
    """All settings of a run."""

    default_settings: BehaviorConfig | None = None
    behaviors: dict[str, BehaviorConfig] = attrs.Factory(dict)
    # Maps a behavior to the path of a model that plays it. These behaviors do not learn.
    fixed_models: dict[str, FilePath] = attrs.Factory(dict)
    env_settings: EnvSettings = attrs.Factory(EnvSettings)
    engine_settings: EngineSettings = EngineSettings()
    environment_parameters: dict[str, Parameter] = attrs.Factory(dict)
    checkpoint_settings: CheckpointSettings = CheckpointSettings()
    torch_settings: TorchSettings = TorchSettings()
    cluster_settings: ClusterSettings = ClusterSettings()
    evaluation: EvaluationSettings = EvaluationSettings()
    tuning: TuningSettings | None = None
    stats_writers: list[str] = attrs.Factory(lambda: ["tensorboard"])
    dashboard_port: int | None = between(0, 65535, None)  # None for no dashboard, 0 for a free port
    debug: bool = False

    @property
    def behavior_configs(self) -> list[BehaviorConfig]:
        return [*self.behaviors.values(), *filter(None, [self.default_settings])]

    @property
    def demo_paths(self) -> set[str]:
        return {path for behavior in self.behavior_configs for path in behavior.demo_paths}

    @property
    def is_threaded(self) -> bool:
        return any(behavior.threaded for behavior in self.behavior_configs)
