"""Each loss against values worked out by hand, with the networks' outputs pinned."""

import math

import numpy as np
import pytest
import torch
from pytest import approx

from helpers import answer_with, batch_of, fill, make_trainer
from rltrain import ActionSpec, Adam, Batch, Status
from rltrain.algorithms.d4pg import project
from rltrain.networks.distributions import SquashedGaussian
from rltrain.play.actor import Actor
from rltrain_mocks import mock_spec, mock_steps

LOG_HALF = math.log(0.5)  # of a fair coin
LOG_PEAK = -0.5 * math.log(2 * math.pi)  # of a unit Gaussian at its mean
COIN, LINE, BOTH = (mock_spec(each) for each in (ActionSpec(0, (2,)), ActionSpec(1), ActionSpec(1, (2,))))


def numbers(stats):
    return {
        tag.split("/")[-1]: value.tolist() if isinstance(value, torch.Tensor) else value for tag, value in stats.items()
    }


@torch.no_grad()
def pin_q(network, *outputs):
    """One list of outputs for each copy."""
    network.weights[-1].zero_()
    network.biases[-1].copy_(torch.tensor(outputs)[:, None])


def test_ppo_clips_each_action_on_its_own():
    trainer = make_trainer("ppo", BOTH, hyperparameters={"beta": 0.1})
    for layer, outputs in (
        (trainer.policy.mean, [0.0]),
        (trainer.policy.logits, [0.0, 0.0]),
        (trainer.critic.head, [1.0]),
    ):
        answer_with(layer, *outputs)
    old = [[LOG_PEAK - math.log(ratio), LOG_HALF - math.log(other)] for ratio, other in ((1.5, 0.9), (0.5, 1.5))]
    total, stats = trainer.loss(batch_of(trainer, 2, log_prob=old, advantage=[[2], [-1]], returns=[[4], [0]]))
    policy_loss = -(1.2 * 2 + 0.9 * 2 + 0.8 * -1 + 1.5 * -1) / 4
    entropy = (0.5 - LOG_PEAK) - LOG_HALF
    assert numbers(stats) == approx({"Policy Loss": 0.475, "Value Loss": (9 + 1) / 2, "Entropy": entropy, "Beta": 0.1})
    assert total.item() == approx(policy_loss + 0.5 * 5 - 0.1 * entropy)


def test_entropy_is_the_mean_over_dimensions_plus_the_sum_over_branches():
    trainer = make_trainer("ppo", mock_spec(ActionSpec(3, (2, 4))))
    answer_with(trainer.policy.logits, *[0.0] * 6)
    entropy = trainer.policy(batch_of(trainer, 1, mask=[[1, 1, 1, 0, 1, 1]])).entropy()
    assert entropy.item() == approx(0.5 - LOG_PEAK + math.log(2) + math.log(3))


@pytest.mark.parametrize(("epsilon", "halfway"), [(0.3, 0.2), (0.05, 0.05)])
def test_schedules_fall_linearly_and_never_rise(epsilon, halfway):
    trainer = make_trainer("ppo", hyperparameters={"epsilon": epsilon, "learning_rate": 0.002}, max_steps=1000)
    trainer.advance(500)
    assert float(trainer.epsilon) == approx(halfway)
    assert trainer.scheduled_learning_rate(0.002) == approx(0.001)


def test_kl_penalty(mocker):
    trainer = make_trainer("ppo", COIN, hyperparameters={"objective": "kl_penalty", "desired_kl": 0.01})
    trainer.kl_coefficient.fill_(3)
    objective = trainer.objective(torch.tensor([[math.log(2)]]), torch.tensor([[5.0]]))
    assert objective.item() == approx(2 * 5 - 3 * (2 - 1 - math.log(2)))
    mocker.patch.object(trainer, "kl_from_actor", side_effect=[0.016, 0.014, 0.007, 0.006])
    assert [float(trainer.after_epochs(None)["Policy/KL Coefficient"]) for _ in range(4)] == [6, 6, 6, 3]


