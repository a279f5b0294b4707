"""The compiled update against the eager one."""

import pytest
import torch

from helpers import fill, make_trainer, saved, write_config
from rltrain.algorithms.a2c import A2C
from rltrain.config.settings import TorchSettings
from rltrain.networks import compiler
from rltrain.run.hardware import choose_compiler

needs_cpp = pytest.mark.skipif(not compiler.has_cpp_compiler(), reason="needs a C++ compiler")


@pytest.fixture
def traced_only(mocker):
    """Runs the traced graph as it is. That tests all but Inductor, in a fraction of the time."""
    return mocker.patch.object(
        compiler, "_compiled", side_effect=lambda graph, _, state: lambda fresh: graph(*fresh, *state)
    )


def both_ways(cli, **settings):
    config, states = write_config(max_steps=500, **settings), []
    for mode in ("false", "true"):
        code, _, err = cli(config, "--env", "toy:continuous", "--seed", 1, "--force", "--compile", mode)
        assert (code, "Compiling" in err, "uncompiled" in err) == (0, mode == "true", False), err
        states.append({name: saved().trainer[name] for name in ("policy", "critic", "signals")})
    torch.testing.assert_close(*states, atol=2e-4, rtol=0)


@needs_cpp
@pytest.mark.parametrize("kind", ["ppo", "sac"])
def test_a_compiled_run_ends_with_the_eager_weights(cli, kind):
    both_ways(
        cli,
        trainer_type=kind,
        hyperparameters={"steps_per_update": 8} if kind == "sac" else {},
        network_settings={"normalize": True},
    )


@pytest.mark.parametrize("kind", ["poca", "a2s", "ddpg", "d4pg"])
def test_every_other_loss_traces_to_the_same_result(cli, traced_only, kind):
    pace = {"steps_per_update": 16, "buffer_init_steps": 0} if kind.startswith("d") else {}
    tiny = {"network_settings": {"hidden_units": 4, "num_layers": 1}}
    both_ways(cli, trainer_type=kind, hyperparameters=pace, reward_signals={"extrinsic": {}, "curiosity": tiny})


def test_without_a_compiler_it_says_so_once_and_trains_on(cli, monkeypatch):
    monkeypatch.setenv("CXX", "no-such-compiler")
    code, _, err = cli(write_config(), "--env", "toy:hybrid", "--compile", "true")
    assert (code, err.count("runs uncompiled"), "no C++ compiler" in err) == (0, 1, True)


@pytest.mark.parametrize("factor", [lambda self, total: total.item(), lambda self, total: 1.0 + self.updates])
def test_a_loss_that_a_graph_would_get_wrong_falls_back(cli, mocker, traced_only, factor):
    def loss(self, batch, original=A2C.loss):
        total, stats = original(self, batch)
        return total * factor(self, total), stats

    mocker.patch.object(A2C, "loss", loss)
    mocker.patch.object(compiler, "CHECK_EVERY", 5)
    code, _, err = cli(write_config(trainer_type="a2c"), "--env", "toy:hybrid", "--compile", "true")
    assert (code, err.count("runs uncompiled")) == (0, 1)


@needs_cpp
@pytest.mark.parametrize(("max_steps", "graphs"), [(5000, 0), (10**7, 1)])
def test_it_is_chosen_only_for_a_run_that_repays_it(traced_only, max_steps, graphs):
    trainer = make_trainer("ppo", hyperparameters={"num_epoch": 50}, max_steps=max_steps, time_horizon=4)
    choose_compiler(trainer, TorchSettings())
    fill(trainer, 21).update()
    assert traced_only.call_count == graphs
