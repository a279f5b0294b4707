"""Demos, behavioral cloning and the reward signals."""

import json
import math
import random
import warnings
from pathlib import Path

import attrs
import gymnasium
import numpy as np
import pytest
import torch
from pytest import approx

import rltrain
from helpers import RUN, answer_with, batch_of, fill, make_trainer, saved, scalars, small, write_config
from rltrain import ActionSpec, Batch, ObservationSpec, UserError
from rltrain.algorithms.base.factory import Roster
from rltrain.config.loading import load_config
from rltrain.demos import demo_file, framing
from rltrain.demos.demonstrations import Demonstrations
from rltrain.demos.loading import read_recordings
from rltrain.demos.recording import Recording
from rltrain.play.actor import Actor
from rltrain.store.folder import RunFolder
from rltrain_mocks import mock_spec, mock_steps
from rltrain_mocks.suite import write_toy_demo

LINE = mock_spec(ActionSpec(1))


def recording(spec=LINE, status=(0, 0, 1, 0, 0), value=None):
    steps = mock_steps(spec, len(status), status)
    values = np.arange(1, len(status) + 1) / 10 if value is None else np.full(len(status), value)
    chosen = spec.actions.idle(steps.mask)._replace(
        continuous=np.float32(values)[:, None].repeat(spec.actions.continuous, 1)
    )
    return Recording("Toy", spec, steps, chosen)


def write(path, recorded):
    Path(path).parent.mkdir(exist_ok=True)
    Path(path).write_bytes(demo_file.to_bytes(recorded))
    return str(path)


def test_a_record_holds_the_previous_action_and_is_paired_with_the_next():
    recorded = recording()
    data = demo_file.to_bytes(recorded)
    pairs = framing.Messages(data).records()
    assert [each.action_info.continuous_actions[0] for each in pairs] == approx([0, 0.1, 0.2, 0, 0.4])

    write("demos/a.demo", recorded), write("demos/b.demo", recorded)
    shown = Demonstrations(read_recordings("demos"), LINE)
    assert shown.transitions.tolist() == [0, 1, 3, 5, 6, 8]  # none across an ending, or from file to file
    batch = Batch(shown, shown.transitions[:3])
    assert batch.env_action.continuous[:, 0].tolist() == approx([0.1, 0.2, 0.4])
    assert batch.reward.tolist() == approx(recorded.steps.reward[[1, 2, 4]])
    assert batch.terminated.tolist() == [0, 1, 0]
    assert shown["age"][:7].tolist() == [0, 1, 2, 0, 1, 0, 1]


def test_every_kind_of_sensor_survives_a_demo():
    spec = mock_spec(
        "hybrid",
        ["vector", "goal", "entities", "image", "float_image", ObservationSpec((4, 5, 6), dtype="uint8"), (0,)],
    )
    original = recording(spec)
    (read,) = read_recordings(write("a.demo", original))
    assert read.spec == spec
    for ours, theirs in zip(
        [*read.steps.observations, read.steps.mask], [*original.steps.observations, original.steps.mask], strict=True
    ):
        np.testing.assert_array_equal(ours, theirs)


@pytest.mark.parametrize(
    ("damage", "words"),
    [(lambda data: data[:-40], "is cut off"), (lambda data: bytes(33) + data[33:-40], "never closed")],
)
def test_an_unfinished_demo_gives_its_whole_records(caplog, damage, words):
    Path("a.demo").write_bytes(damage(demo_file.to_bytes(recording())))
    assert len(read_recordings("a.demo")[0].steps) == 4
    assert words in caplog.text


def test_a_damaged_demo_gives_a_clear_error_or_sane_data():
    whole = demo_file.to_bytes(recording(mock_spec("hybrid", ["vector", ObservationSpec((3, 2, 2), dtype="uint8")])))
    rng = random.Random(0)
    refused = 0
    for _ in range(1500):
        data = bytearray(whole[: rng.choice([len(whole), len(whole), rng.randrange(1, len(whole))])])
        for _ in range(rng.randint(1, 4)):
            place = rng.randrange(len(data))
            data[place : place + rng.randint(0, 2)] = rng.choice([b"\xff\xff\xff\xff\x07", b"\0", rng.randbytes(1)])
        Path("a.demo").write_bytes(data)
        try:
            recordings = read_recordings("a.demo")
        except UserError:
            refused += 1
        else:
            assert Demonstrations(recordings, recordings[0].spec).size <= 5
    assert 100 < refused < 1500


