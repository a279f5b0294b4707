"""The running normalizer of observations."""

import math

import torch
from pytest import approx

from helpers import make_trainer
from rltrain_mocks import mock_spec


def test_the_normalizer_starts_from_one_sample_and_clamps():
    normalizer = make_trainer(
        "ppo", mock_spec(sensors=[(1,), "image"]), network_settings={"normalize": True}
    ).policy.body.normalizer
    normalizer.update({0: torch.tensor([[3.0]])})
    normalizer.update({0: torch.tensor([[6.0]])})
    vector, image = normalizer([torch.tensor([[4.0], [1e3]]), torch.tensor([51], dtype=torch.uint8)])
    assert vector[:, 0].tolist() == approx([(4 - 3) / math.sqrt((1 + 9 + 0 + 9) / 3), 5])
    assert image.item() == approx(0.2)
