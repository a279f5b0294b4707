"""Evaluations and GIFs during training, on environments of their own.

They leave the buffer, the normalizer, the step count and the random state as they were.
"""

from __future__ import annotations

import contextlib
import logging
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import attrs

from rltrain import registry
from rltrain.envs.opening import EnvSource, split_prefix
from rltrain.errors import RltrainError, UserError
from rltrain.networks.policy import Policy
from rltrain.run import evaluation, recording
from rltrain.run.collector import Collector, Orders, Report
from rltrain.run.display import say
from rltrain.run.evaluation import Score
from rltrain.run.files import write_for_user
from rltrain.run.orchestrator import Orchestrator
from rltrain.run.stats import EVALUATION_REWARD, Summary
from rltrain.run.trained import collector_for, seeded
from rltrain.specs import BehaviorSpec

log = logging.getLogger(__name__)


class Examiner:
    """A watcher. Its environments start on first use, and stay until the run ends."""

    def __init__(self, run: Orchestrator, factory: EnvSource, side_channels: Callable[[int], Sequence[Any]]) -> None:
        self._run, self._factory, self._side_channels = run, factory, side_channels
        self._settings = run.config.evaluation
        self._stages: dict[bool, tuple[Collector, contextlib.ExitStack]] = {}  # by whether it renders
        self._resets = 0
        self._periods: dict[tuple[str, str], int] = {}
        if self._settings.every_steps or self._settings.gif_every_steps:
            self._require_own_envs()

    def __call__(self, run: Orchestrator, report: Report) -> None:
        try:
            if due := self._due("score", self._settings.every_steps):
                self.evaluate(due)
            for name in self._due("gif", self._settings.gif_every_steps):
                say(f"Recorded {self.record(name)}.")
        except RltrainError as error:
            log.warning("%s\nTraining goes on without that evaluation or GIF.", error)

    def evaluate(self, names: Sequence[str]) -> dict[str, Score]:
        run = self._run
        with self._playing(render=False) as (collector, orders):
            scores = evaluation.evaluate(collector, orders, self._settings.episodes, self._untrained)
        scores = {name: score for name, score in scores.items() if name in names}
        for name, score in scores.items():
            behavior = run.behaviors[name]
            scalars = {EVALUATION_REWARD: score.mean, "Evaluation/Interval 95": score.ci95}
            run.records.write(name, Summary(behavior.steps, scalars))
            say(f"{name}: step {behavior.steps:,}, evaluation {score}")
            if self._settings.every_steps:
                behavior.scores.track(score.mean, behavior.steps)
                run.records.judge(behavior, score.mean)
        return scores

    def record(self, name: str) -> Path:
        with self._playing(render=True) as (collector, orders):
            data = recording.record_gif(collector, orders, name, 1, self._untrained)
        folder = self._run.records.folder.of(name)
        path = folder / f"{folder.name}-{self._run.behaviors[name].steps}.gif"
        write_for_user(path, data)
        return path

    def close(self) -> None:
        while self._stages:
            self._stages.popitem()[1][1].close()

    def _due(self, job: str, interval: int | None) -> list[str]:
        due = []
        for name, behavior in self._run.behaviors.items() if interval else ():
            assert interval
            if behavior.steps // interval > self._periods.setdefault((job, name), behavior.first_step // interval):
                self._periods[job, name] = behavior.steps // interval
                due.append(name)
        return due

    @contextlib.contextmanager
    def _playing(self, render: bool) -> Iterator[tuple[Collector, Orders]]:
        self._require_own_envs()
        run, config = self._run, self._run.config
        if render not in self._stages:
            is_unity = split_prefix(config.env_settings.env_path)[0] == "unity"
            count = 1 if render or is_unity else config.env_settings.num_envs
            config = attrs.evolve(
                config, env_settings=attrs.evolve(config.env_settings, num_envs=count, base_port=None)
            )
            stack = contextlib.ExitStack()
            opened = collector_for(config, self._factory, run.stop, render, side_channels=self._side_channels)
            self._stages[render] = stack.enter_context(opened), stack
        policies = {name: behavior.trainer.policy for name, behavior in run.behaviors.items()}
        orders = evaluation.orders_for(policies, self._settings.deterministic)
        self._resets += 1
        orders.parameters, orders.resets = run.orders.parameters, self._resets
        try:
            with seeded(config.env_settings.seed + self._resets):
                yield self._stages[render][0], orders
        except RltrainError:
            self._stages.pop(render)[1].close()
            raise

    def _untrained(self, name: str, spec: BehaviorSpec) -> Policy:
        """For a behavior that shows up here before it has in training."""
        self._run.roster.check_names([name], list(self._run.behaviors))
        config = self._run.roster.config_of(name)
        return registry.load("trainers", config.trainer_type).make_policy(spec, config)

    def _require_own_envs(self) -> None:
        settings = self._run.config.env_settings
        if not settings.env_path or settings.attach:
            raise UserError(
                "Evaluations and GIFs start environments of their own, so they need --env, and no --attach."
            )
