"""Runs of several behaviors, and Unity's example configs."""

import logging

import pytest
import yaml

import rltrain
from games import SPEC
from helpers import saved, small
from rltrain import registry
from rltrain.config.loading import load_config
from rltrain.demos import demo_file
from rltrain.demos.demonstrations import Recording
from rltrain_mocks import mock_spec, mock_steps

pytestmark = pytest.mark.slow


def test_each_of_unitys_example_configs_trains_and_exports(samples, mock_env, caplog):
    caplog.set_level(logging.ERROR)
    files = [each for each in samples.glob("configs/unity_*.yaml") if "dqn" not in each.name]
    assert len(files) >= 17
    for file in files:
        config = load_config(file)
        overrides = {"checkpoint_settings.run_id": file.stem, "evaluation.automatic": False}
        spec = mock_spec(
            "hybrid", ["vector", "image"] if "Visual" in file.name or "Match3" in file.name else ["vector"]
        )
        steps = mock_steps(spec, 40)
        with open("a.demo", "wb") as demo:  # noqa: PTH123
            demo.write(demo_file.to_bytes(Recording("A", spec, steps, spec.actions.idle(steps.mask))))
        for name, behavior in config.behaviors.items():
            is_off_policy = issubclass(registry.load("trainers", behavior.trainer_type), rltrain.OffPolicyTrainer)
            sizes = {"hyperparameters.batch_size": 64, "hyperparameters.buffer_size": 500 if is_off_policy else 64}
            sizes |= {"network_settings.hidden_units": 8, "max_steps": 200}
            sizes |= {"hyperparameters.buffer_init_steps": 10} if is_off_policy else {}
            sizes |= {"behavioral_cloning.demo_path": "a.demo"} if behavior.behavioral_cloning else {}
            sizes |= {"reward_signals.gail.demo_path": "a.demo"} if "gail" in behavior.reward_signals else {}
            overrides |= {f"behaviors.{name}.{key}": value for key, value in sizes.items()}
        is_game = "self_play" in next(iter(yaml.safe_load(file.read_text())["behaviors"].values()))
        run = rltrain.train(
            file,
            mock_env(dict.fromkeys(config.behaviors, spec), teams=1 + is_game, grouped=is_game),
            overrides=overrides,
        )
        for name in config.behaviors:
            assert saved(name, run).trainer["updates"] > 0, file.name
            assert (run / f"{name}.onnx").exists(), file.name


def test_a_finished_behavior_keeps_acting_until_all_are_done(mock_env):
    rltrain.train(
        {"behaviors": {"A": small(max_steps=50), "B": small(max_steps=600)}}, mock_env({"A": SPEC, "B": SPEC})
    )
    assert saved("A").step < 120
    assert saved("B").step >= 600
