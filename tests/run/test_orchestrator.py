"""The loop itself, with a scripted sampler and a hook that writes down what it is told."""

import threading

import attrs
import pytest

from helpers import small
from rltrain import RltrainError, Stopped
from rltrain.config.loading import load_config
from rltrain.play.messages import Block, NewBehavior, Rollout
from rltrain.play.sampler import Sampler
from rltrain.run.behavior import Behavior
from rltrain.run.hook import Hook
from rltrain.run.learner import Learner
from rltrain.run.orchestrator import Orchestrator
from rltrain.run.plan import resolve
from rltrain.run.trainers import Trainers
from rltrain_mocks import mock_spec

NEW = Rollout(new_behaviors={"Toy": NewBehavior(mock_spec())})
TICK = Rollout([Block("Toy")])


class Scripted(Sampler):
    """Gives each rollout of `script` in turn, or raises what stands in its place."""

    def __init__(self, events, *script):
        self.events = events
        self.script = iter(script)
        self.tasks = []

    def collect(self, policies, task):
        self.events.append("collect")
        self.tasks.append(task)
        if not isinstance(line := next(self.script, Stopped()), Rollout):
            raise line
        return line

    def start_step(self):
        self.events.append("send")


class Recorder(Hook):
    """Asks for one more reset after each block."""

    def __init__(self, events):
        self.events = events

    def on_new_behaviors(self, behaviors):
        self.events.append("on_new_behaviors")

    def on_steps(self, behavior, block, episodes):
        self.events.append("on_steps")

    def next_task(self, task):
        return attrs.evolve(task, resets=self.events.count("on_steps"))

    def after_learning(self, behavior):
        self.events.append("after_learning")

    def after_rollout(self, rollout):
        self.events.append("after_rollout")

    def finish(self):
        self.events.append("finish")


@pytest.fixture
def events(mocker):
    noted = []
    mocker.patch.object(Behavior, "update", lambda self: noted.append("learn"))
    return noted


def run(sampler, hook, stop=None):
    plan = resolve(load_config({"behaviors": {"Toy": small()}, "env_settings": {"env_path": "toy:hybrid"}}))
    Orchestrator(Learner(plan, Trainers(plan.config)), [hook], stop or threading.Event()).run(sampler)


def test_actions_are_sent_before_learning_and_hooks_are_called_in_order(events):
    run(Scripted(events, NEW, TICK), Recorder(events))
    assert events == [
        *("collect", "send", "on_new_behaviors", "after_rollout"),
        *("collect", "send", "on_steps", "learn", "after_learning", "after_rollout"),
        *("collect", "finish"),
    ]


def test_a_hooks_task_reaches_the_next_collect(events):
    run(sampler := Scripted(events, NEW, TICK, TICK), Recorder(events))
    assert [task.resets for task in sampler.tasks] == [0, 0, 1, 2]


def test_a_stop_ends_the_loop_after_its_pass(events):
    stop = threading.Event()
    hook = Recorder(events)
    hook.after_learning = lambda behavior: stop.set()
    run(Scripted(events, NEW, TICK, TICK), hook, stop)
    assert events[-4:] == ["on_steps", "learn", "after_rollout", "finish"]


@pytest.mark.parametrize(("error", "finishes"), [(ZeroDivisionError, 1), (SystemExit, 1), (KeyboardInterrupt, 0)])
def test_hooks_finish_after_any_error_but_a_second_ctrl_c(events, error, finishes):
    with pytest.raises(error):
        run(Scripted(events, NEW, error()), Recorder(events))
    assert events.count("finish") == finishes


def test_a_failure_to_finish_does_not_hide_the_first_error(events, mocker, caplog):
    mocker.patch.object(Recorder, "finish", side_effect=RltrainError("The disk is full."))
    with pytest.raises(ZeroDivisionError):
        run(Scripted(events, NEW, ZeroDivisionError()), Recorder(events))
    assert "The disk is full." in caplog.text
