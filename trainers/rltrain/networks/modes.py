"""Evaluation mode, for the dropout or batch normalization that a plugin's network may have."""

import contextlib
from collections.abc import Iterable, Iterator

from torch import nn

from rltrain.networks.compilable import is_known_layer


def modules_with_modes(network: nn.Module) -> list[nn.Module]:
    """Returns the modules that may behave differently in training mode. Built-in networks have none."""
    return [each for each in network.modules() if not is_known_layer(type(each)) or getattr(each, "dropout", False)]


@contextlib.contextmanager
def evaluation_mode(modules: Iterable[nn.Module]) -> Iterator[None]:
    """Puts the modules in evaluation mode, and afterward restores each one's own mode."""
    switched = [each for each in modules if each.training]
    for module in switched:
        module.training = False
    try:
        yield
    finally:
        for module in switched:
            module.training = True