@pytest.mark.parametrize(("kl", "factor"), [(0.021, 1 / 1.5), (0.019, 1), (0.006, 1), (0.004, 1.5)])
def test_adaptive_learning_rate(mocker, kl, factor):
    trainer = fill(
        make_trainer("ppo", hyperparameters={"learning_rate_schedule": "adaptive", "num_epoch": 2}, time_horizon=4), 20
    )
    mocker.patch.object(trainer, "kl_from_actor", return_value=kl)
    assert trainer.update()["Policy/Learning Rate"] == approx(3e-4 * factor)


@pytest.mark.parametrize(("kind", "std"), [("fixed", 0.8), ("linear", 0.5), ("learned", 0.8), ("network", 0.8)])
def test_action_std(kind, std):
    trainer = make_trainer("ppo", LINE, hyperparameters={"action_std": kind, "initial_std": 0.8, "final_std": 0.2})
    trainer.advance(150)
    log_std = trainer.policy(batch_of(trainer, 1)).continuous.log_std
    assert log_std.exp().item() == approx(std)
    assert log_std.requires_grad == (kind in ("learned", "network"))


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


def test_advantages_are_averaged_over_signals_then_standardized_once():
    trainer = fill(make_trainer("ppo", reward_signals={"extrinsic": {}, "rnd": {"gamma": 0.5}}, time_horizon=4), 21)
    rows = trainer.buffer.finished_rows()
    trainer.estimate_targets(rows)
    raw = (trainer.buffer["returns"][rows] - trainer.run_critic()[rows]).mean(axis=1)
    assert trainer.buffer["advantage"][rows, 0] == approx((raw - raw.mean()) / raw.std(), abs=1e-4)


def test_ppo_waits_until_finished_segments_exceed_the_buffer():
    trainer = fill(make_trainer("ppo", time_horizon=8), 24)  # four agents, each 23 steps in
    assert trainer.steps == 64
    assert not trainer.is_ready()
    assert fill(trainer, 1).steps == 96
    assert trainer.is_ready()


def test_a_recurrent_critic_keeps_a_memory_for_each_agent_across_updates():
    memory = {"memory": {"memory_size": 8, "sequence_length": 4}}
    trainer = fill(make_trainer("ppo", network_settings=memory, time_horizon=4), 5, agents=3)
    first = trainer.buffer["obs_0"][:12].copy()
    trainer.run_critic()
    trainer.buffer.clear()
    values = fill(trainer, 3, agents=3, seed=1).run_critic()
    for agent in range(3):
        history = torch.tensor(np.concatenate([first[agent::3], trainer.buffer["obs_0"][agent:12:3]]))
        features, _ = trainer.critic.body.step([history], torch.zeros(1, 1, 8), length=8)
        assert values[agent::3] == approx(trainer.critic.head(features)[4:].detach().numpy(), abs=1e-5)


def test_a2c_and_reinforce():
    a2c, reinforce = (make_trainer(kind, COIN, hyperparameters={"beta": 0.1}) for kind in ("a2c", "reinforce"))
    answer_with(a2c.critic.head, 1.0)
    entropy = -(0.25 * math.log(0.25) + 0.75 * math.log(0.75))
    policy_loss = -(2 * math.log(0.25) - math.log(0.75)) / 2
    for trainer, value_term in ((a2c, 0.5 * 5), (reinforce, 0)):
        answer_with(trainer.policy.logits, 0.0, math.log(3))
        total, _ = trainer.loss(batch_of(trainer, 2, discrete=[[0], [1]], advantage=[[2], [-1]], returns=[[4], [0]]))
        assert total.item() == approx(policy_loss + value_term - 0.1 * entropy)


