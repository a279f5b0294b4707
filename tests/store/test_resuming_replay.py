"""A resumed off-policy run never learns from a replay that is nearly empty."""

import numpy as np
import pytest

from helpers import RUN, fill, longer, make_trainer, saved, write_config
from rltrain_mocks import mock_spec

TOY = ("--env", "toy:continuous", "--seed", 1)
REPLAY = RUN / "Toy" / "last_replay_buffer.npz"
SETTINGS = {"buffer_size": 5000, "buffer_init_steps": 32, "steps_per_update": 50}


@pytest.mark.parametrize("kind", ["sac", "nsac", "ddpg", "d4pg"])
def test_replay_is_kept_by_default(cli, kind):
    cli(write_config(trainer_type=kind, hyperparameters=SETTINGS, max_steps=600), *TOY)
    updates, rewards = saved().trainer["updates"], np.load(REPLAY)["reward"]
    cli(*longer(700))
    assert saved().trainer["updates"] >= updates + 2
    assert np.load(REPLAY)["reward"][: len(rewards) // 2].tolist() == rewards[: len(rewards) // 2].tolist()


@pytest.mark.parametrize("change", ["env_settings.env_kwargs.delay=1", "environment_parameters.bonus=2"])
def test_replay_is_left_out_if_the_game_has_other_settings(cli, change):
    cli(write_config(trainer_type="sac", hyperparameters=SETTINGS, max_steps=600), *TOY)
    before = saved().step
    assert cli(*longer(700), "--set", change).code == 0
    assert (np.load(REPLAY)["next"] >= 0).sum() == saved().step - before


def test_that_replay_does_not_come_back_after_a_kill(cli, mocker):
    cli(write_config(trainer_type="sac", hyperparameters=SETTINGS, max_steps=100), *TOY)
    assert REPLAY.exists()
    mocker.patch("rltrain.store.saver.Saver.save_replay")  # as if killed before the next save
    assert cli(*longer(200), "--set", "env_settings.env_kwargs.delay=1").code == 0
    assert not REPLAY.exists()


@pytest.mark.parametrize(
    ("steps", "buffer_size", "refill"), [(3000, 50_000, 1500), (3000, 1000, 1000), (900_000, 50_000, 25_000)]
)
def test_a_lost_replay_is_refilled_before_any_update(steps, buffer_size, refill):
    spec = mock_spec("continuous", [(2,)])
    trainer = make_trainer("sac", spec, hyperparameters=SETTINGS | {"buffer_size": buffer_size})
    trainer.steps, trainer.updates = steps, 100
    assert not fill(trainer, refill // 100 - 1, agents=100).is_ready()
    assert fill(trainer, 1, agents=100).is_ready()
