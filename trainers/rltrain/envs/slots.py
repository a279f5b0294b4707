"""Dense slots for agents, so that everything after the adapter can index arrays."""

import numpy as np


class Slots:
    """One behavior's agents, across instances. An ending frees a slot for the next newcomer."""

    def __init__(self) -> None:
        self._by_instance: dict[int, dict[int, int]] = {}
        self._free: list[int] = []
        self._freed_in_this_tick: list[int] = []
        self._count = 0

    def assign(self, instance: int, agents: np.ndarray, endings: int) -> np.ndarray:
        """Slots for a tick's rows, of which the first `endings` end an episode.

        An ending of an agent that never decided gets -1.
        """
        known = self._by_instance.setdefault(instance, {})
        ids = agents.tolist()
        ended = {agent: known.pop(agent) for agent in ids[:endings] if agent in known}
        slots = [ended.get(agent, -1) for agent in ids[:endings]]
        for agent in ids[endings:]:
            if agent not in known:
                known[agent] = ended.pop(agent) if agent in ended else self._new_slot()
            slots.append(known[agent])
        self._freed_in_this_tick += ended.values()
        return np.array(slots, np.int64)

    def drop(self, instance: int) -> list[int]:
        """Forget every agent of an instance, and return their slots."""
        slots = list(self._by_instance.pop(instance, {}).values())
        self._freed_in_this_tick += slots
        return slots

    def end_tick(self) -> None:
        # Not sooner, so that within one tick a slot always means the same agent.
        self._free += reversed(self._freed_in_this_tick)
        self._freed_in_this_tick.clear()

    def _new_slot(self) -> int:
        if self._free:
            return self._free.pop()
        self._count += 1
        return self._count - 1
