"""Mock brains: a spec and steps of any shape, filled with noise."""

from collections.abc import Iterable, Mapping, Sequence

import numpy as np

from rltrain import Actions, ActionSpec, BehaviorSpec, Env, EnvContext, ObservationSpec, Status, Steps, Tick

SENSORS = {
    "vector": ObservationSpec((4,), "vector"),
    "goal": ObservationSpec((4,), "goal", is_goal=True),
    "entities": ObservationSpec((6, 5), "entities"),
    "image": ObservationSpec((3, 20, 20), "image", "uint8"),
    "float_image": ObservationSpec((3, 20, 20), "float_image"),
}
ACTIONS = {"continuous": ActionSpec(2), "discrete": ActionSpec(0, (4, 2)), "hybrid": ActionSpec(2, (4, 2))}


def mock_spec(
    actions: str | ActionSpec = "hybrid", sensors: Iterable[str | tuple[int, ...] | ObservationSpec] = ("vector",)
) -> BehaviorSpec:
    """Actions are a kind or a spec. A sensor is a shape, a spec or a name.

    The names are "vector", "goal", "entities", "image" and "float_image".
    """
    specs = (SENSORS[each] if isinstance(each, str) else each for each in sensors)
    observations = tuple(ObservationSpec(each) if isinstance(each, tuple) else each for each in specs)
    return BehaviorSpec(observations, ACTIONS[actions] if isinstance(actions, str) else actions)


def mock_steps(
    spec: BehaviorSpec,
    agents: int | Sequence[int] = 4,
    status: Sequence[int] | None = None,
    rng: np.random.Generator | None = None,
) -> Steps:
    """Random observations and rewards, and masks that leave each branch a choice."""
    rng = rng or np.random.default_rng(0)
    ids = np.arange(agents) if isinstance(agents, int) else np.array(agents, int)
    count = len(ids)
    observations = []
    for sensor in spec.observations:
        values = rng.random((count, *sensor.shape), np.float32)
        if sensor.kind == "entities":  # each agent sees its own number of them
            values *= (np.arange(sensor.shape[0]) < rng.integers(sensor.shape[0] + 1, size=(count, 1)))[..., None]
        observations.append((values * 255).astype(np.uint8) if sensor.dtype == "uint8" else values)
    mask = rng.random((count, sum(spec.actions.branches))) < 0.7
    for columns in spec.actions.branch_slices:
        mask[np.arange(count), rng.integers(columns.start, columns.stop, count)] = True
    statuses = np.zeros(count, np.int8) if status is None else np.array(status, np.int8)
    return Steps(ids, observations, mask, rng.normal(size=count).astype(np.float32), statuses)


def check_actions(actions: Actions[np.ndarray], mask: np.ndarray, spec: ActionSpec) -> None:
    """Fails on what a real environment must never be sent."""
    assert actions.continuous.shape == (len(mask), spec.continuous), "the wrong number of continuous actions"
    assert actions.discrete.shape == (len(mask), len(spec.branches)), "the wrong number of discrete actions"
    assert (np.abs(actions.continuous) <= 1).all(), "a continuous action outside [-1, 1]"
    for branch, columns in enumerate(spec.branch_slices):
        assert mask[:, columns][np.arange(len(mask)), actions.discrete[:, branch]].all(), "a masked action"


class MockEnv(Env):
    """Agents with nothing to learn, who skip ticks, time out, die and are born with new ids.

    They are spread over `teams`. With `grouped`, each team is also a group.
    """

    def __init__(
        self, specs: Mapping[str, BehaviorSpec], agents: int = 6, teams: int = 1, grouped: bool = False, seed: int = 0
    ) -> None:
        super().__init__(None, EnvContext())
        self.specs = dict(specs)
        self._teams = teams
        self._grouped = grouped
        self._rng = np.random.default_rng(seed)
        self._ids = {name: np.arange(agents) for name in specs}
        self._masks: dict[str, np.ndarray] = {}

    def reset(self) -> Tick:
        return self._tick(end_chance=0)

    def step(self, actions: Mapping[str, Actions[np.ndarray]]) -> Tick:
        for name, mask in self._masks.items():
            check_actions(actions[name], mask, self.specs[name].actions)
        return self._tick(end_chance=0.12)

    def _tick(self, end_chance: float) -> Tick:
        rng = self._rng
        tick = Tick()
        self._masks = {}
        for name, ids in self._ids.items():
            ends = rng.random(len(ids)) < end_chance
            ended = ids[ends]
            ids += len(ids) * self._teams * (ends & (rng.random(len(ids)) < 0.5))
            deciding = ids[rng.random(len(ids)) < 0.8]
            status = [*rng.choice([Status.TERMINATED, Status.TRUNCATED], len(ended)), *[0] * len(deciding)]
            if not status:
                continue
            tick.steps[name] = steps = mock_steps(self.specs[name], [*ended, *deciding], status, rng)
            steps.team = steps.agent % self._teams
            steps.group = (steps.team + 1) * self._grouped
            steps.group_reward = (rng.normal(size=self._teams)[steps.team] * self._grouped).astype(np.float32)
            if len(deciding):
                self._masks[name] = steps.mask[len(ended) :]
        return tick
