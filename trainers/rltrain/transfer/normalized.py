"""Growth across the layers whose outputs depend on all of their inputs: whitening and layer normalization."""

import math
from collections.abc import Mapping
from itertools import pairwise

import torch
from torch import Tensor, nn

from rltrain.networks.policy import Policy
from rltrain.networks.whitening import RIDGE, Whitening
from rltrain.transfer.axes import Axis
from rltrain.transfer.matching import NEW


def whitening_of(policy: Policy) -> Whitening | None:
    return getattr(policy.body, "whitening", None)


def whitening_mix(senses: Axis, old: Policy, new: Policy) -> Tensor | None:
    """The part of the old whitening that the layers after it must take over, if inputs or the whitening are gone."""
    if not (whitening := whitening_of(old)):
        return None
    matrix = whitening.matrix.cpu().double().T
    if not whitening_of(new):
        return matrix
    kept = [source for source in senses.sources if source != NEW]
    if len(kept) == len(matrix):
        return None
    mix = torch.zeros_like(matrix)
    mix[:, kept] = matrix[:, kept] @ matrix[kept][:, kept].inverse()
    return mix


def grown_whitening(old: Tensor, senses: Axis) -> dict[str, Tensor]:
    """From its old matrix. New inputs pass through, and the correlation is one that gives that matrix again."""
    identity = torch.eye(len(senses))
    sources = torch.tensor(senses.sources)
    is_kept = sources != NEW
    matrix = torch.where(is_kept[:, None] & is_kept, old[sources][:, sources], identity)
    return {"matrix": matrix, "correlation": (matrix.double() @ matrix.double()).inverse().float() - RIDGE * identity}


def normalized_layers(network: nn.Module) -> list[tuple[str, str]]:
    """The name of each linear layer that a `LayerNorm` follows, with that one's."""
    return [
        (layer, norm)
        for (layer, first), (norm, second) in pairwise(network.named_modules())
        if isinstance(first, nn.Linear) and isinstance(second, nn.LayerNorm) and second.elementwise_affine
    ]


def even_out(grown: Mapping[str, Tensor], layer: str, norm: str, old_size: int) -> None:
    """Units past the last whole copy become the mean of the old ones, and all are scaled to keep the variance."""
    size = len(grown[f"{norm}.weight"])
    copied = size // old_size * old_size
    scale = math.sqrt(size / copied)
    for name in {f"{layer}.weight", f"{layer}.bias"} & grown.keys():
        grown[name][copied:] = grown[name][:old_size].mean(dim=0)
        grown[name].mul_(scale)
    grown[f"{norm}.weight"].div_(scale)
    grown[f"{norm}.bias"][copied:] = torch.linspace(0.1, 1, size - copied)  # so that they are active, and differ
