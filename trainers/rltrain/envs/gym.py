"""Gymnasium environments as an `Env`: their batches become `Steps`."""

from collections.abc import Mapping
from typing import Any

import numpy as np
from gymnasium.vector import AutoresetMode, VectorEnv
from gymnasium.vector.utils import iterate

from rltrain.config.parameters import Distribution
from rltrain.config.settings import EnvSettings
from rltrain.envs.base import ActionsByBehavior, EnvContext, RemoteEnv, Tick, take_actions
from rltrain.envs.gym_copies import Target, open_copies
from rltrain.envs.spaces import MASK_KEY, ActionCodec, ObservationCodec
from rltrain.errors import UserError
from rltrain.specs import BehaviorSpec, Status, Steps

BEHAVIOR = "Agent"


class GymEnv(RemoteEnv):
    """All copies in this process, or one copy in a worker process. Each copy is one agent."""

    takes_config_name = True

    def __init__(self, target: Target, context: EnvContext) -> None:
        super().__init__(target, context)
        self._copies = open_copies(target, context)
        vector = self._copies.vector
        self._takes_parameters = not isinstance(target, VectorEnv)
        self._autoreset = AutoresetMode(vector.metadata.get("autoreset_mode", AutoresetMode.NEXT_STEP))
        self._observations = ObservationCodec(vector.single_observation_space)
        self._actions_codec = ActionCodec(vector.single_action_space)
        self.specs[BEHAVIOR] = BehaviorSpec(self._observations.specs, self._actions_codec.spec)
        self._agents = np.arange(vector.num_envs)
        self._all_allowed = np.ones((len(self._agents), sum(self._actions_codec.spec.branches)), bool)
        self._deciding: np.ndarray | None = None  # [n] bool, if some copies spend the next step resetting
        self._seed: int | None = context.seed
        self._unsent_parameters: Mapping[str, Distribution] = {}

    @classmethod
    def instance_count(cls, settings: EnvSettings) -> int:
        return settings.num_envs if settings.subprocesses else 1

    def set_parameters(self, parameters: Mapping[str, Distribution]) -> None:
        if not self._takes_parameters:
            raise UserError("environment_parameters need a factory of single envs, not of a vector env.")
        self._unsent_parameters = parameters  # a worker cannot be called in the middle of a step

    def _send_parameters(self) -> None:
        if self._unsent_parameters:
            self._copies.set_parameters(self._unsent_parameters)
            self._unsent_parameters = {}

    def reset(self) -> Tick:
        self._send_parameters()
        observation, info = self._copies.reset(self._seed)
        self._seed, self._deciding = None, None
        return Tick({BEHAVIOR: self._decisions(observation, info, np.zeros(len(self._agents), np.float32))})

    def send(self, actions: ActionsByBehavior) -> None:
        self._send_parameters()
        spec = self._actions_codec.spec
        chosen, _ = take_actions(actions.get(BEHAVIOR), 0, spec, self._all_allowed, self._deciding)
        self._copies.send(self._actions_codec.to_batch(chosen))

    def receive(self) -> Tick:
        observation, reward, terminated, truncated, info = self._copies.receive()
        steps = self._decisions(observation, info, np.array(reward, np.float32))
        ended = np.flatnonzero(terminated | truncated)
        self._deciding = None
        if not len(ended):
            return Tick({BEHAVIOR: steps})

        endings = steps[ended]
        endings.status[:] = np.where(terminated[ended], Status.TERMINATED, Status.TRUNCATED)
        steps.reward[ended] = 0
        if self._autoreset == AutoresetMode.SAME_STEP:
            endings.observations = self._observations.from_each(info["final_obs"][ended])
            if self._observations.holds_mask:
                endings.mask = np.stack([self._actions_codec.mask(each[MASK_KEY]) for each in info["final_obs"][ended]])
            else:
                endings.mask = self._masks(None, info.get("final_info", {}))[ended]
        elif self._autoreset == AutoresetMode.NEXT_STEP:
            self._deciding = ~(terminated | truncated)
            steps = steps[self._deciding]
        else:
            observation, info = self._copies.vector.reset(options={"reset_mask": terminated | truncated})
            steps = self._decisions(observation, info, steps.reward)
        return Tick({BEHAVIOR: Steps.join([endings, steps])})

    def render(self) -> np.ndarray | None:
        return self._copies.render() if self._copies.vector.render_mode == "rgb_array" else None

    def close(self) -> None:
        self._copies.close()

    def _decisions(self, observation: Any, info: dict[str, Any], reward: np.ndarray) -> Steps:
        status = np.zeros(len(self._agents), np.int8)
        return Steps(
            self._agents, self._observations.from_batch(observation), self._masks(observation, info), reward, status
        )

    def _masks(self, observation: Any, info: dict[str, Any]) -> np.ndarray:
        if self._observations.holds_mask:
            each = iterate(self._copies.vector.observation_space[MASK_KEY], observation[MASK_KEY])
        elif MASK_KEY in info:
            each = (
                mask if present else None for mask, present in zip(info[MASK_KEY], info[f"_{MASK_KEY}"], strict=True)
            )
        else:
            return self._all_allowed
        return np.stack([self._actions_codec.mask(mask) for mask in each])
