"""Evaluation mode, for the dropout or batch normalization that a plugin's network may have."""

import contextlib
from collections.abc import Iterable, Iterator

from torch import nn

from rltrain.networks.compilable import is_known_layer


def modules_with_modes(network: nn.Module) -> list[nn.Module]:
    """Those that may work otherwise in training. Built-in networks have none, and so pay nothing for a switch."""
    return [each for each in network.modules() if not is_known_layer(type(each)) or getattr(each, "dropout", False)]


@contextlib.contextmanager
def evaluation_mode(modules: Iterable[nn.Module]) -> Iterator[None]:
    """Afterward each is as it was, so a layer that its author froze stays frozen."""
    switched = [each for each in modules if each.training]
    for module in switched:
        module.training = False
    try:
        yield
    finally:
        for module in switched:
            module.training = True
