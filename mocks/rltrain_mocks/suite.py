"""The conformance suite: what every trainer must do. One line in a test file runs it:

TestMine = rltrain_mocks.conformance("mine", learning_rate=3e-3)
"""

import functools
import logging
from pathlib import Path
from typing import Any
from unittest import mock

import attrs
import numpy as np
import pytest
import torch

import rltrain
from rltrain import registry
from rltrain.algorithms.base import hardware
from rltrain.algorithms.base.state import load_trainer_state, trainer_state
from rltrain.demos import demo_file
from rltrain.demos.demonstrations import Demonstrations, Recording
from rltrain.demos.sources import read_recordings
from rltrain.export.runtime import OnnxPolicy
from rltrain.optim import compiler
from rltrain.play.actor import Actor
from rltrain.specs import Actions, BehaviorSpec, Steps
from rltrain.store import checkpoint
from rltrain_mocks.brains import MockEnv, check_actions, mock_spec, mock_steps
from rltrain_mocks.toy import BEHAVIOR, DelayedRewardTask, ToyTask

PASS_MARK = 0.8  # of a best return of 1, where ignoring the cue gives at most 0.5
COMPARED_STEPS = 1500  # enough for acting and updates to be replayed many times
# Sums of several rewards would hide the bootstrap, and a slow critic would need many more steps.
FOR_BOOTSTRAPS: dict[str, Any] = {"n_step": 1, "tau": 0.05, "critic_learning_rate": 0.02}


def conformance(trainer_type: str, steps: int = 6000, **hyperparameters: Any) -> type:
    """A pytest class. `steps` and `hyperparameters` are what the trainer gets to learn the toy tasks with."""
    return type("Conformance", (_Suite,), {"trainer_type": trainer_type, "steps": steps, "overrides": hyperparameters})


