"""Between the numbered checkpoints, `checkpoint.pt` is saved every few minutes."""

import pytest
import torch

import rltrain
from helpers import RUN, saved, small
from rltrain.store import checkpoint
from rltrain_mocks.suite import assert_onnx_matches_policy
from toy_envs import Script


@pytest.fixture
def train(mocker):
    """Each step takes 10 s, so five minutes are 30 steps. A crash leaves no time to save."""
    clock = mocker.patch("rltrain.run.hooks.saving.time").monotonic
    clock.return_value = 0

    def run(crash_at=None, max_steps=100, callbacks=(), **saving):
        def reward(env):
            clock.return_value += 10
            if env.total == crash_at:
                raise KeyboardInterrupt
            return float(env.action)

        behavior = small(max_steps=max_steps, checkpoint_interval=50, keep_checkpoints=2)
        config = {"behaviors": {"Toy": behavior}, "checkpoint_settings": saving, "env_settings": {"seed": 1}}
        rltrain.train(config, lambda: Script(reward=reward), callbacks=callbacks)

    return run


def test_a_crash_costs_five_minutes_at_most(train):
    with pytest.raises(KeyboardInterrupt):
        train(crash_at=95)
    assert saved().step == 80  # five minutes after the numbered one
    assert list(checkpoint.numbered(RUN / "Toy")) == [50]
    assert_onnx_matches_policy(RUN / "Toy.onnx", saved().policy())


def test_it_changes_neither_the_numbered_checkpoints_nor_what_is_learned(train):
    by_the_clock = []

    class Listener(rltrain.Callback):
        def on_checkpoint(self, behavior, step, path):
            if path.name == "checkpoint.pt":
                by_the_clock.append(step)

    train(max_steps=140, callbacks=[Listener()], save_every_minutes=0, run_id="off")
    assert by_the_clock == []
    train(max_steps=140, callbacks=[Listener()], save_every_minutes=10 / 3)
    assert by_the_clock == [20, 40, 70, 90, 120, 140]
    assert list(checkpoint.numbered(RUN / "Toy")) == [100, 140]
    torch.testing.assert_close(saved().trainer, saved(run="results/off").trainer, rtol=0, atol=0)


def test_a_rollback_keeps_what_only_the_clock_had_saved(train):
    with pytest.raises(KeyboardInterrupt):
        train(crash_at=95)
    train(max_steps=60, resume=True, checkpoint="50")
    assert checkpoint.load(RUN / "Toy/abandoned-1").step == 80
    assert saved().step == 60