@pytest.mark.parametrize(
    ("name", "steps", "shapes"),
    [
        ("Expert3DBall", 549, [[8]]),
        ("ExpertBasic", 73, [[20]]),
        ("ExpertPyramid", 1751, [[56], [56], [56], [4]]),
        ("ExpertFood_hybrid", 4000, [[49], [4]]),
        ("testdcvis_png", 38, [[3, 84, 84], [0]]),
    ],
)
def test_real_demos(samples, cli, name, steps, shapes):
    facts = json.loads(cli("inspect", samples / f"demos/{name}.demo", "--json").out)
    assert facts["steps"] == steps
    assert facts["observations"] == shapes


def test_real_demos_are_paired_correctly(samples):
    (food,) = read_recordings(str(samples / "demos/ExpertFood_hybrid.demo"))
    assert food.actions.continuous[998].tolist() == approx([1, 1, -0.429], abs=1e-3)  # stored in the terminal record
    assert food.actions.continuous[1000].any()  # where the file has an episode's zero action
    assert food.steps.reward.sum() == approx(49)
    (ball,) = read_recordings(str(samples / "demos/Expert3DBall.demo"))  # converted by Unity, so not shifted
    assert ball.actions.continuous[0].tolist() == approx([-0.06, -0.12], abs=0.01)


@pytest.mark.parametrize("name", ["Expert3DBall_2018_format", "ExpertGrid_old_visual_format"])
def test_the_2018_layout_is_refused_by_name(samples, cli, name):
    code, _, err = cli("inspect", samples / f"demos/{name}.demo")
    assert code == 2
    assert "(2018)" in err


def test_a_demo_of_another_agent_is_shown_sensor_by_sensor(cli):
    config = write_config(
        behavioral_cloning={"demo_path": write("a.demo", recording(mock_spec("discrete", ["vector", (9,)])))}
    )
    code, _, err = cli(config, "--env", "toy:discrete")
    (difference,) = [line.split() for line in err.splitlines() if "differs" in line]
    assert code == 2
    assert difference[:6] == ["sensor", "1", "vector", "[9]", "vector", "[1]"]


@pytest.mark.parametrize("kind", ["ppo", "sac", "ddpg"])
def test_a_demonstrated_action_reaches_the_env_at_its_own_scale(kind):
    shown = {"a": Demonstrations([recording(status=[0] * 65, value=0.9)], LINE)}
    cloning = {"demo_path": "a", "num_epoch": 250}
    trainer = make_trainer(kind, LINE, shown, behavioral_cloning=cloning, hyperparameters={"learning_rate": 0.01})
    trainer.cloner.update(0)
    sent = Actor(trainer.policy).act(trainer.policy, mock_steps(LINE, 65), True, False).env_continuous
    assert sent.mean() == approx(0.9, abs=0.03)


def test_the_cloning_block_anneals_and_caps_its_epochs():
    shown = {"a": Demonstrations([recording(status=[0] * 200)], LINE)}
    cloning = {"demo_path": "a", "steps": 100, "strength": 0.5, "samples_per_update": 64}
    cloner = make_trainer("ppo", LINE, shown, behavioral_cloning=cloning).cloner
    assert len(cloner.update(75)) == 3 * 2
    assert cloner.optimizer.learning_rate == approx(3e-4 * 0.5 * 0.25)
    assert cloner.update(100) == [{"Losses/Pretraining Loss": 0}]


def test_bc_starts_no_environment_and_reports_a_held_out_score(cli):
    settings = {"demo_path": str(write_toy_demo(Path("toy.demo"), "hybrid")), "learning_rate": 0.01}
    config = write_config(trainer_type="bc", hyperparameters=settings, max_steps=8000, summary_freq=4000)
    code, out, _ = cli(config, "--env", "no-such-build")
    last = {tag: values[-1][1] for tag, values in scalars(RUN / "Toy").items()}
    assert code == 0
    assert "held-out accuracy 1.000" in out
    assert (RUN / "Toy.onnx").exists()
    assert last["Held-out/Squared Error"] < last["Held-out/Constant Squared Error"] / 10
    assert last["Held-out/Constant Accuracy"] < 0.7


