"""The reward signals, by hand and in whole runs."""

import math
from pathlib import Path

import numpy as np
import pytest
import torch
from pytest import approx

import rltrain
from by_hand import LINE
from helpers import RUN, answer_with, batch_of, fill, make_trainer, saved, scalars, small
from recordings import recording
from rltrain import ActionSpec, Batch
from rltrain.demos.demonstrations import Demonstrations
from rltrain_mocks import mock_spec
from rltrain_mocks.suite import write_toy_demo


def test_curiosity_predicts_the_action_that_the_environment_got():
    trainer = make_trainer("ppo", LINE, reward_signals={"curiosity": {}})
    curiosity = trainer.signals.signal_curiosity
    answer_with(curiosity.inverse_model[1], 0.0)
    _, stats = curiosity.loss(batch_of(trainer, 1, continuous=[[1.5]], env_continuous=[[0.5]]))
    assert stats["Losses/Curiosity Inverse Loss"] == 0.25


def signal_of(name, spec=LINE, **settings):
    shown = {"a": Demonstrations([recording(spec, [0] * 9, 0.9)], spec)}
    trainer = make_trainer(
        "ppo", spec, shown, reward_signals={name: settings | ({"demo_path": "a"} if name == "gail" else {})}
    )
    return fill(trainer, 3), trainer.signals.members[0], Batch(trainer.buffer, np.arange(8))


def test_curiosity_by_hand():
    _, signal, batch = signal_of(
        "curiosity", strength=0.5, learning_rate=0, network_settings={"hidden_units": 2, "normalize": True}
    )
    answer_with(signal.encoder.hidden.layers[-1], 0.0, 0.0)
    answer_with(signal.forward_model[1], 1.0, 1.0)
    answer_with(signal.inverse_model[1], 0.0)
    batch["env_continuous"] = torch.full((8, 1), 0.5)
    assert not signal.reward(batch).any()
    signal.update(batch)
    assert signal.loss(batch)[0].item() == approx(10 * (0.2 * 1 + 0.8 * 0.25))
    assert signal.reward(batch).tolist() == [1] * 8
    answer_with(signal.forward_model[1], 9.0, 9.0)
    assert signal.reward(batch).tolist() == [2] * 8  # 1 after strength
    assert signal.encoder.normalizer.moments["0"].count == 9


def test_rnd_pays_less_for_what_it_has_seen_and_only_updates_move_its_normalizer():
    _, signal, batch = signal_of("rnd", learning_rate=1e-3, network_settings={"normalize": True, "hidden_units": 16})
    before = signal.reward(batch).mean()
    assert signal.target.normalizer.moments["0"].count == 1
    for _ in range(300):
        signal.update(batch)
    assert signal.reward(batch).mean() < before / 4


def test_gail_by_hand():
    _, signal, batch = signal_of("gail")
    answer_with(signal.head, math.log(3))  # D = 0.75, with no slope
    assert signal.reward(batch).tolist() == approx([-math.log(0.25)] * 8)
    total, _ = signal.loss(batch, signal.demonstrations.sample(8, signal.rng))
    assert total.item() == approx(-math.log(0.25) - math.log(0.75) + 10, abs=0.01)


def test_gails_penalty_covers_every_input_and_actions_are_on_the_envs_scale():
    trainer, signal, batch = signal_of("gail", mock_spec(ActionSpec(1), [(1,), (1,)]), use_actions=True)
    inputs = signal._inputs(batch)
    torch.testing.assert_close(inputs[-1][:, :1], trainer.policy.to_env_scale(batch.action.continuous))
    signal._discriminate = lambda mixed: (12 * mixed[1][:, 0] + 16 * mixed[2][:, 0], None)
    zeros = [torch.zeros_like(each) for each in inputs]
    assert signal._gradient_penalty(zeros, zeros).tolist() == approx([(5 - 1) ** 2] * 8)  # slopes of 3 and 4


def test_vails_multiplier_rises_while_the_bottleneck_leaks():
    _, signal, batch = signal_of("gail", use_vail=True, learning_rate=0)
    answer_with(signal.to_code, *[1.0] * 128)
    assert signal.update(batch)["Policy/GAIL Beta"].item() == approx(5e-4 * (128 - 0.5))


def test_reward_normalization_divides_by_the_root_mean_square():
    trainer = make_trainer("ppo", reward_signals={"extrinsic": {"normalize": True, "strength": 2}})
    assert trainer.signals.rewards(batch_of(trainer, 2, reward=[10, 70]))[:, 0].tolist() == approx([0.4, 2.8])


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["ppo", "sac", "poca"])
def test_any_mix_of_signals_trains_without_the_extrinsic_one_and_resumes(kind):
    demo = str(write_toy_demo(Path("toy.demo"), "hybrid"))
    tiny = {"network_settings": {"hidden_units": 8}}
    signals = {
        "curiosity": tiny,
        "rnd": tiny,
        "gail": tiny | {"demo_path": demo, "use_actions": True, "use_vail": True},
    }
    pace = {"steps_per_update": 16} if kind == "sac" else {}
    behavior = small(
        trainer_type=kind, reward_signals=signals, behavioral_cloning={"demo_path": demo}, hyperparameters=pace
    )
    rltrain.train({"behaviors": {"Toy": behavior}}, "toy:hybrid")
    tags = ["Environment/Cumulative Reward", "Policy/Gail Reward", "Policy/Curiosity Reward", "Policy/Rnd Reward"]
    tags += [f"Losses/{name} Loss" for name in ("GAIL", "GAIL KL", "RND", "Curiosity Inverse", "Pretraining")]
    assert set(tags) <= set(scalars(RUN / "Toy"))

    first = saved().trainer
    reordered = behavior | {"reward_signals": dict(reversed(signals.items())), "max_steps": 1}
    (RUN / "Toy.onnx").unlink()  # so that it is saved anew
    rltrain.train({"behaviors": {"Toy": reordered}}, "toy:hybrid", overrides={"checkpoint_settings.resume": True})
    assert {"cloner", "signal_gail.optimizer", "signal_rnd.optimizer", "signal_curiosity.optimizer"} <= set(first)
    torch.testing.assert_close(saved().trainer, first)
