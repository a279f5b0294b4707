"""Presents a Unity scene as a PettingZoo `ParallelEnv`."""

import copy
from collections import Counter, defaultdict
from collections.abc import Mapping
from typing import Any, NamedTuple

from gymnasium import Space
from gymnasium.error import ResetNeeded

from rltrain.envs.base import ActionsByBehavior, Tick
from rltrain.envs.codec import ActionCodec, SensorCodec
from rltrain.envs.for_libraries.game import Game
from rltrain.errors import UserError, how_to_install
from rltrain.specs import Status, Steps

try:
    from pettingzoo import ParallelEnv
except ImportError as error:
    raise UserError(f"unity_parallel_env needs PettingZoo. {how_to_install('pettingzoo')}") from error

COUNTING_TICKS = 100

ByAgent = dict[str, Any]


class Side(NamedTuple):
    """The agents of one behavior in one team."""

    behavior: str
    team: int


class _PresentAgents:
    """Tracks the ids of the agents that are in an episode now."""

    def __init__(self) -> None:
        self.present: dict[Side, set[int]] = defaultdict(set)

    def note(self, tick: Tick) -> None:
        for behavior, steps in tick.steps.items():
            for agent, team, status in zip(steps.agent.tolist(), steps.team.tolist(), steps.status, strict=True):
                present = self.present[Side(behavior, team)]
                if status:
                    present.discard(agent)
                else:
                    present.add(agent)


def count_agents(game: Game, max_agents: Mapping[str, int]) -> dict[Side, int]:
    """Play briefly with default actions, and return the most agents that each behavior and team has at once."""
    agents = _PresentAgents()
    sizes: dict[Side, int] = {}

    def note(tick: Tick) -> None:
        agents.note(tick)
        sizes.update({side: max(sizes.get(side, 0), len(ids)) for side, ids in agents.present.items() if ids})

    game.reset()
    for tick in game.ticks(f"one of {list(max_agents)}" if max_agents else "an agent"):
        note(tick)
        if sizes and max_agents.keys() <= {side.behavior for side in sizes}:
            break
    for _ in range(COUNTING_TICKS):
        if any(agents.present.values()):
            game.send({})
        else:  # no agent is left, so the scene may send nothing until a reset
            game.reset()
        note(next(game.ticks("an agent")))
    return {side: max_agents.get(side.behavior, size) for side, size in sorted(sizes.items())}


class Naming:
    """Gives Unity's agents, which come and go, names from PettingZoo's fixed `possible_agents`.

    Between two resets (a round), each name is used for only one episode of one agent.
    """

    def __init__(self, sizes: Mapping[Side, int]) -> None:
        teams = Counter(side.behavior for side in sizes)
        self.names: dict[Side, list[str]] = {}
        for side, size in sizes.items():
            stem = f"{side.behavior}_team{side.team}" if teams[side.behavior] > 1 else side.behavior
            self.names[side] = [f"{stem}_{number}" for number in range(size)]
        self._last_holders: dict[str, int] = {}
        self.begin_round()

    def begin_round(self) -> None:
        self._agents = _PresentAgents()
        self._unused = {side: list(names) for side, names in self.names.items()}
        self._named: set[tuple[Side, int]] = set()

    def check_room(self, tick: Tick) -> None:
        self._agents.note(tick)
        for side, present in self._agents.present.items():
            if len(present) > (room := len(self.names.get(side, ()))):
                raise UserError(
                    f"'{side.behavior}' now has {len(present)} agents in team {side.team}, and possible_agents has "
                    f"room for {room}. Give the most that there can be, as in max_agents={{'{side.behavior}': "
                    f"{len(present)}}}."
                )

    def name_for(self, side: Side, agent: int) -> str | None:
        """Return a free name, preferably the agent's last one. Returns None if the agent must wait for a reset."""
        if (side, agent) in self._named or not (unused := self._unused[side]):
            return None
        holders = self._last_holders
        present = self._agents.present[side]
        name = min(unused, key=lambda each: (holders.get(each) != agent, holders.get(each) in present))
        unused.remove(name)
        holders[name] = agent
        self._named.add((side, agent))
        return name