def test_reinforce_uses_whole_episodes_and_their_mean_return_as_baseline():
    settings = {"batch_size": 2, "buffer_size": 2, "min_episodes": 2}
    trainer = make_trainer(
        "reinforce", COIN, hyperparameters=settings, reward_signals={"extrinsic": {"gamma": 0.5}}, time_horizon=1
    )
    actor = Actor(trainer.policy)
    readiness = []
    for status, reward in ((0, 0), (0, 2), (1, 4), (0, 0), (1, 1)):
        steps = mock_steps(COIN, 1, [status])
        steps.reward[:] = reward
        trainer.observe(steps, actor.act(trainer.policy, steps, False, True))
        readiness.append(trainer.is_ready())
    assert readiness == [False] * 4 + [True]
    trainer.estimate_targets(rows := trainer.buffer.finished_rows())
    assert trainer.buffer["returns"][rows, 0].tolist() == [4, 4, 1]
    assert trainer.buffer["advantage"][rows, 0] == approx(np.array([1, 1, -2]) / math.sqrt(2))


def test_poca_clips_only_the_baseline():
    trainer = make_trainer("poca", COIN, hyperparameters={"beta": 0, "learning_rate_schedule": "constant"})
    answer_with(trainer.critic.head, 1.0)
    total, stats = trainer.loss(batch_of(trainer, 1, advantage=[[0]], returns=[[3]], baseline=[[0]]))
    assert (numbers(stats)["Value Loss"], numbers(stats)["Baseline Loss"]) == approx((2**2, 2.8**2))
    assert total.item() == approx(0.5 * 4 + 0.25 * 2.8**2)


def test_pocas_baseline_sees_only_the_mates_actions_and_the_value_none():
    trainer = make_trainer("poca", COIN)
    steps = mock_steps(COIN, 2)
    steps.group[:] = 1
    trainer.observe(steps, Actor(trainer.policy).act(trainer.policy, steps, False, True))
    outputs = []
    for chosen in ([0, 0], [1, 0], [0, 1]):
        trainer.buffer["discrete"][:2, 0] = chosen
        outputs.append(trainer.critic(Batch(trainer.buffer, np.array([0]))).ravel().tolist())
    assert outputs[0] == outputs[1]
    assert outputs[0][0] == outputs[2][0]
    assert outputs[0][1] != outputs[2][1]


def off_policy_batch(trainer, **columns):
    batch = batch_of(trainer, 1, rewards=[[1]], discount=[[0.5]], **columns)
    batch.related["bootstrap"] = batch_of(trainer, 1)
    return batch


def test_hybrid_sac_adds_both_entropies_to_its_target(mocker):
    mocker.patch("torch.randn_like", torch.zeros_like)
    trainer = make_trainer("sac", BOTH, hyperparameters={"init_entcoef": 0.1})
    for layer, outputs in (
        (trainer.policy.mean, [0.0]),
        (trainer.policy.std_head, [0.0]),
        (trainer.policy.logits, [0.0, 0.0]),
    ):
        answer_with(layer, *outputs)
    pin_q(trainer.critic, [1.0, 2.0], [3.0, 6.0])
    pin_q(trainer.target_critic, [4.0, 8.0], [6.0, 2.0])
    total, stats = trainer.loss(off_policy_batch(trainer, discrete=[[1]]))
    bonus = 0.1 * (-LOG_PEAK - LOG_HALF)
    target = 1 + 0.5 * ((4 + 2) / 2 + bonus)
    expected = {"Q1 Loss": 0.5 * (2 - target) ** 2, "Q2 Loss": 0.5 * (6 - target) ** 2, "Policy Loss": -(1.5 + bonus)}
    assert {name: numbers(stats)[name] for name in expected} == approx(expected, rel=1e-5)
    (slope,) = torch.autograd.grad(total, trainer.log_alpha)
    assert slope.tolist() == approx([-LOG_PEAK + 1, 0.8 * math.log(2)])  # entropy minus its target


