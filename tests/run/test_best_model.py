"""A stored score belongs to the stored weights, and everything names the same model to ship."""

import json
import logging
import re
import signal
from pathlib import Path

import attrs
import pytest
import torch

import rltrain
from helpers import RUN, saved, scalars, small
from lever import LENGTH, NAME, Lever, good_until, script_weights, train
from rltrain.export.onnx import to_onnx
from rltrain.store import checkpoint
from rltrain.tools.inspection import inspect
from rltrain_mocks import mock_spec

RESUME = {"checkpoint_settings.resume": True}
MODEL = RUN / "Toy.onnx"
BEST = RUN / "Toy/best.onnx"


@pytest.fixture(autouse=True)
def evaluations_at_each_summary(monkeypatch):
    monkeypatch.setattr("rltrain.run.hooks.evaluations.FEWEST_STEPS_APART", 1)


def score_of(file):
    return inspect(str(RUN / "Toy" / file))["score"]


def last_model():
    return (RUN / f"Toy/Toy-{saved().step}.onnx").read_bytes()


@pytest.mark.parametrize("env", [NAME, Lever], ids=["own envs", "training's env"])
def test_a_clearly_better_earlier_model_ships_and_all_agree(monkeypatch, capsys, cli, env):
    script_weights(monkeypatch, good_until(150))
    train(env, {"checkpoint_settings.export_to": "Models"}, max_steps=300)
    closing = capsys.readouterr().out
    assert f"The model to ship is {MODEL}, from step 100 (score 2 +/- 0 over 20 episodes)" in closing
    assert "clearly better than the last one, from step 300 (score 0" in closing
    assert MODEL.read_bytes() == BEST.read_bytes() == Path("Models/Toy.onnx").read_bytes() != last_model()
    [row] = json.loads(cli("runs", "--json").out)["runs"]
    assert (row["steps"], row["model_step"], row["model_score"]) == (300, 100, 2)
    assert (score_of("best.pt"), score_of("checkpoint.pt"), score_of("Toy-300.pt")) == (2, 0, 0)

    def evaluated(path, *flags):
        result = cli("eval", path, "--env", NAME, "--episodes", 2, "--json", *flags)
        assert "stale" not in result.err
        return json.loads(result.out)["Toy"]["mean"]

    assert evaluated(RUN) == evaluated(RUN, "--onnx") == evaluated(MODEL) == 2
    assert evaluated(RUN, "--checkpoint", "latest") == evaluated(RUN, "--checkpoint", "latest", "--onnx") == 0
    assert rltrain.evaluate(RUN, NAME, episodes=2)["Toy"].mean == 2
    assert rltrain.load(RUN).predict([0.0], deterministic=True)[0] == 1
    for flags in ([], ["--checkpoint", "latest"]):
        assert cli("export", RUN, *flags).code == 0
        assert MODEL.read_bytes() == BEST.read_bytes()


@pytest.mark.parametrize(("first_scale", "best_score"), [(1.01, 2.02), (5.0, 2)], ids=["a small lead", "luck"])
def test_the_last_model_ships_unless_it_is_clearly_worse(monkeypatch, first_scale, best_score):
    script_weights(monkeypatch, good_until(300))
    monkeypatch.setattr(Lever, "scale", first_scale)

    class AfterTheFirstEvaluation(rltrain.Callback):
        def on_best(self, behavior, step, path):
            Lever.scale = 1.0

    train(callbacks=[AfterTheFirstEvaluation()], max_steps=300)
    assert (saved(which="best").step, score_of("best.pt")) == (100, pytest.approx(best_score))
    assert MODEL.read_bytes() == last_model()


def test_weights_that_fail_after_good_episodes_get_their_own_score(monkeypatch):
    script_weights(monkeypatch, good_until(190))  # the last update, which no training episode has played
    train()
    assert scalars(RUN / "Toy")["Environment/Cumulative Reward"][-1][1] > 1.5
    assert score_of("checkpoint.pt") == 0
    assert MODEL.read_bytes() == BEST.read_bytes() != last_model()


def test_weights_that_were_not_evaluated_have_no_score(monkeypatch):
    script_weights(monkeypatch, good_until(200))
    train(checkpoint_interval=50)
    assert [score_of(f"Toy-{step}.pt") for step in (50, 100, 150, 200)] == [None, 2, None, 2]


def test_the_averaged_weights_are_scored_and_not_those_that_play(monkeypatch):
    def update_average(policy, rate):
        policy.weight_average = {name: torch.zeros_like(each) for name, each in policy.copy_of_weights().items()}

    monkeypatch.setattr(rltrain.Policy, "update_average", update_average)  # equal logits, so the likeliest action is 0
    train(trainer_type="nsac", hyperparameters={"buffer_size": 200, "buffer_init_steps": 32, "steps_per_update": 8})
    assert scalars(RUN / "Toy")["Environment/Cumulative Reward"][-1][1] > 0.5
    assert score_of("best.pt") == rltrain.evaluate(RUN, episodes=2)["Toy"].mean == 0


