"""A Unity scene as PettingZoo's `ParallelEnv`."""

from collections.abc import Mapping
from typing import Any, NamedTuple

from gymnasium import Space
from gymnasium.error import ResetNeeded

from rltrain.envs.base import ActionsByBehavior, Tick
from rltrain.envs.for_libraries.game import Game
from rltrain.envs.for_libraries.naming import Naming, Side, survey
from rltrain.envs.for_libraries.translation import Translation
from rltrain.errors import UserError, how_to_install
from rltrain.specs import Status, Steps

try:
    from pettingzoo import ParallelEnv
except ImportError as error:
    raise UserError(f"unity_parallel_env needs PettingZoo. {how_to_install('pettingzoo')}") from error

ByAgent = dict[str, Any]


class _Report(NamedTuple):
    """An agent's latest row."""

    behavior: str
    steps: Steps
    row: int


class UnityParallelEnv(ParallelEnv):
    """Every agent of every behavior. One whose episode has ended is idle until all have, and `reset` is called."""

    render_mode = None

    def __init__(self, game: Game, max_agents: Mapping[str, int]) -> None:
        self._game = game
        self._naming = Naming(survey(game, max_agents))
        self._translations = {name: Translation(game.specs[name]) for name, _ in self._naming.names}
        own = {name: self._translations[side.behavior] for side, names in self._naming.names.items() for name in names}
        self.metadata = {"name": "unity", "render_modes": []}
        self.possible_agents = list(own)
        self.agents: list[str] = []
        self.observation_spaces = {name: each.observation_space() for name, each in own.items()}
        self.action_spaces = {name: each.action_space() for name, each in own.items()}
        self._tick = Tick()  # which waits for actions
        self._playing: dict[tuple[str, int], str] = {}  # names, by behavior and id
        self._latest: dict[str, _Report] = {}
        self._deciding: list[str] = []

    def observation_space(self, agent: str) -> Space:
        return self.observation_spaces[agent]

    def action_space(self, agent: str) -> Space:
        return self.action_spaces[agent]

    def reset(self, seed: int | None = None, options: dict[str, Any] | None = None) -> tuple[ByAgent, ByAgent]:
        self.agents = []
        self._game.prepare(seed, options)
        self._game.reset()
        self._naming.begin_round()
        self._playing.clear()
        self._latest.clear()
        observations, *_, infos = self._advance()
        return observations, infos

    def step(self, actions: ByAgent) -> tuple[ByAgent, ByAgent, ByAgent, ByAgent, ByAgent]:
        if not self.agents:
            raise ResetNeeded("Call reset first: before the first step, once no agent is left, and after an error.")
        translated = self._translate(actions)
        self.agents = []  # if the step fails
        self._game.send(translated)
        return self._advance()

    def close(self) -> None:
        self._game.close()

    def _translate(self, actions: ByAgent) -> ActionsByBehavior:
        specs = self._game.specs
        chosen = {
            name: specs[name].actions.idle(steps.mask[steps.endings :]) for name, steps in self._tick.steps.items()
        }
        for name in self._deciding:
            if name not in actions:
                raise UserError(f"'{name}' has asked for a decision, but there is no action for it.")
            behavior, steps, row = self._latest[name]
            for column, own in zip(chosen[behavior], self._translations[behavior].actions(actions[name]), strict=True):
                column[row - steps.endings] = own[0]
        return chosen

    def _advance(self) -> tuple[ByAgent, ByAgent, ByAgent, ByAgent, ByAgent]:
        """Plays on until an agent with a name reports."""
        news = next(filter(None, map(self._read, self._game.ticks("an agent that is still in this round"))))
        observations: ByAgent = {}
        rewards: ByAgent = {}
        status: dict[str, int] = {}
        infos: ByAgent = {}
        for name, (behavior, steps, row) in (self._latest | news).items():
            translation = self._translations[behavior]
            has_acted = name in news and name in self._latest  # a reward before the first action belongs to none
            group_reward = float(steps.group_reward[row]) if has_acted else 0.0
            observations[name] = translation.observation(steps.observations, row)
            rewards[name] = float(steps.reward[row]) + group_reward if has_acted else 0.0
            status[name] = int(steps.status[row])
            infos[name] = translation.mask_info(steps.mask[row]) | {
                "is_deciding": name in news and not status[name],
                "behavior": behavior,
                "team": int(steps.team[row]),
                "group": int(steps.group[row]),
                "group_reward": group_reward,
            }
        next(iter(infos.values())).update(self._game.take_info())

        self._latest = {name: report for name, report in (self._latest | news).items() if not status[name]}
        self._deciding = [name for name in news if not status[name]]
        self.agents = [name for name in self.possible_agents if name in self._latest]
        terminations = {name: each == Status.TERMINATED for name, each in status.items()}
        truncations = {name: each == Status.TRUNCATED for name, each in status.items()}
        return observations, rewards, terminations, truncations, infos

    def _read(self, tick: Tick) -> dict[str, _Report]:
        self._tick = tick
        self._naming.check_room(tick)
        news = {}
        for behavior, steps in tick.steps.items():
            for row, (agent, team) in enumerate(zip(steps.agent.tolist(), steps.team.tolist(), strict=True)):
                key = (behavior, agent)
                if steps.status[row]:
                    name = self._playing.pop(key, None)
                elif name := self._playing.get(key) or self._naming.name_for(Side(behavior, team), agent):
                    self._playing[key] = name
                if name:
                    news[name] = _Report(behavior, steps, row)
        return news
