"""The best model, evaluation, stop rules, GIFs and plots."""

import csv
import json
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image

import rltrain
from helpers import RUN, saved, scalars, small, write_config
from rltrain.play.evaluation import Score
from toy_envs import Script

REACH = ("--env", "gym:rltrain_mocks:Reach-v0", "--seed", 1)


def hill(env):
    return -abs(env.total - 300.0)


def train(reward=hill, overrides=None, **settings):
    behavior = small(
        **{"max_steps": 700, "score_episodes": 4, "checkpoint_interval": 100, "keep_checkpoints": 1} | settings
    )
    rltrain.train({"behaviors": {"Toy": behavior}}, lambda: Script(reward=reward), overrides=overrides)


def test_the_best_model_is_the_peaks_and_outlives_rotation_and_resume():
    train()
    best = (RUN / "Toy/best.pt").read_bytes()
    assert saved(which="best").step == 300
    assert saved().step == 700
    assert (RUN / "Toy/best.onnx").exists()
    train(lambda env: -50.0, {"checkpoint_settings.resume": True}, max_steps=1000)
    assert (RUN / "Toy/best.pt").read_bytes() == best
    assert saved().step == 1000
    train(
        lambda env: 1.0, {"checkpoint_settings.resume": True, "checkpoint_settings.checkpoint": "best"}, max_steps=500
    )
    assert saved(which="best").step == 400
    assert saved().step == 500
    assert (RUN / "Toy/abandoned-1/Toy-1000.pt").exists()


def test_a_few_lucky_episodes_are_not_the_best():
    train(
        lambda env: 100.0 if env.total <= 5 else 20.0 * (env.total > 200),
        score_episodes=50,
        summary_freq=5,
        max_steps=300,
    )
    assert saved(which="best").step == 250  # the first summary with ten good episodes behind it


@pytest.mark.parametrize(("rule", "step"), [({"reward": -600}, 200), ({"steps_without_improvement": 200}, 500)])
def test_stop_rules(rule, step):
    train(stop=rule)
    assert saved().step == step


def test_stopping_after_a_time():
    train(stop={"minutes": 0.01}, max_steps=10**9, summary_freq=10**9, checkpoint_interval=10**9)
    assert 0.5 < json.loads((RUN / "run_logs/timers.json").read_text())["total"] < 30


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
    assert out.count("evaluation") == 6
    assert "need --env" in cli(config, "--force").err


def test_the_interval_by_hand():
    assert Score.of([1.0, 2.0, 6.0]) == Score(3, pytest.approx(7**0.5), pytest.approx(4.303 * (7 / 3) ** 0.5), 3)
    assert Score.of([0.0, 2.0] * 5 + [1.0]).ci95 == pytest.approx(2.228 / 11**0.5, rel=1e-3)


def test_evaluation_is_not_biased_toward_short_episodes():
    train(max_steps=1)
    lengths = iter([1, 100] * 4)
    score = rltrain.evaluate(RUN, lambda: Script(next(lengths)), episodes=8, overrides={"env_settings.num_envs": 8})[
        "Toy"
    ]
    assert score.mean == 50.5
    assert score.episodes == 8


@pytest.mark.parametrize(
    "env",
    [
        REACH,
        ("--env", "pettingzoo:mpe2.simple_speaker_listener_v4"),
        (
            "--env",
            "rltrain-standin",
            "--env-args",
            "--scene",
            "cue",
            "--sensor",
            "entities",
            "--actions",
            "hybrid",
            "--package-version",
            "2.0.1",
        ),
    ],
    ids=["gym", "pettingzoo", "unity"],
)
def test_eval_gives_the_same_score_for_the_checkpoint_and_for_the_onnx_file(cli, env):
    cli(write_config(None, network_settings={"memory": {"memory_size": 8, "sequence_length": 4}}), "--seed", 1, *env)
    plain, shipped, sampled = (
        json.loads(cli("eval", RUN, "--json", "--episodes", 20, *flag).out) for flag in ([], ["--onnx"], ["--sample"])
    )
    for name, score in plain.items():
        assert list(score) == ["mean", "std", "ci95", "episodes"]
        assert score["episodes"] == 20
        assert shipped[name] == pytest.approx(score, abs=1e-4)
    assert sampled != plain
    next(RUN.glob("*.onnx")).write_bytes(b"junk")
    assert "rltrain export" in cli("eval", RUN, "--onnx").err


def test_a_gif_comes_from_the_rendering_or_a_camera(cli, standin):
    cli(write_config(), *REACH, "--run-id", "drawn")
    cli(
        write_config(None),
        "--run-id",
        "camera",
        "--env",
        standin,
        "--env-args",
        "--scene",
        "cue",
        "--sensor",
        "png",
        "--delay",
        1,
    )
    cli(write_config(), "--run-id", "blind", "--env", "toy:discrete")
    codes = [
        cli("record", f"results/{name}", "--out", f"{name}.gif", "--episodes", 2, "--sample").code
        for name in ("drawn", "camera", "blind")
    ]
    assert codes == [0, 0, 2]
    assert Image.open("drawn.gif").n_frames > 30
    assert Image.open("camera.gif").n_frames == 4
    assert (255, 40, 40) in [color for _, color in Image.open("camera.gif").convert("RGB").getcolors()]


def test_plot_groups_seeds_and_keeps_names_as_text(cli):
    for run_id, seed, pay, steps in (("=a$^$-1", 1, 1.0, 300), ("=a$^$-2", 2, 3.0, 300), ("_other", 1, 0.0, 200)):
        train(
            lambda env, pay=pay: pay, {"checkpoint_settings.run_id": run_id, "env_settings.seed": seed}, max_steps=steps
        )
    runs = sorted(Path("results").iterdir())
    assert cli("plot", *runs, "--out", "out/a.png").code == cli("plot", *runs, "--out", "b.svg").code == 0
    table = list(csv.reader(Path("out/a.csv").read_text().splitlines()))
    assert table[1] == ["'=a$^$", "Toy", "100", "10.0", "5.0", "15.0", "2"]
    assert table[-1] == ["_other", "Toy", "200", "0.0", "0.0", "0.0", "1"]
    assert len(table) == 6
    assert Image.open("out/a.png").size == (1200, 675)
    assert all(each in Path("b.svg").read_text() for each in ("=a$^$ (2 runs)", "_other"))
    assert "Did you mean 'Policy/Entropy'" in cli("plot", *runs, "--tag", "Policy/Entropi").err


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
