"""The progress of an evaluation."""

from helpers import make_trainer, write_config
from rltrain.config.loading import load_config
from rltrain.play.evaluation import evaluate
from rltrain.play.messages import Task
from rltrain.play.playback import Playback, playing
from rltrain.run.hooks.evaluations import Activity
from rltrain_mocks import MockEnv, mock_spec


def test_an_evaluation_counts_its_episodes_and_steps():
    activity = Activity(episodes=7)
    assert str(activity) == "Evaluating: starting its environment."
    with playing(load_config(write_config()), lambda: MockEnv({"Toy": mock_spec()})) as sampler:
        policies = {"Toy": make_trainer("ppo").policy}
        playback = Playback(sampler, policies, Task(), True, watch=lambda rollout: activity.note_tick())
        evaluate(playback, 7, activity.note_progress)
    assert activity.ticks > 1
    assert str(activity) == f"Evaluating: 7 of 7 episodes, {activity.ticks} steps played."
