"""Presents a Unity scene as a Gymnasium `Env` or `VectorEnv`."""

from collections.abc import Iterator, Sequence
from itertools import accumulate, pairwise
from typing import Any, NamedTuple

import gymnasium
import numpy as np
from gymnasium.error import ResetNeeded
from gymnasium.vector import AutoresetMode, VectorEnv
from gymnasium.vector.utils import batch_space

from rltrain.envs.codec import ActionCodec, SensorCodec
from rltrain.envs.for_libraries.game import Game
from rltrain.errors import UserError
from rltrain.specs import Actions, Status, Steps


class Outcome(NamedTuple):
    """The result of one step of a vector env. A seat is the index of a sub-environment."""

    deciding: Steps  # a row for each sub-environment; after an episode's end, the next episode's first row
    endings: dict[int, Steps]  # the final row of each episode that ended, by seat


class Lockstep:
    """Maps one behavior's agents in one Unity build to a fixed number of sub-environments, which step together.

    A sub-environment's index is called a seat. An agent keeps its seat, and a new agent takes the seat of one that has
    left.
    """

    def __init__(self, game: Game, behavior: str | None) -> None:
        """If `behavior` is None, the scene must have only one."""
        self.game = game
        self.behavior = behavior or ""
        self.size = 0  # the number of sub-environments, which is 0 until the first reset
        self._is_chosen = behavior is not None
        self._agents: list[int] = []  # the Unity agent id of each sub-environment
        self._seats = np.zeros(0, np.int64)  # each waiting agent's sub-environment, in Unity's order

    def reset(self) -> Steps:
        self.game.reset()
        deciding = next(steps[steps.endings :] for steps in self._own_steps() if steps.endings < len(steps))
        self.size = self.size or len(deciding)
        self._require_all(deciding)
        self._agents = deciding.agent.tolist()
        self._seats = np.arange(self.size)
        return deciding

    def send(self, actions: Actions[np.ndarray]) -> None:
        """Send the actions, which have a row for each sub-environment."""
        self.game.send({self.behavior: Actions(actions.continuous[self._seats], actions.discrete[self._seats])})

    def receive(self, stops_at_ending: bool = False) -> Outcome:
        """Play until the agents decide again. That may take several ticks, as an episode can end in between."""
        endings: dict[int, Steps] = {}
        for steps in self._own_steps():
            for row, agent in enumerate(steps.agent[: steps.endings].tolist()):
                if agent in self._agents:
                    endings.setdefault(self._agents.index(agent), steps[row : row + 1])
            deciding = steps[steps.endings :]
            if endings and stops_at_ending:
                break
            if len(deciding):
                return Outcome(self._seated(deciding, endings), endings)
        return Outcome(deciding, endings)

    def _own_steps(self) -> Iterator[Steps]:
        for tick in self.game.ticks(f"'{self.behavior}'" if self.behavior else "an agent"):
            names = list(self.game.specs)
            if not self._is_chosen and len(names) > 1:
                raise UserError(
                    f"The scene has the behaviors {names}, and Gymnasium has room for one. "
                    "Choose it with behavior=, which leaves the others idle, or use unity_parallel_env."
                )
            self.behavior = self.behavior or next(iter(names), "")
            if self.behavior in tick.steps:
                yield tick.steps[self.behavior]

    def _seated(self, deciding: Steps, endings: dict[int, Steps]) -> Steps:
        self._require_all(deciding)
        agents = deciding.agent.tolist()
        seat_of = {agent: seat for seat, agent in enumerate(self._agents)}
        vacant = [seat_of[agent] for agent in sorted(seat_of.keys() - agents)]
        if any(seat not in endings for seat in vacant):
            raise self._unsupported_scene("Its agents take turns")
        self._seats = np.array([seat_of[agent] if agent in seat_of else vacant.pop(0) for agent in agents])
        seated = deciding[np.argsort(self._seats)]
        self._agents = seated.agent.tolist()
        return seated

    def _require_all(self, deciding: Steps) -> None:
        if len(deciding) != self.size:
            raise self._unsupported_scene(
                f"At first {self.size} of its agents asked for a decision, and now {len(deciding)}"
            )

    def _unsupported_scene(self, problem: str) -> UserError:
        return UserError(
            f"'{self.behavior}' does not fit Gymnasium, where all agents act in every step. {problem}. Give them one "
            "Decision Period and Step, and replace at once any that leave; or use unity_parallel_env."
        )


