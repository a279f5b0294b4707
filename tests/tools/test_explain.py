"""`rltrain explain`, on scripted models whose needs are known."""

import json
from pathlib import Path

import numpy as np
import pytest
import torch

import lever
from helpers import RUN, make_trainer, saved, write_config
from players import guesser, write_mlagents_run, write_model
from quiz import Quiz
from rltrain import ActionSpec
from rltrain.diagnosis.scene import SensorRange
from rltrain.networks.critics import ValueNetwork
from rltrain.play.actor import Actor
from rltrain.specs import ObservationSpec
from rltrain.tools.ablation import parts_of
from rltrain.tools.explanation import action_use
from rltrain.tools.values import values_of
from rltrain_mocks import mock_spec, mock_steps

QUIZ = "gym:quiz:Quiz-v0"


def explained(cli, *words):
    result = cli("explain", "--json", *words)
    assert result.code == 0, result.err
    (found,) = json.loads(result.out).values()
    return found


@pytest.fixture
def no_plots(mocker):
    mocker.patch("rltrain.tools.pictures.can_draw", return_value=False)


def test_noise_is_unused_and_the_cues_are_needed(cli, monkeypatch, no_plots):
    reset = Quiz.reset

    def with_noise(env, **options):
        observation, info = reset(env, **options)
        observation[4] = env.np_random.random()
        return observation, info

    monkeypatch.setattr(Quiz, "reset", with_noise)
    write_mlagents_run("theirs", {100: 1 - 1e-6}, QUIZ)
    found = explained(cli, "theirs", "--episodes", 200, "--num-envs", 20)
    *cues, noise = found["inputs"]
    assert (noise["index"], noise["score_lost"], noise["verdict"]) == (4, 0, "unused")
    assert {(each["index"], each["verdict"]) for each in cues} == {(index, "needed") for index in range(4)}
    (whole,) = found["sensors"]
    assert whole["score_lost"] == pytest.approx(1.5, abs=0.25)  # a guess earns a quarter of the lesson's 2
    assert whole["sensor"] == noise["sensor"]


def test_only_one_team_loses_its_inputs(cli, standin, no_plots):
    model = write_model("Duelist.onnx", guesser(1 - 1e-6))
    found = explained(cli, model, "--env", standin, "--env-args", "--scene", "duel")
    assert found["score"]["mean"] == 0
    assert found["sensors"][0]["score_lost"] == pytest.approx(0.75, abs=0.25)
    assert found["sensors"][0]["sensor"] == "VectorSensor_size5"


def test_a_worst_episode_is_plotted_and_plays_again(cli, monkeypatch, mocker):
    def step(env, action):
        env.size -= 0.5
        reward = env.np_random.random() + action
        return np.eye(5, dtype=np.float32)[env.cue], reward, not env.size, False, {"reward_aim": 3, "laps": 1}

    monkeypatch.setattr(Quiz, "step", step)
    mocker.patch("rltrain.tools.explanation.WORST_EPISODES", 1)
    words = (write_model("any.onnx", guesser(0.5)), "--env", QUIZ, "--episodes", 3)
    found = explained(cli, *words)
    (worst,) = found["worst_episodes"]
    assert found["reward_terms"] == {"reward_aim": 3}
    assert Path(worst["plot"]).read_bytes().startswith(b"\x89PNG")
    assert [each["verdict"] for each in found["inputs"] if each["index"] == 4] == ["constant"]

    draw = mocker.patch("rltrain.tools.pictures.draw_episode", side_effect=lambda _, path: path)
    assert explained(cli, *words, "--replay", worst["episode"]) == worst
    episode = draw.call_args.args[0]
    assert np.floor(episode.rewards).tolist() == episode.actions[:, 0].tolist()
    assert episode.rewards.sum() == pytest.approx(worst["reward"])
    assert worst["reward"] == min(explained(cli, *words, "--replay", n)["reward"] for n in range(1, 7))
    assert episode.values is None
    mocker.stop(draw)
    Path("explain-any.onnx/report.html").write_text("my own")
    assert "reward_aim" in cli("explain", *words).out
    assert Path("explain-any.onnx/report.html").read_text() == "my own"
    assert "reward_aim" in Path("explain-any.onnx/report.rltrain.html").read_text()


