"""Minari datasets serve as demos."""

import warnings

import gymnasium
import numpy as np
import pytest

from rltrain import UserError
from rltrain.demos.demonstrations import Demonstrations
from rltrain.demos.loading import read_recordings

pytestmark = pytest.mark.slow


def test_minari_datasets_are_demos(monkeypatch, tmp_path):
    minari = pytest.importorskip("minari")
    monkeypatch.setenv("MINARI_DATASETS_PATH", str(tmp_path))
    env = minari.DataCollector(gymnasium.make("Pendulum-v1", max_episode_steps=5))
    for seed in range(2):
        env.reset(seed=seed)
        for _ in range(5):
            env.step(np.float32([1.0]))
    with warnings.catch_warnings(action="ignore"):
        env.create_dataset("swing/half-v0")
    recordings = read_recordings("minari:swing/half-v0")
    shown = Demonstrations(recordings, recordings[0].spec)
    assert shown["env_continuous"][shown.transitions, 0].tolist() == [0.5] * 10  # of bounds of -2 to 2
    with pytest.raises(UserError, match="minari download"):
        read_recordings("minari:no/such-v0")
