"""The rules that end a run before `max_steps`."""

import pytest

from helpers import saved
from hill import train


@pytest.mark.parametrize(("rule", "step"), [({"reward": -600}, 200), ({"steps_without_improvement": 200}, 500)])
def test_stop_rules(rule, step):
    train(stop=rule)
    assert saved().step == step


def test_stopping_after_a_time(mocker):
    clock = mocker.patch("rltrain.run.scores.time").monotonic
    clock.return_value = 0

    def takes_a_second(env):
        clock.return_value += 1
        return 0.0

    train(takes_a_second, stop={"minutes": 2}, summary_freq=10**9, checkpoint_interval=10**9)
    assert saved().step == pytest.approx(120, abs=1)
