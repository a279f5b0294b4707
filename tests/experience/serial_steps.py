"""Steps whose observation is a serial number, and a reference that follows one agent at a time."""

import itertools
from collections import defaultdict

import numpy as np

from rltrain import Actions, Steps
from rltrain.specs import Decisions
from rltrain_mocks import mock_spec

SPEC = mock_spec("continuous", [(1,)])
SEEDS = range(12)


def tick(serials, slots, status, reward, group=None):
    serials = np.float32(serials).reshape(-1, 1)
    count = len(slots)
    steps = Steps(np.int64(slots), [serials], np.ones((count, 0), bool), np.float32(reward), np.int8(status))
    steps.group = steps.group if group is None else np.int64(group)
    chosen = serials[steps.endings :].repeat(2, axis=1)
    return steps, Decisions(Actions(chosen, np.zeros((len(chosen), 0), int)), chosen, chosen, None)


def irregular(seed, ticks=150, slots=6):
    """Births, deaths, restarts within a tick, skipped ticks, and agents lost without an ending."""
    rng = np.random.default_rng(seed)
    alive = set()
    serials = itertools.count(1)
    pace = rng.uniform(0.1, 1, slots)
    for _ in range(ticks):
        lost = [slot for slot in sorted(alive) if rng.random() < 0.02]
        ending = [slot for slot in sorted(alive - set(lost)) if rng.random() < 0.1]
        deciding = [slot for slot in rng.permutation(slots).tolist() if rng.random() < pace[slot]]
        alive = (alive - set(lost) - set(ending)) | set(deciding)
        agents = ending + deciding
        status = [*rng.integers(1, 3, len(ending)), *[0] * len(deciding)]
        rows = tick([next(serials) for _ in agents], agents, status, rng.normal(size=len(agents)), np.int64(agents) % 3)
        yield np.int64(lost), *rows


class Reference:
    """Each transition is (serial, reward, next serial, status)."""

    def __init__(self, horizon):
        self.horizon = horizon
        self.last = {}
        self.open = defaultdict(list)
        self.segments = []
        self.transitions = {}

    def add(self, lost, steps, cuts=False):
        for slot in lost.tolist():
            if cuts and self.open[slot]:
                self.segments.append(self.open[slot])
            self.last.pop(slot, None)
            self.open.pop(slot, None)
        for slot, serial, reward, status in zip(
            steps.agent, steps.observations[0][:, 0], steps.reward, steps.status, strict=True
        ):
            if slot in self.last:
                transition = (self.last.pop(slot), reward, serial, status)
                self.transitions[transition[0]] = transition
                self.open[slot].append(transition)
                if status or len(self.open[slot]) == self.horizon:
                    self.segments.append(self.open.pop(slot))
            if not status:
                self.last[slot] = serial


def feed(buffer, lost, steps, decisions):
    buffer.forget(lost)
    return buffer.add(steps, decisions) if len(steps) else 0


def serials(buffer, rows):
    return buffer["obs_0"][rows, 0]
