"""NaN from an environment costs only its own step, and NaN from a policy reaches nothing."""

import numpy as np
import pytest

import rltrain
from helpers import RUN, saved, scalars, small
from rltrain_mocks.tasks import Reach
from toy_envs import Script

pytestmark = pytest.mark.slow


class Flaky(Script):
    def __init__(self, period, length=-1):
        super().__init__(length)
        self.period = period

    def step(self, action):
        observation, *rest = super().step(action)
        if self.total > 5000:
            raise rltrain.Stopped
        return observation * (np.nan if self.total % self.period == 0 else 0), *rest


@pytest.mark.parametrize("kind", ["ppo", "poca", "reinforce"])
@pytest.mark.parametrize("length", [-1, 50])  # in the middle of an episode, and on each ending
def test_an_occasional_nan_loses_only_its_own_steps(capsys, kind, length):
    env = Flaky(50, length)
    rltrain.train({"behaviors": {"Toy": small(trainer_type=kind, time_horizon=64)}}, lambda: env)
    assert saved().step >= 300
    assert env.total - saved().step <= 2 * (env.total // 50)  # the step into the NaN, and the one out of it
    assert saved().trainer["updates"] >= 3
    assert scalars(RUN / "Toy")["Environment/Skipped Steps"][0][1] >= 2
    assert "skipped for NaN" in capsys.readouterr().out


def test_a_run_through_which_no_step_gets_stops_with_the_cause():
    with pytest.raises(rltrain.RltrainError, match="no step is usable"):
        rltrain.train({"behaviors": {"Toy": small()}}, lambda: Flaky(2))


@pytest.mark.parametrize("kind", ["ppo", "sac"])
def test_a_diverged_policy_neither_acts_nor_is_saved(kind):
    class Checking(Reach):
        def step(self, action):
            assert np.isfinite(action).all()
            return super().step(action)

    settings = {"hyperparameters": {"learning_rate": 1e20}, "network_settings": {"num_layers": 3}}
    config = {"behaviors": {"Toy": small(trainer_type=kind, checkpoint_interval=10, **settings)}}
    with pytest.raises(rltrain.RltrainError, match="lower learning_rate"):
        rltrain.train(config | {"env_settings": {"seed": 0}}, Checking)
    assert saved().trainer["updates"] == 0
