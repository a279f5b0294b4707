"""What nsac adds to the off-policy cycle."""

import functools
import io
from pathlib import Path

import numpy as np
import pytest
import torch

import rltrain
from helpers import batch_of, fill, make_trainer, shipped
from rltrain import ActionDistribution, ActionSpec, Status, UserError
from rltrain.algorithms.base import hardware
from rltrain.algorithms.base.state import optimizers_of
from rltrain.demos.demonstrations import Demonstrations
from rltrain.demos.sources import read_recordings
from rltrain.networks.distributions import Categorical, SquashedGaussian
from rltrain.networks.shared_trunk import Whitening
from rltrain.play.actor import Actor
from rltrain.store import checkpoint
from rltrain_mocks import ToyTask, mock_spec, mock_steps
from rltrain_mocks.suite import assert_onnx_matches_policy, write_toy_demo

SMALL = {"batch_size": 32, "buffer_size": 1000, "buffer_init_steps": 32, "critic_units": 16}
MEMORY = {"memory": {"sequence_length": 4, "memory_size": 16}}


def nsac(spec=None, demonstrations=None, network=None, signals=None, **settings):
    torch.manual_seed(0)
    sections = {"network_settings": {"normalize": True} | (network or {})}
    sections["reward_signals"] = signals or {"extrinsic": {}}
    return make_trainer("nsac", spec, demonstrations, hyperparameters=SMALL | settings, **sections)


def nsac_with_demos(**options):
    spec = ToyTask("hybrid").specs["Toy"]
    shown = Demonstrations(read_recordings(str(write_toy_demo(Path("toy.demo"), "hybrid"))), spec)
    return nsac(spec, {"toy.demo": shown}, **options)


def play(trainer, ticks, episode=1000, reward=np.asarray, observed=np.asarray, ending=Status.TERMINATED, group=0):
    """One agent on noise, whose episodes end after `episode` steps."""
    actor = Actor(trainer.policy)
    rng = np.random.default_rng(0)
    for tick in range(ticks):
        status = [ending, 0] if tick and tick % episode == 0 else [0]
        steps = mock_steps(trainer.spec, [0] * len(status), status, rng)
        steps.reward, steps.group = reward(steps.reward), np.full(len(status), group)
        steps.observations = [observed(each) for each in steps.observations]
        trainer.observe(steps, actor.act(trainer.policy, steps, False, True))
    return trainer


@pytest.mark.parametrize("scale", [1e-4, 1e4])
def test_the_scale_of_rewards_does_not_matter(scale):
    plain = play(nsac(), 50).sample()
    scaled = play(nsac(), 50, reward=lambda values: values * scale).sample()
    torch.testing.assert_close(scaled.rewards, plain.rewards)


@pytest.mark.parametrize(("scale", "offset"), [(1e-4, 0), (1e4, 0), (1, 1000)])
def test_the_scale_of_observations_does_not_matter(scale, offset):
    plain = play(nsac(), 50)
    moved = play(nsac(), 50, observed=lambda values: values * scale + offset)
    features = moved.policy.body(moved.sample())
    torch.testing.assert_close(features, plain.policy.body(plain.sample()), atol=0.01, rtol=0)


@pytest.mark.parametrize(
    ("reward", "episode", "wanders"),
    [(np.zeros_like, 5, True), (np.ones_like, 1000, True), (np.ones_like, 5, False), (np.sign, 1000, False)],
)
def test_it_wanders_until_there_is_something_to_learn(reward, episode, wanders):
    trainer = play(nsac(), 50, episode, reward)
    assert trainer.is_ready()
    assert ("Losses/Value Loss" not in trainer.update()) == wanders
    assert bool(trainer.policy.is_wandering) == wanders


def test_an_agent_holds_its_noise_for_a_few_steps_and_keeps_to_the_mask():
    buffer = play(nsac(), 600, observed=np.zeros_like).buffer  # so only the noise moves an action
    actions = buffer["continuous"][:600, 0]
    assert np.mean(actions[1:] == actions[:-1]) == pytest.approx(1 - 1 / 2.35, abs=0.1)  # it lasts 2.35 steps
    assert buffer["mask"][np.arange(600), buffer["discrete"][:600, 0]].all()


