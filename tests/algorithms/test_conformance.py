"""Every built-in trainer passes the suite that plugin authors get."""

import numpy as np
import pytest

import rltrain_mocks
from rltrain import registry

pytestmark = pytest.mark.slow

TestPPO = rltrain_mocks.conformance("ppo")
TestPOCA = rltrain_mocks.conformance("poca")
TestSAC = rltrain_mocks.conformance("sac", init_entcoef=0.02)
TestNSAC = rltrain_mocks.conformance("nsac", steps=4000, critic_units=32)
TestBC = rltrain_mocks.conformance("bc", steps=20_000)
TestA2C = rltrain_mocks.conformance("a2c", steps=12_000)
TestA3C = rltrain_mocks.conformance("a3c", steps=12_000)
TestReinforce = rltrain_mocks.conformance("reinforce", steps=12_000)
TestDDPG = rltrain_mocks.conformance("ddpg")
TestD4PG = rltrain_mocks.conformance("d4pg", v_min=-1, v_max=1)
TestA2S = rltrain_mocks.conformance("a2s", steps=12_000)  # a share of them is random


def test_no_built_in_is_left_out():
    built_in = {
        each.name for each in registry.survey() if each.kind == "trainers" and each.package.startswith("rltrain ")
    }
    assert built_in == {suite.trainer_type for name, suite in globals().items() if name.startswith("Test")}


@pytest.mark.parametrize(
    ("going_on", "at_the_end"), [(0, 0), (-0.99, 0), (0.99, 0.99)], ids=["zero", "negated", "across endings"]
)
def test_a_broken_bootstrap_fails(going_on, at_the_end, monkeypatch, tmp_path):
    monkeypatch.setattr(
        "rltrain.rewards.reward_signal.RewardSignals.discounts",
        lambda _, is_true_end: np.where(is_true_end, at_the_end, going_on)[:, None].astype(np.float32),
    )
    with pytest.raises(AssertionError, match="small reward at once"):
        TestDDPG().test_waits_for_a_delayed_reward(tmp_path)
