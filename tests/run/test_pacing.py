"""Updates fill the game's frames, and keep it waiting 40 ms a frame at most. The clock is simulated."""

from types import SimpleNamespace

import numpy as np
import pytest

import rltrain
from helpers import saved, small
from rltrain.run.pacing import ticks_per_frame
from rltrain_mocks import MockEnv, mock_spec

UPDATE = 0.01  # seconds


class RemoteGame(MockEnv):
    """A game in another process. A tick takes 1 ms, and each `burst` ticks it renders for `render` seconds."""

    def __init__(self, agents, render, burst=1):
        super().__init__({"Toy": mock_spec("continuous", [(2,)])}, agents)
        self.render_seconds, self.burst = render, burst
        self.now = self.ready_at = self.ticks = 0
        self.frames = []  # when each was rendered

    def send(self, actions):
        super().send(actions)
        self.ticks += 1
        renders = self.ticks % self.burst < 1
        self.game_seconds = 0.001 + renders * self.render_seconds
        self.ready_at = self.now + self.game_seconds
        self.frames += [self.ready_at] * renders

    def is_ready(self):
        return self.now >= self.ready_at

    def receive(self):
        self.now = max(self.now, self.ready_at)
        return super().receive()


def train(mocker, game, steps, **pace):
    def update(_):
        game.now += UPDATE
        return []

    mocker.patch("rltrain.algorithms.sac.SAC._gradient_step", update)
    mocker.patch("rltrain.run.learner.time", SimpleNamespace(perf_counter=lambda: game.now))
    mocker.patch("rltrain.play.sampler.time", SimpleNamespace(perf_counter=lambda: game.now))
    behavior = small(trainer_type="sac", hyperparameters={"buffer_size": 5000, **pace}, max_steps=steps)
    rltrain.train({"behaviors": {"Toy": behavior | {"summary_freq": steps}}, "evaluation": {"automatic": False}}, game)


@pytest.mark.parametrize(("render", "updates"), [(0, 1), (0.015, 2)])
def test_updates_fill_the_time_of_a_tick(mocker, render, updates):
    game = RemoteGame(6, render)
    train(mocker, game, 1200, steps_per_update=20, max_updates_per_step=1)
    assert saved().trainer["updates"] / game.ticks == pytest.approx(updates, rel=0.05)


def test_a_slow_game_gets_no_more_than_max_updates_per_step(mocker):
    train(mocker, RemoteGame(6, render=0.2), 1200, steps_per_update=20, max_updates_per_step=0.5)
    assert saved().trainer["updates"] / saved().step == pytest.approx(0.5, rel=0.05)


@pytest.mark.parametrize("burst", [1, 10 / 3, 50 / 3])
def test_a_rendered_frame_waits_for_its_budget_and_no_longer(mocker, burst):
    game = RemoteGame(10, render=0.009, burst=burst)  # each tick calls for about 80 ms of updates
    train(mocker, game, 5000, steps_per_update=1, max_updates_per_step=2)
    gaps = np.diff(game.frames[-10:])
    assert 0.035 < gaps.mean() < 0.04 + 0.009 + 0.001 * burst + 0.005
    assert gaps.max() < 0.08


@pytest.mark.parametrize("burst", [1, 10 / 3, 25 / 3, 50 / 3])
def test_bursts_are_found_among_noise_and_pauses(burst):
    rng = np.random.default_rng(0)
    for _ in range(20):
        renders = np.diff(np.floor((np.arange(257) + rng.uniform(0, 50)) / burst))
        durations = 0.009 * renders + rng.exponential(0.0005, 256) + 0.05 * (rng.random(256) < 0.01)
        assert abs(ticks_per_frame(durations) - burst) < 1


def test_a_drift_is_no_burst():
    assert ticks_per_frame(np.linspace(0.01, 0.05, 256)) == 1


@pytest.mark.parametrize(("pace", "ratio"), [({}, 1), ({"max_updates_per_step": 1}, 3)])
def test_only_a_paced_run_lets_a_quick_build_step_ahead_of_a_slow_one(pace, ratio):
    games = []

    class Build(RemoteGame):
        def is_ready(self):  # the second build needs as long for one step as the first for three
            return self is games[0] or games[0].ticks >= 3 * self.ticks

    def start():
        games.append(Build(2, render=0))
        return games[-1]

    behavior = small(trainer_type="sac", hyperparameters={"steps_per_update": 50, **pace}, max_steps=400)
    config = {"behaviors": {"Toy": behavior}, "env_settings": {"num_envs": 2}, "evaluation": {"automatic": False}}
    rltrain.train(config, start)
    assert games[0].ticks / games[1].ticks == pytest.approx(ratio, rel=0.1)
