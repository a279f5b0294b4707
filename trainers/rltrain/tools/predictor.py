"""Implements `rltrain.load`, which lets a Python program call a trained policy without an env or Unity."""

import contextlib
import logging
import math
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import torch
from gymnasium import spaces

from rltrain.envs.codec import ActionCodec, ObservationCodec, SensorCodec
from rltrain.envs.results import flat_mask
from rltrain.envs.running_statistics import RunningStatistics, normalizes_observations
from rltrain.envs.spaces import from_json, lookup
from rltrain.errors import UserError, did_you_mean
from rltrain.networks.policy import Policy
from rltrain.networks.sensors import key_of
from rltrain.specs import Actions
from rltrain.tools.trained import TrainedRun

log = logging.getLogger(__name__)


class Predictor:
    """A trained policy on the CPU, with `predict`, `observation_space` and `action_space`."""

    def __init__(self, policy: Policy, observations: ObservationCodec, actions: ActionCodec) -> None:
        self._policy = policy.eval()
        self._observations = observations
        self._actions = actions
        self.observation_space: spaces.Space = observations.space
        self.action_space: spaces.Space = actions.space

    @torch.no_grad()
    def predict(
        self,
        observation: Any,
        state: np.ndarray | None = None,
        episode_start: Any = None,
        deterministic: bool = False,
        action_masks: Any = None,
    ) -> tuple[Any, np.ndarray | None]:
        """Return the action for one observation, or the actions for a batch, and the state for the next call.

        `state` is the recurrent memory of shape [n, memory size], or None if the policy has no memory. It is cleared
        where `episode_start` is true. `deterministic` picks the likeliest action. `action_masks` has 1 for each allowed
        choice, and overrides an `action_mask` in the observation.
        """
        count = self._batch_size(observation)
        sensors = self._sensors(observation, count)
        branches = self._actions.spec.branches
        if action_masks is None and branches and self._observations.holds_mask:
            action_masks = self._observations.flat_mask_in(observation, (count,) if count else ())
        mask = torch.from_numpy(_masks(action_masks, branches, count)).float()
        memory = self._memory(state, episode_start, count or 1)

        distribution, memory = self._policy.step(list(map(torch.from_numpy, sensors)), mask, memory)
        continuous, discrete = distribution.mode() if deterministic else self._policy.sampled_action(distribution)
        chosen = Actions(self._policy.to_env_scale(continuous).numpy(), discrete.numpy())
        action = self._actions.to_batch(chosen) if count else self._actions.to_each(chosen)[0]
        return action, None if memory is None else memory[:, 0].numpy()

    def _batch_size(self, observation: Any) -> int | None:
        """Return the size of a batch of observations, or None for a single or malformed observation."""
        path = self._observations.paths[0]
        declared = lookup(self.observation_space, path).shape
        try:
            shape = np.shape(lookup(observation, path))
        except (LookupError, TypeError, ValueError):
            return None
        if len(shape) <= len(declared) or math.prod(shape[1:]) != math.prod(declared):
            return None
        if not shape[0]:
            raise UserError("The batch of observations is empty. Give at least one.")
        return shape[0]

    def _sensors(self, observation: Any, count: int | None) -> list[np.ndarray]:
        """Return [count or 1, *shape] for each of the policy's sensors."""
        codec = self._observations
        spec = self._policy.spec
        sensors = codec.from_batch(observation, count) if count else codec.from_each([observation])
        for index, sensor in enumerate(spec.observations):
            if isinstance(codec, SensorCodec) and not all(sensor.shape):  # the space leaves an empty sensor out
                sensors.insert(index, np.zeros((count or 1, *sensor.shape), np.float32))
            elif sensor.dtype != "uint8" and not np.isfinite(sensors[index]).all():
                raise UserError(f"The policy's input '{key_of(spec, index)}' holds NaN or inf. Give it finite numbers.")
        return sensors

    def _memory(self, state: np.ndarray | None, episode_start: Any, count: int) -> torch.Tensor | None:
        """Return the memory as [count, 1, memory size]."""
        if not (size := self._policy.body.memory_size):
            return None
        memory = np.zeros((count, size), np.float32) if state is None else np.array(state, np.float32)
        if memory.shape != (count, size):
            raise UserError(
                f"state has the shape {list(memory.shape)}, and {count} observations need [{count}, {size}]. "
                "Give what the last call returned, or None."
            )
        starts = np.ravel(False if episode_start is None else episode_start).astype(bool)
        if len(starts) not in (1, count):
            raise UserError(f"episode_start has {len(starts)} values for {count} observations. Give one for each.")
        memory[np.broadcast_to(starts, count)] = 0
        return torch.from_numpy(memory)[:, None]