class UnityGymEnv(gymnasium.Env):
    """A Unity scene with one agent, as a Gymnasium `Env`."""

    def __init__(self, game: Game, behavior: str | None) -> None:
        self._game = game
        self._player = Lockstep(game, behavior)
        self._mask = self._player.reset().mask[0]
        if self._player.size > 1:
            raise UserError(
                f"The scene has {self._player.size} agents of '{self._player.behavior}', and a Gymnasium Env has one. "
                "Use unity_vector_env, which makes each a sub-environment."
            )
        spec = game.specs[self._player.behavior]
        self._sensors, self._actions = SensorCodec(spec.observations), ActionCodec.for_spec(spec.actions)
        self.observation_space = self._sensors.space
        self.action_space = self._actions.space
        self._can_step = False

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> tuple[Any, dict[str, Any]]:
        super().reset(seed=seed)
        self._can_step = False
        self._game.prepare(seed, options)
        first = self._player.reset()
        self._can_step = True
        return self._observe(first)

    def step(self, action: Any) -> tuple[Any, float, bool, bool, dict[str, Any]]:
        if not self._can_step:
            raise ResetNeeded("Call reset first: before the first step, and after an ending or an error.")
        actions = self._actions.from_env(action)
        self._can_step = False
        self._player.send(actions)
        deciding, endings = self._player.receive(stops_at_ending=True)
        self._can_step = not endings
        steps = endings.get(0, deciding)
        observation, info = self._observe(steps)
        reward = float(steps.reward[0] + steps.group_reward[0])
        status = int(steps.status[0])
        return observation, reward, status == Status.TERMINATED, status == Status.TRUNCATED, info

    def action_masks(self) -> np.ndarray:
        """Return the current mask as [sum(branches)] bool, true where an action is allowed."""
        return self._mask.copy()

    def close(self) -> None:
        self._game.close()

    def _observe(self, steps: Steps) -> tuple[Any, dict[str, Any]]:
        self._mask = steps.mask[0]
        info = self._actions.mask_info(self._mask) | self._game.take_info()
        return self._sensors.to_env(steps.observations, 0), info


class UnityVectorEnv(VectorEnv):
    """A Unity scene as a Gymnasium `VectorEnv`, with each agent as a sub-environment and same-step autoreset."""

    def __init__(self, games: Sequence[Game], behavior: str | None) -> None:
        self._players = [Lockstep(game, behavior) for game in games]
        firsts = [player.reset() for player in self._players]
        spec, *others = [player.game.specs[player.behavior] for player in self._players]
        if not all(map(spec.can_share_arrays_with, others)):
            raise UserError("The players differ in their sensors or actions. Start them all from one build.")
        self._mask = Steps.concatenate(firsts).mask
        self._seat_ranges = [slice(*ends) for ends in pairwise(accumulate(map(len, firsts), initial=0))]
        self._sensors, self._actions = SensorCodec(spec.observations), ActionCodec.for_spec(spec.actions)
        self._can_step = False
        self.metadata = {"autoreset_mode": AutoresetMode.SAME_STEP}
        self.num_envs = len(self._mask)
        self.single_observation_space = self._sensors.space
        self.single_action_space = self._actions.space
        self.observation_space = batch_space(self.single_observation_space, self.num_envs)
        self.action_space = batch_space(self.single_action_space, self.num_envs)

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> tuple[Any, dict[str, Any]]:
        if isinstance(seed, list) or "reset_mask" in (options or {}):
            raise UserError("Unity seeds and resets a whole scene at once. Pass one seed, and no reset_mask.")
        super().reset(seed=seed)
        self._can_step = False
        for player in self._players:
            player.game.prepare(seed, options)
        return self._observe(Steps.concatenate([player.reset() for player in self._players]))

    def step(self, actions: Any) -> tuple[Any, np.ndarray, np.ndarray, np.ndarray, dict[str, Any]]:
        if not self._can_step:
            raise ResetNeeded("Call reset first: before the first step, and after an error.")
        continuous, discrete = self._actions.from_env(actions, self.num_envs)
        self._can_step = False
        for player, seats in zip(self._players, self._seat_ranges, strict=True):
            player.send(Actions(continuous[seats], discrete[seats]))
        outcomes = [player.receive() for player in self._players]

        deciding = Steps.concatenate([outcome.deciding for outcome in outcomes])
        observations, infos = self._observe(deciding)
        rewards = (deciding.reward + deciding.group_reward).astype(np.float64)
        status = np.zeros(self.num_envs, np.int8)
        for outcome, seats in zip(outcomes, self._seat_ranges, strict=True):
            for seat, last in outcome.endings.items():
                index = seats.start + seat
                rewards[index] = last.reward[0] + last.group_reward[0]
                status[index] = last.status[0]
                final = self._sensors.to_env(last.observations, 0)
                self._add_info(infos, {"final_obs": final, "final_info": {}}, index)
        return observations, rewards, status == Status.TERMINATED, status == Status.TRUNCATED, infos

    def action_masks(self) -> np.ndarray:
        """Return the current masks as [num_envs, sum(branches)] bool, true where an action is allowed."""
        return self._mask.copy()

    def for_sb3(self) -> Any:
        """Return this env as a Stable-Baselines3 `VecEnv`. That library does not take Gymnasium's vector envs."""
        from rltrain.envs.for_libraries.sb3 import as_vec_env  # imported here, as it imports torch

        return as_vec_env(self)

    def close_extras(self, **_: Any) -> None:
        for player in self._players:
            player.game.close()

    def _observe(self, deciding: Steps) -> tuple[Any, dict[str, Any]]:
        self._can_step = True
        self.closed = False
        self._mask = deciding.mask
        infos: dict[str, Any] = {}
        if self._mask.size:
            infos = {"action_mask": self._mask.astype(np.int8), "_action_mask": np.ones(self.num_envs, bool)}
        for player, seats in zip(self._players, self._seat_ranges, strict=True):
            self._add_info(infos, player.game.take_info(), seats.start)
        return self._sensors.to_env(deciding.observations, slice(None)), infos
