"""Gymnasium's normalizing wrappers keep their statistics, and returns are reported in the game's own units."""

import functools
import json

import numpy as np
import pytest
from gymnasium import wrappers
from gymnasium.vector import AutoresetMode, SyncVectorEnv

import normalized_env
import rltrain
from helpers import RUN, saved, scalars, small
from normalized_env import ACTED_ON, bare, make


def copies_inside():
    return SyncVectorEnv([make] * 2)


def around_vector():
    return wrappers.vector.NormalizeReward(wrappers.vector.NormalizeObservation(SyncVectorEnv([bare] * 2)))


def rewards_around_vector(mode):
    return wrappers.vector.NormalizeReward(SyncVectorEnv([bare] * 2, autoreset_mode=mode))


def train(env, steps=200, top=None, **options):
    return rltrain.train({"behaviors": {"Toy": small(max_steps=steps)}} | (top or {}), env, seed=1, **options)


def statistics(run=RUN):
    return json.loads(saved(run=run).spec.spaces.statistics)


def reported_returns():
    return {round(value, 3) for _, value in scalars(RUN / "Toy")["Environment/Cumulative Reward"]}


@pytest.mark.parametrize("env", [make, copies_inside, around_vector])
def test_load_restores_the_statistics_wherever_the_wrappers_are(env):
    run = train(env)
    for path in (run, run / "Toy.onnx"):
        for fresh in (make(), around_vector()):
            rltrain.load(path, env=fresh)
            first = [fresh.reset()[0].flat[0] for _ in range(2)]
            assert first[0] == first[1] == pytest.approx(-(2**0.5), abs=0.1)
    assert reported_returns() == {200}
    assert rltrain.evaluate(run, env, episodes=3)["Toy"].mean == 200


@pytest.mark.parametrize("mode", AutoresetMode)
def test_a_vector_env_reports_its_own_returns_in_each_autoreset_mode(mode):
    rltrain.load(train(functools.partial(rewards_around_vector, mode)))
    assert reported_returns() == {200}


def test_evaluations_play_with_the_saved_statistics_and_leave_them_alone():
    run = train(make, top={"env_settings": {"num_envs": 4}, "evaluation": {"every_steps": 100, "episodes": 30}})
    (moments,) = statistics()["obs_rms"]
    assert 240 < moments["count"] < 280  # of all copies, with their resets, and of no evaluation
    expected = (np.arange(100, 105) - moments["mean"][0]) / moments["var"][0] ** 0.5
    for path in (run, run / "Toy.onnx"):
        rltrain.evaluate(path, make, episodes=8)
        assert np.unique(ACTED_ON[-30:]) == pytest.approx(expected, abs=1e-4)


@pytest.mark.parametrize("start", [{"resume": True}, {"run_id": "next"}])
def test_training_goes_on_from_the_saved_statistics(start):
    train(make)
    before = statistics()
    top = {"checkpoint_settings": {"initialize_from": "ppo"}}
    after = statistics(train(make, 210 if "resume" in start else 10, top, **start))
    for name in ("obs_rms", "return_rms"):
        assert 5 < after[name][0]["count"] - before[name][0]["count"] < 20


def test_a_model_is_not_played_without_its_wrapper():
    run = train(make, 20)
    with pytest.raises(rltrain.UserError, match=r"NormalizeObservation.*env=env"):
        rltrain.load(run)
    for use in (rltrain.load, rltrain.evaluate):
        with pytest.raises(rltrain.UserError, match="lacks that wrapper"):
            use(run, env=bare())


@pytest.mark.slow
@pytest.mark.parametrize(
    "top", [{"env_settings": {"subprocesses": True}}, {"cluster_settings": {"workers": 1}}], ids=str
)
def test_statistics_come_from_other_processes(top):
    run = train(f"gym:{normalized_env.__file__}:make", top=top)
    assert statistics()["obs_rms"][0]["mean"] == pytest.approx([102], abs=0.1)
    assert reported_returns() == {200}
    assert rltrain.evaluate(run, episodes=2)["Toy"].mean == 200
