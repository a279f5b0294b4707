"""The training loop of one rank under torchrun."""

import threading
import time
import zlib
from collections.abc import Callable, Sequence
from typing import Any

import attrs
import torch

from rltrain.envs.base import Stopped
from rltrain.errors import UserError
from rltrain.play.messages import Rollout
from rltrain.play.sampler import Sampler
from rltrain.run.behavior import Behavior
from rltrain.run.hook import Hook
from rltrain.run.learner import Learner
from rltrain.run.orchestrator import Orchestrator
from rltrain.run.ranks.replica import Replica
from rltrain.run.ranks.reports import RankRound, joined_rollout, summary_block
from rltrain.workers.process_group import Ranks

# The ranks synchronize at least every this many seconds, so that a rank without agents cannot block the others.
LONGEST_ROUND = 1.0
SHORTEST_ROUND = 0.01  # the fewest seconds between synchronizations, unless the rank has all its steps


class RankOrchestrator(Orchestrator):
    """The loop under torchrun. Each rank collects steps alone for a while (a round), and then all update together.

    Hooks get the combined results of all ranks in the same order, so every rank picks the same lessons and opponents.
    The hooks in `watchers` get this rank's own ticks instead.
    """

    def __init__(
        self,
        learner: Learner,
        hooks: Sequence[Hook],
        stop: threading.Event,
        ranks: Ranks,
        watchers: Sequence[Hook],
        seed: int,
    ) -> None:
        super().__init__(learner, hooks, stop)
        self._ranks = ranks
        self._watchers = watchers
        self._seed = seed
        self._replicas: dict[str, Replica] = {}
        self._wants_to_end = False

    def _loop(self, sampler: Sampler) -> None:
        rounds: list[RankRound] = []
        while not self._should_end():
            rounds = self._ranks.gather(self._play_round(sampler, [each.seconds for each in rounds]))
            self._synchronize(rounds)
        for replica in self._replicas.values():
            replica.pool_replay(is_last=True)

    def _should_end(self) -> bool:
        """Whether any rank wants to end. Also copies the stopped behaviors from rank 0, which checks the stop rules."""
        behaviors = self._learner.behaviors
        wants_to_end = self._wants_to_end or self._stop.is_set() or self._learner.is_done()
        votes = self._ranks.gather((wants_to_end, [name for name, each in behaviors.items() if each.is_stopped]))
        for name in votes[0][1]:
            behaviors[name].is_stopped = True
        return any(ends for ends, _ in votes)

    def _play_round(self, sampler: Sampler, last_seconds: list[float]) -> RankRound:
        started = time.perf_counter()
        limits = [replica.begin_round(last_seconds) for replica in self._replicas.values()]
        deadline = started + max(SHORTEST_ROUND, min([LONGEST_ROUND, *limits]))
        own = Rollout()
        while True:
            self._call(self._play_tick, sampler, own)
            if self._is_round_over(own) or time.perf_counter() >= deadline:
                break
        seconds = time.perf_counter() - started
        return RankRound(own, {name: replica.report() for name, replica in self._replicas.items()}, seconds)

    def _play_tick(self, sampler: Sampler, own: Rollout) -> None:
        rollout = sampler.collect(self._learner.policies(), self.task)
        sampler.start_step()
        for block in rollout.blocks:
            if replica := self._replicas.get(block.behavior):
                episodes = replica.record(block, self.task)
                for hook in self._watchers:
                    hook.on_steps(replica.behavior, block, episodes)
        own.extend(attrs.evolve(rollout, blocks=[]))

    def _is_round_over(self, own: Rollout) -> bool:
        if self._wants_to_end or self._stop.is_set() or not own.new_behaviors.keys() <= self._replicas.keys():
            return True
        return any(replica.has_played_enough() for replica in self._replicas.values())

    def _synchronize(self, rounds: list[RankRound]) -> None:
        rollout = joined_rollout(rounds)
        if new := self._learner.admit(rollout):
            self._admit(new)
        self._learner.note_stats(rollout)
        for name in rounds[0].reports:
            replica = self._replicas[name]
            reports = [each.reports[name] for each in rounds]
            episodes = replica.merge(reports)
            rollout.blocks.append(block := summary_block(name, reports))
            for hook in (each for each in self._hooks if each not in self._watchers):
                self._call(hook.on_steps, replica.behavior, block, episodes)
            self._update_task()
            replica.update()
            replica.pool_replay()
            for hook in self._hooks:
                self._call(hook.after_learning, replica.behavior)
        for hook in self._hooks:
            self._call(hook.after_rollout, rollout)
        self._update_task()

    def _admit(self, behaviors: list[Behavior]) -> None:
        starts = self._ranks.gather([(each.steps, each.trainer.updates, _checksum(each)) for each in behaviors])
        if differing := [rank for rank, each in enumerate(starts) if each != starts[0]]:
            raise UserError(
                f"Rank {differing[0]} has other weights or step counts than rank 0. They need the same torch, and "
                "to resume or start from a checkpoint, every rank must see the same results folder."
            )
        self._replicas |= {each.name: Replica(each, self._ranks) for each in behaviors}
        if self._ranks.index:  # loading a checkpoint gave all ranks the same random state
            torch.manual_seed(zlib.crc32(behaviors[0].name.encode(), self._seed))
        for hook in self._hooks:
            self._call(hook.on_new_behaviors, behaviors)

    def _call(self, function: Callable[..., None], *arguments: Any) -> None:
        """Call `function`, and defer a `Stopped`. This rank must finish its collective calls, or the others hang."""
        try:
            function(*arguments)
        except Stopped:
            self._wants_to_end = True


def _checksum(behavior: Behavior) -> int:
    weights = torch.nn.utils.parameters_to_vector(behavior.trainer.policy.parameters())
    return zlib.crc32(weights.numpy(force=True).tobytes())
