"""MA-POCA (Cohen et al., 2022): PPO for groups, with a critic that estimates each member's contribution."""

from typing import Any

import numpy as np

from rltrain import Batch, GroupBuffer, GroupCritic, Loss, Stats
from rltrain.algorithms.hyperparameters import POCASettings
from rltrain.algorithms.ppo import PPO


class POCA(PPO):
    """PPO whose advantage is the return minus a counterfactual baseline."""

    Settings = POCASettings
    compilable = True
    Buffer = GroupBuffer

    def make_critic(self) -> GroupCritic:
        return GroupCritic(self.policy, len(self.signals))

    def build(self) -> None:
        super().build()
        self.buffer.add_column("baseline", (len(self.signals),))

    def estimate_targets(self, rows: np.ndarray) -> Stats:
        self.critic.largest_group.clamp_(min=1 + self.buffer["mates"].shape[1])
        stats: dict[str, Any] = super().estimate_targets(rows)
        baselines = self.buffer["baseline"][rows].mean(axis=0)
        return stats | dict(zip(self.signals.tags("Policy/{} Baseline Estimate"), baselines, strict=True))

    def values_and_baselines(self) -> tuple[np.ndarray, np.ndarray]:
        values, baselines = self.run_critic().swapaxes(0, 1)
        self.buffer["baseline"][: self.buffer.size] = baselines
        return values, baselines

    def loss(self, batch: Batch) -> Loss:
        actor_loss, stats = self.actor_loss(batch)
        value, baseline = self.critic(batch).unbind(dim=1)
        value_loss = batch.mean((value - batch.returns).square())
        clipped = batch["baseline"] + (baseline - batch["baseline"]).clamp(-self.epsilon, self.epsilon)
        baseline_loss = batch.mean((baseline - batch.returns).square().maximum((clipped - batch.returns).square()))
        stats |= {"Losses/Value Loss": value_loss, "Losses/Baseline Loss": baseline_loss}
        return actor_loss + 0.5 * value_loss + 0.25 * baseline_loss, stats
