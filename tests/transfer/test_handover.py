"""When the old policy's guidance fades, returns and ends."""

import numpy as np
import pytest

from helpers import make_trainer
from rltrain.transfer import handover
from rltrain.transfer.handover import Handover, Stage, Teacher

# Two such sets of 20 episodes differ by 0.32 in one standard error: sqrt(2 * (20 / 19) / 20).
RETURNS = np.tile([-1.0, 1.0], 10)
LEVEL = RETURNS - 0.6
BEHIND = RETURNS - 0.7


@pytest.fixture
def guide(mocker):
    """Takes updates after the student's given episodes, and returns the handover's state."""
    mocker.patch.multiple(handover, TEACHER_UPDATES=1, TEACHER_STEPS=0, FADING_UPDATES=8, MOST_UPDATES=30)
    old = make_trainer("ppo")
    new = make_trainer("nsac")
    passage = Handover("Toy", new, Teacher(old.config, old.policy))

    def go_on(returns, updates):
        passage.on_episodes(returns)
        new.updates += updates
        passage.teach()
        return passage.state_dict()

    go_on(RETURNS, 1)  # the teacher's turn
    return go_on


def test_guidance_fades_to_its_end_within_two_standard_errors_of_the_teacher(guide):
    assert guide(LEVEL, 7)["guidance"] == 1 / 8
    assert guide(LEVEL, 1)["stage"] == Stage.DONE


def test_guidance_returns_while_the_student_is_behind(guide):
    guide(LEVEL, 4)
    assert guide(BEHIND, 2)["guidance"] == 6 / 8
    assert guide(BEHIND, 10)["guidance"] == 1


def test_guidance_stays_until_the_student_has_played(guide):
    assert guide(RETURNS[:1], 10)["guidance"] == 1


def test_a_student_that_stays_behind_is_on_its_own_in_the_end(guide):
    assert guide(BEHIND, 28)["stage"] == Stage.STUDENT_IS_GUIDED
    assert guide(BEHIND, 1)["stage"] == Stage.DONE
