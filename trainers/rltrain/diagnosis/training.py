"""Finds problems in a behavior's learning curves, such as a plateau or a diverging critic."""

import math
from collections.abc import Iterator, Mapping

import numpy as np

from rltrain.config.parameters import CompletionCriteria
from rltrain.config.settings import BehaviorConfig
from rltrain.diagnosis.scene import Fault
from rltrain.play.episodes import FinishedEpisodes
from rltrain.specs import BehaviorSpec

FIRST_EPISODES = 30
COLLAPSED_SHARE = 0.02  # entropy below this share of a uniform choice's has collapsed
COLLAPSED_GAUSSIAN = -2.0  # the entropy of a Gaussian with a standard deviation of 0.03
FLAT_SUMMARIES = 10
FLAT_STEPS = 20_000
SUMMARIES_WITHOUT_A_WINNER = 3


class TrainingChecks:
    """Looks for training problems in one behavior's episodes and summaries. Each lesson gets a new instance."""

    def __init__(self, config: BehaviorConfig, spec: BehaviorSpec, step: int, is_trained: bool = False) -> None:
        self._is_trained = is_trained or step > 0
        self._config = config
        self._spec = spec
        self._first_step = step
        self._first_returns: list[float] = []
        self._returns: list[float] = []  # the returns of the episodes since the last summary
        self._largest_value = 0.0
        self._peak = -math.inf
        self._peak_step = step
        self._flat_summaries = self._winnerless_summaries = 0

    def add(self, episodes: FinishedEpisodes) -> None:
        returns = episodes.total.tolist()
        self._returns += returns
        self._first_returns += returns[: FIRST_EPISODES - len(self._first_returns)]
        self._largest_value = max(self._largest_value, *map(abs, returns))

    def faults(
        self, step: int, scalars: Mapping[str, float], lessons: Mapping[str, CompletionCriteria], teams: int
    ) -> Iterator[Fault]:
        """Yield the problems that one summary shows.

        `lessons` holds the criteria that this behavior must meet. `teams` counts the teams, and is 0 without self-play.
        """
        returns = self._returns
        self._returns = []
        yield from self._diverging_critic(scalars)
        if teams:  # in self-play, the reward does not measure strength
            yield from self._self_play(scalars, teams, bool(returns))
        elif returns and len(self._first_returns) == FIRST_EPISODES:
            yield from self._entropy_collapse(scalars, float(np.mean(returns)))
            yield from self._plateau(step, returns, lessons)
        for name, criteria in lessons.items():
            if criteria.measure == "progress" and criteria.threshold >= 1:
                yield "unreachable_lesson", f"The lesson of '{name}' ends above a progress of 1. Lower its threshold."

    def _diverging_critic(self, scalars: Mapping[str, float]) -> Iterator[Fault]:
        value = scalars.get("Policy/Extrinsic Value Estimate", scalars.get("Policy/Extrinsic Value", 0))
        signal = self._config.reward_signals.get("extrinsic")
        if not (signal and self._first_returns):
            return
        # A correct value estimate can exceed every episode's return: it looks past time limits, and SAC's has an
        # entropy bonus. So the limit is generous.
        horizon = 1 / max(1 - signal.gamma, 1e-3)
        repeats = max(1, horizon / scalars.get("Environment/Episode Length", 1))
        if abs(value) > 10 * (self._largest_value * abs(signal.strength) * repeats + horizon):
            yield (
                "diverging_critic",
                f"The critic expects {value:.3g}, and no episode has earned beyond ±{self._largest_value:.3g}. "
                "Lower learning_rate or gamma, and set normalize: true.",
            )

    def _entropy_collapse(self, scalars: Mapping[str, float], reward: float) -> Iterator[Fault]:
        tunes_its_entropy = any("Entropy Coeff" in tag for tag in scalars)
        if "Policy/Entropy" not in scalars or tunes_its_entropy:
            return
        uniform = sum(map(math.log, self._spec.actions.branches))
        floor = COLLAPSED_GAUSSIAN if self._spec.actions.continuous else COLLAPSED_SHARE * uniform
        has_improved = reward > np.mean(self._first_returns) + 0.5 * np.std(self._first_returns)
        if scalars["Policy/Entropy"] < floor and not has_improved and not self._is_trained:
            yield (
                "entropy_collapse",
                f"The agent has stopped exploring, at an entropy of {scalars['Policy/Entropy']:.2g}, and earns no more "
                "than at its start. Raise beta, or lower learning_rate.",
            )

    def _plateau(self, step: int, returns: list[float], lessons: Mapping[str, CompletionCriteria]) -> Iterator[Fault]:
        reward = float(np.mean(returns))
        self._flat_summaries += 1
        if reward > self._peak + np.std(returns) / math.sqrt(len(returns)):
            self._peak = reward
            self._peak_step = step
            self._flat_summaries = 0
        flat_steps = step - self._peak_step
        if self._flat_summaries < FLAT_SUMMARIES or flat_steps < max(FLAT_STEPS, self._peak_step - self._first_step):
            return
        since = f"has not risen above {self._peak:.3g} since step {self._peak_step:,}"
        waiting = {name: each for name, each in lessons.items() if each.measure != "progress"}
        for name, criteria in waiting.items():
            yield (
                "unreachable_lesson",
                f"The lesson of '{name}' needs a {criteria.measure} above {criteria.threshold:g}, and the score "
                f"{since}. Lower the threshold, or put an easier lesson before it.",
            )
        if not waiting:
            outlook = "If that is not good enough, more steps are unlikely to help."
            if self._config.stops_by_itself:
                outlook = "Training goes on while it may still rise. Press Ctrl-C if that is good enough."
            yield "plateau", f"The score {since}. {outlook}"

    def _self_play(self, scalars: Mapping[str, float], teams: int, has_episodes: bool) -> Iterator[Fault]:
        if teams < 2:
            team = self._spec.advice("Team Id in Behavior Parameters", "team in env_settings.agents")
            yield (
                "self_play_one_team",
                "self_play is on, but all agents are of one team, so there is no opponent. Give the other side "
                f"another {team}.",
            )
            return
        has_winner = scalars.get("Self-play/Draw Rate", 1) < 1
        self._winnerless_summaries = 0 if has_winner else self._winnerless_summaries + has_episodes
        if self._winnerless_summaries >= SUMMARIES_WITHOUT_A_WINNER:
            how = self._spec.advice("Just before EndEpisode, call SetReward with", "As the last reward, return")
            yield (
                "self_play_no_winner",
                f"No game has had a winner, so the ELO cannot move. {how} a "
                "positive number for the winner and a negative one for the loser. A time-out is not rated.",
            )
