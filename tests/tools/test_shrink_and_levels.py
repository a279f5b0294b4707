"""`rltrain shrink`, `rltrain export --levels`, and the costs that `inspect` reports."""

import json
from pathlib import Path

import numpy as np
import onnx
import pytest
import torch

from helpers import RUN, contents, make_trainer, write_config
from players import guesser, write_mlagents_run, write_model
from rltrain import ActionSpec, Score, StochasticPolicy
from rltrain.config.settings import MemorySettings, NetworkSettings
from rltrain.export.cost import cost_of
from rltrain.export.onnx import to_onnx
from rltrain.export.runtime import OnnxPolicy
from rltrain.play.actor import Actor
from rltrain.tools import shrinking
from rltrain.tools.grading import Grader, grading
from rltrain.tools.levels import MisjudgingPolicy
from rltrain.tools.trained import TrainedRun
from rltrain_mocks import mock_spec, mock_steps
from rltrain_mocks.toy import ToyTask

QUIZ = "gym:quiz:Quiz-v0"
THEIRS = Path("results/theirs")


def json_of(result):
    assert result.code == 0, result.err
    return json.loads(result.out)


def mean(cli, *words):
    (score,) = json_of(cli("eval", "--json", "--episodes", 400, *words)).values()
    return score["mean"]


def test_a_shrunk_model_remembers_and_keeps_a_negative_score(cli, mocker):
    """The cue is gone when the answer is due. Every return is near -100, so any model has 95% of the raw score."""
    network = {"hidden_units": 64, "memory": {"sequence_length": 2, "memory_size": 32}}
    top = {"env_settings": {"env_kwargs": {"delay": 1, "agents": 64}}, "evaluation": {"automatic": False}}
    learning = {"batch_size": 256, "buffer_size": 512, "learning_rate": 0.01}
    config = write_config(
        top=top, network_settings=network, hyperparameters=learning, max_steps=8000, summary_freq=8000
    )
    cli(config, "--env", "toy:hybrid", "--seed", 1)
    step = ToyTask.step

    def costly_step(task, actions):
        tick = step(task, actions)
        tick.steps["Toy"].reward[: tick.steps["Toy"].endings] -= 100
        return tick

    mocker.patch.object(ToyTask, "step", costly_step)
    mocker.patch.object(shrinking, "UPDATES_PER_ROUND", 40)
    mocker.patch.object(shrinking, "STEPS_PER_ROUND", 500)
    graded = mocker.spy(Grader, "grade")
    found = json_of(cli("shrink", RUN, "--out", "small.onnx", "--json"))
    random, best = found["random_mean"], found["before"]["mean"]
    assert -100 < random < random + 0.3 < best < -99
    assert (mean(cli, "small.onnx", "--env", "toy:hybrid", "--set=env_settings.env_kwargs.delay=1") - random) / (
        best - random
    ) > 0.9
    assert found["after"]["multiplications"] * 2 < found["before"]["multiplications"]
    *_, chosen_by, reported = (each.score.mean for each in graded.spy_return_list)
    assert found["after"]["mean"] == reported != chosen_by


def test_a_recording_of_many_agents_reaches_the_end_of_their_episodes(cli, mocker):
    cli(write_config(None, max_steps=1), "--env", "toy:hybrid", "--set=env_settings.env_kwargs={delay: 6, agents: 16}")
    run = TrainedRun.open(RUN)
    mocker.patch.object(Grader, "_score", side_effect=[Score(1, 0, 0, 9), Score(0, 0, 0, 9)])  # as if it were trained
    with grading(run, run.config(), None, 9) as grader:
        buffer = grader.new_buffer(32, 0)
        grader.record(grader.trained, buffer, 32)
    assert np.count_nonzero(buffer["status"]) == 16


def test_levels_of_an_mlagents_run_score_as_asked_and_replace_nothing(cli):
    write_mlagents_run(THEIRS, {100: 0.99}, QUIZ)
    before = contents(THEIRS)
    found = json_of(cli("export", THEIRS, "--levels", "0.4,1", "--json", "--seed", 1, "--num-envs", 25))
    assert found["files"] == [str(THEIRS / f"Duelist-level-{percent}.onnx") for percent in (100, 40)]
    assert before.items() < contents(THEIRS).items()
    best, easy = (mean(cli, file, "--seed", 2, "--num-envs", 25) for file in found["files"])
    assert best == 1
    assert (easy - 0.25) / 0.75 == pytest.approx(0.4, abs=0.15)  # chance names one cue in four


def test_in_self_play_a_level_is_a_win_rate_against_the_trained_model(cli):
    """Every game ends by its time limit, so the total reward must decide it."""
    write_mlagents_run(THEIRS, {100: 0.99}, "pettingzoo:quiz")
    settings = ["behaviors.Duelist.self_play.window=3", "env_settings.env_kwargs.times_out=true"]
    settings.append("env_settings.agents={player_0: {behavior: Duelist}, player_1: {behavior: Duelist, team: 1}}")
    game = ["--seed", 1, "--num-envs", 25, *(f"--set={each}" for each in settings)]
    refused = cli("export", THEIRS, "--levels", "0.7,1", "--episodes", 50, *game)
    assert refused.code == 2 and "the model itself 0.50" in refused.err
    assert not list(THEIRS.glob("*level*"))

    best, easy = json_of(cli("export", THEIRS, "--levels", "0.3,1", "--json", *game))["files"]
    rules = ["--by", "total", "--deterministic", "--games", 400, "--json", *game, "--seed", 2]
    first, second = json_of(cli("tournament", best, easy, *rules))["ratings"]
    assert second["name"] == easy
    assert 1 / (1 + 10 ** ((first["rating"] - second["rating"]) / 400)) == pytest.approx(0.3, abs=0.07)


