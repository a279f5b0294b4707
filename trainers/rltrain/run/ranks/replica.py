"""Keeps one behavior's trainer equal on all ranks."""

from __future__ import annotations

import contextlib
import logging
import math
from collections.abc import Iterator, Sequence
from typing import Any

from rltrain.algorithms.base.off_policy import OffPolicyTrainer
from rltrain.algorithms.base.on_policy import OnPolicyTrainer
from rltrain.experience.buffer import AgentBuffer, Share
from rltrain.experience.replay import ReplayBuffer
from rltrain.networks.normalizer import RunningMoments
from rltrain.optim.sharing import Averager
from rltrain.play.episodes import FinishedEpisodes
from rltrain.play.messages import Block, Task
from rltrain.run.behavior import Behavior
from rltrain.run.hook import Every
from rltrain.run.pacing import backlog_of
from rltrain.run.ranks.learned_state import (
    averaged_optimizers,
    learned_state,
    load_learned_state,
    names_of_torch_optimizers,
)
from rltrain.run.ranks.reports import Moments, Report, joined_episodes
from rltrain.workers.process_group import Ranks

log = logging.getLogger(__name__)

OFF_POLICY_ROUND = 64  # off-policy ranks synchronize after this many steps in all, or `steps_per_update` if more
SIMILAR_SPEED = 0.75  # ranks collect equally many steps if the slowest has this fraction of the top speed


