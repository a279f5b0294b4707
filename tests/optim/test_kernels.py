"""The quicker forms that a tape gives its calls, against torch's own results."""

import math

import numpy as np
import pytest
import torch
from torch.nn.functional import silu

from rltrain.optim.calls import Recorder, work_in
from rltrain.optim.numpy_kernels import in_numpy
from rltrain.optim.tape import NUMPY_LIMIT, Tape

WEIGHT = torch.linspace(-0.2, 0.3, 64 * 64).reshape(64, 64).sin().requires_grad_()

IN_NUMPY = {
    "product": lambda x: x[0] @ x[1].t(),
    "outer product": lambda x: x[0, :, :1] @ x[1, :1],
    "biased product": lambda x: torch.addmm(x[1, 0, :3], x[0], x[1].t()),
    "stacked products": lambda x: torch.baddbmm(x[:, :1, :1], x[0].expand(2, -1, -1), x.mT),
    "sum of all": lambda x: x.sum(),
    "sum of the last axis": lambda x: x.sum(-1),
    "mean of the first axes": lambda x: x.mean((1, 0), keepdim=True),
    "mean of an expanded view": lambda x: x[0, 0, 0].expand(5).mean(),
    "swish": lambda x: silu(x * 100),
    "clamp": lambda x: x.clamp(-0.5, 0.5),
    "clamp from above": lambda x: x.clamp(max=0.1),
    "clamp between tensors": lambda x: x.clamp(x[0], x[1]),
    "comparisons": lambda x: (x >= 0).logical_and_(x < x[0]),
    "where": lambda x: torch.where(x[0] > 0, x, x[1, 1]),
    "argmax": lambda x: x.argmax(1, keepdim=True),
    "argmax of all": lambda x: x.argmax(),
    "cat": lambda x: torch.cat([x, x[:, 1:]], -2),
    "stack": lambda x: torch.stack([x[0], x[1]], -1),
}
IN_TORCH = {
    "sum of a middle axis": lambda x: x.sum(1),
    "sum of a view with gaps": lambda x: x[:, :2, :3].sum(),
    "sum in another dtype": lambda x: x.sum(dtype=torch.float64),
    "scaled product": lambda x: torch.addmm(x[1, 0, :3], x[0], x[1].t(), alpha=2),
    "cat of mixed dtypes": lambda x: torch.cat([x, x > 0]),
    "power of a number": lambda x: 2**x,
    "uniform draw": torch.rand_like,
}


def calls_of(function, x):
    with Recorder() as recorder:
        result = function(x)
    return list(work_in(recorder.calls, result)), result


def gradient(x):
    hidden = silu(silu(x @ WEIGHT) @ WEIGHT)
    return hidden.detach()[:, 0], torch.autograd.grad(silu(hidden @ WEIGHT).square().mean(), WEIGHT)[0]


def assert_replays(function, make_input):
    tape = Tape(function, [make_input()])
    for seed in range(3):
        x = make_input()
        torch.manual_seed(seed)
        expected = function(x)
        torch.manual_seed(seed)
        torch.testing.assert_close(tape.replay([x]), expected, equal_nan=True)


@pytest.mark.parametrize("name", IN_NUMPY | IN_TORCH)
def test_each_form_gives_torchs_result(name):
    function = (IN_NUMPY | IN_TORCH)[name]
    work, _ = calls_of(function, torch.randn(2, 3, 4))
    assert bool(in_numpy(work[-1], NUMPY_LIMIT)) == (name in IN_NUMPY)
    assert_replays(function, lambda: torch.randn(2, 3, 4))


@pytest.mark.parametrize("name", IN_NUMPY)
def test_a_nan_is_not_lost(name):
    assert_replays(IN_NUMPY[name], lambda: torch.randn(2, 3, 4).index_fill(2, torch.tensor(0), math.nan))


def test_arithmetic_on_constants_is_not_repeated():
    work, _ = calls_of(lambda x: x * (torch.ones(3) / 2).neg(), torch.randn(3))
    assert [call.name for call in work] == ["mul"]


def test_a_constant_that_is_written_to_starts_afresh():
    assert_replays(lambda x: (torch.ones(3) * 2).add_(x) + (torch.zeros(3).add_(x) * 2), lambda: torch.randn(3))


def test_so_does_one_that_the_caller_writes_to():
    tape = Tape(lambda x: torch.ones_like(x) * 2, [torch.zeros(1)])
    tape.replay([torch.zeros(1)]).div_(4)
    assert tape.replay([torch.zeros(1)]) == 2


def test_a_gradient_and_a_view_that_is_returned_are_replayed():
    assert_replays(gradient, lambda: torch.randn(128, 64))


def test_an_array_stands_for_a_tensor():
    tape = Tape(torch.neg, [np.zeros(2, np.float32)])
    assert tape.replay([np.float32([1, 2])]).tolist() == [-1, -2]
