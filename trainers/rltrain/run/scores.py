"""Tracks a behavior's scores, which decide the exported model and when a stop rule ends training."""

import contextlib
import logging
import math
import statistics
import time
from collections import deque
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from rltrain.config.settings import BehaviorConfig
from rltrain.play.episodes import EpisodeWindow, StatByEpisode, Stats
from rltrain.play.evaluation import Score
from rltrain.run.plateau import Plateau
from rltrain.store.checkpoint import Result

log = logging.getLogger(__name__)


class Clock:
    """Counts the seconds since it was made, except while it is paused."""

    def __init__(self) -> None:
        self._started = time.monotonic()
        self._paused_at: float | None = None

    @property
    def seconds(self) -> float:
        return (time.monotonic() if self._paused_at is None else self._paused_at) - self._started

    @contextlib.contextmanager
    def paused(self) -> Iterator[None]:
        if self._paused_at is not None:  # inside another pause
            yield
            return
        self._paused_at = began = time.monotonic()
        try:
            yield
        finally:
            self._started += time.monotonic() - began
            self._paused_at = None


FEWEST_EPISODES = 10  # training's episodes are not used for decisions until there are this many
LATEST_EPISODES = 20  # weights that were not evaluated are scored by this many recent training episodes
LEAST_LEAD = 0.02  # a score counts as clearly better only if it leads by at least this fraction
NO_SCORE = -math.inf  # Stands for a missing score. Any score beats it, even if lower is better.


