"""Evaluations and GIFs during training."""

import numpy as np
import pytest
import torch
from PIL import Image

import rltrain
from helpers import REACH, RUN, saved, scalars, small, write_config
from toy_envs import Script

pytestmark = pytest.mark.slow


def test_periodic_evaluation_leaves_training_as_it_was(cli):
    config = write_config(network_settings={"normalize": True})
    cli(config, *REACH, "--run-id", "plain")
    cli(
        config,
        *REACH,
        "--set",
        "evaluation={every_steps: 120, episodes: 5, deterministic: false, gif_every_steps: 240}",
    )
    torch.testing.assert_close(saved().trainer, saved(run="results/plain").trainer, rtol=0, atol=0)
    curves = scalars(RUN / "Toy")
    steps, scores = zip(*curves.pop("Evaluation/Cumulative Reward"), strict=True)
    assert steps == (120, 240)
    assert saved(which="best").step == steps[np.argmax(scores)]
    assert curves["Environment/Cumulative Reward"] == scalars("results/plain/Toy")["Environment/Cumulative Reward"]
    assert Image.open(RUN / "Toy/Toy-240.gif").is_animated


def test_periodic_evaluation_on_unity_has_a_player_of_its_own(cli, standin):
    config = write_config(None, top={"evaluation": {"every_steps": 200, "episodes": 5}}, max_steps=700)
    code, out, err = cli(config, "--env", standin, "--env-args", "--scene", "irregular")
    assert code == 0
    assert err.count("connected, with") == 2
    assert "Steerer: step" in out
    assert out.count("evaluation") == 8  # three times for each of two behaviors, and at the end
    assert "need --env" in cli(config, "--force", "--set", "evaluation.gif_every_steps=200").err


def test_an_episode_that_never_ends_stops_an_evaluation_but_not_the_training(mocker, caplog):
    mocker.patch("rltrain.play.playback.MAX_EPISODE_TICKS", 50)
    rltrain.train({"behaviors": {"Toy": small()}, "evaluation": {"every_steps": 200}}, lambda: Script(length=-1))
    assert saved().step == 320
    assert "has not ended in 50 steps" in caplog.text


def test_an_env_that_cannot_be_drawn_does_not_end_the_training(cli, mocker):
    mocker.patch("rltrain_mocks.tasks.Reach.render", side_effect=OSError("no display"))
    code, _, err = cli(write_config(top={"evaluation": {"gif_every_steps": 200}}), *REACH)
    assert code == 0
    assert "cannot be drawn: no display" in err
    assert saved().step == 300
