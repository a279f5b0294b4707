"""The off-policy cycle: when it updates, and what its batches hold."""

import pytest
import torch

from by_hand import COIN
from helpers import fill, make_trainer
from rltrain import Status
from rltrain.play.actor import Actor
from rltrain_mocks import mock_spec, mock_steps


@pytest.mark.parametrize(
    ("status", "heeds_ends", "expected"),
    [(Status.TERMINATED, True, 6), (Status.TRUNCATED, True, 6 + 0.5 * 70), (Status.TERMINATED, False, 6 + 0.5 * 70)],
)
def test_time_outs_bootstrap_from_the_final_observation(status, heeds_ends, expected):
    signals = {"extrinsic": {"gamma": 0.5, "strength": 2, "use_terminal_states": heeds_ends}}
    ppo, sac = (make_trainer(kind, mock_spec("discrete", [(1,)]), reward_signals=signals) for kind in ("ppo", "sac"))
    for trainer in (ppo, sac):
        for observed, statuses in (([1], [0]), ([7, 0], [status, 0])):  # it ends on 7, and restarts on 0
            steps = mock_steps(trainer.spec, [0] * len(statuses), statuses)
            steps.observations[0][:, 0] = observed
            steps.reward[:] = 1
            steps.group_reward[:] = 2
            trainer.observe(steps, Actor(trainer.policy).act(trainer.policy, steps, False, True))
    ppo.critic.forward = lambda batch: 10 * batch.observations[0]
    ppo.estimate_targets(ppo.buffer.finished_rows())
    assert ppo.buffer["returns"][0, 0] == expected
    batch = sac.sample()
    assert (batch.rewards + batch.discount * 10 * batch.bootstrap.observations[0] == expected).all()


def test_off_policy_updates_are_spread_out_at_their_ratio():
    trainer = make_trainer(
        "sac", hyperparameters={"steps_per_update": 2.5, "buffer_init_steps": 40, "buffer_size": 500}
    )
    counts = []
    for seed in range(30):
        if fill(trainer, 1, agents=5, seed=seed).is_ready():
            trainer.update()
        counts.append(trainer.updates)
    assert counts == [0] * 8 + list(range(1, 45, 2))  # the first tick completes no step


@pytest.mark.parametrize(("buffer_size", "expected"), [(500, 60), (40, 40)])
def test_the_warm_up_counts_steps_and_not_the_rows_of_replay(buffer_size, expected):
    """An episode of one step takes two rows."""
    trainer = make_trainer("sac", COIN, hyperparameters={"buffer_init_steps": 60, "buffer_size": buffer_size})
    while not trainer.is_ready():
        for status in (0, Status.TERMINATED):
            steps = mock_steps(COIN, 1, [status])
            trainer.observe(steps, Actor(trainer.policy).act(trainer.policy, steps, False, True))
    assert trainer.steps == expected


def test_n_step_returns_stop_at_the_episodes_end():
    trainer = make_trainer("sac", COIN, hyperparameters={"n_step": 3}, reward_signals={"extrinsic": {"gamma": 0.5}})
    for status, reward in ((0, 0), (0, 1), (0, 2), (0, 4), (Status.TERMINATED, 8)):
        steps = mock_steps(COIN, 1, [status])
        steps.reward[:] = reward
        trainer.observe(steps, Actor(trainer.policy).act(trainer.policy, steps, False, True))
    batch = trainer.sample()
    found = zip(
        batch.rows.tolist(),
        batch.rewards[:, 0].tolist(),
        batch.discount[:, 0].tolist(),
        batch.bootstrap.rows.tolist(),
        strict=True,
    )
    assert set(found) == {(0, 3, 0.125, 3), (1, 6, 0, 4), (2, 8, 0, 4), (3, 8, 0, 4)}


@pytest.mark.parametrize("n_step", [1, 4])
def test_a_signals_reward_is_reported_for_one_step(n_step):
    trainer = fill(make_trainer("sac", hyperparameters={"n_step": n_step}, reward_signals={"rnd": {}}), 12)
    trainer.signals.rewards = lambda batch: torch.full((len(batch), 1), 1.5)
    assert trainer.is_ready()
    assert trainer.update()["Policy/Rnd Reward"] == 1.5
