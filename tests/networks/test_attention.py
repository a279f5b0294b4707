"""Fused attention against the written-out form that is exported."""

import math

import pytest
import torch

from rltrain.networks import attention
from rltrain.networks.attention import EntityEncoder

COUNT = 40


def entities():
    """Three agents, who see all, some and none."""
    rows = torch.randn(3, COUNT, 5, generator=torch.Generator().manual_seed(0))
    rows[1, 7:] = 0
    rows[2] = 0
    return rows.requires_grad_()


def test_training_keeps_no_scores_for_every_pair():
    shapes = []
    with torch.autograd.graph.saved_tensors_hooks(lambda each: shapes.append(each.shape[-2:]), lambda _: None):
        EntityEncoder([(COUNT, 5)], 0)([entities()], None)
    assert shapes
    assert (COUNT, COUNT) not in shapes


@pytest.mark.parametrize("with_gradient_penalty", [False, True])
def test_outputs_and_gradients_are_those_of_the_written_out_form(monkeypatch, with_gradient_penalty):
    encoder = EntityEncoder([(COUNT, 5)], 0)
    for layer in (encoder.pooling.query, encoder.pooling.key, encoder.pooling.value):
        torch.nn.init.normal_(layer.weight, std=0.2)  # so that attention is far from uniform

    def results():
        rows = entities()
        output = encoder([rows], None)
        loss = output.sin().sum()
        if with_gradient_penalty:
            loss = loss + torch.autograd.grad(loss, rows, create_graph=True)[0].square().sum()
        return output, torch.autograd.grad(loss, list(encoder.parameters()))

    fused = results()
    monkeypatch.setattr(attention, "FUSED_FROM", math.inf)
    torch.testing.assert_close(fused, results(), rtol=1e-3, atol=1e-3)
