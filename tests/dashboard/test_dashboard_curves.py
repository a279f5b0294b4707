"""The curves that the page is given."""

import numpy as np

from rltrain import Summary
from rltrain.report import stats
from rltrain.report.curves import MAX_POINTS, Curves
from rltrain.report.tensorboard import TensorBoardWriter


def write(folder, steps, scalars):
    writer = TensorBoardWriter("Toy", folder, steps[0] - 10)
    for step in steps:
        writer.write(Summary(step, scalars))
    writer.close()


def test_a_long_run_keeps_points_all_along():
    curves = Curves()
    for step in [*range(0, 10**6, 5000), *range(10**6, 10**6 + 50_000, 10)]:  # summaries, then live points
        curves.add("Reward", step, 1.0)
    steps = [step for step, _ in curves.points["Reward"]]
    assert len(steps) <= MAX_POINTS
    assert steps[0] == 0
    assert steps[-1] == 10**6 + 49_990
    assert np.diff(steps).max() <= 10_000


def test_history_has_the_group_reward_and_leaves_out_abandoned_steps(tmp_path):
    write(tmp_path, [10, 20, 30], {stats.REWARD: 1, stats.GROUP_REWARD: 2})
    write(tmp_path, [20, 30], {stats.REWARD: 5, "Losses/Value Loss": float("nan")})
    curves = Curves()
    curves.add_history(tmp_path, last_step=25)
    assert curves.points == {"Reward": [(10, 3), (20, 5)]}