@pytest.mark.parametrize(("kind", "memory"), [("ppo", "lstm"), ("nsac", "gru"), ("nsac", None)])
def test_without_an_error_an_easy_model_acts_as_the_original(kind, memory):
    settings = {"memory": memory and {"sequence_length": 4, "memory_size": 8, "cell": memory}}
    policy = make_trainer(kind, network_settings=settings).policy
    easy = MisjudgingPolicy(policy, torch.zeros(policy.body.size))
    easy.settings = NetworkSettings(memory=MemorySettings(memory_size=easy.body.memory_size, cell="gru"))
    exported = OnnxPolicy(write_model(Path("easy.onnx"), easy), easy)
    actors = {each: Actor(each) for each in (policy, exported)}
    rng = np.random.default_rng(0)
    for steps in (mock_steps(policy.spec, 5, rng=rng) for _ in range(3)):
        expected, actual = (actor.act(each, steps, True, False) for each, actor in actors.items())
        np.testing.assert_allclose(actual.env_continuous, expected.env_continuous, atol=1e-5)
        np.testing.assert_array_equal(actual.action.discrete, expected.action.discrete)


def test_an_easy_model_never_reads_the_batch_size():
    """Barracuda's importer replaces a Shape node with a constant for one agent, and the model then fails for two."""
    policy = make_trainer("nsac").policy
    model = onnx.load_from_string(to_onnx(MisjudgingPolicy(policy, torch.ones(policy.body.size))))
    assert "Shape" not in {node.op_type for node in model.graph.node}


def test_an_easy_models_error_is_full_at_once_and_drifts_slowly():
    policy = StochasticPolicy(mock_spec("continuous"), NetworkSettings(hidden_units=8))
    easy = MisjudgingPolicy(policy, torch.ones(8))
    actor = Actor(easy)
    steps = mock_steps(policy.spec, 2000)
    right = Actor(policy).act(policy, steps, True, False).env_continuous
    errors = [actor.act(easy, steps, True, False).env_continuous - right for _ in range(30)]
    assert errors[0].std() == pytest.approx(errors[-1].std(), rel=0.1)
    assert (errors[1] - errors[0]).std() < 0.4 * errors[0].std() < 0.4 * (errors[-1] - errors[0]).std()


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["shrink", THEIRS, "--out", "small.pt"], "must end in .onnx"),
        (["shrink", THEIRS, "--out", THEIRS / "Duelist.onnx"], "a run's own model"),
        (["shrink", THEIRS, "--out", THEIRS / "Duelist/Duelist-100.onnx"], "a run's own model"),
        (["shrink", THEIRS, "--out", "small.onnx", "--episodes", 30], "No smaller network"),
        (["shrink", THEIRS, "--out", "small.onnx", "--episodes", 30, "--checkpoint", 100], "not score clearly better"),
        (["shrink", "lone.onnx", "--out", "small.onnx", "--env", QUIZ], "no checkpoint beside it"),
        (["export", THEIRS, "--levels", 0.5, "--set=behaviors.Duelist.self_play.window=3"], "need two sides"),
        (["export", THEIRS, "--levels", 0.5, "--out", "easy.onnx"], "must be a folder"),
        (["export", THEIRS, "--levels", 0.5, "--env-values"], "cannot be combined"),
        (["export", THEIRS, "--env", QUIZ], "are for --levels"),
    ],
)
def test_what_cannot_be_done_is_refused_and_writes_nothing(cli, words, message):
    write_mlagents_run(THEIRS, {100: 0.01, 200: 0.99}, QUIZ)
    write_model("lone.onnx", guesser(0.99))
    before = contents(".")
    result = cli(*words)
    assert result.code and message in result.err
    assert contents(".") == before


@pytest.mark.parametrize("levels", ["0", "40", "easy", "0.4,", "nan"])
def test_a_level_is_a_share(cli, capsys, levels):
    with pytest.raises(SystemExit):
        cli("export", RUN, "--levels", levels)
    assert "must be above 0 and at most 1" in capsys.readouterr().err


def test_inspect_gives_a_models_costs(cli):
    facts = json_of(cli("inspect", write_model("any.onnx", guesser(0.9)), "--json"))
    assert facts["bytes"] == Path("any.onnx").stat().st_size
    assert facts["multiplications"] == 5 * 4 + 4 * 4
    assert facts["microseconds_per_decision"] > 0


def test_convolutions_and_memory_are_counted():
    settings = NetworkSettings(hidden_units=8, num_layers=1, memory=MemorySettings(memory_size=6))
    policy = StochasticPolicy(mock_spec(ActionSpec(2), [(3, 20, 20)]), settings)
    convolutions = 4 * 4 * 16 * (3 * 8 * 8) + 1 * 1 * 32 * (16 * 4 * 4)
    lstm = 4 * 3 * (8 + 3)
    assert cost_of(to_onnx(policy))["multiplications"] == convolutions + 32 * 8 + 8 * 8 + lstm + 3 * 2
