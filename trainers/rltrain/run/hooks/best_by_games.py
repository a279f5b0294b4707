"""In self-play, plays matches to choose best.pt and to see whether the policy still improves.

The reward cannot show either, because it depends on the opponent.
"""

import contextlib
import copy
import logging
import math
from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import attrs
import numpy as np

from rltrain.envs.base import Stopped
from rltrain.errors import RltrainError, first_line
from rltrain.play.episodes import FinishedEpisodes
from rltrain.play.matches import Arena, Sides
from rltrain.play.messages import Block, Rollout, Task
from rltrain.play.playback import seeded
from rltrain.play.sampler import LocalSampler
from rltrain.run.behavior import Behavior
from rltrain.run.extra_envs import ExtraEnvs
from rltrain.run.hook import Every, Hook
from rltrain.run.hooks.evaluations import FREE_TICKS, SHARE
from rltrain.run.hooks.saving import Saving
from rltrain.run.hooks.self_play import SelfPlay
from rltrain.store.checkpoint import Checkpoint

log = logging.getLogger(__name__)


FEWEST_GAMES = 20  # a match has at least this many games on each side
MOST_GAMES = 100
CLEAR_RATING_LEAD = 100  # a policy that is rated this many ELO points below best.pt is clearly weaker
# With `max_steps: auto`, the policy plays its past once it has this many snapshots, and then each time that the steps
# have grown by this factor.
FEWEST_SNAPSHOTS = 10
MATCH_GROWTH = 1.5

# A pair: why the current policy replaces best.pt (None if it does not), and whether it is clearly weaker than best.pt.
Verdict = tuple[str | None, bool]
FIRST: Verdict = ("is the first", False)  # there is no best.pt to compare it with


@attrs.define(eq=False)
class _Contest:
    """The schedule of one behavior's matches against best.pt."""

    schedules: list[Every]
    snapshots: int  # the number of self-play snapshots at the last check
    judged_step: int
    episodes: int = 0
    # The latest policy that clearly beat its past, or else the first: the fields of a `Checkpoint` that matches read.
    past: dict[str, Any] | None = None
    past_judged_step: int = 0


