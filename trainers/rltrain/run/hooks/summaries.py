"""Reports progress: summaries for the stats writers and the terminal, and at the end, where the time went."""

import contextlib
import logging
import math
import time
from collections import deque
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import NamedTuple

from rltrain import registry
from rltrain.envs.opening import split_prefix
from rltrain.play.episodes import FinishedEpisodes
from rltrain.play.messages import Block, Rollout
from rltrain.report.display import Display, Standing, say
from rltrain.report.stats import SKIPPED, StatsWriter, Summary
from rltrain.run.behavior import Behavior
from rltrain.run.hook import Every, Hook
from rltrain.run.hooks.curriculum import Curriculum
from rltrain.run.hooks.self_play import SelfPlay
from rltrain.store.run_store import RunStore

log = logging.getLogger(__name__)

# Speed is measured since the second-newest `_Mark`. The gap between marks grows with the run, from `SHORTEST_SPAN` to
# `LONGEST_SPAN` seconds.
SHORTEST_SPAN = 1
LONGEST_SPAN = 600


class _Mark(NamedTuple):
    """The step count at a moment of training time."""

    seconds: float
    steps: int


class Gauge:
    """Measures a behavior's recent reward, its speed and its time left, for the terminal and the dashboard."""

    def __init__(self, behavior: Behavior) -> None:
        # The steps played as an opponent while another team learns. They count toward the measured speed.
        self.waiting_steps = 0
        self._behavior = behavior
        self._clock = behavior.scores.clock
        self._marks = deque([_Mark(self._clock.seconds, behavior.steps)], maxlen=2)

    @property
    def pace(self) -> float:
        mark = self._marks[0]
        return (self._behavior.steps + self.waiting_steps - mark.steps) / max(self._clock.seconds - mark.seconds, 1e-3)

    @property
    def seconds_to_max_steps(self) -> float:
        """How long the behavior has to learn until `max_steps`. It is infinite if that is not known yet."""
        if self._behavior.is_finished:
            return 0
        return (self._behavior.config.step_limit - self._behavior.steps) / self.pace if self.pace else math.inf

    def tick(self) -> None:
        last = self._marks[-1].seconds
        if self._clock.seconds - last >= min(max(last, SHORTEST_SPAN), LONGEST_SPAN):
            self._marks.append(_Mark(self._clock.seconds, self._behavior.steps + self.waiting_steps))

    def read(self, seconds_of_all_teams: float | None = None, turn: str = "") -> Standing:
        """Returns the behavior's steps, recent reward, speed and time left.

        In self-play, `seconds_of_all_teams` replaces `seconds_to_max_steps`, and `turn` says which team is learning.
        """
        behavior = self._behavior
        rules = behavior.config.stop
        by_itself = behavior.config.stops_by_itself and not behavior.is_finished
        has_score_rule = rules.reward is not None or rules.steps_without_improvement
        may_end_sooner = by_itself or (has_score_rule and not behavior.is_finished)
        left = 0 if behavior.is_finished else seconds_of_all_teams or self.seconds_to_max_steps
        if rules.minutes is not None:
            left = min(left, max(60 * rules.minutes - self._clock.seconds, 0))
        # The reward covers one summary period. A fixed number of long episodes could span the whole run.
        reward = behavior.scores.returns.mean_of_last(behavior.config.summary_freq)
        known_left = left if left < math.inf else None
        until = behavior.scores.plateau.until if by_itself else ""
        return Standing(behavior.steps, reward, self.pace, known_left, bool(may_end_sooner), turn, until)


