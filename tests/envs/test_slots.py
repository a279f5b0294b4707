"""Agent ids become dense slots."""

import numpy as np

from rltrain.envs.pool import Slots


def test_slots_stay_dense_as_ids_keep_changing():
    slots = Slots()
    assert slots.assign(0, np.array([50, 60]), 0).tolist() == [0, 1]
    assert slots.assign(1, np.array([50]), 0).tolist() == [2]  # ids collide between players
    assert slots.assign(0, np.array([60, 99, 60]), 2).tolist() == [1, -1, 1]  # 99 never decided
    for agent in range(60, 1000):
        slots.end_tick()
        assert slots.assign(0, np.array([agent, agent + 1]), 1).max() <= 3
