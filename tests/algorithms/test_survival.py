"""Every trainer learns to stay alive."""

from pathlib import Path

import numpy as np
import pytest

from rltrain import Actions, ActionSpec, Steps
from rltrain.demos import demo_file
from rltrain.demos.demonstrations import Recording
from survival import Survival, share_of_best_return

pytestmark = pytest.mark.slow

HYBRID = ActionSpec(1, (3, 3))


def write_demo(steps=200):
    task = Survival(HYBRID, agents=1)
    seen = []
    taken = []
    for _ in range(steps):
        seen.append(task.deciding())
        taken.append(task.safe_actions())
    actions = Actions(*map(np.concatenate, zip(*taken, strict=True)))
    Path("safe.demo").write_bytes(demo_file.to_bytes(Recording("Toy", task.spec, Steps.concatenate(seen), actions)))
    return "safe.demo"


@pytest.mark.parametrize(
    ("kind", "actions", "steps", "settings"),
    [
        *[(kind, HYBRID, 4000, {}) for kind in ("ppo", "poca", "a2s")],
        *[(kind, HYBRID, 8000, {}) for kind in ("a2c", "a3c", "reinforce")],
        ("sac", ActionSpec(0, (3, 3)), 4000, {"init_entcoef": 0.001}),
        ("sac", HYBRID, 4000, {"init_entcoef": 0.001}),
        ("ddpg", ActionSpec(1), 4000, {"twin_critics": True, "learning_rate": 1e-3, "critic_learning_rate": 5e-3}),
        ("d4pg", ActionSpec(1), 4000, {"twin_critics": True, "v_min": 0, "v_max": 0.1, "num_atoms": 11}),
    ],
)
def test_it_learns_to_stay_alive(kind, actions, steps, settings):
    assert share_of_best_return(kind, actions, steps, **settings) > 0.9


def test_cloning_learns_to_stay_alive():
    assert share_of_best_return("bc", HYBRID, 8000, demo_path=write_demo()) > 0.9