def test_sac_takes_the_smaller_twin_for_the_whole_action():
    trainer = make_trainer("sac", mock_spec(ActionSpec(0, (2, 2))), hyperparameters={"init_entcoef": 1e-9})
    answer_with(trainer.policy.logits, 0.0, 0.0, 0.0, math.log(3))
    pin_q(trainer.critic, [0.0] * 4, [0.0] * 4)
    pin_q(trainer.target_critic, [100.0, 104.0, -100.0, -92.0], [-98.0, -98.0, 100.0, 104.0])
    batch = batch_of(trainer, 1, rewards=[[0]], discount=[[1]])
    batch.related["bootstrap"] = batch
    targets = [trainer.loss(batch)[1]["priority"].item() for _ in range(400)]
    # The four actions are worth 0, 4, 2 and 6 to one twin, and 1, 3, 1 and 3 to the other.
    assert np.mean(targets) == approx((0 + 3 * 3 + 1 + 3 * 3) / 8, abs=0.1)


def test_squashed_gaussian():
    distribution = SquashedGaussian(torch.tensor([[2.5]]), torch.tensor([[math.log(2)]]))
    assert distribution.mode().item() == approx(math.tanh(2.5))
    by_hand = LOG_PEAK - math.log(2) - 0.5 * ((0.5 - 2.5) / 2) ** 2 - math.log(1 - math.tanh(0.5) ** 2)
    assert distribution.log_prob(torch.tensor([[math.tanh(0.5)]])).item() == approx(by_hand, rel=1e-5)


def test_off_policy_updates_are_spread_out_at_their_ratio():
    trainer = make_trainer(
        "sac", hyperparameters={"steps_per_update": 2.5, "buffer_init_steps": 40, "buffer_size": 500}
    )
    counts = []
    for seed in range(30):
        if fill(trainer, 1, agents=5, seed=seed).is_ready():
            trainer.update()
        counts.append(trainer.updates)
    assert counts == [0] * 7 + list(range(1, 47, 2))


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


@pytest.mark.parametrize(("twin", "loss"), [(False, (1 - 4) ** 2), (True, (1 - 3) ** 2 + (2 - 3) ** 2)])
def test_ddpg(twin, loss):
    trainer = make_trainer("ddpg", LINE, hyperparameters={"twin_critics": twin})
    pin_q(trainer.critic, *[[1.0], [2.0]][: 1 + twin])
    pin_q(trainer.target_critic, *[[6.0], [4.0]][: 1 + twin])
    assert trainer.critic_loss(off_policy_batch(trainer))[0].item() == loss
    assert trainer.loss(off_policy_batch(trainer))[0].item() == -1


def test_td3_delays_the_actor_and_targets_move_by_tau():
    settings = {"policy_delay": 3, "tau": 0.25, "buffer_init_steps": 0, "target_noise": 0.2, "steps_per_update": 4}
    trainer = fill(make_trainer("ddpg", LINE, hyperparameters=settings), 9)
    assert trainer.is_ready()
    before = trainer.target_critic.biases[0].clone()
    trainer.update()
    torch.testing.assert_close(trainer.target_critic.biases[0], 0.75 * before + 0.25 * trainer.critic.biases[0])
    fill(trainer, 5).update()
    assert [int(each.state["counts"][0]) for each in (trainer.optimizer, trainer.critic_optimizer)] == [2, 6]


def test_td3_moves_its_targets_only_with_the_actor():
    settings = {"policy_delay": 3, "buffer_init_steps": 0, "steps_per_update": 4}
    trainer = fill(make_trainer("ddpg", LINE, hyperparameters=settings), 8)
    moves = []
    for _ in range(5):
        before = [trainer.target_critic.biases[0].clone(), trainer.target_policy.head.bias.clone()]
        assert fill(trainer, 1).is_ready()
        trainer.update()
        after = [trainer.target_critic.biases[0], trainer.target_policy.head.bias]
        moves.append(sum(not torch.equal(*pair) for pair in zip(before, after, strict=True)))
    assert moves == [2, 0, 0, 2, 0]


@pytest.mark.parametrize("n_step", [1, 4])
def test_a_signals_reward_is_reported_for_one_step(n_step):
    trainer = fill(make_trainer("sac", hyperparameters={"n_step": n_step}, reward_signals={"rnd": {}}), 12)
    trainer.signals.rewards = lambda batch: torch.full((len(batch), 1), 1.5)
    assert trainer.is_ready()
    assert trainer.update()["Policy/Rnd Reward"] == 1.5


