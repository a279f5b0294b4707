"""Playing what is not the latest checkpoint of a run: all of them, those of `mlagents-learn`, and ONNX files."""

import json
import shutil
from pathlib import Path

import numpy as np
import onnx
import pytest
import torch

import rltrain
from helpers import RUN, contents, write_config
from players import guesser, write_mlagents_run, write_model
from rltrain.export.model_file import ModelFile
from rltrain.play.actor import Actor
from rltrain.play.sampler import LocalSampler
from rltrain.tools.models import Model
from rltrain_mocks import mock_steps
from rltrain_mocks.suite import assert_onnx_matches_policy

QUIZ = "gym:quiz:Quiz-v0"
THEIRS = Path("results/theirs")


@pytest.fixture
def theirs():
    write_mlagents_run(THEIRS, {100: 0.9, 200: 0.5, 300: 0.1}, QUIZ)


def mean(cli, *words):
    result = cli("eval", "--json", "--episodes", 10, *words)
    assert result.code == 0, result.err
    (score,) = json.loads(result.out).values()
    return score["mean"]


def test_a_run_of_mlagents_learn_plays_in_its_last_lesson(cli, theirs):
    assert mean(cli, THEIRS) == 0
    assert mean(cli, THEIRS, "--checkpoint", 100) == 2
    assert mean(cli, THEIRS, "--checkpoint", 100, "--onnx") == 2
    assert mean(cli, THEIRS / "Duelist/Duelist-100.onnx") == 2
    assert rltrain.evaluate(THEIRS, checkpoint=100, episodes=3)["Duelist"].mean == 2


def test_its_checkpoints_play_without_their_models_but_cannot_be_exported(cli, theirs):
    for model in THEIRS.rglob("*.onnx"):
        model.unlink()
    assert mean(cli, THEIRS, "--checkpoint", 100) == 2
    assert "has no .onnx file" in cli("export", THEIRS).err


def test_a_run_that_was_killed_before_it_saved_its_config_plays_too(cli, theirs):
    (THEIRS / "configuration.yaml").unlink()
    assert mean(cli, THEIRS, "--checkpoint", 100, "--env", QUIZ) == 1
    assert cli("export", THEIRS).code == 0


def test_its_export_replaces_none_of_its_files(cli, theirs):
    before = contents(THEIRS)
    (path,) = json.loads(cli("export", THEIRS, "--checkpoint", 100, "--json").out)["files"]
    assert before.items() < contents(THEIRS).items()
    assert_onnx_matches_policy(Path(path), guesser(0.9))
    assert mean(cli, path) == 1  # with the run's environment, and no checkpoint to name a lesson


def test_inference_plays_it_and_writes_nothing(cli, theirs, mocker):
    ticks = iter(range(50, -1, -1))
    start_step = LocalSampler.start_step
    mocker.patch.object(LocalSampler, "start_step", lambda own: start_step(own) if next(ticks) else own.envs.stop.set())
    before = contents(THEIRS)
    result = cli("--run-id", "theirs", "--inference", "--deterministic", "--checkpoint", 100)
    assert "Duelist: reward 2.000" in result.out
    assert contents(THEIRS) == before


def test_all_checkpoints_are_ranked_by_the_scores_that_each_gets_alone(cli, theirs):
    (THEIRS / "Duelist/Duelist-50.pt").write_bytes(b"junk")
    words = ("--sample", "--episodes", 60, "--seed", 1)
    result = cli("eval", THEIRS, "--checkpoint", "all", "--json", *words)
    ranking = json.loads(result.out)["Duelist"]
    assert [each["step"] for each in ranking] == [100, 200, 300]
    assert ranking[1]["mean"] == mean(cli, ranking[1]["checkpoint"], *words)
    assert "Duelist-50.pt is cut short" in result.err
    assert "Duelist-100.pt" in cli("eval", THEIRS, "--checkpoint", "all", *words).out.splitlines()[2]