def load(path: str | os.PathLike[str], behavior: str | None = None, *, env: Any = None, agent: Any = None) -> Predictor:
    """Load a trained policy from a run's folder, a checkpoint or an ONNX file.

    The result's `predict(observation, state=None, episode_start=None, deterministic=False, action_masks=None)` returns
    an action and a state, as in Stable-Baselines3. Observations and actions are in the env's own spaces.

    `behavior` picks the policy if the run has several. `env` is needed after training under Gymnasium's
    NormalizeObservation, and its wrappers get the saved statistics. `agent` names the PettingZoo agent to play, if the
    behavior's agents have different spaces.
    """
    run = TrainedRun.open(Path(path).expanduser())
    names = list(run.models)
    if behavior not in names and (behavior is not None or len(names) > 1):
        raise UserError(f"Name one of the behaviors in {path} with behavior=. {did_you_mean(behavior or '', names)}")
    model = run.models[behavior or names[0]]
    policy = model.exported_policy() if run.plays_onnx else model.policy()
    spec = policy.spec
    if own := spec.spaces:
        if (agents := own.by_agent()) and str(agent) not in agents:
            hint = did_you_mean("" if agent is None else str(agent), agents)
            raise UserError(f"The agents of '{model.behavior}' have different spaces. Name one with agent=. {hint}")
        try:
            if normalizes_observations(own.statistics) and env is None:
                raise UserError(
                    f"{path} was trained under NormalizeObservation, and needs that wrapper's saved statistics. "
                    "Make the env as in training, and call rltrain.load(path, env=env), which restores them."
                )
            if own.statistics and env is not None:
                RunningStatistics(env).load(own.statistics, frozen=True)
            own = agents.get(str(agent), own)
            observations = ObservationCodec(from_json(own.observation), is_policy_input=True)
            return Predictor(policy, observations, ActionCodec(from_json(own.action)))
        except (ValueError, LookupError, TypeError) as error:
            raise UserError(
                f"The spaces in {path} cannot be read ({error!r}). Upgrade rltrain, or export the model again."
            ) from error

    predictor = Predictor(policy, SensorCodec(spec.observations), ActionCodec.for_spec(spec.actions))
    if spec.unity_version is None:
        log.warning(
            "%s does not hold an env's spaces, so predict takes %s and gives %s. If it was trained on a Gymnasium or "
            "PettingZoo env with other spaces or bounds, resume its run for a step more, which stores them.",
            *(path, predictor.observation_space, predictor.action_space),
        )
        if run.plays_onnx and any(sensor.kind == "entities" for sensor in spec.observations):
            log.warning(
                "If %s is for Unity package 2.x, it misreads its buffer sensor here. Load its checkpoint.", path
            )
    return predictor


def _masks(given: Any, branches: tuple[int, ...], count: int | None) -> np.ndarray:
    """Return [count or 1, sum(branches)], from one agent's mask or from one row for each agent."""
    if isinstance(given, Mapping):  # the form that `Dict.sample` takes
        given = next((each for each in given.values() if each is not None), None)
    if given is None:
        return np.ones((count or 1, sum(branches)), bool)
    if not branches:
        raise UserError("action_masks are for discrete actions, and this policy has none. Leave them out.")
    with contextlib.suppress(UserError, TypeError):
        masks = np.array([flat_mask(row, branches) for row in (given if count else [given])])
        if len(masks) == (count or 1):
            return masks
    raise UserError(
        f"action_masks must hold {sum(branches)} numbers for each of {count or 1} observations, one for each choice "
        f"of the branches {list(branches)}, with 1 where it is allowed. They are {given!r}."
    )