class Scores:
    """One behavior's scores: from evaluations, which choose the best model, and from training's recent episodes.

    A score is the mean return, or the mean of the measure that `score_by` names.
    """

    def __init__(self, config: BehaviorConfig) -> None:
        self._rules = config.stop
        self._goal = config.stop.reward if config.stop.score is None else config.stop.score
        self._measure = config.score_by
        self._sign = -1 if config.lower_is_better else 1
        self.returns = EpisodeWindow(config.score_episodes)
        self._recent: deque[float] = deque(maxlen=config.score_episodes)  # each recent episode's return or measure
        self._stat = StatByEpisode()  # used if the measure is a key of Unity's StatsRecorder
        self.plateau = Plateau()
        self.clock = Clock()
        self.stopped_for: str | None = None  # the reason, once a stop rule has applied
        self.best = NO_SCORE  # the score of best.pt
        # The score of best.pt with its confidence interval, if it was measured since the run was started or resumed.
        self.best_result: Result | None = None
        self.score: float | None = None  # the score of the latest evaluation
        self.is_behind_best = False  # whether the latest evaluation or match found best.pt clearly better
        self._training_at_best: Result | None = None  # training's recent score when best.pt was saved
        self._peak = NO_SCORE
        self._peak_step = 0
        self._latest: float | None = None

    @property
    def name(self) -> str:
        """The score's name in messages."""
        return self._measure or "score"

    def beats(self, score: float, other: float) -> bool:
        return other == NO_SCORE or self._sign * score > self._sign * other

    def clearly_beats(self, one: Result, other: Result) -> bool:
        """Whether `one` leads by more than the two confidence intervals allow, and by at least `LEAST_LEAD`."""
        lead = self._sign * (one.score - other.score)
        return lead > max(math.hypot(one.ci95, other.ci95), LEAST_LEAD * abs(one.score))

    def set_best(self, result: Result | None, is_current: bool = False) -> None:
        """Set the score of best.pt. Pass `is_current` if best.pt has just been saved from the current weights."""
        self.best = result.score if result else NO_SCORE
        self.best_result = result
        if is_current or not result:
            self._training_at_best = result and self._of_training()

    def ships_best(self, is_evaluated: bool) -> bool:
        """Whether best.pt is clearly better than the current weights.

        If the current weights were not evaluated, training's recent episodes are compared with those from when best.pt
        was saved. If they do not clearly differ, the latest evaluation decides.
        """
        then = self._training_at_best
        if is_evaluated or not (then and (now := self._of_training())):
            return self.is_behind_best
        return self.clearly_beats(then, now) or (self.is_behind_best and not self.clearly_beats(now, then))

    def add(self, rewards: np.ndarray, measures: Mapping[str, Sequence[float]] | None = None, step: int = 0) -> None:
        """Add the returns and measures of training episodes that have ended at `step`."""
        self.returns.add(rewards.tolist(), step)
        self.plateau.add(rewards.tolist(), step)
        self._stat.add_episodes(len(rewards))
        self._recent.extend((measures or {}).get(self._measure, ()) if self._measure else rewards.tolist())

    def add_stats(self, stats: Stats) -> None:
        """Add a rollout's values from Unity's StatsRecorder. Call this before adding the rollout's episodes."""
        self._stat.begin_rollout([each for each in stats if each[0] == self._measure])

    def track_training(self, step: int) -> None:
        """Give the stop rules the mean of training's recent episodes, once the window is full."""
        self._recent.extend(self._stat.take())
        if len(self._recent) == self._recent.maxlen:
            self.track(statistics.fmean(self._recent), step)

    def result_of(self, evaluation: Score) -> Result | None:
        """Return the evaluation's score, or None if it lacks the measure. A Unity sum with no values counts as 0."""
        if not self._measure:
            return Result(evaluation.mean, evaluation.ci95, evaluation.episodes)
        score = evaluation.measures.get(self._measure, 0.0 if self._stat.how == "sum" else None)
        ci95 = evaluation.measure_ci95.get(self._measure, 0.0)
        return None if score is None else Result(score, ci95, evaluation.episodes, self._measure)

    def track(self, score: float, step: int) -> None:
        """Give the stop rules a new score."""
        self._latest = score
        if self.beats(score, self._peak):
            self._peak = score
            self._peak_step = step

    def start_over(self, step: int) -> None:
        """Forget all scores at a new lesson, as those of an easier lesson are not comparable."""
        self.set_best(None)
        self.score = None
        self.is_behind_best = False
        self.forget_training(step)

    def forget_training(self, step: int) -> None:
        """Forget training's episodes, and the scores that the stop rules go by."""
        self.returns.clear()
        self.plateau = Plateau(step, by_matches=self.plateau.by_matches)
        self._recent.clear()
        self._stat.take()
        self._peak = NO_SCORE
        self._peak_step = step
        self._latest = None

    def reason_to_stop(self, step: int, is_last_lesson: bool) -> str | None:
        rules = self._rules
        if rules.minutes is not None and self.clock.seconds >= 60 * rules.minutes:
            return f"it has trained for {rules.minutes:g} minutes"
        if self._latest is None:
            return None
        if self._goal is not None and is_last_lesson and self._sign * self._latest >= self._sign * self._goal:
            return f"its {self.name} of {self._latest:.4g} has reached {self._goal:g}"
        if rules.steps_without_improvement and step - self._peak_step >= rules.steps_without_improvement:
            return f"its {self.name} has not improved since step {self._peak_step:,}"
        return None

    def describe_rules(self, is_last_lesson: bool) -> list[str]:
        """Say in words when each stop rule will apply."""
        rules = self._rules
        moments = []
        if rules.minutes is not None:
            moments.append(f"after {rules.minutes:g} minutes of training")
        if self._goal is not None:
            moments.append(f"at a score of {self._goal:g}{'' if is_last_lesson else ' in the last lesson'}")
        if patience := rules.steps_without_improvement:
            step = f"after {patience:,} steps" if self._latest is None else f"at step {self._peak_step + patience:,}"
            moments.append(f"{step} without a better score")
        return moments

    def state_dict(self) -> dict[str, Any]:
        peak = {"peak": self._peak, "best_step": self._peak_step}
        state: dict[str, Any] = {"best": self.best, "score": self.score, "recent": list(self.returns.values), **peak}
        state["plateau"] = self.plateau.state_dict()
        if self._measure:
            state |= {"by": self._measure, "sign": self._sign, "values": list(self._recent), "how": self._stat.how}
        return state

    def load_state_dict(self, state: dict[str, Any], step: int) -> None:
        self.plateau = Plateau.resumed(state["plateau"], step) if "plateau" in state else Plateau(step)
        if not self.is_alike(state):
            log.info("The score is measured in another way than before, so the next one is the best so far.")
            return
        self.best = state["best"]
        self.score = state.get("score")
        self._peak = state.get("peak", state["best"])
        self._peak_step = state["best_step"]
        self.returns.add(state["recent"], step=-math.inf)
        self._recent.extend(state.get("values", state["recent"]))
        self._stat = StatByEpisode(state.get("how", "mean"))

    def is_alike(self, state: dict[str, Any]) -> bool:
        """Whether a stored state's scores are of the same measure and direction."""
        return state.get("by") == self._measure and state.get("sign", 1) == self._sign

    def _of_training(self) -> Result | None:
        values = list(self._recent)[-LATEST_EPISODES:]
        if len(values) < FEWEST_EPISODES:
            return None
        recent = Score.of(values)
        return Result(recent.mean, recent.ci95, recent.episodes)
