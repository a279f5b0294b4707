"""Behavioral cloning, as a trainer and beside another one."""

from pathlib import Path

import pytest
from pytest import approx

from by_hand import LINE
from helpers import RUN, make_trainer, scalars, write_config
from recordings import recording
from rltrain.demos.demonstrations import Demonstrations
from rltrain.play.actor import Actor
from rltrain_mocks import mock_steps
from rltrain_mocks.suite import write_toy_demo


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["ppo", "sac", "ddpg"])
def test_a_demonstrated_action_reaches_the_env_at_its_own_scale(kind):
    shown = {"a": Demonstrations([recording(status=[0] * 65, value=0.9)], LINE)}
    cloning = {"demo_path": "a", "num_epoch": 250}
    trainer = make_trainer(kind, LINE, shown, behavioral_cloning=cloning, hyperparameters={"learning_rate": 0.01})
    trainer.cloner.update(0)
    sent = Actor(trainer.policy).act(trainer.policy, mock_steps(LINE, 65), True, False).env_continuous
    assert sent.mean() == approx(0.9, abs=0.03)


def test_the_cloning_block_anneals_and_caps_its_epochs():
    shown = {"a": Demonstrations([recording(status=[0] * 200)], LINE)}
    cloning = {"demo_path": "a", "steps": 100, "strength": 0.5, "samples_per_update": 64}
    cloner = make_trainer("ppo", LINE, shown, behavioral_cloning=cloning).cloner
    assert len(cloner.update(75)) == 3 * 2
    assert cloner.optimizer.learning_rate == approx(3e-4 * 0.5 * 0.25)
    assert cloner.update(100) == [{"Losses/Pretraining Loss": 0}]


@pytest.mark.slow
def test_bc_starts_no_environment_and_reports_a_held_out_score(cli):
    settings = {"demo_path": str(write_toy_demo(Path("toy.demo"), "hybrid")), "learning_rate": 0.01}
    config = write_config(trainer_type="bc", hyperparameters=settings, max_steps=8000, summary_freq=4000)
    code, out, _ = cli(config, "--env", "no-such-build")
    last = {tag: values[-1][1] for tag, values in scalars(RUN / "Toy").items()}
    assert code == 0
    assert "held-out accuracy 1.000" in out
    assert (RUN / "Toy.onnx").exists()
    assert last["Held-out/Squared Error"] < last["Held-out/Constant Squared Error"] / 10
    assert last["Held-out/Constant Accuracy"] < 0.7