def test_curiosity_predicts_the_action_that_the_environment_got():
    trainer = make_trainer("ppo", LINE, reward_signals={"curiosity": {}})
    curiosity = trainer.signals.signal_curiosity
    answer_with(curiosity.inverse_model[1], 0.0)
    _, stats = curiosity.loss(batch_of(trainer, 1, continuous=[[1.5]], env_continuous=[[0.5]]))
    assert stats["Losses/Curiosity Inverse Loss"] == 0.25


@pytest.mark.parametrize(("noise", "correlation"), [("gaussian", 0), ("ornstein_uhlenbeck", 0.85)])
def test_ddpg_warms_up_at_random_then_explores_with_decaying_noise(noise, correlation):
    settings = {"noise": noise, "noise_std": 0.1, "final_noise_std": 0, "buffer_init_steps": 10}
    trainer = make_trainer("ddpg", LINE, hyperparameters=settings)
    answer_with(trainer.policy.head, 0.0)
    actor = Actor(trainer.policy)
    steps = mock_steps(LINE, 4000)
    assert actor.act(trainer.policy, steps, False, True).env_continuous.std() == approx(1 / math.sqrt(3), rel=0.05)
    trainer.advance(150)
    first, second = (actor.act(trainer.policy, steps, False, True).env_continuous[:, 0] for _ in range(2))
    assert first.std() == approx(0.05, rel=0.05)
    assert np.polyfit(first, second, 1)[0] == approx(correlation, abs=0.05)
    assert not actor.act(trainer.policy, steps, False, learning=False).env_continuous.any()


def test_categorical_projection():
    support = torch.tensor([0.0, 1, 2])
    probabilities = torch.tensor([0.5, 0.3, 0.2])
    assert project(torch.tensor([0.25, 1, 7]), probabilities, support).tolist() == approx([0.375, 0.425, 0.2])
    assert project(torch.tensor([-3.0, -3, 2]), probabilities, support).tolist() == approx([0.8, 0, 0.2])


def test_d4pg():
    trainer = make_trainer("d4pg", LINE, hyperparameters={"v_min": 0, "v_max": 2, "num_atoms": 3})
    pin_q(trainer.target_critic, [0.0, 0.0, 0.0])  # returns of 1, 1.5 and 2 project to [0, 1/2, 1/2]
    pin_q(trainer.critic, [0.0, 0.0, math.log(2)])
    assert trainer.critic_loss(off_policy_batch(trainer))[0].item() == approx(-0.5 * (math.log(0.25) + math.log(0.5)))
    assert trainer.loss(off_policy_batch(trainer))[0].item() == approx(-(0.25 + 2 * 0.5))


def test_a2s_loss_and_pick():
    trainer = make_trainer("a2s", LINE, hyperparameters={"beta": 0, "suggestion_weight": 0.5})
    for layer, output in ((trainer.policy.mean, 0.0), (trainer.policy.q_network[1], 2.0), (trainer.critic.head, 1.0)):
        answer_with(layer, output)
    total, _ = trainer.loss(
        batch_of(
            trainer,
            1,
            continuous=[[1]],
            env_continuous=[[1 / 3]],
            log_prob=[[LOG_PEAK - 0.6]],
            advantage=[[3]],
            returns=[[7]],
        )
    )
    assert total.item() == approx(-3 * math.exp(0.1) - 0.5 * (LOG_PEAK - 0.5) + 0.5 * ((3 - 7) ** 2 + (1 - 7) ** 2))

    trainer.policy.q = lambda features, action: action.continuous
    picks = trainer.policy.step([torch.zeros(5000, 4)], torch.ones(5000, 0), None)[0].sample().continuous
    assert picks.mean().item() == approx(1.163, abs=0.04)  # the expected largest of five unit Gaussians


