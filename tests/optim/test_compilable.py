"""What is compiled unasked, and what a tape refuses even when asked."""

import random

import pytest
import torch
from torch import nn
from torch.nn import functional

import rltrain_mocks
from helpers import fill, make_trainer, small
from rltrain import Adam, Batch, StochasticPolicy, registry
from rltrain.algorithms.base import hardware
from rltrain.algorithms.base.state import optimizers_of
from rltrain.algorithms.ppo import PPO
from rltrain.config.loading import behavior_from_dict
from rltrain.config.settings import TorchSettings
from rltrain.optim.compiler import RECORD_AFTER, Compiler
from rltrain.optim.tape import Tape
from rltrain.rewards.rnd import RND
from rltrain_mocks import mock_spec

pytestmark = pytest.mark.slow

AUTO = TorchSettings()
FORCED = TorchSettings(compile="true")
SIGNALS = {"extrinsic": {}, "rnd": {"network_settings": {"hidden_units": 4}}}


class WarmUp(PPO):
    def loss(self, batch):
        total, stats = super().loss(batch)
        return total * (self.updates > 4), stats


class DeclaredWarmUp(WarmUp):
    compilable = True


class OverridesTheDeclared(DeclaredWarmUp):
    def on_episodes(self, returns):
        pass


class OnlyOtherSettings(PPO):
    learns_from = "steps"


class OptsOut(PPO):
    compilable = False


class LossMixin:
    def loss(self, batch):
        return super().loss(batch)


class Mixed(LossMixin, PPO):
    pass


class CoinFlipPolicy(StochasticPolicy):
    def explore(self, action, mask, state):
        return action._replace(continuous=action.continuous * (random.random() < 0.5))


class WithOwnPolicy(PPO):
    compilable = True

    @classmethod
    def make_policy(cls, spec, config):
        return CoinFlipPolicy(spec, config.network_settings)


class Foreign(nn.Module):
    def forward(self, values):
        return values


class OwnSignal(RND):
    def loss(self, batch):
        return super().loss(batch)


def build(kind):
    return kind(mock_spec(), behavior_from_dict(small(reward_signals=SIGNALS, time_horizon=4), "test"))


@pytest.fixture
def is_replayed(mocker):
    """Whether gradient steps on the trainer's, or a signal's, loss come to be replayed."""
    replays = mocker.spy(Tape, "replay")

    def check(trainer, owner=None, settings=AUTO):
        if not trainer.buffer.size:
            compiler = hardware.update_compiler(fill(trainer, 5), settings)
            for optimizer in optimizers_of(trainer):
                optimizer.compiler = compiler
        owner = owner or trainer
        before = replays.call_count
        for _ in range(RECORD_AFTER + 6):
            owner.optimizer.minimize(owner.loss, Batch(trainer.buffer, trainer.buffer.finished_rows()))
        return replays.call_count > before

    return check


@pytest.mark.parametrize(
    ("kind", "expected"),
    [
        (PPO, True),
        (WarmUp, False),
        (DeclaredWarmUp, True),
        (OverridesTheDeclared, False),
        (OnlyOtherSettings, True),
        (OptsOut, False),
        (Mixed, False),
        (WithOwnPolicy, False),
    ],
)
def test_a_declaration_is_not_inherited_past_an_override(is_replayed, kind, expected):
    trainer = build(kind)
    assert hardware.compiles_acting(trainer, AUTO) == expected
    assert is_replayed(trainer) == expected


@pytest.mark.parametrize(
    "change",
    [
        lambda trainer: trainer.policy.body.hidden.layers.append(Foreign()),
        lambda trainer: trainer.critic.body.hidden.layers.append(nn.RReLU()),
        lambda trainer: setattr(trainer, "_helpers", [Foreign()]),
        lambda trainer: trainer.policy.mean.register_forward_hook(lambda *_: None),
        lambda trainer: setattr(trainer.policy, "explore", lambda action, *_: action),
    ],
)
def test_foreign_code_inside_a_built_in_is_not_compiled(is_replayed, change):
    trainer = build(PPO)
    change(trainer)
    assert not hardware.compiles_acting(trainer, AUTO)
    assert not is_replayed(trainer)
    assert is_replayed(trainer, trainer.signals.signal_rnd)


def test_a_plugins_signal_costs_the_trainer_no_speed(is_replayed):
    trainer = build(PPO)
    trainer.signals.signal_rnd.__class__ = OwnSignal
    assert not is_replayed(trainer, trainer.signals.signal_rnd)
    assert is_replayed(trainer)
    assert hardware.compiles_acting(trainer, AUTO)


def test_forcing_needs_no_declaration_and_one_refusal_spares_the_rest(is_replayed):
    trainer = build(WarmUp)
    trainer.signals.signal_rnd.predictor.hidden.layers.append(nn.RReLU())
    assert not is_replayed(trainer, trainer.signals.signal_rnd, FORCED)
    assert is_replayed(trainer)
    assert hardware.compiles_acting(trainer, FORCED)


def test_the_built_in_signals_are_compiled(is_replayed):
    trainer = make_trainer("ppo", reward_signals=SIGNALS | {"curiosity": SIGNALS["rnd"]}, time_horizon=4)
    assert is_replayed(trainer, trainer.signals.signal_curiosity)


