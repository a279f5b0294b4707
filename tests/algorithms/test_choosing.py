"""What `--auto` chooses is a valid config, within its stated bounds."""

import pytest
import torch
from torch.utils.flop_counter import FlopCounterMode

from rltrain import ActionSpec, ObservationSpec, registry
from rltrain.algorithms import choosing
from rltrain.config.loading import behavior_from_dict
from rltrain.config.reader import merged
from rltrain_mocks import mock_spec, mock_steps

CAMERA = ObservationSpec((3, 84, 84), dtype="uint8")
MEMORY = {"network_settings": {"memory": {"sequence_length": 64, "memory_size": 128}}}
TASKS = [
    (mock_spec("continuous", [(1,)]), {}),
    (mock_spec(ActionSpec(39), [(243,)]), {}),
    (mock_spec(ActionSpec(3, (9, 9, 9, 2)), [(500,), "goal"]), {}),
    (mock_spec("discrete", [CAMERA]), {}),
    (mock_spec("hybrid", ["entities", "vector"]), {}),
    (mock_spec("discrete"), MEMORY),
]


def chosen(spec, task=None, agents=8, group_size=1, replay_bytes=100 << 20):
    task = {"trainer_type": "ppo"} | (task or {})
    choice = choosing.choose(spec, behavior_from_dict(task, "test"), agents, group_size, replay_bytes)
    return behavior_from_dict(merged(task, choice.settings), "test")


def trainer_of(spec, config):
    return registry.load("trainers", config.trainer_type)(spec, config)


def decision_cost(spec, config):
    """Multiplications, and those of an LSTM, which the counter does not see."""
    policy = registry.load("trainers", config.trainer_type).make_policy(spec, config)
    steps = mock_steps(spec, 1)
    inputs = [torch.from_numpy(each) for each in steps.observations]
    with FlopCounterMode(display=False) as counter:
        policy.step(inputs, torch.from_numpy(steps.mask).float(), torch.zeros(1, 1, policy.body.memory_size))
    recurrent = policy.body.recurrent.parameters() if policy.body.recurrent else []
    return counter.get_total_flops() / 2 + sum(each.numel() for each in recurrent)


@pytest.mark.parametrize(("spec", "task"), TASKS)
def test_a_decision_costs_at_most_twice_that_of_default_ppo(spec, task):
    default = behavior_from_dict({"trainer_type": "ppo"} | task, "test")
    assert decision_cost(spec, chosen(spec, task)) <= 2 * decision_cost(spec, default)


@pytest.mark.parametrize(("spec", "task"), TASKS)
def test_replay_stays_within_its_memory(spec, task):
    buffer = trainer_of(spec, chosen(spec, task)).buffer
    assert buffer.row_bytes * buffer.capacity <= 100 << 20
    assert buffer.row_bytes * buffer.capacity > 90 << 20 or buffer.capacity == choosing.MOST_REPLAY_STEPS


@pytest.mark.parametrize(
    ("milliseconds", "agents", "ratio"), [(2, 1, 1), (2, 8, 1), (16, 1, 1.5), (13, 10, 3), (6, 32, 4), (5, 512, 64)]
)
def test_the_ratio_follows_the_time_of_an_update(milliseconds, agents, ratio):
    assert choosing.steps_per_update(milliseconds / 1000, agents) == ratio


def test_a_body_with_many_joints_gets_wider_critics():
    assert [chosen(spec).hyperparameters.critic_units for spec, _ in TASKS[:2]] == [128, 256]


@pytest.mark.parametrize("side", [3, 8, 20])
def test_any_image_gets_an_encoder_that_fits(side):
    spec = mock_spec("discrete", [(2, side, side)])
    assert trainer_of(spec, chosen(spec)).policy.body.size == 128


def test_memory_is_kept_and_never_added():
    assert chosen(mock_spec(), MEMORY).network_settings.sequence_length == 64
    assert chosen(mock_spec()).network_settings.memory is None


@pytest.mark.parametrize(("group_size", "batch_size"), [(1, 128), (2, 128), (4, 64), (20, 32)])
def test_larger_groups_get_smaller_batches_of_the_same_trainer(group_size, batch_size):
    config = chosen(mock_spec(), group_size=group_size)
    assert (config.trainer_type, config.hyperparameters.batch_size) == ("nsac", batch_size)


def test_cloning_takes_one_batch_after_each_update():
    config = chosen(mock_spec(), {"behavioral_cloning": {"demo_path": "a.demo", "strength": 0.5}})
    assert config.behavioral_cloning.num_epoch == 1
    assert config.behavioral_cloning.samples_per_update == config.behavioral_cloning.batch_size
    assert config.behavioral_cloning.strength == 0.5
