"""The `Sampler` interface, which runs policies in environments to collect experience, and the in-process samplers."""

from __future__ import annotations

import time
from collections import defaultdict
from collections.abc import Mapping

import numpy as np

from rltrain.config.parameters import Distribution
from rltrain.envs.base import Tick
from rltrain.envs.pool import EnvPool
from rltrain.errors import RltrainError, UserError
from rltrain.networks.policy import Policy
from rltrain.play.actor import Actor
from rltrain.play.messages import ActingPolicy, Block, FixedPolicies, MakeFixed, NewBehavior, Policies, Rollout, Task
from rltrain.specs import Actions, BehaviorSpec, Decisions, Steps


class Sampler:
    """A source of experience. Call `collect` and `start_step`, then learn while the game computes its frame."""

    def collect(self, policies: Policies, task: Task) -> Rollout:
        """Wait for experience. A behavior without a policy is reported as new, and waits until it has one."""
        raise NotImplementedError

    def start_step(self) -> None:
        """Send the actions chosen in the last `collect`. A background sampler ignores this call."""

    def is_stepping(self) -> bool:
        """Whether a game in another process is still computing the frame that `start_step` asked for."""
        return False

    def close(self) -> None:
        """Close the environments."""


class LocalSampler(Sampler):
    """Steps the envs once for each call, in this process. Background threads, workers and evaluations all use one."""

    def __init__(self, envs: EnvPool) -> None:
        self.envs = envs
        self.last_tick = Tick()  # the tick of the last `collect`, with the rows of all teams
        # For each behavior: the policy and `Actor` of the learning team (key False) and of its opponents (key True).
        self._actors: dict[str, dict[bool, tuple[Policy, Actor]]] = defaultdict(dict)
        self._teams: dict[str, set[int]] = defaultdict(set)  # by behavior, the teams seen so far in self-play
        self._parameters: Mapping[str, Distribution] = {}
        self._adapted: dict[str, object] = {}  # by behavior, the wrapper statistics that the envs last got
        self._resets: int | None = None
        self._frames = 0
        self._held: Tick | None = None  # a step that waits until each of its behaviors has a policy
        self._actions: dict[str, Actions[np.ndarray]] | None = None
        self._env_seconds = 0.0  # the time spent on the envs since the last `collect`
        self._fixed: FixedPolicies | None = None

    def hold_fixed(self, make_fixed: MakeFixed | None) -> None:
        """Let the `fixed_models` play their behaviors. Their steps are left out of the rollouts."""
        self._fixed = make_fixed() if make_fixed else None

    def wait_for_tick(self, task: Task) -> None:
        """Receive the next tick without acting, so that the next `collect` can act at once with newer weights."""
        started = time.perf_counter()
        self._held = self._held or self._receive(task)
        self._env_seconds += time.perf_counter() - started

    def collect(self, policies: Policies, task: Task) -> Rollout:
        started = time.perf_counter()
        self.envs.lockstep &= all(each.needs_lockstep for each in policies.values())
        self._adapt_envs(policies, task)
        tick = self._held or self._receive(task)
        fixed = self._fixed(self.envs.specs) if self._fixed else {}
        policies = {**policies, **fixed}
        new = {name: self._new_behavior(name, steps) for name, steps in tick.steps.items() if name not in policies}
        self._held = tick if new else None
        if new:
            return Rollout(new_behaviors=new)
        rollout = Rollout(stats=tick.stats, frame=self.envs.render() if task.frames != self._frames else None)
        self.last_tick = tick
        rollout.is_waiting = tick.is_waiting
        rollout.statistics = tick.statistics
        rollout.game_seconds = self.envs.game_seconds
        self._frames = task.frames

        received = time.perf_counter()
        self._actions = {}
        for name in tick.steps | tick.dropped | tick.skipped:
            if name in policies:
                acting = policies[name]
                dropped = tick.dropped.get(name)
                block = Block(
                    name, tick.steps.get(name), None, dropped, tick.skipped.get(name), acting.updates, task.version
                )
                block.ticks = self.envs.share_in_tick
                if actions := self._act(block, acting, Task() if name in fixed else task):
                    self._actions[name] = actions
                if name not in fixed:
                    rollout.blocks.append(block)
        rollout.acting_seconds = time.perf_counter() - received
        rollout.env_seconds = received - started + self._env_seconds
        return rollout

    def start_step(self) -> None:
        started = time.perf_counter()
        if self._actions is not None:
            self.envs.send(self._actions)
        self._actions = None
        self._env_seconds = time.perf_counter() - started

    def is_stepping(self) -> bool:
        return self._held is None and self.envs.is_stepping()

    def close(self) -> None:
        self.envs.close()

    def _adapt_envs(self, policies: Policies, task: Task) -> None:
        """Give Python envs the action bounds and wrapper statistics of each policy, whenever the policy changes."""
        for name, acting in policies.items():
            if not (trained := acting.policy.spec.spaces):
                continue
            state = acting.learning or (trained.action, trained.statistics)
            if self._adapted.get(name) != state:
                self._adapted[name] = state
                if self.envs.adapt_to_policy(trained, acting.learning):
                    self._restart_episodes(task)

    def _restart_episodes(self, task: Task) -> None:
        """Reset the envs after their wrapper statistics have changed, and drop the agents of any unused step."""
        stale = self._held or Tick()
        self._resets = None
        self._held = tick = self._receive(task)
        for name, slots in [*stale.dropped.items(), *((name, steps.agent) for name, steps in stale.steps.items())]:
            tick.dropped[name] = np.union1d(slots, tick.dropped.get(name, slots))

    def _receive(self, task: Task) -> Tick:
        if task.parameters != self._parameters:
            self._parameters = task.parameters
            self.envs.set_parameters(task.parameters)
        if task.resets == self._resets:
            return self.envs.receive()
        self._resets = task.resets
        return self.envs.reset()

    def _new_behavior(self, name: str, steps: Steps) -> NewBehavior:
        teams = tuple(np.unique(steps.team).tolist())
        agents, first = np.unique(steps.agent, return_index=True)
        groups, members = np.unique(steps.group[first], return_counts=True)
        return NewBehavior(self.envs.specs[name], teams, len(agents), int(members[groups > 0].max(initial=1)))

    def _act(self, block: Block, acting: ActingPolicy, task: Task) -> Actions[np.ndarray] | None:
        """Fill in the block's decisions, and return the actions of all its agents."""
        name = block.behavior
        steps = block.steps
        if block.dropped is not None:
            for _, actor in self._actors[name].values():
                actor.forget(block.dropped)
        if steps is None:
            return None
        if name not in task.opponents:
            block.decisions = self._decide(name, acting, steps)
            return block.decisions and block.decisions.env_action

        is_ours = steps.team == task.learning_team
        ours, others = steps[is_ours], steps[~is_ours]
        block.steps = ours if len(ours) else None
        block.decisions = self._decide(name, acting, ours)
        theirs = self._decide(name, acting, others, task.opponents[name])
        self._teams[name].update(steps.team.tolist())
        if acting.learns_from_opponents and len(others) and task.learning_team in self._teams[name]:
            block.opponents = Block(name, others, theirs)
        decides_for_us = is_ours[steps.endings :]
        block.opponent_teams = steps.team[steps.endings :][~decides_for_us]
        actions = acting.policy.spec.actions.idle(steps.mask[steps.endings :])
        for rows, decisions in ((decides_for_us, block.decisions), (~decides_for_us, theirs)):
            if decisions:
                actions.continuous[rows], actions.discrete[rows] = decisions.env_action
        return actions

    def _decide(
        self, name: str, acting: ActingPolicy, steps: Steps, opponent: ActingPolicy | None = None
    ) -> Decisions | None:
        """Choose the actions of the behavior's own policy or, if one is given, of its opponent."""
        own = opponent or acting
        policy, actor = self._actors[name].get(own is opponent, (None, None))
        if actor is None or policy is not own.policy:
            require_fit(name, own.policy.spec, self.envs.specs[name])
            actor = Actor(own.policy, acting.compiled)
            self._actors[name][own is opponent] = own.policy, actor
        decisions = actor.act(own.policy, own.hide(steps) if own.hide else steps, own.deterministic, own.learning)
        if decisions is None:
            return None
        # NaN does not show in a discrete action, so check its log-probability instead.
        checked = decisions.action.continuous if decisions.action.continuous.size else decisions.log_prob
        if checked is not None and not np.isfinite(checked).all():
            raise RltrainError(
                f"The policy of '{name}' gives NaN or inf, so its actions were not sent. Resume with a lower "
                "learning_rate, and look for huge rewards or observations."
            )
        return decisions