def test_record_writes_whole_episodes_of_the_policy(cli, standin):
    cli(write_config("Cue"), "--env", standin, "--env-args", "--scene", "cue", "--delay", 2, "--actions", "hybrid")
    assert cli("record", RUN, "--out", "new/a.demo", "--episodes", 15).code == 0
    (read,) = read_recordings("new/a.demo")
    assert read.steps.status.tolist() == [0, 0, 0, 1] * 15
    policy = saved("Cue").policy()
    deciding = read.steps.status == 0
    replayed = Actor(policy).act(policy, read.steps[deciding], True, False)
    assert read.actions.continuous[deciding] == approx(replayed.env_continuous, abs=1e-6)


def test_minari_datasets_are_demos(monkeypatch, tmp_path):
    minari = pytest.importorskip("minari")
    monkeypatch.setenv("MINARI_DATASETS_PATH", str(tmp_path))
    env = minari.DataCollector(gymnasium.make("Pendulum-v1", max_episode_steps=5))
    for seed in range(2):
        env.reset(seed=seed)
        for _ in range(5):
            env.step(np.float32([1.0]))
    with warnings.catch_warnings(action="ignore"):
        env.create_dataset("swing/half-v0")
    recordings = read_recordings("minari:swing/half-v0")
    shown = Demonstrations(recordings, recordings[0].spec)
    assert shown["env_continuous"][shown.transitions, 0].tolist() == [0.5] * 10  # of bounds of -2 to 2
    with pytest.raises(UserError, match="minari download"):
        read_recordings("minari:no/such-v0")


def signal_of(name, spec=LINE, **settings):
    shown = {"a": Demonstrations([recording(spec, [0] * 9, 0.9)], spec)}
    trainer = make_trainer(
        "ppo", spec, shown, reward_signals={name: settings | ({"demo_path": "a"} if name == "gail" else {})}
    )
    return fill(trainer, 3), trainer.signals.members[0], Batch(trainer.buffer, np.arange(8))


def test_curiosity_by_hand():
    _, signal, batch = signal_of(
        "curiosity", strength=0.5, learning_rate=0, network_settings={"hidden_units": 2, "normalize": True}
    )
    answer_with(signal.encoder.hidden.layers[-1], 0.0, 0.0)
    answer_with(signal.forward_model[1], 1.0, 1.0)
    answer_with(signal.inverse_model[1], 0.0)
    batch["env_continuous"] = torch.full((8, 1), 0.5)
    assert not signal.reward(batch).any()
    signal.update(batch)
    assert signal.loss(batch)[0].item() == approx(10 * (0.2 * 1 + 0.8 * 0.25))
    assert signal.reward(batch).tolist() == [1] * 8
    answer_with(signal.forward_model[1], 9.0, 9.0)
    assert signal.reward(batch).tolist() == [2] * 8  # 1 after strength
    assert signal.encoder.normalizer.moments["0"].count == 9


def test_rnd_pays_less_for_what_it_has_seen_and_only_updates_move_its_normalizer():
    _, signal, batch = signal_of("rnd", learning_rate=1e-3, network_settings={"normalize": True, "hidden_units": 16})
    before = signal.reward(batch).mean()
    assert signal.target.normalizer.moments["0"].count == 1
    for _ in range(300):
        signal.update(batch)
    assert signal.reward(batch).mean() < before / 4


def test_gail_by_hand():
    _, signal, batch = signal_of("gail")
    answer_with(signal.head, math.log(3))  # D = 0.75, with no slope
    assert signal.reward(batch).tolist() == approx([-math.log(0.25)] * 8)
    total, _ = signal.loss(batch, signal.demonstrations.sample(8, signal.rng))
    assert total.item() == approx(-math.log(0.25) - math.log(0.75) + 10, abs=0.01)


def test_gails_penalty_covers_every_input_and_actions_are_on_the_envs_scale():
    trainer, signal, batch = signal_of("gail", mock_spec(ActionSpec(1), [(1,), (1,)]), use_actions=True)
    inputs = signal._inputs(batch)
    torch.testing.assert_close(inputs[-1][:, :1], trainer.policy.to_env_scale(batch.action.continuous))
    signal._discriminate = lambda mixed: (12 * mixed[1][:, 0] + 16 * mixed[2][:, 0], None)
    zeros = [torch.zeros_like(each) for each in inputs]
    assert signal._gradient_penalty(zeros, zeros).tolist() == approx([(5 - 1) ** 2] * 8)  # slopes of 3 and 4


