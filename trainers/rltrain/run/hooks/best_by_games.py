"""In self-play, keeps the strongest policy as the best one. The reward there depends on the opponent."""

import contextlib
import logging
import math
import threading
from collections import Counter
from collections.abc import Sequence

import attrs
import numpy as np

from rltrain.envs.base import Stopped
from rltrain.envs.opening import split_prefix
from rltrain.errors import RltrainError, first_line
from rltrain.play.episodes import FinishedEpisodes
from rltrain.play.matches import Arena, Sides
from rltrain.play.playback import seeded, separate_sampler
from rltrain.play.sampler import Block, Rollout, Task
from rltrain.run.behavior import Behavior
from rltrain.run.hook import Every, Hook
from rltrain.run.hooks.saving import Saving
from rltrain.run.hooks.self_play import SelfPlay
from rltrain.run.plan import RunPlan
from rltrain.store.checkpoint import Checkpoint

log = logging.getLogger(__name__)


FEWEST_GAMES = 20  # of a match, on each side
MOST_GAMES = 100
SHARE_OF_TICKS = 0.05  # of training's, that matches may take
FREE_TICKS = 1000  # on top of that, so that a short run has matches too
CLEAR_RATING_LEAD = 100

Verdict = tuple[str | None, bool]  # why the current policy replaces the best, if it does; whether it is clearly weaker


@attrs.define(eq=False)
class _Contest:
    """What is kept for each behavior."""

    schedules: list[Every]  # of its matches
    snapshots: int  # that it had when last looked at
    judged_step: int
    episodes: int = 0


@attrs.define(eq=False)
class BestByGames(Hook):
    """The current policy plays the best one on environments of their own. Without those, the ladder rates both.

    Neither touches what training plays, or its random state.
    """

    _plan: RunPlan
    _self_play: SelfPlay
    _saving: Saving
    _stop: threading.Event
    _players: int  # that training uses

    _behaviors: list[Behavior] = attrs.Factory(list)
    _contests: dict[Behavior, _Contest] = attrs.Factory(dict)
    _has_own_envs: bool = attrs.Factory(lambda self: self._plan.can_start_more_envs, takes_self=True)
    _arena: Arena | None = None
    _stack: contextlib.ExitStack = attrs.Factory(contextlib.ExitStack)
    _task: Task = Task()
    _blocks: Counter[Behavior] = attrs.Factory(Counter)

    def on_new_behaviors(self, behaviors: Sequence[Behavior]) -> None:
        self._behaviors += behaviors
        for each in behaviors:
            if pool := self._self_play.pools.get(each.name):
                intervals = (each.config.summary_freq, each.config.steps_between_checkpoints)
                self._contests[each] = _Contest([Every(n, each) for n in intervals], pool.snapshots, each.steps)

    def on_steps(self, behavior: Behavior, block: Block, episodes: FinishedEpisodes | None) -> None:
        if not (contest := self._contests.get(behavior)):
            return
        pools = self._self_play.pools
        if behavior not in self._saving.judged_by_games:
            if len({team for pool in pools.values() for team in pool.teams}) < 2:
                return  # with no opponent, the reward is all there is
            self._saving.judged_by_games.add(behavior)
        self._blocks[behavior] += block.ticks
        contest.episodes += len(episodes.reward) if episodes else 0
        if contest.snapshots < pools[behavior.name].snapshots:  # the policy is still that of the snapshot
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

    def finish(self) -> None:
        """A run that is stopped, or fails, does not wait for a match."""
        for behavior in self._contests:
            if behavior.is_finished or not (self._has_own_envs and self._saving.saver_of(behavior).read_best()):
                with contextlib.suppress(Stopped, RltrainError):  # the last save has said why
                    self._judge(behavior)

    def close(self) -> None:
        self._stack.close()

    def _judge(self, behavior: Behavior) -> None:
        contest = self._contests[behavior]
        if behavior not in self._saving.judged_by_games or contest.judged_step == behavior.steps:
            return
        contest.judged_step = behavior.steps
        current = self._saving.sound_checkpoint(behavior)
        best = self._saving.saver_of(behavior).read_best()
        compare = self._by_match if self._has_own_envs else self._by_ladder
        reason, is_behind = compare(behavior, current, best) if best else ("is the first", False)
        self._saving.keep_matched(behavior, current, reason, is_behind)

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
        """All else is alike for both, so in an asymmetric game each meets the same opponent."""
        episodes = self._contests[behavior].episodes
        if episodes < FEWEST_GAMES:  # a match would take far longer than training has
            return self._by_ladder(behavior, current, best)
        games = int(np.clip(episodes // 20, FEWEST_GAMES, MOST_GAMES))
        try:
            with seeded(self._plan.config.env_settings.seed + behavior.steps):
                arena = self._opened()
                holder = {each.name: each.trainer.policy for each in self._behaviors} | {behavior.name: best.policy()}
                challenger = holder | {behavior.name: current.policy()}
                at_home = arena.play(challenger, holder, games)
                away = arena.play(holder, challenger, games)
        except Stopped:
            raise
        except Exception as error:  # nobody asked for these environments, so no fault of theirs may end the run
            log.warning("A match for best.pt failed: %s\nFrom now on, training's own games decide.", first_line(error))
            self._has_own_envs = False
            self.close()
            return self._by_ladder(behavior, current, best)
        wins = at_home.wins + away.losses
        losses = at_home.losses + away.wins
        reason = f"won {wins} and lost {losses} of {2 * games} against step {best.step:,}"
        return reason if wins >= losses else None, losses - wins > 2 * math.sqrt(wins + losses)  # two standard errors

    def _can_afford_a_match(self) -> bool:
        samplers = self._players / self._plan.config.env_settings.num_envs  # each of which sends a block a tick
        training_ticks = max(self._blocks.values(), default=0) / samplers
        return not self._arena or self._arena.ticks <= FREE_TICKS + SHARE_OF_TICKS * training_ticks

    def _opened(self) -> Arena:
        """Its environments start on first use, and stay until the run ends."""
        plan = self._plan
        if self._arena:
            self._arena.envs.set_parameters(self._task.parameters)
            return self._arena
        settings = plan.config.env_settings
        count = 1 if split_prefix(settings.env_path)[0] == "unity" else settings.num_envs
        config = attrs.evolve(plan.config, env_settings=attrs.evolve(settings, num_envs=count, base_port=None))
        opened = separate_sampler(config, plan.env, self._stop)
        envs = self._stack.enter_context(opened).envs
        envs.set_parameters(self._task.parameters)
        self._arena = Arena(envs, Sides.scout(envs, self._self_play.pools))
        return self._arena


def _snapshot_of(saved: Checkpoint) -> int:
    """The number of the snapshot that was taken at its step, or else of the next."""
    state = saved.run["self_play"]
    return state["snapshots"] - (state["last_snapshot"] == saved.step) if state else -1
