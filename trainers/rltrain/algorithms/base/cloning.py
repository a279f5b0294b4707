"""Behavioral cloning: the one implementation behind `trainer_type: bc` and `behavioral_cloning:`."""

from __future__ import annotations

import itertools
from collections.abc import Mapping
from typing import Any

import numpy as np
from torch import Tensor

from rltrain.config.settings import BehavioralCloningSettings, BehaviorConfig
from rltrain.demos.demonstrations import Demonstrations
from rltrain.experience.batch import Batch
from rltrain.networks.policy import Policy
from rltrain.optim.optimizer import Adam, Loss, Stats


def cloning_loss(policy: Policy, batch: Batch) -> Loss:
    """Returns the behavioral cloning loss of `policy` on a batch of demonstrations.

    It is the squared error of a sampled continuous action, plus the mean cross-entropy of the discrete branches.
    """
    actions = policy(batch)
    shown = batch.env_action
    terms: list[Tensor] = []
    if actions.continuous:
        target = policy.to_model_scale(shown.continuous)
        terms.append(batch.mean((actions.sample().continuous - target).square()))
    for index, branch in enumerate(actions.branches):
        terms.append(-batch.mean(branch.log_prob(shown.discrete[:, index : index + 1])) / len(actions.branches))
    total = sum(terms[1:], terms[0])
    return total, {"Losses/Pretraining Loss": total}


class Cloner:
    """Implements `behavioral_cloning:`, by running some epochs of cloning after each update of the trainer."""

    def __init__(
        self, policy: Policy, config: BehaviorConfig, demonstrations: Demonstrations, rng: np.random.Generator
    ) -> None:
        assert config.behavioral_cloning
        self._settings: BehavioralCloningSettings = config.behavioral_cloning
        self._policy = policy
        self._demonstrations = demonstrations
        self._rng = rng
        self._batch_size = self._settings.batch_size or config.hyperparameters.batch_size
        self._first_rate = config.hyperparameters.learning_rate * self._settings.strength
        self.optimizer = Adam(policy.parameters(), self._first_rate)

    @staticmethod
    def beside(
        policy: Policy,
        config: BehaviorConfig,
        demonstrations: Mapping[str, Demonstrations],
        rng: np.random.Generator,
    ) -> Cloner | None:
        block = config.behavioral_cloning
        return Cloner(policy, config, demonstrations[block.demo_path], rng) if block else None

    def update(self, step: int) -> list[Stats]:
        settings = self._settings
        shown = self._demonstrations
        remaining = 1 - step / settings.steps if settings.steps else 1
        self.optimizer.learning_rate = self._first_rate * remaining
        if self.optimizer.learning_rate <= 0:
            return [{"Losses/Pretraining Loss": 0.0}]
        most = max(1, settings.samples_per_update // self._batch_size) if settings.samples_per_update else None
        length = self._policy.settings.sequence_length
        stats = []
        for _ in range(settings.num_epoch or 3):
            batches = shown.minibatches(shown.transitions, self._batch_size, length, self._rng)
            stats += [self.optimizer.minimize(self._loss, batch) for batch in itertools.islice(batches, most)]
        return stats

    def _loss(self, batch: Batch) -> Loss:
        return cloning_loss(self._policy, batch)

    def state_dict(self) -> dict[str, Any]:
        return self.optimizer.state_dict()

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.optimizer.load_state_dict(state)
