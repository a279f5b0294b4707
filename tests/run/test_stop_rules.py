"""The rules that end a run before `max_steps`."""

import json

import pytest

from helpers import RUN, saved
from hill import train


@pytest.mark.parametrize(("rule", "step"), [({"reward": -600}, 200), ({"steps_without_improvement": 200}, 500)])
def test_stop_rules(rule, step):
    train(stop=rule)
    assert saved().step == step


def test_stopping_after_a_time():
    train(stop={"minutes": 0.01}, max_steps=10**9, summary_freq=10**9, checkpoint_interval=10**9)
    assert 0.5 < json.loads((RUN / "run_logs/timers.json").read_text())["total"] < 30