@pytest.mark.parametrize("kind", ["ppo", "poca", "sac", "nsac", "d4pg"])
def test_each_kind_of_critic_gives_its_value_of_the_extrinsic_reward(kind):
    spec = mock_spec("continuous" if kind == "d4pg" else "hybrid")
    memory = {"memory": {"memory_size": 4, "sequence_length": 2}}
    trainer = make_trainer(kind, spec, network_settings=memory, reward_signals={"curiosity": {}, "extrinsic": {}})
    critic = trainer.critic
    weight, bias = (
        (critic.head.weight, critic.head.bias) if hasattr(critic, "head") else (critic.weights[-1], critic.biases[-1])
    )
    with torch.no_grad():
        weight.zero_()
        bias.zero_()
        extrinsic = bias.view(-1, 2, bias.shape[-1] // 2)[:, 1]  # [copies, outputs]
        if kind == "d4pg":
            extrinsic[:, 40] = 100  # the atom at 6
        elif kind == "nsac":
            extrinsic[:, 0] = torch.tensor([3, 4])
            trainer.reward_mean_square.fill_(4)
        else:
            extrinsic[:] = 6
    steps = mock_steps(spec, 3)
    action = Actor(trainer.policy).act(trainer.policy, steps, False, False).action
    assert values_of(trainer, action._asdict() | {"obs_0": steps.observations[0]}) == pytest.approx([6] * 3)


def test_an_episode_has_the_values_of_the_runs_critic(cli, mocker):
    cli(write_config(max_steps=80), "--env", lever.NAME)
    draw = mocker.patch("rltrain.tools.pictures.draw_episode", side_effect=lambda _, path: path)
    explained(cli, RUN, "--replay", 1)
    critic = ValueNetwork(saved().policy(), 1)
    critic.load_state_dict(saved().trainer["critic"])
    expected = critic.head(critic.body.step([torch.zeros(1, 1)], None)[0]).item()
    assert expected != 0
    assert draw.call_args.args[0].values == pytest.approx([expected] * lever.LENGTH)


@pytest.mark.parametrize(("name", "shape"), [("CameraSensor", (3, 4, 4)), ("BufferSensor", (4, 3))])
def test_images_and_entities_have_no_parts(name, shape):
    assert list(parts_of(SensorRange(ObservationSpec(shape, name)))) == []


def test_rays_and_stacks_are_grouped():
    rays = np.float32([[1, 0, 0, 0.5], [0, 1, 0, 0.25], [0, 0, 1, 1]])  # two tags, a miss and a distance
    sensor = SensorRange(ObservationSpec((24,), "StackingSensor_size2_Eyes"))
    sensor.add(np.array([np.tile(np.roll(rays, shift, axis=0).ravel(), 2) for shift in range(3)]))
    parts = {name: places for name, _, places in parts_of(sensor)}
    assert list(parts) == ["tag 0", "tag 1", "ray 0", "ray 1", "ray 2", "oldest 1 of 2 stacks"]
    assert parts["tag 1"] == [1, 5, 9, 13, 17, 21]
    assert parts["ray 1"] == [4, 5, 6, 7, 16, 17, 18, 19]
    assert parts["oldest 1 of 2 stacks"] == list(range(12))

    board = SensorRange(ObservationSpec((18,), "StackingSensor_size2_VectorSensor_size9"))
    board.add(np.tile(np.eye(3, dtype=np.float32), 6))  # one-hot cells are not rays
    assert list(parts_of(board))[8] == ("value 8", 8, [8, 17])


def test_the_findings_about_actions_by_hand():
    first = np.array([[1, 0.4, 0, 0.2, 0], [1, -0.4, 0, 0.3, 0], [1, 0.4, 0, 0.4, 0]])
    found = action_use(mock_spec(ActionSpec(4, (3,))), [first, np.array([[-1, 0, 0, -0.9, 2]])])
    never = ["never or hardly ever takes choice 1"]
    assert [each["findings"] for each in found] == [["saturates"], ["jitters"], ["is never used"], [], never]
    assert [each["change"] for each in found] == pytest.approx([0, 0.8, 0, 0.1, 0])  # none across two episodes
    assert found[4]["shares"] == [0.75, 0, 0.25]