def test_all_checkpoints_include_the_best_and_share_an_env_that_cannot_be_started(cli, mocker):
    top = {"evaluation": {"every_steps": 100}}
    cli(write_config(top=top, keep_checkpoints=1, max_steps=200), "--env", "gym:toy_envs:Script-v0")
    mocker.patch("rltrain.tools.ranking.can_start_envs", return_value=False)
    closed = mocker.spy(rltrain.envs.pool.EnvPool, "close")
    ranking = json.loads(cli("eval", RUN, "--checkpoint", "all", "--episodes", 3, "--json").out)["Toy"]
    assert {Path(each["checkpoint"]).name: each["mean"] for each in ranking} == {"Toy-200.pt": 5, "best.pt": 5}
    assert closed.call_count == 1


def test_a_bare_model_plays_the_behavior_that_it_fits(cli):
    write_model("any.onnx", guesser(0.9))
    assert mean(cli, "any.onnx", "--env", QUIZ) == 1
    assert cli("record", "any.onnx", "--env", QUIZ, "--out", "any.demo").code == 0
    assert "<- differs" in cli("eval", "any.onnx", "--env", "gym:CartPole-v1").err
    assert "no checkpoint beside it" in cli("export", "any.onnx").err


def test_a_model_without_deterministic_outputs_is_sampled_and_says_so(cli):
    model = onnx.load(write_model("old.onnx", guesser(1 - 1e-9)))
    del model.graph.output[[each.name for each in model.graph.output].index("deterministic_discrete_actions")]
    onnx.save(model, "old.onnx")
    result = cli("eval", "old.onnx", "--env", QUIZ, "--episodes", 5)
    assert "1.000 +/- 0.000" in result.out
    assert "always sampled" in result.err
    del model.graph.input[0]
    onnx.save(model, "old.onnx")
    assert "not an ML-Agents model" in cli("eval", "old.onnx", "--env", QUIZ).err


def test_a_stale_model_is_told_by_its_weights_and_not_by_its_time(cli):
    cli(write_config(checkpoint_interval=100, max_steps=200), "--env", QUIZ)
    words = ("eval", RUN, "--onnx", "--episodes", 1)
    (RUN / "Toy/checkpoint.pt").touch()
    assert "stale" not in cli(*words).err
    shutil.copy(RUN / "Toy/Toy-100.onnx", RUN / "Toy.onnx")
    assert "Toy.onnx is stale" in cli(*words).err
    cli("export", RUN)
    assert "stale" not in cli(*words).err


@pytest.mark.parametrize(
    "name", ["Hallway_recurrent", "hybrid_recurrent_v2", "PushBlockCollab_visual_poca", "Walker_continuous"]
)
def test_real_models_play(samples, mock_env, name):
    path = samples / f"onnx/{name}.onnx"
    scores = rltrain.evaluate(path, mock_env({"Agent": ModelFile(path).spec}), episodes=5)  # it checks each action
    assert scores["Agent"].episodes == 5


def test_a_real_models_spec_and_memory(samples):
    policy = Model.read(samples / "onnx/hybrid_recurrent_v2.onnx").policy()
    assert [each.shape for each in policy.spec.observations] == [(8,)]
    assert policy.spec.actions == rltrain.ActionSpec(2, (2, 3))
    actor = Actor(policy)
    memories = [actor.act(policy, mock_steps(policy.spec, 3), False, False).memory for _ in range(2)]
    assert not memories[0].any()
    assert np.count_nonzero(memories[1]) == 3 * 128


def test_a_real_model_of_package_1_is_refused(cli, samples):
    assert "package 1.x" in cli("eval", samples / "onnx/Sorter_attention.onnx", "--env", QUIZ).err


def test_two_models_do_not_draw_the_same_numbers():
    model = Model.read(Path(write_model("a.onnx", guesser(0.25))))
    steps = mock_steps(model.spec, 50)
    first, second = (Actor(each).act(each, steps, False, False).action for each in (model.policy(), model.policy()))
    assert not torch.equal(torch.tensor(first.discrete), torch.tensor(second.discrete))