class _Report(NamedTuple):
    """The row of a `Steps` in which an agent last appeared."""

    behavior: str
    steps: Steps
    row: int


class UnityParallelEnv(ParallelEnv):
    """All agents of a Unity scene. An agent whose episode has ended is idle until the next `reset`."""

    render_mode = None

    def __init__(self, game: Game, max_agents: Mapping[str, int]) -> None:
        self._game = game
        self._naming = Naming(count_agents(game, max_agents))
        self._sensors = {name: SensorCodec(game.specs[name].observations) for name, _ in self._naming.names}
        self._actions = {name: ActionCodec.for_spec(game.specs[name].actions) for name in self._sensors}
        own = {name: side.behavior for side, names in self._naming.names.items() for name in names}
        self.metadata = {"name": "unity", "render_modes": []}
        self.possible_agents = list(own)
        self.agents: list[str] = []
        self.observation_spaces = {name: copy.deepcopy(self._sensors[each].space) for name, each in own.items()}
        self.action_spaces = {name: copy.deepcopy(self._actions[each].space) for name, each in own.items()}
        self._tick = Tick()  # the latest tick, whose agents wait for actions
        self._playing: dict[tuple[str, int], str] = {}  # each playing agent's name, by its behavior and id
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
        self.agents = []  # if the step raises, the empty list makes the caller reset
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
            for column, own in zip(chosen[behavior], self._actions[behavior].from_env(actions[name]), strict=True):
                column[row - steps.endings] = own[0]
        return chosen

    def _advance(self) -> tuple[ByAgent, ByAgent, ByAgent, ByAgent, ByAgent]:
        """Step the scene until an agent with a PettingZoo name decides or ends, and return the results of `step`."""
        reports = next(filter(None, map(self._read, self._game.ticks("an agent that is still in this round"))))
        observations: ByAgent = {}
        rewards: ByAgent = {}
        status: dict[str, int] = {}
        infos: ByAgent = {}
        for name, (behavior, steps, row) in (self._latest | reports).items():
            # A reward that comes before an agent's first action belongs to no action, and is dropped.
            has_acted = name in reports and name in self._latest
            group_reward = float(steps.group_reward[row]) if has_acted else 0.0
            observations[name] = self._sensors[behavior].to_env(steps.observations, row)
            rewards[name] = float(steps.reward[row]) + group_reward if has_acted else 0.0
            status[name] = int(steps.status[row])
            infos[name] = self._actions[behavior].mask_info(steps.mask[row]) | {
                "is_deciding": name in reports and not status[name],
                "behavior": behavior,
                "team": int(steps.team[row]),
                "group": int(steps.group[row]),
                "group_reward": group_reward,
            }
        next(iter(infos.values())).update(self._game.take_info())

        self._latest = {name: report for name, report in (self._latest | reports).items() if not status[name]}
        self._deciding = [name for name in reports if not status[name]]
        self.agents = [name for name in self.possible_agents if name in self._latest]
        terminations = {name: each == Status.TERMINATED for name, each in status.items()}
        truncations = {name: each == Status.TRUNCATED for name, each in status.items()}
        return observations, rewards, terminations, truncations, infos

    def _read(self, tick: Tick) -> dict[str, _Report]:
        self._tick = tick
        self._naming.check_room(tick)
        reports = {}
        for behavior, steps in tick.steps.items():
            for row, (agent, team) in enumerate(zip(steps.agent.tolist(), steps.team.tolist(), strict=True)):
                key = (behavior, agent)
                if steps.status[row]:
                    name = self._playing.pop(key, None)
                elif name := self._playing.get(key) or self._naming.name_for(Side(behavior, team), agent):
                    self._playing[key] = name
                if name:
                    reports[name] = _Report(behavior, steps, row)
        return reports
