"""Behavioral cloning on its own: supervised learning from demonstrations, with no environment."""

import copy
from collections.abc import Iterator

import numpy as np
import torch

from rltrain import (
    Batch,
    Loss,
    Trainer,
    cloning_loss,
)
from rltrain.algorithms.hyperparameters import BCSettings

HELD_OUT_RUN = 50  # validation steps are set aside in stretches of this length, as neighboring steps look alike


class BC(Trainer):
    """Trains the policy on demonstrations. `steps` counts the demonstrated steps in all batches so far."""

    Settings = BCSettings
    compilable = True
    needs_env = False

    def build(self) -> None:
        self._shown = self.demonstrations[self.settings.demo_path]
        rows = self._shown.transitions
        runs = np.array_split(rows, max(min(10, len(rows)), len(rows) // HELD_OUT_RUN))
        order = np.random.default_rng(0).permutation(len(runs))  # the same split for every seed and resume
        count = min(round(self.settings.held_out * len(runs)), len(runs) - 1)
        self._held_out = np.sort(np.concatenate([rows[:0], *(runs[index] for index in order[:count])]))
        self._training = np.setdiff1d(rows, self._held_out)
        self._batches: Iterator[Batch] = iter(())
        self.policy.body.normalizer.update(Batch(self._shown, self._training).observations)

    def loss(self, batch: Batch) -> Loss:
        return cloning_loss(self.policy, batch)

    def is_ready(self) -> bool:
        return True

    def update(self) -> dict[str, float]:
        if (batch := next(self._batches, None)) is None:
            self._batches = self._shown.minibatches(
                self._training, self.settings.batch_size, self.config.network_settings.sequence_length, self.rng
            )
            batch = next(self._batches)
        self.optimizer.learning_rate = self.scheduled_learning_rate(self.settings.learning_rate)
        stats = {tag: float(value) for tag, value in self.learn(batch).items()}
        self.updates += 1
        self.advance(len(batch))
        return stats

    @torch.no_grad()
    def assess(self) -> dict[str, float]:
        """Returns the error or accuracy on the held-out steps, for the policy and for the best constant action."""
        if not len(self._held_out):
            return {}
        rows, real = self._shown.sequences(self._held_out, self.config.network_settings.sequence_length)
        chunks = np.array_split(np.arange(len(rows)), -(-rows.size // 1024))
        policy = copy.deepcopy(self.policy).eval()  # the policy is scored in evaluation mode, as when it acts
        modes = [policy(self._shown.batch(rows[chunk])).mode() for chunk in chunks if len(chunk)]
        keep = slice(None) if real is None else real.ravel()
        rows = rows.ravel()[keep]
        shown = self._shown
        scores = {}
        if self.spec.actions.continuous:
            chosen = self.policy.to_env_scale(torch.cat([mode.continuous for mode in modes])).cpu().numpy()[keep]
            actual = shown["env_continuous"][rows]
            constant = shown["env_continuous"][self._training].mean(axis=0)
            scores["Held-out/Squared Error"] = np.square(chosen - actual).mean()
            scores["Held-out/Constant Squared Error"] = np.square(constant - actual).mean()
        if self.spec.actions.branches:
            chosen = torch.cat([mode.discrete for mode in modes]).cpu().numpy()[keep]
            actual = shown["discrete"][rows]
            commonest = [np.bincount(branch).argmax() for branch in shown["discrete"][self._training].T]
            scores["Held-out/Accuracy"] = (chosen == actual).mean()
            scores["Held-out/Constant Accuracy"] = (commonest == actual).mean()
        return {tag: float(score) for tag, score in scores.items()}
