"""Scores smaller or weaker versions of a model, from 0 (random play) to 1 (the model), for `shrink` and `--levels`."""

from __future__ import annotations

import contextlib
import logging
import math
from collections.abc import Iterator, Sequence

import attrs
from torch import Tensor

from rltrain.config.settings import Config
from rltrain.errors import UserError
from rltrain.experience.replay import ReplayBuffer, bytes_per_row
from rltrain.networks.distributions import ActionDistribution, Deterministic
from rltrain.networks.policy import Policy, smallest_network
from rltrain.play.evaluation import Score, evaluate
from rltrain.play.matches import AWAY, HOME, Arena, Sides, rivals_in
from rltrain.play.playback import EpisodeLimit, Playback, is_deterministic_in_game, playing
from rltrain.play.sampler import LocalSampler
from rltrain.specs import BehaviorSpec
from rltrain.tools.ranking import PATIENCE
from rltrain.tools.terminal import progress_bar
from rltrain.tools.trained import TrainedRun, only_behavior

log = logging.getLogger(__name__)

MOST_STRETCH = 10  # to reach the end of the episodes, a recording may take this many times its steps
STRETCHED_ROW_BYTES = 30_000  # and this many bytes for each step that was asked for


class RandomPolicy(Policy):
    """Picks uniformly among the allowed actions, also when it is asked for the likeliest one."""

    def __init__(self, spec: BehaviorSpec) -> None:
        super().__init__(spec, smallest_network())

    def step(
        self, observations: Sequence[Tensor], mask: Tensor, memory: Tensor | None
    ) -> tuple[ActionDistribution, Tensor | None]:
        return Deterministic.at_random(mask, self.spec.actions), None


@attrs.frozen
class Grade:
    """A score, and its `share`: 0 for random play and 1 for the trained model. `ci95` is the share's 95% margin."""

    share: float
    ci95: float
    score: Score

    def __str__(self) -> str:
        return f"{self.share:.0%} +/- {self.ci95:.0%} of the way from random play to the trained model"


