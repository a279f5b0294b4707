"""Adam against torch's own, on parameters that the fused kernel could get wrong."""

import math

import pytest
import torch
from torch import nn

from rltrain import Adam

LAYOUTS = {
    "channels last": lambda values: values.contiguous(memory_format=torch.channels_last),
    "transposed": lambda values: values.transpose(0, 3),
    "with gaps": lambda values: values[:, ::2],
    "double": lambda values: values.double(),
}


def assert_same_steps(make_parameters, loss, change=lambda parameter: None):
    ours = make_parameters()
    theirs = make_parameters()
    optimizer = Adam(ours, 0.1, max_grad_norm=3)
    reference = torch.optim.Adam(theirs, 0.1)
    change(ours[0])
    for scale in (1, math.nan, 5, 0.01, 2):
        optimizer.minimize(lambda scale=scale: (scale * loss(*ours), {}))
        if math.isfinite(scale):
            reference.zero_grad()
            (scale * loss(*theirs)).backward()
            nn.utils.clip_grad_norm_(theirs, 3)
            reference.step()
    torch.testing.assert_close(ours, theirs, rtol=1e-5, atol=1e-5)
    assert optimizer.skipped == 1


def weights():
    return torch.randn(2, 4, 3, 5, generator=torch.Generator().manual_seed(0))


@pytest.mark.parametrize("layout", LAYOUTS)
def test_any_layout_of_a_parameter(layout):
    assert_same_steps(lambda: [nn.Parameter(LAYOUTS[layout](weights()))], lambda weight: weight.square().sum())


def test_a_layout_that_changes_after_the_optimizer_is_made():
    def make_contiguous(parameter):
        parameter.data = parameter.data.contiguous()

    def make():
        return [nn.Parameter(LAYOUTS["channels last"](weights()))]

    assert_same_steps(make, lambda weight: weight.square().sum(), make_contiguous)


def test_two_parameters_that_autograd_gives_one_gradient():
    assert_same_steps(lambda: [nn.Parameter(weights()) for _ in range(2)], lambda a, b: (a + b).square().sum())


def test_adam_matches_torchs_and_skips_what_is_not_finite():
    ours, theirs = (nn.Parameter(torch.tensor([1.0, -2.0])) for _ in range(2))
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
