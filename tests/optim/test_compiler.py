"""Replayed tapes against the eager functions."""

from pathlib import Path

import numpy as np
import pytest
import torch

import rltrain
from helpers import fill, make_trainer, saved, small, write_config
from rltrain.algorithms.a2c import A2C
from rltrain.algorithms.base import hardware
from rltrain.config.settings import TorchSettings
from rltrain.demos import demo_file
from rltrain.demos.demonstrations import Recording
from rltrain.optim import compiler
from rltrain.optim.tape import NotRepeatable, Tape
from rltrain.play.actor import Actor
from rltrain_mocks import mock_spec, mock_steps

WEIGHT = torch.linspace(-1, 1, 12).reshape(3, 4).requires_grad_()
TINY = {"network_settings": {"hidden_units": 4, "num_layers": 1}}


def gradient(x):
    return torch.autograd.grad(torch.nn.functional.silu(x @ WEIGHT).square().mean(), WEIGHT)[0]


def scatter_into_zeros(x):
    return torch.zeros(5, 3).scatter_add_(1, x.argmax(dim=1, keepdim=True), x)


@torch.library.custom_op("tests::nested", mutates_args=(), schema="(Tensor x) -> (Tensor, Tensor[])")
def nested(x: torch.Tensor) -> tuple[torch.Tensor, list[torch.Tensor]]:
    """Shaped like the result of cuDNN's recurrent backward pass."""
    return x + 1, [x * 2, x * 3]


def reshape_in_place(x):
    y = (x * 2).unsqueeze_(0)
    return y.add_(1).squeeze_(0).t_() + 1


@pytest.mark.parametrize(
    "function",
    [
        gradient,
        scatter_into_zeros,
        reshape_in_place,
        nested,
        lambda x: x.t().reshape(-1) + torch.arange(15),
        lambda x: (1 - x).exp().sqrt() / 3 + torch.tensor(0.5),
        lambda x: torch.add(x, x.abs(), alpha=2).div(0.3, rounding_mode="floor"),
        lambda x: x.max(dim=1).values + x.sort(dim=1).indices[:, 0],
        lambda x: x[x.argmin(dim=0)].double().pow(3).mean(),
        lambda x: torch.where(x > 0, x, torch.randn_like(x)) + torch.multinomial(x.softmax(1), 1),
    ],
)
def test_a_replay_gives_what_the_function_would(function):
    tape = Tape(function, [torch.randn(5, 3)])
    for seed in range(3):
        x = torch.randn(5, 3)
        untouched = x.clone()
        torch.manual_seed(seed)
        expected = function(x)
        torch.manual_seed(seed)
        torch.testing.assert_close(tape.replay([x]), expected)
        assert x.equal(untouched)
        Tape(function, [x]).require_same_as(tape)


@pytest.mark.parametrize(
    "function",
    [
        lambda x: x * x.sum().item(),
        lambda x: x[x > 0].sum(),
        lambda x: x * torch.from_numpy(np.sin(x.numpy())),
        lambda x: x * x.tolist()[0][0],
        lambda x: (x, x.tolist()),
        lambda x: x * torch.tensor(1.0).add_(1),
    ],
)
def test_what_a_tape_would_get_wrong_is_found(function):
    first, second = (Tape(function, [torch.randn(5, 3)]) for _ in range(2))
    with pytest.raises(NotRepeatable):
        second.require_same_as(first)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("kind", "task", "memory"),
    [
        *[(kind, "continuous", None) for kind in ("ppo", "sac", "poca", "a2s", "ddpg", "d4pg")],
        ("ppo", "hybrid", "gru"),
        ("sac", "hybrid", "lstm"),
    ],
)
def test_a_compiled_run_ends_with_the_eager_weights(cli, mocker, kind, task, memory):
    pace = {"steps_per_update": 12, "buffer_init_steps": 0} if kind in ("sac", "ddpg", "d4pg") else {}
    memory = memory and {"cell": memory, "memory_size": 8, "sequence_length": 4}
    config = write_config(
        top={"evaluation": {"automatic": False}},
        trainer_type=kind,
        max_steps=500,
        hyperparameters=pace,
        network_settings={"normalize": True, "memory": memory},
        reward_signals={"extrinsic": {}, "curiosity": TINY},
    )
    replays = mocker.spy(Tape, "replay")
    states = []
    for mode in ("false", "true"):
        code, _, err = cli(config, "--env", f"toy:{task}", "--seed", 1, "--force", "--compile", mode)
        assert code == 0, err
        assert (replays.call_count > 30) == (mode == "true"), err
        assert "uncompiled" not in err, err
        states.append({name: saved().trainer[name] for name in ("policy", "critic", "signals")})
    torch.testing.assert_close(*states, atol=2e-4, rtol=0)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("kind", "sensor"), [("a2c", "image"), ("reinforce", "goal"), ("poca", (16, 5)), ("sac", "goal")]
)
def test_so_does_one_with_demos_signals_clipping_and_other_sensors(mocker, caplog, mock_env, kind, sensor):
    spec = mock_spec("hybrid", [sensor, (3,)])
    shown = mock_steps(spec, 40)
    Path("x.demo").write_bytes(demo_file.to_bytes(Recording("Toy", spec, shown, spec.actions.idle(shown.mask))))
    replay = {"steps_per_update": 12, "prioritized_replay": True, "n_step": 2, "buffer_size": 500}
    behavior = small(
        trainer_type=kind,
        hyperparameters={"max_grad_norm": 0.5, "batch_size": 16} | (replay if kind == "sac" else {"buffer_size": 32}),
        behavioral_cloning={"demo_path": "x.demo", "num_epoch": 1},
        reward_signals={"rnd": TINY, "gail": TINY | {"demo_path": "x.demo", "use_actions": True, "use_vail": True}},
    )
    config = {"behaviors": {"Toy": behavior}, "evaluation": {"automatic": False}}
    replays = mocker.spy(Tape, "replay")
    states = []
    for mode in ("false", "true"):
        overrides = {"torch_settings.compile": mode, "env_settings.seed": 1, "checkpoint_settings.force": True}
        rltrain.train(config, mock_env({"Toy": spec}, grouped=True), overrides=overrides)
        assert (replays.call_count > 20) == (mode == "true")
        assert "uncompiled" not in caplog.text
        weights = saved().trainer["policy"] | saved().trainer["signals"]
        # A softmax cancels the bias of attention's keys. Its gradient is only rounding, which Adam scales up.
        states.append({name: each for name, each in weights.items() if not name.endswith(".key.bias")})
    torch.testing.assert_close(*states, atol=2e-4, rtol=0)