def test_vails_multiplier_rises_while_the_bottleneck_leaks():
    _, signal, batch = signal_of("gail", use_vail=True, learning_rate=0)
    answer_with(signal.to_code, *[1.0] * 128)
    assert signal.update(batch)["Policy/GAIL Beta"].item() == approx(5e-4 * (128 - 0.5))


def test_reward_normalization_divides_by_the_root_mean_square():
    trainer = make_trainer("ppo", reward_signals={"extrinsic": {"normalize": True, "strength": 2}})
    assert trainer.signals.rewards(batch_of(trainer, 2, reward=[10, 70]))[:, 0].tolist() == approx([0.4, 2.8])


@pytest.mark.parametrize("kind", ["ppo", "sac", "poca"])
def test_any_mix_of_signals_trains_without_the_extrinsic_one_and_resumes(kind):
    demo = str(write_toy_demo(Path("toy.demo"), "hybrid"))
    tiny = {"network_settings": {"hidden_units": 8}}
    signals = {
        "curiosity": tiny,
        "rnd": tiny,
        "gail": tiny | {"demo_path": demo, "use_actions": True, "use_vail": True},
    }
    pace = {"steps_per_update": 16} if kind == "sac" else {}
    behavior = small(
        trainer_type=kind, reward_signals=signals, behavioral_cloning={"demo_path": demo}, hyperparameters=pace
    )
    rltrain.train({"behaviors": {"Toy": behavior}}, "toy:hybrid")
    tags = ["Environment/Cumulative Reward", "Policy/Gail Reward", "Policy/Curiosity Reward", "Policy/Rnd Reward"]
    tags += [f"Losses/{name} Loss" for name in ("GAIL", "GAIL KL", "RND", "Curiosity Inverse", "Pretraining")]
    assert set(tags) <= set(scalars(RUN / "Toy"))

    first = saved().trainer
    reordered = behavior | {"reward_signals": dict(reversed(signals.items())), "max_steps": 1}
    (RUN / "Toy.onnx").unlink()  # so that it is saved anew
    rltrain.train({"behaviors": {"Toy": reordered}}, "toy:hybrid", overrides={"checkpoint_settings.resume": True})
    assert {"cloner", "signal_gail.optimizer", "signal_rnd.optimizer", "signal_curiosity.optimizer"} <= set(first)
    torch.testing.assert_close(saved().trainer, first)


def rewritten(recorded, change):
    """A demo of these records, each passed through `change`, as Unity could have written it."""
    messages = framing.Messages(demo_file.to_bytes(recorded))
    records = list(messages.records())
    for message in [messages.brain, *records]:
        change(message)
    Path("a.demo").write_bytes(framing.pack(messages.meta, messages.brain, records))
    return "a.demo"


@pytest.mark.parametrize("branches", [(9,), (9, 9)])
def test_a_demo_of_an_actuator_component_is_read_though_its_spec_is_missing(branches):
    spec = mock_spec(ActionSpec(0, branches))
    path = rewritten(recording(spec), lambda each: hasattr(each, "action_spec") and each.ClearField("action_spec"))
    (read,) = read_recordings(path)
    assert read.suits(spec)
    assert (read.spec == spec) == (len(branches) == 1)


def test_float_images_in_a_demo_are_read_by_the_connected_players_version():
    recorded = recording(mock_spec(ActionSpec(1), ["float_image"]))

    def channels_first(message):
        for sensor in message.agent_info.observations if hasattr(message, "agent_info") else ():
            sensor.float_data.data[:] = np.reshape(sensor.float_data.data, (20, 20, 3)).transpose(2, 0, 1).ravel()
            sensor.shape[:] = [3, 20, 20]
            sensor.dimension_properties[:] = [1, 2, 2]

    config = load_config(
        {"default_settings": small(behavioral_cloning={"demo_path": rewritten(recorded, channels_first)})}
    )
    trainer = Roster(config, RunFolder(RUN)).new_trainer("Toy", attrs.evolve(recorded.spec, unity_version="4.0.3"))
    np.testing.assert_array_equal(trainer.demonstrations["a.demo"]["obs_0"], recorded.steps.observations[0])
