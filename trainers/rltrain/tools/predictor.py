"""`load`: a trained policy for a Python program to call, with no environment and no Unity."""

import logging
import os
from pathlib import Path
from typing import Any

import numpy as np
import torch
from gymnasium import spaces

from rltrain.envs.for_libraries.translation import Translation
from rltrain.envs.running_statistics import RunningStatistics, normalizes_observations
from rltrain.envs.space_json import from_json
from rltrain.envs.spaces import ActionCodec
from rltrain.errors import UserError, did_you_mean
from rltrain.networks.policy import Policy
from rltrain.networks.sensors import key_of
from rltrain.specs import Actions, BehaviorSpec
from rltrain.tools.policy_inputs import Observations, PlainSensors, masks_of
from rltrain.tools.trained import TrainedRun

log = logging.getLogger(__name__)


class Predictor:
    """A trained policy on the CPU. It has `predict`, and its `observation_space` and `action_space`."""

    def __init__(self, policy: Policy, observations: Observations, actions: ActionCodec) -> None:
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
        """An action for one observation, or a batch of actions for a batch, and the state for the next call.

        The state is the [n, memory size] memory, or None for a policy without. It is cleared where `episode_start`
        is true. `action_masks` has 1 for each allowed choice, and outranks an `action_mask` in the observation.
        """
        count = self._observations.batch_size(observation)
        sensors = self._observations.sensors(observation, count)
        _require_finite(sensors, self._policy.spec)
        branches = self._actions.spec.branches
        if action_masks is None and branches:
            action_masks = self._observations.mask_in(observation, count)
        mask = torch.from_numpy(masks_of(action_masks, branches, count)).float()
        memory = self._memory(state, episode_start, count or 1)

        distribution, memory = self._policy.step(list(map(torch.from_numpy, sensors)), mask, memory)
        continuous, discrete = distribution.mode() if deterministic else distribution.sample()
        chosen = Actions(self._policy.to_env_scale(continuous).numpy(), discrete.numpy())
        action = self._actions.to_batch(chosen) if count else self._actions.to_each(chosen)[0]
        return action, None if memory is None else memory[:, 0].numpy()

    def _memory(self, state: np.ndarray | None, episode_start: Any, count: int) -> torch.Tensor | None:
        """[count, 1, memory size]"""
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
    """The policy in a run's folder, a checkpoint or an ONNX file. `behavior` picks one of a run's several.

    Its `predict(observation, state=None, episode_start=None, deterministic=False, action_masks=None)` returns an
    action and a state, as in Stable-Baselines3. Both observations and actions are the env's own.

    `env` is needed after training under Gymnasium's NormalizeObservation: its wrappers get the saved statistics.
    `agent` is needed where PettingZoo agents with different spaces share the behavior: it names the one to play.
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
            return Predictor(policy, Observations(from_json(own.observation)), ActionCodec(from_json(own.action)))
        except (ValueError, LookupError, TypeError) as error:
            raise UserError(
                f"The spaces in {path} cannot be read ({error!r}). Upgrade rltrain, or export anew."
            ) from error

    plain = Translation(spec)
    predictor = Predictor(
        policy, PlainSensors(plain.observation_space(), spec.observations), ActionCodec(plain.action_space())
    )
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


def _require_finite(sensors: list[np.ndarray], spec: BehaviorSpec) -> None:
    for index, values in enumerate(sensors):
        if values.dtype != np.uint8 and not np.isfinite(values).all():
            raise UserError(f"The policy's input '{key_of(spec, index)}' holds NaN or inf. Give it finite numbers.")
