"""Opens the runs that releases stored. Like all of this folder, it imports only public names."""

import contextlib
import functools
import shutil
from pathlib import Path
from unittest import mock

import numpy as np
import torch

import rltrain
from rltrain import ActionSpec, BehaviorSpec, ObservationSpec, Status, Steps, Tick

FIXTURES = Path(__file__).parents[1] / "fixtures"
RUNS = {run.name: run for run in sorted(FIXTURES.glob("runs-*/*/"))}  # no two releases use one name
PLUGINS = sorted(FIXTURES.glob("plugins-*"))
DEMO = FIXTURES / "runs-0.1.0/expert.demo"
BEHAVIOR = "Agent"
REPLAY = "last_replay_buffer.npz"


def copy_of(name):
    """In the current folder, where the run's config expects itself and its demo."""
    shutil.copy(DEMO, ".")
    return shutil.copytree(RUNS[name], Path("results", name))


def checkpoint_in(run):
    return torch.load(run / BEHAVIOR / "checkpoint.pt", weights_only=True)


def spec_of(run):
    spec = checkpoint_in(run)["spec"]
    sensors = (
        ObservationSpec(tuple(each["shape"]), each["name"], each["dtype"], each["is_goal"])
        for each in spec["observations"]
    )
    actions = ActionSpec(spec["actions"]["continuous"], tuple(spec["actions"]["branches"]))
    return BehaviorSpec(tuple(sensors), actions, spec["unity_version"])


def recording_of(run):
    """The inputs `obs_N` and `mask`, and the answers `continuous` and `discrete`. Each is [ticks, agents, ...]."""
    with np.load(run / "recording.npz") as file:
        return dict(file)


def resume(run, env, **settings):
    """`settings` replace those of the behavior, by dotted key. With no `env`, it is the run's own."""
    overrides = {f"behaviors.{BEHAVIOR}.{key}": value for key, value in ({"max_steps": 10_000} | settings).items()}
    rltrain.train(run / "configuration.yaml", env, overrides=overrides | {"checkpoint_settings.resume": True})


def attribute_at(trainer, path):
    """What a dotted name in a checkpoint stands for. A name that starts with `signal_` is a reward signal's."""
    return functools.reduce(getattr, path.split("."), trainer.signals if path.startswith("signal_") else trainer)


@contextlib.contextmanager
def trainers_built(prepare=lambda trainer: None):
    """A list that each new trainer joins."""
    built = []
    original = rltrain.Trainer.__init__

    def init(trainer, *arguments, **options):
        original(trainer, *arguments, **options)
        prepare(trainer)
        built.append(trainer)

    with mock.patch.object(rltrain.Trainer, "__init__", init):
        yield built


class Script(rltrain.Env):
    """Shows a recording's observations as one episode for each agent, and keeps the actions that come back.

    With `ticks`, it stops the run after that many.
    """

    def __init__(self, spec, recording, ticks=None, team=0):
        super().__init__(None, rltrain.EnvContext())
        self.specs = {BEHAVIOR: spec}
        self.recording = recording
        self.ticks = ticks
        self.team = team
        self.actions = []

    def reset(self):
        return Tick({BEHAVIOR: self._steps(0)})

    def step(self, actions):
        self.actions.append([np.array(column) for column in actions[BEHAVIOR]])
        if len(self.actions) == self.ticks:
            raise rltrain.Stopped
        tick = len(self.actions) % len(self.recording["mask"])
        endings = [] if tick else [self._steps(0, Status.TERMINATED)]
        return Tick({BEHAVIOR: Steps.join([*endings, self._steps(tick)])})

    def _steps(self, tick, status=Status.DECIDING):
        sensors = range(len(self.specs[BEHAVIOR].observations))
        mask = self.recording["mask"][tick]
        return Steps(
            agent=np.arange(len(mask)),
            observations=[self.recording[f"obs_{index}"][tick] for index in sensors],
            mask=mask,
            reward=np.zeros(len(mask), np.float32),
            status=np.full(len(mask), status, np.int8),
            team=np.full(len(mask), self.team),
        )


def answers(run, recording):
    """The likeliest actions of the run's policy, as a recording holds them."""
    script = Script(spec_of(run), recording)
    ticks, agents, _ = recording["mask"].shape
    rltrain.evaluate(run, lambda: script, episodes=agents, deterministic=True)
    continuous, discrete = zip(*script.actions[:ticks], strict=True)
    return {"continuous": np.stack(continuous), "discrete": np.stack(discrete)}