class Summaries(Hook):
    """Writes a summary every `summary_freq` steps. Without a `store`, as on all ranks but 0, it discards them."""

    def __init__(
        self, store: RunStore | None, writers: Sequence[str], curriculum: Curriculum, self_play: SelfPlay
    ) -> None:
        self.listeners: list[Callable[[str, Summary], None]] = []
        self._gauges: dict[Behavior, Gauge] = {}
        self._store = store
        self._kinds = writers
        self._curriculum = curriculum
        self._self_play = self_play
        self._display = Display()
        self._schedules: dict[Behavior, Every] = {}
        self._writers: dict[str, list[StatsWriter]] = {}
        self._open = contextlib.ExitStack()  # closes every writer, even if one of them raises

    def on_new_behaviors(self, behaviors: Sequence[Behavior]) -> None:
        for behavior in behaviors:
            self._schedules[behavior] = Every(behavior.config.summary_freq, behavior)
            self._gauges[behavior] = Gauge(behavior)
            if self._store:
                folder = self._store.open_folder(behavior.name)
                self._writers[behavior.name] = [self._open_writer(kind, behavior, folder) for kind in self._kinds]
                self._display.add(behavior.name, behavior.config.step_limit, behavior.trainer.needs_env)

    def on_steps(self, behavior: Behavior, block: Block, episodes: FinishedEpisodes | None) -> None:
        if block.opponent_teams is not None and self._self_play.is_waiting(behavior):
            self._gauges[behavior].waiting_steps += len(block.opponent_teams)
        if block.skipped is not None and not behavior.is_finished:
            behavior.tally.add(SKIPPED, [len(block.skipped)], "sum")

    def after_learning(self, behavior: Behavior) -> None:
        schedule = self._schedules[behavior]
        if not schedule.is_due():
            return
        lessons = {f"Environment/Lesson Number/{name}": number for name, number in self._curriculum.lessons.items()}
        for tag, value in (lessons | behavior.trainer.assess()).items():
            behavior.tally.add(tag, [value], "latest")
        summary = behavior.tally.summarize(schedule.step)
        if self._store:
            self.write(behavior.name, summary)
            self._display.summary(behavior.name, self.standing(behavior), summary, self._curriculum.describe())

    def after_rollout(self, rollout: Rollout) -> None:
        for gauge in self._gauges.values():
            gauge.tick()
        if self._display.is_stale():
            self._refresh()

    def finish(self) -> None:
        self._refresh()
        self._display.close()

    def close(self) -> None:
        self._display.close()
        self._open.close()

    def standing(self, behavior: Behavior) -> Standing:
        """Returns a behavior's progress. Teams that take turns all get the time at which the last one will end."""
        gauge = self._gauges[behavior]
        if behavior.name not in self._self_play.pools:
            return gauge.read()
        turns: dict[frozenset[int], float] = {}  # the seconds left, keyed by the set of teams that a behavior plays
        for pool in self._self_play.pools.values():
            teams = frozenset(pool.teams)
            turns[teams] = max(turns.get(teams, 0), self._gauges[pool.behavior].seconds_to_max_steps)
        return gauge.read(sum(turns.values()), self._self_play.describe_turn(behavior))

    def write(self, behavior: str, summary: Summary) -> None:
        assert self._store
        for writer in self._writers[behavior]:
            try:
                self._store.open_folder(behavior)
                writer.write(summary)
            except OSError as error:
                log.warning("%s cannot write its summary: %s. Training goes on.", type(writer).__name__, error.strerror)
        for listener in self.listeners:
            listener(behavior, summary)

    def _open_writer(self, kind: str, behavior: Behavior, folder: Path) -> StatsWriter:
        writer = registry.load("stats_writers", kind)(behavior.name, folder, behavior.steps)
        return self._open.enter_context(contextlib.closing(writer))

    def _refresh(self) -> None:
        self._display.refresh({behavior.name: self.standing(behavior) for behavior in self._gauges})


class Timers(Hook):
    """Writes timers.json, and says how to train faster. Time spent waiting for Unity to connect or play is left out."""

    def __init__(self, store: RunStore, env_path: str | None) -> None:
        self._store = store
        self._env_path = env_path
        self._behaviors: list[Behavior] = []
        self._seconds = {"env": 0.0, "inference": 0.0}
        self._started = 0.0

    def on_new_behaviors(self, behaviors: Sequence[Behavior]) -> None:
        self._started = self._started or time.perf_counter()
        self._behaviors += behaviors

    def after_rollout(self, rollout: Rollout) -> None:
        if not rollout.is_waiting:
            self._seconds["env"] += rollout.env_seconds
        elif self._started:
            self._started += rollout.env_seconds
        self._seconds["inference"] += rollout.acting_seconds

    def finish(self) -> None:
        if not self._behaviors:
            return
        total = time.perf_counter() - self._started
        seconds = self._seconds | {"update": sum(behavior.update_seconds for behavior in self._behaviors)}
        children = {name: {"total": spent, "count": 1, "self": spent} for name, spent in seconds.items()}
        own = total - sum(seconds.values())
        timers = {"name": "root", "total": total, "count": 1, "self": max(own, 0), "children": children}
        self._store.write_log("timers.json", timers)  # in the format of ML-Agents
        shares = ", ".join(f"{name} {spent / total:.0%}" for name, spent in seconds.items())
        advice = self._advice(largest=max(seconds, key=seconds.__getitem__))
        say(f"Time: {total:.1f} s. {shares}{' (they overlap)' * (own < 0)}. To go faster: {advice}")

    def _advice(self, largest: str) -> str:
        adapter, target = split_prefix(self._env_path)
        if largest == "update":
            return "a larger batch_size, fewer updates, or a GPU for images."
        if largest == "inference":
            return "more agents or --num-envs, so that each forward pass serves more agents."
        if adapter != "unity":
            return "raise --num-envs, with env_settings.subprocesses if each step is slow."
        if target is None:
            return "train a build, with --env and --num-envs."
        return "more agents in the scene, a higher --num-envs with threaded: true, or --no-graphics."