class _Suite:
    """The tests, for the trainer that `conformance` names."""

    trainer_type: str
    steps: int
    overrides: dict[str, Any]

    def test_learns_a_toy_task(self, tmp_path: Path) -> None:
        task = functools.partial(ToyTask, self._actions)
        run = self._train(tmp_path, task, self.steps)
        assert rltrain.evaluate(run, task)[BEHAVIOR].mean >= PASS_MARK

    def test_waits_for_a_delayed_reward(self, tmp_path: Path) -> None:
        if not self._trainer.needs_env:
            pytest.skip("it learns from no reward")
        task = functools.partial(DelayedRewardTask, self._actions)
        forced = {
            key: value for key, value in FOR_BOOTSTRAPS.items() if key in attrs.fields_dict(self._trainer.Settings)
        }
        run = self._train(tmp_path, task, self.steps // 2, **forced)
        assert rltrain.evaluate(run, task(is_sharp=True), episodes=16)[BEHAVIOR].mean == 1, (
            "It takes a small reward at once over a larger one later. Check that its target adds the discounted "
            "value of the next step, and adds none at a true end."
        )

    def test_survives_irregular_agents_and_exports(self, tmp_path: Path) -> None:
        spec = mock_spec(self._actions, ["vector", (1,)])
        env = functools.partial(MockEnv, {BEHAVIOR: spec})
        run = self._train(tmp_path, env, 600)
        assert rltrain.evaluate(run, env, episodes=20, deterministic=False)[BEHAVIOR].episodes == 20
        shipped = checkpoint.Checkpoint.from_data(*checkpoint.find_shipped(run / BEHAVIOR))
        assert_onnx_matches_policy(run / f"{BEHAVIOR}.onnx", shipped.policy())

    def test_resumes(self, tmp_path: Path) -> None:
        task = functools.partial(ToyTask, self._actions)
        first = checkpoint.load(self._train(tmp_path, task, 400) / BEHAVIOR)
        restored = self._trainer(first.spec, first.config, demonstrations=self._demonstrations(tmp_path, first.spec))
        load_trainer_state(restored, first.trainer)
        torch.testing.assert_close(trainer_state(restored), first.trainer, rtol=0, atol=0)
        second = checkpoint.load(self._train(tmp_path, task, first.step + 400, resume=True) / BEHAVIOR)
        assert second.step >= first.step + 400
        assert not _same_weights(first, second)

    def test_repeats_under_a_seed(self, tmp_path: Path) -> None:
        if self._trainer.asynchronous:
            pytest.skip("asynchronous workers race by design")
        task = functools.partial(ToyTask, self._actions)
        runs = [self._train(tmp_path / str(index), task, 400, seed=seed) for index, seed in enumerate((1, 1, 2))]
        first, again, other = (checkpoint.load(run / BEHAVIOR) for run in runs)
        assert _same_weights(first, again)
        assert not _same_weights(first, other)

    def test_compiles_to_the_same_numbers(self, tmp_path: Path, caplog: pytest.LogCaptureFixture) -> None:
        if self._trainer.asynchronous:
            pytest.skip("asynchronous workers race by design")
        task = functools.partial(ToyTask, self._actions)
        folder = tmp_path / "eager"
        eager = checkpoint.load(self._train(folder, task, COMPARED_STEPS, compiling="false") / BEHAVIOR)
        trainer = self._trainer(eager.spec, eager.config, demonstrations=self._demonstrations(folder, eager.spec))
        if not hardware.declares_compilable(trainer):
            pytest.skip("it is not compiled, as it or one of its networks does not say `compilable = True`")

        # NumPy's kernels round otherwise than torch's, and learning would blow that up.
        with mock.patch("rltrain.optim.tape.NUMPY_LIMIT", -1), caplog.at_level(logging.DEBUG, compiler.log.name):
            run = self._train(tmp_path / "compiled", task, COMPARED_STEPS, compiling="true")
        advice = "Remove `compilable = True`, or keep what changes in tensors."
        fallbacks = [message for message in caplog.messages if "runs uncompiled" in message]
        assert not fallbacks, f"{fallbacks[0]} {advice}"
        torch.testing.assert_close(
            dict(checkpoint.load(run / BEHAVIOR).policy().named_parameters()),
            dict(eager.policy().named_parameters()),
            rtol=0,
            atol=1e-4,
            msg=lambda difference: f"Compiled, it learns other weights. {advice}\n{difference}",
        )

    @property
    def _trainer(self) -> Any:
        return registry.load("trainers", self.trainer_type)

    @property
    def _actions(self) -> str:
        """The most demanding kind that the trainer declares."""
        return next(kind for kind in ("hybrid", "continuous", "discrete") if kind in self._trainer.action_kinds)

    def _train(
        self,
        folder: Path,
        env: Any,
        steps: int,
        seed: int = 0,
        resume: bool = False,
        compiling: str = "auto",
        **forced: Any,
    ) -> Path:
        settings: dict[str, Any] = {"batch_size": 64, "buffer_size": 128, "learning_rate": 3e-3}
        if issubclass(self._trainer, rltrain.OffPolicyTrainer):
            settings |= {"buffer_size": 5000, "buffer_init_steps": 100, "steps_per_update": 8}
        if not self._trainer.needs_env:
            settings["demo_path"] = str(write_toy_demo(folder / "toy.demo", self._actions))
        behavior = {
            "trainer_type": self.trainer_type,
            "hyperparameters": settings | self.overrides | forced,
            "network_settings": {"hidden_units": 32},
            "max_steps": steps,
        }
        saving = {"results_dir": folder, "resume": resume}
        config = {"behaviors": {BEHAVIOR: behavior}, "checkpoint_settings": saving, "env_settings": {"seed": seed}}
        return rltrain.train(config | {"torch_settings": {"compile": compiling}}, env)

    def _demonstrations(self, folder: Path, spec: BehaviorSpec) -> dict[str, Any]:
        paths = [each.as_posix() for each in folder.glob("*.demo")]
        return {path: Demonstrations(read_recordings(path), spec) for path in paths}


def write_toy_demo(path: Path, actions: str, episodes: int = 64, **options: Any) -> Path:
    """A perfect player of the toy task."""
    task = ToyTask(actions, agents=1, **options)
    spec = task.specs[BEHAVIOR]
    ticks = [task.reset().steps[BEHAVIOR]]
    taken = []
    while sum(each.endings for each in ticks) < episodes:
        taken += [task.best_actions()] * len(ticks[-1])  # an ending's is not stored
        ticks.append(task.step({BEHAVIOR: taken[-1]}).steps[BEHAVIOR])
    path.parent.mkdir(parents=True, exist_ok=True)
    columns = (np.concatenate(column) for column in zip(*taken, *taken[-1:] * len(ticks[-1]), strict=True))
    path.write_bytes(demo_file.to_bytes(Recording(BEHAVIOR, spec, Steps.concatenate(ticks), Actions(*columns))))
    return path


def assert_onnx_matches_policy(model: Path, policy: rltrain.Policy) -> None:
    """Over a few steps, so that memory counts. Sampled actions must at least be legal."""
    exported = OnnxPolicy(model, policy)
    rng = np.random.default_rng(0)
    ours = Actor(policy)
    theirs = Actor(exported)
    sampling = Actor(exported)
    for _ in range(3):
        steps = mock_steps(policy.spec, 7, rng=rng)
        expected = ours.act(policy, steps, True, False)
        actual = theirs.act(exported, steps, True, False)
        sampled = sampling.act(exported, steps, False, False)
        assert expected and actual and sampled
        np.testing.assert_allclose(actual.env_continuous, expected.env_continuous, atol=1e-5)
        np.testing.assert_array_equal(actual.action.discrete, expected.action.discrete)
        if expected.memory is not None and actual.memory is not None:
            np.testing.assert_allclose(actual.memory, expected.memory, atol=1e-5)
        check_actions(sampled.env_action, steps.mask, policy.spec.actions)


def _same_weights(first: checkpoint.Checkpoint, second: checkpoint.Checkpoint) -> bool:
    pairs = zip(first.policy().parameters(), second.policy().parameters(), strict=True)
    return all(torch.equal(*pair) for pair in pairs)
