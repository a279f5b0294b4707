"""Runs a policy for one behavior's agents, and keeps each agent's recurrent memory and exploration noise."""

import functools
import logging

import numpy as np
import torch
from torch import Tensor, nn

from rltrain.networks.compilable import evaluation_mode, modules_with_modes
from rltrain.networks.policy import Policy
from rltrain.optim.compiler import Compiler
from rltrain.specs import Actions, Decisions, Steps, with_room_for


class Actor:
    """Chooses the actions of one behavior's agents. With `compiled`, the forward pass is recorded and replayed."""

    def __init__(self, policy: Policy, compiled: bool = False) -> None:
        self._memory_size = policy.body.memory_size
        # A row for each agent: its recurrent memory, followed by the state of its exploration noise.
        self._state = np.zeros((0, self._memory_size + policy.exploration_size), np.float32)
        self._compiler = Compiler("Acting", logging.DEBUG) if compiled else None
        self._device = policy.progress.device
        self._modules_with_modes: dict[Policy, list[nn.Module]] = {}

    def forget(self, slots: np.ndarray) -> None:
        self._state[slots[slots < len(self._state)]] = 0

    def act(self, policy: Policy, steps: Steps, deterministic: bool, learning: bool) -> Decisions | None:
        """Run one forward pass for the agents that need a decision. The policy explores only if `learning`."""
        endings = steps.endings
        slots = steps.agent[endings:]
        has_state = self._state.shape[1] > 0
        if has_state:
            self._state = with_room_for(steps.agent, self._state)
            self._state[steps.agent[:endings]] = 0
        if not len(slots):
            return None

        state = self._state[slots] if has_state else np.zeros((len(slots), 0), np.float32)
        arrays = [state, steps.mask[endings:].astype(np.float32), *(each[endings:] for each in steps.observations)]
        decide = functools.partial(self._decide_on_device, policy, deterministic, learning)
        if self._compiler:
            outputs = self._compiler.run((*decide.args, len(slots)), decide, arrays)
        else:
            outputs = decide(*map(torch.from_numpy, arrays))
        found = {name: each.numpy().copy() for name, each in outputs.items()}
        if has_state:
            self._state[slots] = found["state"]
        return Decisions(
            Actions(found["continuous"], found["discrete"]),
            found.get("env_continuous", found["continuous"]),
            found.get("log_prob"),
            state[:, : self._memory_size] if self._memory_size else None,
        )

    @torch.no_grad()
    def _decide_on_device(
        self, policy: Policy, deterministic: bool, learning: bool, *inputs: Tensor
    ) -> dict[str, Tensor]:
        """Run the policy on its device, with inputs and outputs on the CPU."""
        if policy not in self._modules_with_modes:
            self._modules_with_modes[policy] = modules_with_modes(policy)
        with evaluation_mode(self._modules_with_modes[policy]):
            outputs = _decide(policy, deterministic, learning, *(each.to(self._device) for each in inputs))
        return {name: each.detach().cpu() for name, each in outputs.items()}


def _decide(
    policy: Policy, deterministic: bool, learning: bool, state: Tensor, mask: Tensor, *observations: Tensor
) -> dict[str, Tensor]:
    size = policy.body.memory_size
    distribution, memory = policy.step(observations, mask, state[:, None, :size] if size else None)
    noise = state[:, size:]
    if deterministic:
        action = distribution.mode()
    elif learning:
        action = policy.training_action(distribution, mask, noise)
    else:
        action = policy.sampled_action(distribution)

    outputs = action._asdict()
    if policy.spec.actions.continuous:
        outputs["env_continuous"] = policy.to_env_scale(action.continuous)
    if learning and policy.needs_log_probs:
        outputs["log_prob"] = distribution.log_prob(action)
    if state.shape[1]:
        outputs["state"] = noise if memory is None else torch.cat([memory[:, 0], noise], dim=1)
    return outputs
