"""A release of torch that drops a private name may cost speed, and never a run or its result."""

import sys

import pytest
import torch

from helpers import fill, make_trainer
from rltrain import optim
from rltrain.algorithms.base import hardware
from rltrain.algorithms.base.state import trainer_state
from rltrain.config.settings import TorchSettings

TAPE_MODULES = ("tape", "calls", "numpy_kernels", "torch_kernels")


def learned():
    torch.manual_seed(0)
    trainer = make_trainer("sac", hyperparameters={"steps_per_update": 2, "max_grad_norm": 0.1, "tau": 0.5})
    trainer.optimizer.compiler = hardware.update_compiler(trainer, TorchSettings(compile="true"))
    assert fill(trainer, 9).is_ready()
    fill(trainer, 4).update()
    return {name: trainer_state(trainer)[name] for name in ("policy", "critic", "target_critic", "optimizer")}


@pytest.fixture(scope="module")
def expected():
    return learned()


@pytest.mark.parametrize(
    "name",
    [
        "torch._fused_adam_",
        "torch._foreach_lerp_",
        "torch._C._AutoDispatchBelowADInplaceOrView",
        "torch._C._VariableFunctions",
        "torch.utils._python_dispatch.TorchDispatchMode",
    ],
)
def test_learning_is_the_same_without(monkeypatch, expected, name):
    for module in TAPE_MODULES:  # they are imported anew, and put back afterward
        monkeypatch.setattr(optim, module, getattr(optim, module))
        monkeypatch.delitem(sys.modules, f"rltrain.optim.{module}")
    monkeypatch.delattr(name)
    torch.testing.assert_close(learned(), expected, rtol=1e-3, atol=1e-5)


def test_learning_is_the_same_if_the_fused_kernel_takes_other_arguments(monkeypatch, expected):
    monkeypatch.setattr(torch, "_fused_adam_", lambda parameters: None)
    torch.testing.assert_close(learned(), expected, rtol=1e-3, atol=1e-5)