@pytest.mark.parametrize(("wanders", "soft_share"), [(False, 0.5), (True, 1)])
def test_held_noise_keeps_the_odds_of_each_action_and_softens_some_choices(wanders, soft_share):
    policy = nsac(mock_spec(ActionSpec(1, (3,)))).policy
    policy.is_wandering.fill_(wanders)
    odds = torch.tensor([0.01, 0.09, 0.9])
    expected = odds.lerp((odds.log() / 5).softmax(dim=0), soft_share)
    continuous = SquashedGaussian(torch.full((4000, 1), 0.2), torch.tensor([[0.5]]).log())
    actions = ActionDistribution(continuous, [Categorical(odds.log().expand(4000, 3))])
    state = torch.zeros(4000, policy.exploration_size)
    for _ in range(5):
        played = policy.training_action(actions, torch.ones(4000, 3), state)
    torch.testing.assert_close(played.discrete[:, 0].bincount() / 4000, expected, atol=0.03, rtol=0)
    assert torch.std_mean(played.continuous.atanh()) == pytest.approx((0.5, 0.2), abs=0.03)


def test_rescaling_changes_no_value_and_no_action():
    trainer = play(nsac(), 60, episode=5)
    batch = trainer.sample()
    with torch.no_grad():
        for weight, _ in [*trainer.critic.normalized_layers(), *trainer.policy.normalized_layers()]:
            weight *= 3

    def outputs():
        features = trainer.policy.body(batch)
        unit = trainer.reward_mean_square.sqrt()
        values = [each(features, batch.action.continuous) * unit for each in (trainer.critic, trainer.target_critic)]
        return values, trainer.policy(batch).mode().continuous, trainer.log_alpha.exp() * unit

    before, unit = outputs(), float(trainer.reward_mean_square.sqrt())
    trainer.policy.is_wandering.fill_(False)
    trainer._largest_targets.append(torch.tensor(40.0))
    trainer._rescale()
    torch.testing.assert_close(outputs(), before, atol=1e-5, rtol=1e-3)
    assert float(trainer.reward_mean_square.sqrt()) == pytest.approx(10 * unit)
    for weight, _ in [*trainer.critic.normalized_layers(), *trainer.policy.normalized_layers()]:
        assert float(weight.detach().square().sum(dim=-2).mean()) == pytest.approx(1)


def test_a_first_large_reward_raises_the_unit_before_it_is_learned():
    trainer = play(nsac(batch_size=512), 50, reward=lambda values: values * 1e-3)
    trainer.sample()
    assert float(play(trainer, 5, reward=np.ones_like).sample().rewards.max()) == pytest.approx(4)
    assert trainer.log_alpha.exp().tolist() == pytest.approx([0.002] * len(trainer.log_alpha))


@pytest.mark.parametrize(("continuous", "pessimism", "expected"), [(1, 0.4, 4.25), (0, 0.4, 5), (0, 1, 4.25)])
def test_the_target_averages_over_the_policys_allowed_choices_and_leans_to_the_lower_twin(
    continuous, pessimism, expected
):
    trainer = nsac(mock_spec(ActionSpec(continuous, (3,))))
    trainer.target_critic.weights[-1].zero_()
    trainer.target_critic.biases[-1].copy_(torch.tensor([[[1.0, 4, 3, 50]], [[2, 1, 6, 50]]]))  # V, then advantages
    with torch.no_grad():
        trainer.policy.head[-1].weight.zero_()
        trainer.policy.head[-1].bias[-3:] = torch.tensor([1.0, 3, 9]).log()
        batch = batch_of(trainer, 1, mask=[[1, 1, 0]])
        batch["pessimism"] = torch.tensor([[pessimism]], dtype=torch.float32)
        value = trainer._value(batch)  # the twins say 4.25 and 6.75
    assert float(value) == pytest.approx(expected)


@pytest.mark.parametrize(("reward", "pessimism"), [(np.ones_like, 0.4), (np.abs, 1)])
def test_sparse_rewards_lean_less_to_the_lower_twin(reward, pessimism):
    batch = play(nsac(mock_spec("discrete"), batch_size=256), 300, reward=reward).sample()
    assert float(batch.bootstrap["pessimism"].mean()) == pytest.approx(pessimism, abs=0.02)


def test_a_branch_settles_on_the_choice_that_is_best_on_average_although_advantages_are_noisy():
    trainer = play(nsac(mock_spec(ActionSpec(0, (3,))), learning_rate=0.01), 50)
    batch = trainer.sample()
    batch["mask"] = torch.ones_like(batch.mask)
    with torch.no_grad():
        batch["features"] = trainer.policy.body(batch)
        batch["first layer"] = trainer.critic.first_layer(batch["features"], batch.action.continuous)
        trainer.critic.weights[-1].zero_()
        for step in range(200):  # the first choice is the best in half of the updates, and the others in a quarter
            trainer.critic.biases[-1][..., 1:] = torch.eye(3)[[0, 1, 0, 2][step % 4]]
            with torch.enable_grad():
                trainer.policy_optimizer.minimize(trainer.policy_loss, batch)
        odds = trainer.policy(batch).branches[0].log_probs[:, 0].exp()
    assert float(odds.mean()) == pytest.approx(2**5 / (2**5 + 2), abs=0.04)