def test_a2s_goes_back_to_its_best_networks_after_a_clear_fall():
    trainer = make_trainer("a2s", LINE, hyperparameters={"learning_rate_schedule": "constant"}, time_horizon=4)
    best = trainer.policy.mean.weight.clone()
    noise = np.tile([-1.0, 1.0], 10)
    for score, is_restored in ((10, False), (9.5, False), (5, True)):
        fill(trainer, 21).on_episodes(score + noise)
        trainer.update()
        assert torch.equal(trainer.policy.mean.weight, best) == is_restored
    assert trainer.scheduled_learning_rate(1) == 0.7


def a2s_rate_factor_after(trainer, *scores):
    for score in scores:
        fill(trainer, 21).on_episodes(score + np.tile([-1.0, 1.0], 10))
        trainer.update()
    return trainer.rate_factor


@pytest.mark.parametrize("is_resumed", [False, True])
def test_a2s_does_not_take_a_harder_lesson_for_a_collapse(is_resumed):
    trainer = make_trainer("a2s", LINE, time_horizon=4)
    a2s_rate_factor_after(trainer, 10)
    trainer.on_episodes(np.full(200, 10.0))
    trainer.on_new_lesson()
    if is_resumed:
        state = trainer.state_dict()
        trainer = make_trainer("a2s", LINE, time_horizon=4)
        trainer.load_state_dict(state)
    assert a2s_rate_factor_after(trainer, 2, 2) == 1
    assert a2s_rate_factor_after(trainer, -5) == 0.7


def test_a2s_does_not_score_episodes_that_began_in_an_earlier_lesson():
    trainer = make_trainer("a2s", LINE, hyperparameters={"restore_episodes": 4}, time_horizon=4)
    trainer.on_new_lesson()
    for score in (10.0, 2.0):
        fill(trainer, 10).observe(mock_steps(LINE, 4, [Status.TERMINATED] * 4), None)
        trainer.on_episodes(np.full(4, score))
    trainer.update()
    assert trainer.best_score == 2


def test_a2s_does_not_take_a_stronger_opponent_for_a_collapse():
    assert a2s_rate_factor_after(make_trainer("a2s", LINE, time_horizon=4, self_play={}), 10, 2) == 1


def test_adam_matches_torchs_and_skips_what_is_not_finite():
    ours, theirs = (torch.nn.Parameter(torch.tensor([1.0, -2.0])) for _ in range(2))
    optimizer = Adam([ours], 0.1, max_grad_norm=3)
    reference = torch.optim.Adam([theirs], 0.1)
    for scale in (1, math.nan, 5, math.inf, 0.1):
        optimizer.minimize(lambda scale=scale: (scale * ours.square().sum(), {}))
        if math.isfinite(scale):
            reference.zero_grad()
            (scale * theirs.square().sum()).backward()
            torch.nn.utils.clip_grad_norm_([theirs], 3)
            reference.step()
    torch.testing.assert_close(ours, theirs)
    assert optimizer.skipped == 2


def test_the_normalizer_starts_from_one_sample_and_clamps():
    normalizer = make_trainer(
        "ppo", mock_spec(sensors=[(1,), "image"]), network_settings={"normalize": True}
    ).policy.body.normalizer
    normalizer.update({0: torch.tensor([[3.0]])})
    normalizer.update({0: torch.tensor([[6.0]])})
    vector, image = normalizer([torch.tensor([[4.0], [1e3]]), torch.tensor([51], dtype=torch.uint8)])
    assert vector[:, 0].tolist() == approx([(4 - 3) / math.sqrt((1 + 9 + 0 + 9) / 3), 5])
    assert image.item() == approx(0.2)


def test_a2s_takes_a_share_of_random_actions_while_it_trains():
    trainer = make_trainer("a2s", BOTH, hyperparameters={"random_share": 0.4})
    steps = mock_steps(BOTH, 4000)
    answer_with(trainer.policy.mean, 30.0)
    trainer.advance(150)
    taken = Actor(trainer.policy).act(trainer.policy, steps, False, True)
    assert (taken.env_continuous < 1).mean() == approx(0.2, abs=0.03)
    assert steps.mask[np.arange(4000), taken.action.discrete[:, 0]].all()
