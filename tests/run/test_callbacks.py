"""`train` for Python programs: callbacks, and the arguments that stand for flags."""

import statistics
from pathlib import Path

import numpy as np
import pytest
import torch
import yaml

import rltrain
from helpers import RUN, saved, scalars, small
from rltrain.report.stats import EPISODE_LENGTH, EVALUATION_REWARD, REWARD
from rltrain.store.checkpoint import Checkpoint
from rltrain_mocks import MockEnv, mock_spec

TOY = "toy:discrete"
EVENTS = ["on_episode", "on_summary", "on_checkpoint", "on_best"]


def train(*callbacks, steps=300, **arguments):
    config = {"behaviors": {"Toy": small(max_steps=steps, checkpoint_interval=100)}}
    return rltrain.train(config, TOY, callbacks=callbacks, **{"seed": 1} | arguments)


def raising(event, error):
    def method(self, *_):
        raise error

    return type("Raising", (rltrain.Callback,), {event: method})()


def settings():
    return yaml.safe_load((RUN / "configuration.yaml").read_text())


class Diary(rltrain.Callback):
    """Keeps all that it is told."""

    def __init__(self):
        self.episodes = []
        self.summaries = []
        self.checkpoints = []
        self.bests = []

    def on_episode(self, behavior, step, reward, length):
        self.episodes.append({"behavior": behavior, "step": step, "reward": reward, "length": length})

    def on_summary(self, behavior, summary):
        self.summaries.append((summary, len(self.episodes)))

    def on_checkpoint(self, behavior, step, path):
        assert Checkpoint.read(path).step == step
        self.checkpoints.append(path)

    def on_best(self, behavior, step, path):
        assert Checkpoint.read(path).step == step
        self.bests.append(step)


def test_a_callback_is_told_what_the_run_records():
    train(diary := Diary())
    assert [(each.step, pytest.approx(each.scalars[REWARD])) for each, _ in diary.summaries] == scalars(RUN / "Toy")[
        REWARD
    ]
    first, count = diary.summaries[0]
    assert [each["reward"] for each in diary.episodes[:count]] == first.histograms[REWARD].tolist()
    assert statistics.fmean(each["length"] for each in diary.episodes[:count]) == first.scalars[EPISODE_LENGTH]
    assert list(map(type, diary.episodes[0].values())) == [str, int, float, int]
    assert len(diary.checkpoints) == 3
    assert set(diary.checkpoints) == set((RUN / "Toy").glob("Toy-*.pt"))
    assert diary.bests[-1] == saved(which="best").step


def test_evaluations_come_as_summaries():
    train(diary := Diary(), overrides={"evaluation": {"every_steps": 200, "episodes": 2}})
    assert sum(EVALUATION_REWARD in each.scalars for each, _ in diary.summaries) == 1


@pytest.mark.parametrize("event", EVENTS)
def test_stopped_ends_the_run_which_saves_and_returns(event):
    assert train(raising(event, rltrain.Stopped), diary := Diary(), steps=10**6) == RUN
    assert saved().step < 2100  # the first evaluation is at 2,000
    assert diary.checkpoints[-1].name == f"Toy-{saved().step}.pt"


@pytest.mark.parametrize(("event", "error"), [*((event, KeyError) for event in EVENTS), ("on_summary", SystemExit)])
def test_a_callback_that_raises_loses_no_step(event, error):
    with pytest.raises(error, match="resume=True"):
        train(raising(event, error("typo")), diary := Diary(), steps=10**6)
    reached = saved().step
    assert reached >= diary.episodes[-1]["step"]
    train(steps=reached + 50, resume=True)
    assert saved().step >= reached + 50


def test_an_error_at_the_last_checkpoint_lets_the_other_behaviors_save():
    specs = {"A": mock_spec(), "B": mock_spec()}
    with pytest.raises(KeyError):
        rltrain.train(
            {"default_settings": small(max_steps=40)},
            lambda: MockEnv(specs),
            callbacks=[raising("on_checkpoint", KeyError())],
        )
    assert saved("A").step >= 40
    assert saved("B").step >= 40


def test_a_callback_that_evaluates_and_scribbles_leaves_training_as_it_was():
    class Meddler(rltrain.Callback):
        """Does what users do."""

        def on_summary(self, behavior, summary):
            summary.scalars.clear()

        def on_checkpoint(self, behavior, step, path):
            assert rltrain.evaluate(path, episodes=2)["Toy"].episodes == 2

    train(Meddler())
    train(run_id="alone")
    torch.testing.assert_close(saved().trainer["policy"], saved(run="results/alone").trainer["policy"], rtol=0, atol=0)


@pytest.mark.parametrize(
    ("callbacks", "cure"), [(Diary(), "brackets"), ([Diary], "an instance"), ([print], "Subclass rltrain.Callback")]
)
def test_what_is_no_list_of_callbacks_is_refused_before_the_run(callbacks, cure):
    with pytest.raises(rltrain.UserError, match=cure):
        rltrain.train(env=TOY, callbacks=callbacks)
    assert not Path("results").exists()


def test_a_method_that_is_never_called_gets_a_warning(caplog):
    train(raising("_on_step", KeyError()), steps=10)
    assert "never calls Raising._on_step" in caplog.text


def test_seed_force_and_resume_are_the_flags():
    train(steps=50, seed=np.int64(0))
    assert settings()["env_settings"]["seed"] == 0
    with pytest.raises(rltrain.UserError, match="already holds a run"):
        train()
    rltrain.train(resume=True, overrides={"behaviors.*.max_steps": 100})
    assert saved().step >= 100
    train(steps=20, force=True)
    assert saved().step < 50


def test_numpy_numbers_are_stored_as_plain_ones():
    given = {
        "hyperparameters.learning_rate": np.float32(0.001),
        "hyperparameters.batch_size": np.int32(16),
        "hyperparameters.beta": np.array(0.25),
        "network_settings.normalize": np.True_,
    }
    train(steps=np.int64(10), overrides={f"behaviors.Toy.{key}": value for key, value in given.items()})
    stored = settings()["behaviors"]["Toy"]
    assert stored["hyperparameters"]["learning_rate"] == 0.001
    assert stored["hyperparameters"]["batch_size"] == 16
    assert stored["hyperparameters"]["beta"] == 0.25
    assert stored["network_settings"]["normalize"] is True