def test_moving_the_action_equals_computing_the_first_layer_again():
    critic = nsac().critic
    features, (taken, other) = torch.randn(6, critic.weights[0].shape[1] - 2), torch.randn(2, 6, 2)
    moved = critic.with_action_moved(critic.first_layer(features, taken), other - taken)
    torch.testing.assert_close(moved, critic.first_layer(features, other))


@pytest.mark.parametrize("ticks", [400, 1300])  # before the ring is full, and after
def test_recent_steps_are_replayed_more_often(ticks):
    buffer = play(nsac(), ticks, episode=10_000).buffer
    places = 1 - (ticks - buffer["age"][buffer.sample(20_000, np.random.default_rng(0)).rows]) / buffer.size
    assert np.mean(places < 0.5) == pytest.approx(0.25 * 0.5 + 0.75 * 0.5**3, abs=0.01)


def trained_by_an_update(trainer):
    assert trainer.is_ready()
    stats = trainer.update()
    return {part for part in ("Value", "Policy") if f"Losses/{part} Loss" in stats}


@pytest.mark.parametrize(("ticks", "parts"), [(70, {"Value"}), (110, {"Value", "Policy"})])
def test_a_lone_agents_policy_waits_for_five_episodes(ticks, parts):
    assert trained_by_an_update(play(nsac(), ticks, episode=20)) == parts


@pytest.mark.parametrize(("steps", "parts"), [(4999, {"Value"}), (5000, {"Value", "Policy"})])
def test_the_policy_waits_5000_steps_at_most(steps, parts):
    trainer = play(nsac(), 50)
    trainer.longest_episode = 100_000
    trainer.steps = steps
    assert trained_by_an_update(trainer) == parts


def test_the_policy_of_five_agents_does_not_wait():
    assert trained_by_an_update(fill(nsac(), 10, agents=5)) == {"Value", "Policy"}


def test_demonstrations_spare_the_policy_its_wait():
    assert trained_by_an_update(play(nsac_with_demos(), 50)) == {"Value", "Policy"}


def test_whitening_stretches_the_gap_between_near_copies_and_leaves_the_rest():
    area, gap, first, second = torch.randn(4, 4000, generator=torch.Generator().manual_seed(0))
    values = torch.stack([area, area + 0.15 * gap, first, (first + second) / 2**0.5], dim=1)
    whitening = Whitening(4)
    whitening.update(values)
    whitened = whitening(values)
    assert (whitened[:, 1] - whitened[:, 0]).std() > 0.7
    torch.testing.assert_close(whitened[:, 2:], values[:, 2:], atol=0, rtol=0.05)


@pytest.mark.parametrize(("episode", "gamma"), [(5, 0.9), (60, 1 - 2 / 59), (400, 0.99)])
def test_the_discount_follows_the_episodes_up_to_the_signals_own(episode, gamma):
    trainer = play(nsac(n_step=1, batch_size=512), 410, episode)
    assert float(trainer.sample().discount.max()) == pytest.approx(gamma)


@pytest.mark.parametrize(
    ("actions", "episode", "ending", "network", "steps"),
    [
        ("hybrid", 50, Status.TRUNCATED, {}, 1),
        ("hybrid", 50, Status.TERMINATED, {}, 3),
        ("hybrid", 150, Status.TRUNCATED, {}, 3),
        ("discrete", 50, Status.TRUNCATED, {}, 3),
        ("hybrid", 50, Status.TRUNCATED, MEMORY, 3),
    ],
)
def test_continuous_actions_under_a_short_time_limit_take_one_step_returns(actions, episode, ending, network, steps):
    trainer = play(nsac(mock_spec(actions), network=network, batch_size=256), 160, episode, ending=ending)
    trainer.sample()  # this measures the episodes
    batch, age = trainer.sample(), trainer.buffer["age"]
    assert (age[batch.bootstrap.rows] - age[batch.rows]).max() == steps


@pytest.mark.parametrize(("episode", "steps"), [(50, 1), (150, 3)])
def test_groups_under_a_short_time_limit_take_one_step_returns(episode, steps):
    trainer = play(nsac(mock_spec("discrete"), batch_size=256), 160, episode, ending=Status.TRUNCATED, group=1)
    trainer.sample()  # this measures the episodes
    batch, age = trainer.sample(), trainer.buffer["age"]
    assert (age[batch.bootstrap.rows] - age[batch.rows]).max() == steps