class Replica:
    """This rank's copy of one behavior. Create it before the behavior takes its first action."""

    def __init__(self, behavior: Behavior, ranks: Ranks) -> None:
        self.behavior = behavior
        self._trainer = trainer = behavior.trainer
        self._ranks = ranks
        self._averager = Averager(ranks)
        for optimizer in averaged_optimizers(trainer):
            self._averager.enroll(optimizer)
        if ranks.index == 0 and (foreign := names_of_torch_optimizers(trainer)):
            log.warning(
                "'%s' has %s from torch.optim, whose gradients the ranks cannot average. Each update then learns "
                "from one rank's part of the steps. Use rltrain.Adam, or train without torchrun.",
                *(behavior.name, foreign),
            )
        if isinstance(trainer.buffer, AgentBuffer):
            trainer.buffer.shrink_to_share(ranks.index, ranks.count)
        generator: Any = trainer.rng.bit_generator
        generator.state = generator.jumped(ranks.index).state  # in place, as the reward signals hold it too
        self._checkpoints = Every(behavior.config.steps_between_checkpoints, behavior)
        self._reports: Sequence[Report] = ()  # from the last synchronization

    def begin_round(self, seconds: Sequence[float]) -> float:
        """Set this rank's quota of steps, and return the round's time limit.

        `seconds` has the duration of each rank's last round.

        Ranks of similar speed collect equal shares of the missing steps, so that they have equal work in the update.
        Otherwise shares are proportional to speed, and the round has a time limit, so that no rank waits for a slow
        one. The quotas always add up to the missing steps.
        """
        self._report = Report()
        self._first_step = self._trainer.steps
        self._first_moments = [Moments.of(each) for each in self._running_moments()]
        self._missing = missing = self._missing_steps()
        speeds = [each.rows / spent for each, spent in zip(self._reports, seconds, strict=False)] or [0]
        if min(speeds) >= SIMILAR_SPEED * max(speeds):
            self._quota = missing / self._ranks.count
            return math.inf
        expected_seconds = missing / sum(speeds)
        own_speed = speeds[self._ranks.index]
        self._quota = own_speed * expected_seconds if own_speed else 1  # a rank without agents waits for its first step
        return expected_seconds

    def record(self, block: Block, task: Task) -> FinishedEpisodes | None:
        """Record a block, and return the finished episodes that belong to the current task."""
        episodes = self.behavior.record(block)
        is_current = block.task_version == task.version
        self._report.add(block, episodes, is_current)
        return episodes if is_current else None

    def has_played_enough(self) -> bool:
        return not self._trainer.needs_env or self._trainer.steps - self._first_step >= self._quota

    def report(self) -> Report:
        trainer = self._trainer
        buffer = trainer.buffer
        report = self._report
        report.compact()
        report.steps = trainer.steps - self._first_step
        report.moments = [Moments.of(each) for each in self._running_moments()]
        gates = trainer.policy.body.normalizer.gates.items()
        report.gates = {key: {name: each.cpu().clone() for name, each in gate.named_buffers()} for key, gate in gates}
        if isinstance(trainer, OnPolicyTrainer):
            report.sequences = len(
                buffer.sequences(buffer.finished_rows(), trainer.config.network_settings.sequence_length)[0]
            )
            report.finished_steps = buffer.finished_steps
            report.finished_episodes = buffer.finished_episodes
        else:
            report.sequences = buffer.starts if isinstance(buffer, ReplayBuffer) else 1
        return report

    def merge(self, reports: Sequence[Report]) -> FinishedEpisodes | None:
        """Add the step counts, input statistics and episodes of all ranks. Returns the current task's episodes."""
        trainer = self._trainer
        self._reports = reports
        trainer.advance(sum(each.steps for each in reports) - self._report.steps)
        for sensor, (running, first) in enumerate(zip(self._running_moments(), self._first_moments, strict=True)):
            if branches := [each.moments[sensor] for each in reports if each.moments[sensor].samples > first.samples]:
                first.merged(branches).write_to(running)
        for key, gate in trainer.policy.body.normalizer.gates.items():
            gate.merge([each.gates[key] for each in reports])
        self._averager.share = Share(self._ranks.index, tuple(each.sequences for each in reports))
        if isinstance(trainer.buffer, AgentBuffer):
            trainer.buffer.share = self._averager.share
        episodes = joined_episodes([each.episodes for each in reports])
        self.behavior.count(joined_episodes([each.outdated_episodes for each in reports]), is_current=False)
        self.behavior.count(episodes, is_current=True)
        return episodes

    def update(self) -> None:
        """Take the updates that are due. A rank without data applies the other ranks' gradients."""
        behavior = self.behavior
        if behavior.is_finished:
            return
        with self._counting_all_ranks(), self._averager.opened():
            if has_updated := bool(self._report.sequences and self._trainer.is_ready()):
                behavior.update()
            while not (self._trainer.needs_env or behavior.is_finished) and self._is_short_of_steps():
                behavior.update()
        self._copy_state_from_leader(has_updated)
        if behavior.handover:
            with self._averager.opened():
                for tag, value in behavior.handover.teach().items():
                    behavior.tally.add(tag, [float(value)])

    def pool_replay(self, is_last: bool = False) -> None:
        """Send all ranks' replay buffers to rank 0 if it is about to save them. Otherwise, free the copies there."""
        buffer = self._trainer.buffer
        if isinstance(buffer, ReplayBuffer) and getattr(self._trainer.settings, "save_replay_buffer", False):
            buffer.other_shares = []
            if self._checkpoints.is_due() or is_last:
                buffer.other_shares = self._ranks.gather_on_first(buffer.contents() if self._ranks.index else None)[1:]

    def _running_moments(self) -> list[RunningMoments]:
        return [each for each in self._trainer.policy.body.normalizer.modules() if isinstance(each, RunningMoments)]

    def _is_short_of_steps(self) -> bool:
        """Whether a trainer without an env, such as `bc`, needs more updates before the ranks synchronize again."""
        return self._trainer.steps - self._first_step < self._missing

    def _missing_steps(self) -> float:
        """Return how many steps all ranks together need until the next update, summary, checkpoint or swap."""
        trainer = self._trainer
        config = trainer.config
        if self.behavior.is_finished:
            return math.inf
        until_update: float = backlog_of(trainer)
        if isinstance(trainer, OnPolicyTrainer):
            held = sum(each.finished_steps for each in self._reports)
            until_update = trainer.steps_for_update - held
        elif isinstance(trainer, OffPolicyTrainer):
            until_update = max(OFF_POLICY_ROUND, trainer.settings.steps_per_update)
        intervals = [config.summary_freq, config.steps_between_checkpoints, config.planned_steps]
        limits = [until_update, *(each - trainer.steps % each for each in intervals if each)]
        if play := config.self_play:
            limits += [play.save_steps, play.swap_steps, play.team_change]
        return max(1, min(limits))

    @contextlib.contextmanager
    def _counting_all_ranks(self) -> Iterator[None]:
        """Make an on-policy trainer's `is_ready` count the steps in the buffers of all ranks."""
        if not isinstance(self._trainer, OnPolicyTrainer):
            yield
            return
        buffer = self._trainer.buffer
        buffer.finished_steps = sum(each.finished_steps for each in self._reports)
        buffer.finished_episodes = sum(each.finished_episodes for each in self._reports)
        yield
        # Restore this rank's own counts. They are 0 if the update cleared the buffer.
        buffer.finished_steps = min(buffer.finished_steps, self._report.finished_steps)
        buffer.finished_episodes = min(buffer.finished_episodes, self._report.finished_episodes)

    def _copy_state_from_leader(self, has_updated: bool) -> None:
        """Copy the state that gradients do not cover, such as running statistics, from one rank to all others.

        The leader is the rank that took the most gradient steps. Among equals, it is the one with the most data.
        """
        efforts = self._ranks.gather((has_updated, self._averager.own_steps, self._report.sequences))
        leader = efforts.index(max(efforts))
        if not efforts[leader][0]:
            return
        for report in self._reports:
            report.finished_steps = 0
        leads = leader == self._ranks.index
        own = (learned_state(self._trainer), self.behavior.latest_stats) if leads else None
        state, stats = self._ranks.broadcast(own, leader)
        if not leads:
            load_learned_state(self._trainer, state)
        if not has_updated:
            self.behavior.note_update(stats)
