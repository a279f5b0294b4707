"""The adapter for Gymnasium environments. It converts a vector env's batches to `Steps`."""

import math
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np
from gymnasium.vector import AutoresetMode, VectorEnv
from gymnasium.vector.utils import iterate

from rltrain.config.parameters import Distribution
from rltrain.config.settings import EnvSettings
from rltrain.envs.base import ActionsByBehavior, EnvContext, RemoteEnv, Tick, take_actions
from rltrain.envs.codec import ActionCodec, ObservationCodec, behavior_spec
from rltrain.envs.gym_copies import Target, open_copies
from rltrain.envs.measures import as_column, measures_of_copy
from rltrain.envs.results import MASK_KEY
from rltrain.envs.spaces import to_json, with_usable_bounds
from rltrain.errors import UserError
from rltrain.specs import EnvSpaces, Status, Steps

BEHAVIOR = "Agent"
# The statistics of wrappers such as NormalizeObservation are sent to the trainer each time the step count has grown by
# this factor. They change more slowly as the run goes on.
REPORT_GROWTH = 1.01


class GymEnv(RemoteEnv):
    """Runs copies of a Gymnasium env, each as one agent: all in this process, or a single one in a subprocess."""

    takes_config_name = True

    def __init__(self, target: Target, context: EnvContext) -> None:
        super().__init__(target, context)
        self._copies = open_copies(target, context)
        vector = self._copies.vector
        self._autoreset = _autoreset_mode(vector)
        self._observations = ObservationCodec(vector.single_observation_space)
        self._actions_codec = self._usable_actions = ActionCodec(with_usable_bounds(self._copies.action_space))
        self.specs[BEHAVIOR] = behavior_spec(
            self._observations, self._actions_codec, self._copies.declared_action_space
        )
        self._agents = np.arange(vector.num_envs)
        self._all_allowed = np.ones((len(self._agents), sum(self._actions_codec.spec.branches)), bool)
        # [n] bool, false for the copies that spend the next step resetting. None if all copies take an action.
        self._deciding: np.ndarray | None = None
        self._seed: int | None = context.seed
        self._unsent_parameters: Mapping[str, Distribution] = {}
        # The statistics to load at the next reset, and whether to freeze them.
        self._unsent_statistics: tuple[str, bool] | None = None
        self._ticks = 0
        self._next_report = math.inf
        # Each copy has its own NormalizeObservation statistics. Loading them once makes all copies share one set.
        if statistics := self._copies.statistics():
            self._copies.load_statistics(statistics, frozen=False)
        self._has_statistics = bool(statistics)

    @classmethod
    def instance_count(cls, settings: EnvSettings) -> int:
        return settings.num_envs if settings.subprocesses else 1

    def set_parameters(self, parameters: Mapping[str, Distribution]) -> None:
        if not self._copies.takes_parameters:
            raise UserError(
                "environment_parameters need single envs, not a vector env. Remove them, or use single envs."
            )
        # Keep the parameters for the next step or reset, as a subprocess cannot take a call while it is stepping.
        self._unsent_parameters = parameters

    def adapt_to_policy(self, trained: EnvSpaces, is_learning: bool) -> bool:
        self._actions_codec = self._usable_actions
        declared = self._copies.declared_action_space
        if trained.action == to_json(declared) != to_json(self._usable_actions.space):
            self._actions_codec = ActionCodec(declared)  # keep the scale that the policy was trained on
        self._next_report = 0 if is_learning and self._has_statistics else math.inf
        self._unsent_statistics = (trained.statistics, not is_learning) if trained.statistics else None
        return bool(self._unsent_statistics)

    def _send_parameters(self) -> None:
        if self._unsent_parameters:
            self._copies.set_parameters(self._unsent_parameters)
            self._unsent_parameters = {}

    def reset(self) -> Tick:
        self._send_parameters()
        if self._unsent_statistics:
            self._copies.load_statistics(*self._unsent_statistics)
            self._unsent_statistics = None
        observation, info = self._copies.reset(self._seed)
        self._seed = None
        self._deciding = None
        return Tick({BEHAVIOR: self._decisions(observation, info, np.zeros(len(self._agents), np.float32))})

    def send(self, actions: ActionsByBehavior) -> None:
        self._send_parameters()
        spec = self._actions_codec.spec
        chosen, _ = take_actions(actions.get(BEHAVIOR), 0, spec, self._all_allowed, self._deciding)
        self._copies.send(self._actions_codec.to_batch(chosen))

    def receive(self) -> Tick:
        tick = Tick({BEHAVIOR: self._next_steps()})
        self._ticks += 1
        if self._ticks >= self._next_report and not self._unsent_statistics:
            self._next_report = REPORT_GROWTH * self._ticks
            tick.statistics = self._copies.statistics()
        return tick

    def _next_steps(self) -> Steps:
        observation, reward, terminated, truncated, info = self._copies.receive()
        steps = self._decisions(observation, info, np.array(reward, np.float32))
        has_ended = terminated | truncated
        ended = has_ended.nonzero()[0]
        self._deciding = None
        if not len(ended):
            return steps

        endings = steps[ended]
        endings.status[:] = np.where(terminated[ended], Status.TERMINATED, Status.TRUNCATED)
        endings.measures = self._measures(info, ended)
        steps.reward[ended] = 0
        if self._autoreset == AutoresetMode.SAME_STEP:
            endings.observations, endings.mask = self._finals(info, ended)
        elif self._autoreset == AutoresetMode.NEXT_STEP:
            self._deciding = ~has_ended
            steps = steps[self._deciding]
        else:
            observation, info = self._copies.reset_some(has_ended)
            restarted = self._decisions(observation, info, steps.reward)
            # Only the copies that were reset gave a new mask, so the others keep theirs.
            restarted.mask = np.where(has_ended[:, None], restarted.mask, steps.mask)
            steps = restarted
        return Steps.concatenate([endings, steps])

    def render(self) -> np.ndarray | None:
        return self._copies.render() if self._copies.vector.render_mode == "rgb_array" else None

    def close(self) -> None:
        self._copies.close()

    def _decisions(self, observation: Any, info: dict[str, Any], reward: np.ndarray) -> Steps:
        count = len(self._agents)
        sensors = self._observations.from_batch(observation, count)
        return Steps(self._agents, sensors, self._masks(observation, info), reward, np.zeros(count, np.int8))

    def _finals(self, info: dict[str, Any], ended: np.ndarray) -> tuple[list[np.ndarray], np.ndarray]:
        """Return the final sensors and masks of the copies that were reset in the same step."""
        if "final_obs" not in info:
            raise UserError("A vector env under AutoresetMode.SAME_STEP must give info['final_obs'] at each ending.")
        finals = [info["final_obs"][copy] for copy in ended]
        sensors = self._observations.from_each(finals)
        if self._observations.holds_mask:
            return sensors, self._stacked(map(self._observations.mask_in, finals))
        return sensors, self._masks_in(info.get("final_info", {}))[ended]

    def _measures(self, info: Any, ended: np.ndarray) -> np.ndarray | None:
        if self._autoreset == AutoresetMode.SAME_STEP:  # the rest of `info` is about the next episode
            info = info.get("final_info") if isinstance(info, dict) else None
        return as_column([measures_of_copy(info, copy) for copy in ended]) if info is not None and len(info) else None

    def _masks(self, observation: Any, info: dict[str, Any]) -> np.ndarray:
        if not self._all_allowed.size:
            return self._all_allowed
        if self._observations.holds_mask:
            space = self._copies.vector.observation_space[MASK_KEY]
            return self._stacked(iterate(space, self._observations.mask_in(observation)))
        if MASK_KEY not in info and (masks := self._copies.masks()) is not None:
            return self._stacked(masks)
        return self._masks_in(info)

    def _masks_in(self, info: dict[str, Any]) -> np.ndarray:
        if MASK_KEY not in info:
            return self._all_allowed
        is_given = info.get(f"_{MASK_KEY}", [True] * len(self._agents))
        return self._stacked(mask if given else None for mask, given in zip(info[MASK_KEY], is_given, strict=True))

    def _stacked(self, masks: Iterable[Any]) -> np.ndarray:
        return np.array([self._actions_codec.mask(mask) for mask in masks])


def _autoreset_mode(vector: VectorEnv) -> AutoresetMode:
    """Return the env's autoreset mode. An attribute overrides `metadata`, which all of ALE's vector envs share."""
    declared = vector.metadata.get("autoreset_mode", AutoresetMode.NEXT_STEP)
    return AutoresetMode(getattr(vector, "autoreset_mode", declared))
