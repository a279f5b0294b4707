"""`rltrain shrink`: distills a policy (the teacher) into the smallest network (the student) that keeps its score.

The student plays, and learns what the teacher would have done in each state (DAgger: Ross et al., 2011). So it also
learns to recover from its own mistakes, which a recording of the teacher never shows.
"""

import logging

import attrs
import numpy as np
import torch

from rltrain.errors import RltrainError
from rltrain.networks.policy import Policy, StochasticPolicy
from rltrain.optim.optimizer import Adam
from rltrain.tools.grading import Grader
from rltrain.tools.terminal import progress_bar
from rltrain.transfer.handover import Relay, Stage

log = logging.getLogger(__name__)

LAYER_SIZES = ([4], [8], [16], [16, 16], [24, 24], [32, 32], [48, 48], [64, 64], [128, 128], [256, 256])
# Each round collects steps and then trains on them. The teacher plays the first round, and the student the rest.
ROUNDS = 5
STEPS_PER_ROUND = 2000
UPDATES_PER_ROUND = 400
BATCH_SIZE = 256
FEWEST_EPISODES = 10  # the fewest episodes on which a student is scored
# The initial learning rate for layers of up to 16 units. It is lower for wider layers, and decays to 0.
LEARNING_RATE = 0.02


def shrink(grader: Grader, keep: float) -> Policy:
    """Train ever larger networks to imitate the model.

    Returns the first that keeps the fraction `keep` of its score.
    """
    for sizes in LAYER_SIZES:
        student = _student_of(grader.trained, sizes)
        if _weights_in(student) >= _weights_in(grader.trained):
            break
        _distill(grader, student)
        for episodes in (max(FEWEST_EPISODES, grader.episodes // part) for part in (16, 4, 1)):
            grade = grader.grade(student, episodes)
            if grade.share + grade.ci95 < keep:  # a few episodes are enough to reject a poor student
                break
        log.info("Hidden layers %s get %s.", sizes, grade)
        if grade.share >= keep:
            return student
    raise RltrainError(f"No smaller network keeps {keep:.0%} of the score, so nothing was written. Lower --keep.")


def _student_of(teacher: Policy, sizes: list[int]) -> Policy:
    """Build an untrained student that reads the same sensors. It has memory if the teacher has."""
    old = teacher.settings
    memory = old.memory and attrs.evolve(old.memory, memory_size=min(old.memory.memory_size, 2 * sizes[-1]))
    settings = attrs.evolve(
        old,
        normalize=True,
        hidden_units=sizes[0],  # sets the size of an image encoder's output
        layer_sizes=sizes,
        activation=None,
        goal_conditioning_type="none",
        memory=memory,
    )
    student = StochasticPolicy(teacher.spec, settings, squash=True, initial_std=0.2)
    student.body.normalizer.drop_initial_sample()
    return student


def _weights_in(policy: Policy) -> int:
    return sum(each.numel() for each in policy.parameters())


def _distill(grader: Grader, student: Policy) -> None:
    relay = Relay(grader.trained, student)
    buffer = grader.new_buffer(ROUNDS * STEPS_PER_ROUND, relay.body.memory_size, student.settings.sequence_length)
    first_rate = LEARNING_RATE * min(1, 16 / student.settings.widths[0])
    optimizer = Adam(student.parameters(), first_rate, max_grad_norm=1)
    rng = np.random.default_rng(int(torch.randint(2**31, ())))
    with progress_bar(f"Training hidden layers {student.settings.widths}") as show:
        for update in range(updates := ROUNDS * UPDATES_PER_ROUND):
            if update % UPDATES_PER_ROUND == 0:
                grader.record(relay, buffer, STEPS_PER_ROUND)
                relay.stage.fill_(Stage.STUDENT_IS_GUIDED)
                student.body.normalizer.update(buffer.sample(STEPS_PER_ROUND, rng).observations)
            optimizer.learning_rate = first_rate * (1 - update / updates)
            optimizer.minimize(relay.loss, buffer.sample(BATCH_SIZE, rng))
            show(update / updates)