@pytest.mark.parametrize("kind", ["ppo", "sac", "ddpg", "a2s"])
def test_compiled_acting_follows_the_weights_and_keeps_no_array_that_it_hands_out(mocker, kind):
    spec = mock_spec("continuous" if kind == "ddpg" else "hybrid")
    policy = make_trainer(kind, spec, network_settings={"memory": {"sequence_length": 4}}).policy
    actors = {Actor(policy): [], Actor(policy, compiled=True): []}
    rng = np.random.default_rng(0)
    replays = mocker.spy(Tape, "replay")
    for tick in range(compiler.RECORD_AFTER + 10):
        steps = mock_steps(spec, 4, rng=rng)
        policy.body.hidden.layers[0].bias.data += 0.05
        for actor, decisions in actors.items():
            torch.manual_seed(tick)
            decisions.append(actor.act(policy, steps, False, True))
    assert replays.call_count == 7
    torch.testing.assert_close(*actors.values())


@pytest.mark.parametrize(
    "factor",
    [
        lambda self, total: total.item(),
        lambda self, _: 1.0 + self.updates,
        lambda self, _: 1.0 + (self.updates % 4 == 1),
    ],
)
def test_a_loss_that_a_tape_would_get_wrong_falls_back(cli, mocker, factor):
    def loss(self, batch, original=A2C.loss):
        total, stats = original(self, batch)
        return total * factor(self, total), stats

    mocker.patch.object(A2C, "loss", loss)
    code, _, err = cli(write_config(trainer_type="a2c"), "--env", "toy:hybrid", "--compile", "true")
    assert code == 0
    assert err.count("runs uncompiled") == 1


@pytest.mark.parametrize(("epochs", "is_replayed"), [(5, False), (50, True)])
def test_it_is_chosen_only_once_it_would_repay_the_recording(mocker, epochs, is_replayed):
    trainer = make_trainer("ppo", hyperparameters={"num_epoch": epochs}, time_horizon=4)
    replays = mocker.spy(Tape, "replay")
    trainer.optimizer.compiler = hardware.update_compiler(trainer, TorchSettings())
    fill(trainer, 21).update()
    assert replays.called == is_replayed


def test_shapes_past_the_memory_budget_stay_eager(mocker):
    mocker.patch.object(compiler, "MAX_BYTES", 6000)
    replays = mocker.spy(Tape, "replay")
    budgeted = compiler.Compiler("It", record_after=1)
    replayed = []
    for size in (1000, 1001, 1002):
        before = replays.call_count
        for _ in range(8):
            assert budgeted.run(size, torch.neg, [torch.ones(size)]).sum() == -size
        replayed.append(replays.call_count > before)
    assert replayed == [True, False, False]


def test_a_loss_that_sets_a_column_of_its_own_falls_back(cli, mocker):
    def loss(self, batch, original=A2C.loss):
        batch["doubled"] = 2 * batch.advantage
        return original(self, batch)

    mocker.patch.object(A2C, "loss", loss)
    code, _, err = cli(write_config(trainer_type="a2c", time_horizon=4), "--env", "toy:hybrid")
    assert code == 0
    assert err.count("runs uncompiled") == 1