@attrs.define(eq=False)
class BestByGames(Hook):
    """Plays the current policy against best.pt in extra environments, and keeps the winner. Training is unaffected.

    If no extra environment can be started, it compares ratings that `Ladder` fits to the games played in training.
    """

    _envs: ExtraEnvs
    _self_play: SelfPlay
    _saving: Saving

    _behaviors: list[Behavior] = attrs.Factory(list)
    _contests: dict[Behavior, _Contest] = attrs.Factory(dict)
    _has_own_envs: bool = attrs.Factory(lambda self: self._envs.plan.can_start_more_envs, takes_self=True)
    _arena: Arena | None = None
    _task: Task = Task()
    _ticks: dict[Behavior, float] = attrs.Factory(lambda: defaultdict(float))  # training ticks, over all samplers

    def on_new_behaviors(self, behaviors: Sequence[Behavior]) -> None:
        self._behaviors += behaviors
        for each in behaviors:
            self._contest_of(each)

    def on_steps(self, behavior: Behavior, block: Block, episodes: FinishedEpisodes | None) -> None:
        if not (contest := self._contest_of(behavior)):
            return
        pools = self._self_play.pools
        if behavior not in self._saving.judged_by_games:
            if len({team for pool in pools.values() for team in pool.teams}) < 2:
                return  # without an opponent, evaluations choose the best model
            self._saving.judged_by_games.add(behavior)
            behavior.scores.plateau.by_matches = True
        self._ticks[behavior] += block.ticks
        contest.episodes += len(episodes.reward) if episodes else 0
        if contest.snapshots < pools[behavior.name].snapshots:  # a snapshot of the current policy was just taken
            contest.snapshots = pools[behavior.name].snapshots
            if not self._has_own_envs:
                self._judge(behavior)

    def next_task(self, task: Task) -> Task:
        self._task = task
        return task

    def after_rollout(self, rollout: Rollout) -> None:
        for behavior, contest in self._contests.items() if self._has_own_envs else ():
            is_due = [schedule.is_due() for schedule in contest.schedules]
            if any(is_due) and self._can_afford_a_match():
                self._judge(behavior)
        for behavior, contest in self._contests.items():
            if behavior.config.stops_by_itself and behavior in self._saving.judged_by_games:
                self._play_past(behavior, contest)

    def finish(self) -> None:
        """Compare the final weights with best.pt. If the run was stopped early, no match is played for that."""
        for behavior in self._contests:
            if behavior.is_finished or not (self._has_own_envs and self._saving.saver_of(behavior).read_best()):
                with contextlib.suppress(Stopped, RltrainError):  # the final save has already reported the error
                    self._judge(behavior)

    def state_dict(self, behavior: Behavior) -> dict[str, Any]:
        contest = self._contests.get(behavior)
        return {"past": contest.past} if contest and contest.past else {}

    def _contest_of(self, behavior: Behavior) -> _Contest | None:
        """Returns the behavior's match schedule, or None without self-play, which may be turned on during the run."""
        if behavior not in self._contests and (pool := self._self_play.pools.get(behavior.name)):
            intervals = (behavior.config.summary_freq, behavior.config.steps_between_checkpoints)
            contest = _Contest([Every(n, behavior) for n in intervals], pool.snapshots, behavior.steps)
            if behavior.resumed:
                contest.past, contest.past_judged_step = behavior.resumed.run.get("past"), behavior.steps
            self._contests[behavior] = contest
        return self._contests.get(behavior)

    def _judge(self, behavior: Behavior) -> None:
        contest = self._contests[behavior]
        if behavior not in self._saving.judged_by_games or contest.judged_step == behavior.steps:
            return
        contest.judged_step = behavior.steps
        current = self._saving.finite_checkpoint(behavior)
        best = self._saving.saver_of(behavior).read_best()
        compare = self._by_match if self._has_own_envs else self._by_ladder
        reason, is_behind = compare(behavior, current, best) if best and best.is_as_smooth_as(current) else FIRST
        self._saving.keep_matched(behavior, current, reason, is_behind)

    def _play_past(self, behavior: Behavior, contest: _Contest) -> None:
        """If a match is due, tell the behavior's `Plateau` whether its policy is clearly stronger than in the past."""
        is_due = contest.snapshots > FEWEST_SNAPSHOTS and behavior.steps >= MATCH_GROWTH * contest.past_judged_step
        if contest.past and not is_due:
            return
        current = self._saving.finite_checkpoint(behavior)
        if contest.past:
            contest.past_judged_step = behavior.steps
            past = attrs.evolve(current, **contest.past)
            _, is_stronger = (self._by_match if self._has_own_envs else self._by_ladder)(behavior, past, current)
            behavior.scores.plateau.judge_by_match(behavior.steps, past.step, is_stronger)
            if not is_stronger:
                return
        play = {"self_play": {key: current.run["self_play"][key] for key in ("snapshots", "last_snapshot")}}
        weights = {"policy": copy.deepcopy(current.trainer["policy"])}
        contest.past = {"step": current.step, "trainer": weights, "run": play}

    def _by_ladder(self, behavior: Behavior, current: Checkpoint, best: Checkpoint) -> Verdict:
        ladder = self._self_play.ladder
        ladder.refit({name: pool.snapshots for name, pool in self._self_play.pools.items()})
        ours, theirs = (ladder.ratings.get((behavior.name, _snapshot_of(each))) for each in (current, best))
        if ours is None or theirs is None or "ladder" not in best.run:
            return "is the first to be rated", False
        lead = round(ours - theirs)
        reason = f"is rated {lead} above step {best.step:,} by training's games"
        return reason if lead >= 0 else None, lead <= -CLEAR_RATING_LEAD

    def _by_match(self, behavior: Behavior, current: Checkpoint, best: Checkpoint) -> Verdict:
        """Return the verdict of a match between `current` and `best`, in which each plays both sides.

        The other behaviors use their current policies throughout, so an asymmetric game is fair too.
        """
        episodes = self._contests[behavior].episodes
        if episodes < FEWEST_GAMES:  # a match would take far longer than training has
            return self._by_ladder(behavior, current, best)
        games = int(np.clip(episodes // 20, FEWEST_GAMES, MOST_GAMES))
        try:
            with seeded(self._envs.plan.config.env_settings.seed + behavior.steps), self._envs.sampler() as sampler:
                arena = self._arena_on(sampler)
                champion = {each.name: each.trainer.policy for each in self._behaviors} | {behavior.name: best.policy()}
                challenger = champion | {behavior.name: current.policy()}
                at_home = arena.play(challenger, champion, games)
                away = arena.play(champion, challenger, games)
        except Stopped:
            raise
        except Exception as error:  # the user did not ask for these environments, so their failure is not fatal
            log.warning("A match for best.pt failed: %s\nFrom now on, training's own games decide.", first_line(error))
            self._has_own_envs = False
            return self._by_ladder(behavior, current, best)
        wins = at_home.wins + away.losses
        losses = at_home.losses + away.wins
        reason = f"won {wins} and lost {losses} of {2 * games} against step {best.step:,}"
        return reason if wins >= losses else None, losses - wins > 2 * math.sqrt(wins + losses)  # two standard errors

    def _can_afford_a_match(self) -> bool:
        return not self._arena or self._arena.ticks <= FREE_TICKS + SHARE * self._envs.training_ticks(self._ticks)

    def _arena_on(self, sampler: LocalSampler) -> Arena:
        if not self._arena:
            sampler.envs.set_parameters(self._task.parameters)
            self._arena = Arena(sampler, Sides.scout(sampler.envs, self._self_play.pools), {})
        self._arena.sampler = sampler
        self._arena.parameters = self._task.parameters
        return self._arena


def _snapshot_of(saved: Checkpoint) -> int:
    """Return the number of the snapshot that was taken at the checkpoint's step, or else of the next one."""
    state = saved.run["self_play"]
    return state["snapshots"] - (state["last_snapshot"] == saved.step) if state else -1
