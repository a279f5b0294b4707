"""The progress of an evaluation."""

import threading

from helpers import make_trainer, write_config
from rltrain.config.loading import load_config
from rltrain.play.evaluation import evaluate
from rltrain.play.playback import separate_sampler
from rltrain.play.sampler import Task
from rltrain.run.hooks.evaluations import Activity, WatchedPlayback
from rltrain_mocks import MockEnv, mock_spec


def test_an_evaluation_counts_its_episodes_and_steps():
    activity = Activity(episodes=7)
    assert str(activity) == "Evaluating: starting its environment."
    with separate_sampler(
        load_config(write_config()), lambda: MockEnv({"Toy": mock_spec()}), threading.Event()
    ) as sampler:
        playback = WatchedPlayback(activity, lambda: False, sampler, {"Toy": make_trainer("ppo").policy}, Task(), True)
        evaluate(playback, 7, activity.note_progress)
    assert activity.ticks > 1
    assert str(activity) == f"Evaluating: 7 of 7 episodes, {activity.ticks} steps played."
