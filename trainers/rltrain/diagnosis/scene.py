"""Finds problems in a scene, from its first steps. Each check needs clear evidence, to avoid false alarms."""

from collections.abc import Iterator

import attrs
import numpy as np

from rltrain import registry
from rltrain.config.auto_settings import AUTO
from rltrain.config.settings import BehaviorConfig, Config
from rltrain.networks.normalizer import ROUNDING
from rltrain.networks.sensors import settings_of_each
from rltrain.play.episodes import FinishedEpisodes
from rltrain.specs import BehaviorSpec, ObservationSpec, Steps, with_room_for


@attrs.frozen
class Finding:
    """One problem. `message` gives its cause and its fix. A field that does not apply is None."""

    code: str
    behavior: str | None
    sensor: str | None
    indices: list[int] | None  # the indices of the affected inputs within the sensor
    message: str

    def __str__(self) -> str:
        return f"[{self.code}] {f'{self.behavior!r}: ' if self.behavior else ''}{self.message}"


TICKS_PER_CHUNK = 64  # env steps are collected and analyzed this many at a time, which is faster


class SensorRange:
    """The lowest and highest value of each input. For a buffer sensor, that is each feature of its entities."""

    def __init__(self, spec: ObservationSpec) -> None:
        self.spec = spec
        shape = spec.shape[1:] if spec.kind == "entities" else spec.shape
        self.low = np.full(shape, np.inf, np.float32)
        self.high = np.full(shape, -np.inf, np.float32)
        self.is_binary = np.ones(shape, bool)
        self.sums: set[float] = set()  # the distinct sums of an observation's inputs, to detect one-hot vectors

    def add(self, values: np.ndarray) -> None:
        """Widen the ranges to include `values`, which is [n, *shape]."""
        if self.spec.kind == "entities":
            values = values[values.any(axis=2)]  # drop the all-zero rows, which are padding
        if not values.size:
            return
        self.low = np.minimum(self.low, values.min(axis=0))
        self.high = np.maximum(self.high, values.max(axis=0))
        if self.spec.kind == "vector":
            self.is_binary &= ((values == 0) | (values == 1)).all(axis=0)
            self.sums.update(np.unique(values.sum(axis=1)).tolist() if self.is_binary.all() else ())

    @property
    def is_constant(self) -> np.ndarray:
        """For each input, whether it has varied only by rounding. The networks use the same threshold."""
        return self.high - self.low <= ROUNDING * np.maximum(1, np.abs(self.high))

    @property
    def is_one_hot(self) -> bool:
        return bool(self.is_binary.all()) and len(self.sums - {0}) == 1 and not self.is_constant.all()

    @property
    def is_rays(self) -> bool:
        """Whether this looks like a ray sensor, by name or by layout."""
        return "ray" in self.spec.name.lower().replace("array", "") or bool(self.ray_width)

    @property
    def ray_width(self) -> int:
        """The number of values for each ray, if the inputs look like a ray sensor's: 0/1 flags, then a distance.

        Or 0.
        """
        size = len(self.low)
        for width in (each for each in range(min(size // 3, 64), 2, -1) if size % each == 0):
            shares = slice(width - 1, None, width)
            are_shares = (self.low[shares] >= 0) & (self.high[shares] > 0) & (self.high[shares] <= 1)
            if are_shares.all() and self.is_binary.reshape(-1, width)[:, :-1].all():
                return width
        return 0


class Survey:
    """Collects statistics of one behavior's observations, rewards and episodes. Call `flush` before reading them."""

    def __init__(self, spec: BehaviorSpec) -> None:
        self.spec = spec
        self.sensors = [SensorRange(sensor) for sensor in spec.observations]
        self.steps = self.ticks = self.most_agents = self.episode_count = 0
        self._episodes: list[FinishedEpisodes] = []
        self._rewards: list[np.ndarray] = [np.zeros(0)]
        self._chunk: list[Steps] = []
        self._ticks_by_agent = np.zeros(0, np.int64)
        self._is_under_way: set[int] = set()  # the indices of the agents that are in an episode

    def add(self, steps: Steps, episodes: FinishedEpisodes | None, other_agents: int = 0) -> None:
        self._ticks_by_agent = with_room_for(steps.agent, self._ticks_by_agent)
        self._ticks_by_agent[steps.agent] += 1
        # Count the ticks of one agent. Counting calls would add up the ticks of builds that report separately.
        self.ticks = int(self._ticks_by_agent.max(initial=0))
        self.steps += len(steps) - steps.endings
        self.most_agents = max(self.most_agents, len(steps) - steps.endings + other_agents)
        self._chunk.append(steps)
        if episodes:
            self._episodes.append(episodes)
            self.episode_count += len(episodes.length)
        if len(self._chunk) >= TICKS_PER_CHUNK:
            self.flush()

    def flush(self) -> None:
        if not self._chunk:
            return
        rows = Steps.concatenate(self._chunk)
        self._chunk = []
        # `strict` is off because A3C's workers send no observations.
        for sensor, values in zip(self.sensors, rows.observations, strict=False):
            if sensor.spec.kind != "image" or sensor.is_constant.all():
                sensor.add(values)
        goes_on = []
        for slot, status in zip(rows.agent.tolist(), rows.status.tolist(), strict=True):
            goes_on.append(not status and slot in self._is_under_way)
            (self._is_under_way.discard if status else self._is_under_way.add)(slot)
        self._rewards.append((rows.reward + rows.group_reward)[goes_on])

    @property
    def living_rewards(self) -> np.ndarray:
        """The rewards of the steps that did not end an episode."""
        return np.concatenate(self._rewards)

    @property
    def rewards(self) -> np.ndarray:
        return np.append(self.living_rewards, self.of_episodes("last_reward"))

    def of_episodes(self, field: str) -> np.ndarray:
        """Return one field of `FinishedEpisodes`, for all episodes so far."""
        return np.concatenate([np.zeros(0), *(getattr(each, field) for each in self._episodes)])


FEWEST_STEPS = 200
FEWEST_EPISODES = 5
ENDLESS_TICKS = 1100  # just above the most common episode limit, of 1,000 decisions
LARGEST_INPUT = 40
LARGEST_REWARD = 500
LARGEST_USUAL_REWARD = 50
SMALLEST_RETURN = 0.005
FAINTEST_DISCOUNT = 0.05
SLOWEST_TIME_SCALE = 10
USUAL_TIME_SCALE = 20
USUAL_AGENTS = 8
SECONDS_PER_AGENT = 5e-5  # the time that one more agent adds to a tick, for messages and inference
# The check for "ending an episode pays more than surviving" needs at least this fraction of episodes to end early. It
# is low, because an untrained agent seldom moves far enough to fall.
RAREST_DEATH = 0.03
# The checks that also work for a trained policy. The others need varied, random play.
FOR_ANY_POLICY = ("blank_camera", "unscaled_observation", "reward_scale")

Fault = tuple[str, str]  # a code and a message


def scene_findings(name: str, survey: Survey, config: BehaviorConfig) -> list[Finding]:
    """Return the problems with one behavior's sensors, episodes and rewards."""
    survey.flush()
    if survey.steps < FEWEST_STEPS:
        return []
    settings = settings_of_each(survey.spec, config.network_settings)
    findings = [
        Finding(code, name, sensor.spec.name or f"obs_{index}", indices, message)
        for index, sensor in enumerate(survey.sensors)
        if settings[index].kind != "ignore"
        for code, indices, message in _sensor_faults(sensor, survey, config)
    ]
    faults = list(_episode_faults(survey))
    if "extrinsic" in config.reward_signals and "instant_episode" not in dict(faults):
        for check in (_no_reward, _dying_pays, _reward_scale, _short_horizon):
            faults += check(survey, config)
    return findings + [Finding(code, name, None, None, message) for code, message in faults]


def speed_findings(surveys: dict[str, Survey], config: Config, seconds_per_tick: float) -> list[Finding]:
    """Return what makes a Unity scene slower to train in than it need be."""
    if not any(survey.spec.unity_version and survey.steps >= FEWEST_STEPS for survey in surveys.values()):
        return []
    messages = []
    if sum(survey.most_agents for survey in surveys.values()) == 1 and not config.cluster_settings.worker_count:
        gain = USUAL_AGENTS * seconds_per_tick / (seconds_per_tick + (USUAL_AGENTS - 1) * SECONDS_PER_AGENT)
        messages.append(
            f"Each frame serves one agent. Copy the training area until the scene has {USUAL_AGENTS}, all with the "
            f"same Behavior Name, for up to {gain:.1f} times the steps a second."
        )
    if (scale := config.engine_settings.time_scale) < SLOWEST_TIME_SCALE:
        messages.append(
            f"The time scale is {scale:g}. If the game's logic is in FixedUpdate, pass --time-scale "
            f"{USUAL_TIME_SCALE} for up to {USUAL_TIME_SCALE / max(scale, 1):.1f} times the steps a second."
        )
    only = next(iter(surveys)) if len(surveys) == 1 else None
    return [Finding("slow_scene", only, None, None, message) for message in messages]


def _sensor_faults(
    sensor: SensorRange, survey: Survey, config: BehaviorConfig
) -> Iterator[tuple[str, list[int] | None, str]]:
    spec = sensor.spec
    if not np.isfinite(sensor.low).any():  # the sensor has had no values
        return
    if spec.kind == "image":
        if sensor.is_constant.all():
            cure = survey.spec.advice(
                "Cameras cannot render under --no-graphics. Otherwise, check the Camera Sensor's Camera.",
                "Check that the env redraws it at each step.",
            )
            yield "blank_camera", None, f"Every frame of {spec} is the same. {cure}"
        return
    if spec.kind == "vector" and not sensor.is_rays:
        yield from _constant_inputs(sensor, survey)
    size = np.maximum(-sensor.low, sensor.high)
    is_normalized = spec.kind == "vector" and (config.network_settings.normalize or config.trainer_type == AUTO)
    if not is_normalized and (large := np.flatnonzero(size > LARGEST_INPUT).tolist()):
        cure = "Set normalize: true under network_settings, or divide" if spec.kind == "vector" else "Divide"
        place = survey.spec.advice("CollectObservations", "the env")
        yield (
            "unscaled_observation",
            large,
            f"The inputs {_listed(large)} of {spec} reach {size.max():.3g}, and nothing normalizes them. {cure} "
            f"them by their range in {place}. Positions are best given relative to the agent.",
        )


def _constant_inputs(sensor: SensorRange, survey: Survey) -> Iterator[tuple[str, list[int], str]]:
    size = len(sensor.low)
    written = int(np.flatnonzero((sensor.low != 0) | (sensor.high != 0)).max(initial=-1)) + 1
    # Inputs can look constant if a one-hot has unvisited states, or if they change only between episodes.
    has_varied = not sensor.is_one_hot and survey.episode_count + survey.most_agents >= FEWEST_EPISODES
    constant = np.flatnonzero(sensor.is_constant[:written]).tolist() if has_varied else []
    trailing = list(range(written, size)) if has_varied or survey.spec.is_unity else []
    messages = []
    if trailing:
        cure = survey.spec.advice(
            f"If CollectObservations writes only {written}, set Space Size in Behavior Parameters to that",
            f"If the env fills only {written}, shrink its observation_space to that",
        )
        messages.append(
            f"The last {len(trailing)} of the {size} inputs of {sensor.spec} are always 0. {cure}, or add what is "
            "missing."
        )
    if constant:
        place = survey.spec.advice("CollectObservations", "the env's reset and step")
        messages.append(
            f"The inputs {_listed(constant)} of {sensor.spec} never changed in {survey.steps:,} steps. Unless they "
            f"change later in an episode, look in {place} for a value that is cached or never set."
        )
    if messages:
        yield "constant_observation", constant + trailing, " ".join(messages)


def _episode_faults(survey: Survey) -> Iterator[Fault]:
    lengths = survey.of_episodes("length")
    if not len(lengths) and survey.ticks >= ENDLESS_TICKS:
        cure = survey.spec.advice(
            "Set Max Step on the Agent, and call EndEpisode when it wins or loses.",
            "Set the environment parameter max_episode_steps, and return terminated when the agent wins or loses.",
        )
        yield (
            "endless_episode",
            f"No episode ended in {survey.ticks:,} decisions. {cure} Until then, no reward is reported.",
        )
    # Very short episodes are fine if their returns differ, as in a bandit task.
    is_a_choice = np.ptp(survey.of_episodes("total")) > 0 if len(lengths) else False
    was_cut = survey.of_episodes("is_terminated") == 0
    if len(lengths) >= FEWEST_EPISODES and ((lengths <= 2) & (was_cut | (not is_a_choice))).mean() > 0.9:
        cure = survey.spec.advice(
            "Check that OnEpisodeBegin resets whatever calls EndEpisode, and that Max Step is many times the Decision "
            "Requester's Decision Period.",
            "Check that reset clears whatever ends an episode, and that the time limit is long enough.",
        )
        yield "instant_episode", f"Episodes end after {np.median(lengths):.0f} decisions. {cure}"


def _no_reward(survey: Survey, config: BehaviorConfig) -> Iterator[Fault]:
    rewards = survey.rewards
    lengths = survey.of_episodes("length")
    if not len(rewards) or np.ptp(rewards) > 0 or (len(lengths) < FEWEST_EPISODES and survey.ticks < ENDLESS_TICKS):
        return
    check = survey.spec.advice("Check that AddReward is reached.", "Check the reward that step returns.")
    cure = (
        f"{check} If the goal is too hard to reach by chance, reward getting closer, "
        "start nearer with a curriculum, or add a demo."
    )
    if not rewards[0]:
        yield "no_reward", f"No reward came in {survey.steps:,} steps. {cure}"
    elif len(set(lengths.tolist())) <= 1:
        yield "no_reward", f"Every step paid {rewards[0]:g} and no episode was shorter, so no action is better. {cure}"


def _dying_pays(survey: Survey, config: BehaviorConfig) -> Iterator[Fault]:
    died = survey.of_episodes("is_terminated") > 0
    lengths = survey.of_episodes("length")
    if died.sum() < FEWEST_EPISODES or not len(survey.living_rewards) or survey.rewards.max() > 0:
        return
    # An ending that is rare or late is probably the goal, and not a failure.
    if died.mean() < RAREST_DEATH or np.median(lengths[died]) > 300:
        return
    gamma = config.reward_signals["extrinsic"].gamma
    steps = lengths[~died].max() if not died.all() else ENDLESS_TICKS
    living = survey.living_rewards.mean() * (gamma ** np.arange(steps)).sum()
    if living < (dying := survey.of_episodes("last_reward")[died].mean()):
        fine = f"{1.5 * living:.2g}"
        cure = survey.spec.advice(f"call AddReward({fine}) before that EndEpisode", f"pay {fine} on that last step")
        yield (
            "dying_pays",
            f"Ending an episode earns {dying:.3g}, staying alive about {living:.3g}, and no step paid above 0. If such "
            f"an end is a failure, {cure}, or lower the penalty.",
        )


def _reward_scale(survey: Survey, config: BehaviorConfig) -> Iterator[Fault]:
    signal = config.reward_signals["extrinsic"]
    kind = None if config.trainer_type == AUTO else registry.load("trainers", config.trainer_type)
    sizes = np.abs(survey.rewards * signal.strength)
    if kind is None or getattr(kind, "scales_rewards", False) or signal.normalize or not sizes.any():
        return
    largest = np.append(sizes, np.abs(survey.of_episodes("total") * signal.strength)).max()
    is_large = sizes.max() >= LARGEST_REWARD or sizes.mean() >= LARGEST_USUAL_REWARD
    if is_large or (largest < SMALLEST_RETURN and survey.episode_count):
        source = survey.spec.advice("is passed to AddReward", "step returns")
        yield (
            "reward_scale",
            f"One step pays up to {sizes.max():.3g}, and {config.trainer_type} is tuned for about 1. Scale what "
            f"{source}, set strength: {signal.strength / (sizes.max() if is_large else largest):.1g} under "
            "reward_signals.extrinsic, or pass --auto.",
        )


def _short_horizon(survey: Survey, config: BehaviorConfig) -> Iterator[Fault]:
    living = survey.living_rewards
    # Rewards along the way guide the agent, so a late final reward is no problem.
    if not len(living) or np.ptp(living) > 0:
        return
    is_paid = survey.of_episodes("last_reward") != living[0]
    if is_paid.sum() < FEWEST_EPISODES or is_paid.mean() < 0.2:  # too few successes to estimate the time to the goal
        return
    gamma = config.reward_signals["extrinsic"].gamma
    soonest = survey.of_episodes("length")[is_paid].min()
    if gamma**soonest < FAINTEST_DISCOUNT:
        cure = survey.spec.advice("raise the Decision Requester's Decision Period", "repeat each action for some steps")
        yield (
            "short_horizon",
            f"The reward comes after {soonest:.0f} decisions at the soonest, and gamma {gamma:g} leaves "
            f"{gamma**soonest:.1g} of it. Set gamma: {1 - 1 / soonest:.4g} under reward_signals.extrinsic, or {cure}.",
        )


def _listed(indices: list[int]) -> str:
    return ", ".join(map(str, indices[:12])) + f" and {len(indices) - 12} more" * (len(indices) > 12)
