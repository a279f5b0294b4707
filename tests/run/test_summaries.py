"""Which summary a number lands in."""

import rltrain
from helpers import RUN, scalars, small
from rltrain_mocks import MockEnv, mock_spec


class Counting(MockEnv):
    """Reports a 1 in each tick, to be summed."""

    def step(self, actions):
        tick = super().step(actions)
        tick.stats.append(("Scene/Ticks", 1.0, "sum"))
        return tick


def test_an_envs_stats_are_summarized_with_the_steps_of_their_tick(mocker):
    observe = mocker.spy(rltrain.OnPolicyTrainer, "observe")
    rltrain.train({"behaviors": {"Toy": small()}}, lambda: Counting({"Toy": mock_spec()}, agents=20))
    counted = sum(value for _, value in scalars(RUN / "Toy")["Scene/Ticks"])
    assert counted == observe.call_count - 1  # the reset reports none