class OfflineSampler(Sampler):
    """A sampler for trainers that learn only from demos. It starts no environment, and its blocks are empty."""

    def __init__(self, specs: Mapping[str, BehaviorSpec]) -> None:
        self._specs = specs

    def collect(self, policies: Policies, task: Task) -> Rollout:
        new = {name: NewBehavior(spec) for name, spec in self._specs.items() if name not in policies}
        return Rollout([Block(name) for name in self._specs], new_behaviors=new)


def require_fit(name: str, model: BehaviorSpec, env: BehaviorSpec) -> None:
    if not model.fits(env):
        table = model.beside(env, ("model", "environment"))
        raise UserError(f"The model of '{name}' does not fit this environment. Use the one it was trained in.\n{table}")


FIRST_EVALUATION = 1 << 40  # evaluations use task versions from this number up


class Interrupted(RltrainError):
    """An evaluation has to stop, because training needs the environments back."""


def evaluation_task(training: Task, number: int) -> Task:
    """Return a task with training's parameters and no opponents. Switching to it, or back, resets the envs."""
    return Task(training.parameters, version=FIRST_EVALUATION + number, resets=-2 - number, frames=training.frames)


class SharedSampler(Sampler):
    """Lets evaluations borrow training's sampler, and keeps their steps apart from training's."""

    def __init__(self, sampler: Sampler) -> None:
        self.is_broken = False  # true after an error, when the environments are closed or hung
        self.is_waiting = False  # the Editor is stopped or paused
        self._sampler = sampler
        self._evaluation: Task | None = None  # the evaluation's task, while the environments play it
        self._version = 0  # the version of training's task
        self._kept = Rollout()  # training's blocks that arrived during an evaluation

    def collect(self, policies: Policies, task: Task) -> Rollout:
        is_evaluation = task.version >= FIRST_EVALUATION
        if is_evaluation or not self.is_waiting:  # a stopped or paused Editor cannot switch tasks yet
            self._evaluation = task if is_evaluation else None
        if not is_evaluation:
            self._version = task.version
        self.is_broken = True
        rollout = self._sampler.collect(policies, self._evaluation or task)
        self.is_broken = False
        self.is_waiting = rollout.is_waiting or (self.is_waiting and not rollout.blocks)

        for block in rollout.blocks:
            if block.task_version < FIRST_EVALUATION:
                self._kept.blocks.append(block)
            elif block.dropped is not None:  # the episodes that the evaluation's reset has cut short
                self._kept.blocks.append(Block(block.behavior, dropped=block.dropped, task_version=self._version))
        self._kept.new_behaviors |= rollout.new_behaviors
        if not is_evaluation:
            rollout.blocks, rollout.new_behaviors = self._kept.blocks, self._kept.new_behaviors
            self._kept = Rollout()
        elif rollout.is_waiting or rollout.new_behaviors:
            self.start_step()
            raise Interrupted("The Editor has stopped or paused." if rollout.is_waiting else "A new behavior appeared.")
        else:
            rollout.blocks = [block for block in rollout.blocks if block.task_version == task.version]
        return rollout

    def start_step(self) -> None:
        self.is_broken = True
        self._sampler.start_step()
        self.is_broken = False

    def is_stepping(self) -> bool:
        return self._sampler.is_stepping()
