"""`rltrain eval` and its scores."""

import json

import pytest

import rltrain
from helpers import REACH, RUN, write_config
from hill import train
from rltrain.play.evaluation import Score
from toy_envs import Script

pytestmark = pytest.mark.slow

OLD_SCENE = ("--scene", "cue", "--sensor", "entities", "--actions", "hybrid", "--package-version", "2.0.1")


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
        ("--env", "rltrain-standin", "--env-args", *OLD_SCENE),
    ],
    ids=["gym", "pettingzoo", "unity"],
)
def test_eval_gives_the_same_score_for_the_checkpoint_and_for_the_onnx_file(cli, env):
    cli(write_config(None, network_settings={"memory": {"memory_size": 8, "sequence_length": 4}}), "--seed", 1, *env)
    plain, shipped, sampled = (
        json.loads(cli("eval", RUN, "--json", "--episodes", 20, *flags).out)
        for flags in (["--deterministic"], ["--deterministic", "--onnx"], ["--sample"])
    )
    for name, score in plain.items():
        assert list(score) == ["mean", "std", "ci95", "episodes"] + ["jitter"] * (env == REACH)
        assert score["episodes"] == 20
        assert shipped[name] == pytest.approx(score, abs=1e-4)
    assert sampled != plain
    next(RUN.glob("*.onnx")).write_bytes(b"junk")
    assert "rltrain export" in cli("eval", RUN, "--onnx").err
