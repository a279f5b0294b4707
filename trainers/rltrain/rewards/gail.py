"""Adversarial imitation (Ho and Ermon, 2016): rewards steps that look like the demonstrations.

With `use_vail`, the discriminator has a variational information bottleneck (Peng et al., 2018).
"""

import torch
from torch import Tensor, nn
from torch.nn import functional

from rltrain import (
    Adam,
    Batch,
    Loss,
    RewardSignal,
    Stats,
    flat_actions,
    linear,
)
from rltrain.rewards.signal_settings import GAILSettings

PENALTY_WEIGHT = 10.0
BOTTLENECK = 128
TARGET_KL = 0.5
BETA_STEP = 5e-4
MAX_REWARD = 16.0  # about -log(1e-7), which is the largest GAIL reward in ML-Agents


class GAIL(RewardSignal):
    """A discriminator D, which learns to tell the demonstrator's steps from the policy's."""

    Settings = GAILSettings
    compilable = True
    beta: Tensor

    def build(self) -> None:
        settings = self.settings
        self.encoder = self.make_body(self.spec.actions.flat_size + 1 if settings.use_actions else 0)
        if settings.use_vail:
            self.to_code = linear(self.encoder.size, BOTTLENECK, gain=0.1)
            self.code_std = nn.Parameter(torch.ones(BOTTLENECK))
            self.register_buffer("beta", torch.tensor(0.0))
        self.head = linear(BOTTLENECK if settings.use_vail else self.encoder.size, 1, gain=0.2)
        self.optimizer = Adam(self.parameters(), settings.learning_rate)

    def reward(self, batch: Batch) -> Tensor:
        """Returns -log(1 - D). That is always positive, so it favors long episodes."""
        logit, _ = self._discriminate(self._inputs(batch), noisy=False)
        return functional.softplus(logit).clamp(max=MAX_REWARD)

    def update(self, batch: Batch) -> Stats:
        expert = self.demonstrations.sample(len(batch), self.rng)
        self.encoder.normalizer.update(expert.observations)
        stats = self.optimizer.minimize(self.loss, batch, expert)
        if self.settings.use_vail:
            self.beta.add_(BETA_STEP * (stats["Losses/GAIL KL Loss"].nan_to_num(0, 0) - TARGET_KL)).clamp_(min=0)
            stats["Policy/GAIL Beta"] = self.beta.clone()
        return stats

    def loss(self, batch: Batch, expert: Batch) -> Loss:
        ours = self._inputs(batch)
        theirs = self._inputs(expert)
        (our_logit, our_code) = self._discriminate(ours)
        (their_logit, their_code) = self._discriminate(theirs)
        confusion = batch.mean(functional.softplus(our_logit)) + functional.softplus(-their_logit).mean()
        penalty = PENALTY_WEIGHT * batch.mean(self._gradient_penalty(ours, theirs))
        total = confusion + penalty
        stats = {
            "Losses/GAIL Loss": confusion,
            "Policy/GAIL Policy Estimate": batch.mean(our_logit.sigmoid()),
            "Policy/GAIL Expert Estimate": their_logit.sigmoid().mean(),
            "Policy/GAIL Grad Mag Loss": penalty,
        }
        if self.settings.use_vail:
            variance = self.code_std.square()
            kl = batch.mean(
                (0.5 * (our_code.square() + their_code.square()) + variance - variance.log() - 1).sum(dim=1)
            )
            total = total + self.beta * (kl - TARGET_KL)
            stats["Losses/GAIL KL Loss"] = kl
        return total, stats

    def _inputs(self, batch: Batch) -> list[Tensor]:
        """Returns the observations as floats and, with `use_actions`, the action and whether it ended the episode."""
        inputs = [each / 255 if each.dtype == torch.uint8 else each for each in batch.observations]
        if self.settings.use_actions:
            ended = (batch["status"] != 0).float()[:, None]
            inputs.append(torch.cat([flat_actions(batch.env_action, self.spec.actions), ended], dim=1))
        return inputs

    def _discriminate(self, inputs: list[Tensor], noisy: bool = True) -> tuple[Tensor, Tensor]:
        """Returns the [n] logits that the steps are demonstrations, and the features before the last layer."""
        sensors = len(self.spec.observations)
        code = self.encoder.encode(inputs[:sensors], *inputs[sensors:])
        if not self.settings.use_vail:
            return self.head(code)[:, 0], code
        code = self.to_code(code)
        return self.head(code + torch.randn_like(code) * self.code_std if noisy else code)[:, 0], code

    def _gradient_penalty(self, ours: list[Tensor], theirs: list[Tensor]) -> Tensor:
        """Returns [n] squared distances of D's gradient norm from 1, at random points between the two batches."""
        mixed = [torch.lerp(a, b, torch.rand_like(a)).requires_grad_() for a, b in zip(ours, theirs, strict=True)]
        estimate = self._discriminate(mixed)[0].sigmoid().sum()
        slopes = torch.autograd.grad(estimate, mixed, create_graph=True, materialize_grads=True)
        squares = torch.stack([slope.square().flatten(1).sum(dim=1) for slope in slopes]).sum(dim=0)
        return ((squares + 1e-7).sqrt() - 1).square()