@pytest.mark.parametrize("cell", ["lstm", "gru"])
@pytest.mark.parametrize("kind", ["ppo", "poca", "a2c", "a3c", "reinforce", "a2s", "sac", "ddpg", "d4pg"])
def test_the_built_in_trainers_are_compiled(kind, cell):
    spec = mock_spec("continuous", ["vector", "goal", "entities"])
    trainer = make_trainer(
        kind, spec, network_settings={"normalize": True, "memory": {"cell": cell, "sequence_length": 4}}
    )
    assert hardware.compiles_acting(trainer, AUTO)


def test_a_cuda_graph_has_to_be_asked_for():
    trainer = build(PPO)
    trainer.device = torch.device("cuda")
    assert hardware.update_compiler(trainer, AUTO) is None
    assert hardware.update_compiler(trainer, FORCED) is not None


def gradients_through(layer, compiler, calls=8):
    """Of inputs that differ from call to call, under one seed."""
    torch.manual_seed(1)
    weight = torch.randn(4, 4, requires_grad=True)

    def gradient(values):
        return torch.autograd.grad(layer(values @ weight).square().sum(), weight)[0]

    run = compiler.run if compiler else lambda _, function, inputs: function(*inputs)
    return [run("key", gradient, [torch.randn(6, 4)]).clone() for _ in range(calls)]


@pytest.mark.parametrize(("make", "name"), [(nn.RReLU, "rrelu"), (lambda: nn.BatchNorm1d(4), "batch_norm")])
def test_an_unknown_operator_is_never_replayed(caplog, make, name):
    eager = make()
    compiled = make()
    expected = gradients_through(eager, None)
    torch.testing.assert_close(gradients_through(compiled, Compiler("It", record_after=1)), expected)
    torch.testing.assert_close(compiled.state_dict(), eager.state_dict())
    assert name in caplog.text


LAYERS = {
    "layer_norm": nn.LayerNorm(4),
    "dropout": nn.Dropout(),
    "activations": lambda x: sum(
        getattr(functional, name)(x)
        for name in ("relu", "leaky_relu", "elu", "gelu", "mish", "silu", "softplus", "hardtanh", "logsigmoid")
    ),
    "softmax": lambda x: x.softmax(1) + x.log_softmax(0) + x.logsumexp(1, keepdim=True),
    "regression": lambda x: sum(
        loss(x, x.flip(0) * 2) for loss in (functional.huber_loss, functional.smooth_l1_loss, functional.mse_loss)
    ),
    "classification": lambda x: (
        functional.cross_entropy(x, x.argmin(1))
        + functional.binary_cross_entropy_with_logits(x, x.detach().sigmoid().round())
    ),
    "reductions": lambda x: x.cumsum(1).amax(1) + x.amin(1) + x.max(1).values + x.std(1) + x.var(1) + x.norm(dim=1),
    "order": lambda x: x.sort(1).values[:, :2] * x.topk(2).values + x.roll(1, 0).tril()[:, 2:],
    "indexing": lambda x: x.index_select(0, x.argmax(0)) + functional.embedding(x.argmin(0), x) + x[x.argmax(0)],
    "scattering": lambda x: x.scatter(1, x.argmax(1, keepdim=True), 2.0).index_add(0, x.argmax(1), x),
    "buckets": lambda x: x * torch.bucketize(x.detach(), torch.linspace(-1, 1, 5)).masked_fill(x > 1, 0),
    "noise": lambda x: x * torch.randint(3, x.shape) + torch.normal(x.detach(), 1.0) + x[torch.randperm(6)],
    "attention": lambda x: functional.scaled_dot_product_attention(*[x.view(1, 1, 6, 4)] * 3),
    "pooling": lambda x: functional.avg_pool2d(x[None], 2) + functional.max_pool2d(x[None], 2),
}


@pytest.mark.parametrize("name", LAYERS)
def test_known_operators_replay_to_the_eager_gradients(mocker, caplog, name):
    replays = mocker.spy(Tape, "replay")
    compiled = gradients_through(LAYERS[name], Compiler("It", record_after=1))
    assert "uncompiled" not in caplog.text
    assert replays.call_count == 4
    torch.testing.assert_close(compiled, gradients_through(LAYERS[name], None), rtol=1e-4, atol=1e-4)


def test_replaced_weights_are_noticed_at_once():
    layer = nn.Linear(1, 1)
    optimizer = Adam(layer.parameters(), 0.0)
    optimizer.compiler = Compiler("It", record_after=1)
    batch = Batch(build(PPO).buffer, torch.arange(1).numpy())

    def loss(batch):
        output = layer(batch.advantage).sum()
        return output, {"output": output}

    for _ in range(8):
        optimizer.minimize(loss, batch)
    nn.utils.vector_to_parameters(torch.tensor([0.0, 7.0]), layer.parameters())
    assert optimizer.minimize(loss, batch)["output"] == 7


def test_conformance_catches_a_false_declaration(mocker, tmp_path, caplog):
    load = registry.load
    mocker.patch.object(registry, "load", lambda kind, name: DeclaredWarmUp if kind == "trainers" else load(kind, name))
    with pytest.raises(AssertionError, match="Remove `compilable = True`"):
        rltrain_mocks.conformance("ppo")().test_compiles_to_the_same_numbers(tmp_path, caplog)
