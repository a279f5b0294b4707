"""When a lesson ends."""

import threading

import pytest

from games import finished, lessons
from helpers import write_config
from rltrain import Status
from rltrain.config.loading import load_config
from rltrain.play.actor import Actor
from rltrain.play.messages import Block, NewBehavior, Rollout
from rltrain.run.hooks.curriculum import Curriculum
from rltrain.run.learner import Learner
from rltrain.run.orchestrator import Orchestrator
from rltrain.run.plan import resolve
from rltrain.run.trainers import Trainers
from rltrain_mocks import mock_spec, mock_steps


def curriculum(**criteria):
    return Curriculum(load_config({"behaviors": {"A": None}, "environment_parameters": lessons(**criteria)}))


@pytest.mark.parametrize("measure", ["reward", "group_reward"])
def test_a_lesson_needs_enough_episodes_above_its_threshold(measure):
    course = curriculum(measure=measure, threshold=1, min_lesson_length=2, signal_smoothing=False)
    numbers = []
    for value in (9, -7, 8, -5, 9, 9):
        course.advance("A", 0, finished(**{measure: value}))
        numbers.append(course.lessons["size"])
    assert numbers == [0, 0, 0, 1, 1, 2]  # means of 1 and 0.5 fall short; each lesson starts a new count
    assert course.values["size"].value == 2
    assert course.is_complete


def test_smoothing_and_progress():
    smooth = curriculum(threshold=7)
    timed = curriculum(measure="progress", threshold=0.5)
    for value in (0, 8):
        smooth.advance("A", 0, finished(value))
    assert smooth.describe() == ["size lesson 0: reward 6 of 7"]
    assert timed.advance("A", 0.5, None) is False
    assert timed.advance("B", 0.9, None) is False
    assert timed.advance("A", 0.51, None) is True


def test_a_lesson_that_names_a_behavior_which_never_shows_up_is_an_error(cli):
    config = write_config(None, top={"environment_parameters": lessons("Toi")})
    code, _, err = cli(config, "--env", "toy:discrete")
    assert code == 2
    assert "unknown behavior 'Toi'" in err


def test_episodes_of_an_earlier_lesson_do_not_count_for_the_next():
    done = {"measure": "reward", "behavior": "Toy", "threshold": 0.5, "min_lesson_length": 2}
    lessons = [{"value": level, "completion_criteria": done} for level in range(3)] + [{"value": 3}]
    config = load_config(write_config(top={"environment_parameters": {"level": {"curriculum": lessons}}}))
    learner = Learner(resolve(config), Trainers(resolve(config).config))
    curriculum = Curriculum(config)
    spec = mock_spec()
    run = Orchestrator(learner, [curriculum], threading.Event())

    def episodes():
        first = mock_steps(spec, 4)
        last = mock_steps(spec, 4)
        last.status[:] = Status.TERMINATED
        last.reward[:] = 1
        decisions = Actor(policy).act(policy, first, False, True)
        version = run.task.version
        return [Block("Toy", first, decisions, task_version=version), Block("Toy", last, task_version=version)]

    run.learn_from(Rollout(new_behaviors={"Toy": NewBehavior(spec)}))
    policy = learner.behaviors["Toy"].trainer.policy
    run.learn_from(Rollout(episodes() + episodes() + episodes()))
    assert curriculum.lessons == {"level": 1}
    assert learner.behaviors["Toy"].scores.returns.mean() is None
    run.learn_from(Rollout(episodes()))
    assert curriculum.lessons == {"level": 2}