def test_its_returns_are_those_of_the_common_cycle():
    signals = {"extrinsic": {"gamma": 0.8}, "rnd": {"gamma": 0.7, "use_terminal_states": False, "normalize": False}}
    trainer = play(nsac(signals=signals), 60, episode=7)
    trainer.rng = np.random.default_rng(1)
    own = trainer.sample()
    trainer.settings = rltrain.OffPolicySettings(batch_size=32, n_step=trainer.settings.n_step)
    trainer.rng = np.random.default_rng(1)
    common = rltrain.OffPolicyTrainer.sample(trainer)
    torch.testing.assert_close(own.rewards * trainer.reward_mean_square.sqrt(), common.rewards)
    torch.testing.assert_close(own.discount, common.discount)


@pytest.mark.parametrize("network", [{}, MEMORY])
def test_half_of_each_batch_is_demonstrations_that_outlast_the_ring(network):
    trainer = fill(nsac_with_demos(network=network, buffer_size=40), 30)
    batch = trainer.sample()
    is_perfect = batch.reward[:: batch.length] == 1
    assert is_perfect.float().mean() == 0.5
    assert not (trainer.buffer.sample(32, trainer.rng).reward == 1).any()

    file = io.BytesIO()
    trainer.buffer.save(file)
    assert len(np.load(io.BytesIO(file.getvalue()))["next"]) == 40


def test_prioritized_replay_is_refused():
    with pytest.raises(UserError, match="samples by age"):
        nsac(prioritized_replay=True)


@pytest.mark.parametrize("signal", ["curiosity", "rnd", "gail"])
def test_it_trains_with_each_reward_signal(signal):
    settings = {"demo_path": str(write_toy_demo(Path("toy.demo"), "hybrid"))} if signal == "gail" else {}
    behavior = {"trainer_type": "nsac", "hyperparameters": SMALL | {"steps_per_update": 16}, "max_steps": 200}
    behavior["reward_signals"] = {"extrinsic": {}, signal: settings}
    run = rltrain.train({"behaviors": {"Toy": behavior}}, functools.partial(ToyTask, "hybrid"))
    assert checkpoint.load(run / "Toy").trainer["optimizer"]["counts"][0] > 5


@pytest.mark.parametrize(
    ("options", "network"), [({"sensor": "image"}, {}), ({"sensor": "entities"}, {}), ({"delay": 2}, MEMORY)]
)
def test_the_critics_teach_the_trunk_and_it_exports(options, network):
    settings = SMALL | {"steps_per_update": 8, "critic_units": 32, "learning_rate": 3e-3}
    behavior = {"trainer_type": "nsac", "hyperparameters": settings, "max_steps": 4000 if network else 2000}
    behavior["network_settings"] = {"hidden_units": 32} | network
    task = functools.partial(ToyTask, "discrete", **options)
    run = rltrain.train({"behaviors": {"Toy": behavior}, "env_settings": {"seed": 0}}, task)
    assert rltrain.evaluate(run, task)["Toy"].mean > 0.8
    assert_onnx_matches_policy(run / "Toy.onnx", shipped().policy())


@pytest.mark.parametrize("network", [{}, MEMORY])
def test_its_updates_compile(network, caplog):
    trainer = fill(nsac(mock_spec(), network=network), 10, agents=5)
    assert hardware.declares_compilable(trainer)
    compiler = hardware.update_compiler(trainer, rltrain.config.settings.TorchSettings(compile="true"))
    for optimizer in optimizers_of(trainer):
        optimizer.compiler = compiler
    assert trainer.is_ready()
    fill(trainer, 3, agents=5).update()
    assert all(map(compiler.serves, optimizers_of(trainer))), caplog.text


def test_without_rewards_it_learns_to_seek_rare_observations_until_the_first_one():
    trainer = play(nsac(mock_spec("discrete", [(4,)]), batch_size=256), 400, reward=np.zeros_like)
    trainer.steps = 5000
    trainer.buffer["obs_0"][300:] = 50
    batch = trainer.sample()
    assert "Losses/Value Loss" in trainer.learn(batch)
    is_rare = torch.from_numpy(batch.bootstrap.rows >= 300)
    assert batch.rewards[is_rare].mean() > 5 * batch.rewards[~is_rare].mean()
    batch = play(trainer, 50, reward=np.sign).sample()
    paid = batch.rewards.clone()
    trainer.learn(batch)
    assert torch.equal(batch.rewards, paid)
    assert (bool(trainer.policy.is_wandering), trainer.gradient_steps) == (False, 1)
