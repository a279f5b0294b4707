"""Several learners' averaged gradients."""

import copy

import numpy as np
import pytest
import torch

from helpers import fill, make_trainer
from rltrain import Adam, Batch
from rltrain.algorithms.base.state import optimizers_of, trainer_state
from rltrain.experience.buffer import Share
from rltrain.optim.sharing import Averager
from rltrain_mocks import mock_spec
from thread_ranks import on_ranks


def averager_of(rank, sizes, optimizers):
    averager = Averager(rank)
    averager.share = Share(rank.index, sizes)
    for optimizer in optimizers:
        averager.enroll(optimizer)
    return averager


@pytest.mark.parametrize("sizes", [(6, 6), (2, 7, 3), (12, 0)])
@pytest.mark.parametrize("memory", [None, {"sequence_length": 4, "memory_size": 8}])
@pytest.mark.parametrize("kind", ["ppo", "poca"])
def test_the_averaged_gradient_is_one_learners_on_the_joined_batch(kind, memory, sizes):
    """With uneven portions, padding, clipping, and a learner that has none. Adam's first mean is the gradient / 10."""
    settings = {"hyperparameters": {"max_grad_norm": 0.1}, "network_settings": {"memory": memory}, "time_horizon": 6}
    alone = fill(make_trainer(kind, mock_spec("continuous"), **settings), 20)
    rows = alone.buffer.finished_rows()
    alone.estimate_targets(rows)
    grid, real = alone.buffer.sequences(rows, alone.config.network_settings.sequence_length)
    chosen = np.random.default_rng(0).permutation(len(grid))[:12]
    learners = [copy.deepcopy(alone) for _ in sizes]

    def learn(trainer, sequences):
        return trainer.learn(trainer.buffer.batch(grid[sequences], None if real is None else real[sequences]))

    def learn_together(rank):
        trainer = learners[rank.index]
        averager = averager_of(rank, sizes, optimizers_of(trainer))
        trainer.buffer.share = averager.share
        own = np.split(chosen, np.cumsum(sizes))[rank.index]
        with averager.opened():
            return learn(trainer, own) if len(own) else None

    stats = on_ranks(len(sizes), learn_together)[0]
    expected = learn(alone, chosen)
    torch.testing.assert_close(stats["Losses/Value Loss"], expected["Losses/Value Loss"])
    assert max(each.abs().max() for each in alone.optimizer.state["means"]) > 1e-4
    torch.testing.assert_close(learners[0].optimizer.state, alone.optimizer.state, rtol=1e-4, atol=1e-8)
    for other in learners[1:]:
        torch.testing.assert_close(trainer_state(other), trainer_state(learners[0]), rtol=0, atol=0)


def test_learners_that_ask_for_different_steps_all_take_every_one():
    wishes = ["aab", "bm", ""]

    def learn(rank):
        weights = {"a": torch.ones(2, requires_grad=True), "b": torch.ones(3, requires_grad=True)}
        optimizers = {name: Adam([each], 0.1) for name, each in weights.items()}
        averager = averager_of(rank, (1, 1, 1), optimizers.values())
        batch = Batch(None, np.arange(3))
        with averager.opened():
            for name in wishes[rank.index]:
                if name == "m":
                    assert averager.mean(5.0) == 5.0
                else:
                    optimizers[name].minimize(lambda _, own=weights[name]: (own.sum() * (1 + rank.index), {}), batch)
        return weights

    first, *others = on_ranks(3, learn)
    assert first["a"].tolist() == pytest.approx([0.8] * 2)
    assert first["b"].tolist() == pytest.approx([0.9] * 3)
    torch.testing.assert_close(others, [first] * 2, rtol=0, atol=0)


def test_a_gradient_that_is_not_finite_on_one_learner_is_skipped_by_all():
    def learn(rank):
        weight = torch.ones(2, requires_grad=True)
        optimizer = Adam([weight], 0.1)
        with averager_of(rank, (1, 1), [optimizer]).opened():
            optimizer.minimize(lambda _: (weight.sum() / rank.index, {}), Batch(None, np.arange(2)))
        return weight.tolist(), optimizer.skipped

    assert on_ranks(2, learn) == [([1, 1], 1)] * 2


@pytest.mark.parametrize("sizes", [(500, 500), (510, 490), (100, 300, 600), (1,)])
@pytest.mark.parametrize("batch_size", [10, 64, 333, 1000])
def test_portions_add_up_to_the_batch_and_follow_the_sizes(sizes, batch_size):
    portions = [Share(index, sizes).portion(batch_size) for index in range(len(sizes))]
    assert sum(portions) == batch_size
    assert portions == pytest.approx([batch_size * each / sum(sizes) for each in sizes], abs=1 + batch_size / 64)