@pytest.mark.parametrize("change", ["env_kwargs", "code"])
def test_the_best_model_is_scored_again_in_a_changed_game(monkeypatch, caplog, change):
    script_weights(monkeypatch, lambda step: 0.999 if step <= 100 else 0.001)
    overrides = {"checkpoint_settings.export_to": "Models"}
    train(overrides=overrides)
    assert MODEL.read_bytes() == BEST.read_bytes() != last_model()

    if change == "code":  # what was good now costs, and the last model scores 0, below the old 2
        monkeypatch.setattr(Lever, "scale", -1.0)
    else:
        overrides["env_settings.env_kwargs"] = {"pay": -1.0}
    with caplog.at_level(logging.INFO):
        train(overrides=overrides | RESUME, max_steps=250)
    assert ("env_settings.env_kwargs.pay: was absent, is now -1.0" in caplog.text) == (change == "env_kwargs")
    assert saved(which="best").step >= 200
    assert score_of("best.pt") == 0
    assert Path("Models/Toy.onnx").read_bytes() == MODEL.read_bytes() == last_model()


def test_a_score_from_training_episodes_of_an_earlier_release_is_measured_again(monkeypatch):
    script_weights(monkeypatch, good_until(100))
    train(max_steps=100)
    data = checkpoint.read_data(RUN / "Toy/best.pt")
    data["run"] = {key: value for key, value in data["run"].items() if key not in ("result", "ships_best")}
    data["run"]["scores"] |= {"best": 99.0, "score": 99.0}
    torch.save(data, RUN / "Toy/best.pt")
    train(overrides=RESUME)
    assert (saved(which="best").step, score_of("best.pt")) == (100, 2)
    assert MODEL.read_bytes() == BEST.read_bytes()


def test_the_best_model_outlives_rotation_and_resume_but_not_a_rollback(monkeypatch):
    script_weights(monkeypatch, lambda step: 0.999 if 100 < step <= 200 else 0.001)
    train(max_steps=300, checkpoint_interval=100, keep_checkpoints=3)
    best = BEST.read_bytes()
    train(overrides=RESUME, max_steps=310, keep_checkpoints=4)
    assert MODEL.read_bytes() == BEST.read_bytes() == best
    train(overrides=RESUME | {"checkpoint_settings.checkpoint": "100"}, max_steps=100)
    assert MODEL.read_bytes() == last_model()
    assert (RUN / "Toy/abandoned-1/best.onnx").read_bytes() == best


def test_without_evaluations_the_last_model_ships_again(monkeypatch):
    script_weights(monkeypatch, good_until(100))
    train()
    train(overrides=RESUME | {"evaluation.automatic": False}, max_steps=220)
    assert MODEL.read_bytes() == last_model() != BEST.read_bytes()


def test_a_model_of_an_earlier_lesson_does_not_ship(monkeypatch):
    script_weights(monkeypatch, good_until(100))
    criteria = {"measure": "progress", "behavior": "Toy", "threshold": 0.9}
    lessons = [{"value": 0, "completion_criteria": criteria}, {"value": 1}]
    train(overrides={"environment_parameters": {"size": {"curriculum": lessons}}}, max_steps=300)
    assert MODEL.read_bytes() == BEST.read_bytes() == last_model()


def test_a_better_model_from_before_smoothing_does_not_ship(monkeypatch):
    script_weights(monkeypatch, good_until(100))
    train()
    assert MODEL.read_bytes() != last_model()
    train(overrides=RESUME, max_steps=250, network_settings={"action_smoothing": 1})
    assert MODEL.read_bytes() == last_model()
    assert checkpoint.Checkpoint.read(RUN / "Toy/best.pt").network.action_smoothing == 1


def test_the_measure_decides_in_place_of_the_reward(monkeypatch, capsys):
    script_weights(monkeypatch, lambda step: 0.001 if step <= 100 else 0.999)
    train(score_by="cost")  # higher is better, so the model that earns nothing is
    assert "from step 100 (cost 2 +/- 0" in capsys.readouterr().out
    train(overrides=RESUME, max_steps=250, score_by="cost", lower_is_better=True)
    assert MODEL.read_bytes() == BEST.read_bytes() == last_model()


@pytest.mark.parametrize(("last_good_step", "ships_best"), [(150, True), (1000, False)])
def test_when_the_game_is_gone_trainings_episodes_show_a_collapse(monkeypatch, capsys, last_good_step, ships_best):
    class Closing(Lever):
        def step(self, action):
            if self.total == 300:
                raise rltrain.Stopped
            return super().step(action)

    script_weights(monkeypatch, good_until(last_good_step))
    train(Closing, max_steps=1000)
    assert MODEL.read_bytes() == (BEST.read_bytes() if ships_best else last_model())
    assert re.search(rf"from step {saved().step} \(not evaluated\)", capsys.readouterr().out)