class Grader:
    """Plays policies in place of one behavior's `trained` policy. Other behaviors keep their models.

    Each call resets the environments without seeding them again, so it plays episodes that no earlier call has seen.
    """

    def __init__(self, run: TrainedRun, config: Config, behavior: str, sampler: LocalSampler, episodes: int) -> None:
        self.behavior = behavior
        self.episodes = episodes  # how many episodes each reported score is based on
        self._sampler = sampler
        self._task = run.task(config)
        self._how = config.evaluation
        acting = run.playback_on(sampler, config, self._task, None).policies
        if behavior not in acting:
            raise UserError(f"The environment has {sorted(acting)}, but not '{behavior}'. Use the run's own.")
        self._policies = {name: each.policy for name, each in acting.items()}
        self.trained = self._policies[behavior].cpu().requires_grad_(False).eval()
        self.best = self._score(self.trained, episodes, "Scoring the trained model")
        log.info("The trained model scores %s.", self.best)
        self.random = self._score(RandomPolicy(self.trained.spec), episodes, "Scoring random play")
        log.info("Random play scores %s.", self.random)
        if self.best.mean - self.random.mean <= math.hypot(self.best.ci95, self.random.ci95):
            raise UserError(
                f"The model of '{behavior}' does not score clearly better than random play, so there is no skill to "
                "measure. Train it longer, or raise --episodes."
            )

    def grade(self, policy: Policy, episodes: int) -> Grade:
        score = self._score(policy, episodes, f"Playing {episodes} episodes")
        span = self.best.mean - self.random.mean
        share = (score.mean - self.random.mean) / span
        ci95 = math.hypot(score.ci95, share * self.best.ci95, (1 - share) * self.random.ci95) / span
        return Grade(share, ci95, score)

    def share_at(self, level: float) -> float:
        """Return the share that a value of `--levels` stands for."""
        return level

    def describe(self, grade: Grade) -> str:
        return f"scores {grade.score}.\n  That is {grade}."

    def new_buffer(self, steps: int, memory_size: int, length: int = 1) -> ReplayBuffer:
        """Return a buffer for `record`, with room for more than `steps`, as that may take more."""
        return ReplayBuffer(self._sampler.envs.specs[self.behavior], 2 * self._stretch * steps, memory_size, length)

    def record(self, policy: Policy, buffer: ReplayBuffer, steps: int) -> None:
        """Add at least `steps` steps of the policy's play to `buffer`.

        Many agents would spend those on the start of their episodes. So it goes on until as many episodes have ended as
        there are agents, within a limit.
        """
        limit = EpisodeLimit()
        added = endings = agents = 0
        for rollout in self._playback(policy).ticks():
            for block in (each for each in rollout.blocks if each.behavior == self.behavior):
                added += block.add_to(buffer)
                if block.steps:
                    endings += block.steps.endings
                    agents = max(agents, len(block.steps) - block.steps.endings)
            if added >= (steps if endings >= agents else self._stretch * steps):
                return
            limit.tick(added)

    @property
    def _stretch(self) -> int:
        """How many times the steps that were asked for `record` may take. It is lower for large rows, as of cameras."""
        return max(1, min(MOST_STRETCH, STRETCHED_ROW_BYTES // bytes_per_row(self.trained.spec, 0)))

    def _score(self, policy: Policy, episodes: int, description: str) -> Score:
        with progress_bar(description) as show:
            scores = evaluate(self._playback(policy), episodes, show, [self.behavior], PATIENCE)
        if self.behavior not in scores:
            raise UserError(f"No agent of '{self.behavior}' has played in {PATIENCE:,} steps. Check the scene.")
        return scores[self.behavior]

    def _playback(self, policy: Policy) -> Playback:
        self._task = attrs.evolve(self._task, resets=self._task.resets + 1)
        return Playback(self._sampler, self._policies | {self.behavior: policy}, self._task, self._how)


class MatchGrader(Grader):
    """The grader for self-play, where the reward depends on the opponent. A score is a win rate.

    Policies play against the run's trained models, on each side that the behavior has. A draw counts as half a win.
    """

    def __init__(self, run: TrainedRun, config: Config, behavior: str, sampler: LocalSampler, episodes: int) -> None:
        parameters = run.task(config).parameters
        sampler.envs.set_parameters(parameters)
        sides = Sides.scout(sampler.envs, rivals_in(config))
        self._own_sides = [side for side in (HOME, AWAY) if behavior in sides.behaviors(side)]
        if not self._own_sides:
            raise UserError(f"No agent of '{behavior}' is on either side of this game. Use the run's own environment.")
        deterministic = is_deterministic_in_game(sampler.envs.specs[behavior], config.evaluation)
        self._arena = Arena(sampler, sides, parameters, deterministic)
        log.info("'%s' was trained by self-play, so each score is a win rate against the trained model.", behavior)
        super().__init__(run, config, behavior, sampler, episodes)

    def share_at(self, level: float) -> float:
        """A level is a win rate, and 1 is the trained model. With equal sides, that wins exactly half of its games."""
        own_rate = 0.5 if len(self._own_sides) == 2 else self.best.mean
        if level in (1, own_rate):
            return 1
        if not self.random.mean < level < own_rate:
            raise UserError(
                f"In self-play, a level is a win rate against the trained model. Random play has "
                f"{self.random.mean:.2f} and the model itself {own_rate:.2f}, so choose levels between these, or 1."
            )
        return (level - self.random.mean) / (self.best.mean - self.random.mean)

    def describe(self, grade: Grade) -> str:
        return f"wins {grade.score.mean:.0%} +/- {grade.score.ci95:.0%} of its games against the trained model."

    def _score(self, policy: Policy, episodes: int, description: str) -> Score:
        player = self._policies | {self.behavior: policy}
        games = math.ceil(episodes / len(self._own_sides))
        points: list[float] = []
        with progress_bar(description) as show:
            for side in self._own_sides:
                home, away = (player, self._policies) if side == HOME else (self._policies, player)
                wins, draws, losses = self._arena.play(home, away, games, lambda n: show((len(points) + n) / episodes))
                points.extend([float(side == HOME)] * wins + [0.5] * draws + [float(side == AWAY)] * losses)
        return Score.of(points)


@contextlib.contextmanager
def grading(run: TrainedRun, config: Config, behavior: str | None, episodes: int) -> Iterator[Grader]:
    """Open the run's environments, and score its model and random play."""
    behavior = only_behavior(behavior, run.models)
    if not (model := run.models[behavior]).has_checkpoint:
        raise UserError(f"{model.file} has no checkpoint beside it. Give a run's folder or a .pt.")
    settings = config.behaviors.get(behavior) or config.default_settings
    kind = MatchGrader if settings and settings.self_play else Grader
    with playing(config) as sampler:
        yield kind(attrs.evolve(run, plays_onnx=False), config, behavior, sampler, episodes)
