"""Which model is kept as the best."""

import pytest

from helpers import RUN, saved
from hill import train

pytestmark = pytest.mark.slow


def test_the_best_model_is_the_peaks_and_outlives_rotation_and_resume():
    train()
    best = (RUN / "Toy/best.pt").read_bytes()
    assert saved(which="best").step == 300
    assert saved().step == 700
    assert (RUN / "Toy/best.onnx").exists()
    train(lambda env: -50.0, {"checkpoint_settings.resume": True}, max_steps=1000)
    assert (RUN / "Toy/best.pt").read_bytes() == best
    assert saved().step == 1000
    train(
        lambda env: 1.0, {"checkpoint_settings.resume": True, "checkpoint_settings.checkpoint": "best"}, max_steps=500
    )
    assert saved(which="best").step == 400
    assert saved().step == 500
    assert (RUN / "Toy/abandoned-1/Toy-1000.pt").exists()


def test_a_few_lucky_episodes_are_not_the_best():
    train(
        lambda env: 100.0 if env.total <= 5 else 20.0 * (env.total > 200),
        score_episodes=50,
        summary_freq=5,
        max_steps=300,
    )
    assert saved(which="best").step == 250  # the first summary with ten good episodes behind it
