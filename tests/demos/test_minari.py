"""Minari datasets serve as demos."""

import warnings

import gymnasium
import numpy as np
import pytest

from rltrain import UserError
from rltrain.demos.demonstrations import Demonstrations
from rltrain.demos.sources import read_recordings

pytestmark = pytest.mark.slow


def test_minari_datasets_are_demos(monkeypatch, tmp_path):
    minari = pytest.importorskip("minari")
    monkeypatch.setenv("MINARI_DATASETS_PATH", str(tmp_path))
    episode = minari.data_collector.EpisodeBuffer(  # its DataCollector would need half a gigabyte of JAX
        observations=np.zeros((6, 3), np.float32),
        actions=np.ones((5, 1), np.float32),
        rewards=[0.0] * 5,
        terminations=[False] * 5,
        truncations=[False] * 4 + [True],
        infos={},
    )
    with warnings.catch_warnings(action="ignore"):
        minari.create_dataset_from_buffers("swing/half-v0", [episode] * 2, gymnasium.make("Pendulum-v1"))
    recordings = read_recordings("minari:swing/half-v0")
    shown = Demonstrations(recordings, recordings[0].spec)
    assert shown["env_continuous"][shown.transitions, 0].tolist() == [0.5] * 10  # of bounds of -2 to 2
    with pytest.raises(UserError, match="minari download"):
        read_recordings("minari:no/such-v0")
