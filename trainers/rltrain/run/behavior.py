"""One behavior during a run: its trainer, its episode statistics and its scores."""

import statistics
import time
from collections import deque
from collections.abc import Callable
from typing import Any

import attrs

from rltrain.algorithms.base import hardware
from rltrain.algorithms.base.off_policy import OffPolicyTrainer
from rltrain.algorithms.base.trainer import Trainer
from rltrain.config.settings import BehaviorConfig
from rltrain.networks.vision import images_in
from rltrain.play.episodes import EpisodeTracker, FinishedEpisodes, Names, Stats, warn_of_absent
from rltrain.play.messages import ActingPolicy, Block, Task
from rltrain.report import stats
from rltrain.rewards.reward_signal import REWARD_TAG
from rltrain.run.scores import FEWEST_EPISODES, Scores
from rltrain.run.timing import UpdateTimer
from rltrain.store.checkpoint import Checkpoint
from rltrain.transfer.handover import Handover, Stage

EXTRINSIC_REWARD = REWARD_TAG.format("Extrinsic")
MEASURE_TAG = "Info/{}"


@attrs.define(eq=False)
class Behavior:
    """A behavior's trainer, scores and stats. A finished behavior keeps acting until the others finish too."""

    name: str
    trainer: Trainer
    teams: tuple[int, ...] = (0,)  # the teams that its agents had when the behavior first appeared
    resumed: Checkpoint | None = None
    threads: int = 1  # the number of torch threads that updates use
    acting: dict[str, Any] = attrs.Factory(dict)  # the constant keyword arguments of its `ActingPolicy`
    image_precision: str = "float32"  # the dtype that image encoders use in updates
    is_paced: bool = False  # if true, it takes single gradient steps while the game computes its frames
    timer: UpdateTimer | None = None  # if set, it adjusts `threads` and the trainer's `steps_per_update`
    handover: Handover | None = None  # set while the policy learns to imitate an older one from `--initialize-from`

    scores: Scores = attrs.Factory(lambda self: Scores(self.config), takes_self=True)
    tally: stats.Tally = attrs.Factory(stats.Tally)
    latest_stats: dict[str, float] = attrs.Factory(dict)
    update_seconds: float = 0.0
    is_stopped: bool = False
    _episodes: EpisodeTracker = attrs.Factory(EpisodeTracker)
    _lengths: deque[float] = attrs.Factory(lambda: deque(maxlen=100))
    _has_lagged: bool = False
    _measures: Names = attrs.Factory(lambda self: Names(self.config.score_by), takes_self=True)
    _awaited_measure: str | None = attrs.Factory(lambda self: self.config.score_by, takes_self=True)
    _endings: int = 0

    @property
    def config(self) -> BehaviorConfig:
        return self.trainer.config

    @property
    def steps(self) -> int:
        return self.trainer.steps

    @property
    def is_finished(self) -> bool:
        return self.is_stopped or self.trainer.steps >= self.config.step_limit

    @property
    def revision(self) -> tuple[int, int]:
        """A value that changes whenever the policy does."""
        return self.trainer.updates, self.trainer.policy.body.normalizer.updates

    def acting_policy(self) -> ActingPolicy:
        trainer = self.trainer
        progress: dict[str, Any] = {"steps": trainer.steps, "updates": trainer.updates, "is_finished": self.is_finished}
        # While an old policy is being imitated, acting is not compiled. A recording would miss the switch from the old
        # policy to the new one.
        if self.handover:
            revision = self.revision, self.handover.stage
            acting: dict[str, Any] = self.acting | {"compiled": False}
            return ActingPolicy(self.handover.relay, revision, learning=True, **progress, **acting)
        return ActingPolicy(trainer.policy, self.revision, learning=True, **progress, **self.acting)

    def observe(self, block: Block, task: Task) -> FinishedEpisodes | None:
        """Passes new steps to the trainer and to the statistics, and returns the episodes that ended in them.

        Returns None if the block was played in an earlier lesson, or for an earlier learning team.
        """
        episodes = self.record(block)
        is_current = block.task_version == task.version
        self.count(episodes, is_current)
        return episodes if is_current else None

    def record(self, block: Block) -> FinishedEpisodes | None:
        """Passes the block to the trainer. Returns the episodes that ended, for the caller to pass to `count`."""
        if self.handover:
            self.handover.observe(block)
        if self.is_finished:
            return None
        block.feed_to(self.trainer)
        if block.learned:
            self.note_update(block.learned[1])
        elif block.steps:
            lag = self.trainer.updates - block.updates
            self._has_lagged |= lag > 0
            if self._has_lagged:
                self.tally.add(stats.LAG, [lag])
        return self._episodes.add_block(block)

    def count(self, episodes: FinishedEpisodes | None, is_current: bool) -> None:
        """Adds finished episodes to the stats. They count toward the score only if they are of the current lesson."""
        if episodes:
            measures = self._measures.by_name(episodes.measures)
            self._note_episodes(episodes, measures)
            if is_current and self._plays_itself:
                self.scores.add(episodes.total, measures, self.steps)
        if self._awaited_measure:
            self._look_for_measure(self._awaited_measure)

    def is_flat(self) -> bool:
        """Whether `max_steps: auto` would end its training now."""
        if not self.config.stops_by_itself:
            return False
        self.scores.plateau.judge_without_episodes(self.steps, self._episodes.is_earning)
        return self.scores.plateau.reason is not None

    def note_stats(self, recorded: Stats) -> None:
        """Adds the stats that the environments recorded in a rollout. They belong to no particular behavior."""
        for name, value, how in recorded:
            self.tally.add(name, [value], how)
        if self.config.score_by:
            known = [each for each in recorded if self._measures.admit(each[0])]
            self.scores.add_stats(known if self._plays_itself else [])

    def note_update(self, results: dict[str, float]) -> None:
        self.latest_stats |= results
        per_step = self.trainer.signals.tags(REWARD_TAG)
        for tag, value in results.items():
            if tag not in per_step:
                self.tally.add(tag, [value])
            # ML-Agents reports a signal's reward per episode, so the mean per step is multiplied by the episode length.
            elif tag != EXTRINSIC_REWARD and self._lengths:
                self.tally.add(tag, [value * statistics.fmean(self._lengths)])

    def update(self) -> None:
        """Runs an update if one is due. With `is_paced`, it does nothing, and the caller uses `update_once`."""
        if not (self.is_finished or self.is_paced) and self.trainer.is_ready():
            self._timed(self.trainer.update)

    def update_once(self, has_spare_time: bool) -> bool:
        """Takes one gradient step if one is due, and returns whether it did."""
        assert isinstance(self.trainer, OffPolicyTrainer)
        self.trainer.pace(has_spare_time)
        if is_due := not self.is_finished and self.trainer.is_ready():
            self._timed(self.trainer.update)
        return is_due

    @property
    def _plays_itself(self) -> bool:
        """Whether the behavior's own policy is acting, and not the old policy that it is learning to imitate."""
        return not (self.handover and self.handover.stage == Stage.TEACHER_PLAYS)

    def _look_for_measure(self, name: str) -> None:
        """Warns once if the env does not report the measure `name`. It is no error, as the env may report it later."""
        if name in self._measures.seen:
            self._awaited_measure = None
        elif self._endings >= FEWEST_EPISODES or (self._endings and self.is_finished):
            self._awaited_measure = None
            warn_of_absent(self.name, name, self._measures.seen, "Until it does, there is no score and no best model.")

    def _timed(self, update: Callable[[], dict[str, float]]) -> None:
        started = time.perf_counter()
        with hardware.torch_threads(self.threads), images_in(self.image_precision):
            self.note_update(results := update())
        self.update_seconds += (seconds := time.perf_counter() - started)
        if self.timer:
            self.threads = self.timer.add(seconds, results, self.threads)

    def _note_episodes(self, episodes: FinishedEpisodes, measures: dict[str, list[float]]) -> None:
        self._endings += len(episodes.reward)
        for name, values in measures.items():
            self.tally.add(MEASURE_TAG.format(name), values)
        self.tally.add(stats.REWARD, episodes.reward.tolist(), "histogram")
        self.tally.add(stats.GROUP_REWARD, episodes.group_reward[episodes.in_group].tolist(), "histogram")
        self.tally.add(stats.EPISODE_LENGTH, episodes.length.tolist())
        if extrinsic := self.config.reward_signals.get("extrinsic"):
            self.tally.add(EXTRINSIC_REWARD, (episodes.total * extrinsic.strength).tolist())
        self._lengths.extend(episodes.length.tolist())
        self.trainer.on_episodes(episodes.total)
