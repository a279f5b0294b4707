"""Double DQN (van Hasselt et al., 2016), with the settings of Unity's own example plugin."""

import attrs
import torch
from torch import Tensor
from torch.nn import functional

import rltrain
from rltrain import Actions, Batch, BehaviorConfig, BehaviorSpec, Deterministic, Loss, between


@attrs.frozen
class DQNSettings(rltrain.OffPolicySettings):
    """The hyperparameters of `trainer_type: dqn`."""

    exploration_schedule: rltrain.Schedule = "linear"
    exploration_initial_eps: float = between(0, 1, 0.1)
    exploration_final_eps: float = between(0, 1, 0.05)
    exploration_fraction: float = between(0.001, 1, 0.1)  # of max_steps, over which epsilon falls


class QPolicy(rltrain.Policy):
    """The Q network is the policy. Each branch has its own outputs."""

    compilable = True

    def __init__(self, spec: BehaviorSpec, config: BehaviorConfig) -> None:
        super().__init__(spec, config.network_settings)
        self._settings = config.hyperparameters
        self._shape = (len(config.reward_signals), sum(spec.actions.branches))
        self.head = rltrain.linear(self.body.size, self._shape[0] * self._shape[1], gain=0.1)

    def q_values(self, features: Tensor) -> Tensor:
        """[n, signals, choices]"""
        return self.head(features).reshape(-1, *self._shape)

    def distribution(self, features: Tensor, mask: Tensor) -> Deterministic:
        scores = self.q_values(features).mean(dim=1)
        return Deterministic(branches=rltrain.masked_branches(scores, mask, self.spec.actions))

    def explore(self, action: Actions[Tensor], mask: Tensor, state: Tensor) -> Actions[Tensor]:
        settings = self._settings
        fallen = (self.progress / settings.exploration_fraction).clamp(max=1) * (
            settings.exploration_schedule == "linear"
        )
        epsilon = (1 - fallen) * settings.exploration_initial_eps + fallen * settings.exploration_final_eps
        random = Deterministic(branches=rltrain.masked_branches(torch.rand_like(mask), mask, self.spec.actions)).mode()
        is_random = torch.rand(len(mask), 1, device=mask.device) < epsilon
        return action._replace(discrete=torch.where(is_random, random.discrete, action.discrete))


class DQN(rltrain.OffPolicyTrainer):
    """The policy picks the next action, and its target network values it."""

    Settings = DQNSettings
    compilable = True
    action_kinds = ("discrete",)

    @classmethod
    def make_policy(cls, spec: BehaviorSpec, config: BehaviorConfig) -> rltrain.Policy:
        return QPolicy(spec, config)

    def build(self) -> None:
        self.target = self.target_of(self.policy)

    def loss(self, batch: Batch) -> Loss:
        with torch.no_grad():
            best = self.policy(batch.bootstrap).mode()
            target = batch.rewards + batch.discount * self._q(self.target, batch.bootstrap, best)
        q = self._q(self.policy, batch, batch.action)
        loss = batch.mean(functional.smooth_l1_loss(q, target, reduction="none"))
        return loss, {"Losses/Value Loss": loss, "priority": (q - target).abs().mean(dim=1)}

    def _q(self, network: rltrain.Policy, batch: Batch, action: Actions[Tensor]) -> Tensor:
        """[n, signals] the mean over branches of the chosen outputs."""
        assert isinstance(network, QPolicy)
        chosen = rltrain.flat_actions(action, self.spec.actions)[:, None]
        return (network.q_values(network.body(batch)) * chosen).sum(dim=2) / len(self.spec.actions.branches)
