"""`--inference` plays and does not learn."""

import signal

import pytest

import rltrain
from helpers import RUN, TOY, contents, small, wait_until, write_config
from rltrain_mocks import mock_spec


@pytest.mark.slow
def test_inference_without_a_config_plays_the_runs_own_model_however_it_was_trained(cli, mocker):
    assert cli(write_config(), *TOY, "--run-id", "old").code == 0
    assert cli(write_config(), *TOY, "--initialize-from", "old", "--workers", 1).code == 0
    watch = mocker.patch("rltrain.tools.inference.watch")
    assert cli("--inference").code == 0
    settings = watch.call_args.args[0].config.checkpoint_settings
    assert settings.resume
    assert settings.initialize_from is None


def test_inference_plays_until_stopped_and_writes_nothing(cli, spawn):
    cli(config := write_config(), *TOY)
    before = contents(RUN)
    run = spawn(config, *TOY, "--resume", "--inference")
    wait_until(lambda: run.output.count("Not training") > 5)
    run.press(signal.SIGINT)
    assert run.finish() == 0
    assert "from step 304" in run.output
    assert contents(RUN) == before


def test_a_behavior_without_an_entry_is_shown_among_all_of_the_envs(mock_env):
    env = mock_env({"Left": mock_spec(), "Right": mock_spec()})
    rltrain.train({"default_settings": small(max_steps=10)}, env)
    with pytest.raises(rltrain.UserError, match=r"The environment has \['Left', 'Right'\]") as refusal:
        rltrain.train({"behaviors": {"Left": small()}, "checkpoint_settings": {"inference": True}}, env)
    assert "Did you mean" not in str(refusal.value)
