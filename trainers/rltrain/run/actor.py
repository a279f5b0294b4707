"""Runs a policy for one behavior's agents, and keeps what each carries from decision to decision."""

import numpy as np
import torch

from rltrain.networks.policy import Policy
from rltrain.specs import Actions, Decisions, Steps, with_room_for


class Actor:
    def __init__(self, policy: Policy) -> None:
        self._memory_size = policy.body.memory_size
        # By slot: the recurrent memory, then the state of the exploration noise.
        self._carried = np.zeros((0, self._memory_size + policy.exploration_size), np.float32)

    def forget(self, slots: np.ndarray) -> None:
        self._carried[slots[slots < len(self._carried)]] = 0

    @torch.inference_mode()
    def act(self, policy: Policy, steps: Steps, deterministic: bool, learning: bool) -> Decisions | None:
        """One forward pass for the deciding rows. Only while `learning` does the policy explore."""
        endings, device = steps.endings, policy.progress.device
        slots, carries = steps.agent[endings:], self._carried.shape[1] > 0
        if carries:
            self._carried = with_room_for(steps.agent, self._carried)
            self._carried[steps.agent[:endings]] = 0
        if not len(slots):
            return None

        observations = [torch.as_tensor(sensor[endings:], device=device) for sensor in steps.observations]
        mask = torch.as_tensor(steps.mask[endings:].astype(np.float32), device=device)
        before = self._carried[slots] if carries else np.zeros((len(slots), 0), np.float32)
        memory = torch.as_tensor(before[:, None, : self._memory_size], device=device) if self._memory_size else None
        distribution, memory = policy.step(observations, mask, memory)
        action = distribution.mode() if deterministic else distribution.sample()
        if memory is not None:
            self._carried[slots, : self._memory_size] = memory[:, 0].cpu().numpy()
        if learning and not deterministic and type(policy).explore is not Policy.explore:
            noise = torch.as_tensor(before[:, self._memory_size :], device=device)
            action = policy.explore(action, mask, noise)
            if policy.exploration_size:
                self._carried[slots, self._memory_size :] = noise.cpu().numpy()

        continuous = action.continuous.cpu().numpy()
        return Decisions(
            Actions(continuous, action.discrete.cpu().numpy()),
            policy.to_env_scale(action.continuous).cpu().numpy() if continuous.size else continuous,
            distribution.log_prob(action).cpu().numpy() if learning and policy.needs_log_probs else None,
            before[:, : self._memory_size] if self._memory_size else None,
        )