def test_ctrl_c_saves_and_then_evaluates(monkeypatch):
    class Interrupting(rltrain.Callback):
        def on_episode(self, behavior, step, reward, length):
            if step == 130:
                signal.raise_signal(signal.SIGINT)

    monkeypatch.setattr("rltrain.run.hooks.evaluations.HUNG_SECONDS", 600)
    monkeypatch.setattr("rltrain.run.interrupts.HUNG_SECONDS", 600)
    script_weights(monkeypatch, good_until(110))
    train(callbacks=[Interrupting()], max_steps=1000)
    assert (saved().step, score_of("checkpoint.pt")) == (130, 0)
    assert MODEL.read_bytes() == BEST.read_bytes()


def test_episodes_that_no_longer_end_count_as_far_as_they_came(monkeypatch):
    class Balance(Lever):
        def step(self, action):
            observation, reward, *_ = super().step(action)
            return observation, reward, action == 0, False, {}

    monkeypatch.setattr("rltrain.run.hooks.evaluations.LEAST_PATIENCE", 300)
    script_weights(monkeypatch, lambda step: 0.6)
    train(Balance, max_steps=100)
    assert score_of("best.pt") >= 299


def test_evaluations_on_their_own_envs_leave_a_seeded_run_as_it_was():
    def run(run_id, automatic):
        config = {"behaviors": {"Toy": small()}, "evaluation": {"automatic": automatic}}
        return saved(run=rltrain.train(config, NAME, run_id=run_id, seed=1))

    torch.testing.assert_close(run("on", True).trainer, run("off", False).trainer, rtol=0, atol=0)
    assert Path("results/on/Toy/best.pt").exists()
    assert not Path("results/off/Toy/best.pt").exists()


@pytest.mark.parametrize("threaded", [False, True])
def test_evaluations_in_trainings_env_are_few_and_teach_nothing(monkeypatch, threaded):
    script_weights(monkeypatch, good_until(10_000))
    train(env := Lever(), max_steps=1000, threaded=threaded)
    lengths = scalars(RUN / "Toy")["Environment/Episode Length"]
    assert {length for _, length in lengths} == {LENGTH}
    assert saved().run["result"]["score"] == 2
    if not threaded:  # a thread plays ahead
        assert 1000 + 2 * 20 * LENGTH < env.total < 1.2 * 1000


def test_a_second_env_that_fails_hands_the_evaluations_to_trainings(monkeypatch, caplog):
    made = []

    def only_one(env, pay=1.0):
        made.append(env)
        if len(made) > 1:
            raise OSError("the port is taken")
        env.pay, env.total = pay, 0

    monkeypatch.setattr(Lever, "__init__", only_one)
    script_weights(monkeypatch, good_until(250))
    train(max_steps=300)
    assert "From now on, they use training's environments" in caplog.text
    assert saved(which="best").step == 200
    assert MODEL.read_bytes() == BEST.read_bytes()


@pytest.mark.parametrize(("flags", "step"), [([], 100), (["--checkpoint", "latest"], 200)], ids=["default", "latest"])
def test_inference_and_initialize_from_take_the_model_that_ships(monkeypatch, cli, flags, step):
    script_weights(monkeypatch, good_until(150))
    train()
    start = ("--initialize-from", "ppo", "--run-id", "new", "--set", "behaviors.*.max_steps=0")
    assert cli(RUN / "configuration.yaml", *start, *flags).code == 0
    taken = saved(run="results/new").trainer["policy"]["logits.bias"]
    assert torch.equal(taken, saved(which="best" if step == 100 else "latest").trainer["policy"]["logits.bias"])
    assert "checkpoint: latest" in Path("results/new/configuration.yaml").read_text()

    def stop(*_):
        raise rltrain.Stopped

    monkeypatch.setattr(Lever, "step", stop)
    assert f"from step {step}." in cli("--inference", *flags).err


@pytest.mark.parametrize(("pay", "last_step"), [(1.0, 400), (0.5, 600)], ids=["same game", "changed rewards"])
def test_a_stop_rule_does_not_compare_with_the_scores_of_another_game(monkeypatch, pay, last_step):
    script_weights(monkeypatch, lambda step: 1 - 1e-9)
    settings = {"stop": {"steps_without_improvement": 300}, "score_episodes": 10}
    train(overrides={"env_settings.env_kwargs.pay": 1.0}, **settings)
    train(overrides=RESUME | {"env_settings.env_kwargs.pay": pay}, max_steps=1000, **settings)
    assert saved().step == last_step


def test_an_earlier_best_model_is_exported_for_the_unity_package_of_the_resume(mock_env):
    def train_with(version, max_steps):
        spec = attrs.evolve(mock_spec("discrete", ["vector", "entities"]), unity_version=version)
        config = {"behaviors": {"Toy": small(max_steps=max_steps)}, "evaluation": {"episodes": 2}}
        rltrain.train(config, mock_env({"Toy": spec}), seed=1, resume=RUN.exists(), overrides=overrides)

    overrides = {"evaluation.every_steps": 40}
    train_with("2.0.1", 40)
    best = saved(which="best")
    overrides = {"evaluation.automatic": False}
    train_with("3.0.0", 48)
    assert saved(which="best").step == best.step
    for_new_package = attrs.evolve(best, spec=attrs.evolve(best.spec, unity_version="3.0.0"))
    assert BEST.read_bytes() == to_onnx(for_new_package.policy()) != to_onnx(best.policy())
