"""One step of the protocol: Unity's records to a `Tick`, and actions back in the order it expects."""

from collections import defaultdict
from typing import Any

import attrs
import numpy as np

from rltrain.envs.base import ActionsByBehavior, take_actions
from rltrain.envs.unity.decoding import Decoder, split_name
from rltrain.errors import EnvError, UserError
from rltrain.specs import BehaviorSpec, Steps


@attrs.frozen(eq=False)
class _Waiting:
    """One team's records that need an action."""

    wire_name: str
    behavior: str
    mask: np.ndarray  # [n, sum(branches)]
    live: np.ndarray | None  # [n] bool, false where the agent ended after asking


class Exchange:
    """Remembers, from `read` to `write`, which records wait for an action."""

    def __init__(self, specs: dict[str, BehaviorSpec], package_version: str, image_order: str) -> None:
        self._specs = specs
        self._package_version = package_version
        self._image_order = image_order
        self._brains: dict[str, Any] = {}
        self._decoders: dict[str, tuple[str, int, Decoder]] = {}
        self._waiting: list[_Waiting] = []

    def read(self, output: Any) -> dict[str, Steps]:
        for brain in output.rl_initialization_output.brain_parameters:
            self._brains[brain.brain_name] = brain
        parts: dict[str, list[Steps]] = defaultdict(list)
        self._waiting = []
        by_name = output.rl_output.agentInfos
        for wire_name in sorted(by_name):  # a map's own order differs from run to run
            if not (records := list(by_name[wire_name].value)):
                continue
            try:
                behavior, team, decoder = self._decoders.get(wire_name) or self._meet(wire_name, records[0])
                steps = decoder.steps(records, team)
            except EnvError as error:
                raise EnvError(f"Behavior '{wire_name}' cannot be read: {error}.") from error
            mask = steps.mask
            live = None
            if steps.endings:
                mask = mask[steps.status == 0]
                steps, live = _endings_first(steps)
            if len(mask):
                self._waiting.append(_Waiting(wire_name, behavior, mask, live))
            parts[behavior].append(steps)
        return {behavior: Steps.join(teams) for behavior, teams in parts.items()}

    def write(self, actions: ActionsByBehavior, rl_input: Any) -> None:
        taken: dict[str, int] = defaultdict(int)
        for waiting in self._waiting:
            spec = self._specs[waiting.behavior].actions
            chosen, taken[waiting.behavior] = take_actions(
                actions.get(waiting.behavior), taken[waiting.behavior], spec, waiting.mask, waiting.live
            )
            add = rl_input.agent_actions[waiting.wire_name].value.add
            for continuous, discrete in zip(chosen.continuous.tolist(), chosen.discrete.tolist(), strict=True):
                add(continuous_actions=continuous, discrete_actions=discrete)

    def _meet(self, wire_name: str, first_record: Any) -> tuple[str, int, Decoder]:
        if wire_name not in self._brains:
            raise EnvError("its records came without its brain parameters")
        behavior, team = split_name(wire_name)
        decoder = Decoder(self._brains[wire_name], first_record, self._package_version, self._image_order)
        known = self._specs.setdefault(behavior, decoder.spec)
        if not known.can_share_arrays_with(decoder.spec):
            table = known.beside(decoder.spec, ("other teams", f"team {team}"))
            raise UserError(
                f"The teams of '{behavior}' differ in sensors, compression or actions. "
                f"Give each its own behavior name.\n{table}"
            )
        self._decoders[wire_name] = behavior, team, decoder
        return self._decoders[wire_name]


def _endings_first(steps: Steps) -> tuple[Steps, np.ndarray | None]:
    """Reorders the rows, and says which decisions still count.

    Game code can end an episode after its agent has asked for a decision. That decision is void,
    and its reward passes to the ending.
    """
    decisions: dict[int, int] = {}
    endings: dict[int, int] = {}
    for row, (agent, status) in enumerate(zip(steps.agent.tolist(), steps.status.tolist(), strict=True)):
        if not status:
            decisions[agent] = row
            continue
        if (void := decisions.pop(agent, None)) is not None:
            steps.reward[row] += steps.reward[void]
            steps.group_reward[row] += steps.group_reward[void]
        endings.setdefault(agent, row)  # a second ending closes an episode without a single action
    deciding = sorted(decisions.values())
    asked = np.flatnonzero(steps.status == 0)
    live = None if len(deciding) == len(asked) else np.isin(asked, deciding)
    return steps[np.array([*endings.values(), *deciding])], live
