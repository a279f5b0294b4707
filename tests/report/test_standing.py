"""The reward, the pace and the time left that the terminal and the dashboard show."""

from types import SimpleNamespace

import numpy as np
import pytest

from helpers import make_trainer
from rltrain import Summary
from rltrain.play.messages import Block
from rltrain.report.display import Display
from rltrain.run.behavior import Behavior
from rltrain.run.hooks.self_play import SelfPlay
from rltrain.run.hooks.summaries import Gauge, Summaries


class Run:
    """A behavior whose steps and seconds the test hands out."""

    def __init__(self, monkeypatch, **settings):
        self.now = 0
        monkeypatch.setattr("rltrain.run.scores.time", SimpleNamespace(monotonic=lambda: self.now))
        self.behavior = Behavior("Toy", make_trainer("ppo", max_steps=100_000, **settings))
        self.gauge = Gauge(self.behavior)

    def train(self, seconds, pace):
        for _ in range(seconds):
            self.now += 1
            self.behavior.trainer.advance(pace)
            self.gauge.tick()

    def end_episode(self, reward):
        self.behavior.scores.add(np.array([reward]), step=self.behavior.steps)

    def line(self, capsys):
        display = Display()
        display.add("Toy", 100_000, plays=True)
        display.summary("Toy", self.gauge.read(), Summary(0, {}), [])
        return capsys.readouterr().out


def test_a_pause_does_not_lengthen_the_estimate(monkeypatch, capsys):
    run = Run(monkeypatch)
    run.train(10, pace=1000)
    with run.behavior.scores.clock.paused():
        run.now += 30
        assert run.gauge.read().seconds_left == 90
    run.train(10, pace=1000)
    assert run.line(capsys).endswith("1,000 steps/s, 0:01:20 left\n")


def test_a_quick_warm_up_is_forgotten(monkeypatch):
    run = Run(monkeypatch)
    run.train(2, pace=5000)
    run.train(10, pace=100)
    assert run.gauge.read().pace == 100


@pytest.mark.parametrize(
    ("stop", "expected"),
    [
        ({"minutes": 1}, ", 0:00:50 left"),
        ({"minutes": 5}, ", 0:01:30 left"),
        ({"reward": 0}, ", at most 0:01:30 left"),
        ({"minutes": 1, "steps_without_improvement": 500}, ", at most 0:00:50 left"),
    ],
)
def test_stop_rules_count(monkeypatch, capsys, stop, expected):
    run = Run(monkeypatch, stop=stop)
    run.train(10, pace=1000)
    assert expected in run.line(capsys)


def test_nothing_is_estimated_before_the_first_step_or_left_after_a_stop(monkeypatch):
    run = Run(monkeypatch)
    assert run.gauge.read().seconds_left is None
    run.behavior.is_stopped = True
    assert run.gauge.read().seconds_left == 0


def test_the_rules_say_when_they_would_apply(monkeypatch):
    scores = Run(monkeypatch, stop={"reward": 9, "steps_without_improvement": 500}).behavior.scores
    scores.track(1, step=700)
    expected = ["at a score of 9 in the last lesson", "at step 1,200 without a better score"]
    assert scores.describe_rules(is_last_lesson=False) == expected


def test_the_reward_of_long_episodes_is_that_of_the_last_summary_period(monkeypatch):
    run = Run(monkeypatch, summary_freq=2000)
    for reward in (-1500, -1200, -400, -130, -114):
        run.train(1, pace=1000)
        run.end_episode(reward)
    assert run.gauge.read().reward == -122
    run.train(5, pace=1000)  # in the middle of a still longer one
    assert run.gauge.read().reward == -122
    run.behavior.scores.start_over(run.behavior.steps)
    assert run.gauge.read().reward is None


def test_teams_that_take_turns_share_one_end_time(monkeypatch):
    now = SimpleNamespace(monotonic=lambda: 0)
    monkeypatch.setattr("rltrain.run.scores.time", now)
    striker, goalie = (
        Behavior(name, make_trainer("ppo", max_steps=1000, self_play={}), (team,)) for team, name in enumerate("SG")
    )
    self_play = SelfPlay(seed=0)
    summaries = Summaries(None, [], None, self_play)
    for hook in (self_play, summaries):
        hook.on_new_behaviors([striker, goalie])
    now.monotonic = lambda: 10
    striker.trainer.advance(200)  # 20 a second, and 10 a second for the goalie
    summaries.on_steps(goalie, Block("G", opponent_teams=np.ones(100)), None)
    standings = [summaries.standing(each) for each in (striker, goalie)]
    assert [each.seconds_left for each in standings] == [800 / 20 + 1000 / 10] * 2
    assert [each.turn for each in standings] == ["team 0 learns", "waits while team 0 learns"]
